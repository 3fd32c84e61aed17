"""Exact planning over counts, against a recursion over every history."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, rel_entr

import dfpd_jax as dfpd
from tests import oracles

KEY = jax.random.key(0)
PRIOR, WANTED, RULE = oracles.random_tables(5)
LOSS, FINAL = np.random.default_rng(6).normal(size=(3, 2, 3)), np.array([0.3, -1.0, 0.5])
IDEAL = dfpd.ideal(model=WANTED, rule=RULE, loss=LOSS, final_loss=FINAL)
ARMS = [[0, 1], [0, 1]]
PULLS = dfpd.ideal(loss=dfpd.examples.bandit().ideal.loss)


def by_histories(counts, state, left, **given):
    """The value and the rule, with no two histories merged."""
    o = {"weight": 0.7, "temperature": 1.0, "gamma": 1.0, "forgetting": 1.0, "ends": ()} | given
    if state in o["ends"] or not left:
        return 0.0 if state in o["ends"] else FINAL[state] / o["temperature"], None
    model, later = counts[state] / counts[state].sum(-1, keepdims=True), np.zeros((2, 3))
    for action, following in zip(*model.nonzero(), strict=True):
        seen = counts.copy()
        seen[state, action, following] += 1
        seen = o["forgetting"] * seen + (1 - o["forgetting"]) * o["prior"]
        later[action, following], _ = by_histories(seen, following, left - 1, **given)
    cost = (rel_entr(model, WANTED[state]) + model * LOSS[state]).sum(-1) / o["temperature"]
    future = o["gamma"] * (model * later).sum(-1)
    logits, odds = np.log(RULE[state]) - cost - future, np.array([o["weight"], 1 - o["weight"]])
    cases = np.array([-logsumexp(logits), future.min()])
    value = odds @ cases if o["pointer"] == "fixed" else -logsumexp(-cases, b=odds)
    on = odds[0] * (1 if o["pointer"] == "fixed" else np.exp(value - cases[0]))
    return value, on * np.exp(logits + cases[0]) + (1 - on) * (future == future.min())


@pytest.mark.parametrize("pointer", ["optimal", "fixed"])
@pytest.mark.slow
def test_the_value_and_every_rule_on_a_path_match_enumeration(pointer):
    options = {"weight": 0.7, "temperature": 0.8, "gamma": 0.9, "pointer": pointer}
    plan = dfpd.dual_plan(IDEAL, dfpd.dirichlet(prior=PRIOR), start=1, horizon=5, **options)
    counts, memory, path = PRIOR.copy(), plan.init(), [1, 1, 0, 1, 2, 0]
    for t, state in enumerate(path[:-1]):
        value, rule = by_histories(counts, state, 5 - t, prior=PRIOR, **options)
        decision, memory = plan.act(KEY, memory, t, state)
        assert_allclose(decision.rule, rule, rtol=1e-11)
        if t == 0:
            assert_allclose(plan.value, 0.8 * value, rtol=1e-13)
        memory = plan.update(memory, state, t % 2, path[t + 1], False)
        counts[state, t % 2, path[t + 1]] += 1
    assert plan.node_count < sum(6**t for t in range(5))
    with pytest.raises(ValueError, match="does not cover state 0 at step 5"):
        plan.act(KEY, memory, 5, 0)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.slow
def test_forgetting_first_counts_zeros_and_terminal_states(x64):
    prior = PRIOR * (np.arange(18).reshape(3, 2, 3) % 4 > 0)
    truth, _ = by_histories(
        3 * prior, 0, 4, prior=prior, forgetting=0.6, ends=(2,), pointer="optimal"
    )
    with jax.enable_x64(x64):
        tables = {"model": WANTED, "rule": RULE, "loss": LOSS, "final_loss": FINAL}
        ideal = dfpd.ideal(**tables, terminal_states=[2])
        learner = dfpd.dirichlet(prior=prior, counts=3 * prior, forgetting=0.6)
        value = dfpd.dual_plan(ideal, learner, horizon=4, weight=0.7).value
    assert_allclose(value, truth, rtol=1e-13 if x64 else 1e-5)


@pytest.mark.slow
def test_gradients_in_the_weight_the_prior_and_the_forgetting_factor():
    def value(x):
        learner = dfpd.dirichlet(prior=x[1], forgetting=x[2])
        return dfpd.dual_plan(IDEAL, learner, horizon=3, weight=x[0]).value

    def truth(x):
        prior = np.full((3, 2, 3), x[1])
        options = {"weight": x[0], "forgetting": x[2], "pointer": "optimal"}
        return by_histories(prior, 0, 3, prior=prior, **options)[0]

    point = np.array([0.7, 0.4, 0.9])
    slopes = [oracles.central_difference(truth, point, x) for x in np.eye(3)]
    assert_allclose(jax.grad(value)(point), slopes, rtol=1e-7)
    assert_allclose(
        jax.jit(jax.vmap(value))(np.stack([point, point / 2])), [truth(point), truth(point / 2)]
    )


def test_sixty_pulls_of_two_arms():
    plan = dfpd.dual_plan(PULLS, dfpd.dirichlet(groups=ARMS), horizon=60)
    assert_allclose(plan.value, -38.562343246635564, rtol=1e-14)
    assert plan.node_count == math.comb(63, 4)


@pytest.mark.slow
def test_states_share_nodes_only_if_nothing_tells_them_apart():
    def value(weight):
        return dfpd.dual_plan(PULLS, dfpd.dirichlet(groups=ARMS), horizon=5, weight=weight).value

    for weight in np.array([[0.5, 0.5], [0.5, 0.9], [1, 1]]):
        assert_allclose(value(weight), jax.jit(value)(weight), rtol=1e-13)


@pytest.mark.slow
def test_it_earns_its_value_on_problems_drawn_from_the_prior():
    plan = dfpd.dual_plan(PULLS, dfpd.dirichlet(groups=ARMS), horizon=10)

    def total(key):
        problem = dfpd.examples.bandit(chances=jax.random.uniform(key, (2,)), steps=10)
        return 10 * dfpd.evaluate(key, problem, plan, runs=1).stage_cost

    totals = jax.jit(jax.vmap(total))(jax.random.split(KEY, 100_000))
    oracles.assert_within_noise(totals.mean(), plan.value, totals.std() / 100_000**0.5)


@pytest.mark.slow
def test_with_nothing_to_learn_it_is_the_plain_plan_and_keeps_clear_of_dead_ends():
    loop = dfpd.examples.double_loop()
    final = np.where(np.arange(9) == 7, np.inf, 0)
    names = {"state_names": list("abcdefghi"), "rule": loop.ideal.rule}
    ideal = dfpd.ideal(loss=loop.ideal.loss, final_loss=final, **names)
    options = {"horizon": 13, "weight": dfpd.varying(np.linspace(0.3, 0.9, 13))}
    learner = dfpd.dirichlet(successors=np.asarray(loop.true_model).argmax(-1)[..., None])
    plan = dfpd.dual_plan(ideal, learner, start="f", **options)
    assert_allclose(plan.value, dfpd.solve(loop.true_model, ideal, **options).value[0, 5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"horizon": 1000}, r"about \d\.\de\+\d\d nodes"),
        ({"learner": dfpd.dirichlet(forgetting=0.9), "horizon": 25}, r"\de\+\d\d nodes"),
        ({"learner": dfpd.mixture([dfpd.dirichlet()])}, "dfpd.dirichlet"),
        ({"start": 3}, "start"),
        ({"weight": 2.0}, "weight is 2"),
    ],
)
def test_what_cannot_be_planned_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dfpd.dual_plan(**{"ideal": IDEAL, "learner": dfpd.dirichlet(), "horizon": 2} | change)
