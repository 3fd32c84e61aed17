"""The fast `vmap` gives what `jax.vmap` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from dfpd_jax.core import reductions
from dfpd_jax.core.batching import batched_well

TABLE = np.arange(30.0).reshape(5, 6)


def loops(x, n):
    def step(carry, row):
        total, previous, count = carry
        return (total + previous, row * x[0, 0], count + 1), (count, total)

    start = jnp.zeros(6), jnp.zeros(6), 0
    scanned = lax.scan(step, start, TABLE, reverse=True), lax.scan(lambda c, r: (c + r, c), x[0], x)
    return scanned, lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, x))


def folds(x, n):
    holed = jnp.where(n == 2, x.at[1, 3].set(np.nan), x)
    shared = jnp.exp(holed) * holed + 1
    whole = (shared > 1).sum(1) * n + n * n
    results = [
        f(shared, axis)
        for f in (jnp.sum, jnp.min, jnp.max, jnp.any, jnp.all)
        for axis in (0, 1, None)
    ]
    return results, whole + whole.max(), x[:0].sum(0), x.argmin(1), jnp.cumsum(x, 1)


def shapes(x, n):
    joined = jnp.concatenate([x, np.ones((1, 11))]).T.reshape(2, -1)
    return (
        joined,
        jnp.stack([x, 2 * x])[:, ::-1, 1:9:2],
        jnp.asarray(TABLE)[n],
        x.at[n % 3].add(1),
        7.0,
    )


def others(x, n):
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), n), (3,))
    branch = lax.cond(n > 1, jnp.sin, jax.nn.relu, x)
    slope = jax.grad(lambda x: jax.nn.logsumexp(x) ** 2)(x)
    shared = lax.cond(TABLE.sum() > 0, lambda: (jax.checkpoint(jnp.cos)(x), 2.0), lambda: (x, 1.0))
    rows = reductions.row_min(jnp.tile(x, (50, 1))), reductions.computed_once(x)
    return (
        shared,
        rows,
        x.at[jnp.array([n, 1, 1])].add(x),
        noise,
        branch,
        slope,
        jnp.linalg.solve(x @ x.T, noise),
        jnp.sort(x),
        jnp.clip(x, -1, n),
    )


@pytest.mark.parametrize("function", [loops, folds, shapes, others])
@pytest.mark.parametrize(("size", "width"), [(3, 10), (11, 10), (203, 4000), (11, 10**7)])
def test_matches_one_instance_at_a_time(function, size, width):
    rng = np.random.default_rng(0)
    x, n = rng.normal(size=(size, 3, 11)), rng.integers(5, size=size)
    results = jax.jit(jax.vmap(batched_well(function, width)))(x, n)
    expected = lax.map(lambda args: function(*args), (x, n))
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(a, b, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("length", [4, 5000])
def test_nested_vmaps_over_different_arguments(length):
    def nest(function):
        inner = jax.vmap(function, (None, 0, 0, None))
        return jax.vmap(jax.vmap(inner, (1, None, 0, None)), (None, None, None, 0))

    def function(table, a, b, c):
        return table[:3] * a + b * c

    rng = np.random.default_rng(1)
    args = rng.normal(size=(length, 6)), rng.normal(size=5), rng.normal(size=(6, 5)), np.arange(2.0)
    assert_allclose(nest(batched_well(function, 10))(*args), nest(function)(*args))
