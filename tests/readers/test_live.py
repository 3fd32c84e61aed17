"""Running agents through Gymnasium's reset and step."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests.compilations import count_compilations
from tests.readers.corridor import Corridor

KEY = jax.random.key(0)
EVEN = np.full((4, 2), 0.5)


class Witness:
    """Takes one action, counts the episodes that it is told have ended, and reports its clock."""

    def __init__(self, action):
        self.action = action

    def init(self):
        return jnp.int32(0)

    def act(self, key, ends, t, state):
        rule = 1.0 * (jnp.arange(2) == self.action)
        return dfpd.Decision(action=self.action, rule=rule, info={"t": t}), ends

    def update(self, ends, state, action, next_state, done):
        return ends + done


@pytest.mark.slow
def test_returns_on_frozen_lake_agree_with_the_exact_value():
    lake = dfpd.from_gymnasium("FrozenLake-v1")
    plan = dfpd.solve(lake.true_model, lake.ideal, horizon=100, temperature=1e-6)
    run = dfpd.run_gymnasium(KEY, "FrozenLake-v1", plan, episodes=300)
    assert run.returns.shape == (300,)
    assert abs(run.returns.mean() - 0.744190) < 3 * np.sqrt(0.744 * 0.256 / 300)
    assert run.history.lengths.max() == 100
    assert run.history.action.values.tolist() == ["left", "down", "right", "up"]


def test_a_live_run_agrees_with_exact_evaluation():
    exact = dfpd.evaluate_exact(dfpd.from_gymnasium(Corridor(), steps=5000), EVEN)
    history = dfpd.run_gymnasium(KEY, Corridor(), EVEN, steps=5000).history
    visits = np.bincount(2 * history.states + history.actions, minlength=8).reshape(4, 2)
    assert_allclose(visits / 5000, exact.occupancy, atol=0.025)
    assert_allclose(-history.rewards.mean(), exact.stage_cost, atol=0.08)
    assert history.state.values.tolist() == [10, 11, 12]


def test_truncation_resets_the_environment_but_is_not_termination():
    run = dfpd.run_gymnasium(KEY, TimeLimit(Corridor(), 3), Witness(1), steps=8)
    assert_array_equal(run.history.truncated, [0, 0, 1, 0, 0, 1, 0, 0])
    assert_array_equal(run.returns, [-3, -3])
    assert_array_equal(run.history.lengths, [3, 3])
    assert_array_equal(run.history.info_t, range(8))
    assert run.memory == 0

    run = dfpd.run_gymnasium(KEY, TimeLimit(Corridor(), 3), Witness(0), steps=100)
    assert 0 < run.memory == run.history.terminated.sum().item() < len(run.returns)


def test_a_plan_with_a_horizon_starts_again_with_each_episode():
    wait_then_go = dfpd.varying(np.eye(2)[np.tile([[1], [1], [0]], 3)])
    run = dfpd.run_gymnasium(KEY, TimeLimit(Corridor(), 3), wait_then_go, steps=100, episodes=2)
    assert_array_equal(run.history.actions, [1, 1, 0, 1, 1, 0])
    with pytest.raises(ValueError, match="outlasted the plan's horizon of 3"):
        dfpd.run_gymnasium(KEY, Corridor(), wait_then_go, episodes=20)


def test_a_learner_counts_every_step_and_no_reset():
    ideal, env = dfpd.from_gymnasium(Corridor()).ideal, TimeLimit(Corridor(), 2)

    def run(key, weight):
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(), weight=weight, horizon=2)
        return dfpd.run_gymnasium(key, env, agent, steps=200)

    first = run(KEY, 0.9)
    history, counts = first.history, np.zeros((4, 2, 4))
    arrivals = np.where(history.terminated, 3, history.next_states)
    np.add.at(counts, (history.states, history.actions, arrivals), 1)
    assert_array_equal(first.memory.belief.evidence, counts)
    assert history.identical(run(KEY, 0.9).history)
    assert not history.identical(run(jax.random.key(1), 0.9).history)
    assert count_compilations(run, KEY, 0.5) == 0


@pytest.mark.parametrize(
    ("env", "agent", "options", "message"),
    [
        (Corridor(), EVEN, {}, "give steps, episodes or both"),
        (Corridor(), EVEN, {"steps": 0}, "steps must be a positive whole number"),
        (Corridor(), EVEN.T, {"steps": 1}, r"rule has shape \(2, 4\)"),
        (Corridor(), 3 * EVEN, {"steps": 1}, "sums to 3"),
        (Corridor(), Witness(2), {"steps": 1}, "At step 0, the decision was not lawful: its rule"),
        (Corridor(), "greedy", {"steps": 1}, "An agent must have init"),
        ("CartPole-v1", EVEN, {"steps": 1}, "observation_space must be Discrete"),
        (
            gymnasium.wrappers.TransformObservation(Corridor(), lambda x: x - 10, None),
            EVEN,
            {"steps": 1},
            "returned 0, which is outside its space",
        ),
    ],
)
def test_what_cannot_run_is_refused(env, agent, options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.run_gymnasium(KEY, env, agent, **options)


def test_an_agent_of_another_size_and_tracing_are_refused():
    agent = dfpd.adaptive_agent(dfpd.ideal(rule=EVEN), dfpd.dirichlet())
    with pytest.raises(ValueError, match="4 states and 2 actions, but the problem has 16"):
        dfpd.run_gymnasium(KEY, "FrozenLake-v1", agent, steps=1)
    with pytest.raises(ValueError, match="cannot be used under jit"):
        jax.jit(lambda key: dfpd.run_gymnasium(key, Corridor(), EVEN, steps=1))(KEY)


def test_a_tuple_of_discrete_observations():
    rule = np.full((32 * 11 * 2, 2), 0.5)
    run = dfpd.run_gymnasium(KEY, gymnasium.make("Blackjack-v1"), rule, episodes=20)
    assert len(run.returns) == 20
    assert run.history.state[(14 * 11 + 3) * 2 + 1] == "(14, 3, 1)"


class Echo(gymnasium.Env):
    """Shows the last action as the state, and keeps the actions."""

    def __init__(self, space):
        self.observation_space = self.action_space = space
        self.taken = []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.taken.append(action)
        return action, 0, False, False, {}


@pytest.mark.parametrize(
    ("space", "shape", "digits"),
    [
        (spaces.Discrete(12, start=-3), (12,), lambda x: [x + 3]),
        (spaces.MultiDiscrete([[2, 3], [1, 2]]), (2, 3, 1, 2), np.ravel),
        (
            spaces.Tuple([spaces.MultiBinary(2), spaces.Tuple([spaces.Discrete(3, start=1)])]),
            (2, 2, 3),
            lambda x: [*x[0], x[1][0] - 1],
        ),
        (
            spaces.Dict({"y": spaces.Discrete(3), "x": spaces.MultiDiscrete([4], start=[7])}),
            (4, 3),
            lambda x: [x["x"][0] - 7, x["y"]],
        ),
    ],
)
def test_spaces_with_several_parts_are_numbered_in_c_order(space, shape, digits):
    env = Echo(space)
    history = dfpd.run_gymnasium(KEY, env, np.full((12, 12), 1 / 12), steps=60).history
    assert all(action in space for action in env.taken)
    assert_array_equal(history.actions, [np.ravel_multi_index(digits(x), shape) for x in env.taken])
    assert_array_equal(history.next_states, history.actions)


@pytest.mark.slow
def test_names_are_matched_or_refused():
    frame = pandas.DataFrame([[1, 0], [0, 1], [1, 0]], ["12", "10", "11"], ["0", "-1"])
    history = dfpd.run_gymnasium(KEY, Corridor(), frame, steps=30).history
    assert_array_equal(history.actions, history.states > 0)

    def run(states, actions):
        ideal = dfpd.preferences(states, actions, prefer=states[0])
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(), horizon=2)
        return dfpd.run_gymnasium(KEY, "FrozenLake-v1", agent, steps=1)

    cells, moves = [str(x) for x in range(16)], ["left", "down", "right", "up"]
    for states, actions in ((sorted(cells), moves), (cells, sorted(moves)), (cells, [*"1023"])):
        with pytest.raises(ValueError, match="in the order"):
            run(states, actions)
    assert run(cells, [*"0123"]).history.identical(run([f"cell {x}" for x in cells], moves).history)


def plainly(choose):
    return choose


def in_a_branch(choose):
    return lambda state: jax.lax.cond(state >= 0, choose, abs, state)


@pytest.mark.parametrize("wrap", [plainly, jax.jit, in_a_branch])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_changed_table_is_seen_by_the_next_run(wrap, in_place):
    tables = {"now": np.zeros(3, np.int32)}
    choose = wrap(lambda state: jnp.asarray(tables["now"])[state])

    class Reader(Witness):
        def act(self, key, ends, t, state):
            return Witness(choose(state)).act(key, ends, t, state)

    agent = Reader(None)
    for action in (0, 1, 0):
        tables["now"] = tables["now"] if in_place else tables["now"].copy()
        tables["now"][:] = action
        assert (dfpd.run_gymnasium(KEY, Corridor(), agent, steps=5).history.actions == action).all()
