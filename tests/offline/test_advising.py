import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.cli import decisions

KEY = jax.random.key(0)
AS_GIVEN = {"temperature": 1, "untried": True}


@pytest.fixture(scope="module")
def fit():
    log = dfpd.read_log(Path(__file__).parents[2] / "examples" / "pump.csv")
    return dfpd.fit_log(log, forgetting=0.99, prior=0.2)


def pump_ideal(log):
    return dfpd.preferences(log.states, log.actions, prefer="good", avoid_actions="replace")


@pytest.mark.slow
def test_scores_agree_with_an_independent_posterior_and_the_agent_goes_on_learning(fit):
    log, ideal, draws = fit.log, pump_ideal(fit.log), 4000
    advice = dfpd.advise(KEY, fit, ideal, weights=[0.3], share_of="good", **AS_GIVEN)
    counts = np.full((4, 3, 4), 0.2)
    for age, transition in enumerate(log.transitions[::-1], 1):
        counts[tuple(transition)] += 0.99**age
    gammas = np.random.default_rng(0).gamma(counts, size=(draws, 4, 3, 4))
    models, mean = (x / x.sum(-1, keepdims=True) for x in (gammas, counts))
    rules = {w: np.asarray(dfpd.solve(mean, ideal, weight=w).rule) for w in (0.3, 1.0)}
    shares, habit = {}, log.visits.div(log.visits.sum(axis=1), axis=0)
    for weight, rule in (rules | {"logged": habit}).items():
        chain, here = np.einsum("sa,dsan->dsn", rule, models), np.tile(log.start, (draws, 1))
        path = [here := np.einsum("ds,dsn->dn", here, chain) for _ in range(200)]
        shares[weight] = np.mean(path, 0)[:, log.states.index("good")]
    for weight in rules:
        error = shares[weight].std() * np.sqrt(1 / draws + 1 / 400)
        assert abs(advice.scores.sel(weight=weight).mean() - shares[weight].mean()) < 4 * error

    assert advice.weight == max(rules, key=lambda weight: shares[weight].mean())
    assert_allclose(advice.rule, rules[advice.weight], atol=1e-10)
    assert (tuple(advice.rule.index), tuple(advice.rule)) == (log.states, log.actions)
    fresh = advice.scores.isel(seed=slice(200, None))
    gain = (fresh.sel(weight=advice.weight) - fresh.sel(weight=1)).values
    assert_allclose(
        advice.comparison.loc["best", ["difference", "difference_error"]].astype(float),
        [gain.mean(), gain.std(ddof=1) / np.sqrt(200)],
    )

    assert advice.weight == 0.3
    logged = shares["logged"]
    assert abs(advice.logged_scores.mean() - logged.mean()) < 4 * logged.std() / np.sqrt(360)
    change = (advice.logged_scores[200:] - fresh.sel(weight=1)).values
    assert_allclose(
        advice.comparison.loc["logged", ["difference", "difference_error"]].astype(float),
        [change.mean(), change.std(ddof=1) / np.sqrt(200)],
    )
    plain = dfpd.advise(KEY, fit, ideal, weights=[0.3], **AS_GIVEN)
    assert (plain.scores.sel(weight=0.3) > plain.scores.sel(weight=1)).mean() > 0.9
    assert plain.weight == 1

    decision, memory = advice.agent.act(KEY, advice.agent.init(), 0, 1)
    assert_allclose(decision.rule, advice.rule.iloc[1], atol=1e-5)
    counts[1, 2, 0] += 1
    later = advice.agent.update(memory, 1, 2, 0, False)
    assert_allclose(later.belief.counts, 0.99 * counts + 0.01 * 0.2)


def logged(rows):
    return dfpd.read_log(pandas.DataFrame(rows, columns=["state", "action", "next_state"]))


@pytest.mark.slow
def test_an_untried_action_is_neither_advised_nor_counted_on(fit):
    log = fit.log
    ideal, tried = pump_ideal(log), log.visits.to_numpy() > 0
    advice = dfpd.advise(KEY, fit, ideal, weights=[0.3], draws=8)
    assert (advice.weight, advice.temperature) == (1, 1)

    # Relative value iteration over the tried actions alone.
    model, value = np.asarray(fit.model()), np.zeros(4)
    for _ in range(2000):
        odds = tried * np.asarray(ideal.rule * np.exp(-model @ np.add(ideal.arrival_loss, value)))
        value = np.log(odds[0].sum() / odds.sum(1))
    assert_allclose(advice.rule, odds / odds.sum(1, keepdims=True), atol=1e-9)
    agent = dataclasses.replace(advice.agent, weight=0.3)
    for state in range(4):
        assert not agent.act(KEY, agent.init(), 0, state)[0].rule[~tried[state]].any()


