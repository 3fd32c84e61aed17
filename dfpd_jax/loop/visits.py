"""Measures that are 1 in one place and 0 elsewhere, kept as that place.

A table of visits then costs a run as much as its steps, however large the table is.
"""

import math
from collections.abc import Callable, Mapping
from typing import TypeIs

import chex
import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Shape
from dfpd_jax.core.checks import nan_unless
from dfpd_jax.core.records import indices, record, static
from dfpd_jax.xla.operations import one_hot
from dfpd_jax.xla.widening import in_float64


@record
class Visits:
    """A table of `shape` that gains `amount` at each of `places`, which index it when flat.

    Attributes:
        places: `[]` for one step, `[T]` for a run, and `[R, T]` for several. A place beyond the
            table is a step that was not taken.
        amount: 1 for one step, 1 over the steps taken for a run, and `[R]` for several.
        shape: The table's shape.
    """

    places: Array = indices()
    amount: Array
    shape: Shape = static()

    @property
    def size(self) -> int:
        """The number of entries in the table."""
        return math.prod(self.shape)

    def table(self) -> Array:
        """One step's table."""
        chex.assert_rank([self.places, self.amount], 0)
        return (one_hot(self.places, self.size) * self.amount).reshape(self.shape)

    def at(self, places: Array) -> Array:
        """`[R, N]`, each run's table at that run's `places`, `[R, N]`."""

        def count(visited: Array, wanted: Array) -> Array:
            return jnp.searchsorted(visited, wanted, "right") - jnp.searchsorted(visited, wanted)

        return jax.vmap(count)(jnp.sort(self.places), places) * self.amount[:, None]

    def summed(self, places: Array, terms: Array) -> Array:
        """A table of the sums of `terms` over the runs, each run's repeats counting once.

        Args:
            places: `[R, N]`, sorted in each run.
            terms: `[R, N]`, the same at a run's repeats of a place.
        """
        terms = jnp.where(jnp.diff(places, prepend=-1) != 0, terms, 0)
        return jnp.zeros(self.size, terms.dtype).at[places].add(terms).reshape(self.shape)

    @in_float64
    def mean(self) -> Array:
        """The mean of the runs' tables."""
        chex.assert_shape(self.places, (*self.amount.shape, None))
        total = jnp.zeros(self.size, self.amount.dtype).at[self.places].add(self.amount[:, None])
        return nan_unless(total / len(self.places), ~jnp.isnan(self.amount).any()).reshape(
            self.shape
        )

    @in_float64
    def variance(self) -> Array:
        """Their sample variance."""
        runs, places, mean = len(self.places), jnp.sort(self.places), self.mean()
        squares = self.summed(places, (self.at(places) - mean.ravel()[places]) ** 2)
        absent = runs - self.summed(places, jnp.ones_like(places))
        return (squares + absent * mean**2) / (runs - 1)


type Term = Array | Visits
"""A measure, before it is averaged over the runs."""


def for_each_time(function: Callable[..., Array], *visits: Visits) -> Array:
    """`function` of several runs' visits, which may have a second axis for the step or episode."""
    return (jax.vmap(function, 1) if visits[0].amount.ndim > 1 else function)(*visits)


def as_tables(measures: Mapping[str, Term]) -> dict[str, Array]:
    """One step's measures, all as arrays."""
    return {name: x.table() if is_visits(x) else x for name, x in measures.items()}


def is_visits(x: object) -> TypeIs[Visits]:
    """Whether `x` is a measure in this form."""
    return isinstance(x, Visits)
