import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from tests.linear import systems

ARRAYS, _ = systems.random_arrays(0)
PRIOR, PRECISION = linear.model(**ARRAYS), np.arange(1.0, 7.0)
DATA = np.split(np.random.default_rng(1).normal(size=(61, 8)), [3, 5], axis=1)


@jax.jit
def learnt(learner, data):
    return jax.lax.scan(lambda x, row: (learner.update(x, *row), None), learner.init(), data)[0]


def posterior(forgetting):
    """The textbook update of the information matrix, on all of `DATA` but its last row."""
    coefficients = np.c_[ARRAYS["A"], ARRAYS["B"], ARRAYS["offset"]].T
    lift = np.c_[np.eye(6), coefficients]
    first = lift.T @ np.diag(PRECISION) @ lift
    first[6:, 6:] += 2.5 * ARRAYS["noise"]
    information, degrees = first, 2.5 + 4
    for row in np.c_[DATA[0], DATA[1], np.ones(61), DATA[2]][:-1]:
        information = forgetting * (information + np.outer(row, row)) + (1 - forgetting) * first
        degrees = forgetting * (degrees + 1) + (1 - forgetting) * 6.5
    coefficients = np.linalg.solve(information[:6, :6], information[:6, 6:])
    scatter = information[6:, 6:] - information[6:, :6] @ coefficients
    regressor = np.r_[DATA[0][-1], DATA[1][-1], 1]
    novelty = regressor @ np.linalg.solve(information[:6, :6], regressor)
    scale = scatter * (1 + novelty) / (degrees - 2)
    density = scipy.stats.multivariate_t(regressor @ coefficients, scale, degrees - 2)
    return coefficients.T, scatter / (degrees - 4), density.logpdf(DATA[2][-1])


def fit(forgetting):
    learner = linear.regression(PRIOR, precision=PRECISION, noise_count=2.5, forgetting=forgetting)
    belief = learnt(learner, [x[:-1] for x in DATA])
    return learner.log_predictive(belief, *(x[-1] for x in DATA)), learner.model(belief)


@pytest.mark.parametrize("forgetting", [1.0, 0.9, 0.0])
def test_the_posterior_and_its_prediction(forgetting):
    (log_density, model), (coefficients, noise, expected) = fit(forgetting), posterior(forgetting)
    assert_allclose(np.c_[model.A, model.B, model.offset], coefficients, atol=1e-12)
    assert_allclose(model.noise, noise, atol=1e-12)
    assert_allclose(log_density, expected, rtol=1e-12)


def test_the_noise_stays_a_covariance_after_huge_errors_along_one_direction():
    """An unstable loop makes such errors, and its agent must go on planning."""
    learner = linear.regression(PRIOR, precision=PRECISION, noise_count=2.5, forgetting=1.0)
    states, actions, shocks = (x[:-1] for x in DATA)
    small, huge = (
        learner.model(learnt(learner, [states, actions, np.outer(shocks[:, 0], scale)])).noise
        for scale in np.outer([1e12, 1e15], [1.0, -2.0, 3.0])
    )
    assert_allclose(huge, 1e6 * small, rtol=1e-9)
    for noise in (small, huge):
        linear.model(PRIOR.A, PRIOR.B, noise=noise)


def test_the_derivative_in_the_forgetting_factor_at_both_ends():
    slope = jax.jit(jax.grad(lambda x: fit(x)[0]))
    for x in (0.0, 1.0):
        expected = (posterior(x + 1e-6)[2] - posterior(x - 1e-6)[2]) / 2e-6
        assert_allclose(slope(x), expected, rtol=1e-6)


@pytest.mark.parametrize("forgetting", [0.9, 1.0])
def test_100_000_steps_without_excitation_in_float32(forgetting):
    """One transition repeats. It is learnt, and what it says nothing about keeps its prior."""
    prior = linear.model(np.float32([[0.5, 0.1], [0.0, 0.7]]), [1.0, 2.0], noise=[1.0, 1.0])
    learner = linear.regression(jax.tree.map(np.float32, prior), forgetting=forgetting)
    transition = np.float32([3, 0]), np.float32([0]), np.float32([3, 1])
    belief = learnt(learner, [np.tile(x, (100_000, 1)) for x in transition])
    model, count = learner.model(belief), 9 if forgetting < 1 else 100_000
    assert model.A.dtype == np.float32
    assert_allclose(model.B, prior.B, rtol=1e-6)
    assert_allclose(model.A[:, 1], prior.A[:, 1], rtol=1e-6)
    expected = np.array([3, 1]) - np.array([1.5, 1]) / (1 + 10 * count)
    assert_allclose(model.mean(*transition[:2]), expected, rtol=1e-3)
    assert np.linalg.eigvalsh(model.noise).min() > 0
    assert np.isfinite(learner.log_predictive(belief, *transition))


def test_float32_goes_on_learning_beyond_2_to_the_24_steps():
    """A prior that is worth as many steps stands for them."""
    prior = jax.tree.map(np.float32, linear.model([[0.5, 0.1], [0, 0.7]], [1, 2], noise=[1, 1]))
    learner = linear.regression(prior, precision=1e8, noise_count=1e8)
    rows = np.float32(np.random.default_rng(0).normal(size=(100_000, 5)))
    rows[:, 3:] += 3 * rows[:, :2]
    belief = learnt(learner, np.split(rows, [2, 3], axis=1))
    regressors, model = np.c_[rows[:, :3], np.ones(100_000)], learner.model(belief)
    surprises = rows[:, 3:] - regressors[:, :3] @ np.c_[prior.A, prior.B].T
    change = np.linalg.solve(1e8 * np.eye(4) + regressors.T @ regressors, regressors.T @ surprises)
    scatter = 1e8 * np.eye(2) + surprises.T @ (surprises - regressors @ change)
    assert_allclose(model.A, prior.A + change[:2].T, atol=2e-7)
    assert_allclose(model.noise, scatter / (1e8 + 1e5), atol=5e-7)


TABULAR = dfpd.ideal(loss=np.zeros((3, 2)))
IDEAL = linear.ideal(state_covariance=np.eye(3), action_covariance=np.eye(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear.regression(1.0), "prior must come from"),
        (lambda: linear.regression(PRIOR, precision=0.0), "precision is 0"),
        (lambda: linear.regression(PRIOR, precision=np.ones(5)), "each input and the offset"),
        (lambda: linear.regression(PRIOR, forgetting=1.1), "forgetting is 1.1"),
        (lambda: linear.regression(linear.model(dfpd.varying([1, 2]), 1, noise=1)), "cannot vary"),
        (lambda: linear.regression(PRIOR).update(None, [1.0], [1.0], [1.0]), "state has shape"),
        (lambda: dfpd.adaptive_agent(TABULAR, linear.regression(PRIOR)), "dfpd.linear.ideal"),
        (lambda: dfpd.adaptive_agent(IDEAL, dfpd.dirichlet()).init(), "from dfpd.ideal"),
        (lambda: dfpd.adaptive_agent(IDEAL, linear.regression(PRIOR), ties="last"), "ties"),
        (
            lambda: dfpd.adaptive_agent(IDEAL, linear.regression(PRIOR), rule_weight=0.5),
            "one weight",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
