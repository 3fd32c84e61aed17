"""Seeded random programs over the operations and dtypes that the replay rewrites.

Their numbers are small and whole, or special, so that no order of summation rounds them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dfpd_jax.xla.reductions import computed_once

DTYPES = [
    *("bool", "int8", "uint8", "int32", "uint32", "complex64"),
    *("float8_e4m3fn", "float16", "bfloat16", "float32", "float64"),
]
SHAPES = [(), (1,), (3,), (40,), (2, 3), (3, 9), (0, 2), (2, 1, 3)]
ROUNDING = [lax.mul, lax.div, lax.pow, lax.atan2]
BINARY = [
    *(lax.add, lax.sub, lax.rem, lax.max, lax.min),
    *(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor),
    *(lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical),
    *(lax.eq, lax.ne, lax.ge, lax.gt, lax.le, lax.lt),
]
REDUCTIONS = [lax.reduce_sum, lax.reduce_min, lax.reduce_max, lax.reduce_or, lax.reduce_and]


def draw(rng, shape, dtype):
    x = rng.integers(-3, 4, shape).astype(float)
    if dtype == "bool":  # Some rows are all true, and some all false.
        return np.asarray(rng.random(shape) < rng.choice([0, 0.5, 1], (*shape[:-1], 1)[: x.ndim]))
    if "int" in dtype:
        return np.asarray(x.astype(int)).astype(dtype)
    special = rng.choice([-0.0, -0.0, np.nan, np.inf, -np.inf], shape)
    return np.where(rng.random(shape) < 0.1, special, x).astype(jnp.dtype(dtype))


def shared(x, y):
    """A costly term with several consumers, which the replay stores."""
    for _ in range(3):
        x = lax.select(x == y, y, x)
    return x, lax.select(x != y, y, x)


def operations(rng, x, y, n):
    """Functions of no arguments, on two arrays of one type and a small whole number."""
    axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.7).tolist())
    order, corner = tuple(rng.permutation(x.ndim).tolist()), (0,) * x.ndim
    mode = ["drop", "clip"][rng.integers(2)]

    def swap(state):
        return state[0] + 1, state[2], state[1]

    def scanned(carry, row):
        return (carry[1], row), carry[0]

    yield from (lambda f=f: [f(x, y)] for f in ROUNDING)
    yield from (lambda f=f: f(x, y) for f in BINARY)
    yield from (lambda f=f: f(x, axes) for f in REDUCTIONS)
    yield lambda: lax.max(x[corner], y)
    if x.dtype.kind not in "bc":
        yield lambda: lax.clamp(y[corner], x, y)
    yield lambda: lax.select_n(jnp.int32(n % 3), x, y, x)
    yield lambda: jnp.where(n > 1, x, 1)
    yield lambda: lax.reduce(x != y, False, lambda a, b: a ^ b, axes)
    yield lambda: lax.broadcast_in_dim(x, (2, *x.shape, 3), range(1, x.ndim + 1))
    yield lambda: (x.ravel(), lax.reshape(x, (x.size,), order), x[None].squeeze())
    yield lambda: jnp.concatenate([x, y, x], order[0])
    yield lambda: x.at[jnp.array([n, 0, 0])].add(y[0], mode=mode)
    yield lambda: x.at[..., n].add(y[..., 0], mode=mode)
    yield lambda: shared(x, y)
    yield lambda: lax.scan(scanned, (x[0], y[0]), y, reverse=bool(axes))
    yield lambda: lax.while_loop(lambda state: state[0] < n, swap, (0, x, y))
    yield lambda: lax.cond(n > 1, lambda: (x, 1.0), lambda: (y, 2.0))
    yield lambda: jax.checkpoint(jax.jit(lambda a, b: (b, a, 3)))(x, y)
    if x.dtype in (np.float32, np.float64, np.int32, bool):
        yield lambda: computed_once(x)


def program(seed, dtype):
    """A function of `(x, y, n)` with many results, and the shape of `x` and `y`.

    It applies every operation that JAX defines for them, each to inputs that are drawn from the
    arguments, from constants and from earlier results that are single arrays.
    """
    shape = SHAPES[seed % len(SHAPES)]

    def function(x, y, n):
        rng = np.random.default_rng(seed)
        pool = [x, y, jnp.asarray(draw(rng, shape, dtype)), *shared(x, y)]
        results = {}
        for i in range(len(list(operations(rng, x, y, n)))):
            a, b = (pool[j] for j in rng.integers([len(pool), 5]))
            operation = list(operations(rng, a, b, [n, n, 2][rng.integers(3)]))[i]
            try:
                results[i] = operation()
            except TypeError, IndexError, ValueError:  # Not defined for this dtype or shape.
                continue
            if isinstance(results[i], jax.Array) and jax.typeof(results[i]) == jax.typeof(x):
                pool.append(results[i])
        return results

    return function, shape
