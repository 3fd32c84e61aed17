"""Operations on matrices that are spelt out, so that XLA fuses them if the matrices are small.

Under `vmap`, a library is called once for each member of the batch, which on a few entries costs
far more than the arithmetic. So does a gather, and a row is picked by a one-hot mark instead.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.xla.reductions import computed_once

_MOST_SPELT_TERMS = 1000

type Mark = Array | np.ndarray
"""`[N]`, true at one place. One from NumPy is known while tracing, and picks by a slice."""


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
    """The diagonal."""
    return jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0).sum(0)


def outer(column: Array, row: Array) -> Array:
    """The outer product."""
    return column[:, None] * row[None]


def row_at(matrix: Array, marked: Mark) -> Array:
    """The row that is `marked`."""
    if isinstance(marked, np.ndarray):
        return matrix[int(marked.argmax())]
    return jnp.where(marked[:, None], matrix, 0).sum(0)


def entry_at(vector: Array | np.ndarray, marked: Mark) -> Array:
    """The entry that is `marked`."""
    if isinstance(marked, np.ndarray):
        return jnp.asarray(vector)[int(marked.argmax())]
    return jnp.where(marked, vector, 0).sum()


def largest(scores: Array) -> Array:
    """A one-hot mark on the first largest entry. Under `vmap` it is quicker than `argmax`."""
    scores = computed_once(lax.stop_gradient(scores))
    numbers = np.arange(len(scores), dtype=np.float32)
    return numbers == jnp.where(scores == scores.max(), numbers, np.inf).min()


def by_columns[C](step: Callable[[C, Mark], C], carry: C, size: int) -> C:
    """Applies `step(carry, marked)` for each one-hot `marked` in turn, compiling it only once."""
    return lax.scan(lambda x, marked: (step(x, marked), None), carry, np.eye(size, dtype=bool))[0]
