"""Matrix operations that are spelt out for small matrices, and call a library for large ones.

Under `vmap`, a library is called once for each member of the batch, which on a few entries costs
far more than the arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.xla.elimination import one_at_a_time
from dfpd_jax.xla.operations import SMALL, dot
from dfpd_jax.xla.reductions import computed_once

_MOST_SPELT_TERMS = 1000
_MOST_SPELT_UNKNOWNS = 78


@jax.jit
def product(*factors: Array) -> Array:
    """The product of matrices, at full precision on every device."""
    *others, right = factors
    for left in reversed(others):
        if left.size * right.shape[1] > _MOST_SPELT_TERMS:
            right = jnp.matmul(left, right, precision=lax.Precision.HIGHEST)
        else:
            right = (left[:, :, None] * right[None]).sum(1)
    return right


def symmetric(matrix: Array) -> Array:
    """The symmetric part."""
    return (matrix + matrix.T) / 2


def diagonal(matrix: Array) -> Array:
    """The diagonal, without a gather."""
    return jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0).sum(0)


def outer(column: Array, row: Array) -> Array:
    """The outer product."""
    return column[:, None] * row[None]


def row_at(matrix: Array, marked: Array) -> Array:
    """The row that the one-hot `marked` picks."""
    return jnp.where(marked[:, None], matrix, 0).sum(0)


def entry_at(vector: Any, marked: Array) -> Array:
    """The entry that the one-hot `marked` picks."""
    return jnp.where(marked, vector, 0).sum()


def by_columns(step: Callable[[Any, Any], Any], carry: Any, size: int) -> Any:
    """Applies `step(carry, marked)` for each one-hot `marked` in turn, compiling it only once."""
    return lax.scan(lambda x, marked: (step(x, marked), None), carry, np.eye(size, dtype=bool))[0]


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

    def eliminate(carry: Any, marked: Array) -> Any:
        rest, rows, result = carry
        pivot = entry_at(row_at(rest, marked), marked)
        scale = lax.rsqrt(jnp.where(pivot > 0, pivot, np.nan))
        column, row = row_at(rest, marked) * scale, row_at(rows, marked) * scale
        result = jnp.where(marked[:, None], row[None], result)
        return rest - outer(column, column), rows - outer(column, row), result

    return by_columns(eliminate, (matrix, identity, identity), size)[2]


@whitener.defjvp
def _whitener_jvp(primals: Any, tangents: Any) -> Any:
    """This compiles much faster than the derivative of the elimination."""
    white = whitener(*primals)
    lower = np.tri(len(white), dtype=white.dtype) - np.eye(len(white), dtype=white.dtype) / 2
    return white, -product(lower * product(white, symmetric(*tangents), white.T), white)


def half_log_determinant(white: Array) -> Array:
    """Half the log determinant of the matrix, or the block of one, that `white` whitens."""
    return -jnp.log(jnp.where(diagonal(white) == 0, 1, diagonal(white))).sum()


def is_definite(matrix: Array) -> Array:
    """Whether a symmetric matrix is positive definite."""
    return jnp.isfinite(whitener(lax.stop_gradient(matrix))).all()


def largest(scores: Array) -> Array:
    """A one-hot mark on the first largest entry. Under `vmap` it is quicker than `argmax`."""
    scores, numbers = (
        computed_once(lax.stop_gradient(scores)),
        np.arange(len(scores), dtype=np.float32),
    )
    return numbers == jnp.where(scores == scores.max(), numbers, np.inf).min()


@jax.custom_jvp
def solve_square(matrix: Array, vector: Array) -> Array:
    """Solves `matrix @ x = vector`, with partial pivoting. Not for use on tangents."""
    return _solve(matrix, vector)


@solve_square.defjvp
def _solve_square_jvp(primals: Any, tangents: Any) -> Any:
    matrix, solution = primals[0], solve_square(*primals)
    return solution, lax.custom_linear_solve(
        lambda x: dot(matrix, x),
        tangents[1] - dot(tangents[0], solution),
        lambda _, vector: _solve(matrix, vector),
        lambda _, vector: _solve(matrix.T, vector),
    )


@jax.jit
def _solve(matrix: Array, vector: Array) -> Array:
    if len(vector) > _MOST_SPELT_UNKNOWNS:
        return one_at_a_time(jnp.linalg.solve)(matrix, vector)
    numbers = np.arange(len(vector), dtype=vector.dtype)

    def eliminate(carry: Any, marked: Array) -> Any:
        rows, solved_for = carry
        column = row_at(rows.T[:-1], marked)
        chosen = largest(jnp.where(solved_for < 0, abs(column), -1))
        row = row_at(rows, chosen) * (1 / entry_at(column, chosen))
        return (
            jnp.where(chosen[:, None], row[None], rows - outer(column, row)),
            jnp.where(chosen, entry_at(numbers, marked), solved_for),
        )

    start = jnp.concatenate([matrix, vector[:, None]], 1), -jnp.ones_like(vector)
    rows, solved_for = by_columns(eliminate, start, len(vector))
    return jnp.where(numbers[:, None] == solved_for[None], rows[:, -1][None], 0).sum(1)


def solve_upper(matrix: Array, columns: Array) -> Array:
    """Solves `matrix @ x = columns` for an upper-triangular matrix."""

    def substitute(columns: Array, marked: Array) -> Array:
        marked = marked[::-1]
        column = row_at(matrix.T, marked)
        row = row_at(columns, marked) / entry_at(column, marked)
        return jnp.where(marked[:, None], row[None], columns - outer(column, row))

    return by_columns(substitute, columns, len(matrix))
