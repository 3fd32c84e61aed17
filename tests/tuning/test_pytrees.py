"""`tune` on parameters of any form and size, and the history that it keeps."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from numpy.testing import assert_allclose

import dfpd_jax as dfpd

Pair = collections.namedtuple("Pair", "first second")


@dfpd.record
class Layer:
    weight: jax.Array
    power: int
    squash: object


def reopened(dataset, folder):
    dataset.to_netcdf(folder / "paths.nc", engine="h5netcdf")
    return xarray.load_dataset(folder / "paths.nc")


def test_a_pytree_of_parameters(key):
    def objective(key, layer):
        return ((layer["w"] - 1) ** 2).sum() + (layer["b"][0] + 2) ** 2

    tuned = dfpd.tune(key, objective, {"layer": {"w": np.zeros((2, 2)), "b": (0.0,)}})
    assert float(tuned.parameters["layer"]["b"][0]) == pytest.approx(-2, abs=1e-3)


def test_only_floats_move_and_bounds_follow_the_tree(key, tmp_path):
    layer = Layer(weight=np.full(2, 0.5, np.float32), power=2, squash=jnp.abs)
    start = {"z": [layer, {"mlp/0": Pair(0.5, 0.5), "off": None}], "a": [[1, 2], [3, 4]]}

    def objective(key, z, a):
        numbers = z[0].weight, *z[1]["mlp/0"], a
        return sum(jnp.sum(z[0].squash(x - 3) ** z[0].power) for x in numbers)

    bounds = {"z": [(0, 1), {"mlp/0": {"second": (None, 2)}}]}
    tuned = dfpd.tune(key, objective, start, bounds=bounds, starts=1)
    found, rest = tuned.parameters["z"]
    assert list(tuned.parameters) == ["z", "a"]
    assert (found.power, found.squash, found.weight.dtype) == (2, jnp.abs, np.float32)
    assert_allclose([*found.weight, *rest["mlp/0"]], [1, 1, 3, 2], atol=1e-3)
    assert_allclose(tuned.parameters["a"], np.full((2, 2), 3), atol=1e-3)
    assert tuned.converged
    names = {"objective", "a", "z_0_weight", "z_1_mlp_0_first", "z_1_mlp_0_second"}
    assert set(tuned.paths) == names
    xarray.testing.assert_identical(reopened(tuned.paths, tmp_path), tuned.paths)
    with pytest.raises(ValueError, match=r"bounds names 'z\.0\.bias'"):
        dfpd.tune(key, objective, start, bounds={"z": [{"bias": (0, 1)}]})


def test_extra_values_are_recorded(key, tmp_path):
    def objective(key, x):
        measures = {"measures": {"share": jnp.stack([x, 1 - x])}, "converged": x > 0, "runs": None}
        score = dfpd.Score(**measures, axes=(("share", (("step", ("a", "b")),)),), error=None)
        return (x + 0.01 * jax.random.normal(key) - 0.3) ** 2, {"twice": 2 * x, "score": score}

    tuned = dfpd.tune(key, objective, {"x": 0.9}, bounds=(0, 1), has_aux=True)
    assert_allclose(tuned.history.twice, 2 * tuned.history.x)
    assert_allclose(tuned.history.score_share.sel(step_2="a"), tuned.history.x)
    assert (tuned.paths.twice.isnull() == tuned.paths.objective.isnull()).all()
    assert_allclose(tuned.aux["twice"], 2 * tuned.parameters["x"])
    assert tuned.aux["score"].converged
    xarray.testing.assert_identical(reopened(tuned.paths, tmp_path), tuned.paths)


def test_extra_values_without_names_and_with_taken_ones(key):
    options = {"has_aux": True, "optimizer": optax.sgd(0.25), "steps": 2, "starts": 1}
    tuned = dfpd.tune(key, lambda key, x: (x**2, (x, 7)), {"x": 4.0}, **options)
    assert tuned.history.aux_0.values.tolist() == [4, 2, 1]
    assert tuned.history.aux_1.values.tolist() == [7, 7, 7]
    with pytest.raises(ValueError, match="cannot be called 'x'"):
        dfpd.tune(key, lambda key, x: (x**2, {"x": x}), {"x": 4.0}, **options)


def test_the_defaults_train_ten_thousand_numbers_and_keep_a_short_history(key, tmp_path):
    rng = np.random.default_rng(0)
    sizes = (3, 100), (100, 100), (100, 1)
    network = [(rng.normal(size=x) / x[0] ** 0.5, np.zeros(x[1])) for x in sizes]

    def objective(key, network):
        x = inputs = jax.random.normal(key, (32, 3))
        for weight, bias in network:
            x = jnp.tanh(output := x @ weight + bias[None])
        return jnp.mean((output[:, 0] - jnp.sin(2 * inputs[:, 0])) ** 2)

    tuned = dfpd.tune(key, objective, {"network": network})
    assert tuned.value < 0.43 / 5  # The best linear fit has 0.43.
    assert "network    list of 10,601 numbers" in repr(tuned)
    assert tuned.paths.sizes["attempt"] == 1
    history = reopened(tuned.history, tmp_path)
    assert history.nbytes < 13 * 8 * 10_601
    assert history.snapshot.values.tolist()[:5] == [0, 1, 2, 4, 8]
    assert_allclose(history.network_1_0.sel(snapshot=0), network[1][0])
    last = history.network_1_0.sel(snapshot=history.step[-1])
    assert_allclose(last, tuned.parameters["network"][1][0])
