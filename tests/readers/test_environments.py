"""Reading Gymnasium's tables."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests.readers.corridor import Corridor, best_returns

FORMATS = pytest.mark.parametrize("sparse", [False, True])


def optimum(problem, horizon):
    mdp = dataclasses.replace(problem.ideal, rule=None)
    return -dfpd.solve(problem.true_model, mdp, horizon=horizon).value[0]


@FORMATS
def test_frozen_lake_has_its_published_value(sparse):
    lake = dfpd.from_gymnasium("FrozenLake-v1", sparse=sparse)
    assert_allclose(optimum(lake, lake.steps) @ lake.start, 0.744190, atol=1e-6)
    assert lake.action_names == ("left", "down", "right", "up")
    assert_array_equal(lake.ideal.rule, np.full((16, 4), 0.25))


def test_cliff_walking_ends_at_a_goal_that_is_not_absorbing():
    cliff = dfpd.from_gymnasium("CliffWalking-v1")
    assert (cliff.size, cliff.steps, cliff.ideal.terminal_states) == ((48, 4), 200, (47,))
    assert optimum(cliff, 100) @ cliff.start == -13


def test_a_successor_that_is_repeated_with_different_rewards_gets_their_mean():
    env = gymnasium.make("CliffWalking-v1", is_slippery=True)
    cliff = dfpd.from_gymnasium(env)
    assert_allclose([cliff.true_model[36, 0, 36], cliff.ideal.loss[36, 0, 36]], [2 / 3, 50.5])
    assert_allclose(optimum(cliff, 100)[:47], best_returns(env, 100)[:47], rtol=1e-12)


def test_taxi_keeps_its_states_and_agrees_with_value_iteration():
    env = gymnasium.make(max(name for name in gymnasium.registry if name.startswith("Taxi")))
    taxi = dfpd.from_gymnasium(env)
    delivered = np.array([len({*list(env.unwrapped.decode(s))[2:]}) == 1 for s in range(500)])
    assert (taxi.true_model.shape, taxi.steps) == ((500, 6, 500), 200)
    assert_array_equal(taxi.ideal.terminal_states, delivered.nonzero()[0])
    assert_allclose(optimum(taxi, 20), best_returns(env, 20) * ~delivered, atol=1e-12)
    assert_allclose(taxi.start, env.unwrapped.initial_state_distrib)


@FORMATS
def test_a_state_that_is_entered_with_and_without_termination(sparse):
    problem = dfpd.from_gymnasium(Corridor(), sparse=sparse)
    assert problem.state_names == ("10", "11", "12", "terminated")
    assert problem.action_names == ("-1", "0")
    assert_allclose(optimum(problem, 5), [*best_returns(Corridor(), 5), 0], rtol=1e-12)


def test_a_large_table_is_sparse_and_is_refused_if_it_must_be_dense():
    env = Corridor()
    env.observation_space = gymnasium.spaces.Discrete(100_000)
    env.P = {s: {a: [(1, s // 2, a, s < 2)] for a in (-1, 0)} for s in range(100_000)}
    problem = dfpd.from_gymnasium(env, start=99_999)
    assert_array_equal(problem.true_model.successors[501], [[250], [250]])
    assert_array_equal(problem.ideal.loss[501], [1, 0])
    assert problem.ideal.terminal_states == (0,)
    with pytest.raises(ValueError, match="sparse=True"):
        dfpd.from_gymnasium(env, start=99_999, sparse=False)


def test_the_shortest_time_limit_sets_the_steps():
    env = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.TimeLimit(Corridor(), 7), 9)
    assert dfpd.from_gymnasium(env).steps == 7
    assert dfpd.from_gymnasium(env, steps=50).steps == 50


def altered(**attributes):
    env = Corridor()
    vars(env).update(attributes)
    return env


def with_outcomes(*outcomes):
    env = Corridor()
    env.P[11][0] = outcomes
    return env


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("FrozenLak-v1", "cannot make 'FrozenLak-v1'.*FrozenLake"),
        ("CartPole-v1", "no transition table P"),
        (3, "one Gymnasium environment or its id"),
        (gymnasium.wrappers.TransformReward(Corridor(), abs), "wrapper TransformReward"),
        (altered(fickle_passenger=True), "fickle passenger"),
        (altered(action_space=gymnasium.spaces.MultiBinary(2)), "action_space must be Discrete"),
        (altered(initial_state_distrib=None), "give start="),
        (altered(initial_state_distrib=[1, 0]), r"start has shape \(2,\)"),
        (altered(P={}), r"P\[10\]\[-1\] must list outcomes"),
        (with_outcomes((1, 9, 0, False)), r"P\[11\]\[0\] must list outcomes"),
        (with_outcomes((1, 10, 0)), r"P\[11\]\[0\] must list outcomes"),
        (with_outcomes((2, 10, 0, False), (-1, 10, 0, False)), r"P\[11\]\[0\] .* negative"),
        (with_outcomes((0.5, 10, 0, False)), "state 1, action 1 sums to 0.5"),
    ],
)
def test_a_table_that_would_mislead_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        dfpd.from_gymnasium(env)
