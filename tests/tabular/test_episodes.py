"""Designs with terminal states."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles

PRECISIONS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def frozen_lake(dtype):
    tiles, moves = "SFFFFHFHFFFHHFFG", [(0, -1), (1, 0), (0, 1), (-1, 0)]
    model, loss = np.zeros((2, 16, 4, 16), dtype)
    for state, action, slip in np.ndindex(16, 4, 3):
        row, column = np.clip(np.add(divmod(state, 4), moves[(action + slip - 1) % 4]), 0, 3)
        model[state, action, 4 * row + column] += 1 / 3
    loss[..., 15] = -1
    return model, dfpd.ideal(
        loss=loss, terminal_states=[i for i, x in enumerate(tiles) if x in "HG"]
    )


def goal_corridor(dtype):
    """Only the goal pays, so every rule that gets there is as good as any other."""
    model = np.eye(6, dtype=dtype)[np.clip(np.arange(6)[:, None] + [[-1, 1]], 0, 5)]
    loss = np.zeros_like(model)
    loss[..., 5] = -1
    return model, dfpd.ideal(loss=loss, terminal_states=[5])


@PRECISIONS
@pytest.mark.slow
def test_frozen_lake(dtype):
    model, ideal = frozen_lake(dtype)
    assert_allclose(-dfpd.solve(model, ideal, horizon=100).value[0, 0], 0.744190, atol=1e-6)
    plan = dfpd.solve(model, ideal)
    assert_allclose(-plan.value[0], 14 / 17, rtol=100 * np.finfo(dtype).eps)
    chain = np.einsum("sa,sat->st", plan.rule, model.astype(float))
    chain[list(ideal.terminal_states)] = np.eye(16)[list(ideal.terminal_states)]
    assert_allclose(np.linalg.matrix_power(chain, 2000)[0, 15], 14 / 17, rtol=1e-4)


@PRECISIONS
@pytest.mark.slowest
def test_frozen_lake_is_solved_however_its_rounding_falls(dtype):
    model, ideal = frozen_lake(dtype)
    eps = np.finfo(dtype).eps
    models = model[None] * (1 + eps * np.random.default_rng(0).integers(-1, 2, (300, *model.shape)))
    values = jax.vmap(lambda model: dfpd.solve(model, ideal).value[0])(models.astype(dtype))
    assert_allclose(values, -14 / 17, rtol=100 * eps)


@pytest.mark.slow
def test_a_tie_rule_that_never_collects_the_reward_is_refused():
    model, ideal = goal_corridor(np.float64)
    assert_allclose(dfpd.solve(model, ideal, ties="last").value, [-1] * 5 + [0])
    with pytest.raises(ValueError, match="never ends an episode"):
        dfpd.solve(model, ideal, ties="first")
    with pytest.raises(ValueError, match="never ends an episode"):
        dfpd.solve(*frozen_lake(np.float64), ties="last")


@PRECISIONS
@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.slowest
def test_rounding_does_not_lure_the_solver_into_rules_that_barely_end(dtype, noise):
    model, ideal = goal_corridor(dtype)
    others = np.random.default_rng(0).dirichlet(np.ones(6), (200, 6, 2))
    models = ((1 - noise) * model[None] + noise * others).astype(dtype)
    values = jax.vmap(lambda model: dfpd.solve(model, ideal).value)(models)
    assert_allclose(values[:, :5], -1, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_a_float32_agent_learns_a_task_with_only_a_goal():
    model, ideal = goal_corridor(np.float32)
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=300)
    agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(prior=0.1))
    assert dfpd.evaluate(jax.random.key(0), problem, agent, runs=200).state_share[5] > 0


@pytest.mark.parametrize(("horizon", "chance"), [(100_000, 1e-6), (None, 1e-3)])
@pytest.mark.slowest
def test_float32_rules_stay_right_when_episodes_are_long(horizon, chance):
    model, _, rule = oracles.random_tables(0, 4)
    model[..., 3] = chance
    model /= model.sum(-1, keepdims=True)
    loss = np.random.default_rng(1).uniform(0, 10, (4, 2))

    def design(dtype):
        ideal = dfpd.ideal(loss=loss.astype(dtype), rule=rule.astype(dtype), terminal_states=[3])
        return dfpd.solve(model.astype(dtype), ideal, horizon=horizon)

    single, double = design(np.float32), design(np.float64)
    assert_allclose(single.rule[..., :3, :], double.rule[..., :3, :], atol=2e-6)
    assert_allclose(single.value, double.value, rtol=1e-5)


@pytest.mark.parametrize("states", [4, 12])
@pytest.mark.slowest
def test_discounted_episodes_have_the_values_and_gradient_of_a_long_horizon(states):
    model, ideal_model, rule = oracles.random_tables(1, states)
    ideal = dfpd.ideal(model=ideal_model, rule=rule, terminal_states=[1, 3])

    def values(gamma, horizon):
        plan = dfpd.solve(model, ideal, weight=0.7, gamma=gamma, horizon=horizon)
        return (plan.value.reshape(-1, states)[0],) * 2

    stationary, finite = (jax.jacfwd(values, has_aux=True)(0.9, horizon) for horizon in (None, 300))
    assert_allclose(stationary, finite, atol=1e-11)
    assert stationary[1][1] == stationary[1][3] == 0


def test_terminal_states_give_absolute_values():
    model = np.array([[[0.5, 0.5, 0]], [[0, 0.75, 0.25]], [[0, 0, 0]]])
    ideal = dfpd.ideal(loss=np.ones((3, 1)), final_loss=[0, 0, 99], terminal_states=[2])
    assert_allclose(dfpd.solve(model, ideal).value, [6, 4, 0])
    assert dfpd.solve(model, ideal).gain == 0
    assert_allclose(dfpd.solve(model, ideal, horizon=2).value, [[2, 1.75, 0], [1, 1, 0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.slow
def test_a_corridor_whose_first_rule_never_arrives(dtype, terminal):
    """Standing still looks cheapest at first, so Newton's first system is singular."""
    states = 30
    model = np.stack([np.eye(states), np.eye(states, k=1)], 1).astype(dtype)
    model[-1, 1, -1] = 1
    loss = np.tile(np.array([1, 2], dtype), (states, 1))
    loss[-1] = 0
    plan = dfpd.solve(model, dfpd.ideal(loss=loss, terminal_states=[states - 1] * terminal))
    assert_allclose(plan.value - plan.value[-1], 2 * np.arange(states)[::-1], atol=1e-4)
    assert (plan.rule[:-1, 1] == 1).all()
