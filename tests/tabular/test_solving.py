"""The solvers against brute force, closed forms and published answers."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import rel_entr

import dfpd_jax as dfpd
from tests import oracles

POINTERS = pytest.mark.parametrize("pointer", ["optimal", "fixed"])


def random_design(seed, states=3, actions=2):
    model, ideal_model, ideal_rule = oracles.random_tables(seed, states, actions)
    return model, dfpd.ideal(model=ideal_model, rule=ideal_rule)


def forest():
    model = np.zeros((3, 2, 3))
    model[:, 0, 0], model[:, 1, 0] = 0.1, 1
    model[[0, 1, 2], 0, [1, 2, 2]] = 0.9
    return model, -np.array([[0.0, 0], [0, 1], [4, 2]])


@POINTERS
@pytest.mark.parametrize(("steps", "states", "actions"), [(3, 3, 2), (2, 4, 3)])
@pytest.mark.slow
def test_matches_brute_force_minimisation(pointer, steps, states, actions):
    model, ideal_model, ideal_rule = oracles.random_tables(1, states, actions, steps)
    weight = np.random.default_rng(2).uniform(0.2, 0.9, (steps, states))
    value, rule, chance = oracles.minimise_divergence(
        model, ideal_model, ideal_rule, {(1, 1): weight, (0, 0): 1 - weight}, pointer
    )
    ideal = dfpd.ideal(model=dfpd.varying(ideal_model), rule=dfpd.varying(ideal_rule))
    plan = dfpd.solve(
        dfpd.varying(model), ideal, weight=dfpd.varying(weight), horizon=steps, pointer=pointer
    )
    assert_allclose(plan.value[0], value, rtol=0, atol=1e-10)
    assert_allclose(plan.soft_rule, rule[:, :, 0], rtol=0, atol=1e-10)
    assert_allclose(plan.optimal_weight, chance[..., 0], rtol=0, atol=1e-10)


@POINTERS
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10**6),
    weight=st.floats(0.001, 0.999),
    gamma=st.sampled_from([0.5, 0.99, 1.0]),
)
@pytest.mark.slow
def test_stationary_plan_is_a_fixed_point(pointer, seed, weight, gamma):
    model, ideal = random_design(seed, 5, 3)
    plan = dfpd.solve(model, ideal, weight=weight, gamma=gamma, pointer=pointer)
    cost = rel_entr(model, np.asarray(ideal.model)).sum(-1)
    value, rule = oracles.backup(
        model, cost, ideal.rule, weight, np.asarray(plan.value), pointer, gamma
    )
    assert_allclose(value, plan.value + plan.gain, atol=1e-12)
    assert_allclose(plan.rule, rule, atol=1e-11)
    assert plan.value[0] == 0 if gamma == 1 else plan.gain == 0
    assert (plan.optimal_weight <= weight + 1e-15).all()


@pytest.mark.parametrize(("states", "actions"), [(1, 1), (1, 3), (4, 1), (12, 10), (40, 3)])
@pytest.mark.slow
def test_a_long_horizon_reaches_the_stationary_plan_at_any_size(states, actions):
    model, ideal = random_design(3, states, actions)
    finite, stationary = (dfpd.solve(model, ideal, weight=0.6, horizon=h) for h in (90, None))
    assert finite.rule.shape == (90, states, actions)
    assert_allclose(finite.rule[0], stationary.rule, atol=1e-11)
    assert_allclose(finite.value[0] - finite.value[1], stationary.gain, atol=1e-11)


def test_forest():
    model, loss = forest()
    ideal = dfpd.ideal(loss=loss)
    assert_allclose(-dfpd.solve(model, ideal, gamma=0.9).value, [26.244, 29.484, 33.484])
    assert_allclose(
        -dfpd.solve(model, ideal, gamma=0.9, horizon=400).value[0], [26.244, 29.484, 33.484]
    )
    assert_allclose(-dfpd.solve(model, ideal).gain, 3.24)


def test_puterman_with_an_unavailable_action():
    model = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]]
    plan = dfpd.solve(model, dfpd.ideal(loss=[[-5, -10], [1, np.inf]]), gamma=0.95)
    assert_allclose(-plan.value, [-8.57142857, -20])
    assert plan.rule.tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize("temperature", [1, 1e-2, 1e-4, 1e-8])
def test_a_falling_temperature_gives_the_mdp(temperature):
    model, loss = forest()
    best = dfpd.solve(model, dfpd.ideal(loss=loss), gamma=0.9).value
    ideal = dfpd.ideal(loss=loss, rule=np.full((3, 2), 0.5))
    soft = dfpd.solve(model, ideal, gamma=0.9, temperature=temperature).value
    assert (best <= soft).all()
    assert (soft <= best + 10 * temperature * np.log(2) + 1e-12).all()


def test_temperature_divides_every_cost_and_multiplies_values_back():
    model, _, rule = oracles.random_tables(4)
    loss, final = np.arange(6.0).reshape(3, 2), np.array([3.0, 0, 1])
    warm = dfpd.solve(
        model,
        dfpd.ideal(rule=rule, loss=loss, final_loss=final),
        weight=0.5,
        temperature=4,
        horizon=5,
    )
    scaled = dfpd.solve(
        model, dfpd.ideal(rule=rule, loss=loss / 4, final_loss=final / 4), weight=0.5, horizon=5
    )
    assert_allclose(warm.value, 4 * scaled.value)
    assert_allclose(warm.rule, scaled.rule)
    assert_allclose(scaled.value[-1], oracles.backup(model, loss / 4, rule, 0.5, final / 4)[0])


def test_leaving_the_rule_to_the_fate_minimises_the_expected_divergence():
    model, ideal_model, _ = oracles.random_tables(5, 4, 3)
    cost, value = rel_entr(model, ideal_model).sum(-1), np.zeros(4)
    for _ in range(6):
        totals = cost + model @ value
        value = totals.min(-1)
    plan = dfpd.solve(model, dfpd.ideal(model=ideal_model), horizon=6)
    assert_allclose(plan.value[0], value)
    assert_allclose(plan.rule[0], np.eye(3)[totals.argmin(-1)])


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.slow
def test_tie_rules_at_weight_zero(horizon):
    model, ideal = random_design(6, 3, 4)
    plans = {
        ties: dfpd.solve(model, ideal, weight=0.0, ties=ties, horizon=horizon)
        for ties in ("soft", "first", "last")
    }
    tilted = ideal.rule * np.exp(-rel_entr(model, np.asarray(ideal.model)).sum(-1))
    assert_allclose(plans["soft"].rule.reshape(-1, 3, 4)[0], tilted / tilted.sum(-1, keepdims=True))
    assert (plans["first"].rule[..., 0] == 1).all()
    assert (plans["last"].rule[..., -1] == 1).all()
    assert all((plan.value == 0).all() for plan in plans.values())


def test_without_an_ideal_rule_pointer_zero_takes_the_cheapest_tied_action():
    plan = dfpd.solve(np.ones((1, 3, 1)), dfpd.ideal(loss=[[2.0, 1.0, 3.0]]), weight=0.5)
    assert plan.free_rule.tolist() == [[0, 1, 0]]


def test_small_weights_do_not_make_ties():
    model, ideal = random_design(7)
    tiny, small = (dfpd.solve(model, ideal, weight=w).free_rule for w in (1e-11, 1e-4))
    assert set(np.unique(small)) == {0, 1}
    assert_allclose(tiny, small)


@POINTERS
@pytest.mark.slow
def test_float32_rules_stay_right_at_horizon_100000(pointer):
    model, ideal = random_design(8)
    truth = dfpd.solve(model, ideal, weight=0.7, pointer=pointer)
    model, ideal = jax.tree.map(lambda x: x.astype(np.float32), (model, ideal))
    plan = dfpd.solve(model, ideal, weight=0.7, pointer=pointer, horizon=100_000)
    assert plan.rule.dtype == plan.value.dtype == np.float32
    assert abs(plan.rule[:-100] - truth.rule[None]).max() < 1e-6
    assert_allclose(plan.value[0] - plan.value[-1000], 99_000 * truth.gain, rtol=2e-6)


@pytest.mark.parametrize("horizon", [None, 50])
def test_a_huge_cost_does_not_blur_the_other_states_in_float32(horizon):
    model = np.array([[[0, 1, 0]] * 2, [[0, 1, 0], [0, 0, 1]], [[0, 1, 0]] * 2], np.float32)
    loss = np.array([[1e9, 1e9], [1, 1.1], [0.5, 0.5]], np.float32)
    plan = dfpd.solve(model, dfpd.ideal(loss=loss), horizon=horizon)
    assert plan.rule.reshape(-1, 3, 2)[0, 1].tolist() == [0, 1]


def test_sparse_random_mdps_agree_with_value_iteration():
    rng = np.random.default_rng(9)
    for _ in range(40):
        model = np.eye(8)[rng.integers(8, size=(8, 3, 2))].mean(2)
        loss = rng.normal(size=(8, 3)) * 10.0 ** rng.integers(-3, 4)
        value = np.zeros(8)
        for _ in range(3000):
            value = (loss + 0.99 * model @ value).min(-1)
        assert_allclose(
            dfpd.solve(model, dfpd.ideal(loss=loss), gamma=0.99).value, value, rtol=1e-9
        )


@POINTERS
@pytest.mark.slow
def test_forbidden_actions_are_never_taken_unless_forbid_is_off(pointer):
    # The forbidden action leads straight to the best state, which tempts pointer 0.
    model = np.array([[[0.8, 0.2], [0, 1]], [[0.5, 0.5], [0.5, 0.5]]])
    tables = {"rule": [[1, 0], [0.5, 0.5]], "loss": [[1, 1], [0, 0]]}
    masked, literal = (
        dfpd.solve(model, dfpd.ideal(**tables, forbid=forbid), weight=0.9, pointer=pointer)
        for forbid in (True, False)
    )
    assert masked.rule[0, 1] == 0
    assert literal.soft_rule[0, 1] == 0
    assert_allclose(literal.rule[0, 1], 1 - literal.optimal_weight[0])
    assert literal.rule[0, 1] > 0.099


def test_without_forbid_the_optimal_pointer_switches_off_where_the_ideal_cannot_be_met():
    ideal = dfpd.ideal(loss=[[np.inf, np.inf]], rule=[[0.5, 0.5]], forbid=False)
    plan = dfpd.solve(np.ones((1, 2, 1)), ideal, weight=0.3, horizon=2)
    assert_allclose(plan.value[:, 0], -np.log(0.7) * np.array([2, 1]))
    assert (plan.optimal_weight == 0).all()
    assert_allclose(plan.rule, 0.5)
    with pytest.raises(ValueError, match="infinite in every state"):
        dfpd.solve(np.ones((1, 2, 1)), ideal, weight=0.3, horizon=2, pointer="fixed")


def test_an_infinite_final_loss_spreads_backward():
    model = np.stack([np.eye(3), np.eye(3, k=1) + np.diag([0, 0, 1])], 1)
    ideal = dfpd.ideal(loss=np.tile([0, 1], (3, 1)), final_loss=[np.inf, np.inf, 0])
    plan = dfpd.solve(model, ideal, horizon=2)
    assert plan.value.tolist() == [[2, 1, 0], [np.inf, 1, 0]]
    assert plan.rule[0, 0].tolist() == [0, 1]
    assert_allclose(plan.rule.sum(-1), 1)
