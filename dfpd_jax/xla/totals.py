"""What the members of a batch do together: sums over them all, and sight of each other's values.

A sum never holds each member's term if that is large. The gradient in a layer's weights is an outer
product for each run, and one matrix product for all. So the sum is moved back through the linear
operations that led to it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching

from dfpd_jax.xla.primitives import type_of

# The sum of its argument over the batch. It has a meaning only under `vmap_last` or `vmap`.
across = Primitive("dfpd_across")
across.def_abstract_eval(lambda x: x)
batching.primitive_batchers[across] = lambda args, axes: (args[0].sum(axes[0]), None)

# Every member's first argument, along a new last axis. The second is the member's number.
gathered = Primitive("dfpd_gathered")
gathered.def_abstract_eval(lambda x, _, size: jax.core.ShapedArray((*x.shape, size), x.dtype))
batching.primitive_batchers[gathered] = lambda args, axes, size: (
    jnp.moveaxis(batching.bdim_at_front(args[0], axes[0], size), 0, -1),
    None,
)
# The reverse: each member's own part of an array that they all share.
dealt = Primitive("dfpd_dealt")
dealt.def_abstract_eval(lambda x, _: jax.core.ShapedArray(x.shape[:-1], x.dtype))
batching.primitive_batchers[dealt] = lambda args, _: (args[0], args[0].ndim - 1)


type Bind = Callable[..., list[Array]]
"""One operation, from its operands to its results."""


class Value(NamedTuple):
    """A variable under `vmap_last`.

    Attributes:
        array: Its numbers.
        batched: Whether they have a last axis for the batch.
        work: The operations per entry since the last array that is known to be in memory.
        total: A quick way to the sum over the batch, or None.
    """

    array: Array
    batched: bool
    work: int = 0
    total: Callable[[], Array] | None = None


class Lane(NamedTuple):
    """One member of a batch of `size`, which can see the others."""

    number: Array
    size: int

    def pool(self, x: Array) -> Array:
        """Every member's `x` in one vector, along which the members run fastest."""
        return gathered.bind(x, self.number, size=self.size).ravel()

    def share(self, pooled: Array) -> Array:
        """This member's part of such a vector."""
        chex.assert_rank(pooled, 1)
        return dealt.bind(pooled.reshape(-1, self.size), self.number)

    def borrow[T](self, tree: T, member: Array) -> T:
        """Another member's `tree`."""

        def leaf(x: Array) -> Array:
            table = gathered.bind(x, self.number, size=self.size)
            return table.at[..., member].get(mode="promise_in_bounds", wrap_negative_indices=False)

        return jax.tree.map(leaf, tree)


_MOVES = "reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "split", "rev", "neg"
_SUMS = "add", "add_any", "sub", "concatenate", "pad", "reduce_sum"
# The operands in which an operation is linear, if the others are held still.
_LINEAR = dict.fromkeys(_MOVES + _SUMS, slice(None)) | {
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
}


def total_of(value: Value, size: int) -> Array:
    """The sum over the batch of a value."""
    if not value.batched:
        return value.array * size
    return value.array.sum(-1) if value.total is None else value.total()


def lazy_totals(
    equation: JaxprEqn, bind: Bind, inputs: Sequence[Value], size: int
) -> list[Callable[[], Array] | None]:
    """For each result of an operation, a quick way to its sum over the batch, or None."""
    name, places = equation.primitive.name, range(len(inputs))
    batched, count = [i for i in places if inputs[i].batched], len(equation.outvars)
    linear: Sequence[int] = places[_LINEAR.get(name, slice(0))]
    if name in ("mul", "dot_general"):
        linear = batched[:1]
    if set(batched) <= set(linear):
        if not any(inputs[i].total for i in batched) and not _expands(equation, batched):
            return [None] * count

        @functools.cache
        def totals() -> list[Array]:
            pairs = enumerate(inputs)
            return bind(*(total_of(x, size) if i in linear else x.array for i, x in pairs))

        return [functools.partial(lambda i: totals()[i], i) for i in range(count)]
    if name == "dot_general":
        return [functools.cache(lambda: _joined(equation, bind, inputs, 0, inputs[0].array))]
    if linear and name not in ("mul", "select_n") and batched[0] == linear[1]:
        return [functools.cache(lambda: _scattered(equation, bind, inputs, linear[1], size))]
    return [None] * count


def _expands(equation: JaxprEqn, batched: list[int]) -> bool:
    return type_of(equation.outvars[0]).size > max(
        type_of(equation.invars[i]).size for i in batched
    )


def _joined(
    equation: JaxprEqn, bind: Bind, inputs: Sequence[Value], place: int, terms: Array
) -> Array:
    """The sum of what `terms` at `place` add. Its transpose reads one table for the whole batch."""

    def read(table: Array, *arrays: Array) -> Array:
        def linear(x: Array) -> Array:
            return bind(*arrays[:place], x, *arrays[place + 1 :])[0]

        return jax.vjp(linear, arrays[place])[1](table)[0]

    axes = None, *(-1 if x.batched else None for x in inputs)
    many = jax.vmap(read, axes, -1)
    kind = type_of(equation.outvars[0])
    table = jnp.zeros(kind.shape, kind.dtype)
    return jax.vjp(lambda table: many(table, *(x.array for x in inputs)), table)[1](terms)[0]


def _scattered(
    equation: JaxprEqn, bind: Bind, inputs: Sequence[Value], place: int, size: int
) -> Array:
    """For each member's own update, at its own index, to a table that all share."""
    updates, kept = inputs[place].array, jnp.asarray(size)
    if equation.primitive.name == "dynamic_update_slice":
        kept -= _joined(equation, bind, inputs, place, jnp.ones_like(updates))
    return inputs[0].array * kept + _joined(equation, bind, inputs, place, updates)
