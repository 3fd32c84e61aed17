"""Frozen dataclasses that are pytrees, and the numbers that they hold."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dfpd_jax.aliases import Flag, PyTree, Table
from dfpd_jax.xla.tracing import is_traced

type Declaration = Any
"""A field's options. They stand where its default would, so they must pass for any type."""

type AxisLabels = tuple[tuple[Hashable, ...], ...]
"""The labels along each axis of a table."""


def static(*, default: object = dataclasses.MISSING, repr: bool = True) -> Declaration:
    """Declares a field that is part of the pytree's structure, and so is never traced."""
    return dataclasses.field(default=default, repr=repr, metadata={"static": True})


def indices(*, default: object = dataclasses.MISSING) -> Declaration:
    """Declares a field of whole numbers, which `map_values` leaves alone."""
    return dataclasses.field(default=default, metadata={"indices": True})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(static, indices))
def record[T](cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass and registers it as a pytree.

    Use it on your own agents, learners and problems, so that `jit`, `vmap` and `grad` reach their
    fields and a second call with new numbers is not compiled again.

    Args:
        cls: A class whose fields are annotated.

    Returns:
        The class.

    Example:
        >>> @dfpd.record
        ... class Gains:
        ...     slope: float
        >>> float(jax.grad(lambda gains: gains.slope**2)(Gains(slope=3.0)).slope)
        6.0
    """
    frozen = dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


def are_indices(tree: PyTree) -> list[bool]:
    """Whether each leaf of `tree` is declared as `indices`, in the order of `jax.tree.leaves`."""
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    if jax.tree_util.treedef_is_leaf(structure):
        return [False] * len(children)
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    declared = {f".{field.name}" for field in fields if field.metadata.get("indices")}
    return [
        flag or jax.tree_util.keystr(path) in declared
        for path, child in children
        for flag in are_indices(child)
    ]


def as_numbers(name: str, x: Table) -> Table:
    """Turns lists and array-likes into arrays. Python numbers stay weakly typed."""
    if isinstance(x, jax.Array) or dataclasses.is_dataclass(x):
        return x
    if type(x) in (int, float):
        return float(x)
    if is_traced(x):
        return jnp.asarray(x)
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but got {x!r:.80}.")
    return array


def axis_labels(table: Table) -> AxisLabels:
    """The labels along each axis of a table from pandas or xarray. Anything else has no axes."""
    if hasattr(table, "get_index"):
        return tuple(tuple(table.get_index(dimension)) for dimension in table.dims)
    return tuple(map(tuple, table.axes)) if hasattr(table, "iloc") else ()


def map_values[T](function: Callable[..., object], tree: T, *others: PyTree) -> T:
    """Like `jax.tree.map`, but leaves alone the leaves that are declared as indices."""
    flags = jax.tree.unflatten(jax.tree.structure(tree), are_indices(tree))
    return jax.tree.map(
        lambda x, flag, *rest: x if flag else function(x, *rest), tree, flags, *others
    )


def either[T](first: Flag, a: T, b: T) -> T:
    """`a` if `first`, and otherwise `b`, for a flag that may be traced."""
    return jax.tree.map(lambda x, y: jnp.where(first, x, y), a, b)


def when[T](flag: Flag, function: Callable[[], T], default: T) -> T:
    """`function()` if `flag`, and otherwise `default`, with no work or derivative for the other."""
    # A concrete `cond` would be compiled at each step of a live loop.
    if is_traced(flag):
        return jax.lax.cond(flag, function, lambda: default)
    return function() if flag else default


def detached[T](tree: T) -> T:
    """`tree` with copies of its NumPy arrays, which their owner may yet change."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Converts every leaf of `tree` but its indices to an array of `dtype`."""
    return map_values(lambda x: jnp.asarray(x, dtype), tree)
