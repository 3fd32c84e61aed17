"""Collecting a sweep's chunks into a dataset: of every run, or of the means over seeds."""

import dataclasses
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from dfpd_jax.core.memory import host_memory
from dfpd_jax.sweeps.chunks import Chunk
from dfpd_jax.sweeps.labelling import FORMAT, Layout, distinguished

if TYPE_CHECKING:
    import xarray

MAX_RESULT_BYTES = 8 << 30


def require_room(needed: int, what: str, remedy: str) -> None:
    """Refuses results that would take too much of the host's memory."""
    limit = min(MAX_RESULT_BYTES, host_memory())
    if needed > limit:
        raise ValueError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and the limit is {limit / 2**30:.2g}. "
            f"{remedy}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outline:
    """The form of a sweep's results, in values that JSON can hold.

    Attributes:
        keep: "all" or "means".
        axes: The labels of each axis of the grid, and their dtype.
        order: The axes, in the order that numbers the cells.
        layouts: Each variable's own axes, in the order of a chunk's values.
        dtypes: Each variable's dtype.
    """

    keep: str
    axes: dict[str, tuple[list[str | float], str]]
    order: list[str]
    layouts: dict[str, Layout]
    dtypes: dict[str, str]

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes in `order`."""
        return tuple(len(self.axes[name][0]) for name in self.order)

    @property
    def cells(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    def is_flag(self, name: str) -> bool:
        """Whether a variable says that a run succeeded."""
        return name.rpartition("_")[2] == "converged" and self.dtypes[name] == "bool"

    def check_names(self, *added: str) -> None:
        """Requires a name of its own for each axis and variable, and for those to be `added`."""
        own = {axis for layout in distinguished(self.layouts).values() for axis, _ in layout}
        axes, results = self.axes.keys(), self.layouts.keys()
        if clash := axes & own:
            raise ValueError(
                f"{clash.pop()!r} names both an axis of the grid and an axis of a result. Rename "
                "the parameter."
            )
        if clash := (axes | own) & results:
            raise ValueError(
                f"{clash.pop()!r} names both an axis and a result. Rename one of them."
            )
        if clash := (axes | own | results) & {"seed", *added}:
            raise ValueError(f"This sweep needs the name {clash.pop()!r} for itself. Rename yours.")

    def zeros(self, rows: int, remedy: str, dtype: type | None = None) -> list[np.ndarray]:
        """`[rows, ...]` for each variable, in `dtype` or its own."""
        forms = [
            ((rows, *(len(labels) for _, labels in layout)), np.dtype(dtype or self.dtypes[name]))
            for name, layout in self.layouts.items()
        ]
        needed = sum(math.prod(shape) * kind.itemsize for shape, kind in forms)
        require_room(needed, "The results", f"Return fewer measures, or {remedy}.")
        return [np.zeros(*form) for form in forms]

    def dataset(
        self, variables: dict[str, tuple[np.ndarray, Layout]], seeds: int | None
    ) -> "xarray.Dataset":
        """Labels arrays that have a row for each run, or for each cell if `seeds` is None."""
        import xarray

        inner = {} if seeds is None else {"seed": np.arange(seeds)}
        coordinates = {name: np.array(*axis) for name, axis in self.axes.items()} | inner
        dimensions, shape = (*self.order, *inner), (*self.shape, *map(len, inner.values()))
        data = {}
        for name, layout in distinguished({name: x[1] for name, x in variables.items()}).items():
            x = variables[name][0]
            coordinates |= {dimension: np.asarray(labels) for dimension, labels in layout}
            data[name] = (*dimensions, *dict(layout)), x.reshape((*shape, *x.shape[1:]))
        return xarray.Dataset(data, coordinates, dict(FORMAT)).transpose(*self.axes, *inner, ...)


class EveryRun:
    """Keeps each run's results."""

    def __init__(self, outline: Outline, seeds: int) -> None:
        """Makes room for the results."""
        outline.check_names()
        self._outline, self._seeds = outline, seeds
        self._arrays = outline.zeros(outline.cells * seeds, "pass keep='means'")
        self._finished = np.zeros(outline.cells * seeds, bool)

    def condense(self, runs: Chunk) -> Chunk:
        """What is kept of a chunk that has a row for each run."""
        return runs

    def add(self, chunk: Chunk) -> None:
        """Takes a condensed chunk."""
        numbers = chunk.cells * self._seeds + chunk.firsts
        for i, x in enumerate(chunk.values):
            self._arrays[i] = _widened(self._arrays[i], x)
            self._arrays[i][numbers] = x
        self._finished[numbers] = True

    def dataset(self, *, marked: bool = False) -> "xarray.Dataset":
        """The results, with NaN for missing runs. If `marked`, "finished" shows the others."""
        outline, complete = self._outline, self._finished.all()
        variables = {}
        for (name, layout), x in zip(outline.layouts.items(), self._arrays, strict=True):
            if not complete and not outline.is_flag(name):
                x = x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)
                x[~self._finished] = np.nan
            variables[name] = x, layout
        if not marked:
            return outline.dataset(variables, self._seeds)
        variables["finished"] = self._finished, ()
        return outline.dataset(variables, self._seeds).set_coords("finished")


