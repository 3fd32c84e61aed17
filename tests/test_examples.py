"""The published experiments. Expected figures come from independent NumPy and Numba programs."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.core import sampling
from experiments.benchmarks import numba_sweep
from tests import oracles

KEY = jax.random.key(0)
GRID = np.linspace(0, 1, 11)


def shares(problem, weights, forgettings, seeds, *, prior, ties="soft"):
    def experiment(key, weight, forgetting):
        learner = dfpd.dirichlet(prior=prior, forgetting=forgetting)
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight, ties=ties)
        return dfpd.evaluate(key, problem, agent, runs=1)

    grid = {"weight": weights, "forgetting": forgettings}
    return dfpd.sweep(KEY, experiment, grid, seeds=seeds).state_share.values


def paper_score(reading, weight):
    problem = dfpd.examples.paper(reading)
    return dfpd.evaluate_exact(
        problem, dfpd.solve(problem.design_model, problem.ideal, weight=weight)
    )


@pytest.mark.parametrize(
    ("weight", "pointer", "values", "gain", "third_state"),
    [
        (1.0, "optimal", [38.494656, 38.458079, 38.535902], 0.192592, [0.712, 0.453, 0.261]),
        (0.4, "optimal", [13.568718, 13.555322, 13.581326], 0.067854, [0.458, 0.384, 0.325]),
        (0.4, "fixed", [14.415961, 14.401159, 14.430361], 0.072095, [0.474, 0.389, 0.322]),
    ],
)
@pytest.mark.slow
def test_paper_plans(weight, pointer, values, gain, third_state):
    rows, literal = dfpd.examples.paper(), dfpd.examples.paper("literal")
    design = {"model": rows.design_model, "ideal": rows.ideal, "weight": weight, "pointer": pointer}
    assert_allclose(dfpd.solve(**design, horizon=200).value[0], values, rtol=0, atol=1e-6)
    plan = dfpd.solve(**design)
    assert_allclose(plan.gain, gain, rtol=0, atol=1e-6)
    matched = dfpd.problem(true_model=rows.design_model, ideal=rows.ideal, steps=200)
    found = [
        dfpd.evaluate_exact(problem, plan).state_share[2] for problem in (matched, literal, rows)
    ]
    assert_allclose(found, third_state, rtol=0, atol=5e-4)


def test_paper_stationary_rule():
    problem = dfpd.examples.paper()
    plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
    assert_allclose(plan.optimal_weight, [0.358362, 0.366034, 0.349395], rtol=0, atol=1e-6)
    assert_allclose(plan.rule[:, 1], [0.329839, 0.336476, 0.330770], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("reading", "discounted", "slopes", "undiscounted", "best"),
    [
        (
            "rows",
            [0.324516, 1.730841],
            [-0.060820, -1.841334],
            [0.260645, 1.308082],
            [0.873811, 1.237458],
        ),
        (
            "literal",
            [0.383596, 1.525783],
            [0.114989, -2.418555],
            [0.453109, 0.709662],
            [0.953152, 0.694078],
        ),
    ],
)
@pytest.mark.slow
def test_paper_scores(reading, discounted, slopes, undiscounted, best):
    def measures(weight):
        score = paper_score(reading, weight)
        return score.state_share[2], score.cost

    assert_allclose(measures(0.4), discounted, rtol=0, atol=1e-6)
    assert_allclose(measures(1.0), undiscounted, rtol=0, atol=1e-6)
    assert_allclose(jax.jacrev(measures)(0.4), slopes, rtol=0, atol=1e-6)
    tuned = dfpd.tune(KEY, lambda key, weight: measures(weight)[1], {"weight": 0.5}, bounds=(0, 1))
    assert_allclose([tuned.parameters["weight"], tuned.value], best, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_thesis_heat_map():
    printed = np.loadtxt(Path(__file__).parent / "data" / "thesis_figure_3_4.txt")
    seeds, problem = 1000, dfpd.examples.thesis()
    last = shares(problem, GRID, GRID, seeds, prior=1.0, ties="last")
    first = shares(problem, GRID, GRID, 300, prior=1.0, ties="first")
    second, third = last[..., 1].mean(-1), last[..., 2]
    noise = third.std(-1).mean() / np.sqrt(seeds)
    assert_allclose(np.corrcoef(second.ravel(), printed.ravel())[0, 1], 0.85, atol=0.05)
    assert_allclose(
        np.corrcoef(first[..., 1].mean(-1).ravel(), printed.ravel())[0, 1], -0.76, atol=0.1
    )
    assert abs(second - printed).max() < 0.0044 + 3 * noise
    assert_allclose([third.mean(-1).min(), third.mean(-1).max()], [0.360, 0.366], atol=3 * noise)
    assert_allclose(third.std(-1).mean() / np.sqrt(50), 0.004, atol=0.0005)
    gain = third[1, 2] - third[10, 7]
    oracles.assert_within_noise(
        gain.mean(), -0.0019, np.hypot(gain.std() / np.sqrt(seeds), 0.0002), 3
    )


def test_no_fixed_rule_gains_much_on_the_thesis_problem():
    problem = dfpd.examples.thesis()
    rules = np.eye(2)[list(itertools.product(range(2), repeat=3))]
    best = jax.vmap(lambda rule: dfpd.evaluate_exact(problem, rule).state_share[2])(rules).max()
    assert 0.38 < best < 0.3855


@pytest.mark.slowest
def test_switching_table():
    expected = [
        [0.513, 0.538, 0.573, 0.599, 0.600, 0.569, 0.534, 0.514],
        [0.662, 0.675, 0.664, 0.669, 0.665, 0.593, 0.532, 0.491],
        [0.638, 0.648, 0.647, 0.654, 0.652, 0.592, 0.530, 0.491],
        [0.577, 0.588, 0.606, 0.627, 0.628, 0.589, 0.530, 0.493],
        [0.530, 0.554, 0.587, 0.619, 0.621, 0.585, 0.538, 0.508],
        [0.516, 0.545, 0.585, 0.614, 0.614, 0.579, 0.539, 0.517],
    ]
    weights, forgettings = [0, 0.01, 0.1, 0.4, 0.8, 1], [0.3, 0.5, 0.7, 0.85, 0.88, 0.95, 0.98, 1]
    third = shares(dfpd.examples.switching(), weights, forgettings, 1500, prior=0.3)[..., 2]
    oracles.assert_within_noise(
        third.mean(-1), expected, np.hypot(third.std(-1) / np.sqrt(1500), 0.001), 3.5
    )


@pytest.mark.slow
def test_switching_gradients():
    problem = dfpd.examples.switching()

    def share(x):
        learner = dfpd.dirichlet(prior=0.3, forgetting=x[1])
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=x[0], horizon=4)
        return dfpd.evaluate(KEY, problem, agent, runs=4096).state_share[2]

    slopes = jax.vmap(jax.grad(share))(np.array([[0.4, 0.93], [0.4, 0.6]]))
    # Both the reference and this estimate have the stated errors.
    oracles.assert_within_noise(
        slopes[[0, 1], [1, 0]], [-0.93, -0.113], np.sqrt(2) * np.array([0.02, 0.008]), 3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_runs_on_a_random_problem_are_those_of_the_numba_program(dtype):
    """Given the same uniform numbers, the two differ only where rounding decides a draw."""
    model, ideal_model, ideal_rule = oracles.random_tables(0, 4, 3)
    true_model = np.stack([model] * 20 + [model[:, ::-1]] * 20)
    ideal = dfpd.ideal(model=ideal_model.astype(dtype), rule=ideal_rule.astype(dtype))
    problem = dfpd.problem(true_model=dfpd.varying(true_model.astype(dtype)), ideal=ideal, steps=40)
    weights, forgettings, seeds = np.array([0, 0.2, 0.7, 1]), np.array([0, 0.8, 0.95, 1]), 200

    def number(seed, t, stream):
        run = jax.random.fold_in(jax.random.fold_in(KEY, seed), 0)
        return sampling.uniform(sampling.derive(sampling.derive(run, stream), t), np.float64)

    noise = jax.vmap(number)(*np.indices((seeds, 40, 2)).reshape(3, -1)).reshape(seeds, 40, 2)
    tables = true_model.cumsum(-1), np.log(ideal_model), ideal_rule, weights, forgettings
    theirs = numba_sweep._sweep(*tables, np.array(noise), 0.5, 0, 1e-6, 0.0)
    ours = shares(problem, weights.astype(dtype), forgettings.astype(dtype), seeds, prior=0.5)
    assert ours.dtype == dtype
    assert np.isclose(ours, theirs, atol=1e-6).all(-1).mean() > 0.998


@pytest.mark.slow
def test_generated_problems():
    options = {"states": 4, "actions": 3, "steps": 25}
    drifting = dfpd.examples.drifting_problem(KEY, period=10, **options).true_model.values
    assert drifting.shape == (25, 4, 3, 4)
    assert_allclose(drifting[13], 0.7 * drifting[10] + 0.3 * drifting[20])
    assert not np.allclose(drifting[10], (drifting[9] + drifting[11]) / 2)
    switching = dfpd.examples.switching_problem(KEY, period=10, **options).true_model.values
    assert np.flatnonzero(np.diff(switching, axis=0).any((1, 2, 3))).tolist() == [9, 19]
    family = jax.vmap(lambda key: dfpd.examples.random_problem(key, concentration=0.5, **options))
    models = family(jax.random.split(KEY, 1000)).true_model
    assert_allclose(models.var(), 0.25 * 0.75 / (4 * 0.5 + 1), rtol=0.03)


def test_the_chain_pays_what_its_closed_form_says():
    slip, small, large, states = 0.3, 1.5, 7.0, 4
    problem = dfpd.examples.chain(slip=slip, small=small, large=large, states=states)
    for action, onward in enumerate([1 - slip, slip]):
        score = dfpd.evaluate_exact(problem, np.eye(2)[[action] * states], long_run=True)
        assert -score.stage_cost == pytest.approx(small * (1 - onward) + large * onward**states)
    with pytest.raises(ValueError, match=r"slip is 1\.2"):
        dfpd.examples.chain(slip=1.2)
