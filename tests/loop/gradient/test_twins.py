"""The gradient in arrays, against exact scores and closed forms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from dfpd_jax.loop.gradient import reverse
from tests import oracles
from tests.xla.agents import Drawer

KEY = jax.random.key(2)
MODEL, IDEAL_MODEL, RULE = oracles.random_tables(0)
PROBLEM = dfpd.problem(true_model=MODEL, ideal=dfpd.ideal(model=IDEAL_MODEL, rule=RULE), steps=7)


def follower(table):
    return Drawer(lambda key, t, state: table[state])


def averaged(slope, repeats=16):
    """The mean of `slope(key)` over several keys, and its standard error."""
    found = np.array([slope(key) for key in jax.random.split(KEY, repeats)])
    return found.mean(0), found.std(0, ddof=1) / repeats**0.5


def sampled(score, x):
    """The same for the gradient of `score(x, key)`, flat."""
    slope = jax.jit(lambda x, key: ravel_pytree(jax.grad(score)(x, key))[0])
    return averaged(lambda key: slope(x, key))


def assert_agrees(found, truth, precision, bias=0.0):
    """Within noise, and with a noise that is no more than `precision` of the whole."""
    (mean, error), truth = found, np.asarray(ravel_pytree(truth)[0])
    oracles.assert_within_noise(mean, truth, error + (bias + 1e-6) * abs(truth).max())
    assert np.linalg.norm(error) < precision * np.linalg.norm(truth)


@pytest.mark.parametrize("span", [{}, {"per_step": True}, {"episodes": 2}], ids=str)
@pytest.mark.slow
def test_any_sum_of_measures_has_the_exact_gradient_in_every_table(span):
    """Also at probabilities of 0, which no run shows."""
    model, _, rule = oracles.random_tables(1, 4, 3)
    model[0, 0], rule[1] = [0.5, 0, 0.5, 0], [0.3, 0, 0.7]
    loss = np.random.default_rng(0).normal(size=(4, 3))

    def problem(model, start, loss, _):
        ideal = dfpd.ideal(loss=loss, final_loss=loss[:, 0], terminal_states=[3])
        start = jnp.append(start, 0)
        return dfpd.problem(true_model=model, ideal=ideal, start=start, steps=6)

    def total(score):
        rng = np.random.default_rng(1)
        return sum((rng.normal(size=x.shape) * x).sum() for _, x in sorted(score.measures.items()))

    def score(x, key):
        return total(dfpd.evaluate(key, problem(*x), follower(x[-1]), runs=2000, **span))

    x = tuple(map(jnp.array, (model, [0.6, 0.4, 0.0], loss, rule)))
    truth = jax.jit(jax.grad(lambda x: total(dfpd.evaluate_exact(problem(*x), x[-1], **span))))(x)
    assert_agrees(sampled(score, x), truth, 0.08)


@pytest.mark.slow
def test_a_choice_is_credited_with_a_reward_that_comes_long_after():
    """The first action picks one of two corridors, and only the end of one pays."""
    length, rng = 60, np.random.default_rng(0)
    order = np.r_[0, 1 + rng.permutation(2 * length)]
    corridors = order[1:].reshape(2, length)
    model, loss = np.zeros((len(order), 2, len(order))), np.zeros((len(order), 2))
    model[0, [0, 1], corridors[:, 0]] = 1
    model[corridors, :, np.c_[corridors[:, 1:], corridors[:, -1]]] = 1
    loss[corridors[0, -1]] = 1
    problem = dfpd.problem(true_model=model, ideal=dfpd.ideal(loss=loss), steps=length + 1)

    def score(logits, key):
        agent = follower(jax.nn.softmax(logits))
        return dfpd.evaluate(key, problem, agent, runs=200).cost * problem.steps

    truth = np.zeros(loss.shape)
    truth[0] = 0.25, -0.25
    assert_agrees(sampled(score, jnp.zeros(loss.shape)), truth, 0.03)


@dfpd.record
class Urn:
    """Takes action 1 with a chance that grows with its past share of it, and so never forgets."""

    logits: jax.Array
    memory: jax.Array

    def init(self):
        return 0.0

    def act(self, key, count, t, state):
        chance = jax.nn.sigmoid(self.logits[t]) / 2 + count * (1 - self.memory[t]) / 2
        action = jax.random.bernoulli(key, chance).astype(jnp.int32)
        decision = dfpd.Decision(action=action, rule=jnp.stack([1 - chance, chance]))
        return decision, self.memory[t] * count + action

    def update(self, count, *_):
        return count


ONE_STATE = dfpd.problem(true_model=np.ones((1, 2, 1)), ideal=dfpd.ideal(loss=[[0, 1]]), steps=150)


def urn_share(logits, memory):
    """The count's mean follows a linear recursion."""

    def step(count, now):
        chance = jax.nn.sigmoid(now[0]) / 2 + count * (1 - now[1]) / 2
        return now[1] * count + chance, chance

    return jax.lax.scan(step, 0.0, (logits, memory))[1].mean()


