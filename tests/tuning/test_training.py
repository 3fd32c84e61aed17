"""What the defaults do about simulations, and about ground that gives no gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.xla.tracing import not_differentiable


def simulated(loss):
    """The mean of `loss(key, x)` over a loop's keys."""

    def objective(key, x):
        return jax.lax.map(lambda key: loss(key, x), jax.random.split(key, 64)).mean()

    return objective


def misses(key, x):
    """Counts, with no slope, whose expectation is least at 0.3 and 0.8."""
    luck = jax.random.uniform(key, (2, 8))
    return (luck < 4 * (x - np.array([0.3, 0.8]))[:, None] ** 2).sum().astype(float)


def test_a_few_numbers_of_a_simulation_are_tuned_by_its_values(key):
    objective = not_differentiable(simulated(misses), "no gradient")
    tuned = dfpd.tune(key, lambda key, x: objective(key, x), {"x": [0.5, 0.5]}, bounds=(0, 1))
    assert_allclose(tuned.parameters["x"], [0.3, 0.8], atol=0.02)
    assert tuned.converged
    with pytest.raises(ValueError, match="no gradient"):
        dfpd.tune(key, lambda key, x: objective(key, x), {"x": [0.5, 0.5]}, optimizer=optax.sgd(1))


def test_differences_lose_their_bias_and_mind_the_edge_of_a_domain(key):
    def loss(key, x):
        return -jnp.log(1 - x) - 2 * x * (1 + 0.01 * jax.random.normal(key))

    tuned = dfpd.tune(key, simulated(loss), {"x": 0.9}, starts=1)
    assert_allclose(tuned.parameters["x"], 0.5, atol=0.003)


def test_a_start_that_strays_onto_level_ground_is_brought_back(key):
    def objective(key, x):
        """Falls gently to -1 at x = 1. Beyond that lies a higher terrace."""
        return jnp.where(x < 1, -x, 0.5) + 0.02 * jax.random.normal(key)

    tuned = dfpd.tune(key, objective, {"x": 0.05}, starts=1, steps=100)
    assert tuned.history.x.max() > 1
    assert tuned.value < -0.5
    assert not tuned.converged


def test_a_dear_gradient_is_followed_until_the_gains_fade(key):
    def loss(key, x):
        return jnp.mean((x - 1 + 0.1 * jax.random.normal(key, x.shape)) ** 2)

    tuned = dfpd.tune(key, simulated(loss), {"x": np.zeros(600)})
    assert_allclose(tuned.parameters["x"], 1, atol=0.02)
    assert tuned.history.step.size < 100
