import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.loop.scores import build_score
from tests.sweeps import subjects

KEY = jax.random.key(0)


def test_means_are_those_of_all_the_runs():
    subjects.check(subjects.sweep(1000, keep="means"), 1000)


@pytest.mark.usefixtures("small_chunks")
def test_a_large_offset_costs_the_error_no_digits():
    def experiment(key, offset):
        x = offset + jax.random.randint(key, (), 0, 100)
        return {"plain": x, "complex": x * 1j, "odd": x % 2 == 1}

    grid = {"offset": [0.0, 1e10]}
    runs, means = (dfpd.sweep(KEY, experiment, grid, seeds=50, keep=k) for k in ("all", "means"))
    assert_allclose(means.plain_error, np.std(runs.plain[0].values, ddof=1) / 50**0.5, rtol=1e-7)
    assert_allclose(means.complex_error, means.plain_error)
    assert_allclose(means.complex, 1j * runs.plain.mean("seed"))
    assert_allclose(means.odd, runs.odd.mean("seed"))


@pytest.mark.usefixtures("small_chunks")
def test_one_failed_or_infinite_run_shows_in_its_mean():
    unlucky = jax.random.fold_in(KEY, 5)

    def experiment(key, x):
        return {"y": jnp.where(key == unlucky, x, 1), "converged": (key != unlucky) | (x != 2)}

    with pytest.warns(RuntimeWarning, match=r"2 of 4 cells.*\(x=nan\), \(x=2.0\)"):
        means = dfpd.sweep(KEY, experiment, {"x": [1, np.nan, np.inf, 2]}, seeds=10, keep="means")
    assert_allclose(means.y, [1, np.nan, np.inf, 1.1])
    assert_allclose(means.y_error, [0, np.nan, np.nan, 0.1])
    assert means.converged.values.tolist() == [True, True, True, False]


def test_a_problems_name_is_an_axis_if_the_results_share_their_labels():
    problems = {
        name: dfpd.problem(
            true_model=np.full((size, 2, size), 1 / size),
            ideal=dfpd.ideal(loss=np.full((size, 2), size)),
            steps=3,
        )
        for name, size in {"small": 3, "large": 4}.items()
    }

    def experiment(key, name):
        rule = np.full((3 + (name == "large"), 2), 0.5)
        return dfpd.evaluate_exact(problems[name], rule)

    grid = {"name": list(problems)}
    with pytest.raises(ValueError, match=r"'large'.*state_share.*such as score\.cost"):
        dfpd.sweep(KEY, experiment, grid)
    costs = dfpd.sweep(KEY, lambda key, name: experiment(key, name).cost, grid, keep="means")
    assert_allclose(costs.value.sel(name=["large", "small"]), [4, 3])
    assert costs.value_error.isnull().all()


def test_the_error_of_scores_is_taken_over_seeds():
    def experiment(key):
        share, axes = jax.random.uniform(key, (2,)), (("share", (("state", ("a", "b")),)),)
        return build_score({"share": share}, {"share": share / 100}, True, axes, runs=3)

    runs, means = (dfpd.sweep(KEY, experiment, {}, seeds=4, keep=k) for k in ("all", "means"))
    assert means.share.dims == ("state",)
    assert_allclose(means.share_error, runs.share.std("seed", ddof=1) / 2)
    assert set(means) == set(runs)


def test_scores_whose_states_differ_keep_their_own_labels(tmp_path):
    names = {"a": ("low", "high"), "b": ("high", "low"), "c": ("x", "y", "z"), "d": ("high", "low")}

    def score(states):
        share, axes = {"share": np.arange(len(states))}, (("share", (("state", states),)),)
        return build_score(share, share, True, axes, runs=None)

    swept = dfpd.sweep(KEY, lambda key: {k: score(x) for k, x in names.items()}, {}, store=tmp_path)
    for results in (swept, dfpd.open_sweep(tmp_path)):
        axes = [results[f"{name}_share"].dims[-1] for name in names]
        assert axes == ["state", "state_2", "state_3", "state_2"]
        assert [tuple(results[axis].values) for axis in axes] == list(names.values())


def test_only_a_flag_is_taken_for_one_and_a_huge_mean_has_its_error():
    def experiment(key):
        odd = key == jax.random.fold_in(KEY, 1)
        return {"unconverged": odd, "steps_until_converged": 0, "huge": 2.0**540 + 2.0**500 * odd}

    means = dfpd.sweep(KEY, experiment, {}, seeds=4, keep="means")
    assert (means.unconverged, means.huge_error) == (0.25, 2.0**498)


def test_arrays_of_different_shapes_are_looped_over():
    results = dfpd.sweep(KEY, lambda key, x: x.sum(), {"x": [np.ones(2), np.ones(3)]})
    assert results.value.values.tolist() == [[2], [3]]


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        ({"y": 1.0}, {"keep": "mean"}, "keep must be one of"),
        ({"y": 1.0, "y_error": 1.0}, {"keep": "means"}, "the name 'y_error'"),
        ({"y": 1.0}, {"keep": "means", "seeds": 2**32}, "can be at most 2,147,483,647"),
    ],
)
def test_bad_input(result, options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.sweep(KEY, lambda key: result, {}, **options)
