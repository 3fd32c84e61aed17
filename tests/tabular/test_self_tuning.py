"""Tuning while acting: mixtures, weights that follow the belief, and the self-tuning agent."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import dfpd_jax as dfpd
from tests import oracles
from tests.tabular.test_learning import DATA, PRIOR, learn

KEY = jax.random.key(0)
MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)
PROBLEM = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=8)
FACTORS = np.array([0.5, 0.9, 1.0])
LEARNERS = [dfpd.dirichlet(prior=PRIOR, forgetting=x) for x in FACTORS]


def test_without_exchange_a_mixture_is_bayes_rule_over_its_learners():
    beliefs, evidence = zip(*map(learn, LEARNERS), strict=True)
    posterior, learner = softmax(evidence), dfpd.mixture(LEARNERS, exchange=0)
    belief, total = learn(learner)
    assert_allclose(total, logsumexp(evidence) - np.log(3))
    assert_allclose(belief.probabilities, posterior)
    assert_allclose(belief.forgetting, posterior @ FACTORS)
    models = [x.model(own) for x, own in zip(LEARNERS, beliefs, strict=True)]
    assert_allclose(learner.model(belief), np.tensordot(posterior, models, 1))


def test_exchange_lets_the_estimate_follow_a_change():
    steady, restless = np.zeros((600, 3), int), np.zeros((100, 3), int)
    restless[:, 2] = np.arange(100) // 10 % 3
    learner = dfpd.mixture(LEARNERS)
    assert learn(learner, steady)[0].forgetting > 0.99
    belief, _ = learn(learner, np.vstack([steady, restless]))
    assert belief.forgetting < 0.92
    assert belief.probabilities.min() >= 1e-3 / 3


def test_a_transition_that_every_learner_rules_out_is_survived():
    prior = PRIOR * (np.arange(3) > 0)
    belief, evidence = learn(
        dfpd.mixture(dfpd.dirichlet(prior=prior, forgetting=x) for x in FACTORS), DATA
    )
    assert_allclose(belief.probabilities.sum(), 1)
    assert evidence == -np.inf


def test_posterior_draws_have_the_posteriors_moments():
    prior = PRIOR * (np.arange(3) > 0)
    keys, single = jax.random.split(KEY, 4000), dfpd.dirichlet(prior=prior)
    draws = jax.vmap(single.sample, (0, None))(keys, single.init())
    mean = prior / prior.sum(-1, keepdims=True)
    assert_allclose(draws.var(0), mean * (1 - mean) / (prior.sum(-1, keepdims=True) + 1), rtol=0.1)
    learner = dfpd.mixture([single, dfpd.dirichlet(prior=PRIOR)])
    draws = jax.vmap(learner.sample, (0, None))(keys, learner.init())
    oracles.assert_within_noise(
        draws.mean(0), learner.model(learner.init()), draws.std(0) / np.sqrt(4000)
    )


@pytest.mark.slow
def test_the_estimated_factor_comes_close_to_the_best_fixed_one_on_switching():
    problem = dfpd.examples.switching()
    factors = 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 1.0
    learner = dfpd.mixture(dfpd.dirichlet(prior=0.3, forgetting=x) for x in factors)
    for weight, best_fixed in ((0.4, 0.628), (1.0, 0.614)):
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
        assert dfpd.evaluate(KEY, problem, agent, runs=2000).state_share[2] > best_fixed - 0.02


@pytest.mark.slow
def test_a_weight_may_follow_the_belief():
    learner = dfpd.mixture(LEARNERS)
    agent = dfpd.adaptive_agent(
        IDEAL, learner, weight=lambda belief: belief.forgetting, pointer="fixed"
    )
    run, belief = dfpd.simulate(KEY, PROBLEM, agent), learner.init()
    for t in range(8):
        assert_allclose(run.info["optimal_weight"][t], belief.forgetting)
        belief = learner.update(belief, run.states[t], run.actions[t], run.next_states[t])


@pytest.mark.slow
def test_a_weight_that_leaves_its_range_on_the_way_spoils_the_run():
    def run(rate):
        agent = dfpd.adaptive_agent(IDEAL, LEARNERS[0], weight=lambda belief: rate * belief.step)
        return dfpd.simulate(KEY, PROBLEM, agent).converged

    assert jax.vmap(run)(np.array([0.1, 0.2])).tolist() == [True, False]


@pytest.mark.slow
def test_a_self_tuning_agent_finds_the_best_weight_for_a_model_that_it_knows():
    """Planning at a high temperature is too timid, which a weight below 1 makes up for."""
    model = np.tile([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]], (3, 1, 1))
    ideal = dfpd.ideal(loss=np.tile([[3.0], [2.0], [0.0]], (1, 2)), rule=np.full((3, 2), 0.5))
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=300)

    def cost(weight):
        return dfpd.evaluate_exact(
            problem, dfpd.solve(model, ideal, weight=weight, temperature=20)
        ).cost

    weights = np.linspace(0.01, 1, 100)
    best = weights[jax.vmap(cost)(weights).argmin()]
    agent = dfpd.adaptive_agent(
        ideal, dfpd.dirichlet(prior=1e6 * model), weight=0.9, temperature=20
    )
    run = dfpd.simulate(KEY, problem, dfpd.self_tuning(agent, lookahead=200))
    assert 0.1 < best < 0.7
    assert_allclose(run.info["weight"][0], 0.9)
    assert_allclose(run.memory.weight, best, atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dfpd.mixture([]), "one or more learners"),
        (lambda: dfpd.mixture(LEARNERS[0]), "one or more learners"),
        (lambda: dfpd.mixture([0.9]), "has no init"),
        (lambda: dfpd.mixture(LEARNERS, exchange=2), "exchange is 2"),
        (
            lambda: dfpd.mixture([LEARNERS[0], dfpd.dirichlet(prior=np.ones((2, 2, 2)))]),
            "prior has shape",
        ),
        (
            lambda: (
                dfpd.mixture([dfpd.dirichlet(forgetting=np.ones((3, 2)))]).init(IDEAL).forgetting
            ),
            "scalar",
        ),
        (lambda: dfpd.self_tuning(LEARNERS[0]), "adaptive_agent"),
        (lambda: dfpd.self_tuning(dfpd.adaptive_agent(IDEAL, LEARNERS[0]), rate=-1), "rate is -1"),
        (
            lambda: dfpd.self_tuning(dfpd.adaptive_agent(IDEAL, LEARNERS[0], weight=len)),
            "not a function",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
