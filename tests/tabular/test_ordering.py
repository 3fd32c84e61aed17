"""Names win over positions."""

import jax
import numpy as np
import pandas
import pytest
import xarray
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles

STATES, ACTIONS = np.array(["a", "b", "c", "d"]), np.array(["x", "y", "z"])
NAMES = {"state_names": STATES, "action_names": ACTIONS}
MODEL, IDEAL_MODEL, RULE = oracles.random_tables(0, 4, 3)
LOSS, ARRIVAL = np.random.default_rng(1).random((4, 3, 4)), np.arange(4.0)
SEEDS = pytest.mark.parametrize("seed", range(3))


def shuffled(seed):
    """Another order of the states and of the actions, and a function that puts a table in it."""
    rng = np.random.default_rng(seed)
    states, actions = np.roll(rng.permutation(4), 1), np.roll(np.arange(3), seed + 1)
    return states, actions, lambda x: x[np.ix_(*(states, actions, states)[: x.ndim])]


def aims(order=lambda x: x, sparse=False, **names):
    model = order(IDEAL_MODEL)
    if sparse:
        model = dfpd.sparse_model(np.tile(np.arange(4), (4, 3, 1)), model)
    tables = {"rule": RULE, "loss": LOSS, "arrival_loss": ARRIVAL, "final_loss": -ARRIVAL}
    tables = {name: order(x) for name, x in tables.items()}
    tables["rule"] = dfpd.varying([tables["rule"]] * 2)
    return dfpd.ideal(model=model, **tables, terminal_states="c", **names)


@SEEDS
@pytest.mark.parametrize("sparse", [False, True])
def test_an_ideal_in_another_order_gives_the_same_design(seed, sparse):
    states, actions, order = shuffled(seed)
    other = aims(order, sparse, state_names=STATES[states], action_names=ACTIONS[actions])
    expected = dfpd.solve(MODEL, aims(sparse=sparse, **NAMES), horizon=2)
    labelled = xarray.DataArray(MODEL, [STATES, ACTIONS, STATES])
    problem = dfpd.problem(true_model=MODEL, ideal=other, steps=2, **NAMES)
    for pair in (
        (MODEL, other.in_order(STATES, ACTIONS)),
        (labelled, other),
        (MODEL, problem.ideal),
    ):
        plan = dfpd.solve(*pair, horizon=2)
        assert (plan.state_names, plan.action_names) == (tuple(STATES), tuple(ACTIONS))
        assert_allclose(plan.value, expected.value)
        assert_allclose(plan.rule, expected.rule)


@SEEDS
def test_labelled_tables_go_by_their_labels(seed):
    states, actions, _ = shuffled(seed)
    rule = pandas.DataFrame(RULE, STATES, ACTIONS)
    arrival, weight = (pandas.Series(x, STATES).iloc[states] for x in (ARRIVAL, ARRIVAL / 4))
    ideal, plain = (dfpd.ideal(rule=rule, arrival_loss=x) for x in (arrival, ARRIVAL))
    assert_allclose(
        dfpd.solve(MODEL, ideal, weight=weight, horizon=2).rule,
        dfpd.solve(MODEL, plain, weight=ARRIVAL / 4, horizon=2).rule,
    )
    problem = dfpd.problem(true_model=MODEL, ideal=ideal, steps=2, start="b")
    assert_allclose(problem.admit(rule.iloc[states, actions]).rule, RULE)


@SEEDS
def test_numbers_as_labels_are_places_and_labels_survive_time_and_missing_axes(seed):
    states, actions, order = shuffled(seed)
    assert_allclose(dfpd.ideal(rule=pandas.DataFrame(RULE).iloc[states, actions]).rule, RULE)
    coordinates = {"s": STATES[states], "a": ACTIONS[actions]}
    rule = xarray.DataArray([order(RULE)] * 2, coordinates, ("t", "s", "a"))
    model = xarray.DataArray(order(MODEL), coordinates, ("s", "a", "next"))
    ideal = dfpd.ideal(
        model=model, rule=dfpd.varying(rule), terminal_states=pandas.Index(["c"]), **NAMES
    )
    assert_allclose(ideal.model, MODEL)
    assert_allclose(ideal.rule.values[1], RULE)
    assert ideal.terminal_states == (2,)


@SEEDS
def test_an_agent_puts_its_ideal_in_its_learners_order(seed):
    states, actions, _ = shuffled(seed)
    ideal = dfpd.preferences(STATES[states], ACTIONS[actions], prefer="d", forbid_actions="y")
    learner = dfpd.dirichlet(prior=MODEL, **NAMES)
    for own in (learner, dfpd.mixture([learner, dfpd.dirichlet()])):
        agent = dfpd.adaptive_agent(ideal, own)
        assert agent.ideal.arrival_loss.tolist() == [1, 1, 1, 0]
        assert agent.ideal.rule[0].tolist() == [0.5, 0, 0.5]
    with pytest.raises(ValueError, match="not clear which order weight has"):
        dfpd.adaptive_agent(ideal, learner, weight=ARRIVAL / 4)


def test_what_cannot_be_matched_is_refused():
    ideal = dfpd.preferences(STATES[::-1], ACTIONS, prefer="d")
    problem, key = dfpd.problem(true_model=MODEL, ideal=ideal, steps=2, **NAMES), jax.random.key(0)
    agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet())
    for other in (dfpd.solve(MODEL, ideal, horizon=2), agent, dfpd.self_tuning(agent)):
        with pytest.raises(ValueError, match="order a, b, c, d, but the agent has them as d, c"):
            dfpd.evaluate(key, problem, other)
    with pytest.raises(ValueError, match="the ideal lacks e"):
        dfpd.problem(true_model=MODEL, ideal=ideal, steps=2, state_names=["a", "b", "c", "e"])
    learners = (dfpd.dirichlet(state_names=x) for x in (STATES, STATES[::-1]))
    with pytest.raises(ValueError, match="same state_names"):
        dfpd.adaptive_agent(ideal, dfpd.mixture(learners))


def test_a_changed_array_does_not_reach_back_into_an_agent():
    """Every factory copies."""
    model, rule, weight, loss = MODEL.copy(), RULE.copy(), ARRIVAL / 4, LOSS.copy()
    timed, exchange = np.ones(2), np.array(0.5)
    ideal = dfpd.ideal(model=model, rule=rule, loss=loss)
    learner = dfpd.dirichlet(prior=model, counts=loss, forgetting=dfpd.varying(timed))
    problem = dfpd.problem(true_model=model, design_model=model, ideal=ideal, steps=2)
    made = (
        dfpd.adaptive_agent(ideal, dfpd.mixture([learner], exchange=exchange), weight=weight),
        dfpd.sparse_model(np.tile(np.arange(4), (4, 3, 1)), model),
        problem,
        problem.admit(rule),
    )
    before = jax.tree.map(np.array, made)
    for x in (model, rule, weight, loss, timed, exchange):
        x[...] = 0
    jax.tree.map(np.testing.assert_array_equal, made, before)
