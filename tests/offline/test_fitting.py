import jax
import numpy as np
import pandas
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import dfpd_jax as dfpd

STATES, ACTIONS, STEPS = 4, 3, 800


def simulated(regimes, seed=0):
    """A log of a system that never stays put, and is drawn anew for each regime."""
    rng, state, rows = np.random.default_rng(seed), 0, []
    for model in rng.dirichlet(np.full(STATES - 1, 0.5), (regimes, STATES, ACTIONS)):
        for action in rng.integers(ACTIONS, size=STEPS // regimes):
            reached = (state + 1 + rng.choice(STATES - 1, p=model[state, action])) % STATES
            rows.append((state, action, reached))
            state = reached
    frame = pandas.DataFrame(rows, columns=["state", "action", "next_state"])
    return dfpd.read_log(frame, states=range(STATES), actions=range(ACTIONS))


def by_definition(log, forgetting, prior):
    counts, total = np.full((STATES, ACTIONS, STATES), prior), 0.0
    for state, action, reached in log.transitions:
        total += np.log(counts[state, action, reached] / counts[state, action].sum())
        counts[state, action, reached] += 1
        counts = forgetting * counts + (1 - forgetting) * prior
    return total / len(log.transitions)


@jax.jit
def stepped(learner, transitions):
    def step(belief, row):
        return learner.update(belief, *row), learner.log_predictive(belief, *row)

    belief, logs = jax.lax.scan(step, learner.init(), transitions)
    return belief, logs.mean()


PADDED = np.tile((np.arange(STATES)[:, None, None] + [3, 1, 3, 2, 1]) % STATES, (1, ACTIONS, 1))
PADDED[0, 0, 2] = 0


@pytest.mark.parametrize("forgetting", [0.0, 0.9, 0.999, 1.0])
@pytest.mark.parametrize("successors", ["all", "seen", PADDED], ids=["all", "seen", "given"])
def test_a_fit_equals_the_learner_that_steps_through_the_log(forgetting, successors):
    log = simulated(regimes=4)
    fit = dfpd.fit_log(log, successors=successors, forgetting=forgetting, prior=0.3)
    prior = np.full((STATES, ACTIONS, STATES), 0.3) if fit.successors is None else 0.3
    learner = dfpd.dirichlet(prior=prior, forgetting=forgetting, successors=fit.successors)
    belief, mean = stepped(learner, log.transitions)
    assert_allclose(fit.log_predictive, mean, rtol=1e-12)
    assert_allclose(fit.learner().init().counts, belief.counts, rtol=1e-12)


def test_the_fit_is_the_optimum_that_a_search_without_gradients_finds():
    log = simulated(regimes=4)
    fit = dfpd.fit_log(log)
    best = scipy.optimize.minimize(
        lambda x: -by_definition(log, *x),
        [0.95, 1.0],
        method="Nelder-Mead",
        bounds=[(0.5, 1), (0.01, 10)],
        options={"xatol": 1e-7},
    )
    assert 0.9 < fit.forgetting < 0.999
    assert_allclose([fit.forgetting, fit.prior], best.x, rtol=1e-5)
    assert_allclose(fit.log_predictive, -best.fun, rtol=1e-10)
    with jax.enable_x64(False):
        assert dfpd.fit_log(log).forgetting == fit.forgetting


def test_a_steady_system_forgets_nothing_and_its_prior_maximises_the_closed_form_evidence():
    log = simulated(regimes=1)
    counts = np.zeros((STATES, ACTIONS, STATES))
    np.add.at(counts, tuple(log.transitions.T), 1)

    def slope(prior):
        digamma, row = scipy.special.digamma, STATES * prior
        rows = digamma(row + counts.sum(-1)) - digamma(row)
        return (digamma(prior + counts) - digamma(prior)).sum() - STATES * rows.sum()

    fit = dfpd.fit_log(log)
    assert fit.forgetting == 1
    assert_allclose(fit.prior, scipy.optimize.brentq(slope, 0.01, 10), rtol=1e-5)


def test_a_log_without_noise_and_one_of_a_single_row_are_fitted():
    frame = pandas.DataFrame({"state": [*"ab" * 50], "action": "go"})
    fit = dfpd.fit_log(dfpd.read_log(frame, next_state=None))
    assert_allclose(fit.prior, 0.001 / 2, rtol=1e-3)
    assert fit.forgetting == 1
    single = dfpd.fit_log(dfpd.read_log(frame[:2], next_state=None))
    assert_allclose(single.log_predictive, np.log(0.5))
    assert single.forgetting == 1


def test_draws_have_the_moments_of_the_posterior():
    fit, draws = dfpd.fit_log(simulated(regimes=4), forgetting=0.98, prior=0.5), 4000
    models, mean = fit.sample(jax.random.key(0), draws), fit.model()
    variance = mean * (1 - mean) / (fit.learner().counts.sum(-1, keepdims=True) + 1)
    assert (abs(models.mean(0) - mean) < 4 * np.sqrt(variance / draws)).all()
    assert_allclose((models.var(0) / variance).mean(), 1, atol=0.03)


def test_many_states_are_refused_as_a_dense_table_and_fitted_as_a_sparse_one():
    frame = pandas.DataFrame({"state": ["0", "1", "0", "2"], "action": "go"})
    log = dfpd.read_log(frame, next_state=None, states=range(300_000))
    with pytest.raises(ValueError, match=r'300,000 states.* GiB.*successors="seen"'):
        dfpd.fit_log(log)
    fit = dfpd.fit_log(log, successors="seen", forgetting=1, prior=1)
    assert fit.successors[:3, 0].tolist() == [[1, 2], [0, 0], [0, 0]]
    assert_allclose(fit.log_predictive, np.log(1 / 2 * 1 * 1 / 3) / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forgetting": 1.5}, "forgetting is 1.5"),
        ({"prior": 0}, "prior is 0"),
        ({"prior": [1, 2]}, "must be a scalar"),
        ({"successors": "some"}, "'all', 'seen'"),
        ({"successors": PADDED[1:]}, r"shape \(4, 3, K\)"),
        ({"successors": PADDED + 1}, "lie between 0 and 3"),
        ({"successors": PADDED[..., :2]}, "The log goes from .* not among successors"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.fit_log(simulated(regimes=1), **options)


def test_a_fit_keeps_its_own_successors_and_its_model_does_not_depend_on_the_precision():
    log, successors = simulated(regimes=4), PADDED.copy()
    fit = dfpd.fit_log(log, successors=successors, forgetting=0.9, prior=1e-4)
    successors[:] = 0
    assert (fit.successors == PADDED).all()
    with jax.enable_x64(False):
        single = np.asarray(fit.model().probabilities)
    assert_allclose(single, fit.model().probabilities, rtol=1e-6)
