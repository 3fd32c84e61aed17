"""Telling a zero from rounding, and keeping changes that are too small to add.

Each test compares a number with the terms that it was computed from, so none depends on units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.xla.elimination import is_definite, whitener
from dfpd_jax.xla.matrices import (
    Mark,
    by_columns,
    diagonal,
    entry_at,
    largest,
    outer,
    product,
    row_at,
)
from dfpd_jax.xla.operations import SMALL, add_compensated

# A variance or a curvature within this many roundings of 0 is 0.
RANK_ULPS = 64
_CANCELLED_ULPS = 8


def cleaned(x: Array, terms: Array) -> Array:
    """`x`, with 0 where it is only the rounding of `terms`. Its derivative is unchanged."""
    noise = abs(x) < _CANCELLED_ULPS * jnp.finfo(x.dtype).eps * lax.stop_gradient(terms)
    return x - lax.stop_gradient(jnp.where(noise, x, 0))


def clean_product(*factors: Array) -> Array:
    """A product of matrices in which what cancels is exactly 0."""
    return cleaned(product(*factors), product(*map(abs, lax.stop_gradient(factors))))


def reach(form: Array, moves: Array) -> Array:
    """For each column m of `moves`, the root of what `m' form m` would be if nothing cancelled."""
    form, moves = lax.stop_gradient((form, moves))
    return (abs(moves) * jnp.sqrt(abs(diagonal(form)))[:, None]).sum(0)


def stepped(old: Array, lost: Array, change: Array, new: Array) -> tuple[Array, Array]:
    """One step of a recursion that may be slow, and what rounding has dropped from it so far.

    `new` is `old + change`, worked out directly. It is the more exact after a large change, but
    would lose a small one.
    """
    small = abs(change) < abs(old) / 2
    moved, lost = add_compensated(old, lost, change)
    return jnp.where(small, moved, new), lax.stop_gradient(jnp.where(small, lost, 0))


class Elimination(NamedTuple):
    """A semi-definite matrix as `into' D into + rest`, with a diagonal D.

    Attributes:
        rest: `[N, N]`, which is only rounding.
        used: `[N]`, true for the pivots, which are a largest set of independent rows.
        into: `[N, N]`, triangular in the order of the pivots, with ones on its diagonal.
        back: Its inverse.
    """

    rest: Array
    used: Array
    into: Array
    back: Array


@jax.jit
def eliminate(matrix: Array, scales: Array) -> Elimination:
    """Gaussian elimination on a semi-definite matrix, until only rounding is left.

    Args:
        matrix: `[N, N]`.
        scales: `[N]`, the size of the terms behind each diagonal entry.
    """
    matrix, scales = lax.stop_gradient((matrix, scales))
    rounding, identity = _rounding(scales), jnp.eye(len(matrix), dtype=matrix.dtype)
    # Of rows that are equally good, the first is taken, whatever the rounding.
    preference = np.linspace(1, 0.9, len(matrix), dtype=matrix.dtype)

    def step(carry: Elimination, _: Mark) -> Elimination:
        rest, used, into, back = carry
        clearance = jnp.where(used, 0, diagonal(rest) / rounding)
        chosen = largest(clearance * preference) & (clearance > 1)
        row = jnp.where(used, 0, row_at(rest, chosen))
        ratios = row / jnp.where(chosen.any(), entry_at(row, chosen), 1)
        others = jnp.where(chosen, 0, ratios)
        into, back = into + outer(chosen, others), back - outer(row_at(back.T, chosen), others)
        return Elimination(rest - outer(ratios, row), used | chosen, into, back)

    first = Elimination(matrix, jnp.zeros(len(matrix), bool), identity, identity)
    return by_columns(step, first, len(matrix))


def independent(matrix: Array, scales: Array | None = None) -> Array:
    """`[N]`, true for a largest set of independent rows. `scales` is the diagonal by default."""
    matrix, scales = lax.stop_gradient((matrix, diagonal(matrix) if scales is None else scales))
    if len(matrix) == 1:
        return matrix[0] > _rounding(scales)
    if len(matrix) <= SMALL:
        return eliminate(matrix, scales).used
    # Usually the rank is full, which one factorisation shows much sooner.
    full = is_definite(matrix - jnp.diag(_rounding(scales)))
    everything = jnp.ones(len(matrix), bool)
    return lax.cond(full, lambda: everything, lambda: eliminate(matrix, scales).used)


def _rounding(scales: Array) -> Array:
    return jnp.where(scales > 0, RANK_ULPS * jnp.finfo(scales.dtype).eps * scales, 1)


def block_whitener(matrix: Array, used: Array) -> Array:
    """The `whitener` of the rows and columns that are `used`, with zeros in the others."""
    both, identity = outer(used, used), jnp.eye(len(matrix), dtype=matrix.dtype)
    return jnp.where(both, whitener(jnp.where(both, matrix, identity)), 0)


def half_log_determinant(white: Array) -> Array:
    """Half the log determinant of the matrix, or the block of one, that `white` whitens."""
    return -jnp.log(jnp.where(diagonal(white) == 0, 1, diagonal(white))).sum()


def square_root(matrix: Array) -> Array:
    """A root of a semi-definite matrix. For a definite one it is the Cholesky factor."""
    return product(matrix, block_whitener(matrix, independent(matrix)).T)