class Means:
    """Keeps each cell's totals, and its sums of squared distances from the mean, in float64.

    A condensed chunk has both, along the second axis of its values.
    """

    def __init__(self, outline: Outline, seeds: int) -> None:
        """Makes room for the results, which take the same for any number of `seeds`."""
        outline.check_names("seeds", *(f"{name}_error" for name in outline.layouts))
        self._outline = outline
        arrays = outline.zeros(2 * outline.cells, "use fewer cells", float)
        self._arrays = [x.reshape(outline.cells, 2, *x.shape[1:]) for x in arrays]
        self._counts = np.zeros(outline.cells, np.int64)

    def condense(self, runs: Chunk) -> Chunk:
        """What is kept of a chunk that has a row for each run."""
        follows = (np.diff(runs.cells) == 0) & (np.diff(runs.firsts) == 1)
        starts = np.flatnonzero(np.append(True, ~follows))
        values = [_pool(starts, runs.counts, x, 0) for x in runs.values]
        counts = np.add.reduceat(runs.counts, starts)
        return Chunk(runs.cells[starts], runs.firsts[starts], counts, values)

    def add(self, chunk: Chunk) -> None:
        """Takes a condensed chunk."""
        cells = np.unique(chunk.cells)
        everything = np.append(cells, chunk.cells)
        order = np.argsort(everything, kind="stable")
        starts = np.searchsorted(everything[order], cells)
        counts = np.append(self._counts[cells], chunk.counts)[order]
        for i, x in enumerate(chunk.values):
            self._arrays[i] = kept = _widened(self._arrays[i], x)
            rows = np.concatenate([kept[cells], x])[order]
            kept[cells] = _pool(starts, counts, rows[:, 0], rows[:, 1])
        self._counts[cells] = np.add.reduceat(counts, starts)

    def dataset(self, *, marked: bool = False) -> "xarray.Dataset":
        """The means and their standard errors. `marked` or not, "seeds" counts each cell's runs."""
        variables: dict[str, tuple[np.ndarray, Layout]] = {"seeds": (self._counts, ())}
        for (name, layout), x in zip(self._outline.layouts.items(), self._arrays, strict=True):
            n = _along_rows(self._counts, x[:, 0])
            with np.errstate(invalid="ignore"):
                mean, variance = x[:, 0] / n, x[:, 1].real / (n - 1)
                error = np.where(n > 1, np.sqrt(variance / n), np.nan)
            if self._outline.is_flag(name):
                variables[name] = mean == 1, layout
            else:
                variables |= {name: (mean, layout), f"{name}_error": (error, layout)}
        return self._outline.dataset(variables, None).set_coords("seeds")


KEEPERS: dict[str, type[EveryRun] | type[Means]] = {"all": EveryRun, "means": Means}


def _widened(array: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`array` in a dtype that holds `new` too, since a looped axis may change a result's dtype."""
    return array.astype(np.result_type(array, new), copy=False)


def _along_rows(column: np.ndarray, x: np.ndarray) -> np.ndarray:
    return column.reshape(-1, *(1,) * (x.ndim - 1))


@np.errstate(invalid="ignore")
def _pool(
    starts: np.ndarray, counts: np.ndarray, totals: np.ndarray, squares: np.ndarray | float
) -> np.ndarray:
    """Merges the groups of rows that begin at `starts`, and gives `[groups, 2, ...]`.

    Only distances from a mean are squared, so a large offset costs no digits. Totals are kept
    rather than means, so that an infinite result gives an infinite mean and not NaN.
    """
    totals = totals.astype(complex if np.iscomplexobj(totals) else float, copy=False)
    n = _along_rows(counts, totals)
    total = np.add.reduceat(totals, starts)
    mean = np.repeat(total / np.add.reduceat(n, starts), np.diff(starts, append=len(n)), 0)
    spread = squares + n * abs(np.where(n > 0, totals / n - mean, 0)) ** 2
    return np.stack([total, np.add.reduceat(spread, starts)], 1)
