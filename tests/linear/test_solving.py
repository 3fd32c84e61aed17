import dataclasses
import types

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.stats
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from tests.compilations import count_compilations
from tests.linear import systems

SCALAR = linear.model(1.2, 1.0, noise=1.0)
SCALAR_IDEAL = linear.ideal(state_covariance=1.0, action_covariance=0.1)


def assert_rules(rule, soft, free, covariance):
    assert_allclose(np.c_[rule.feedback, rule.offset], soft, atol=1e-9)
    assert_allclose(np.c_[rule.free_feedback, rule.free_offset], free, atol=1e-9)
    assert_allclose(rule.covariance, covariance, atol=1e-9)


def test_weight_1_is_the_regulator_on_100_random_systems_and_a_batch_reports_its_failures():
    arrays = [systems.random_arrays(seed) for seed in range(104)]
    arrays[100][0].update(A=np.diag([1.5, 0.5, 0.5]), B=np.eye(3)[:, 1:])
    arrays[101][0]["noise"] *= -1
    arrays[102][1]["state_covariance"][0, 1] += 0.1
    arrays[103][0]["offset"][0] = np.nan
    stacked = jax.tree.map(lambda *x: np.stack(x), *arrays)
    plans = jax.vmap(lambda *x: linear.solve(*systems.build(*x)))(*stacked)
    curvatures, feedbacks = zip(*(systems.regulator(*x) for x in arrays[:100]), strict=True)
    assert_allclose(plans.feedback[:100], feedbacks, rtol=0, atol=1e-10)
    assert_allclose(plans.value.curvature[:100], curvatures, rtol=1e-9, atol=1e-10)
    assert plans.converged.tolist() == [True] * 100 + [False] * 4
    assert np.isnan(plans.feedback[100:]).all()
    assert np.isnan(plans.gain[100:]).all()


def test_the_golden_ratio():
    model = linear.model(1.0, 1.0, noise=1.0)
    plan = linear.solve(model, linear.ideal(state_covariance=1.0, action_covariance=1.0))
    # The cost is on the next state, so the value lacks the present state's weight of 1.
    assert_allclose(plan.value.curvature + 1, (1 + 5**0.5) / 2, rtol=1e-14)


@pytest.mark.parametrize("size", [(3, 2), (2, 3), (14, 2)])
@pytest.mark.parametrize(("weight", "gamma"), [(1.0, 1.0), (0.3, 1.0), (0.6, 0.9)])
@pytest.mark.slowest
def test_the_stationary_plan_is_the_limit_of_the_recursion(size, weight, gamma):
    arrays, options = systems.random_arrays(1, *size), {"gamma": gamma, "temperature": 0.5}
    plan = linear.solve(*systems.build(*arrays), weight=weight, **options)
    value = np.zeros((size[0] + 1,) * 2)
    for _ in range(500):
        last, (value, *rules) = value, systems.backup(*arrays, value, weight, **options)
        if gamma == 1 and abs(value - last)[:-1].max() < 1e-14 * abs(value[:-1]).max():
            break
    assert_rules(plan, *rules)
    assert_allclose(plan.gain, 0.5 * (value - last)[-1, -1] / 2, atol=1e-8)
    z, target = np.r_[np.arange(size[0]), 1.0], np.r_[arrays[1]["state_target"], 1]
    expected = z @ value @ z - (gamma == 1) * target @ value @ target
    assert_allclose(plan.value(z[:-1]), 0.5 * expected / 2, rtol=1e-9)


