"""Measures that are 1 in one place and 0 elsewhere, kept as that place.

A table of visits then costs a run as much as its steps, however large the table is.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.kernels import one_hot
from dfpd_jax.core.records import Domain, leaf, record, static


@record
class Visits:
    """A table of `shape` that gains `amount` at each of `places`, which index it when flat.

    Attributes:
        places: `[]` for one step, `[T]` for a run, and `[R, T]` for several.
        amount: 1 for one step, 1 / T for a run, and `[R]` for several, all equal or NaN.
        shape: The table's shape.
    """

    places: Array = leaf(Domain.INDEX)
    amount: Array
    shape: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        """The number of entries in the table."""
        return math.prod(self.shape)

    def table(self) -> Array:
        """One step's table."""
        return (one_hot(self.places, self.size) * self.amount).reshape(self.shape)

    def total(self, weights: Array) -> Array:
        """The sum of the runs' tables, each times its entry of `weights`, `[R]`."""
        return (
            self._count(weights[:, None] * jnp.ones(self.places.shape, weights.dtype), self.places)
            * self.amount.max()
        )

    def variance(self) -> Array:
        """The sample variance of the runs' tables."""
        runs, places = len(self.places), jnp.sort(self.places)
        steps = jnp.broadcast_to(jnp.arange(places.shape[1]), places.shape)
        is_first = jnp.diff(places, prepend=-1) != 0
        # The n-th visit to a place raises the square of its count by 2n - 1.
        earlier = steps - jax.lax.cummax(jnp.where(is_first, steps, 0), axis=1)
        squares = self._count((2 * earlier + 1).astype(self.amount.dtype), places)
        counts = self._count(jnp.ones(places.shape, self.amount.dtype), places)
        return jnp.maximum(squares - counts**2 / runs, 0) / (runs - 1) * self.amount.max() ** 2

    def _count(self, terms: Array, places: Array) -> Array:
        return jnp.zeros(self.size, terms.dtype).at[places].add(terms).reshape(self.shape)


def is_visits(x: Any) -> bool:
    """Whether `x` is a measure in this form."""
    return isinstance(x, Visits)
