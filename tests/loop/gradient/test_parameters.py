"""Gradients in numbers that are written in awkward ways, and in networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import dfpd_jax as dfpd
from tests.xla.agents import Drawer, two_states


def follower(make_table):
    return Drawer(lambda key, t, state: make_table()[state])


def sampled_and_exact(problem, table, x, runs=1024, repeats=8):
    """`repeats` sampled gradients, and the exact one."""
    sampled = jax.jit(
        jax.grad(
            lambda x, key: (
                dfpd.evaluate(key, problem, follower(lambda: table(x)), runs=runs).stage_cost
            )
        )
    )
    exact = jax.grad(lambda x: dfpd.evaluate_exact(problem, table(x)).stage_cost)(x)
    return np.array(
        [ravel_pytree(sampled(x, jax.random.key(i)))[0] for i in range(repeats)]
    ), np.asarray(ravel_pytree(exact)[0])


def relative_error(sampled, exact):
    return np.sqrt(((sampled - exact) ** 2).sum(-1).mean()) / np.linalg.norm(exact)


def coin(p):
    return jnp.tile(jnp.stack([1 - p, p]), (2, 1))


def network(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n))
        for k, m, n in zip(keys, sizes, sizes[1:], strict=False)
    ]


def apply(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + jnp.broadcast_to(b, (*x.shape[:-1], len(b))))
    w, b = layers[-1]
    return x @ w + jnp.broadcast_to(b, (*x.shape[:-1], len(b)))


@pytest.mark.parametrize("bias", [1e-3, 1e-8])
@pytest.mark.slowest
def test_a_parameter_near_zero(bias):
    sampled, exact = sampled_and_exact(
        two_states(50), lambda b: coin(jax.nn.sigmoid(b)), jnp.float64(bias)
    )
    assert relative_error(sampled, exact) < 0.05


@pytest.mark.slow
def test_a_parameter_far_from_zero():
    sampled, exact = sampled_and_exact(
        two_states(50), lambda b: coin(jax.nn.sigmoid(b - 300)), jnp.float64(300)
    )
    assert relative_error(sampled, exact) < 0.05


@pytest.mark.slow
def test_a_python_float():
    problem = two_states(50)

    def cost(p):
        return dfpd.evaluate(
            jax.random.key(0), problem, follower(lambda: coin(p)), runs=1024
        ).stage_cost

    exact = jax.grad(lambda p: dfpd.evaluate_exact(problem, coin(p)).stage_cost)(0.3)
    assert float(jax.grad(cost)(0.3)) == pytest.approx(float(exact), rel=0.1)


class Wraps:
    """The built-in agent, built inside a plain class."""

    def __init__(self, build):
        self.build = build

    def init(self):
        return self.build().init()

    def act(self, *args):
        return self.build().act(*args)

    def update(self, *args):
        return self.build().update(*args)


def slope_and_difference(score, x, step, runs):
    slope = jax.jit(jax.grad(lambda x, key: score(x, key, runs)))
    slopes = [slope(jnp.float64(x), jax.random.key(i)) for i in range(4)]
    far = jax.jit(lambda x: score(x, jax.random.key(9), 8 * runs))
    return float(np.mean(slopes)), float(far(x + step) - far(x - step)) / (2 * step)


@pytest.mark.slow
def test_the_built_in_agent_inside_a_class():
    problem = dfpd.examples.switching()

    def score(forgetting, key, runs):
        agent = Wraps(
            lambda: dfpd.adaptive_agent(
                problem.ideal, dfpd.dirichlet(prior=0.3, forgetting=forgetting), weight=0.4
            )
        )
        return dfpd.evaluate(key, problem, agent, runs=runs).state_share[2]

    slope, difference = slope_and_difference(score, 0.97, 0.004, runs=2048)
    assert slope == pytest.approx(difference, rel=0.1)


@pytest.mark.slow
def test_a_long_memory():
    before = np.tile([[0.55, 0.45], [0.45, 0.55]], (2, 1, 1))
    ideal = dfpd.preferences(2, 2, prefer=1, strength=3.0)
    truth = dfpd.varying(np.repeat([before, before[:, ::-1]], 10_000, axis=0))
    problem = dfpd.problem(true_model=truth, ideal=ideal, steps=20_000)

    def score(forgetting, key, runs):
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(forgetting=forgetting))
        return dfpd.evaluate(key, problem, agent, runs=runs).cost

    slope, difference = slope_and_difference(score, 0.9995, 1e-4, runs=128)
    assert slope == pytest.approx(difference, rel=0.2)


def test_a_softmax_network():
    rng = np.random.default_rng(0)
    ideal = dfpd.ideal(loss=rng.random((10, 4)))
    problem = dfpd.problem(
        true_model=rng.dirichlet(np.full(10, 0.3), (10, 4)), ideal=ideal, steps=100
    )

    def table(layers):
        return jax.nn.softmax(apply(layers, jnp.eye(10)))

    sampled, exact = sampled_and_exact(
        problem, table, network(jax.random.key(0), (10, 32, 32, 4)), runs=256
    )
    assert relative_error(sampled, exact) < 0.3


@pytest.mark.slow
def test_a_network_that_gives_the_weight():
    """Two independent gradients agree, and the score changes along one as the other says."""
    problem = dfpd.examples.switching()
    start, unravel = ravel_pytree(network(jax.random.key(0), (18, 32, 32, 1)))

    def score(flat, key, runs):
        def weight(belief):
            return jax.nn.sigmoid(apply(unravel(flat), jnp.log1p(belief.evidence).ravel())[0])

        agent = dfpd.adaptive_agent(
            problem.ideal, dfpd.dirichlet(prior=0.3, forgetting=0.6), weight=weight
        )
        return dfpd.evaluate(key, problem, agent, runs=runs).state_share[2]

    slope = jax.jit(jax.grad(lambda flat, key: score(flat, key, 1024)))
    first, second = slope(start, jax.random.key(1)), slope(start, jax.random.key(2))
    direction = first / jnp.linalg.norm(first)
    assert second @ direction / jnp.linalg.norm(second) > 0.9
    far = jax.jit(lambda flat: score(flat, jax.random.key(3), 16_384))
    difference = float(far(start + 0.1 * direction) - far(start - 0.1 * direction)) / 0.2
    assert float(second @ direction) == pytest.approx(difference, rel=0.15)


@pytest.mark.slow
def test_a_rare_action_with_a_lasting_effect():
    """At or near a probability of 0, a central difference would see no run change."""
    ideal = dfpd.ideal(loss=[[0, 0], [1, 1]], rule=np.full((2, 2), 0.5))
    trap = dfpd.problem(true_model=np.eye(2)[[[0, 1], [1, 1]]], ideal=ideal, steps=50)

    def sampled(p):
        agent = follower(lambda: coin(p))
        return dfpd.evaluate(jax.random.key(0), trap, agent, runs=40_000).stage_cost

    chances = jnp.array([0, 1e-9, 1e-4, 0.01, 0.3])
    exact = jax.vmap(jax.grad(lambda p: dfpd.evaluate_exact(trap, coin(p)).stage_cost))(chances)
    np.testing.assert_allclose(jax.vmap(jax.grad(sampled))(chances), exact, rtol=0.15)
