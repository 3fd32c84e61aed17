"""The stationary solver on hard models, by both of its methods, and long-run averages."""

import jax
import numpy as np
import pytest
import quantecon
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests import oracles

# All the models of a size have one shape, so each size is compiled once. The larger is matrix-free.
SIZES = pytest.mark.parametrize("states", [20, 600])


def walks(states, *actions):
    """Two actions, each three pairs of a move round a ring and its probability."""
    moves, chances = np.moveaxis(np.array(actions * (3 - len(actions))), -1, 0)
    successors = (np.arange(states)[:, None, None] + moves[None].astype(int)) % states
    return successors, np.tile(chances, (states, 1, 1))


CYCLE = [(1, 1), (0, 0), (0, 0)]
STAY = [(0, 1), (0, 0), (0, 0)]
MODELS = {
    "random": lambda n: oracles.random_slots(n, n, 2, 3),
    "deterministic": lambda n: (
        np.stack([walks(n, CYCLE)[0][:, 0], oracles.random_slots(1, n, 1, 3)[0][:, 0]], 1),
        walks(n, CYCLE)[1],
    ),
    "one long cycle": lambda n: walks(n, CYCLE),
    "period two": lambda n: walks(n, [(1, 0.5), (-1, 0.5), (0, 0)], [(3, 0.6), (-1, 0.4), (0, 0)]),
    "sticky": lambda n: walks(
        n, [(0, 0.98), (1, 0.01), (-1, 0.01)], [(0, 0.99), (2, 0.01), (0, 0)]
    ),
    "stay or go": lambda n: walks(n, STAY, CYCLE),
}


def losses(states):
    return np.random.default_rng(0).random((states, 2))


def closed(slots, rule):
    """The chain of a rule, as a SciPy matrix."""
    mixing = scipy.sparse.block_diag([scipy.sparse.csr_array(x[None]) for x in np.asarray(rule)])
    return (mixing @ oracles.as_matrix(*slots)).tocsc()


@SIZES
@pytest.mark.parametrize("gamma", [0.9, 0.9999])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_values_and_policies_agree_with_quantecon(name, gamma, states):
    slots, loss = MODELS[name](states), losses(states)
    pairs = np.divmod(np.arange(2 * states), 2)
    peer = quantecon.markov.DiscreteDP(-loss.ravel(), oracles.as_matrix(*slots), gamma, *pairs)
    truth = peer.solve("policy_iteration", max_iter=10_000)
    model, ideal = dfpd.sparse_model(*slots), dfpd.ideal(loss=loss)
    plan = dfpd.solve(model, ideal, gamma=gamma)
    assert_allclose(plan.value, -truth.v, rtol=1e-9)
    assert_array_equal(plan.rule.argmax(1), truth.sigma)
    terms = 2 * (abs(loss).max() + np.ptp(truth.v))
    rough = dfpd.solve(model, ideal, gamma=gamma, tolerance=1e-2 * (1 - gamma) / terms)
    assert_allclose(rough.value, -truth.v, rtol=0, atol=1e-2)


@SIZES
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_gain_solves_bellmans_equation_and_is_the_long_run_cost(name, states):
    slots, loss = MODELS[name](states), losses(states)
    model, ideal = dfpd.sparse_model(*slots), dfpd.ideal(loss=loss)
    plan = dfpd.solve(model, ideal)
    best = (loss + (oracles.as_matrix(*slots) @ np.asarray(plan.value)).reshape(-1, 2)).min(1)
    assert_allclose(best, plan.value + plan.gain, rtol=1e-12, atol=1e-9)
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=1)
    assert_allclose(dfpd.evaluate_exact(problem, plan, long_run=True).cost, plan.gain, rtol=1e-6)


@SIZES
def test_a_huge_cost_is_paid_once_to_escape_a_small_one_for_ever(states):
    """Only the last state is free to stay in, and the way there costs 1e11."""
    slots, loss = walks(states, STAY, [(0, 1), (0, 0), (0, 0)]), np.ones((states, 2))
    slots[0][:, 1], loss[:, 1], loss[-1] = states - 1, 1e11, 0
    plan = dfpd.solve(dfpd.sparse_model(*slots), dfpd.ideal(loss=loss))
    assert_allclose(plan.value - plan.value[-1], np.r_[np.full(states - 1, 1e11), 0], rtol=1e-12)


