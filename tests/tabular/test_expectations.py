"""Scores do not depend on the precision or the units, however slowly a chain mixes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.core.sampling import running_counts
from tests import oracles

KEY = jax.random.key(0)


def halves(seed, states, rarity):
    """A chain of two halves, in which the last slot of each row is a rare move to the other."""
    rng, half = np.random.default_rng(seed), states // 2
    numbers = np.arange(states)
    successors = rng.integers(half, size=(states, 4))
    successors[:, 0] = (numbers + 1) % half
    successors += numbers[:, None] // half * half
    successors[:, 3] = (numbers + half) % states
    rare = rarity * rng.uniform(0.1, 1, (states, 1))
    chances = np.hstack([rng.dirichlet(np.ones(3), states) * (1 - rare), rare])
    return successors[:, None], chances[:, None], rng.random(states) + 100 * (numbers // half)


def by_elimination(matrix):
    """The stationary distribution, by the method of Grassmann, Taksar and Heyman."""
    matrix, shares = matrix.copy(), np.ones(len(matrix), matrix.dtype)
    for k in range(len(matrix) - 1, 0, -1):
        matrix[:k, k] /= matrix[k, :k].sum()
        matrix[:k, :k] += np.outer(matrix[:k, k], matrix[k, :k])
    for k in range(1, len(matrix)):
        shares[k] = shares[:k] @ matrix[:k, k]
    return shares / shares.sum()


def chain_problem(model, loss, steps=1, **more):
    ideal = dfpd.ideal(loss=loss[:, None], terminal_states=more.pop("terminal_states", ()))
    return dfpd.problem(true_model=model, ideal=ideal, steps=steps, **more)


@pytest.mark.parametrize(
    ("states", "x64", "rarities", "errors"),
    [
        (6, False, (1e-2, 1e-8, 1e-25), (3e-7, 3e-6)),
        (6, True, (1e-2, 1e-16, 1e-200), (1e-13, 1e-12)),
        (514, False, (1e-6, 1e-10), (3e-7, 1e-5)),
    ],
)
@pytest.mark.slow
def test_the_long_run_of_a_chain_that_nearly_splits_and_its_gradient(states, x64, rarities, errors):
    upper = np.zeros((states, 1, 4))
    upper[states // 2 :, :, 3] = 1

    @jax.jit
    @jax.value_and_grad
    def cost(x, successors, chances, loss):
        problem = chain_problem(dfpd.sparse_model(successors, chances * (1 + x * upper)), loss)
        return dfpd.evaluate_exact(problem, np.ones((states, 1)), long_run=True).cost

    for seed, rarity in enumerate(rarities):
        successors, chances, loss = halves(seed, states, rarity)
        moved = chances * (1 + 1e-20j * upper)  # A complex step gives the derivative to rounding.
        matrix = np.zeros((states, states), complex)
        np.add.at(matrix, (np.arange(states)[:, None, None], successors), moved)
        truth = by_elimination(matrix / matrix.sum(1, keepdims=True)) @ loss
        with jax.enable_x64(x64):
            value, slope = cost(0.0, successors, chances, loss)
        assert_allclose(value, truth.real, rtol=errors[0])
        assert_allclose(slope, truth.imag * 1e20, rtol=errors[1])


def test_a_large_chain_that_restarts_has_its_long_run_to_rounding():
    successors, chances, loss = halves(0, 514, 1e-11)
    start = np.r_[0, 0.1, 0.2, 0.7, np.zeros(510)]
    model = dfpd.sparse_model(successors, chances)
    problem = chain_problem(model, loss, start=start, terminal_states=[0])
    matrix = oracles.densify(successors, chances)[:, 0]
    truth = by_elimination((matrix + np.outer(matrix[:, 0], start))[1:, 1:]) @ loss[1:]
    score = dfpd.evaluate_exact(problem, np.ones((514, 1)), long_run=True)
    assert_allclose(score.cost, truth, rtol=1e-13)


def test_a_move_too_rare_for_float64_is_refused():
    """Each well is left by two moves of 1e-200 in a row."""
    rare = 1e-200
    model = [[1, rare, 0, 0], [1, 0, 0, rare], [rare, 0, 0, 1], [0, 0, rare, 1]]
    problem = chain_problem(np.array(model)[:, None], np.arange(4.0))
    with pytest.raises(ValueError, match="once in 1e308 steps"):
        dfpd.evaluate_exact(problem, np.ones((4, 1)), long_run=True)


def test_float32_follows_a_slow_chain_over_a_long_run():
    steps, cases = 2**17, [halves(seed, 6, 10.0**-seed) for seed in range(3, 9)]
    models = np.stack([oracles.densify(*case[:2]) for case in cases])
    losses = np.stack([case[2] for case in cases])

    def cost(model, loss):
        return dfpd.evaluate_exact(chain_problem(model, loss, steps), np.ones((6, 1))).cost

    total, power = np.broadcast_to(np.eye(6), (6, 6, 6)), models[:, :, 0]
    for _ in range(17):
        total, power = total + power @ total, power @ power
    with jax.enable_x64(False):
        costs = jax.jit(jax.vmap(cost))(models, losses)
    assert_allclose(costs, (total[:, 0] * losses).sum(-1) / steps, rtol=3e-7)


@pytest.mark.parametrize("form", [{}, {"episodes": 2}], ids=str)
@pytest.mark.slowest
def test_sampled_scores_in_float32_and_in_any_units_are_those_of_float64(form):
    """The chain's chances are exact in both precisions, so both draw the same runs."""
    model = np.array([[[0.5, 0.5, 0]], [[0.25, 0.75 - 2**-10, 2**-10]], [[0, 0, 0]]])
    loss = np.random.default_rng(0).random(3)

    @jax.jit
    @jax.vmap
    def scores(loss):
        problem = chain_problem(model, loss, 1000, terminal_states=[2])
        return dfpd.evaluate(KEY, problem, np.ones((3, 1)), runs=300, **form)

    units, offsets = np.array([1e-30, 1e-9, 1, 1e9, 1e30, 1]), np.array([0, 0, 0, 0, 0, 1e4])
    with jax.enable_x64(False):
        single = scores(units[:, None] * loss + offsets[:, None])
    double = scores(loss + offsets[:, None])
    units = units.reshape(-1, *[1] * len(form))
    assert_allclose(single.cost / units, double.cost, rtol=4e-7)
    assert_allclose((single.error.cost / units)[:-1], double.error.cost[:-1], rtol=1e-5)
    assert_allclose(single.occupancy, double.occupancy, rtol=4e-7)


@pytest.mark.parametrize("size", [3, 40])
def test_a_rare_transition_keeps_its_chance_in_float32_wherever_it_is_in_the_row(size):
    rng = np.random.default_rng(0)
    rows = rng.random((500, size)) * 10.0 ** rng.choice([0, -7, -9, -np.inf], (500, size))
    rows[0], rows[1:, 1] = 0, rng.random(499)
    rows[1:] /= rows[1:].sum(-1, keepdims=True)
    sums = np.asarray(jax.jit(running_counts)(jnp.float32(rows)), np.int64)
    chances = np.diff(sums, prepend=-1) / 2**31
    assert_allclose(chances, rows, rtol=4e-7, atol=2**-32)
    assert (chances[rows == 0] == 0).all()
    assert chances.sum(-1).tolist() == [0] + [1] * 499
