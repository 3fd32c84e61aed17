import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import gammaln

import dfpd_jax as dfpd
from tests import oracles

DATA = np.random.default_rng(0).integers([3, 2, 3], size=(40, 3))
PRIOR = np.random.default_rng(1).uniform(0.2, 2, (3, 2, 3))


def learn(learner, data=DATA, ideal=None):
    def step(belief, row):
        return learner.update(belief, *row), learner.log_predictive(belief, *row)

    belief, predictions = jax.lax.scan(step, learner.init(ideal), data)
    return belief, predictions.sum()


@pytest.mark.parametrize("forgetting", [0.0, 0.8, 1.0, np.linspace(0.5, 1, 6).reshape(3, 2)])
def test_counts_are_the_prior_plus_geometrically_faded_data(forgetting):
    factor, start = np.broadcast_to(forgetting, (3, 2)), PRIOR[::-1] + 5
    expected = PRIOR + factor[..., None] ** len(DATA) * (start - PRIOR)
    for age, (state, action, following) in enumerate(DATA[::-1], start=1):
        expected[state, action, following] += factor[state, action] ** age
    learner = dfpd.dirichlet(prior=PRIOR, forgetting=forgetting, counts=start)
    belief, _ = learn(learner)
    assert_allclose(belief.counts, expected)
    assert_allclose(learner.model(belief), expected / expected.sum(-1, keepdims=True))


def test_forgetting_may_vary_with_time():
    learner = dfpd.dirichlet(prior=PRIOR, forgetting=dfpd.varying([1, 0, 1, 0.5]))
    belief, _ = learn(learner, np.array([[0, 0, 0], [0, 0, 1], [0, 0, 2], [0, 0, 2]]))
    assert belief.evidence[0, 0].tolist() == [0, 0, 1]


def test_predictions_multiply_to_the_closed_form_evidence():
    def log_beta(counts):
        return (gammaln(counts).sum(-1) - gammaln(counts.sum(-1))).sum()

    belief, evidence = learn(dfpd.dirichlet(prior=PRIOR))
    assert_allclose(evidence, log_beta(np.asarray(belief.counts)) - log_beta(PRIOR))


def test_the_likelihood_is_differentiable_in_forgetting():
    def evidence(forgetting):
        return learn(dfpd.dirichlet(prior=PRIOR, forgetting=forgetting))[1]

    assert_allclose(
        jax.grad(evidence)(0.9), oracles.central_difference(evidence, 0.9, 1), rtol=1e-6
    )
    assert np.isnan(jax.vmap(evidence)(np.array([0.9, 1.1]))).tolist() == [False, True]


def test_zeros_of_a_prior_stay_zero():
    prior = PRIOR * (np.arange(3) > 0)
    belief, evidence = learn(dfpd.dirichlet(prior=prior, forgetting=0.9))
    assert (belief.counts[..., 0] == 0).all()
    assert (belief.counts[..., 1:] > prior[..., 1:]).any()
    assert evidence == -np.inf


def test_a_scalar_prior_covers_what_the_ideal_allows_and_no_dead_end():
    loss = np.zeros((3, 2, 3))
    loss[0, 1, 1] = loss[2] = np.inf
    learner, ideal = dfpd.dirichlet(prior=0.5), dfpd.ideal(loss=loss)
    belief = learner.init(ideal)
    assert belief.counts[:2].tolist() == [[[0.5, 0.5, 0], [0.5, 0, 0]], [[0.5, 0.5, 0]] * 2]
    assert dfpd.solve(learner.model(belief), ideal).rule[0, 1] > 0
    burnt = learner.update(belief, 0, 1, 1)
    assert dfpd.solve(learner.model(burnt), ideal).rule[0, 1] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": 0}, "prior is 0, but must be positive"),
        ({"prior": -PRIOR}, r"prior\[0, 0, 0\]"),
        ({"prior": np.ones(3)}, r"prior has shape \(3,\)"),
        ({"forgetting": 1.2}, "forgetting is 1.2"),
        ({"prior": PRIOR, "forgetting": np.ones(3)}, "forgetting has shape"),
        ({"prior": PRIOR, "counts": np.ones((4, 2, 4))}, "counts has shape"),
        ({"prior": PRIOR, "counts": 3.0}, "counts has shape"),
        (
            {"prior": PRIOR * (np.arange(3) > 0), "counts": PRIOR},
            "a zero in the prior rules it out",
        ),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dfpd.dirichlet(**arguments)


def test_a_transition_out_of_range_is_an_error_or_nan():
    learner = dfpd.dirichlet(prior=PRIOR)
    with pytest.raises(ValueError, match=r"next_state is 3.*starts at 0"):
        learner.update(learner.init(), 0, 0, 3)
    belief, evidence = learn(learner, np.array([[0, 0, 3]]))
    assert np.isnan(belief.counts).all()
    assert np.isnan(evidence)
