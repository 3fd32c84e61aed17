"""The record of a tuning, as a dataset that can be saved."""

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from dfpd_jax.aliases import PyTree
from dfpd_jax.loop.scores import Score
from dfpd_jax.sweeps.labelling import FORMAT, Layout, check_name, distinguished, variables
from dfpd_jax.tuning.coordinates import Space
from dfpd_jax.tuning.objectives import Point
from dfpd_jax.tuning.parameters import Path, spell

if TYPE_CHECKING:
    import xarray

# A parameter with more numbers is kept only at steps 0, 1, 2, 4, 8 and so on, and at the end.
_MOST_ENTRIES = 1000
_AXES = "attempt", "step", "snapshot"


class History:
    """Every attempt's parameters, objective and extra values, by step."""

    def __init__(self, space: Space, starts: int, aux: PyTree) -> None:
        """Refuses names that could not be saved. `aux` has the shapes of the extra values."""
        self._space, self._starts = space, starts
        entries: dict[str, int] = collections.Counter()
        for path, x in zip(space.paths, space.first, strict=True):
            check_name("A parameter", path[0])
            entries[path[0]] += x.size
        self._names = list(map(_joined, space.paths))
        self._large = {_joined(x) for x in space.paths if entries[x[0]] > _MOST_ENTRIES}
        extras = _extras(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), aux))
        found = [
            *(
                variables({x: y}, errors=False)
                for x, y in zip(self._names, space.first, strict=True)
            ),
            *extras,
        ]
        named = [(name, layout) for part in found for name, (_, layout) in part.items()]
        shared: Layout = tuple((axis, (None,)) for axis in _AXES)
        self._layouts = distinguished({"": shared} | dict(named))
        axes = {axis for layout in self._layouts.values() for axis, _ in layout}
        uses = collections.Counter(["objective", *axes, *(name for name, _ in named)])
        if clash := [name for name, count in uses.items() if count > 1]:
            raise ValueError(
                f"A parameter or an extra value cannot be called {clash[0]!r}, which the history "
                "uses for something else."
            )
        self._layouts["objective"] = ()
        self._latest = [np.zeros((starts, *x.shape), x.dtype) for x in space.first]
        self._rows: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._snapshots: list[int] = []

    def record(
        self,
        attempts: np.ndarray,
        points: Point,
        values: np.ndarray,
        aux: PyTree,
        *,
        last: bool = False,
    ) -> None:
        """Adds a step. Other `attempts` keep their parameters, and have NaN for the rest."""
        step = len(self._rows["objective"])
        snapshot = last or step.bit_count() <= 1
        self._snapshots += [step] * snapshot
        found = self._space.values(points, np)
        for name, latest, x in zip(self._names, self._latest, found, strict=True):
            latest[attempts] = x
            if snapshot or name not in self._large:
                self._rows[name].append(latest.copy())
        extras = {name: x for part in _extras(aux) for name, (x, _) in part.items()}
        for name, x in {"objective": values, **extras}.items():
            row = np.full((self._starts, *x.shape[1:]), np.nan, np.promote_types(x.dtype, "f"))
            row[attempts] = x
            self._rows[name].append(row)

    def dataset(self) -> "xarray.Dataset":
        """All that has been recorded."""
        import xarray

        labels: dict[str, ArrayLike] = {"step": np.arange(len(self._rows["objective"]))}
        labels |= {"snapshot": self._snapshots} if self._large else {}
        data = {}
        for name, rows in self._rows.items():
            own = dict(self._layouts[name])
            labels |= {axis: list(x) for axis, x in own.items() if x != tuple(range(len(x)))}
            along = "snapshot" if name in self._large else "step"
            data[name] = ("attempt", along, *own), np.stack(rows, 1)
        return xarray.Dataset(data, labels, dict(FORMAT))


def _extras(aux: PyTree) -> list[dict[str, tuple[np.ndarray, Layout]]]:
    """The named arrays in each score or array of the extra values."""
    tree = aux if isinstance(aux, Mapping) else {"aux": aux}
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, Score))
    return [variables({_joined(spell(path)): x}, errors=False) for path, x in leaves]


def _joined(path: Path) -> str:
    """A leaf's name in a file. Libraries of networks put slashes in their keys."""
    return "".join(x if x.isprintable() and x != "/" else "_" for x in "_".join(path))