@SIZES
@pytest.mark.slow
def test_dead_ends_are_avoided_and_a_model_with_no_single_gain_is_refused(states):
    slots, loss = oracles.random_slots(3, states, 2, 3), losses(states)
    slots[0][:, 0] %= states // 2
    loss[-3:] = np.inf
    plan = dfpd.solve(dfpd.sparse_model(*slots), dfpd.ideal(loss=loss))
    assert_array_equal(np.isinf(plan.value), np.arange(states) >= states - 3)
    assert closed(slots, plan.rule)[:-3, -3:].sum() == 0

    upper = np.arange(states)[:, None, None] >= states // 2
    halves = dfpd.sparse_model(slots[0] % (states // 2) + upper * (states // 2), slots[1])
    with pytest.raises(ValueError, match=r"terminal_states, set gamma .* give a horizon"):
        dfpd.solve(halves, dfpd.ideal(loss=losses(states) + upper[..., 0]))


@SIZES
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_drifting_values_never_pass_for_a_solution(seed, states):
    """Moves lead only downwards, to two ends that differ in cost, which is often just a little."""
    rng = np.random.default_rng(seed)
    successors = np.maximum(
        np.arange(states)[:, None, None] - rng.integers(4, size=(states, 2, 3)), 0
    )
    successors[1] = 1
    model = dfpd.sparse_model(successors, rng.dirichlet(np.ones(3), (states, 2)))
    loss = rng.random((states, 2)) * np.where(rng.random((states, 2)) < 0.1, 1e6, 1)
    loss[:2] = [[0.0], [10.0 ** -rng.integers(4)]]
    with pytest.raises(ValueError, match="differ in long-run cost"):
        dfpd.solve(model, dfpd.ideal(loss=loss))


@SIZES
def test_one_huge_cost_does_not_excuse_the_other_states(states):
    """A corridor to the free state 1. Nothing enters state 0."""
    slots, loss = (
        walks(states, [(1, 1), (0, 0), (0, 0)], [(-1, 1), (0, 0), (0, 0)]),
        np.ones((states, 2)),
    )
    slots[0][1], slots[0][-1, 0], loss[1], loss[0] = 1, states - 1, 0, 1e20
    slots[0][0] = 1
    plan = dfpd.solve(dfpd.sparse_model(*slots), dfpd.ideal(loss=loss), gamma=0.999)
    assert_allclose(plan.value[1:], (1 - 0.999 ** np.arange(states - 1)) / 0.001, atol=1e-9)


def wells(states, drift, escape):
    """A walk that costs 0 in its lower half and 1 in its upper. State 0 may lead to a trap."""
    upper = np.arange(states) >= states // 2
    successors = np.clip(np.arange(states)[:, None, None] + [[[1, -1, 0]] * 2], 2, states - 1)
    up = np.where(upper, 1 - drift, drift)
    chances = np.stack([up, 1 - up, 0 * up], -1)[:, None].repeat(2, 1)
    successors[0], successors[1], chances[0] = [1, 2, 2], 1, [escape, 1 - escape, 0]
    loss = np.tile(upper[:, None] * 1.0, 2)
    loss[1] = 2
    return successors, chances, loss


def long_run_cost(successors, chances, loss):
    model, ideal = dfpd.sparse_model(successors, chances), dfpd.ideal(loss=loss)
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=1)
    return dfpd.evaluate_exact(problem, np.full(loss.shape, 0.5), long_run=True).cost


@SIZES
@pytest.mark.parametrize("escape", [0, 0.3])
@pytest.mark.slow
def test_a_rare_move_between_two_wells_gives_the_right_average_or_an_error(states, escape):
    tables = wells(states, 0.01, escape)
    if states <= 512:
        # The lower well is two states shallower, so it holds 1 part in 99**2 + 1.
        expected = 2 * escape + (1 - escape) * 99**2 / (99**2 + 1)
        assert_allclose(long_run_cost(*tables), expected)
    else:
        with pytest.raises(ValueError, match="mixes too slowly"):
            long_run_cost(*tables)


@SIZES
def test_a_large_chain_that_splits_is_averaged_over_its_parts(states):
    assert_allclose(long_run_cost(*wells(states, 0.9, 0.3)), 2 * 0.3 + 0.7 / 2, rtol=1e-6)


@pytest.mark.slow
def test_a_long_episode_and_its_gradient_match_the_gamblers_ruin():
    """A fair walk from s takes s (n - s) steps to reach 0 or n."""
    slots = walks(600, [(1, 0.5), (-1, 0.5), (0, 0)])
    model, durations = dfpd.sparse_model(*slots), np.arange(600) * (600 - np.arange(600))

    def total(cost):
        plan = dfpd.solve(model, dfpd.ideal(loss=cost * np.ones((600, 2)), terminal_states=[0]))
        return plan.value[300], plan.value

    slope, value = jax.grad(total, has_aux=True)(2.0)
    assert_allclose(value, 2 * durations, rtol=1e-9)
    assert_allclose(slope, durations[300], rtol=1e-9)


@pytest.mark.slow
def test_batched_matrix_free_gradients_match_finite_differences():
    ideal = dfpd.ideal(loss=losses(600), rule=np.full((600, 2), 0.5))
    direction = np.random.default_rng(1).normal(size=(600, 2, 3))

    @jax.value_and_grad
    def cost(x, successors, chances):
        chances = chances * jax.numpy.exp(x[1] * direction)
        model = dfpd.sparse_model(successors, chances / chances.sum(-1, keepdims=True))
        plan = dfpd.solve(model, ideal, weight=x[0])
        problem = dfpd.problem(true_model=model, ideal=ideal, steps=1)
        return dfpd.evaluate_exact(problem, plan, long_run=True).cost + plan.gain + plan.value[7]

    points = np.array([0.7, 0.0]) + 1e-6 * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
    costs = jax.jit(jax.vmap(cost, (0, None, None)))
    for slots in (MODELS["random"](600), MODELS["period two"](600)):
        values, slopes = costs(points, *slots)
        assert_allclose(slopes[0], (values[1:3] - values[3:]) / 2e-6, rtol=1e-5)


def test_the_long_run_of_a_split_chain_depends_on_the_start():
    """State 0 leads for good to state 1, or to a cycle of 2 and 3. State 4 is never reached."""

    def score(chance):
        model = jax.numpy.array(np.eye(5)[[0, 1, 3, 2, 4]])
        model = model.at[0].set(jax.numpy.array([0.5, chance / 2, (1 - chance) / 2, 0, 0]))
        ideal = dfpd.ideal(loss=[[9.0], [1.0], [2.0], [4.0], [np.inf]])
        problem = dfpd.problem(true_model=model[:, None], ideal=ideal, steps=1)
        return dfpd.evaluate_exact(problem, np.ones((5, 1)), long_run=True)

    assert_allclose(score(0.2).state_share, [0, 0.2, 0.4, 0.4, 0], atol=1e-7)
    assert_allclose(jax.value_and_grad(lambda x: score(x).cost)(0.2), (2.6, -2), rtol=1e-6)


def test_the_long_run_of_episodes_is_the_limit_of_long_runs():
    model, ideal_model, rule = oracles.random_tables(4)
    ideal = dfpd.ideal(model=ideal_model, rule=rule, terminal_states=[2])
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=10**6)
    limit, long = (dfpd.evaluate_exact(problem, rule, long_run=flag) for flag in (True, False))
    for name, x in long.measures.items():
        assert_allclose(limit.measures[name], x, atol=1e-5)
    with pytest.raises(ValueError, match="long_run needs a stationary rule"):
        dfpd.evaluate_exact(dfpd.examples.switching(), np.full((3, 2), 0.5), long_run=True)


