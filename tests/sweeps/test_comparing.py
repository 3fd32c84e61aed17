import jax
import numpy as np
import pytest
import scipy.stats
import xarray
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests.compilations import count_compilations

KEY = jax.random.key(0)


def swept(samples):
    coordinates = {"weight": np.linspace(0, 1, 11), "pointer": ["optimal", "fixed"]}
    return xarray.DataArray(samples, coordinates, ("weight", "pointer", "seed"))


@pytest.mark.slow
def test_the_table_is_a_paired_t_test_of_the_runs():
    problem = dfpd.examples.paper()
    rule = np.full((3, 2), 0.5)
    agents = {"even": rule, "=same": rule.tolist(), "ideal": problem.ideal.rule}
    options = {"measure": lambda score: score.state_share[2], "runs": 30, "confidence": 0.9}
    table = dfpd.compare(KEY, problem, agents, **options)
    even, ideal = (
        [
            np.mean(
                dfpd.simulate(
                    jax.random.fold_in(jax.random.fold_in(KEY, i), 0), problem, agent
                ).states[1:]
                == 2,
                dtype=float,
            )
            for i in range(30)
        ]
        for agent in (rule, problem.ideal.rule)
    )
    assert table.index.tolist() == list(agents)
    assert_allclose(
        table.loc["ideal", ["mean", "error"]].tolist(), [np.mean(ideal), scipy.stats.sem(ideal)]
    )
    interval = scipy.stats.ttest_rel(ideal, even).confidence_interval(0.9)
    assert_allclose(table.loc["ideal", ["low", "high"]].tolist(), interval)
    assert table.significant.tolist() == [False, False, True]
    assert (
        count_compilations(lambda: dfpd.compare(KEY, problem, {"other": rule[::-1]}, **options))
        == 0
    )


def test_the_best_of_many_noisy_cells_is_not_reported_as_a_gain():
    rng = np.random.default_rng(0)
    tables = [
        dfpd.compare_best(swept(rng.normal(size=(11, 2, 40))), {"weight": 1}) for _ in range(200)
    ]
    assert 1 <= sum(table.significant["best"] for table in tables) <= 20
    assert abs(np.mean([table.difference["best"] for table in tables])) < 0.07


def test_a_real_gain_is_found():
    samples = np.random.default_rng(1).normal(size=(11, 2, 400))
    samples[6, 0] += 3
    samples[3, 1] += 1
    table = dfpd.compare_best(swept(samples), {"weight": 0.3}, maximise=True)
    assert table.pointer.tolist() == ["fixed", "optimal"]
    assert_allclose(table.weight, [0.3, 0.6])
    assert_allclose(table.difference["best"], (samples[6, 0] - samples[3, 1])[200:].mean())
    assert table.significant["best"]


def test_bad_input():
    problem, data = dfpd.examples.paper(), swept(np.zeros((11, 2, 8)))
    for call, message in [
        (lambda: dfpd.compare(KEY, problem, [problem.ideal.rule]), "must map names"),
        (
            lambda: dfpd.compare(KEY, problem, {"a": problem.ideal.rule}, measure="state_share"),
            "measure must be",
        ),
        (lambda: dfpd.compare_best(data, {"weight": 0.55}), "weight=0.55"),
        (lambda: dfpd.compare_best(data, {"gamma": 1}), "names 'gamma'"),
        (lambda: dfpd.compare_best(data, {}, confidence=95), "such as 0.95"),
        (lambda: dfpd.compare_best(data.mean("seed"), {}), "4 or more seeds"),
        (lambda: dfpd.compare_best(data.where(data.weight > 0), {}), "NaN"),
        (lambda: dfpd.compare_best(data + np.inf, {}), "infinite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_baseline_is_not_confused_with_a_setting_that_is_close_to_it():
    gammas = {"gamma": [1 - 1e-7, 1.0], "seed": range(4)}
    table = dfpd.compare_best(xarray.DataArray([[0.0] * 4, [1.0] * 4], gammas), {"gamma": 1})
    assert table.gamma.tolist() == [1, 1 - 1e-7]
    assert table.difference.tolist() == [0, -1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_not_significant(dtype):
    plain = np.random.default_rng(0).uniform(1, 2, 200).astype(dtype)
    for steps, significant in (2, False), (100, True):
        rows = np.stack([plain, plain - steps * np.spacing(plain)])
        data = xarray.DataArray(rows, {"weight": [1, 0.5], "seed": range(200)})
        assert dfpd.compare_best(data, {"weight": 1}).significant["best"] == significant
