"""The few operations on a transition table that differ between dense and sparse ones.

A table has *slots* along its last axis. In a dense table slot k is state k, and in a sparse one it
is the state that `successors` names. All other code works on the entries of the slots.
"""

import dataclasses
from typing import Any, TypeIs

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.records import indices, record
from dfpd_jax.xla.operations import SMALL, dot, take
from dfpd_jax.xla.reductions import computed_once, fold, row_sum


@record
class SparseModel:
    """A model that lists up to `K` next states in each row. Build it with `sparse_model`.

    Attributes:
        successors: `[S, A, K]`, the next states.
        probabilities: `[S, A, K]`, possibly varying. A repeat of an earlier successor has 0.
        excess: Where a probability is too small for the precision, how far its logarithm has been
            raised. It is None if none is, and matters only in an ideal model.
    """

    successors: Array = indices()
    probabilities: Table
    excess: Table = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense table that it stands for, at one instant."""
        return *self.successors.shape[:-1], len(self.successors)


type Transitions = Any
"""A table of transitions: an array `[S, A, S]` or a `SparseModel`, either of which may vary."""


def is_sparse(table: object) -> TypeIs[SparseModel]:
    """Whether `table` lists its successors."""
    return isinstance(table, SparseModel)


def entries(table: Transitions) -> Table:
    """`[..., K]`, the number in each slot."""
    return table.probabilities if is_sparse(table) else table


def with_entries(table: Transitions, numbers: Table) -> Transitions:
    """A table with the slots of `table`, and other numbers in them."""
    return dataclasses.replace(table, probabilities=numbers) if is_sparse(table) else numbers


def expect(table: Transitions, vector: Array, scale: Array | None = None) -> Array:
    """`[...]`, the product of each row with `vector`, `[S]`, times its `scale` if one is given."""
    if not is_sparse(table):
        return dot(table, vector) if scale is None else computed_once(scale * dot(table, vector))
    terms = table.probabilities * take(vector, table.successors)
    return row_sum(terms if scale is None else terms * scale[..., None])


def at_slots(table: Transitions, vector: Array) -> Array:
    """What `vector`, `[S]`, holds for each slot, in a shape that broadcasts against the entries."""
    if is_sparse(table):
        return take(vector, table.successors)
    return vector[(None,) * (table.ndim - 1)]


def weighted(table: Transitions, numbers: Array) -> Array:
    """`[..., A]`, the product of each row with `numbers`, which are shaped as by `at_slots`."""
    if is_sparse(table) or table.shape[-1] <= SMALL:
        return row_sum(entries(table) * numbers)
    return jnp.einsum("...ak,...k->...a", table, numbers[..., 0, :], precision="highest")


def dense(table: Transitions) -> Array:
    """`[S, A, S]`, the table with a slot for every state."""
    if not is_sparse(table):
        return table
    *rows, _ = np.indices(table.successors.shape, sparse=True)
    zeros = jnp.zeros(table.shape, table.probabilities.dtype)
    return zeros.at[*rows, table.successors].add(table.probabilities)


def aligned(table: Transitions, model: Transitions) -> Array:
    """`[S, A, K]`, what `table` holds for each slot of `model`. `[S]` stands for every row."""
    if not is_sparse(table) and table.ndim == 1:
        if is_sparse(model):
            return take(table, model.successors)
        return jnp.broadcast_to(table, model.shape)
    if not is_sparse(model):
        return dense(table)
    if not is_sparse(table):
        return jnp.take_along_axis(table, model.successors, -1, mode="clip")

    def matching(p: Array, i: Array) -> Array:
        return jnp.where(model.successors == i[..., None], p[..., None], 0)

    return fold(jnp.add, matching, table.probabilities, table.successors)


@jax.jit
def first_slots(successors: Array) -> Array:
    """`[..., K]`, false where a slot repeats an earlier successor."""
    slots = jnp.broadcast_to(jnp.arange(successors.shape[-1]), successors.shape)

    def repeats(i: Array, slot: Array) -> Array:
        return (successors == i[..., None]) & (slots > slot[..., None])

    return ~fold(jnp.logical_or, repeats, successors, slots)


@jax.jit
def merged(successors: Array, numbers: Array) -> Array:
    """`numbers`, `[S, A, K]`, with all that a successor has in its first slot."""
    table = SparseModel(successors=successors, probabilities=numbers)
    return jnp.where(first_slots(successors), aligned(table, table), 0)