@pytest.mark.slow
def test_a_discounted_gradient_without_a_matrix_is_the_discounted_occupancy():
    slots, loss = MODELS["random"](600), losses(600)

    def value(loss):
        plan = dfpd.solve(dfpd.sparse_model(*slots), dfpd.ideal(loss=loss), gamma=0.99)
        return plan.value[0], plan.rule

    slope, rule = jax.grad(value, has_aux=True)(loss)
    visits = np.linalg.inv(np.eye(600) - 0.99 * closed(slots, rule).toarray())[0]
    assert_allclose(slope, visits[:, None] * rule, atol=1e-10)


def test_a_free_goal_of_a_large_model_stays_at_exactly_zero():
    """Rounding that reached it would take fifty times as long to remove as the rest of the work."""
    ahead = np.minimum(np.arange(600)[:, None, None] + np.array([[0, 1], [1, 9]])[None], 599)
    model = dfpd.sparse_model(ahead, np.full(ahead.shape, 0.5))
    loss = (np.arange(600) < 599)[:, None].repeat(2, 1) * 1.0
    ideal = dfpd.ideal(loss=loss, rule=np.full((600, 2), 0.5))
    value = np.asarray(dfpd.solve(model, ideal, gamma=0.99).value)
    assert value[-1] == 0
    logits = np.log(0.5) - loss - 0.99 * value[ahead].mean(-1)
    assert_allclose(value, -np.logaddexp(*logits.T), rtol=1e-12, atol=1e-14)
