"""Array operations in the forms that XLA compiles well, for small tables and for large ones.

A gather, a matrix product or a factorisation is a kernel of its own, which on a few entries costs
far more than the arithmetic. There they are spelt out element by element, and fuse instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from dfpd_jax.aliases import Index
from dfpd_jax.xla.reductions import row_sum

SMALL = 24
_SMALL_GATHER = 8


def dot(table: Array, vector: Array) -> Array:
    """The product of `[..., N]` and `[N]`, at full precision on every device."""
    if len(vector) > SMALL:
        return jnp.matmul(table, vector, precision=lax.Precision.HIGHEST)
    return (table * jnp.broadcast_to(vector, table.shape)).sum(-1)


def take(table: Array, indices: Index | slice | tuple[Index | slice, ...]) -> Array:
    """`table[indices]`, for indices in range."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def one_hot(index: Index, size: int) -> Array:
    """A boolean `[size]` that is true at `index`, and nowhere if that is out of range."""
    return np.arange(size, dtype=np.int32) == jnp.asarray(index, jnp.int32)


def pick(table: Array, index: Index) -> Array:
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


def evenly(chosen: Array, dtype: DTypeLike) -> Array:
    """The uniform distribution over the true entries of the last axis."""
    ones = chosen.astype(dtype)
    return ones * (1 / row_sum(ones))[..., None]


@jax.custom_jvp
def inverse(x: Array) -> Array:
    """1 / x. JAX's own derivative squares x, which overflows half way through the floats' range."""
    return 1 / x


inverse.defjvps(lambda tangent, result, _: -(tangent * result) * result)


def log_or_zero(x: Array) -> Array:
    """The logarithm, with value and derivative 0 where `x` is 0."""
    return jnp.log(jnp.where(x == 0, 1, x))


def add_compensated(running: Array, lost: Array, term: Array) -> tuple[Array, Array]:
    """One step of Kahan's summation: the new sum, and what rounding has dropped from it."""
    term = term + lost
    moved = running + term
    return moved, jnp.where(jnp.isfinite(moved), term - (moved - running), 0)
