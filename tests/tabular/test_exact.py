"""Problems, and exact evaluation against a sum over every trajectory."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import rel_entr

import dfpd_jax as dfpd
from tests import oracles

MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)
PROBLEM = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=4)


def test_matches_a_sum_over_trajectories_when_everything_varies():
    steps, start = 4, np.array([0.2, 0.5, 0.3])
    model, ideal_model, ideal_rule = oracles.random_tables(1, steps=steps)
    loss, _, rule = oracles.random_tables(2, steps=steps)
    occupancy, shares, stage_cost, rule_cost = np.zeros((3, 2)), np.zeros(3), 0, 0
    t = np.arange(steps)
    for path, actions in itertools.product(
        np.ndindex((3,) * (steps + 1)), np.ndindex((2,) * steps)
    ):
        act, move = (t, path[:-1], actions), (t, path[:-1], actions, path[1:])
        chance = start[path[0]] * np.prod(rule[act] * model[move]) / steps
        np.add.at(occupancy, act[1:], chance)
        np.add.at(shares, list(path[1:]), chance)
        stage_cost += chance * np.sum(np.log(model[move] / ideal_model[move]) + loss[move])
        rule_cost += chance * np.sum(np.log(rule[act] / ideal_rule[act]))

    model, ideal_model, ideal_rule, loss, rule = map(
        dfpd.varying, (model, ideal_model, ideal_rule, loss, rule)
    )
    ideal = dfpd.ideal(model=ideal_model, rule=ideal_rule, loss=loss)
    score = dfpd.evaluate_exact(
        dfpd.problem(true_model=model, ideal=ideal, steps=steps, start=start), rule
    )
    assert_allclose(score.occupancy, occupancy)
    assert_allclose(score.action_share, occupancy.sum(0))
    assert_allclose(score.state_share, shares)
    assert_allclose(
        [score.stage_cost, score.rule_cost, score.cost],
        [stage_cost, rule_cost, stage_cost + rule_cost],
    )
    assert score.error.cost == 0


def test_the_cost_of_standard_fpd_on_its_own_model_is_its_value():
    plan = dfpd.solve(MODEL, IDEAL, horizon=4)
    assert_allclose(4 * dfpd.evaluate_exact(PROBLEM, plan).cost, plan.value[0, 0])


def test_a_run_starts_again_after_a_terminal_state():
    model = np.array([[[0, 1, 0]], [[0, 0, 1]], [[0, 0, 0]]])
    ideal = dfpd.ideal(loss=[[1], [3], [100]], terminal_states=[2])
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=5)
    score = dfpd.evaluate_exact(problem, np.ones((3, 1)))
    assert_allclose(score.state_share, [0, 0.6, 0.4])
    assert_allclose(score.cost, 9 / 5)
    run = dfpd.simulate(jax.random.key(0), problem, np.ones((3, 1)))
    assert run.states.tolist() == [0, 1, 0, 1, 0, 1]
    assert run.next_states.tolist() == [1, 2, 1, 2, 1]
    assert run.done.tolist() == [False, True, False, True, False]


def test_a_forbidden_action_costs_infinity_only_where_it_can_happen():
    model = np.array([[[1, 0], [0, 1]], [[1, 0], [0, 0]]])
    ideal = dfpd.ideal(rule=[[0.5, 0.5], [1, 0]])
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=3)
    assert_allclose(dfpd.evaluate_exact(problem, [[1, 0], [0, 1]]).cost, np.log(2))
    reckless = dfpd.evaluate_exact(problem, [[0, 1], [0, 1]])
    assert reckless.cost == np.inf
    assert reckless.state_share.tolist() == [0, 1]


def test_float32_scores_stay_right_over_a_long_run():
    ideal = jax.tree.map(lambda x: x.astype(np.float32), IDEAL)
    problem = dfpd.problem(true_model=MODEL.astype(np.float32), ideal=ideal, steps=300_000)
    chain = np.einsum("sa,sat->st", IDEAL_RULE, MODEL)
    shares = np.linalg.matrix_power(chain, 200)[0]
    score = dfpd.evaluate_exact(problem, ideal.rule)
    assert_allclose(score.state_share, shares, rtol=1e-5)
    assert_allclose(
        score.cost, shares @ (IDEAL_RULE * rel_entr(MODEL, IDEAL_MODEL).sum(-1)).sum(-1), rtol=1e-5
    )


def test_the_start_may_be_named_or_traced():
    def shares(start):
        problem = dfpd.problem(
            true_model=MODEL, ideal=IDEAL, steps=1, start=start, state_names=["low", "mid", "high"]
        )
        return dfpd.evaluate_exact(problem, IDEAL_RULE).state_share

    assert_allclose(shares("high"), IDEAL_RULE[2] @ MODEL[2])
    batch = jax.vmap(shares)(np.array([2, 3]))
    assert_allclose(batch[0], shares("high"))
    assert np.isnan(batch[1]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": 3}, "start is 3.*starts at 0"),
        ({"start": 1.0}, "start must be one whole number"),
        ({"start": [0.5, 0.2, 0.1]}, "start sums to 0.8"),
        ({"start": [0.5, 0.5]}, "start has shape"),
        ({"start": "top"}, "not among the state_names"),
        ({"steps": 0}, "steps must be a positive whole number"),
        ({"true_model": dfpd.varying([MODEL] * 3)}, "true_model varies over 3 steps.*is 4"),
        ({"design_model": 2 * MODEL}, "design_model at state 0, action 0 sums to 2"),
        ({"state_names": ["a", "b"]}, "must list 3 different names"),
        ({"action_names": ["a", "a"]}, "must list 2 different names"),
        ({"ideal": dfpd.ideal(rule=IDEAL_RULE, terminal_states=[0])}, "that is terminal"),
    ],
)
def test_problem_names_the_cause_of_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dfpd.problem(**{"true_model": MODEL, "ideal": IDEAL, "steps": 4} | arguments)


def test_rules_that_do_not_fit_are_refused():
    for rule, message in [
        (IDEAL_RULE.T, "the rule has shape"),
        (np.stack([IDEAL_RULE] * 4), "dfpd.varying"),
        (2 * IDEAL_RULE, "the rule at state 0 sums to 2"),
        (dfpd.solve(MODEL, IDEAL, horizon=5), "horizon is 5, but the problem has 4 steps"),
        (dfpd.solve(np.ones((1, 2, 1)), dfpd.ideal(loss=[[0, 1]])), "for 1 states"),
        (dfpd.adaptive_agent(IDEAL, dfpd.dirichlet()), "dfpd.evaluate"),
    ]:
        with pytest.raises(ValueError, match=message):
            dfpd.evaluate_exact(PROBLEM, rule)