def urn_score(logits, key, memory):
    agent = Urn(logits=jnp.repeat(logits, 50), memory=jnp.repeat(memory, 50))
    return dfpd.evaluate(key, ONE_STATE, agent, runs=500).action_share[1]


urn_slope = jax.jit(jax.grad(urn_score))


@pytest.mark.parametrize(
    ("memory", "bias"), [([0.5] * 3, 0.01), ([0.98] * 3, 0.0), ([0.1, 0.97, 0.97], 0.01)], ids=str
)
def test_what_an_action_teaches_is_counted_for_as_long_as_it_is_remembered(memory, bias):
    logits, memory = jnp.array([0.3, -0.5, 0.1]), jnp.array(memory)
    truth = jax.grad(lambda x: urn_share(jnp.repeat(x, 50), jnp.repeat(memory, 50)))(logits)
    assert_agrees(averaged(lambda key: urn_slope(logits, key, memory)), truth, 0.02, bias)


@pytest.mark.slow
def test_an_agent_too_wide_to_be_replayed_gets_the_same_gradient(monkeypatch):
    """Its ties do not depend on the run's luck."""

    def slope():
        def score(x):
            def rule(key, t, state):
                return (dfpd.greedy(x[t]) + jax.nn.softmax(x[t] * state)) / 2

            return dfpd.evaluate(KEY, PROBLEM, Drawer(rule), runs=20).cost

        jax.clear_caches()
        return jax.jit(jax.grad(score))(jax.random.normal(KEY, (7, 2)))

    replayed = slope()
    monkeypatch.setattr(reverse, "MAX_WIDTH", 0)
    assert abs(replayed).max() > 0
    assert_allclose(slope(), replayed, atol=1e-12)


@pytest.mark.slow
def test_keeping_only_some_carries_changes_nothing(monkeypatch):
    def slope():
        def score(logits):
            agent = Urn(logits=logits, memory=jnp.full(150, 0.9))
            return dfpd.evaluate(KEY, ONE_STATE, agent, runs=20).action_share[1]

        jax.clear_caches()
        return jax.jit(jax.grad(score))(jnp.zeros(150))

    whole = slope()
    monkeypatch.setattr(reverse, "_MOST_STORED_BYTES", 0)
    assert abs(whole).max() > 0
    assert_allclose(slope(), whole, atol=1e-12)


def test_the_chain_rule_holds_run_for_run_and_under_vmap():
    def score(x, scale, shift):
        def rule(key, t, state):
            values = (x[state] - shift) / scale + jax.random.normal(key, (2,))
            return (dfpd.greedy(values) + jax.nn.softmax(values)) / 2

        return dfpd.evaluate(KEY, PROBLEM, Drawer(rule), runs=300).cost

    logits, scales = np.log(RULE), np.array([1.0, 2.0**-20, 2.0**20, 1.0])[:, None, None]
    shifts = np.array([0.0, 0, 0, 30])[:, None, None]
    slopes = jax.vmap(jax.grad(score))(logits * scales + shifts, scales.ravel(), shifts.ravel())
    assert_allclose(slopes * scales, [slopes[0]] * 4, rtol=1e-6)


def noisy_choice(choose, means, key, unit=1.0):
    """The share of action 1, for an agent that chooses by noisy values."""

    def rule(key, t, state):
        return choose(unit * (means.mean(0) + jax.random.normal(key, (2,), means.dtype)))

    return dfpd.evaluate(key, PROBLEM, Drawer(rule), runs=4000).action_share[1]


def noisy_slope(means):
    lead = np.diff(np.mean(means, 0))[0]
    return np.tile([-1, 1], (len(means), 1)) * scipy.stats.norm.pdf(lead, scale=2**0.5) / len(means)


def argmax(values):
    return jax.nn.one_hot(values.argmax(), 2)