def test_a_finite_horizon_with_everything_varying_and_tied_actions():
    """With more inputs than states, and after a step of weight 0, the free action is not unique."""
    steps, weights = [systems.random_arrays(t, 2, 3) for t in range(5)], [0.3, 0.8, 0.0, 1.0, 0.5]
    model, ideal = jax.tree.map(lambda *x: dfpd.varying(np.stack(x)), *steps)
    options = {"gamma": 0.9, "temperature": 2.0}
    plan = linear.solve(
        *systems.build(model, ideal), weight=dfpd.varying(weights), horizon=5, **options
    )
    value, z = np.zeros((3, 3)), np.array([0.7, -2.0, 1.0])
    for t in reversed(range(5)):
        value, *rules = systems.backup(*steps[t], value, weights[t], **options)
        assert_rules(plan.rule_at(t), *rules)
        assert_allclose(plan.value(z[:-1])[t], 2.0 * z @ value @ z / 2, rtol=1e-10)


def on_a_grid(states):
    """The scalar system as tables. Action `j` puts the next state's mean on grid point `j`."""
    actions = states[None] - 1.2 * states[:, None]
    rows = scipy.stats.norm.pdf(states[None], states[:, None])
    model = np.broadcast_to(rows / rows.sum(1, keepdims=True), (len(states),) * 3)
    # The rule's density times the cell's width, as a uniform rule and a loss.
    surprise = -scipy.stats.norm.logpdf(actions, 0, 2.0) - np.log(np.ptp(states[:2]) * len(states))
    loss = states[None] ** 2 / 2 + surprise
    return model, dfpd.ideal(loss=loss, rule=np.full(loss.shape, 1 / len(states)))


@pytest.mark.parametrize("weight", [1.0, 0.5])
def test_a_scalar_system_agrees_with_the_tabular_solver_on_a_grid(weight):
    states = np.linspace(-12, 12, 81)
    table = dfpd.solve(*on_a_grid(states), weight=weight, pointer="fixed")
    ideal = linear.ideal(state_covariance=1.0, action_covariance=4.0)
    plan = linear.solve(SCALAR, ideal, weight=weight)
    middle = slice(25, 56)
    assert_allclose(plan.gain, table.gain, rtol=1e-10)
    values = (table.value - table.value[40])[middle]
    assert_allclose(plan.value.curvature[0, 0] * states[middle] ** 2 / 2, values, atol=1e-9)
    means = table.soft_rule @ states - 1.2 * states
    assert_allclose(plan.feedback[0, 0] * states[middle], means[middle], atol=1e-9)


def test_the_approximate_pointer_is_one_optimal_backup_from_the_fixed_pointers_value():
    states = np.linspace(-12, 12, 81)
    ideal = linear.ideal(state_covariance=1.0, action_covariance=4.0)
    plan = linear.solve(SCALAR, ideal, weight=0.5, pointer="approximate")
    model, aims = on_a_grid(states)
    aims = dataclasses.replace(aims, final_loss=plan.value.curvature[0, 0] * states**2 / 2)
    table = dfpd.solve(model, aims, weight=0.5, horizon=1)
    weights = jax.vmap(plan.optimal_weight)(states[25:56, None])
    assert_allclose(weights, table.optimal_weight[0, 25:56], rtol=1e-8)
    assert plan.optimal_weight([1e6]) < 1e-30
    assert linear.solve(SCALAR, ideal, pointer="approximate").optimal_weight([1e6]) == 1


@pytest.mark.parametrize(
    ("weight", "low", "high"), [(1.0, 0.41, 4.51), (0.7, 0.36, 2.43), (0.4, 0.26, 1.92)]
)
def test_the_ranges_of_stability(weight, low, high):
    plan = linear.solve(SCALAR, SCALAR_IDEAL, weight=weight)
    gains = low - 0.005, low + 0.005, high - 0.005, high + 0.005
    radii = [linear.stability(linear.model(1.2, gain, noise=1.0), plan) for gain in gains]
    assert [bool(radius < 1) for radius in radii] == [False, True, True, False]


