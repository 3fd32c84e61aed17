"""Labels say which value a cell had, and whatever a sweep accepts can be saved."""

import datetime
import enum
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.loop.scores import build_score
from tests.xla.agents import two_states

KEY = jax.random.key(0)
Level = enum.IntEnum("Level", {"LOW": 5, "HIGH": 10})
Mode = enum.StrEnum("Mode", {"FAST": "f", "SLOW": "s"})


def assert_survives_a_file(results, folder):
    results.to_netcdf(folder / "results.nc", engine="h5netcdf")
    xarray.testing.assert_identical(xarray.load_dataset(folder / "results.nc"), results)


def score(measures, axes=()):
    return build_score(measures, measures, True, axes, runs=2)


def test_an_axis_of_none_and_numpy_integers():
    grid = {"horizon": [None, *np.array([5, 10])]}
    results = dfpd.sweep(KEY, lambda key, horizon: jnp.float32(horizon or 0), grid)
    assert [str(x) for x in results.horizon.values] == ["None", "5", "10"]


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        ([None, np.float32(0.1), jnp.int32(7), np.array(8)], ["None", "0.1", "7", "8"]),
        (np.array([None, 5, "a"]), ["None", "5", "a"]),
        ([np.str_("a"), "b", ""], ["a", "b", ""]),
        ([np.True_, False], [True, False]),
        ([True, 1, 0], ["True", "1", "0"]),
        ([1, "1", None, "None"], ["1", "'1'", "None", "'None'"]),
        (list(Level), ["LOW", "HIGH"]),
        (list(Mode), ["FAST", "SLOW"]),
        ([(32, np.int64(8)), (4,), ()], ["(32, 8)", "(4,)", "()"]),
        ([1, 2**70], ["1", str(2**70)]),
        ([1j, Path("a"), datetime.date(2020, 1, 2)], ["1j", "a", "2020-01-02"]),
        (["a\0", "a", "\udc80"], ["'a\\x00'", "a", "'\\udc80'"]),
        ([np.sin, 0, None], ["#0", "0", "None"]),
        ([np.sin, np.cos], [0, 1]),
        (jax.random.split(KEY), [0, 1]),
    ],
)
def test_looped_values_arrive_whole_and_are_labelled(tmp_path, axis, labels):
    seen = []
    results = dfpd.sweep(KEY, lambda key, x: seen.append(x) or 0.0, {"x": axis})
    assert results.x.values.tolist() == labels
    assert list(map(repr, seen)) == list(map(repr, axis))
    assert_survives_a_file(results, tmp_path)


@pytest.mark.parametrize("name", ["eval/cost", "", ".", "a\0b", "a\nb", "\udc80"])
def test_a_name_that_cannot_be_saved_is_refused_at_the_start(name, computed):
    calls = [
        lambda: dfpd.sweep(KEY, lambda key, x: {name: x}, {"x": [0.1, 0.2]}),
        lambda: dfpd.sweep(KEY, lambda key, **_: 1.0, {name: [0.1]}),
        lambda: dfpd.sweep(KEY, lambda key: score({"y": np.ones(1)}, (("y", ((name, [0]),)),)), {}),
        lambda: dfpd.tune(KEY, lambda key, **x: x[name] ** 2, {name: 0.1}),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="could not be saved"):
            call()
    assert computed == []


def test_a_result_with_a_slash_in_its_name_can_be_saved(tmp_path):
    """Once it is renamed as the refusal asks. Other odd names and dtypes are saved as they are."""
    with pytest.raises(ValueError, match="slash"):
        dfpd.sweep(KEY, lambda key, x: {"eval/cost": x}, {"x": [0.1, 0.2]})

    def experiment(key, **given):
        x = given["λ (a b)"]
        return {"eval": {"cost": x}, 3: x.astype(jnp.bfloat16), ("a", 1): x, "runs": x}

    results = dfpd.sweep(KEY, experiment, {"λ (a b)": np.float16([0.5, 2])})
    assert list(results) == ["eval_cost", "3", "('a', 1)", "runs"]
    assert results["3"].values.ravel().tolist() == [0.5, 2]
    assert_survives_a_file(results, tmp_path)


@pytest.mark.parametrize(
    ("result", "grid", "message"),
    [
        (lambda: score({"x": 1.0, "x_error": 2.0}), {}, "both called 'x_error'"),
        (lambda: score({"x_error": 2.0, "x": 1.0}), {}, "both called 'x_error'"),
        (lambda: {"a": score({"x": 1.0}), "a_converged": 2.0}, {}, "both called 'a_converged'"),
        (lambda: {1: 1.0, "1": 2.0}, {}, "both called '1'"),
        (lambda: {"seed": 1.0}, {}, "needs the name 'seed'"),
        (lambda: score({"x": 1.0}), {"converged": [1.0]}, "'converged' names both"),
        (lambda: score({"x": np.ones(2)}, (("x", (("s", "abc"),)),)), {}, r"\(3,\) labels"),
        (lambda: KEY, {}, "is a random key"),
        (lambda: 1.0, {0: [1.0]}, "needs text for its name"),
    ],
)
def test_nothing_is_overwritten(result, grid, message):
    with pytest.raises(ValueError, match=message):
        dfpd.sweep(KEY, lambda key, **_: result(), grid)


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        ({"w": np.ones(2), "w_axis_0": 1.0}, {}, "cannot be called 'w_axis_0'"),
        ({"w": np.ones(10**4)}, {"starts": 10**9}, "starts would take"),
        ({"w": 1e39}, {}, "float32 cannot hold"),
    ],
)
def test_tune_refuses_at_the_start(start, options, message):
    with jax.enable_x64(False), pytest.raises(ValueError, match=message):
        dfpd.tune(KEY, lambda key, w, **_: jnp.sum(w**2), start, **options)


def test_a_measure_may_have_one_axis_twice_and_tuples_for_labels(tmp_path):
    state = "state", ((0, "a"), (1, "b"))
    pairs = score({"pairs": np.eye(2)}, (("pairs", (state, state)),))
    results = dfpd.sweep(KEY, lambda key: pairs, {})
    assert results.pairs.dims == results.pairs_error.dims == ("seed", "state", "state_2")
    assert results.state_2.values.tolist() == ["(0, a)", "(1, b)"]
    assert_survives_a_file(results, tmp_path)


@pytest.mark.parametrize(
    ("axis", "options"), [("step", {"per_step": True}), ("episode", {"episodes": 3})]
)
@pytest.mark.slowest
def test_scores_by_step_and_by_episode_are_labelled_and_stored(tmp_path, axis, options):
    def experiment(key, **_):
        return dfpd.evaluate(key, two_states(3), np.full((2, 2), 0.5), runs=2, **options)

    results = dfpd.sweep(KEY, experiment, {}, seeds=2, store=tmp_path)
    assert results.cost.dims == results.cost_error.dims == ("seed", axis)
    assert results.occupancy.dims == ("seed", axis, "state", "action")
    assert results[axis].values.tolist() == [0, 1, 2]
    assert_allclose(results.cost[1], experiment(jax.random.fold_in(KEY, 1)).cost)
    xarray.testing.assert_equal(dfpd.open_sweep(tmp_path).drop_vars("finished"), results)
    assert_survives_a_file(results, tmp_path)
    with pytest.raises(ValueError, match=f"'{axis}' names both an axis of the grid"):
        dfpd.sweep(KEY, experiment, {axis: [0.1]})
