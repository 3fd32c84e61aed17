"""Linear problems in the shared closed loop."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from tests.linear import systems
from tests.oracles import assert_within_noise

KEY = jax.random.key(0)
SCALAR = linear.model(1.2, 1.0, noise=1.0)
IDEAL = linear.ideal(state_covariance=1.0, action_covariance=0.5, state_target=1.0)


def hiding(steps):
    """A problem with every optional part, whose third state is hidden, and a plan for it."""
    design, aims = systems.random_arrays(1, 2, 1)
    true, _ = systems.random_arrays(2, 3, 1)
    true["A"] = 0.1 * true["A"] + np.pad(design["A"], (0, 1))
    true["B"][:2] = 0.9 * design["B"]
    design, ideal = systems.build(design, aims)
    problem = linear.problem(
        true_model=linear.model(**true, hidden=1),
        ideal=ideal,
        steps=steps,
        start=[1.0, -2.0, 0.5],
        start_covariance=systems.covariance(np.random.default_rng(0), 3),
    )
    return problem, linear.solve(design, ideal, weight=0.6)


@pytest.mark.slow
def test_exact_scores_agree_with_simulation():
    problem, plan = hiding(6)
    exact, sampled = (
        dfpd.evaluate_exact(problem, plan),
        dfpd.evaluate(KEY, problem, plan, runs=40_000),
    )
    assert sampled.error.cost < 0.004 * exact.cost
    for name, truth in exact.measures.items():
        assert_within_noise(sampled.measures[name], truth, sampled.error.measures[name])


@pytest.mark.parametrize(
    ("weight", "cost", "stable"), [(0.1, 20.4, False), (0.9, 6.5, True), (1.0, 6.2, True)]
)
@pytest.mark.slowest
def test_the_documented_figures_for_a_lag(weight, cost, stable):
    problem = dfpd.examples.unmodelled_lag()
    plan = linear.solve(problem.design_model, problem.ideal, weight=weight)
    assert_allclose(dfpd.evaluate_exact(problem, plan).cost, cost, atol=0.05)
    assert (linear.stability(dfpd.examples.unmodelled_lag(0.2).true_model, plan) < 1) == stable


def test_the_cart_pole_falls_at_the_rate_of_its_linearised_pendulum():
    modes = np.linalg.eigvals(dfpd.examples.cart_pole(2.0).true_model.A)
    assert_allclose(np.log(abs(modes).max()) / 0.05, (2.1 * 9.81 / (2.0 * 0.5)) ** 0.5)


@pytest.mark.slow
def test_the_long_run_is_what_each_late_step_adds():
    totals = [steps * dfpd.evaluate_exact(*hiding(steps)).cost for steps in (300, 301)]
    assert_allclose(dfpd.evaluate_exact(*hiding(6), long_run=True).cost, np.ptp(totals), rtol=1e-9)


@pytest.mark.slow
def test_the_cost_on_the_design_model_is_the_gain_without_the_rules_entropy():
    plan = linear.solve(SCALAR, IDEAL)
    problem = linear.problem(true_model=SCALAR, ideal=IDEAL, steps=6)
    entropy = scipy.stats.norm(scale=plan.covariance[0, 0] ** 0.5).entropy()
    peak = scipy.stats.norm(scale=0.5**0.5).logpdf(0)
    cost = dfpd.evaluate_exact(problem, plan, long_run=True).cost
    assert_allclose(cost - peak - entropy, plan.gain, rtol=1e-12)
    weak = dataclasses.replace(problem, true_model=linear.model(1.2, 0.1, noise=1.0))
    with pytest.raises(ValueError, match="not mean-square stable"):
        dfpd.evaluate_exact(weak, plan, long_run=True)


def test_the_approximate_pointer_is_drawn_with_its_weight_in_each_state():
    plan = linear.solve(SCALAR, IDEAL, weight=0.6, pointer="approximate")
    problem = linear.problem(true_model=SCALAR, ideal=IDEAL, steps=20_000)
    run = dfpd.simulate(KEY, problem, plan)
    weights, counted = np.array(run.info["optimal_weight"]), np.array(run.info["pointer"]) == 1
    assert_allclose(weights, jax.vmap(plan.optimal_weight)(run.states[:-1]))
    assert_within_noise(counted.mean(), weights.mean(), 0.5 / 20_000**0.5)
    assert_allclose(run.actions[~counted], run.rules.free_action[~counted])
    shocks = (run.actions - run.rules.mean)[counted, 0] / plan.covariance[0, 0] ** 0.5
    assert scipy.stats.kstest(np.array(shocks), "norm").pvalue > 0.001
    with pytest.raises(ValueError, match='pointer="fixed"'):
        dfpd.evaluate_exact(problem, plan)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.slow
def test_an_adaptive_agent_acts_on_the_plan_for_its_learners_model(horizon):
    learner, options = linear.regression(SCALAR), {"weight": 0.6, "horizon": horizon}
    agent = dfpd.adaptive_agent(IDEAL, learner, **options)
    _, memory = agent.act(KEY, agent.init(), 0, [0.3])
    memory = agent.update(memory, [0.3], [1.0], [2.5], False)
    decision, _ = agent.act(KEY, memory, 1, [2.5])
    plan = linear.solve(learner.model(memory.belief), IDEAL, **options)
    expected, _ = plan.act(KEY, None, 0, [2.5])
    jax.tree.map(
        assert_allclose, (decision.action, decision.rule), (expected.action, expected.rule)
    )


def test_an_adaptive_agent_reports_trouble_with_its_learnt_model():
    timid = dataclasses.replace(IDEAL, action_covariance=0.2 * IDEAL.action_covariance)
    agent = dfpd.adaptive_agent(timid, linear.regression(SCALAR), gamma=0.4)
    assert not agent.act(KEY, agent.init(), 0, [0.3])[0].info["stabilising"]
    agent = dfpd.adaptive_agent(timid, linear.regression(SCALAR))
    assert agent.act(KEY, agent.init(), 0, [0.3])[0].info["stabilising"]
    agent = dfpd.adaptive_agent(IDEAL, linear.regression(linear.model(1.2, 0.0, noise=1.0)))
    with pytest.raises(ValueError, match="cannot be stabilised"):
        agent.act(KEY, agent.init(), 0, [0.3])


@pytest.mark.slow
def test_a_mixture_follows_a_drifting_gain():
    problem = dfpd.examples.drifting_gain()
    learner = dfpd.mixture(linear.regression(problem.design_model, forgetting=x) for x in (0.95, 1))
    run = dfpd.simulate(KEY, problem, dfpd.adaptive_agent(problem.ideal, learner))
    first, second = run.memory.belief.probabilities
    assert first > second
    assert_within_noise(run.states[100:].mean(), 1.0, 0.03)


@pytest.mark.slow
def test_the_gradient_in_the_dynamics_and_the_noise_is_a_plans_exact_one():
    """An agent that only follows a plan is sampled, and the plan has an exact gradient.

    The noise is so correlated that moving an entry by 5% would leave no covariance.
    """
    design = linear.model([[0.9, 0.3], [0.0, 0.8]], [0.0, 1.0], noise=[1.0, 1.0])
    ideal = linear.ideal(state_covariance=[1.0, 2.0], action_covariance=1.0)
    noise = np.array([[1.0, 0.99], [0.99, 1.0]])

    def problem(A, noise):
        true = linear.model(A, design.B, noise=noise)
        return linear.problem(true_model=true, ideal=ideal, steps=6, start=[1.0, 1.0])

    plan = linear.solve(design, ideal)

    @dfpd.record
    class Follower:
        def init(self):
            return None

        def act(self, *arguments):
            return plan.act(*arguments)

        def update(self, *_):
            return None

    sampled = jax.grad(lambda x: dfpd.evaluate(KEY, problem(*x), Follower(), runs=20_000).cost)
    exact = jax.grad(lambda x: dfpd.evaluate_exact(problem(*x), plan).cost)
    for found, truth in zip(
        *(jax.jit(x)((design.A, noise)) for x in (sampled, exact)), strict=True
    ):
        assert_allclose(found, truth, rtol=0.03)


PROBLEM = linear.problem(true_model=SCALAR, ideal=IDEAL, steps=6)
TABULAR = dfpd.adaptive_agent(dfpd.ideal(loss=[[0.0]]), dfpd.dirichlet())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: linear.problem(true_model=SCALAR, ideal=IDEAL, steps=6, start=[0, 0]),
            "start has",
        ),
        (lambda: linear.problem(true_model=np.eye(1), ideal=IDEAL, steps=6), "true_model must"),
        (lambda: dfpd.simulate(KEY, PROBLEM, [[1.0, 2.0]]), "the feedback has shape"),
        (lambda: dfpd.simulate(KEY, PROBLEM, TABULAR), "for a tabular problem"),
        (lambda: dfpd.simulate(KEY, PROBLEM, hiding(6)[1]), "for 2 states and 1 input"),
        (
            lambda: dfpd.simulate(KEY, PROBLEM, linear.solve(SCALAR, IDEAL, horizon=3)),
            "horizon is 3",
        ),
        (lambda: linear.stability(SCALAR, linear.solve(SCALAR, IDEAL, horizon=3)), "stationary"),
        (lambda: dfpd.evaluate_exact(PROBLEM, [[1e100]]), "within 6 steps its moments exceed"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