@pytest.mark.slow
def test_weight_one_gets_its_own_temperature_whatever_the_unit_or_the_precision(fit):
    loss = np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [6, 6, 5]])

    def advice(unit, **options):
        ideal = dfpd.ideal(loss=unit * loss, rule=np.full((4, 3), 1 / 3))
        return dfpd.advise(KEY, fit, ideal, weights=[0.3], measure="stage_cost", draws=8, **options)

    tuned, fixed = advice(1), advice(1, temperature=1)
    assert tuned.comparison.temperature["baseline"] < 1
    assert tuned.comparison["mean"]["baseline"] < fixed.comparison["mean"].min()
    assert tuned.agent.temperature == tuned.temperature
    with jax.enable_x64(False):
        small = advice(2.0**-30)
    assert (small.weight, small.temperature) == (tuned.weight, 2.0**-30 * tuned.temperature)
    assert_allclose(small.rule, tuned.rule, atol=1e-6)
    assert_allclose(small.scores * 2.0**30, tuned.scores, rtol=1e-6)


@pytest.mark.slow
def test_no_advice_where_nothing_was_tried_and_none_to_go_where_all_that_was_tried_failed():
    """The cliff's untried action might be safe, and the log just happens to stop in the yard."""
    safe = [("door", "walk", "hall"), ("hall", "walk", "door")]
    rows = [("door", "jump", "cliff"), ("cliff", "walk", "pit"), *300 * safe]
    log = logged([*rows, ("door", "walk", "yard")])
    with jax.enable_x64(False):
        ideal = dfpd.preferences(log.states, log.actions, prefer="cliff", forbid="pit")
        fit = dfpd.fit_log(log, forgetting=0.1, prior=0.1)
        advice = dfpd.advise(KEY, fit, ideal, weights=[], temperature=1, draws=4)
    assert advice.unadvised == ("cliff", "pit", "yard")
    assert advice.rule.to_dict("index") == {x: {"jump": 0, "walk": 1} for x in ("door", "hall")}
    assert np.isfinite(advice.scores).all()


def episodes():
    """Walking reaches the goal by the hall, and a jump does so unless it ends in the pit."""
    walk = [("door", "walk", "hall"), ("hall", "walk", "goal")]
    rows = 20 * [*walk, ("door", "jump", "goal")] + 5 * [("door", "jump", "pit")]
    return logged(rows)


@pytest.mark.parametrize("successors", ["all", "seen"])
@pytest.mark.slowest
def test_a_forbidden_state_rules_out_only_the_actions_seen_to_reach_it(successors):
    log = episodes()
    fit = dfpd.fit_log(log, successors=successors, forgetting=1, prior=0.1)
    ideal = dfpd.preferences(
        log.states, log.actions, prefer="goal", forbid="pit", terminal_states=log.never_left
    )
    advice = dfpd.advise(KEY, fit, ideal, weights=[0.5], draws=8)
    assert list(advice.rule.index) == ["door", "hall"]
    assert advice.rule.loc["door"].tolist() == [1, 0]
    assert advice.rule.loc["hall"].tolist() == [1, 0]
    assert np.isfinite(advice.scores).all()
    assert advice.comparison.loc["logged", "mean"] == np.inf


