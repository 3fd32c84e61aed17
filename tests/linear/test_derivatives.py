"""Derivatives of designs, exact scores and the test of stability, against differences."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax import linear
from dfpd_jax.linear.lyapunov import Jumps, settle
from tests.linear import systems

# Python's floats are weakly typed, so a point and a moved one would each be compiled for.
OPTIONS = jax.tree.map(np.float64, {"weight": 0.6, "gamma": 0.95, "temperature": 0.7})


def direction(point, seed=0):
    """A random change of every array, which keeps the covariances symmetric."""
    rng = np.random.default_rng(seed)

    def draw(path, x):
        change, name = rng.normal(size=np.shape(x)), jax.tree_util.keystr(path)
        return change + change.T if "noise" in name or "covariance" in name else change

    return jax.tree.map_with_path(draw, point)


def difference(function, point, change, step=1e-6):
    ahead, behind = (
        function(jax.tree.map(lambda x, d, h=h: x + h * d, point, change)) for h in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def along(gradient, change):
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(change), strict=True)
    return sum(np.sum(np.asarray(a, float) * b) for a, b in pairs)


@jax.jit
def summary(point):
    """One number that depends on every part of a plan."""
    plan = linear.solve(*systems.build(*point[:2]), **point[2])
    rules = plan.feedback, plan.offset, plan.covariance, plan.free_feedback, plan.free_offset
    parts = *rules, plan.value.curvature, plan.value.slope, plan.value.level
    return sum(x.ravel() @ np.cos(np.arange(x.size, dtype=x.dtype)) for x in parts)


GRADIENT = jax.jit(jax.grad(summary))


def repeated_eigenvalues():
    model, ideal = systems.random_arrays(0, 2, 3)
    model.update(A=1.1 * np.eye(2), B=np.eye(2, 3), noise=np.eye(2))
    ideal = {name: 0 * x for name, x in ideal.items()}
    return model, ideal | {"state_covariance": np.eye(2), "action_covariance": np.eye(3)}


@pytest.mark.parametrize(
    "arrays",
    [systems.random_arrays(1, 2, 3), repeated_eigenvalues()],
    ids=["more inputs", "repeated eigenvalues"],
)
def test_a_stationary_plan(arrays):
    point = *arrays, OPTIONS
    change = direction(point)
    assert_allclose(along(GRADIENT(point), change), difference(summary, point, change), rtol=1e-6)


def test_the_iterative_solver_for_large_loops():
    rng = np.random.default_rng(0)
    point = 0.6, *(0.2 * rng.normal(size=(2, 14, 14))), systems.covariance(rng, 14)
    weights, change = rng.normal(size=(14, 14)), direction(point)

    def truth(point):
        weight, soft, free, source = point
        operator = weight * np.kron(soft, soft) + (1 - weight) * np.kron(free, free)
        return weights.ravel() @ np.linalg.solve(
            np.eye(196) - operator, source.ravel() / 2 + source.T.ravel() / 2
        )

    gradient = jax.jit(jax.grad(lambda x: (weights * settle(Jumps.of(*x[:3]), x[3])).sum()))(point)
    assert_allclose(along(gradient, change), difference(truth, point, change), rtol=1e-7)


def test_the_derivative_at_weight_1_is_one_sided():
    def at(weight):
        return *systems.random_arrays(1, 2, 3), OPTIONS | {"weight": np.float64(weight)}

    slope = (3 * summary(at(1.0)) - 4 * summary(at(1 - 1e-5)) + summary(at(1 - 2e-5))) / 2e-5
    assert_allclose(GRADIENT(at(1.0))[2]["weight"], slope, rtol=1e-6)


@pytest.mark.slow
def test_float32_stays_float32():
    for arrays in (systems.random_arrays(1, 2, 3), repeated_eigenvalues()):
        point = *arrays, OPTIONS
        gradient, change = GRADIENT(jax.tree.map(np.float32, point)), direction(point)
        assert {x.dtype for x in jax.tree.leaves(gradient)} == {np.dtype(np.float32)}
        assert_allclose(along(gradient, change), difference(summary, point, change), rtol=1e-4)
    scalar = linear.model(np.float32(1.2), 1.0, noise=1.0)
    ideal = linear.ideal(state_covariance=1.0, action_covariance=0.1)
    assert jax.eval_shape(linear.solve, scalar, ideal).feedback.dtype == np.float32


@pytest.mark.slow
def test_a_finite_plan_and_its_exact_score():
    @jax.jit
    @jax.value_and_grad
    def cost(point):
        model, ideal = systems.build(*point[:2])
        plan = linear.solve(model, ideal, horizon=4, **point[2])
        problem = linear.problem(true_model=linear.model(**point[3]), ideal=ideal, steps=4)
        return dfpd.evaluate_exact(problem, plan).cost

    point = *systems.random_arrays(1, 2, 3), OPTIONS, systems.random_arrays(2, 2, 3)[0]
    change = direction(point)
    expected = difference(lambda x: cost(x)[0], point, change)
    assert_allclose(along(cost(point)[1], change), expected, rtol=1e-6)


@pytest.mark.slow
def test_the_second_derivative_of_the_gain():
    model, ideal = systems.build(*systems.random_arrays(1, 1, 1))

    @jax.jit
    @functools.partial(jax.hessian, has_aux=True)
    def bend_and_gain(weight):
        return (linear.solve(model, ideal, weight=weight).gain,) * 2

    bends, gains = np.transpose([bend_and_gain(weight) for weight in (0.5999, 0.6, 0.6001)])
    assert_allclose(bends[1], np.diff(gains, 2)[0] / 1e-8, rtol=1e-5)


@jax.jit
@jax.value_and_grad
def radius(A):
    return linear.stability(linear.model(A, np.ones(3), noise=np.ones(3)), np.zeros((1, 3)))


@pytest.mark.parametrize(
    ("A", "change"),
    [
        ([[0.5, -0.9, 0.3], [0.7, 0.4, 0.1], [0.0, 0.2, 0.3]], direction(np.eye(3))),
        ([[0.9, 1.0, 0.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]], direction(np.eye(3))),
        (1.1 * np.eye(3), np.eye(3)),
    ],
    ids=["oscillating", "defective", "repeated"],
)
def test_the_radius_of_stability(A, change):
    def truth(A):
        return abs(np.linalg.eigvals(A)).max() ** 2

    A = np.array(A)
    value, gradient = radius(A)
    assert_allclose(value, truth(A), rtol=1e-12)
    assert_allclose(along(gradient, change), difference(truth, A, change), rtol=1e-7)
