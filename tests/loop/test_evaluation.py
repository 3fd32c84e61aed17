"""Monte Carlo scores and their gradients, against exact expectations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles

KEY = jax.random.key(1)
MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)
PROBLEM = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("states", "actions"), [(3, 2), (11, 9)])
@pytest.mark.slow
def test_a_plans_score_agrees_with_the_exact_one(states, actions, dtype):
    model, ideal_model, rule = (x.astype(dtype) for x in oracles.random_tables(2, states, actions))
    ideal = dfpd.ideal(model=ideal_model, rule=rule, terminal_states=[1])
    start = np.r_[0.3, 0, 0.7, np.zeros(states - 3)]
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=20, start=start)
    plan = dfpd.solve(model, ideal, weight=0.7, horizon=20)
    score, exact = (
        dfpd.evaluate(KEY, problem, plan, runs=40_000),
        dfpd.evaluate_exact(problem, plan),
    )
    for name, truth in exact.measures.items():
        oracles.assert_within_noise(score.measures[name], truth, score.error.measures[name])


@pytest.mark.slow
def test_means_and_errors_are_those_of_the_simulated_runs():
    agent = dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(forgetting=0.8), weight=0.5)
    costs = [
        dfpd.simulate(jax.random.fold_in(KEY, i), PROBLEM, agent).measures["cost"].mean()
        for i in range(20)
    ]
    score = dfpd.evaluate(KEY, PROBLEM, agent, runs=20)
    assert_allclose(
        [score.cost, score.error.cost], [np.mean(costs), np.std(costs, ddof=1) / np.sqrt(20)]
    )
    assert np.isnan(dfpd.evaluate(KEY, PROBLEM, agent, runs=1).error.cost)


def test_the_adaptive_score_and_its_gradient_agree_with_enumeration():
    def truth(x):
        shares, cost = oracles.enumerate_adaptive(
            MODEL,
            IDEAL_MODEL,
            IDEAL_RULE,
            weight=x[0],
            forgetting=x[1],
            prior=np.full((3, 2, 3), x[2]),
            steps=4,
            horizon=3,
        )
        return np.append(shares, cost)

    def estimate(x, key):
        learner = dfpd.dirichlet(prior=x[2], forgetting=x[1])
        score = dfpd.evaluate(
            key, PROBLEM, dfpd.adaptive_agent(IDEAL, learner, weight=x[0], horizon=3), runs=5000
        )
        return (jnp.append(score.state_share, score.cost),) * 2

    batch = jax.jit(jax.vmap(jax.jacfwd(estimate, has_aux=True), (None, 0)))
    # Below weight 1 the score of a few steps is a staircase in the learner's two numbers.
    for weight, smooth, clarity in (0.6, [0], 50), (1.0, [1, 2], 25):
        x = np.array([weight, 0.75, 0.4])
        slopes, values = batch(x, jax.random.split(KEY, 25))
        exact = np.stack([oracles.central_difference(truth, x, e) for e in np.eye(3)[smooth]], -1)
        slopes, noise = slopes[..., smooth].mean(0), slopes[..., smooth].std(0, ddof=1) / 5
        oracles.assert_within_noise(values.mean(0), truth(x), values.std(0, ddof=1) / 5)
        # A difference is a secant, which may be off by about the noise of one call.
        oracles.assert_within_noise(slopes, exact, noise, sigmas=4.5 + 5)
        assert abs(exact[-1, 0]) > clarity * noise[-1, 0]


@pytest.mark.parametrize(("first", "last"), [((0.4, 0.8), (0.4, 1.0)), ((0.1, 0.6), (1.0, 0.6))])
@pytest.mark.slow
def test_the_integrated_gradient_is_the_change_in_the_real_agents_score(first, last):
    problem = dfpd.examples.switching()

    def share(key, x):
        learner = dfpd.dirichlet(prior=0.3, forgetting=x[1])
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=x[0])
        return dfpd.evaluate(key, problem, agent, runs=500).state_share[2]

    path = np.linspace(first, last, 17)
    values, slopes = jax.vmap(jax.value_and_grad(share, 1), (None, 0))(KEY, path)
    integral = scipy.integrate.simpson(slopes @ np.subtract(last, first), dx=1 / 16)
    assert abs(values[-1] - values[0]) > 0.07
    assert_allclose(integral, values[-1] - values[0], rtol=0.1)


@pytest.mark.slow
def test_the_gradient_for_a_plan_is_exact():
    def cost(weight, evaluate):
        return evaluate(PROBLEM, dfpd.solve(MODEL, IDEAL, weight=weight)).cost

    def sampled(problem, plan):
        return dfpd.evaluate(KEY, problem, plan, runs=10)

    value, slope = jax.value_and_grad(cost)(0.4, sampled)
    assert value == cost(0.4, sampled)
    assert_allclose(slope, jax.grad(cost)(0.4, dfpd.evaluate_exact))


@pytest.mark.slow
def test_gradients_reach_every_leaf_of_a_problem_and_an_agent():
    """An agent that never learns is a plan, whose exact gradients are known."""
    counts = 1e9 * oracles.random_tables(3)[0]
    learner = dfpd.dirichlet(prior=counts)
    agent = dfpd.adaptive_agent(
        IDEAL, learner, weight=np.array([1.0, 0.6, 0.8]), temperature=0.5, gamma=0.9
    )
    problem = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=4, start=[0.5, 0.5, 0])

    def exact(problem, agent):
        model = agent.learner.model(agent.learner.init())
        plan = dfpd.solve(
            model,
            agent.ideal,
            weight=agent.weight,
            temperature=agent.temperature,
            gamma=agent.gamma,
        )
        return dfpd.evaluate_exact(problem, plan).cost

    def sampled(key, problem, agent):
        return dfpd.evaluate(key, problem, agent, runs=400).cost

    truth = jax.grad(exact, (0, 1))(problem, agent)
    samples = jax.vmap(jax.grad(sampled, (1, 2)), (0, None, None))(
        jax.random.split(KEY, 25), problem, agent
    )
    for (path, expected), slopes in zip(
        jax.tree.leaves_with_path(truth), jax.tree.leaves(samples), strict=True
    ):
        noise = slopes.std(0, ddof=1) / 5 + 0.002 * abs(expected).max() + 1e-8
        assert (abs(slopes.mean(0) - expected) < 4.5 * noise).all(), path


@pytest.mark.slow
def test_nested_batches_match_single_calls():
    def cost(key, weight):
        agent = dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(forgetting=0.8), weight=weight)
        return dfpd.evaluate(key, PROBLEM, agent, runs=3).cost

    keys, weights = jax.random.split(KEY, 5), np.linspace(0, 1, 4)
    table = jax.vmap(jax.vmap(cost, (None, 0)), (0, None))(keys, weights)
    assert_allclose(table, [[cost(key, weight) for weight in weights] for key in keys], rtol=1e-12)


@pytest.mark.slow
def test_the_gradient_in_a_loss_does_not_depend_on_its_zero():
    @jax.jit
    @jax.grad
    def slope(loss):
        ideal = dfpd.ideal(loss=jnp.broadcast_to(loss, (3, 2, 3)), rule=IDEAL_RULE)
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(prior=0.3))
        return dfpd.evaluate(KEY, PROBLEM, agent, runs=1000).cost

    loss = np.array([2.0, 2.5, 1.5])
    assert abs(slope(loss)).max() > 1e-3
    assert_allclose(slope(loss + 1000), slope(loss), atol=1e-4)


@pytest.mark.slow
def test_many_parameters_at_once_agree_with_enumeration():
    """At weight 1 the score of a few steps has no jumps, so its exact slope is the truth."""
    x = np.r_[0.7, 0.8, 0.75, 0.85, 0.65, 0.6, np.linspace(0.3, 0.6, 18)]

    def truth(x):
        settings = {"forgetting": x[:6].reshape(3, 2, 1), "prior": x[6:].reshape(3, 2, 3)}
        return oracles.enumerate_adaptive(
            MODEL, IDEAL_MODEL, IDEAL_RULE, weight=1.0, **settings, steps=4, horizon=3
        )[0][0]

    def estimate(x, key):
        learner = dfpd.dirichlet(prior=x[6:].reshape(3, 2, 3), forgetting=x[:6].reshape(3, 2))
        agent = dfpd.adaptive_agent(IDEAL, learner, horizon=3)
        return dfpd.evaluate(key, PROBLEM, agent, runs=8000).state_share[0]

    slopes = jax.vmap(jax.grad(estimate), (None, 0))(x, jax.random.split(KEY, 25))
    exact = np.array([oracles.central_difference(truth, x, e) for e in np.eye(len(x))])
    noise = slopes.std(0, ddof=1) / 5
    oracles.assert_within_noise(slopes.mean(0), exact, noise + 1e-9)
    assert np.linalg.norm(exact) > 20 * np.linalg.norm(noise)


@pytest.mark.slow
def test_a_weight_for_each_step_has_the_gradient_of_the_equivalent_plan():
    problem, weights = dataclasses.replace(PROBLEM, steps=12), np.linspace(0.3, 1, 12)

    def exact(weights):
        rules = jax.vmap(lambda weight: dfpd.solve(MODEL, IDEAL, weight=weight).rule)(weights)
        return dfpd.evaluate_exact(problem, dfpd.varying(rules)).cost

    def sampled(weights, key):
        agent = dfpd.adaptive_agent(
            IDEAL, dfpd.dirichlet(prior=1e9 * MODEL), weight=dfpd.varying(weights)
        )
        return dfpd.evaluate(key, problem, agent, runs=4000).cost

    slopes = jax.vmap(jax.grad(sampled), (None, 0))(weights, jax.random.split(KEY, 25))
    truth, noise = jax.grad(exact)(weights), slopes.std(0, ddof=1) / 5
    oracles.assert_within_noise(slopes.mean(0), truth, noise + 0.01 * abs(truth))
    assert abs(truth[0]) > 20 * noise[0]
    with pytest.raises(ValueError, match="Only first derivatives"):
        jax.eval_shape(jax.hessian(sampled), weights, KEY)
