"""Matching tables by the names of their states and actions, and never by position alone."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.aliases import Table
from dfpd_jax.core import display
from dfpd_jax.core.records import AxisLabels, axis_labels
from dfpd_jax.core.varying import Varying, is_varying, step_shape
from dfpd_jax.tabular.transitions import is_sparse

_KINDS = "state", "action", "state"


class Names(NamedTuple):
    """The names of the states and of the actions, in order. Either is None if there are none."""

    states: tuple[str, ...] | None = None
    actions: tuple[str, ...] | None = None

    def filled(self, other: Names) -> Names:
        """These names, and `other`'s where there are none."""
        return Names(self.states or other.states, self.actions or other.actions)


NO_NAMES = Names()


def as_names(states: Iterable[object] | None, actions: Iterable[object] | None) -> Names:
    """Labels as text."""
    return Names(*(None if x is None else tuple(map(str, x)) for x in (states, actions)))


def names_of(x: object) -> Names:
    """The names that a record holds, or that label a table from pandas or xarray."""
    if labels := _labels(x):
        return as_names(*(None if _counts(axis) else axis for axis in (*labels, ())[:2]))
    return as_names(getattr(x, "state_names", None), getattr(x, "action_names", None))


def _labels(table: Table) -> AxisLabels:
    return table.labels if is_varying(table) else axis_labels(table)


def _counts(labels: tuple[Hashable, ...]) -> bool:
    """Whether labels are the numbers from 0, in any order. Those are places, and not names."""
    return {*labels} == {*range(len(labels))}


def places(
    what: str, kind: str, own: tuple[str, ...] | None, wanted: tuple[str, ...] | None
) -> np.ndarray | None:
    """Where each `wanted` name is among `own`, or None if nothing has to move."""
    if own is None or wanted is None or own == wanted:
        return None
    if len(own) == len(wanted):
        own, wanted = _as_numerals(own, wanted), _as_numerals(wanted, own)
    if own == wanted:
        return None
    if sorted(own) != sorted(wanted):
        missing = sorted({*wanted} - {*own})
        fault = f"lacks {display.names(missing)}"
        if not missing:
            fault = f"has {display.names(sorted({*own} - {*wanted}) or own)} besides"
        raise ValueError(f"The {kind}s should be {display.names(wanted)}, but {what} {fault}.")
    numbers = {name: number for number, name in enumerate(own)}
    return np.array([numbers[name] for name in wanted])


def _as_numerals(names: tuple[str, ...], others: tuple[str, ...]) -> tuple[str, ...]:
    """Beside words, the names 0, 1, 2 and so on are places. A log of numbers has such names."""
    numerals = tuple(map(str, range(len(names))))
    return numerals if {*others} == {*numerals} and not all(map(str.isdigit, names)) else names


def reordered(what: str, table: Table, own: Names, wanted: Names) -> Table:
    """A table `[S]`, `[S, A]` or `[S, A, S]`, which may be varying or sparse, in `wanted` order."""
    states, actions = (places(what, *x) for x in zip(_KINDS, own, wanted, strict=False))
    if table is None or not is_sparse(table):
        return _moved(table, [states, actions, states])
    table = _moved(table, [states, actions])
    if states is None:
        return table
    return dataclasses.replace(table, successors=jnp.int32(np.argsort(states))[table.successors])


def _moved(table: Table, orders: list[np.ndarray | None]) -> Table:
    rank = 0 if table is None else len(step_shape(table))
    for axis, order in enumerate(orders[:rank]):
        if order is not None:
            table = jax.tree.map(lambda x, i=order, at=axis - rank: x.take(i, at), table)
    return table


def by_labels(what: str, table: Table, wanted: Names) -> Table:
    """A table from pandas or xarray as an array in the `wanted` order. Anything else as it is."""
    labels = _labels(table)
    if not labels or len(labels) > len(_KINDS):
        return table
    wanted = wanted.filled(names_of(table))
    orders: list[np.ndarray | None] = []
    for kind, own, names in zip(_KINDS, labels, (*wanted, wanted.states), strict=False):
        if own == tuple(range(len(own))):  # Next states that have no labels are as the states.
            orders.append(orders[0] if len(orders) == 2 else None)
        else:
            numerals = tuple(map(str, range(len(own))))
            names = names or (numerals if _counts(own) else None)
            orders.append(places(what, kind, tuple(map(str, own)), names))
    return _moved(Varying(values=table.values) if is_varying(table) else np.asarray(table), orders)


def require_order(what: str, own: Names, wanted: Names, remedy: str) -> None:
    """Refuses what cannot be put in order, since it also holds tables that go by position."""
    for kind, mine, theirs in zip(_KINDS, own, wanted, strict=False):
        if places(what, kind, mine, theirs) is not None:
            raise ValueError(
                f"The {kind}s are in the order {display.names(theirs or ())}, but {what} has them "
                f"as {display.names(mine or ())}. {remedy}"
            )
