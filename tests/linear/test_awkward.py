"""Seeded families of awkward plants, against SciPy, in both precisions and in other units."""

import functools
from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from tests.linear import systems

COUNT, INF = 24, np.inf


def case(A, B, states=(1, 1, 1, 1), inputs=(1, 1), **aims):
    """Four states and two inputs, so that all share one compilation. A missing input is idle."""
    B = np.c_[B, np.zeros((4, 2 - B.shape[1]))]
    model = {"A": A, "B": B, "offset": B.sum(1) + (A - np.eye(4))[0], "noise": np.eye(4)}
    ideal = {
        "state_covariance": np.diag(np.float64(states)),
        "action_covariance": np.diag(np.float64(inputs)),
        "state_target": np.array([3.0, 0, -1, 0]),
        "action_target": np.array([0.5, -2]),
        "A": np.zeros((4, 4)),
        "B": np.zeros((4, 2)),
        "feedback": np.zeros((2, 4)),
    }
    return model, ideal | aims


def fast(rng):
    return case(*systems.cart_pole(2000), inputs=(10 ** rng.uniform(-3, 3), 1))


def violent(rng):
    return case(2 * rng.normal(size=(4, 4)), rng.normal(size=(4, 1)))


def dear(rng):
    return case(0.6 * rng.normal(size=(4, 4)), rng.normal(size=(4, 1)), inputs=(1e-8, 1e-8))


def delayed(rng):
    A = np.eye(4, k=1) + np.diag([2 * rng.normal(), 0, 0, 0])
    return case(A, np.eye(4)[:, 3:], states=(1, INF, INF, INF))


def dead_beat(rng):
    return case(np.triu(rng.normal(size=(4, 4)), 1), rng.normal(size=(4, 2)), inputs=(1, INF))


def least_variance(rng):
    """Nothing but the output costs, and most of these have a zero that must not be cancelled."""
    A, B = 0.6 * rng.normal(size=(4, 4)), rng.normal(size=(4, 1))
    return case(A, B, states=(1, INF, INF, INF), inputs=(INF, 1))


def integrators(rng):
    return case(np.eye(4) + 10 ** rng.uniform(-3, 0) * np.eye(4, k=1), 0.01 * np.eye(4)[:, 3:])


def partly_out_of_reach(rng):
    A, B = 0.6 * rng.normal(size=(4, 4)), rng.normal(size=(4, 2))
    A[3], B[3] = [0, 0, 0, 1 - 10 ** rng.uniform(-2, 0)], 0
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    return case(turn @ A @ turn.T, turn @ B)


def partly_costless(rng):
    """The last two states, which are often unstable, cost nothing and affect nothing that does."""
    A = 0.7 * rng.normal(size=(4, 4))
    A[:2, 2:] = 0
    return case(A, rng.normal(size=(4, 1)), states=(1, 1, INF, INF))


def costless(rng):
    A = 0.7 * rng.normal(size=(4, 4))
    return case(A / min(1, abs(np.linalg.eigvals(A)).max() / 1.3), np.ones((4, 1)), [INF] * 4)


FAMILIES = fast, violent, dear, delayed, dead_beat, least_variance, integrators
FAMILIES += partly_out_of_reach, partly_costless, costless
families = pytest.mark.parametrize("family", FAMILIES, ids=lambda x: x.__name__)


@functools.cache
def members(family):
    return [family(np.random.default_rng(seed)) for seed in range(COUNT)]


@jax.jit
@jax.vmap
def _plans(model, ideal, options):
    return linear.solve(*systems.build(model, ideal), **options)


def attempts(cases, dtype=np.float64, weight=1.0, gamma=1.0, temperature=1.0):
    options = {"weight": weight, "gamma": gamma, "temperature": temperature}
    stacked = jax.tree.map(lambda *x: np.stack(x).astype(dtype), *[(*x, options) for x in cases])
    return jax.tree.map(np.asarray, _plans(*stacked))


def plans(*args, **options):
    result = attempts(*args, **options)
    assert result.converged.all()
    return result


