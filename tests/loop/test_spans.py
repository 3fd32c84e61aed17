"""Scores by step and by episode, against a sum over every trajectory and against Gymnasium."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import rel_entr

import dfpd_jax as dfpd
from tests import oracles

KEY = jax.random.key(2)
STEPS, START, FINAL = 4, np.array([0.4, 0.6, 0]), np.array([3.0, -1.0, 50.0])
MODEL, _, IDEAL_RULE = oracles.random_tables(1, steps=STEPS)
RULE = oracles.random_tables(2, steps=STEPS)[2]
LOSS = np.random.default_rng(3).normal(size=(3, 2))
IDEAL = dfpd.ideal(loss=LOSS, rule=IDEAL_RULE[0], terminal_states=[2], final_loss=FINAL)
PROBLEM = dfpd.problem(true_model=dfpd.varying(MODEL), ideal=IDEAL, steps=STEPS, start=START)


def paths(rule, restart):
    """Every run, with its chance, as a list of (state, action, next state)."""
    runs = [(chance, state, []) for state, chance in enumerate(START) if chance]
    for t in range(STEPS):
        runs, earlier = [], runs
        for (chance, state, path), a, s in itertools.product(earlier, range(2), range(3)):
            longer = chance * rule[t, state, a] * MODEL[t, state, a, s], [*path, (state, a, s)]
            if t == STEPS - 1 or (s == 2 and not restart):
                yield longer
            else:
                following = START if s == 2 else np.eye(3)[s]
                runs += [(longer[0] * p, x, longer[1]) for x, p in enumerate(following) if p]


def moments(rule, episodic):
    """The means of the measures by step or over an episode, and the means of their squares."""
    means, squares = collections.defaultdict(float), collections.defaultdict(float)
    for chance, path in paths(rule, restart=not episodic):
        states, actions, reached = np.array(path).T
        rules = rule[range(len(path)), states]
        stage, kl = (rules * LOSS[states]).sum(-1), rel_entr(rules, IDEAL_RULE[0, states]).sum(-1)
        found = {"stage_cost": stage, "rule_cost": kl, "cost": stage + kl}
        found |= {"state_share": np.eye(3)[reached], "action_share": np.eye(2)[actions]}
        found["occupancy"] = np.eye(6)[2 * states + actions].reshape(-1, 3, 2)
        if episodic:
            found = {name: x.sum(0) if "cost" in name else x.mean(0) for name, x in found.items()}
            found |= {"length": len(path), "ending_share": np.eye(3)[reached[-1]]}
            found["final_cost"] = FINAL[reached[-1]] * (reached[-1] != 2)
        for name, x in found.items():
            means[name] += chance * x
            squares[name] += chance * x**2
    return means, squares


def tilted(x):
    return jax.nn.softmax(jnp.log(RULE) + x * jnp.arange(2).reshape(1, 1, 2))


@dfpd.record
class Tilted:
    """Follows `tilted(x)`, but is no plan, so its gradient comes from differences."""

    x: float

    def init(self):
        return None

    def act(self, key, memory, t, state):
        rule = tilted(self.x)[t, state]
        return dfpd.Decision(action=(jax.random.uniform(key) < rule[1]) * 1, rule=rule), memory

    def update(self, memory, state, action, next_state, done):
        return memory


FORMS = pytest.mark.parametrize("form", [{"per_step": True}, {"episodes": 2}], ids=str)


@FORMS
@pytest.mark.slow
def test_means_errors_and_gradients_agree_with_enumeration(form):
    episodic, runs = "episodes" in form, 20_000

    def exact(x):
        return dfpd.evaluate_exact(PROBLEM, dfpd.varying(tilted(x)), **form).measures

    def sampled(x):
        return dfpd.evaluate(KEY, PROBLEM, Tilted(x=x), runs=runs, **form)

    (means, squares), above, below = (
        moments(np.asarray(tilted(x)), episodic) for x in (1, 1 + 1e-5, 1 - 1e-5)
    )
    values, slopes = jax.jit(lambda x: jax.jvp(exact, (x,), (1.0,)))(1.0)
    score, differences = jax.jit(lambda x: jax.jvp(sampled, (x,), (1.0,)))(1.0)
    assert set(values) == set(score.measures) == set(means)
    for name, x in values.items():
        shape = (2, *np.shape(means[name])) if episodic else means[name].shape
        assert x.shape == score.measures[name].shape == shape
        truth, square, slope = (
            np.broadcast_to(y, shape)
            for y in (means[name], squares[name], (above[0][name] - below[0][name]) / 2e-5)
        )
        assert_allclose(x, truth, atol=1e-12)
        assert_allclose(slopes[name], slope, atol=1e-7)
        error = np.sqrt((square - truth**2) / runs)
        assert_allclose(score.error.measures[name], error, rtol=0.15, atol=1e-12)
        oracles.assert_within_noise(score.measures[name], truth, error + 1e-12)
        # The two sides of a difference are 0.1 apart, and differ in about one run in twenty.
        oracles.assert_within_noise(differences.measures[name], slope, 4 * error + 1e-12)


def test_a_plans_sampled_episodes_have_the_exact_gradient():
    def length(x):
        return dfpd.evaluate(KEY, PROBLEM, dfpd.varying(tilted(x)), runs=2, episodes=2).length[1]

    above, below = (moments(np.asarray(tilted(x)), True)[0]["length"] for x in (1e-5, -1e-5))
    assert_allclose(jax.jit(jax.grad(length))(0.0), (above - below) / 2e-5, rtol=1e-6)


def test_a_sparse_model_has_the_episodes_of_the_dense_one():
    successors = np.broadcast_to(np.arange(3)[::-1], (3, 2, 3))
    model = dfpd.sparse_model(successors, dfpd.varying(MODEL[..., ::-1]))
    problem = dataclasses.replace(PROBLEM, true_model=model)
    score = dfpd.evaluate_exact(problem, dfpd.varying(RULE), episodes=1)
    for name, x in moments(RULE, True)[0].items():
        assert_allclose(score.measures[name][0], x, atol=1e-12)


class Diary:
    """Reports its time, and counts its steps and the terminal states that it has met."""

    def init(self):
        return 0, 0

    def act(self, key, memory, t, state):
        return dfpd.Decision(action=0, rule=None, info={"seen": (t, *memory)}), memory

    def update(self, memory, state, action, next_state, done):
        return memory[0] + 1, memory[1] + done


@dataclasses.dataclass(frozen=True)
class Corridor:
    """A user's problem. It ends at a door, which the agent's earlier successes move away."""

    name: str = "time"
    steps = 3
    averaged = ("lived", "met")

    def reset(self, key):
        return jax.random.uniform(key)

    def step(self, key, t, state, action):
        return state, t >= action

    def measure(self, t, state, decision, next_state):
        seen, lived, met = decision.info["seen"]
        return {self.name: seen, "clock": t, "lived": lived, "met": met}

    def ending(self, state, done):
        return {"luck": state, "won": done}


class Learner(Diary):
    def act(self, key, memory, t, state):
        decision, _ = super().act(key, memory, t, state)
        return dataclasses.replace(decision, action=memory[1]), memory


def test_time_starts_again_memory_carries_over_and_luck_is_shared():
    score = dfpd.evaluate(KEY, Corridor(), Learner(), runs=1, episodes=5)
    assert score.length.tolist() == [1, 2, 3, 3, 3]
    assert score.time.tolist() == score.clock.tolist() == [0, 1, 3, 3, 3]
    assert score.lived.tolist() == [0, 1.5, 4, 7, 10]
    # Running out of steps is not reported as `done`.
    assert (score.met.tolist(), score.won.tolist()) == ([0, 1, 2, 3, 3], [1, 1, 1, 0, 0])
    other = dfpd.evaluate(KEY, Corridor(), Diary(), runs=1, episodes=5)
    assert other.length.tolist() == [1] * 5
    assert_array_equal(other.luck, score.luck)
    assert len(set(score.luck.tolist())) == 5
    first = dfpd.simulate(jax.random.fold_in(KEY, 0), Corridor(), Diary()).states[0]
    assert score.luck[0] == first
    assert repr(score).splitlines()[-1].split()[:3] == ["4", "3", "3"]


@pytest.mark.slowest
def test_the_steps_average_to_the_plain_score_of_the_same_runs():
    plain, steps = (
        dfpd.evaluate(KEY, PROBLEM, Tilted(x=0.0), runs=5, per_step=x) for x in (False, True)
    )
    for name, x in plain.measures.items():
        assert_allclose(steps.measures[name].mean(0), x)


@pytest.mark.slow
def test_frozen_lakes_best_plan_wins_as_often_as_it_does_in_gymnasium():
    lake = dfpd.from_gymnasium("FrozenLake-v1")
    plan = dfpd.solve(lake.true_model, dataclasses.replace(lake.ideal, rule=None), horizon=100)
    exact = dfpd.evaluate_exact(lake, plan, episodes=1)
    assert round(-float(exact.stage_cost[0]), 3) == 0.744
    assert_allclose([exact.stage_cost[0], -exact.ending_share[0, 15]], plan.value[0, 0])
    live = dfpd.run_gymnasium(KEY, "FrozenLake-v1", plan, episodes=300).history
    for x, truth in ((live.returns, -exact.stage_cost), (live.lengths, exact.length)):
        oracles.assert_within_noise(x.values.mean(), truth[0], x.values.std() / 300**0.5)


@pytest.mark.slowest
def test_sweeps_comparisons_and_figures_keep_the_episodes():
    def experiment(key):
        return dfpd.evaluate(key, Corridor(), Learner(), runs=1, episodes=3)

    results = dfpd.sweep(KEY, experiment, {}, seeds=4)
    assert (results.length.dims, results.episode.values.tolist()) == (
        ("seed", "episode"),
        [0, 1, 2],
    )
    ax = dfpd.plot.learning_curve({"swept": results}, measure="length")
    assert (ax.lines[0].get_ydata().tolist(), ax.get_xlabel()) == ([1, 2, 3], "episode")
    with pytest.raises(ValueError, match=r'mean\("episode"\)'):
        dfpd.compare_best(results.length, {})

    agents = {"quick": Diary(), "slow": Learner()}
    table = dfpd.compare(KEY, Corridor(), agents, measure="length", runs=4, episodes=3)
    assert table.index.names == ["agent", "episode"]
    assert table.difference["slow"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, {}) for name in ("runs", "error", "converged", "axes", "measures", "first_axis")),
        ("error", {"per_step": True}),
        *((name, {"episodes": 2}) for name in ("runs", "length", "won")),
    ],
)
def test_a_measure_that_the_score_would_hide_is_refused(name, form):
    with pytest.raises(ValueError, match=f"measure called '{name}'"):
        dfpd.evaluate(KEY, Corridor(name), Diary(), **form)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be a positive whole number"),
        ({"episodes": True}, "episodes must be a positive whole number"),
        ({"per_step": 3}, "per_step must be True or False"),
        ({"per_step": True, "episodes": 2}, "not both"),
        ({"episodes": 10**10}, "episodes .*at most"),
        ({"runs": 10**30}, "runs .*at most"),
        ({"runs": 10**9, "episodes": 10**9}, "GiB"),
        ({"runs": 10**9, "per_step": True}, "GiB"),
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.evaluate(KEY, PROBLEM, RULE[0], **options)


def test_too_many_steps_are_refused_at_once():
    ideal, model = dfpd.ideal(loss=np.zeros((999, 2))), np.full((999, 2, 999), 1 / 999)
    with pytest.raises(ValueError, match=r"steps .*at most"):
        dfpd.problem(true_model=model, ideal=ideal, steps=10**10)
    long = dfpd.problem(true_model=model, ideal=ideal, steps=2**31 - 1)
    for form in ({"per_step": True}, {"episodes": 1}):
        with pytest.raises(ValueError, match="GiB"):
            dfpd.evaluate_exact(long, np.full((999, 2), 0.5), **form)
    with pytest.raises(ValueError, match="cannot be by step"):
        dfpd.evaluate_exact(long, np.full((999, 2), 0.5), long_run=True, per_step=True)
