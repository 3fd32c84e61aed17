"""Separate weights for the model and the rule."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles

KEY = jax.random.key(0)
POINTERS = pytest.mark.parametrize("pointer", ["optimal", "fixed"])
MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(5)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)
PROBLEM = dfpd.problem(true_model=oracles.random_tables(6)[0], ideal=IDEAL, steps=20)


@POINTERS
@pytest.mark.slow
def test_matches_brute_force_minimisation(pointer):
    tables = oracles.random_tables(1, steps=3)
    model_weight, rule_weight = np.random.default_rng(3).uniform(0.1, 0.9, (2, 3, 3))
    both = np.minimum(model_weight, rule_weight)
    cases = {
        (1, 1): both,
        (1, 0): model_weight - both,
        (0, 1): rule_weight - both,
        (0, 0): 1 - np.maximum(model_weight, rule_weight),
    }
    value, rules, chances = oracles.minimise_divergence(*tables, cases, pointer)
    model, ideal_model, ideal_rule = map(dfpd.varying, tables)
    plan = dfpd.solve(
        model,
        dfpd.ideal(model=ideal_model, rule=ideal_rule),
        model_weight=dfpd.varying(model_weight),
        rule_weight=dfpd.varying(rule_weight),
        horizon=3,
        pointer=pointer,
    )
    assert_allclose(plan.value[0], value, rtol=0, atol=1e-10)
    assert_allclose(plan.optimal_model_weight, chances[..., :2].sum(-1), rtol=0, atol=1e-10)
    assert_allclose(plan.optimal_weight, chances[..., ::2].sum(-1), rtol=0, atol=1e-10)
    # At the last step all actions tie if nothing counts, and the minimiser picks any.
    assert_allclose(plan.rule[:2], (chances[..., None] * rules).sum(2)[:2], rtol=0, atol=1e-10)


@POINTERS
@pytest.mark.slowest
def test_equal_weights_are_proposition_4_and_a_stationary_plan_is_the_limit(pointer):
    for weight in (0.0, 0.4, 1.0):
        single = dfpd.solve(MODEL, IDEAL, weight=weight, pointer=pointer)
        apart = dfpd.solve(MODEL, IDEAL, model_weight=weight, rule_weight=weight, pointer=pointer)
        for name in ("value", "gain", "rule", "optimal_weight", "optimal_model_weight"):
            assert_allclose(getattr(apart, name), getattr(single, name), rtol=0, atol=1e-14)
    weights = {"model_weight": np.array([0.9, 0.2, 1.0]), "rule_weight": 0.5, "pointer": pointer}
    plan, long = (dfpd.solve(MODEL, IDEAL, horizon=x, **weights) for x in (None, 100))
    assert_allclose(plan.rule, long.rule[0], atol=1e-12)
    assert_allclose(plan.gain, long.value[0] - long.value[1], atol=1e-12)


@POINTERS
@pytest.mark.slowest
def test_the_corners_are_the_mdp_and_the_ideal_rule(pointer):
    greedy = dfpd.solve(MODEL, IDEAL, model_weight=1.0, rule_weight=0.0, pointer=pointer)
    mdp = dfpd.solve(MODEL, dfpd.ideal(model=IDEAL_MODEL))
    assert_allclose(greedy.rule, mdp.rule)
    assert_allclose(greedy.gain, mdp.gain)
    all_tied = dfpd.solve(MODEL, IDEAL, weight=0.0, pointer=pointer).rule
    for weight in (0.3, 1.0):
        idle = dfpd.solve(MODEL, IDEAL, model_weight=0.0, rule_weight=weight, pointer=pointer)
        assert_allclose(idle.rule, weight * IDEAL_RULE + (1 - weight) * all_tied)


@POINTERS
@pytest.mark.slowest
def test_gradients_match_differences_and_are_one_sided_at_1(pointer):
    @jax.jit
    @jax.value_and_grad
    def score(x):
        plan = dfpd.solve(MODEL, IDEAL, model_weight=x[0], rule_weight=x[1], pointer=pointer)
        return dfpd.evaluate_exact(PROBLEM, plan).cost + plan.gain

    for x in np.array([[0.3, 0.7], [0.8, 0.2], [1, 0.5], [0.5, 1], [1, 1]]):
        from_below = [
            (3 * score(x)[0] - 4 * score(x - step)[0] + score(x - 2 * step)[0]) / 2e-6
            for step in 1e-6 * np.eye(2)
        ]
        assert_allclose(score(x)[1], from_below, rtol=1e-5)


@pytest.mark.slow
def test_an_agent_that_knows_the_model_follows_the_plan_in_a_sweep():
    learner = dfpd.dirichlet(prior=1e12 * MODEL)

    def experiment(key, **weights):
        agents = dfpd.adaptive_agent(IDEAL, learner, **weights), dfpd.solve(MODEL, IDEAL, **weights)
        scores = (dfpd.evaluate(key, PROBLEM, agent, runs=1).cost for agent in agents)
        return dict(zip(("agent", "plan"), scores, strict=True))

    grid = {"model_weight": [0.0, 0.3, 1.0], "rule_weight": [0.0, 0.6, 1.0]}
    results = dfpd.sweep(KEY, experiment, grid, seeds=4)
    assert_allclose(results.agent, results.plan, atol=1e-5)
    assert len(np.unique(results.plan.mean("seed").round(6))) == 9


@pytest.mark.slow
def test_tuning_finds_that_a_right_model_needs_no_discount():
    problem = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=200)

    def cost(key, **weights):
        return dfpd.evaluate_exact(problem, dfpd.solve(MODEL, IDEAL, **weights)).cost

    start = {"model_weight": 0.3, "rule_weight": 0.6}
    optimizer = optax.adam(0.3, b2=0.9)
    tuned = dfpd.tune(KEY, cost, start, bounds=(0, 1), starts=1, optimizer=optimizer, steps=100)
    assert min(tuned.parameters.values()) > 0.98


@pytest.mark.slow
def test_what_is_forbidden_stays_so_and_bad_input_is_named():
    rule = np.array([[1, 0], [0.5, 0.5], [0, 0]])
    model = MODEL.copy()
    model[:2, 0] = [0.5, 0.5, 0]
    plan = dfpd.solve(model, dfpd.ideal(rule=rule), model_weight=0.9, rule_weight=0.2)
    assert_allclose(plan.rule[:2], [[1, 0], [1, 0]])
    assert plan.value[2] == np.inf
    with pytest.raises(ValueError, match=r"rule_weight is 1\.5"):
        dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(), rule_weight=1.5)
    with pytest.raises(ValueError, match=r"model_weight has shape \(2,\)"):
        dfpd.solve(MODEL, IDEAL, model_weight=[0.5, 0.5])
    with pytest.raises(ValueError, match="forbid=True"):
        dfpd.solve(MODEL, dfpd.ideal(rule=rule, forbid=False), rule_weight=0.5)
