from pathlib import Path

import jax
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def fit():
    log = dfpd.read_log(Path(__file__).parents[2] / "examples" / "pump.csv")
    return dfpd.fit_log(log, forgetting=0.99, prior=0.2)


def pump_ideal(log):
    return dfpd.preferences(log.states, log.actions, prefer="good", avoid_actions="replace")


def test_scores_agree_with_an_independent_posterior_and_the_agent_goes_on_learning(fit):
    log, ideal, draws = fit.log, pump_ideal(fit.log), 4000
    advice = dfpd.advise(KEY, fit, ideal, weights=[0.3], share_of="good")
    counts = np.full((4, 3, 4), 0.2)
    for age, transition in enumerate(log.transitions[::-1], 1):
        counts[tuple(transition)] += 0.99**age
    gammas = np.random.default_rng(0).gamma(counts, size=(draws, 4, 3, 4))
    models, mean = (x / x.sum(-1, keepdims=True) for x in (gammas, counts))
    rules = {w: np.asarray(dfpd.solve(mean, ideal, weight=w).rule) for w in (0.3, 1.0)}
    shares = {}
    for weight, rule in rules.items():
        chain, here = np.einsum("sa,dsan->dsn", rule, models), np.tile(log.start, (draws, 1))
        path = [here := np.einsum("ds,dsn->dn", here, chain) for _ in range(200)]
        shares[weight] = np.mean(path, 0)[:, log.states.index("good")]
        error = shares[weight].std() * np.sqrt(1 / draws + 1 / 400)
        assert abs(advice.scores.sel(weight=weight).mean() - shares[weight].mean()) < 4 * error

    assert advice.weight == max(shares, key=lambda weight: shares[weight].mean())
    assert_allclose(advice.rule, rules[advice.weight], atol=1e-10)
    assert (tuple(advice.rule.index), tuple(advice.rule)) == (log.states, log.actions)
    fresh = advice.scores.isel(seed=slice(200, None))
    gain = (fresh.sel(weight=advice.weight) - fresh.sel(weight=1)).values
    assert_allclose(
        advice.comparison.loc["best", ["difference", "difference_error"]].astype(float),
        [gain.mean(), gain.std(ddof=1) / np.sqrt(200)],
    )

    assert advice.weight == 0.3
    plain = dfpd.advise(KEY, fit, ideal, weights=[0.3])
    assert (plain.scores.sel(weight=0.3) > plain.scores.sel(weight=1)).mean() > 0.9
    assert plain.weight == 1

    decision, memory = advice.agent.act(KEY, advice.agent.init(), 0, 1)
    assert_allclose(decision.rule, advice.rule.iloc[1], atol=1e-5)
    counts[1, 2, 0] += 1
    later = advice.agent.update(memory, 1, 2, 0, False)
    assert_allclose(later.belief.counts, 0.99 * counts + 0.01 * 0.2)


def episodes():
    """Walking reaches the goal by the hall, and a jump does so unless it ends in the pit."""
    walk = [("door", "walk", "hall"), ("hall", "walk", "goal")]
    rows = 20 * [*walk, ("door", "jump", "goal")] + 5 * [("door", "jump", "pit")]
    return dfpd.read_log(pandas.DataFrame(rows, columns=["state", "action", "next_state"]))


@pytest.mark.parametrize("successors", ["all", "seen"])
def test_a_forbidden_state_rules_out_only_the_actions_seen_to_reach_it(successors):
    log = episodes()
    fit = dfpd.fit_log(log, successors=successors, forgetting=1, prior=0.1)
    ideal = dfpd.preferences(
        log.states, log.actions, prefer="goal", forbid="pit", terminal_states=log.never_left
    )
    advice = dfpd.advise(KEY, fit, ideal, weights=[0.5], draws=8)
    assert list(advice.rule.index) == ["door", "hall"]
    assert advice.rule.loc["door"].tolist() == [1, 0]
    assert advice.rule.loc["hall", "jump"] > 0
    assert np.isfinite(advice.scores).all()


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
