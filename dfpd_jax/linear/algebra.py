"""Matrix operations that are spelt out for small matrices, and call a library for large ones.

Under `vmap`, a library is called once for each member of the batch, which on a few entries costs
far more than the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.core.kernels import SMALL, computed_once

_MOST_SPELT_TERMS = 1000
_MOST_SPELT_UNKNOWNS = 6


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


def entry_at(vector: Array, marked: Array) -> Array:
    """The entry that the one-hot `marked` picks."""
    return jnp.where(marked, vector, 0).sum()


def by_columns(step: Callable[[Any, Array], Any], carry: Any, size: int) -> Any:
    """Applies `step(carry, marked)` for each one-hot `marked` in turn, compiling it only once."""
    return lax.scan(lambda x, marked: (step(x, marked), None), carry, np.eye(size, dtype=bool))[0]


def whitener(matrix: Array) -> Array:
    """The lower-triangular W with `W @ matrix @ W.T = I`. It holds NaN unless one exists."""
    size, matrix = len(matrix), symmetric(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)
    if size > SMALL:
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)

    def eliminate(carry: Any, marked: Array) -> Any:
        rest, rows, result = carry
        pivot = entry_at(row_at(rest, marked), marked)
        scale = lax.rsqrt(jnp.where(pivot > 0, pivot, np.nan))
        column, row = row_at(rest, marked) * scale, row_at(rows, marked) * scale
        result = jnp.where(marked[:, None], row[None], result)
        return rest - outer(column, column), rows - outer(column, row), result

    return by_columns(eliminate, (matrix, identity, identity), size)[2]


def square_root(matrix: Array) -> Array:
    """The Cholesky factor."""
    return product(matrix, whitener(matrix).T)


def half_log_determinant(white: Array) -> Array:
    """Half the log determinant of the matrix whose `whitener` is `white`."""
    return -jnp.log(diagonal(white)).sum()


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


def solve_square(matrix: Array, vector: Array) -> Array:
    """Solves `matrix @ x = vector`, with partial pivoting."""
    if len(vector) > _MOST_SPELT_UNKNOWNS:
        return jnp.linalg.solve(matrix, vector)
    columns, used, pivots = matrix.T, jnp.zeros(len(vector), bool), []
    for _ in range(len(vector)):
        column, columns = columns[0], columns[1:]
        chosen = largest(jnp.where(used, -1, abs(column)))
        inverse = 1 / entry_at(column, chosen)
        row, entry = row_at(columns.T, chosen) * inverse, entry_at(vector, chosen) * inverse
        columns = jnp.where(chosen[None], row[:, None], columns - outer(row, column))
        vector = jnp.where(chosen, entry, vector - column * entry)
        used, pivots = used | chosen, [*pivots, chosen]
    return jnp.where(jnp.stack(pivots), vector[None], 0).sum(1)


def solve_upper(matrix: Array, columns: Array) -> Array:
    """Solves `matrix @ x = columns` for an upper-triangular matrix."""
    if len(matrix) > SMALL:
        return jax.scipy.linalg.solve_triangular(matrix, columns)

    def substitute(columns: Array, marked: Array) -> Array:
        marked = marked[::-1]
        column = row_at(matrix.T, marked)
        row = row_at(columns, marked) / entry_at(column, marked)
        return jnp.where(marked[:, None], row[None], columns - outer(column, row))

    return by_columns(substitute, columns, len(matrix))
