"""Arrays whose axes come in any named order."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import check_constant
from dfpd_jax.core.records import as_numbers, detached
from dfpd_jax.core.varying import varying
from dfpd_jax.tabular.naming import suggest

AXES = "time", "state", "action", "next_state"

type Order = tuple[str, ...]


def from_axes(array: Table, axes: str | Sequence[str]) -> Table:
    """Puts an array's axes into the library's order, `[time, state, action, next_state]`.

    Args:
        array: A model, a rule, a loss or any other table, with one axis for each name.
        axes: The names of its axes as they are now, in a list or separated by spaces or commas.

    Returns:
        A transposed copy, `[T, S, A, S]` without the axes that were not named. It is `varying` if
        it has an axis for time.

    Raises:
        ValueError: If a name is unknown, or the names do not fit the shape.

    Example:
        >>> dfpd.from_axes(np.zeros((3, 3, 2)), "state next_state action").shape
        (3, 2, 3)
        >>> dfpd.from_axes(np.zeros((2, 3, 50)), "action state time").values.shape
        (50, 3, 2)
    """
    check_constant("An array whose axes are named", array)
    return detached(transposed(as_numbers("the array", array), parse_order(axes)))


def transposed(array: Array | np.ndarray, order: Order) -> Table:
    """`from_axes` without a copy."""
    if not fits(np.shape(array), order):
        raise ValueError(
            f"An array of shape {np.shape(array)} cannot have the axes '{' '.join(order)}'. Each "
            "axis needs a name, and state and next_state must have one size."
        )
    ordered = array.transpose([order.index(name) for name in AXES if name in order])
    return varying(ordered) if "time" in order else ordered


def parse_order(axes: str | Sequence[str]) -> Order:
    """The names of some axes, checked."""
    text = axes if isinstance(axes, str) else " ".join(map(str, np.ravel(axes)))
    order = tuple(text.lower().replace(",", " ").split())
    for name in order:
        if name not in AXES:
            raise ValueError(f"No axis is called {name!r}. {suggest(name, AXES)}")
    if not 0 < len(set(order)) == len(order):
        raise ValueError(f"axes must name each axis once, but got {axes!r}.")
    return order


def fits(shape: tuple[int, ...], order: Order) -> bool:
    """Whether an array of `shape` can have its axes in `order`."""
    sizes = {size for name, size in zip(order, shape, strict=False) if name.endswith("state")}
    return len(shape) == len(order) and len(sizes) <= 1
