"""A sweep's grid: which axes are batched, and how its cells are numbered."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from dfpd_jax.sweeps.keeping import require_room
from dfpd_jax.sweeps.labelling import check_name, labels_of

# Tracing and compiling so many would take hours.
_MOST_SETTINGS = 10**6
# The share of its distance from 0 or from 1 that a batched number may lose by rounding.
_MOST_LOST = 0.01
# A number this near 1 is taken for 1 with a rounding error, as a running sum leaves it.
_NOISE = 1e-14

type Values = Any
"""One parameter's values as a caller gives them: a list, a tuple, a range or any kind of array."""


class Grid:
    """The cells of a sweep, numbered by the looped axes and then by the traced ones.

    Attributes:
        axes: All axes, in the user's order.
        traced: The axes of floats, as arrays.
        looped: The others, as sequences.
        batched_cells: The number of cells for each setting of the looped axes.
        settings: The number of such settings.
    """

    def __init__(self, grid: Mapping[str, Values]) -> None:
        """Checks and reads the values of each parameter."""
        if not isinstance(grid, Mapping):
            raise ValueError(f"grid must map names to values, but got a {type(grid).__name__}.")
        cells = math.prod(_length(name, values) for name, values in grid.items())
        require_room(cells, f"Even one byte for each of {cells:,} cells", "Use fewer cells.")
        self.axes = {name: _read_axis(values) for name, values in grid.items()}
        self.traced = {name: x for name, x in self.axes.items() if isinstance(x, np.ndarray)}
        self.looped = {name: x for name, x in self.axes.items() if name not in self.traced}
        self.batched_cells = math.prod(map(len, self.traced.values()))
        self.settings = cells // self.batched_cells
        if self.settings > _MOST_SETTINGS:
            raise ValueError(
                f"The axes {list(self.looped)} are looped over, so the experiment would be "
                f"compiled {self.settings:,} times, and the limit is {_MOST_SETTINGS:,}. Give "
                "numbers as floats, which are batched."
            )

    def setting(self, number: int) -> dict[str, object]:
        """One combination of the looped axes' values."""
        return _values_at(self.looped, number)

    def parameters(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """The traced axes' values in each of the `cells`."""
        return _values_at(self.traced, cells % self.batched_cells)

    def labels(self) -> dict[str, np.ndarray]:
        """Each axis's values if a file can hold them, and otherwise text or positions."""
        return {name: labels_of(axis) for name, axis in self.axes.items()}


def _values_at(axes: Mapping[str, Values], numbers: int | np.ndarray) -> dict[str, Values]:
    _, *places = np.unravel_index(numbers, (1, *map(len, axes.values())))
    return {name: x[i] for (name, x), i in zip(axes.items(), places, strict=True)}


def _length(name: str, values: Values) -> int:
    check_name("An axis", name)
    if name == "seed":
        raise ValueError("The grid cannot have an axis called 'seed'. Pass seeds=N instead.")
    if isinstance(values, range) and values:
        return values.index(values[-1]) + 1  # `len` would overflow.
    listed = isinstance(values, list | tuple | range)
    if not (listed or getattr(values, "shape", None)) or len(values) == 0:
        raise ValueError(f"grid[{name!r}] must list one or more values, but got {values!r}.")
    return len(values)


def _read_axis(values: Values) -> np.ndarray | Sequence[object]:
    if isinstance(values, range):
        return values
    if (array := _stacked(values)) is None:
        return list(values)
    if array.dtype.kind == "f" and _survives_rounding(array):
        return array
    # A row that became a list would be repeated by `2 * row`, and not doubled.
    return array.tolist() if array.ndim == 1 else list(values)


def _stacked(values: Values) -> np.ndarray | None:
    """The values as one array, if they are plain numbers, or arrays of them with one shape."""
    listed = isinstance(values, list | tuple)
    try:
        arrays = list(map(np.asarray, values if listed else [values]))
    except TypeError, ValueError:  # Random keys and ragged sequences are not NumPy's to hold.
        return None
    plain = all(x.dtype.kind in "iuf" and x.shape == arrays[0].shape for x in arrays)
    if not plain or (listed and any(isinstance(x, enum.Enum) for x in values)):
        return None
    return np.asarray(values)


@np.errstate(all="ignore")
def _survives_rounding(given: np.ndarray) -> bool:
    """Whether JAX's precision keeps the values apart from 0, 1, infinity and each other.

    If not, the experiment must get them as they are: a discount of 1 - 1e-8 is 1 in float32.
    """
    dtype = jax.dtypes.canonicalize_dtype(given.dtype)
    if dtype == given.dtype:
        return True
    held = given.astype(dtype)
    held[abs(held) < np.finfo(dtype).tiny] = 0  # XLA does this too.
    from_one = np.where(abs(1 - given) < _NOISE, 1, abs(1 - given))
    lost = abs(held - given) > _MOST_LOST * np.minimum(abs(given), from_one)
    return not lost.any() and len(np.unique(held, axis=0)) == len(np.unique(given, axis=0))
