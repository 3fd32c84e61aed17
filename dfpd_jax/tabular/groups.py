"""Rows of a learner's table that share their counts. Each keeps a copy, and all are counted."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.varying import is_varying
from dfpd_jax.tabular.tables import as_whole_numbers
from dfpd_jax.xla.operations import take
from dfpd_jax.xla.tracing import is_traced


def as_groups(groups: Table) -> Array | np.ndarray:
    """Checks a caller's groups, `[S, A]`."""
    array = as_whole_numbers("groups", groups, 2, "[state, action]")
    if is_traced(array):
        return array
    return np.unique(array, return_inverse=True)[1].astype(np.int32)


def leaders_of(groups: Array) -> Array:
    """`[S, A]`, for each row the first of its group, as `state * A + action`."""
    flat = jnp.ravel(groups)
    order = jnp.argsort(flat, stable=True)
    return order[jnp.searchsorted(flat[order], groups)].astype(jnp.int32)


def led(leaders: Array, table: Array) -> Array:
    """`table`, `[S, A, ...]`, with each row replaced by its leader's."""
    return take(table.reshape(-1, *table.shape[2:]), leaders)


def check_shared(checks: Checks, leaders: Array, **tables: Table) -> None:
    """Requires the rows of a group to be equal, in each of the `tables` that has rows."""
    for name, table in tables.items():
        table = jnp.moveaxis(table.values, 0, -1) if is_varying(table) else table

        def complain(index: tuple[int, ...], name: str = name) -> str:
            leader = divmod(int(leaders[index[:2]]), leaders.shape[1])
            return (
                f"The rows {list(leader)} and {list(index[:2])} are in one group, but differ in "
                f"their {name}, or in the transitions that they allow."
            )

        if np.ndim(table) > 1:
            checks.require(lambda a, b: a == b, complain, table, led(leaders, table))