def assert_near(found, expected, error):
    """Each member is within `error` of its own largest entry, or of 0.01 if that is more."""
    found, expected = (np.reshape(x, (len(x), -1)) for x in (found, expected))
    scales = abs(expected).max(1, keepdims=True, initial=0.01)
    assert_allclose(found / scales, expected / scales, rtol=0, atol=error)


def rules(plan):
    """Both pointers' rules side by side."""
    offsets = plan.offset[..., None], plan.free_offset[..., None]
    return np.concatenate([plan.feedback, plan.free_feedback, *offsets], -1)


@families
def test_weight_1_gives_the_stabilising_regulator(family):
    expected = [systems.regulator(*x)[1] for x in members(family)]
    assert_near(plans(members(family)).feedback, expected, 1e-4 if family is dear else 1e-7)


@families
def test_a_lower_weight_gives_a_stabilising_fixed_point(family):
    """Only one solution stabilises, so it is the right one."""
    plan = plans(members(family), weight=0.8)
    for i, (model, ideal) in enumerate(members(family)):
        A, B, P = model["A"], model["B"], plan.value.curvature[i]
        soft, free = A + B @ plan.feedback[i], A + B @ plan.free_feedback[i]
        moments = 0.8 * np.kron(soft, soft) + 0.2 * np.kron(free, free)
        assert abs(np.linalg.eigvals(moments)).max() < 1
        states, inputs = (systems.precision(ideal[f"{x}_covariance"]) for x in ("state", "action"))
        cost = soft.T @ states @ soft + plan.feedback[i].T @ inputs @ plan.feedback[i]
        scale = 1e-8 * max(abs(P).max(), 0.01)
        assert_allclose(0.8 * cost + (moments.T @ P.ravel()).reshape(4, 4), P, atol=scale)
        assert_allclose(B.T @ P @ free, 0, atol=scale * abs(B).max())
        assert_allclose(B.T @ (P + states) @ soft, -inputs @ plan.feedback[i], atol=scale)


@families
@pytest.mark.parametrize("weight", [1.0, 0.8])
def test_float32_gives_the_same_plan(family, weight):
    single, double = (plans(members(family), x, weight) for x in (np.float32, np.float64))
    assert single.feedback.dtype == np.float32
    assert_near(rules(single), rules(double), 1e-3)
    assert_near(single.gain, double.gain, 1e-3)


def test_a_fast_plant_with_a_discount_and_a_tiny_weight():
    cases, gamma = members(fast), 1 - 2.0**-17
    expected = [systems.regulator(*x, gamma)[1] for x in cases]
    assert_near(plans(cases, gamma=gamma).feedback, expected, 1e-7)
    single, double = (plans(cases, x, 1e-5, gamma) for x in (np.float32, np.float64))
    assert_near(rules(single), rules(double), 2e-4)
    assert_near(single.value.level, double.value.level, 2e-4)


def in_units(model, ideal, x, u):
    """The same problem, with its states multiplied by `x` and its inputs by `u`."""
    factors = {
        "A": np.outer(x, 1 / x),
        "B": np.outer(x, 1 / u),
        "feedback": np.outer(u, 1 / x),
        "action_covariance": np.outer(u, u),
        "action_target": u,
    }
    factors |= dict.fromkeys(["noise", "state_covariance"], np.outer(x, x))
    factors |= dict.fromkeys(["offset", "state_target"], x)
    return tuple({name: a * factors[name] for name, a in part.items()} for part in (model, ideal))


@families
@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-3), (np.float64, 1e-7)])
def test_the_units_of_states_inputs_and_costs_do_not_matter(family, dtype, error):
    x, u, heat = np.array([1e4, 1e-5, 1, 1e-2]), np.array([1e-4, 1e3]), 1e-9
    cases = [in_units(*member, x, u) for member in members(family)]
    cases = [(a, b | {"state_covariance": b["state_covariance"] / heat}) for a, b in cases]
    found, expected = plans(cases, dtype, 0.8, temperature=heat), plans(members(family), weight=0.8)
    assert_near(rules(found) * np.outer(1 / u, np.r_[x, x, 1, 1]), rules(expected), error)
    assert_near(found.value.curvature * np.outer(x, x) / heat, expected.value.curvature, error)


