"""Array operations in the forms that XLA compiles well, for small tables and for large ones.

A gather, a matrix product or a factorisation is a kernel of its own, which on a few entries costs
far more than the arithmetic. There they are spelt out element by element, and fuse instead.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.core.tracing import differentiated_as

SMALL = 24
_UNROLLED = 32
_MANY_ROWS = 128
_SMALL_GATHER = 8
_LARGE_TABLE = 20_000


def dot(table: Array, vector: Array) -> Array:
    """The product of `[..., N]` and `[N]`, at full precision on every device."""
    if len(vector) > SMALL:
        return jnp.matmul(table, vector, precision=lax.Precision.HIGHEST)
    return (table * jnp.broadcast_to(vector, table.shape)).sum(-1)


def greater(a: Array, b: Array) -> Array:
    """The maximum, in a spelling that XLA does not send to a library."""
    return lax.select((a > b) | (a != a), a, b)


def lesser(a: Array, b: Array) -> Array:
    """The minimum, likewise."""
    return lax.select((a < b) | (a != a), a, b)


def plus(a: Array, b: Array) -> Array:
    """The sum, likewise."""
    return a - (-b)


def _has_short_rows(x: Array) -> bool:
    many = x.ndim > 1 and x.size > _MANY_ROWS * x.shape[-1]
    return many and x.shape[-1] <= _UNROLLED and jax.default_backend() == "cpu"


def _by_rows(plain: Callable[..., Array], identity: float, pair: Any) -> Callable[[Array], Array]:
    """A reduction of the last axis that is quick on many short rows too.

    XLA's CPU back end sends a reduction that it recognises to a library, which is several times
    slower on short rows, and needs all the terms in memory first.
    """

    def usual(x: Array) -> Array:
        return plain(x, axis=-1)

    def spelt(x: Array) -> Array:
        return lax.reduce(x, x.dtype.type(identity), pair, (x.ndim - 1,))

    def reduce(x: Array) -> Array:
        if _has_short_rows(x):
            return differentiated_as(spelt, usual)(x)
        return usual(x)

    return reduce


row_sum = _by_rows(jnp.sum, 0, plus)
row_min = _by_rows(jnp.min, np.inf, lesser)


def all_true(x: Array) -> Array:
    """`x.all()`, without first writing out a large `x`."""
    return row_sum((~x).astype(jnp.float32)).max() == 0 if _has_short_rows(x) else x.all()


def stored(x: Array) -> Array:
    """Makes XLA's CPU back end compute `x` once. Left alone, it repeats it in every consumer.

    In jax 0.10 it drops `optimization_barrier` before it fuses, but it never repeats a reduction,
    and the greater of two copies of a number is that number.
    """
    twice = jnp.broadcast_to(x, (2, *x.shape))
    if x.dtype == bool:
        return twice.any(0)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return lax.reduce(twice, x.dtype.type(-np.inf), greater, (0,))
    least = x.dtype.type(jnp.iinfo(x.dtype).min)
    return lax.reduce(twice, least, lambda a, b: lax.select(a > b, a, b), (0,))


@jax.custom_jvp
@jax.jit
def computed_once(x: Array) -> Array:
    """`x`, for numbers that are costly, or are compared with their own minimum.

    A compiler that works them out twice may round the two copies differently, and then no entry
    equals the minimum.
    """
    return stored(x) if jax.default_backend() == "cpu" else lax.optimization_barrier(x)


computed_once.defjvps(lambda tangent, *_: tangent)


def take(table: Array, indices: Any) -> Array:
    """`table[indices]`, for indices in range."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def fold(pair: Callable[..., Array], term: Callable[..., Array], *tables: Array) -> Array:
    """Combines, by `pair`, the `term` of each slice of `tables` along their last axis.

    Written out, the terms fuse into one kernel, and no array holds them all.
    """
    length = tables[0].shape[-1]

    def at(k: Any) -> Array:
        return term(*(lax.dynamic_index_in_dim(x, k, x.ndim - 1, keepdims=False) for x in tables))

    if length > _UNROLLED:
        return lax.fori_loop(1, length, lambda k, total: pair(total, at(k)), at(0))
    return functools.reduce(pair, (term(*(x[..., k] for x in tables)) for k in range(length)))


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


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` loop over a LAPACK routine on a CPU. The result cannot be differentiated.

    A batched routine waits for helpers from XLA's threads. If as many run at once as there are
    threads, they wait for ever.
    """
    if jax.default_backend() != "cpu":
        return function

    @jax.jit
    def one_at_a_time(*args: Any) -> Any:
        return jax.custom_batching.sequential_vmap(lambda *args: function(*args))(*args)

    return one_at_a_time


def factorise(matrix: Array) -> tuple[Callable[[Array], Array], Array]:
    """A function that solves systems with `matrix`, and the size of its smallest pivot."""
    factors = one_at_a_time(jax.scipy.linalg.lu_factor)(lax.stop_gradient(matrix))

    def substitute(_: Any, vector: Array, transposed: int) -> Array:
        return one_at_a_time(lambda *x: jax.scipy.linalg.lu_solve(*x, transposed))(factors, vector)

    def solve(vector: Array) -> Array:
        ways = (functools.partial(substitute, transposed=flag) for flag in (0, 1))
        return lax.custom_linear_solve(functools.partial(dot, matrix), vector, *ways)

    return solve, jnp.abs(jnp.diag(factors[0])).min()


def solve_linear(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """Solves a system whose leading minors are positive, and gives its smallest pivot's size."""
    size = len(vector)
    if size > SMALL:
        solve, pivot = factorise(matrix)
        return solve(vector), pivot
    pivots = []
    for k, unit in enumerate(np.eye(size, dtype=vector.dtype)):
        column, matrix = matrix[:, 0], matrix[:, 1:]
        pivots.append(column[k])
        factor = (column - unit) * (1 / column[k])
        matrix = matrix - factor[:, None] * matrix[k][None]
        vector = vector - factor * vector[k]
    return vector, functools.reduce(lax.min, pivots)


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


def log_or_zero(x: Array) -> Array:
    """The logarithm, with value and derivative 0 where `x` is 0."""
    return log(jnp.where(x == 0, 1, x))


def add_compensated(running: Array, lost: Array, term: Array) -> tuple[Array, Array]:
    """One step of Kahan's summation: the new sum, and what rounding has dropped from it."""
    term = term + lost
    moved = running + term
    return moved, jnp.where(jnp.isfinite(moved), term - (moved - running), 0)
