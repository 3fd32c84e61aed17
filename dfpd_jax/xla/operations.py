"""Array operations in the forms that XLA compiles well, for small tables and for large ones.

A gather, a matrix product or a factorisation is a kernel of its own, which on a few entries costs
far more than the arithmetic. There they are spelt out element by element, and fuse instead.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.xla.reductions import row_sum

SMALL = 24
_SMALL_GATHER = 8
_LARGE_TABLE = 20_000


def dot(table: Array, vector: Array) -> Array:
    """The product of `[..., N]` and `[N]`, at full precision on every device."""
    if len(vector) > SMALL:
        return jnp.matmul(table, vector, precision=lax.Precision.HIGHEST)
    return (table * jnp.broadcast_to(vector, table.shape)).sum(-1)


def take(table: Array, indices: Any) -> Array:
    """`table[indices]`, for indices in range."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def one_hot(index: Any, size: int) -> Array:
    """A boolean `[size]` that is true at `index`, and nowhere if that is out of range."""
    return np.arange(size, dtype=np.int32) == jnp.asarray(index, jnp.int32)


def pick(table: Array, index: Any) -> Array:
    """`table[index]`, for an index in range."""
    if len(table) > _SMALL_GATHER:
        return lax.dynamic_index_in_dim(table, index, keepdims=False)
    result = table[0]
    for i in range(1, len(table)):
        result = lax.select(index == i, table[i], result)
    return result


def cumulate(x: Array) -> Array:
    """Running sums along the last axis, which stay exactly level over a zero."""
    size = x.shape[-1]
    if size > _SMALL_GATHER:
        # A parallel sum rounds each prefix differently, which could give mass to an empty entry.
        return lax.cummax(jnp.where(x > 0, jnp.cumsum(x, axis=-1), 0), axis=x.ndim - 1)
    before = jnp.broadcast_to(np.tri(size, dtype=bool), (*x.shape, size))
    return jnp.where(before, x[..., None, :], 0).sum(-1)


def evenly(chosen: Array, dtype: Any) -> Array:
    """The uniform distribution over the true entries of the last axis."""
    ones = chosen.astype(dtype)
    return ones * (1 / row_sum(ones))[..., None]


@jax.custom_jvp
def log(x: Array) -> Array:
    """The natural logarithm of positive numbers below 1e307. NaN stays NaN.

    XLA's CPU back end takes a float64 logarithm one number at a time. This series vectorises,
    and is as accurate. On a large table XLA splits it into several passes, which is slower.
    """
    if x.dtype != jnp.float64 or x.size > _LARGE_TABLE or jax.default_backend() != "cpu":
        return lax.log(x)
    # Split x into 2**exponent times a mantissa between sqrt(1/2) and sqrt(2).
    root_half, two_to_52 = 0x3FE6A09E667F3BCD, 0x4330000000000000
    biased = (lax.bitcast_convert_type(x, jnp.uint64) + ((1023 << 52) - root_half)) >> 52
    # Writing the exponent into a float's low bits avoids a conversion that AVX2 lacks.
    exponent = lax.bitcast_convert_type(biased | two_to_52, x.dtype) - (2.0**52 + 1023)
    # A product, and not a mask on the bits, keeps the series differentiable. JAX can drop a
    # custom rule inside a scan, and second derivatives then go through this code.
    mantissa = x * lax.bitcast_convert_type((2046 - biased) << 52, x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = functools.reduce(lambda tail, n: tail * square + 2 / n, range(19, 0, -2), 0 * x)
    return exponent * math.log(2) + ratio * series


log.defjvps(lambda tangent, _, x: tangent / x)


@jax.custom_jvp
def inverse(x: Array) -> Array:
    """1 / x. JAX's own derivative squares x, which overflows half way through the floats' range."""
    return 1 / x


inverse.defjvps(lambda tangent, result, _: -(tangent * result) * result)


def log_or_zero(x: Array) -> Array:
    """The logarithm, with value and derivative 0 where `x` is 0."""
    return log(jnp.where(x == 0, 1, x))


def add_compensated(running: Array, lost: Array, term: Array) -> tuple[Array, Array]:
    """One step of Kahan's summation: the new sum, and what rounding has dropped from it."""
    term = term + lost
    moved = running + term
    return moved, jnp.where(jnp.isfinite(moved), term - (moved - running), 0)
