"""Noise that is singular, and ideal variances that are infinite."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from tests.linear import systems
from tests.oracles import assert_within_noise

KEY, INF = jax.random.key(0), np.inf
# y' = 1.3 y - 0.6 y_before + u + 0.5 u_before + noise, with the state [y, y_before, u_before].
A, B = np.array([[1.3, -0.6, 0.5], [1, 0, 0], [0, 0, 0]]), np.array([1.0, 0, 1])
ARX = linear.model(A, B, noise=[0.25, 0, 0])


def output_ideal(action_variance):
    return linear.ideal(state_covariance=[2.0, INF, INF], action_covariance=action_variance)


@pytest.mark.slow
def test_the_control_of_least_variance_leaves_only_the_noise():
    plan = linear.solve(ARX, output_ideal(INF))
    assert_allclose(plan.feedback, -A[:1], atol=1e-12)
    assert plan.covariance == 0
    divergence = (0.125 - 1 - np.log(0.125)) / 2
    problem = linear.problem(true_model=ARX, ideal=output_ideal(INF), steps=5)
    score = dfpd.evaluate_exact(problem, plan, long_run=True)
    assert_allclose([plan.gain, score.cost, score.state_square[0]], [divergence] * 2 + [0.25])


@pytest.mark.slow
def test_an_arx_model_keeps_its_lags_exactly_and_its_scores_agree():
    ideal = output_ideal(3.0)
    plan = linear.solve(ARX, ideal, weight=0.7)
    problem = linear.problem(true_model=ARX, ideal=ideal, steps=5, start_covariance=[1, 1, 0])
    run = dfpd.simulate(KEY, problem, plan)
    assert (run.states[1:, 1:] == np.c_[run.states[:-1, 0], run.actions]).all()
    for span in ({"per_step": True}, {"episodes": 2}):
        exact = dfpd.evaluate_exact(problem, plan, **span)
        sampled = dfpd.evaluate(KEY, problem, plan, runs=20_000, **span)
        assert exact.measures.keys() == sampled.measures.keys()
        for name, truth in exact.measures.items():
            assert_within_noise(sampled.measures[name], truth, sampled.error.measures[name] + 1e-12)
    means = dfpd.evaluate_exact(problem, plan)
    assert_allclose(exact.cost, [5 * means.cost] * 2)
    assert_allclose(exact.state_square[1], means.state_square)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_noise_costs_its_divergence_where_it_exists_and_is_minded(dtype):
    rng, noises, ideals, expected = np.random.default_rng(0), [], [], []
    for i in range(200):
        units = 10 ** rng.uniform(-4, 4, (4, 1))
        root, ideal = rng.normal(size=(4, i % 5)), systems.covariance(rng, 4)
        np.fill_diagonal(ideal, np.where(rng.random(4) < 0.25, INF, ideal.diagonal()))
        ratios = np.linalg.eigvalsh(root.T @ systems.precision(ideal) @ root)
        if not ((ratios > 1e-12) & (ratios < 1e-2)).any():
            expected.append(sum(x - 1 - np.log(x) for x in ratios if x > 1e-12) / 2)
            noises.append((units * root) @ (units * root).T)
            ideals.append(ideal * units * units.T)

    def cost(noise, covariance):
        model = linear.model(0 * noise, noise[0], noise=noise)
        ideal = linear.ideal(state_covariance=covariance, action_covariance=1.0)
        problem = linear.problem(true_model=model, ideal=ideal, steps=1)
        return dfpd.evaluate_exact(problem, 0 * noise[:1]).stage_cost

    found = jax.jit(jax.vmap(cost))(dtype(noises), dtype(ideals))
    assert_allclose(found, expected, atol=2000 * np.finfo(dtype).eps, rtol=0)


def test_an_input_that_is_left_to_the_fate_is_the_limit_less_its_own_randomness():
    model, ideal = systems.random_arrays(1)
    ideal["action_covariance"][1, 1] = 1e12
    _, soft, free, covariance = systems.backup(model, ideal, np.zeros((4, 4)), 1.0)
    ideal["action_covariance"][1, 1] = INF
    plan = linear.solve(*systems.build(model, ideal), horizon=1)
    assert_allclose(np.c_[plan.feedback[0], plan.offset[0]], soft, atol=1e-9)
    expected = np.outer(covariance[0], covariance[0]) / covariance[0, 0]
    assert_allclose(plan.covariance[0], expected, atol=1e-9)
    assert_allclose(plan.free_feedback[0], free[:, :-1], atol=1e-9)


def test_regression_learns_an_arx_model_and_predicts_its_output_alone():
    """The lags come first here, so that the states must be reordered."""
    turn = [1, 2, 0]
    guess = np.r_[np.zeros((1, 3)), A[1:]][turn][:, turn]
    learner = linear.regression(linear.model(guess, B[turn], noise=[0, 0, 1.0]))
    rng, rows, state = np.random.default_rng(0), [], np.zeros(3)
    for action in rng.normal(size=(40, 1)):
        following = A @ state + B * action + [0.5 * rng.normal(), 0, 0]
        rows, state = [*rows, (state[turn], action, following[turn])], following
    belief = learner.init()
    for row in rows[:-1]:
        belief = learner.update(belief, *row)

    regressors = np.array([[*x, *u, 1] for x, u, _ in rows])
    surprises = np.array([x[2] - u[0] for _, u, x in rows])
    inverse = np.linalg.inv(np.eye(5) + regressors[:-1].T @ regressors[:-1])
    change = inverse @ regressors[:-1].T @ surprises[:-1]
    scatter = 1 + surprises[:-1] @ (surprises - regressors @ change)[:-1]
    model = learner.model(belief)
    assert_allclose(model.A, np.r_[guess[:2], [change[:3]]], atol=1e-12)
    assert_allclose(model.noise, np.diag([0, 0, scatter / 40]), atol=1e-12)
    scale = (scatter * (1 + regressors[-1] @ inverse @ regressors[-1]) / 42) ** 0.5
    expected = scipy.stats.t(42, regressors[-1] @ change, scale).logpdf(surprises[-1])
    assert_allclose(learner.log_predictive(belief, *rows[-1]), expected)


@pytest.mark.slow
def test_an_adaptive_agent_does_not_depend_on_units_or_precision():
    """It is shown one run's transitions, since the precisions draw different random numbers."""
    rng, states = np.random.default_rng(0), [np.zeros(3)]
    inputs = rng.normal(size=(30, 1))
    for action in inputs:
        states.append(A @ states[-1] + B * action + [0.5 * rng.normal(), 0, 0])

    @jax.jit
    def means(prior, precision, covariances, heat, rows):
        ideal = linear.ideal(state_covariance=covariances[0], action_covariance=covariances[1])
        learner = linear.regression(linear.model(**prior), precision=precision, forgetting=0.9)
        agent = dfpd.adaptive_agent(ideal, learner, weight=0.7, temperature=heat)

        def step(memory, row):
            decision, memory = agent.act(KEY, memory, 0, row[0])
            return agent.update(memory, *row, False), [
                decision.rule.mean,
                decision.rule.free_action,
            ]

        return jax.lax.scan(step, agent.init(), rows)[1]

    def in_units(y, u, heat, dtype):
        x = np.array([y, y, u])
        guess = A * [[0.8], [1], [1]] * np.outer(x, 1 / x)
        prior = {"A": guess, "B": B * x / u, "noise": np.array([y * y, 0, 0])}
        covariances = np.array([y * y / heat, INF, INF]), u * u
        rows = states[:-1] * x, inputs * u, states[1:] * x
        arguments = prior, np.r_[x, u, 1] ** 2, covariances, heat, rows
        return np.array(means(*jax.tree.map(dtype, arguments))) / u

    expected = in_units(1.0, 1.0, 1.0, np.float64)
    assert_allclose(in_units(1e6, 1e-5, 1e-9, np.float64), expected, atol=1e-9)
    assert_allclose(in_units(1e-5, 1e4, 1e9, np.float32), expected, atol=1e-4)
