"""Stopping is not converging, and neither depends on units."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd


def exact(key, x):
    return jnp.sum((x - 3) ** 2)


def noisy(key, x):
    return jnp.sum((x - 3 + 0.1 * jax.random.normal(key, jnp.shape(x))) ** 2)


def valley(key, x):
    return 1e4 * (x[0] - x[1]) ** 2 + 0.1 * (x[0] + x[1] - 6) ** 2


def run(key, objective, start, **options):
    return dfpd.tune(key, objective, {"x": start}, starts=1, **options)


@pytest.mark.parametrize("objective", [exact, noisy])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(1e-30),
        optax.sgd(lambda step: 0.1 * (step > 600)),
        optax.MultiSteps(optax.sgd(0.1), 600),
    ],
    ids=["tiny rate", "long warm-up", "several steps"],
)
def test_an_optimiser_that_does_not_move_has_not_converged(key, objective, optimizer):
    with pytest.warns(RuntimeWarning, match="after 500 steps.*still descending"):
        tuned = run(key, objective, 2.8, optimizer=optimizer)
    assert not tuned.converged
    assert "NOT CONVERGED: the objective was still descending." in repr(tuned)


@pytest.mark.parametrize("objective", [exact, noisy])
def test_a_late_start_is_waited_for_and_a_count_of_steps_proves_nothing(key, objective):
    optimizer = optax.sgd(lambda step: (step >= 100) * 0.5 / jnp.maximum(step - 97, 1) ** 0.7)
    assert not run(key, objective, 0.4, optimizer=optimizer, steps=102).converged
    for steps in None, 400:
        tuned = run(key, objective, 0.4, optimizer=optimizer, steps=steps)
        assert_allclose(tuned.parameters["x"], 3, atol=0.1)
        assert tuned.converged
        assert "Converged" in repr(tuned)


@pytest.mark.parametrize(
    ("objective", "start"),
    [
        (lambda key, x: exact(key, jnp.round(x)), 0.4),
        (lambda key, x: noisy(key, jnp.round(x)), 0.4),
        (lambda key, x: -exact(key, x), 3.0),
        (lambda key, x: x[0] ** 2 - x[1] ** 2, [1.0, 0.0]),
        (lambda key, x: x * (1e-3 + jax.random.normal(key)), 1.0),
        (lambda key, x: noisy(key, x[0]) + x[1] * (1e-3 + jax.random.normal(key)), [1.0, 1.0]),
        (valley, [1.0, 1.00001]),
    ],
    ids=["terrace", "noisy terrace", "summit", "saddle", "hidden slope", "half hidden", "valley"],
)
@pytest.mark.slow
def test_level_ground_is_not_a_minimum(key, objective, start):
    stay = {"optimizer": optax.set_to_zero(), "steps": 1} if objective is valley else {}
    assert not run(key, objective, start, **stay).converged


def test_a_parameter_without_a_gradient_has_not_converged(key):
    def objective(key, x, y):
        return exact(key, x) + exact(key, jnp.round(y))

    assert not dfpd.tune(key, objective, {"x": 0.4, "y": 2.4}, starts=1).converged


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("objective", "start", "bounds"),
    [
        (exact, 3, None),
        (exact, np.zeros(50), None),
        (exact, [0.5, 0.2], (0, 1)),
        (exact, 9, (4, None)),
        (valley, [1, 0], None),
        (lambda key, x: 100 + (x.sum() - 1) ** 2, [0.3, 0.1], None),
    ],
    ids=["at the start", "many", "on a bound", "on one bound", "valley", "one too many"],
)
@pytest.mark.slow
def test_a_minimum_is_recognised(key, objective, start, bounds, dtype):
    with jax.enable_x64(dtype == np.float64):
        assert run(key, objective, np.asarray(start, dtype), bounds=bounds).converged


@pytest.mark.parametrize("objective", [exact, noisy])
def test_the_path_is_the_same_in_any_units_of_the_objective(key, objective):
    def path(scale):
        scale = jnp.float32(scale)
        tuned = run(key, lambda key, x: scale * objective(key, x**3), [0.5, 2.0])
        assert tuned.converged
        return tuned.history.x

    with jax.enable_x64(False):
        assert_allclose(path(2.0**-70), path(1), rtol=1e-5)
        assert_allclose(path(2.0**90), path(1), rtol=1e-5)


def test_a_noisy_path_is_the_same_in_any_units_of_the_parameter(key):
    def path(unit):
        return run(key, lambda key, x: noisy(key, x / unit), unit).history.x / unit

    assert_allclose(path(2.0**-30), path(1.0), rtol=1e-6)
