"""Tables of probabilities: their shapes, their checks and their normalisation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Flag, Index, Table
from dfpd_jax.core.checks import Checks, check_constant, check_shape
from dfpd_jax.core.precision import floored, shortfall
from dfpd_jax.core.records import as_numbers, map_values
from dfpd_jax.core.varying import is_varying, step_shape, unwrap
from dfpd_jax.tabular.transitions import Transitions, entries, is_sparse
from dfpd_jax.xla.reductions import row_sum
from dfpd_jax.xla.tracing import is_traced

# Published tables are rounded to two or three places.
ROW_SLACK = 0.0101

# Float32 data can lose this much from a row.
_LEAST_SHORTFALL = 5e-6
# Where the digits of a rounded number may end: in a printed table, or in a float of 16 bits.
_PLACES = np.append(10.0 ** -np.arange(1, 7), 2.0 ** -np.arange(7, 17))

MODEL_AXES = "[state, action, next_state]"

type _Array = Array | np.ndarray


def model_size(name: str, model: Transitions) -> tuple[int, int]:
    """The numbers of states and actions of an `[S, A, S]` table."""
    shape = step_shape(model)
    if len(shape) == 3 and shape[0] == shape[2] and 0 not in shape:
        return shape[0], shape[1]
    hint = ""
    if len(shape) == 4 and not is_varying(model):
        hint = " If its first axis is time, wrap it in dfpd.varying()."
    elif len(shape) == 3 and shape[1] == shape[2]:
        hint = " Its axis order looks like [action, state, next_state]: use transpose(1, 0, 2)."
    elif len(shape) == 3 and shape[0] == shape[1]:
        hint = (
            " If its axis order is [state, next_state, action], use transpose(0, 2, 1);"
            " if [next_state, state, action], transpose(1, 2, 0)."
        )
    raise ValueError(f"{name} has shape {shape} at each step, but must be {MODEL_AXES}.{hint}")


def check_model_shape(name: str, model: Transitions, size: tuple[int, int]) -> None:
    """Requires an `[S, A, S]` table for `size` = (S, A)."""
    model_size(name, model)
    check_shape(name, model, (*size, size[0]), meaning=MODEL_AXES)


def as_whole_numbers(name: str, x: Table, rank: int, axes: str) -> Table:
    """Requires a constant table of whole numbers, with `rank` axes of which none is empty."""
    check_constant(name, x)
    array = as_numbers(name, x)
    if np.ndim(array) != rank or 0 in np.shape(array):
        raise ValueError(f"{name} has shape {np.shape(array)}, but must be {axes}.")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be whole numbers, but has the type {array.dtype}.")
    return array


def check_successors(checks: Checks, name: str, successors: _Array) -> None:
    """Requires the entries of `[S, A, K]` to be states."""
    states = len(successors)
    must = f"lie between 0 and {states - 1}, since the first axis is the state, numbered from 0"
    checks.entries(name, successors, lambda a: (a >= 0) & (a < states), must)


def check_rows(checks: Checks, name: str, table: Table, *, may_be_empty: Flag = False) -> None:
    """Requires each row to be a distribution, or all zeros where `may_be_empty`."""
    if table is None:
        return
    if is_sparse(table):
        check_successors(checks, f"{name}'s successors", table.successors)
        table = table.probabilities
    checks.entries(name, table, lambda a: a >= 0, "be a probability")
    array = unwrap(table)

    def test(rows: _Array, excused: _Array) -> Flag:
        sums = sum_rows(rows)
        # Either of the two may have a time axis.
        sums, excused = (
            sums[(None,) * (excused.ndim - sums.ndim)],
            excused[(None,) * (sums.ndim - excused.ndim)],
        )
        return (abs(sums - 1) <= ROW_SLACK) | ((sums == 0) & excused)

    def complain(index: tuple[int, ...]) -> str:
        rows, varies = np.asarray(array), is_varying(table)
        index = index[len(index) - rows.ndim + 1 :]
        axes = ("step", "state", "action")[not varies :]
        place = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index, strict=False))
        mass, hint = rows[index].sum(), ""
        if rows.ndim > 1 + varies and np.all(abs(rows.sum(int(varies)) - 1) <= ROW_SLACK):
            order = "[next_state, action, state]" if len(index) > 1 + varies else "[action, state]"
            hint = f" Its first axis sums to 1, so its axis order may be {order}: transpose it."
        elif mass == 0 and len(index) > 1 + varies:
            hint = (
                " A row may be empty only in a terminal state, or for an action that the ideal"
                " forbids by a zero in its rule or an infinite loss."
            )
        return f"{name}{f' at {place}' if place else ''} sums to {mass:g}, not to 1.{hint}"

    checks.require(test, complain, array, may_be_empty)


def check_undiscounted(checks: Checks, name: str, model: Transitions, unused: Flag = False) -> None:
    """Refuses a model whose rows fall short of 1 alike, by more than rounding can explain.

    That is a discount folded into the model, which scaling the rows would silently undo. A few rows
    may be whole, as those of absorbing states often are.
    """
    rows = unwrap(entries(model))
    unused = np.broadcast_to(unused, rows.shape[:-1])

    def test(rows: Table) -> Flag:
        xp = jnp if is_traced(rows) else np
        sums = sum_rows(rows)
        used = (sums != 0) & ~unused
        off = used & (abs(sums - 1) > _LEAST_SHORTFALL)
        short, widest = 1 - xp.where(off, sums, 0).max(), 1 - xp.where(off, sums, 1).min()
        alike = (2 * off.sum() > used.sum()) & (short > 0) & (widest < 1.125 * short)

        def refine(i: Index, last_places: _Array) -> _Array:
            place = xp.asarray(_PLACES, last_places.dtype)[i]
            ends_there = abs(rows - place * xp.round(rows / place)) < 2e-7 * rows
            return xp.where(ends_there, xp.maximum(last_places, place), last_places)

        def explained() -> Flag:
            places = xp.zeros(rows.shape, xp.result_type(rows.dtype, np.float32))
            if xp is np:
                places = functools.reduce(lambda x, i: refine(i, x), range(len(_PLACES)), places)
            else:  # Under vmap both branches are taken, and then this loop is empty.
                places = jax.lax.fori_loop(0, alike * len(_PLACES), refine, places)
            return (~off | (sum_rows(places) > 1.01 * short)).all()

        if xp is np:
            return not alike or explained()
        return jax.lax.cond(alike, explained, lambda: jnp.array(True))

    def complain(_: tuple[int, ...]) -> str:
        sums = np.asarray(rows).sum(-1)[~unused]
        factor = np.median(sums[sums > 0])
        return (
            f"The rows of {name} sum to {factor:.6g}, which rounding does not explain. If that is "
            f"a discount, divide it out and pass gamma={factor:.6g}."
        )

    checks.require(test, complain, jax.lax.stop_gradient(rows) if is_traced(rows) else rows)


def sum_rows(rows: Table) -> Table:
    """The sums along the last axis, by NumPy for NumPy's arrays."""
    return row_sum(rows) if is_traced(rows) and rows.dtype.kind == "f" else rows.sum(-1)


def marked_states(indices: tuple[int, ...], states: int) -> np.ndarray:
    """`[S]`, true at `indices`."""
    marks = np.zeros(states, bool)
    marks[list(indices)] = True
    return marks


def normalise(table: Table) -> Table:
    """Scales each row to sum to 1, and leaves empty rows empty. `table` may be varying or None."""

    def scale(rows: Table) -> Table:
        sums = sum_rows(rows)[..., None]
        return rows * (1 / (sums + (sums == 0)))

    return map_values(scale, table)


def stored(table: Table, dtype: DTypeLike = float) -> Table:
    """A checked table as records keep it. A traced one is checked and normalised when used."""
    if is_traced(table) or is_sparse(table):
        return table
    rows, dtype = normalise(jax.tree.map(np.asarray, table)), jnp.result_type(dtype)
    return jax.tree.map(lambda x: jnp.array(floored(x, dtype)), rows)


def excess(table: Table, dtype: DTypeLike) -> Table:
    """How far `stored` raises the logarithms of a table, or None if it raises none."""
    lost = None if is_traced(table) else shortfall(normalise(np.asarray(unwrap(table))), dtype)
    return None if lost is None else jax.tree.map(lambda _: lost, table)