@pytest.mark.parametrize(
    ("options", "cause"), [({"gamma": 0.4}, "with gamma=0.4"), ({"weight": 0.0}, "with weight 0")]
)
def test_a_rule_that_does_not_stabilise_is_reported(options, cause):
    ideal = SCALAR_IDEAL
    with pytest.raises(ValueError, match=f"does not stabilise the design model: {cause}"):
        linear.solve(SCALAR, ideal, **options)
    assert linear.stability(SCALAR, linear.solve(SCALAR, ideal, allow_unstable=True, **options)) > 1


def test_a_rule_that_leaves_an_integrator_alone_is_unstable_and_not_unsolved():
    """The ideal asks for just what the system does by itself, so the rule does nothing."""
    model = linear.model(1.0, 1.0, noise=1.0)
    ideal = linear.ideal(state_covariance=1.0, action_covariance=0.1, A=1.0)
    with pytest.raises(ValueError, match="does not mind the mode of state 0 with the eigenvalue 1"):
        linear.solve(model, ideal)
    plan = linear.solve(model, ideal, allow_unstable=True)
    assert (plan.feedback, plan.offset, plan.value.slope) == (0, 0, 0)
    assert_allclose(plan.gain, np.log(1.1) / 2)


def test_a_traced_failure_spoils_the_gradient_too():
    def feedback(gamma):
        plan = linear.solve(SCALAR, SCALAR_IDEAL, gamma=gamma)
        return plan.feedback[0, 0], plan.converged

    (value, converged), slope = jax.jit(jax.value_and_grad(feedback, has_aux=True))(0.4)
    assert np.isnan([value, slope]).all()
    assert not converged


@pytest.mark.parametrize("mode", [1.5, 1.0, -1.0001])
def test_a_system_that_cannot_be_stabilised_is_named(mode):
    model, ideal = systems.random_arrays(0)
    turn = np.linalg.qr(model["A"])[0]
    model.update(A=turn @ np.diag([mode, 0.5, 2.0]) @ turn.T, B=turn[:, 1:])
    with pytest.raises(ValueError, match=f"cannot be stabilised.* {mode:.4g}"):
        linear.solve(*systems.build(model, ideal))


def test_slow_modes_and_very_different_units():
    model, ideal = systems.random_arrays(2)
    model.update(A=np.eye(3) + 1e-3 * np.eye(3, k=1), B=1e-3 * np.eye(3)[:, 1:])
    ideal.update(B=np.zeros((3, 2)))
    _, expected = systems.regulator(model, ideal)
    assert_allclose(linear.solve(*systems.build(model, ideal)).feedback, expected, rtol=1e-8)
    units = np.array([1e5, 1.0, 1e-4])
    model.update(B=model["B"] * units[:, None], noise=model["noise"] * np.outer(units, units))
    for arrays in (model, ideal):
        arrays["A"] = arrays["A"] * units[:, None] / units
    ideal["state_covariance"] *= np.outer(units, units)
    ideal["feedback"] /= units
    assert_allclose(
        linear.solve(*systems.build(model, ideal)).feedback * units[None], expected, rtol=1e-8
    )


@pytest.mark.slowest
def test_a_large_system_whose_costless_states_have_other_units():
    model, ideal = systems.random_arrays(1, 14, 2)
    model["A"][:7, 7:], units = 0, np.geomspace(1e-6, 1e6, 14)
    ideal.update(A=np.zeros((14, 14)), feedback=np.zeros((2, 14)), B=np.zeros((14, 2)))
    ideal["state_covariance"] = np.diag(np.r_[np.ones(7), np.full(7, np.inf)])
    _, expected = systems.regulator(model, ideal)
    model.update(A=model["A"] * units[:, None] / units, B=model["B"] * units[:, None])
    ideal["state_covariance"] *= np.outer(units, units)
    plan = linear.solve(*systems.build(model, ideal))
    assert_allclose(plan.feedback * units[None], expected, atol=1e-8)


def test_new_numbers_are_not_compiled_again():
    def solve(seed):
        arrays = systems.random_arrays(seed)
        return linear.solve(*systems.build(*arrays), weight=0.1 * seed)

    solve(3)
    assert count_compilations(solve, 4) == 0


