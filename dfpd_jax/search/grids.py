"""A sweep's grid: which axes are batched, how its cells are numbered, and how they are labelled."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class Grid:
    """The cells of a sweep, numbered by the looped axes and then by the traced ones.

    Attributes:
        axes: All axes, in the user's order.
        traced: The axes of floats, as arrays.
        looped: The others, as lists.
        batched_cells: The number of cells for each setting of the looped axes.
    """

    def __init__(self, grid: Mapping[str, Any]) -> None:
        """Checks and reads the values of each parameter."""
        if not isinstance(grid, Mapping):
            raise ValueError(f"grid must map names to values, but got a {type(grid).__name__}.")
        self.axes = {name: _read_axis(name, values) for name, values in grid.items()}
        self.traced = {name: x for name, x in self.axes.items() if isinstance(x, np.ndarray)}
        self.looped = {name: x for name, x in self.axes.items() if name not in self.traced}
        self.batched_cells = math.prod(map(len, self.traced.values()))

    def settings(self) -> Iterator[dict[str, Any]]:
        """Each combination of the looped axes' values."""
        for values in itertools.product(*self.looped.values()):
            yield dict(zip(self.looped, values, strict=True))

    def parameters(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """The traced axes' values in each of the `cells`."""
        shape = 1, *map(len, self.traced.values())
        _, *places = np.unravel_index(cells % self.batched_cells, shape)
        return {name: x[i] for (name, x), i in zip(self.traced.items(), places, strict=True)}

    def labels(self) -> dict[str, np.ndarray]:
        """Each axis's values if a file can hold them, and otherwise text or positions."""
        return {name: _labels(axis) for name, axis in self.axes.items()}


def _read_axis(name: str, values: Any) -> Any:
    if name == "seed":
        raise ValueError("The grid cannot have an axis called 'seed'. Pass seeds=N instead.")
    listed = isinstance(values, list | tuple | range)
    if not (listed or getattr(values, "shape", None)) or len(values) == 0:
        raise ValueError(f"grid[{name!r}] must list one or more values, but got {values!r}.")
    if listed and not _can_stack(values):
        return list(values)
    array = np.asarray(values)
    if array.dtype.kind == "f":
        return array
    # A row that became a list would be repeated by `2 * row`, and not doubled.
    return array.tolist() if array.ndim == 1 else list(values)


def _can_stack(values: Any) -> bool:
    try:
        arrays = list(map(np.asarray, values))
    except (TypeError, ValueError):  # Random keys and ragged sequences are not NumPy's to hold.
        return False
    return all(x.dtype.kind in "iuf" and x.shape == arrays[0].shape for x in arrays)


def _labels(axis: Any) -> np.ndarray:
    if isinstance(axis, np.ndarray):
        return axis if axis.ndim == 1 else np.arange(len(axis))
    if len(set(map(type, axis))) == 1 and isinstance(axis[0], int | str):
        return np.asarray(axis)
    if all(x is None or isinstance(x, int | float | str) for x in axis):
        return np.asarray([str(x) for x in axis])
    return np.arange(len(axis))