@pytest.mark.slow
def test_gradients_on_a_fast_plant_in_both_precisions():
    @jax.jit
    @jax.value_and_grad
    def summary(numbers):
        model, ideal = jax.tree.map(lambda x: x.astype(numbers.dtype), members(fast)[0])
        model["B"], ideal["action_covariance"] = numbers[0] * model["B"][:, :1], numbers[1]
        ideal |= {"action_target": None, "B": None, "feedback": None}
        plan = linear.solve(*systems.build(model, ideal), weight=numbers[2])
        return jax.numpy.log(abs(plan.feedback[0, 2] * plan.free_feedback[0, 0] * plan.gain))

    point = np.array([1.0, 2.0, 0.6])
    slopes = [(summary(point + h)[0] - summary(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert_allclose(summary(point)[1], slopes, rtol=1e-6)
    assert_allclose(summary(np.float32(point))[1], slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_float32_gives_the_same_long_horizon_scores_and_stability():
    @jax.jit
    @jax.vmap
    def results(model, ideal):
        model, ideal = systems.build(model, ideal)
        plan = linear.solve(model, ideal, weight=0.8, horizon=4000)
        problem = linear.problem(true_model=model, ideal=ideal, steps=4000)
        return (
            plan.feedback[0],
            plan.value.level[0],
            dfpd.evaluate_exact(problem, plan).cost,
            dfpd.evaluate_exact(problem, plan.free_feedback[0], long_run=True).cost,
            1 + linear.stability(model, plan.free_feedback[0]),
        )

    cases = [*members(fast)[:2], *members(violent)[:2], *members(delayed)[:2]]
    single, double = (
        results(*jax.tree.map(lambda *x, dtype=dtype: np.stack(x).astype(dtype), *cases))
        for dtype in (np.float32, np.float64)
    )
    for found, expected in zip(single, double, strict=True):
        assert found.dtype == np.float32
        assert_near(found, expected, 1e-3)


def regulator(a, b, r):
    p = scipy.linalg.solve_discrete_are(a, b, np.eye(len(a)), np.array([[r]]))
    return -np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)


@pytest.mark.parametrize(("rate", "x64", "error"), [(2000, False, 2e-2), (20_000, True, 1e-5)])
@pytest.mark.slow
def test_a_plant_that_is_sampled_fast(rate, x64, error):
    a, b = systems.cart_pole(rate)
    for r in np.geomspace(1e-3, 1e3, 200):
        with jax.enable_x64(x64):
            ideal = dfpd.linear.ideal(state_covariance=np.ones(4), action_covariance=1 / r)
            plan = dfpd.linear.solve(dfpd.linear.model(a, b, noise=np.ones(4)), ideal)
        assert np.asarray(plan.feedback) == pytest.approx(regulator(a, b, r), rel=error)


def test_a_state_that_the_ideal_does_not_mind():
    a, b = systems.cart_pole(50)
    ideal = dfpd.linear.ideal(state_covariance=[1, np.inf, 1, np.inf], action_covariance=1.0)
    plan = dfpd.linear.solve(dfpd.linear.model(a, b, noise=np.ones(4)), ideal)
    p = scipy.linalg.solve_discrete_are(a, b, np.diag([1.0, 0, 1, 0]), np.eye(1))
    assert np.asarray(plan.feedback) == pytest.approx(
        -np.linalg.solve(1 + b.T @ p @ b, b.T @ p @ a)
    )


def test_an_integrator_that_the_ideal_does_not_mind_is_named_and_left_alone():
    a, b = systems.cart_pole(50)
    model = linear.model(a, b, noise=np.ones(4))
    ideal = linear.ideal(state_covariance=[INF, 1, 1, 1], action_covariance=1.0)
    with pytest.raises(
        ValueError, match="does not mind the mode of state 0 with the eigenvalue 1,"
    ):
        linear.solve(model, ideal)
    plan = linear.solve(model, ideal, allow_unstable=True)
    assert_allclose(plan.feedback, np.c_[0, regulator(a[1:, 1:], b[1:], 1.0)], atol=1e-9)


@pytest.mark.parametrize(
    ("modes", "reached", "cause"),
    [
        ([0.5, 2, 1.5, 0], [1, 1e-9, 0, 1], "no input reaches the mode of state 2 .* 1.5"),
        ([0.5, 1, 0.1, 0], [1, 0, 1, 1], "no input reaches the mode of state 1 .* 1\\."),
        ([2, 0.5, 0.1, 2], [1e-6, 1, 1, 1e6], "no input reaches the mode of states 0, 3 .* 2"),
    ],
)
def test_the_mode_that_is_out_of_reach_is_named(modes, reached, cause):
    model = linear.model(np.diag(np.float64(modes)), np.float64(reached), noise=np.ones(4))
    with pytest.raises(ValueError, match=cause):
        linear.solve(model, linear.ideal(state_covariance=np.ones(4), action_covariance=1.0))


def hidden(seed, mode, reach=0.0, **aims):
    """The input's effect on `mode` is `reach`, and a change of basis has rounded it."""
    rng = np.random.default_rng(seed)
    A, B, basis = (rng.normal(size=(4, n)) for n in (4, 1, 4))
    A[3], B[3] = [0, 0, 0, mode / 0.6], reach
    return case(basis @ (0.6 * A) @ np.linalg.inv(basis), basis @ B, **aims)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", [1, -1.0001, 1.01, 1.5])
@pytest.mark.slow
def test_a_mode_that_only_rounding_reaches_gets_no_rule(mode, dtype):
    for i, weight in enumerate([1.0, 0.8]):
        cases = [hidden(i * COUNT + seed, mode) for seed in range(COUNT)]
        assert not attempts(cases, dtype, weight).converged.any()


def exact_modes(*matrices):
    """With a huge feedback, `eigvals` keeps only two digits. Faddeev's recursion rounds nothing."""
    A, B, feedback = (np.vectorize(Fraction)(x.astype(object)) for x in matrices)
    loop, power, polynomial = A + B @ feedback, 0 * A, [1]
    for k in range(1, len(A) + 1):
        power = loop @ power + polynomial[-1] * loop
        polynomial.append(-power.trace() / k)
    return np.roots(np.array(polynomial, float))


def test_a_mode_that_is_weakly_reached_gets_its_rule():
    """The limit of a vanishing reach mirrors the mode in the unit circle."""
    cases = [hidden(seed, 1.5, 1e-5) for seed in range(COUNT)]
    for (model, _), feedback in zip(cases, plans(cases).feedback, strict=True):
        modes = exact_modes(model["A"], model["B"], feedback)
        assert abs(modes).max() < 1
        assert abs(modes - 1 / 1.5).min() < 0.001


def test_float32_keeps_a_gamma_that_rounds_to_one():
    def value():
        a, b = systems.cart_pole(50)
        ideal = linear.ideal(state_covariance=np.ones(4), action_covariance=1.0)
        return float(
            linear.solve(linear.model(a, b, noise=np.ones(4)), ideal, gamma=1 - 1e-9).value.level
        )

    with jax.enable_x64(False):
        single = value()
    assert value() > 1e9
    assert single == pytest.approx(value(), rel=1e-4)


def test_an_unstable_mode_that_costs_nothing():
    """The recursion from 0 stays at 0. Riccati solvers give the stabilising root, and so do we."""
    ideal = dfpd.linear.ideal(state_covariance=1.0, action_covariance=1.0, A=1.05, B=1.0)
    model = dfpd.linear.model(1.05, 1.0, noise=1.0)
    assert float(linear.solve(model, ideal).feedback[0, 0]) == pytest.approx(-0.097619, abs=1e-6)
    # Free steps are enough to hold it, and nothing need be paid.
    plan = linear.solve(model, ideal, weight=0.5)
    assert_allclose([plan.feedback[0, 0], plan.free_feedback[0, 0]], [0, -1.05], atol=1e-12)
    assert_allclose(plan.gain, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear.ideal(state_covariance=[1, 1e50], action_covariance=1), "cannot hold"),
        (lambda: linear.model(np.eye(2), [1, 1], noise=[1, 1e-50]), "variance in noise"),
        (lambda: linear.model(np.eye(2), [1, 1], noise=1 + 1e-9 * np.eye(2)), "nearly singular"),
    ],
)
def test_what_float32_cannot_hold_is_refused(call, message):
    call()
    with jax.enable_x64(False), pytest.raises(ValueError, match=message):
        call()
