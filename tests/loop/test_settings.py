"""Settings that are functions of what the adaptive agent knows."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests import oracles

KEY = jax.random.key(0)
MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
STATES, ACTIONS = IDEAL_RULE.shape
RNG = np.random.default_rng(0)
PRIOR = RNG.uniform(0.2, 1, MODEL.shape)
STEPS = 12


def tabular(**more):
    ideal = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE, **more)
    return dfpd.problem(true_model=MODEL, ideal=ideal, steps=STEPS)


def linear():
    return dfpd.examples.drifting_gain()


def started(forgetting):
    return dfpd.dirichlet(prior=PRIOR, counts=PRIOR + 50 * MODEL, forgetting=forgetting)


def sparse(forgetting, prior=1.0):
    successors = np.broadcast_to(np.arange(STATES - 1), (STATES, ACTIONS, STATES - 1))
    return dfpd.dirichlet(prior=prior, successors=successors, forgetting=forgetting)


def mixed(forgetting):
    return dfpd.mixture(sparse(forgetting, prior) for prior in (0.2, 1.0))


def regression(forgetting):
    return dfpd.linear.regression(linear().design_model, forgetting=forgetting)


@dataclasses.dataclass
class Tally:
    """A user's learner, with the fewest methods."""

    def init(self, ideal):
        return jnp.asarray(PRIOR)

    def update(self, belief, state, action, next_state):
        return belief.at[state, action, next_state].add(1)

    def model(self, belief):
        return belief / belief.sum(-1, keepdims=True)


class Predicts(Tally):
    def log_predictive(self, belief, state, action, next_state):
        return jnp.log(self.model(belief)[state, action, next_state])


NEAR_ONE = {"weight": 0.9995, "gamma": 0.9995, "temperature": 0.3, "forgetting": 0.9995}
TABLES = {
    "model_weight": RNG.random(STATES),
    "rule_weight": 0.4,
    "tolerance": 1e-3,
    "forgetting": RNG.random((STATES, ACTIONS)),
}


@pytest.mark.parametrize(
    ("x64", "problem", "learner", "constants"),
    [
        (False, lambda: tabular(terminal_states=[2]), started, NEAR_ONE),
        (True, tabular, mixed, TABLES),
        (False, linear, regression, NEAR_ONE),
    ],
    ids=["counts", "sparse mixture", "linear"],
)
@pytest.mark.slow
def test_a_constant_function_gives_the_plain_agents_run(x64, problem, learner, constants):
    with jax.enable_x64(x64):
        problem, options = problem(), dict(constants)
        plain = dfpd.adaptive_agent(problem.ideal, learner(options.pop("forgetting")), **options)
        agent = dfpd.adaptive_agent(problem.ideal, learner(0.5), settings=lambda _: constants)
        wanted, run = (dfpd.simulate(KEY, problem, x) for x in (plain, agent))
        for field in ("states", "actions", "rules", "measures"):
            jax.tree.map(assert_array_equal, getattr(run, field), getattr(wanted, field))
        for name, x in constants.items():
            assert_allclose(run.info[name][-1], x, 1e-7)


@pytest.mark.slow
def test_the_view_and_the_plan_follow_a_recursion_written_by_hand():
    views = []

    def settings(view):
        views.append(view)
        return {"forgetting": 1 / (1 + view.surprise), "temperature": 1.0 + view.t + view.state}

    ideal, counts, surprise, state = tabular().ideal, PRIOR.copy(), 0, 0
    learner = dfpd.dirichlet(prior=PRIOR, forgetting=0.5)
    agent = dfpd.adaptive_agent(ideal, learner, weight=0.6, tolerance=0, settings=settings)
    memory = agent.init()
    for t, (action, reached) in enumerate([(1, 2), (0, 0), (1, 2), (1, 1)]):
        decision, memory = agent.act(KEY, memory, t, state)
        assert (len(views), views[t].t, views[t].state) == (t + 1, t, state)
        assert_allclose(views[t].belief.counts, counts)
        assert_allclose(views[t].surprise, surprise)
        counts = PRIOR + (counts - PRIOR) / (1 + surprise)
        assert_allclose(memory.belief.counts, counts)
        model = counts / counts.sum(-1, keepdims=True)
        plan = dfpd.solve(model, ideal, weight=0.6, temperature=1.0 + t + state)
        assert_allclose(decision.rule, plan.rule[state], 1e-6)
        memory = agent.update(memory, state, action, reached, False)
        surprise = -np.log(model[state, action, reached])
        counts[state, action, reached] += 1
        state = reached
        # Until the settings are read again, the learner's own factor stands.
        assert_allclose(memory.belief.counts, PRIOR + (counts - PRIOR) / 2)
    once = agent.act(KEY, memory, 4, state)[1]
    assert_array_equal(agent.act(KEY, once, 4, state)[1].belief.counts, once.belief.counts)


