"""Frozen dataclasses that are pytrees, and the numbers that they hold."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


class Domain(enum.Enum):
    """Where a leaf's values live, which decides how a difference quotient may move them."""

    REAL = enum.auto()
    SENSITIVE = enum.auto()  # Real, but a change of 1% may make a stable loop unstable.
    UNIT = enum.auto()
    POSITIVE = enum.auto()
    ROWS = enum.auto()
    COVARIANCE = enum.auto()
    SETTING = enum.auto()
    INDEX = enum.auto()


def static(**options: Any) -> Any:
    """Declares a field that is part of the pytree's structure, and so is never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


def leaf(domain: Domain, **options: Any) -> Any:
    """Declares a numeric field whose values are confined to `domain`."""
    return dataclasses.field(metadata={"domain": domain}, **options)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(static, leaf))
def record(cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass and registers it as a pytree.

    Use it on your own agents, learners and problems, so that `jit`, `vmap` and `grad` reach their
    fields and a second call with new numbers is not compiled again.

    Example:
        >>> @dfpd.record
        ... class Gains:
        ...     slope: float
        >>> float(jax.grad(lambda gains: gains.slope**2)(Gains(slope=3.0)).slope)
        6.0
    """
    frozen = dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


def domains(tree: Any, inherited: Domain = Domain.REAL) -> list[Domain]:
    """The domain of each leaf of `tree`, in the order of `jax.tree.leaves`."""
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    if jax.tree_util.treedef_is_leaf(structure):
        return [inherited] * len(children)
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ()
    declared = {f".{field.name}": field.metadata.get("domain", inherited) for field in fields}
    return [
        domain
        for path, child in children
        for domain in domains(child, declared.get(jax.tree_util.keystr(path), inherited))
    ]


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is a tracer, so that its value cannot be inspected."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def as_numbers(name: str, x: Any) -> Any:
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


def axis_labels(table: Any) -> tuple[tuple[Any, ...], ...]:
    """The labels along each axis of a table from pandas or xarray. Anything else has no axes."""
    if hasattr(table, "get_index"):
        return tuple(tuple(table.get_index(dimension)) for dimension in table.dims)
    return tuple(map(tuple, table.axes)) if hasattr(table, "iloc") else ()


def float_dtype(tree: Any) -> Any:
    """The floating-point type in which to work on `tree`: that of its arrays, or the default."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)


def map_values(function: Callable[..., Any], tree: T, *others: Any) -> T:
    """Like `jax.tree.map`, but leaves alone the leaves that are declared as indices."""
    kinds = jax.tree.unflatten(jax.tree.structure(tree), domains(tree))
    return jax.tree.map(
        lambda x, kind, *rest: x if kind is Domain.INDEX else function(x, *rest),
        tree,
        kinds,
        *others,
    )


def detached(tree: T) -> T:
    """`tree` with copies of its NumPy arrays, which their owner may yet change."""
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def cast(tree: T, dtype: Any) -> T:
    """Converts every leaf of `tree` but its indices to an array of `dtype`."""
    return map_values(lambda x: jnp.asarray(x, dtype), tree)