def test_state_space_objects():
    A, B = [[0.0, 1.0], [-2.0, -3.0]], [[0.0], [1.0]]
    continuous = scipy.signal.StateSpace(A, B, [[1.0, 0.0]], [[0.0]])
    discrete = continuous.to_discrete(0.1)
    model = linear.model(discrete, noise=[1.0, 2.0])
    assert_allclose(model.A, scipy.linalg.expm(0.1 * np.array(A)))
    assert_allclose(model.noise, np.diag([1.0, 2.0]))
    # Python-control marks an unknown period by True, and continuous time by 0.
    assert_allclose(linear.model(types.SimpleNamespace(A=A, B=B, dt=True), noise=[1, 1]).B, B)
    for system in (continuous, types.SimpleNamespace(A=A, B=B, dt=0)):
        with pytest.raises(ValueError, match="not in discrete time"):
            linear.model(system, noise=[1.0, 2.0])
    with pytest.raises(ValueError, match="Convert a transfer function"):
        linear.model(scipy.signal.dlti([1.0], [1.0, 0.5]), noise=1.0)


EYE = np.eye(2)
PAIR = linear.model(EYE, EYE, noise=EYE)


def solve(model=SCALAR, ideal=SCALAR_IDEAL, **options):
    return linear.solve(model, ideal, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear.model(np.ones((2, 3)), EYE, noise=EYE), "A must be a square"),
        (lambda: linear.model(EYE, np.ones((1, 2)), noise=EYE), r"B has shape \(1, 2\)"),
        (lambda: linear.model(EYE, EYE, noise=1.0), r"noise has shape \(1, 1\)"),
        (lambda: linear.model(EYE, EYE, noise=[[1, 2], [2, 1]]), "not positive semi-definite"),
        (lambda: linear.model(EYE, EYE, noise=[[0, 1e-3], [1e-3, 1]]), "semi-definite"),
        (lambda: linear.model(EYE, EYE, noise=[1, np.inf]), r"noise\[1, 1\] is inf"),
        (lambda: linear.ideal(state_covariance=[1, 0], action_covariance=1), "some variance"),
        (lambda: linear.ideal(state_covariance=-np.inf, action_covariance=1), "is -inf"),
        (lambda: linear.model(EYE, EYE, noise=[[2, 1], [0, 2]]), "noise is not symmetric"),
        (lambda: linear.model(1.0, 1.0, noise=dfpd.varying([1, -1])), "definite at step 1"),
        (lambda: linear.model(1.0, np.inf, noise=1.0), r"B\[0, 0\] is inf"),
        (lambda: linear.model(1j, 1.0, noise=1.0), "A must hold real numbers"),
        (lambda: linear.model(1.0, 1.0, noise=1.0, hidden=1), "hidden must be"),
        (
            lambda: linear.ideal(state_covariance=1, action_covariance=-1),
            "action_covariance is not",
        ),
        (lambda: linear.ideal(state_covariance=EYE, action_covariance=1, feedback=EYE), "feedback"),
        (lambda: solve(PAIR), "1 state and 1 input, but the model has 2 states"),
        (lambda: solve(linear.model(EYE, [1, 1], noise=EYE, hidden=1)), "hidden states"),
        (lambda: solve(np.ones((1, 1, 1))), "must come from dfpd.linear.model"),
        (lambda: solve(ideal=dfpd.ideal(loss=[[1.0]])), "must come from dfpd.linear.ideal"),
        (lambda: solve(pointer="optimal"), "no closed form"),
        (lambda: solve(weight=1.5), "weight is 1.5"),
        (lambda: solve(weight=[0.5]), "a scalar for a linear model"),
        (lambda: solve(weight=dfpd.varying([1.0, 0.5])), "no horizon was given"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
