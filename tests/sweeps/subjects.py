"""Experiments that tests share with the processes that they start."""

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd

GRID = {"scale": [1.0, 2.5, -1.0], "shift": [0, 3]}


def noise(key, scale, shift):
    bits = jax.random.bits(key, (2,), np.uint32)
    return {"bits": bits, "height": scale * (bits[0] >> 20) + shift}


def expected(seeds):
    """The heights `[scale, shift, seed]` and the bits `[seed, 2]` of `noise` on `GRID`."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(seeds))
    bits = np.asarray(jax.vmap(lambda key: jax.random.bits(key, (2,), np.uint32))(keys))
    heights = np.multiply.outer(GRID["scale"], bits[:, 0] >> 20)
    return heights[:, None] + np.array(GRID["shift"])[:, None], bits


def sweep(seeds, **options):
    return dfpd.sweep(jax.random.key(0), noise, GRID, seeds=seeds, progress=False, **options)


def check(results, seeds):
    """Requires the results of `sweep`, for either value of `keep`."""
    heights, bits = expected(seeds)
    if "seed" in results.dims:
        np.testing.assert_array_equal(results.height, heights)
        np.testing.assert_array_equal(results.bits, np.broadcast_to(bits, (3, 2, seeds, 2)))
        assert results.bits.dtype == np.uint32
    else:
        assert (results.seeds == seeds).all()
        np.testing.assert_allclose(results.height, heights.mean(-1), rtol=1e-14)
        error = heights.std(-1, ddof=1) / np.sqrt(seeds)
        np.testing.assert_allclose(results.height_error, error, rtol=1e-13)
        np.testing.assert_allclose(results.bits[2, 1], bits.mean(0), rtol=1e-14)


def cost(key, weight, runs=1):
    """A real simulation, with an agent that is quick to compile."""
    problem = dfpd.examples.paper()
    agent = dfpd.adaptive_agent(problem.ideal, dfpd.dirichlet(), weight=weight, horizon=1)
    return dfpd.evaluate(key, problem, agent, runs=runs).cost


def simulated(seeds, **options):
    grid = {"weight": [0.3, 0.9]}
    return dfpd.sweep(jax.random.key(0), cost, grid, seeds=seeds, progress=False, **options).value