def rules_along(agent, path):
    """The rules that an agent would have had along a path, as one vector."""

    def step(memory, x):
        t, state, action, reached = x
        decision, memory = agent.act(KEY, memory, t, state)
        return agent.update(memory, state, action, reached, False), ravel_pytree(decision.rule)[0]

    return jax.lax.scan(step, agent.init(), (jnp.arange(STEPS), *path))[1].ravel()


@pytest.mark.parametrize(
    ("problem", "learner"),
    [
        (tabular, started),
        (tabular, mixed),
        (linear, regression),
    ],
    ids=["dirichlet", "mixture", "regression"],
)
@pytest.mark.slowest
def test_derivatives_along_a_path_agree_with_differences(problem, learner):
    rng = np.random.default_rng(1)
    states, actions = rng.integers(STATES, size=STEPS + 1), rng.integers(ACTIONS, size=STEPS)
    if problem is linear:
        states, actions = rng.normal(size=(STEPS + 1, 1)), rng.normal(size=(STEPS, 1))

    def total(x):
        def settings(view):
            numbers = x[:4] + x[4:] * jnp.tanh(view.surprise)
            return dict(zip(("weight", "forgetting", "gamma", "temperature"), numbers, strict=True))

        agent = dfpd.adaptive_agent(problem().ideal, learner(0.5), tolerance=0, settings=settings)
        rules = rules_along(agent, (states[:-1], actions, states[1:]))
        return rules @ np.cos(np.arange(len(rules)))

    # The second point is on the edges, and the third has a memory long enough to be compensated.
    points = np.array([[0.6, 0.7, 0.8, 0.5, 0.1, -0.1, 0.1, 0.2]] * 3)
    points[1, [0, 1, 4, 5]], points[2, [1, 5]] = (1, 1, 0, 0), (0.999, 0)
    inwards = -np.eye(8) * 1e-6
    values = jax.jit(lambda x: jax.lax.map(total, x))
    with jax.enable_x64(False):
        slopes = jax.jit(lambda x: jax.lax.map(jax.grad(total), x))(points)
    for point, slope in zip(points, slopes, strict=True):
        here, *near = values(np.vstack([point, point + inwards]))
        wanted = (here - np.array(near)) / 1e-6
        known = np.isfinite(wanted)  # A negative surprise would take an edge out of range.
        assert known[:4].all()
        assert np.isfinite(slope).all()
        assert_allclose(slope[known], wanted[known], rtol=2e-3, atol=2e-5)


def test_a_learner_that_has_fallen_far_behind_keeps_its_derivative():
    def share(prior):
        first, second = (dfpd.dirichlet(prior=x, forgetting=0) for x in (prior, prior[..., ::-1]))
        learner = dfpd.mixture([first, second], exchange=0)
        reached = np.repeat([0, 1], [40, 41])

        def step(belief, state):
            return learner.update(belief, 0, 0, state), None

        return jax.lax.scan(step, learner.init(), reached)[0].probabilities[0]

    with jax.enable_x64(False):
        value, slope = jax.value_and_grad(
            lambda p: share(jnp.tile(jnp.array([1 - p, p]), (2, 1, 1)))
        )(0.1)
    # All but one of the transitions cancel, so the share is the chance of that one.
    assert_allclose([value, slope], [0.1, 1], 1e-3)


