"""Ideals from preferences."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd

STATES, ACTIONS = ["good", "worn", "failing", "broken"], ["run", "service", "replace"]
MODEL = np.random.default_rng(0).dirichlet(np.ones(4), (4, 3))


def wishes(**given):
    return dfpd.preferences(STATES, ACTIONS, **given)


@pytest.mark.parametrize(
    ("given", "loss"),
    [
        ({}, [0, 0, 0, 0]),
        ({"prefer": "good"}, [0, 3, 3, 3]),
        ({"avoid": ["failing", 3]}, [0, 0, 3, 3]),
        ({"prefer": {"good"}, "avoid": np.int8(2), "forbid": np.array([3])}, [0, 3, 6, np.inf]),
        ({"prefer": range(4)}, [0, 0, 0, 0]),
        ({"avoid": STATES[:3], "forbid": "broken"}, [0, 0, 0, np.inf]),
    ],
)
def test_each_grade_of_state_costs_one_strength_more(given, loss):
    ideal = wishes(**given, strength=3)
    assert_array_equal(ideal.arrival_loss, loss)
    assert_allclose(ideal.rule, np.full((4, 3), 1 / 3))


def test_preferences_in_a_state_override_those_for_all():
    ideal = wishes(
        prefer_actions={("failing", "broken"): "replace"},
        avoid_actions="replace",
        forbid_actions={"broken": ["run"], 0: [1, 2]},
        strength=np.log(2),
    )
    odds = np.array([[1, 0, 0], [2, 2, 1], [1, 1, 2], [0, 1, 2]])
    assert_allclose(ideal.rule, odds / odds.sum(1, keepdims=True))


def test_the_design_is_that_of_the_desirabilities():
    desirability, odds = np.exp([0, -2, -2, -4]), np.exp([0, 0, -2])
    value = np.zeros(4)
    for _ in range(5):
        cost = MODEL @ (value - np.log(desirability))
        value = -np.log(np.exp(-cost) @ odds / odds.sum())
    ideal = wishes(prefer="good", avoid="broken", avoid_actions="replace", strength=2)
    assert_allclose(dfpd.solve(MODEL, ideal, horizon=5).value[0], value, rtol=1e-12)


def test_what_is_forbidden_is_never_risked():
    model = MODEL.copy()
    model[:, 1:] = [0.5, 0.3, 0.2, 0]
    ideal = wishes(forbid="broken", forbid_actions={"good": "replace"}, strength=0)
    rule = dfpd.solve(model, ideal, weight=0.5, horizon=5).rule[0]
    assert_allclose(rule[:3], [[0, 1, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]])


def test_strength_is_differentiated_and_spoils_the_plan_if_invalid():
    model = MODEL.copy()
    model[:, 1:] = [[0.5, 0.3, 0.2, 0], [0.9, 0.1, 0, 0]]

    @jax.jit
    @jax.value_and_grad
    def value(strength):
        ideal = wishes(prefer="good", forbid="broken", avoid_actions="replace", strength=strength)
        return dfpd.solve(model, ideal, weight=0.7, horizon=5).value[0, 1]

    assert_allclose(value(2.0)[1], (value(2.0001)[0] - value(1.9999)[0]) / 2e-4, rtol=1e-6)
    assert_allclose(value(1000.0)[1], (value(1001.0)[0] - value(999.0)[0]) / 2, atol=1e-9)
    assert np.isnan(value(-1.0)).all()


def test_counts_stand_for_names_and_no_table_by_transition_is_built():
    ideal = dfpd.preferences(200_000, 2, prefer="7", forbid_actions={9: 0}, terminal_states=7)
    assert sum(x.size for x in jax.tree.leaves(ideal)) == 600_000
    assert_array_equal(ideal.arrival_loss[6:9], [1, 0, 1])
    assert_array_equal(ideal.rule[9], [0, 1])
    assert ideal.terminal_states == (7,)


def test_an_avoided_ending_that_is_cheaper_than_going_on_is_pointed_out():
    with pytest.warns(UserWarning, match="avoided state 'broken' is terminal"):
        wishes(prefer="good", avoid="broken", terminal_states="broken")
    assert wishes(avoid="broken", terminal_states="broken").terminal_states == (3,)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prefer": "god"}, "prefer names 'god', but there is no such state. .* are 'good'"),
        ({"avoid": "WORN"}, "nearest are 'worn'"),
        ({"avoid_actions": {"worn": "servise"}}, "'servise'.* no such action.* are 'service'"),
        ({"forbid_actions": {"run": "worn"}}, "forbid_actions names 'run'.* no such state"),
        ({"terminal_states": "brokn"}, "terminal_states names 'brokn'"),
        ({"prefer": 4}, "numbered from 0 to 3"),
        ({"prefer": -1}, "numbered from 0 to 3"),
        ({"prefer": 1.0}, "names or numbers"),
        ({"prefer": np.array([True, False, False, True])}, "names or numbers"),
        ({"prefer": {"good": 5}}, "must list states"),
        ({"prefer": "good", "avoid": 0}, "prefer and avoid contradict .* state 'good'"),
        ({"avoid_actions": 0, "forbid_actions": "run"}, "contradict .* action 'run'"),
        ({"prefer_actions": {1: 0}, "forbid_actions": 0}, "action 'run' in state 'worn'"),
        ({"forbid": STATES}, "forbid leaves nothing"),
        ({"forbid_actions": ACTIONS}, "forbid_actions leaves nothing"),
        ({"strength": -1}, "strength is -1"),
        ({"strength": np.inf}, "strength is inf"),
        ({"strength": [1, 2]}, "a scalar"),
    ],
)
def test_bad_preferences_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        wishes(**given)


@pytest.mark.parametrize("states", [0, 2.5, "ab", [], ["a", "a"], {"a", "b"}])
def test_states_are_a_count_or_different_names_in_order(states):
    with pytest.raises(ValueError, match=r"states.* must"):
        dfpd.preferences(states, 2)


def test_a_number_that_is_also_another_state_s_name_is_refused():
    with pytest.raises(ValueError, match="position or the name '1'"):
        dfpd.preferences([1, 2, 3, 4], 3, prefer=1)
    assert_array_equal(dfpd.preferences([1, 2, 3, 4], 3, prefer="1").arrival_loss, [0, 1, 1, 1])
