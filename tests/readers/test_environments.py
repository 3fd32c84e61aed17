"""Reading Gymnasium's tables."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests.readers.corridor import Board, Corridor, best_returns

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
        (altered(action_space=gymnasium.spaces.Box(0, 1)), "action_space must be Discrete"),
        (altered(action_space=gymnasium.spaces.MultiBinary(70)), "Numbering the 1,180,.* elements"),
        (altered(step=print), "overrides step"),
        (altered(reset=print), "overrides reset"),
        (altered(initial_state_distrib=[0.5, 0.5, 0]), "reset does not draw"),
        (type("TimeLimit", (gymnasium.Wrapper,), {})(Corridor()), "wrapper TimeLimit"),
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


def test_a_subclass_that_changes_the_step():
    class Windy(FrozenLakeEnv):
        def step(self, action):
            return super().step(0 if self.np_random.random() < 0.3 else action)

    with pytest.raises(ValueError, match="step"):
        dfpd.from_gymnasium(Windy(is_slippery=False))
    assert dfpd.from_gymnasium(Windy(), trust_table=True).size == (16, 4)


def test_a_subclass_that_changes_the_table_or_whose_start_is_given_is_read_and_left_alone():
    class Taxed(FrozenLakeEnv):
        def __init__(self):
            super().__init__()
            self.P[0][0] = [(1.0, 0, -1, False)]

        def reset(self, **options):
            super().reset(**options)
            self.s = 4
            return 4, {}

    env = Taxed()
    env.reset(seed=3)
    generator = env.np_random.bit_generator.state
    assert dfpd.from_gymnasium(env, start=4).ideal.loss[0, 0, 0] == 1
    assert (env.s, env.np_random.bit_generator.state) == (4, generator)


def lake(change):
    """A lake of one class, whose step passes the table's outcomes through `change`."""

    def step(self, action):
        outcomes = change(self.P[self.s][action], self.np_random)
        _, self.s, reward, end = outcomes[self.np_random.integers(len(outcomes))]
        return self.s, reward, end, False, {}

    def reset(self, *, seed=None):
        gymnasium.Env.reset(self, seed=seed)
        self.s = 0
        return 0, {}

    env = type("Lake", (gymnasium.Env,), {"step": step, "reset": reset})()
    vars(env).update(vars(FrozenLakeEnv()))
    return env


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row, rng: [*row, row[1], row[1]], "other probabilities"),
        (lambda row, rng: row if rng.random() > 0.01 else [(1, 0, 0, False)], "elsewhere"),
        (lambda row, rng: [(p, to, r, end or to == 1) for p, to, r, end in row], "elsewhere"),
        (lambda row, rng: [(p, to, r - 1e-9, end) for p, to, r, end in row], "other rewards"),
    ],
)
def test_a_step_that_belies_its_own_table_is_found_out(change, message):
    with pytest.raises(ValueError, match=f"step .*{message}"):
        dfpd.from_gymnasium(lake(change))


def test_a_table_may_give_the_mean_of_a_noisy_reward():
    env = lake(lambda row, rng: [(p, to, r + rng.normal(), end) for p, to, r, end in row])
    assert dfpd.from_gymnasium(env).ideal.loss.min() == -1


def test_a_table_over_tuples_is_flattened_in_c_order():
    board = dfpd.from_gymnasium(Board())
    assert board.state_names == ("(1, 0)", "(1, 1)", "(1, 2)", "(2, 0)", "(2, 1)", "(2, 2)")
    assert board.action_names == ("(0, 0)", "(0, 1)", "(1, 0)", "(1, 1)")
    assert board.true_model.argmax(-1)[::5].tolist() == [[0, 1, 3, 4], [5, 3, 2, 0]]
    assert board.start.argmax() == 1


def test_a_time_limit_inside_step_must_be_given():
    class Hurried(gymnasium.Env):
        __init__, move = Corridor.__init__, Corridor.step

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.state, self.age = 10, 0
            return self.state, {}

        def step(self, action):
            self.age += 1
            return *self.move(action)[:3], self.age == 3, {}

    with pytest.raises(ValueError, match=r"after 3 steps.* steps="):
        dfpd.from_gymnasium(Hurried())
    assert dfpd.from_gymnasium(Hurried(), steps=3).steps == 3