class Network(eqx.Module):
    layers: eqx.nn.MLP
    inputs: int = 2

    def __call__(self, view):
        features = jnp.stack([view.t / STEPS, view.surprise, view.state])[: self.inputs]
        return {"temperature": jnp.exp(self.layers(features)[0])}


@pytest.mark.slow
def test_a_batch_of_modules_runs_across_episodes_and_only_an_invalid_one_fails():
    problem = tabular(terminal_states=[2])
    network = Network(eqx.nn.MLP(2, 1, 4, 1, key=KEY))

    def score(bias):
        own = eqx.tree_at(lambda x: x.layers.layers[-1].bias, network, bias[None])
        agent = dfpd.adaptive_agent(problem.ideal, Predicts(), settings=own)
        return dfpd.evaluate(KEY, problem, agent, runs=4, episodes=3)

    scores = jax.vmap(score)(np.array([-5, 20, np.nan]))
    assert scores.converged.tolist() == [True, True, False]
    assert (scores.rule_cost[0] > 0.1).all()
    assert_allclose(scores.rule_cost[1], 0, atol=1e-9)
    assert np.isnan(scores.cost[2]).all()


def first_step(settings, learner=None, ideal=None, state=0, wrap=lambda agent: agent):
    learner = learner or dfpd.dirichlet(prior=PRIOR)
    agent = wrap(dfpd.adaptive_agent(ideal or tabular().ideal, learner, settings=settings))
    return agent.act(KEY, agent.init(), 0, state)[0]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (0.5, "must return a dict.* float"),
        ({"horizon": 3}, "returned 'horizon', but can set only weight"),
        ({"temperature": 0}, r"\['temperature'\] is 0, but must be positive"),
        ({"forgetting": np.nan}, r"\['forgetting'\] is nan, but must lie between"),
        ({"gamma": np.ones(1)}, r"shape \(1,\), but must be a scalar\.$"),
        ({"forgetting": np.ones(STATES)}, r"must be a scalar or \[state, action\]"),
        ({"weight": dfpd.varying(np.ones(STEPS))}, "the numbers for one step"),
        ({"rule_weight": "high"}, "must hold real numbers"),
    ],
)
def test_a_wrong_result_is_refused_by_its_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        first_step(lambda _: given)


def test_what_an_agent_cannot_take_is_refused():
    with pytest.raises(ValueError, match="must be a function"):
        first_step({"weight": 0.5})
    with pytest.raises(ValueError, match="Tally has no method with_forgetting"):
        first_step(lambda _: {"forgetting": 0.5}, Tally())
    with pytest.raises(ValueError, match="needs a learner with log_predictive"):
        first_step(lambda view: {"weight": view.surprise}, Tally())
    with pytest.raises(ValueError, match="no model_weight"):
        first_step(lambda _: {"model_weight": 0.5}, regression(1), linear().ideal, [0.0])
    with pytest.raises(ValueError, match="sets its own weight"):
        first_step(lambda _: {"weight": 0.5}, wrap=dfpd.self_tuning)


@pytest.mark.slow
def test_a_run_says_at_which_step_a_setting_went_wrong():
    problem = tabular()
    agent = dfpd.adaptive_agent(
        problem.ideal, Tally(), horizon=1, settings=lambda view: {"gamma": view.t / 4}
    )
    with pytest.raises(ValueError, match=r"At step 5.*\['gamma'\] is 1.25"):
        dfpd.simulate(KEY, problem, agent)


def test_labelled_settings_are_matched_by_name():
    names, weights = list("abcdefgh"[:STATES]), TABLES["model_weight"]
    ideal = tabular(state_names=names).ideal
    learner = dfpd.dirichlet(prior=PRIOR, state_names=names[::-1])
    decision = first_step(lambda _: {"weight": pd.Series(weights, names)}, learner, ideal)
    assert_array_equal(decision.info["weight"], weights[::-1])
    with pytest.raises(ValueError, match="not clear which order"):
        first_step(lambda _: {"weight": weights}, learner, ideal)