def test_states_that_seem_terminal_are_named_and_an_unavoidable_ban_is_refused():
    log = episodes()
    fit = dfpd.fit_log(log, successors="seen", forgetting=1, prior=0.1)
    ideal = dfpd.preferences(
        log.states,
        log.actions,
        forbid="pit",
        forbid_actions={"door": "walk"},
        terminal_states="goal",
    )
    with (
        pytest.warns(UserWarning, match=r"reaches \['pit'\] more than once"),
        pytest.raises(ValueError, match="no sure way"),
    ):
        dfpd.advise(KEY, fit, ideal, weights=[0.5], draws=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [0.5, 2]}, r"weights\[1\] is 2"),
        ({"weight": 0.5}, "advise chooses the weight"),
        ({"temperature": [1, 0]}, r"temperature\[1\] is 0"),
        ({"ideal": dfpd.ideal(loss=np.zeros((4, 3)), forbid=False)}, "untried=True"),
        ({"draws": 3}, "4 or more"),
        ({"steps": 0}, "steps must be a positive whole number"),
        ({"share_of": "god"}, "share_of names 'god'.* 'good'"),
        ({"measure": "reward"}, "measure must be one of"),
        ({"ideal": dfpd.ideal(loss=np.zeros((3, 4)))}, "Build it from log.states"),
    ],
)
def test_bad_arguments_are_named(fit, options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.advise(KEY, fit, **{"ideal": pump_ideal(fit.log)} | options)


def test_an_ideal_keeps_its_names(fit):
    log = fit.log
    names = sorted(log.states), sorted(log.actions)
    ideal = dfpd.preferences(*names, prefer="good", forbid_actions="replace")
    advice = dfpd.advise(KEY, fit, ideal, weights=[0.3], draws=8)
    assert advice.rule["replace"].max() == 0
    assert advice.comparison.loc["logged", "mean"] == np.inf


@pytest.mark.slow
def test_the_order_of_names_in_the_ideal_and_in_the_log_changes_nothing(fit):
    rng, base = np.random.default_rng(0), fit.log
    rows = pandas.read_csv(dfpd.examples.logged.PUMP)
    wishes = {"prefer": "good", "avoid": "broken", "forbid_actions": {"worn": "replace"}}
    options = {"weights": [0.3], "temperature": 0.5, "draws": 8, "measure": "stage_cost"}
    expected = dfpd.advise(
        KEY, fit, dfpd.preferences(base.states, base.actions, **wishes), **options
    )
    for _ in range(3):
        states, actions = rng.permutation(base.states), rng.permutation(base.actions)
        ideal = dfpd.preferences(states, actions, **wishes)
        advice = dfpd.advise(KEY, fit, ideal, **options)
        assert_allclose(advice.scores, expected.scores)
        assert_allclose(advice.rule, expected.rule)

        log = dfpd.read_log(rows, states=rng.permutation(states), actions=rng.permutation(actions))
        other = dfpd.fit_log(log, forgetting=fit.forgetting, prior=fit.prior)
        agent = dfpd.adaptive_agent(ideal, other.learner(ideal))
        rule = agent.act(KEY, agent.init(), 0, log.states.index("worn"))[0].rule
        plan = dfpd.solve(fit.model(), base.match(ideal))
        assert_allclose(rule, base.labelled(plan.rule).loc["worn", list(log.actions)], atol=1e-5)
        for draw in (other.model, functools.partial(other.sample, KEY, 2)):
            with pytest.raises(ValueError, match=r"log.match\(ideal\)"):
                draw(ideal)


def test_a_log_of_numbers_counts_the_places_of_words_and_other_names_are_refused():
    log = logged([(1, 1, 0), (0, 0, 1), (1, 0, 1)])
    fit = dfpd.fit_log(log, forgetting=1, prior=1)
    ideal = dfpd.preferences(["on", "off"], ["1", "0"], forbid="off", avoid_actions="1")
    assert log.match(ideal).arrival_loss.tolist() == [0, np.inf]
    assert log.match(ideal).rule[0].argmax() == 0
    assert fit.learner(ideal).counts[0, 1].tolist() == [1, 0]
    words = dfpd.preferences(["on", "off"], ["wait", "press"], prefer="on")
    assert dfpd.adaptive_agent(words, fit.learner(words)).ideal.arrival_loss.tolist() == [0, 1]
    with pytest.raises(ValueError, match="lacks 0"):
        log.match(dfpd.preferences(["1", "2"], 2))


@pytest.mark.slow
def test_with_terminal_states_a_rule_is_scored_by_its_episodes():
    """Every step costs 1, so per step all rules would tie."""
    log = episodes()
    fit = dfpd.fit_log(log, forgetting=1, prior=1e-9)
    ends = [log.states.index(name) for name in log.never_left]
    ideal = dfpd.ideal(loss=np.ones(log.size), rule=np.full(log.size, 0.5), terminal_states=ends)
    options = {"weights": [0.5], "draws": 400}
    quick = dfpd.advise(KEY, fit, ideal, measure="stage_cost", **options)
    assert quick.by_episode
    assert_allclose(quick.comparison["mean"], [1, 1, 1 + 20 / 45], atol=1e-6)
    assert_allclose(quick.rule.loc["door", "jump"], 1)
    safe = dfpd.advise(KEY, fit, ideal, share_of="goal", **options)
    assert safe.scores.name == "ending_share"
    row = safe.comparison.loc["logged"]
    assert abs(row["mean"] - 40 / 45) < 4 * row.error


@pytest.mark.parametrize(
    ("temperatures", "edge"),
    [([3, 10], "lowest"), ([0.01, 0.1], "highest"), ([1, 0.01, 100], None), (1, None)],
)
@pytest.mark.slowest
def test_a_best_temperature_at_the_edge_of_those_tried_is_named(fit, temperatures, edge):
    """The cost is least near temperature 1."""
    options = {"weights": [1], "temperature": temperatures, "draws": 8}
    advice = dfpd.advise(KEY, fit, pump_ideal(fit.log), **options)
    assert advice.edge == edge
    assert (f"the {edge} tried" in repr(advice)) == bool(edge)
    assert (f"the {edge} of those tried" in decisions._rule(advice)) == bool(edge)
