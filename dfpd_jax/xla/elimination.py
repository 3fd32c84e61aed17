"""Dense linear systems: spelt out if they are small, and by LAPACK, never in a batch, if not."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.xla.matrices import (
    Mark,
    by_columns,
    entry_at,
    largest,
    outer,
    product,
    row_at,
    symmetric,
)
from dfpd_jax.xla.operations import SMALL, dot

# With pivoting the steps are a loop, which is compiled once, so it serves for larger systems.
_MOST_PIVOTED = 78

type _Pair = tuple[Array, Array]
type _Triple = tuple[Array, Array, Array]


def one_at_a_time[T](function: Callable[..., T]) -> Callable[..., T]:
    """Makes `vmap` loop over `function` on a CPU. The result cannot be differentiated.

    A batched LAPACK routine waits for helpers from XLA's threads. If as many run at once as there
    are threads, they wait for ever. And a batched solver takes every branch, however rarely needed.
    """
    if jax.default_backend() != "cpu":
        return function
    return jax.jit(jax.custom_batching.sequential_vmap(lambda *args: function(*args)))


def solve_linear(matrix: Array, vector: Array, *, pivoting: bool = False) -> tuple[Array, Array]:
    """Solves `matrix @ x = vector`, by Gauss-Jordan elimination if it is small.

    Args:
        matrix: `[N, N]`, whose leading minors are positive unless `pivoting`.
        vector: `[N]`, which may be a tangent unless `pivoting`.
        pivoting: Whether to search each column for its largest entry, which is slower.

    Returns:
        The solution `[N]`, and the size of the smallest pivot.
    """
    if len(vector) > (_MOST_PIVOTED if pivoting else SMALL):
        return _by_lapack(matrix, vector)
    return (_pivoted if pivoting else _in_order)(matrix, vector)


def _clear(rows: Array, column: Array, chosen: Mark) -> Array:
    """One step of Gauss-Jordan: what happens to `rows` as `column` becomes the mark `chosen`."""
    row = row_at(rows, chosen) * (1 / entry_at(column, chosen))
    return jnp.where(chosen[:, None], row[None], rows - outer(column, row))


def _in_order(matrix: Array, vector: Array) -> _Pair:
    """Pivots on the diagonal. Written out, each step drops its column, and the steps fuse."""
    pivots = []
    for k, unit in enumerate(np.eye(len(vector), dtype=vector.dtype)):
        column, matrix = matrix[:, 0], matrix[:, 1:]
        pivots.append(column[k])
        factor = (column - unit) * (1 / column[k])
        matrix, vector = matrix - outer(factor, matrix[k]), vector - factor * vector[k]
    return vector, functools.reduce(lax.min, pivots)


@jax.jit
def _by_largest(matrix: Array, vector: Array) -> _Pair:
    """Pivots on the largest entry that is left in each column."""
    numbers = np.arange(len(vector), dtype=vector.dtype)

    def eliminate(carry: _Triple, marked: Mark) -> _Triple:
        rows, solved_for, least = carry
        column = row_at(rows.T[:-1], marked)
        chosen = largest(jnp.where(solved_for < 0, abs(column), -1))
        return (
            _clear(rows, column, chosen),
            jnp.where(chosen, entry_at(numbers, marked), solved_for),
            jnp.minimum(least, abs(entry_at(column, chosen))),
        )

    rows = jnp.concatenate([matrix, vector[:, None]], 1)
    start = rows, -jnp.ones_like(vector), jnp.array(np.inf, rows.dtype)
    rows, solved_for, least = by_columns(eliminate, start, len(vector))
    return jnp.where(numbers[:, None] == solved_for[None], rows[:, -1][None], 0).sum(1), least


_pivoted = jax.custom_jvp(lambda matrix, vector: _by_largest(matrix, vector))


@_pivoted.defjvp
def _pivoted_jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    matrix, (solution, pivot) = primals[0], _pivoted(*primals)
    change = lax.custom_linear_solve(
        functools.partial(dot, matrix),
        tangents[1] - dot(tangents[0], solution),
        lambda _, vector: _by_largest(matrix, vector)[0],
        lambda _, vector: _by_largest(matrix.T, vector)[0],
    )
    return (solution, pivot), (change, jnp.zeros_like(pivot))


def _by_lapack(matrix: Array, vector: Array) -> _Pair:
    factors = one_at_a_time(jax.scipy.linalg.lu_factor)(lax.stop_gradient(matrix))
    pivot = jnp.abs(jnp.diag(factors[0])).min()

    def substitute(_: object, vector: Array, transposed: int) -> Array:
        return one_at_a_time(lambda *x: jax.scipy.linalg.lu_solve(*x, transposed))(factors, vector)

    ways = (functools.partial(substitute, transposed=flag) for flag in (0, 1))
    return lax.custom_linear_solve(functools.partial(dot, matrix), vector, *ways), pivot


def solve_upper(matrix: Array, columns: Array) -> Array:
    """Solves `matrix @ x = columns` for an upper-triangular matrix."""

    def substitute(columns: Array, marked: Mark) -> Array:
        marked = marked[::-1]
        column = row_at(matrix.T, marked)
        row = row_at(columns, marked) / entry_at(column, marked)
        return jnp.where(marked[:, None], row[None], columns - outer(column, row))

    return by_columns(substitute, columns, len(matrix))


@jax.custom_jvp
@jax.jit
def whitener(matrix: Array) -> Array:
    """The lower-triangular W with `W @ matrix @ W.T = I`. It holds NaN unless one exists."""
    size, matrix = len(matrix), symmetric(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)
    if size == 1:
        return lax.rsqrt(jnp.where(matrix > 0, matrix, np.nan))
    if size > SMALL:
        invert = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)
        return one_at_a_time(lambda x, y: invert(jnp.linalg.cholesky(x), y))(matrix, identity)

    def eliminate(carry: _Triple, marked: Mark) -> _Triple:
        rest, rows, result = carry
        pivot = entry_at(row_at(rest, marked), marked)
        scale = lax.rsqrt(jnp.where(pivot > 0, pivot, np.nan))
        column, row = row_at(rest, marked) * scale, row_at(rows, marked) * scale
        result = jnp.where(marked[:, None], row[None], result)
        return rest - outer(column, column), rows - outer(column, row), result

    return by_columns(eliminate, (matrix, identity, identity), size)[2]


@whitener.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> _Pair:
    """This compiles much faster than the derivative of the elimination."""
    white = whitener(*primals)
    lower = np.tri(len(white), dtype=white.dtype) - np.eye(len(white), dtype=white.dtype) / 2
    return white, -product(lower * product(white, symmetric(*tangents), white.T), white)


def is_definite(matrix: Array) -> Array:
    """Whether a symmetric matrix is positive definite."""
    return jnp.isfinite(whitener(lax.stop_gradient(matrix))).all()
