"""Quantities that change with time."""

import dataclasses
from collections.abc import Callable
from typing import TypeIs

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, PyTree, Shape, Table
from dfpd_jax.core.records import AxisLabels, as_numbers, axis_labels, detached, record, static


@record
class Varying:
    """A quantity that changes with time.

    Attributes:
        values: `[T, ...]`, with time running forward along the first axis.
        labels: Those of the other axes, if the table came from pandas or xarray.
    """

    values: Array | np.ndarray
    labels: AxisLabels = static(default=(), repr=False)


def varying(values: Table) -> Varying:
    """Marks an array as changing with time, which is never guessed from a shape.

    Args:
        values: `[T, ...]`. The first axis runs forward, and must equal the horizon or the number
            of steps wherever the result is used.

    Returns:
        The marked array, to pass in place of a constant one of shape `[...]`.

    Example:
        >>> dfpd.varying(np.linspace(1.0, 0.5, 200)).values.shape
        (200,)
    """
    if is_varying(values):
        return values
    labels = axis_labels(values)[1:]
    values = as_numbers("the argument of varying()", values)
    if dataclasses.is_dataclass(values):
        raise ValueError(f"varying() takes an array, such as one of a {type(values).__name__}'s.")
    if np.shape(values)[:1] in ((), (0,)):
        raise ValueError(f"varying() needs a first axis for time, but got {values!r}.")
    return Varying(values=detached(values), labels=labels)


def is_varying(x: object) -> TypeIs[Varying]:
    """Whether `x` is wrapped by `varying`."""
    return isinstance(x, Varying)


def unwrap(x: Table) -> Table:
    """The array behind `x`, with its time axis if it has one."""
    return x.values if is_varying(x) else x


def step_shape(x: Table) -> Shape:
    """The shape of `x` at one instant."""
    return tuple(np.shape(unwrap(x))[is_varying(x) :])


def durations(**trees: PyTree) -> dict[str, int]:
    """The number of steps of everything that varies in `trees`, by name."""
    if not any(map(is_varying, jax.tree.leaves(trees, is_varying))):
        return {}  # Finding the paths takes several times as long.
    return {
        name + jax.tree_util.keystr(path): len(x.values)
        for name, tree in trees.items()
        for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_varying)
        if is_varying(x)
    }


def check_durations(length: int | None, what: str, **trees: PyTree) -> None:
    """Requires everything that varies in `trees` to last `length` steps, which is the `what`."""
    for name, steps in durations(**trees).items():
        if steps != length:
            actual = f"the {what} is {length}" if length else f"no {what} was given"
            raise ValueError(f"{name} varies over {steps} steps, but {actual}. They must be equal.")


def check_horizon(horizon: int | None, steps: int) -> None:
    """Requires a rule to be stationary, or to last as many `steps` as the problem."""
    if horizon not in (None, steps):
        raise ValueError(
            f"The rule's horizon is {horizon}, but the problem has {steps} steps. "
            "They must be equal."
        )


def in_time(t: Index, steps: int | None) -> Flag:
    """Whether `t` is one of the `steps`, if they are limited."""
    return steps is None or (t >= 0) & (t < steps)


def common_duration(**trees: PyTree) -> int | None:
    """The number of steps over which anything in `trees` varies, which must be one number."""
    name, steps = next(iter(durations(**trees).items()), ("", None))
    check_durations(steps, f"length of {name}", **trees)
    return steps


def at_time[T](tree: T, t: Index) -> T:
    """Replaces everything that varies in `tree` by its value at step `t`, or at its last step."""

    def select(x: object) -> object:
        if not is_varying(x):
            return x
        return jax.lax.dynamic_index_in_dim(jnp.asarray(x.values), t, keepdims=False)

    return jax.tree.map(select, tree, is_leaf=is_varying)


def over_time[T](function: Callable[..., T], *trees: PyTree) -> Callable[[Index], T]:
    """Turns a function of one instant into one of time. It runs only once if nothing varies."""
    if durations(trees=trees):
        return lambda t: function(*at_time(trees, t))
    constant = function(*trees)
    return lambda _: constant


def tabulate(function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """Applies a function of one instant at every instant. The result varies if `trees` do."""
    steps = common_duration(trees=trees)
    if steps is None:
        return function(*trees)
    tables = jax.lax.map(over_time(function, *trees), jnp.arange(steps))
    return jax.tree.map(lambda table: Varying(values=table), tables)
