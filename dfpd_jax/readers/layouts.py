"""The order of the axes of a file's tables: named, or else the only one that the numbers allow."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from dfpd_jax.aliases import Model, Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.records import as_numbers
from dfpd_jax.core.varying import step_shape
from dfpd_jax.readers.axes import AXES, Order, fits, parse_order, transposed
from dfpd_jax.readers.variables import Matrix, Variable
from dfpd_jax.tabular.sparse import sparse_model
from dfpd_jax.tabular.tables import ROW_SLACK, check_rows

_TRANSITION = AXES[1:]
_PAIRS = ("state", "action"), ("action", "state")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one file's tables are laid out. A list of matrices has one for each action.

    Attributes:
        order: The axes of the model, which every table by transition shares.
        pair: The axes of the tables by state and action, if they were named.
        clipped: Whether the model has a time axis, and has lost the last axis of its one action.
    """

    order: Order
    pair: Order | None = None
    clipped: bool = False

    def transitions(self, name: str, table: Variable) -> Table:
        """A table by transition as `[S, A, S]`, which is varying if it has an axis for time."""
        timeless = tuple(axis for axis in self.order if axis != "time")
        if isinstance(table, list):
            return np.stack([_dense(x) for x in self.matrices(name, table)], axis=1)
        table = real(name, table)
        table = table[..., None] if self.clipped and table.ndim == 3 else table
        order = timeless if table.ndim == 3 else self.order
        if not fits(table.shape, order):
            raise ValueError(f"{name} has shape {table.shape}, which is not '{' '.join(order)}'.")
        return transposed(table, order)

    def model(self, name: str, table: Variable) -> Model:
        """Like `transitions`, but a list of sparse matrices stays sparse."""
        if is_sparse(table):
            return sparse_model(self.matrices(name, table))
        return self.transitions(name, table)

    def matrices(self, name: str, table: Variable) -> list[Matrix]:
        """A table by transition as one matrix `[S, S]` for each action."""
        if not isinstance(table, list):
            return list(np.moveaxis(self.transitions(name, table), 1, 0))
        forward = self.order.index("state") < self.order.index("next_state")
        return [x if forward else x.T for x in _cells(name, table)]

    def pairs(self, name: str, table: Variable, size: tuple[int, int]) -> np.ndarray:
        """A table by state and action as `[S, A]`, for `size` = (S, A)."""
        table = real(name, table)
        if size[1] == 1 and is_by_state(table, size):
            return table.reshape(size)
        orders = [self.pair] if self.pair else list(_PAIRS)
        readings = [transposed(table, order) for order in orders] if table.ndim == 2 else []
        readings = [x for x in readings if x.shape == size]
        if not readings:
            raise ValueError(
                f"{name} has shape {table.shape}, but the model has {size[0]} states and "
                f"{size[1]} actions, so it cannot be '{' '.join(orders[0])}'."
            )
        # Where the model has the action first, some conventions give the table the state first.
        conventional = self.order.index("state") < self.order.index("action")
        if not conventional and not np.array_equal(readings[0], readings[-1], equal_nan=True):
            raise ValueError(
                f"{name} is square, so its axis order is ambiguous. Name it after the model's: "
                + " or ".join(f"axes='{' '.join(self.order)}; {' '.join(x)}'" for x in _PAIRS)
                + "."
            )
        return readings[0]

    def loss(
        self, name: str, table: Variable, model: Variable | None, size: tuple[int, int]
    ) -> Table:
        """A loss or a reward, by state, by state and action or by transition.

        One by transition needs the file's variable `model`, and is averaged over a sparse one.
        """
        if is_by_state(table, size):
            return real(name, table).reshape(-1, 1).repeat(size[1], 1)
        if not isinstance(table, list) and size[1] == 1 and table.shape == (size[0], size[0]):
            table = [table]
        if model is None or (not isinstance(table, list) and table.ndim <= 2):
            return self.pairs(name, table, size)
        if not is_sparse(model):
            losses = self.transitions(name, table)
            _require_size(name, step_shape(losses), size)
            return losses
        matrices = self.matrices(name, table)
        _require_size(name, (matrices[0].shape[0], len(matrices)), size)
        return np.stack(
            list(map(_row_means, self.matrices("model", model), matrices, strict=True)), axis=1
        )