@pytest.mark.parametrize(
    ("choose", "rows", "unit", "dtype"),
    [
        (dfpd.greedy, 500, 1.0, float),
        (dfpd.greedy, 500, 1e-20, np.float32),
        (argmax, 2, 1.0, float),
        (lambda x: (x == x.max()) * 1.0, 1, 1.0, float),
        (lambda x: (1 + jnp.sign(x - x.mean())) / 2, 1, 1.0, float),
        (lambda x: jax.lax.cond(x[0] < np.inf, dfpd.greedy, argmax, x), 1, 1.0, float),
    ],
    ids=["greedy", "tiny", "argmax", "equal", "sign", "branch"],
)
@pytest.mark.slow
def test_a_greedy_choice_has_the_slope_of_its_jumps(choose, rows, unit, dtype):
    means = jnp.array(np.random.default_rng(0).normal([0, 0.7], 0.3, (rows, 2)), dtype)
    found = sampled(lambda x, key: noisy_choice(choose, x, key, unit), means)
    assert_agrees(found, noisy_slope(means), 0.03, 0.005)


def test_a_hidden_jump_in_many_numbers_is_refused_with_its_place():
    with pytest.raises(ValueError, match=r"1,000 numbers.*`argmax` at .*test_twins.py:\d+.*greedy"):
        jax.eval_shape(jax.grad(lambda x: noisy_choice(argmax, x, KEY)), jnp.zeros((500, 2)))


@pytest.mark.slow
def test_forward_mode_needs_no_mark():
    means, direction = jnp.zeros((500, 2)), jnp.tile(jnp.array([0.0, 3.0]), (500, 1))
    _, change = jax.jvp(lambda x: noisy_choice(argmax, x, KEY), [means], [direction])
    assert_allclose(change, (noisy_slope(means) * direction).sum(), rtol=0.05)


def test_a_draw_that_the_rule_does_not_show_is_a_hidden_jump():
    def score(table):
        def rule(key, t, state):
            return jax.nn.one_hot(jax.random.categorical(key, table.mean(0)), 2)

        return dfpd.evaluate(KEY, PROBLEM, Drawer(rule)).cost

    with pytest.raises(ValueError, match="cannot be found"):
        jax.eval_shape(jax.grad(score), jnp.zeros((500, 2)))


@pytest.mark.slow
def test_continuous_functions_are_not_taken_for_jumps():
    def table(x):
        y = jax.nn.leaky_relu(x) + jax.nn.elu(x) + jax.nn.relu(x) + jnp.clip(x, -0.5, 0.5) + abs(x)
        y += jnp.where(jax.lax.stop_gradient(x) > 0, x, x / 5)
        y += jnp.sort(x, 0) + jax.nn.logsumexp(x) + jax.nn.softplus(x) + jnp.std(x)
        return jax.nn.softmax(y.mean(0))

    def score(x, key):
        agent = Drawer(lambda key, t, state: table(x[state]))
        return dfpd.evaluate(key, PROBLEM, agent, runs=500).cost

    x = jax.random.normal(KEY, (3, 20, 2))
    truth = jax.grad(lambda x: dfpd.evaluate_exact(PROBLEM, jax.vmap(table)(x)).cost)(x)
    assert_agrees(sampled(score, x), truth, 0.02)


def test_greedy_is_even_over_ties_and_loud_on_bad_values():
    values = [[1, 3, 3], [-np.inf, 0, -1], [np.inf, 0, 0], [np.nan, 0, 0], [-np.inf] * 3]
    expected = [[0, 0.5, 0.5], [0, 1, 0], [1, 0, 0], [np.nan] * 3, [np.nan] * 3]
    assert_allclose(dfpd.greedy(values), expected)
    with pytest.raises(ValueError, match="last axis of actions"):
        dfpd.greedy(1.0)


@pytest.mark.slow
def test_a_linear_agents_pointer_is_credited():
    design = linear.model([[0.9, 0.3], [0.0, 0.8]], [0.0, 1.0], noise=[1.0, 0.5])
    ideal = linear.ideal(state_covariance=[1.0, 2.0], action_covariance=0.3)
    problem = linear.problem(true_model=design, ideal=ideal, steps=6, start=[1.0, 1.0])
    plan = linear.solve(design, ideal, weight=0.6, horizon=6)

    def changed(x):
        return dataclasses.replace(plan, weight=x[0], feedback=x[1])

    def score(x, key):
        agent = Drawer(None)
        agent.act = changed(x).act
        return dfpd.evaluate(key, problem, agent, runs=2000).cost

    x = plan.weight, plan.feedback
    truth = jax.grad(lambda x: dfpd.evaluate_exact(problem, changed(x)).cost)(x)
    assert_agrees(sampled(score, x), truth, 0.03)