def find_layout(
    model: Variable | None, axes: str | Sequence[str] | None, others: Iterable[Variable] = ()
) -> Layout:
    """The layout that `axes` names, or without them the only one in which `model` is a model.

    A choice between layouts is no choice if `model` and the `others` read the same in each.
    """
    if axes is None:
        return Layout(_deduce(model, others))
    first, *rest = map(parse_order, axes.split(";") if isinstance(axes, str) else [axes])
    if not set(first) >= set(_TRANSITION) or rest not in ([], *([pair] for pair in _PAIRS)):
        raise ValueError(
            f"axes is {axes!r}, but must put state, action and next_state in the model's order. "
            "After a semicolon it may give the order of the tables by state and action."
        )
    clipped = first[3:] == ("action",) and getattr(model, "ndim", 0) == 3
    return Layout(first, rest[0] if rest else None, clipped)


def is_by_state(table: Variable, size: tuple[int, int]) -> bool:
    """Whether a variable is one row or column, with an entry for each state."""
    return getattr(table, "shape", None) in ((size[0],), (size[0], 1), (1, size[0]))


def real(name: str, x: Variable) -> np.ndarray:
    """A variable as a dense array of floats, which can be negated without wrapping round."""
    array = as_numbers(name, _dense(x))
    return array if array.dtype.kind == "f" else array.astype(float)


def is_sparse(table: Variable) -> bool:
    """Whether `table` is a list that holds sparse matrices."""
    return isinstance(table, list) and any(hasattr(x, "toarray") for x in table)


def _deduce(model: Variable, others: Iterable[Variable]) -> Order:
    """The only order in which the rows sum to 1."""
    sums: dict[Order, np.ndarray]
    if isinstance(model, list):
        cells = _cells("model", model)
        sums = {
            order: np.column_stack([x.sum(order.index("next_state")) for x in cells])
            for order in (("state", "next_state", "action"), ("next_state", "state", "action"))
        }
    else:
        model = real("model", model)
        orders = [x for x in itertools.permutations(_TRANSITION) if fits(model.shape, x)]
        if not orders:
            raise ValueError(
                f"model has shape {model.shape}, but needs two axes for states and one for "
                "actions. If it also has one for time, name them all in axes."
            )
        sums = {order: transposed(model, order).sum(-1) for order in orders}
    faults = {order: (~(abs(x - 1) <= ROW_SLACK) & (x != 0)).sum() for order, x in sums.items()}
    possible = [order for order, count in faults.items() if count == 0]
    if len(possible) > 1 and not _alike(possible, [model, *others]):
        choices = " or ".join(f"'{' '.join(order)}'" for order in possible)
        raise ValueError(
            f"The model's axis order is ambiguous: it could be {choices}. Name it "
            "in axes, as an argument or as a variable of the file."
        )
    best = min(faults, key=faults.__getitem__)
    if faults[best]:
        # Rows that share one sum are in the right order, and `problem` will name the discount.
        for order, x in sums.items():
            if x.any() and np.ptp(x[x != 0]) <= ROW_SLACK and x.max() < 1:
                return order
        name = f"In no axis order is model a table of probabilities. As '{' '.join(best)}', its row"
        check_rows(Checks(), name, np.asarray(sums[best])[..., None], may_be_empty=True)
    return best


def _alike(orders: list[Order], tables: list[Variable]) -> bool:
    """Whether the tables by transition, such as symmetric ones, read the same in all `orders`."""
    for table in tables:
        square = not isinstance(table, list) and fits(table.shape, ("state", "next_state"))
        if square or isinstance(table, list) or table.ndim == 3:
            table = [table] if square else table
            readings = (Layout(order).matrices("a table", table) for order in orders)
            if any(
                (first != x).sum() for first, *rest in zip(*readings, strict=True) for x in rest
            ):
                return False
    return True


def _cells(name: str, cells: list[Matrix]) -> list[Matrix]:
    from scipy.sparse import csr_array

    shapes = {x.shape for x in cells}
    if len(shapes) != 1 or not fits(cells[0].shape, ("state", "next_state")):
        raise ValueError(
            f"{name} must hold one square matrix for each action, but its cells have shapes "
            f"{sorted(shapes)}."
        )
    if is_sparse(cells):
        return [1.0 * csr_array(x) for x in cells]
    return [real(name, x) for x in cells]


def _dense(x: Variable) -> Table:
    return x.toarray() if hasattr(x, "toarray") else x


def _require_size(name: str, shape: tuple[int, ...], size: tuple[int, int]) -> None:
    if shape[:2] != size:
        raise ValueError(
            f"{name} is for {shape[0]} states and {shape[1]} actions, but the model has "
            f"{size[0]} and {size[1]}."
        )


def _row_means(chances: Matrix, values: Matrix) -> np.ndarray:
    """`[S]`, the mean of each row of `values` under a sparse matrix of `chances`."""
    rows, columns = chances.nonzero()
    shares = chances[rows, columns] / chances.sum(1)[rows]
    return np.bincount(rows, shares * values[rows, columns], chances.shape[0])
