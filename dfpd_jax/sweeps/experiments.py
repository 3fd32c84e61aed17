"""Tracing an experiment on a grid, saying what it computes, and running it in chunks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from dfpd_jax.aliases import PyTree
from dfpd_jax.core.memory import capacity
from dfpd_jax.sweeps import hosts
from dfpd_jax.sweeps.chunks import Backlog, Chunk, Gaps
from dfpd_jax.sweeps.grids import Grid
from dfpd_jax.sweeps.keeping import Outline
from dfpd_jax.sweeps.labelling import Layout, Result, variables
from dfpd_jax.xla.devices import local_mesh
from dfpd_jax.xla.executables import Batched, run_all, worker_count

# A larger chunk is no quicker on a CPU.
_CPU_CHUNK_BYTES = 256 << 20
# The chunks at work take at most one part in so many of a device's memory.
_MEMORY_PARTS = 8
_CALLBACKS = frozenset({"pure_callback", "io_callback"})


class Experiment:
    """A user's function on a grid, traced for each setting of the looped axes.

    Attributes:
        outline: The form of its results.
    """

    def __init__(self, key: Array, function: Callable[..., Result], grid: Grid, keep: str) -> None:
        """Traces the first setting. Only one trace is held at a time, since it may be large."""
        self._key, self._function, self._grid, self._keep = key, function, grid, keep
        self._digests: list[str] = []
        first, layouts = self._trace(grid.setting(0))
        self._latest = 0, first
        if not layouts:
            raise ValueError("The experiment returned nothing to record.")
        self.outline = Outline(
            keep=keep,
            axes={name: (x.tolist(), x.dtype.str) for name, x in grid.labels().items()},
            order=[*grid.looped, *grid.traced],
            layouts=layouts,
            dtypes={name: first.results[name].dtype.name for name in layouts},
        )

    def _trace(self, setting: dict[str, object]) -> tuple[Batched, dict[str, Layout]]:
        layouts: dict[str, Layout] = {}

        def run(seed: Array, parameters: dict[str, Array]) -> dict[str, Array]:
            result = self._function(jax.random.fold_in(self._key, seed), **parameters, **setting)
            found = variables(result, errors=self._keep == "all")
            layouts.update({name: layout for name, (_, layout) in found.items()})
            return {name: x for name, (x, _) in found.items()}

        example = {name: axis[0] for name, axis in self._grid.traced.items()}
        return Batched(run, np.int32(0), example), layouts

    def _traced(self, number: int) -> Batched:
        if self._latest[0] != number:
            setting, expected = self._grid.setting(number), self.outline.layouts
            trace, found = self._trace(setting)
            if changed := [x for x in expected | found if found.get(x) != expected.get(x)]:
                raise ValueError(
                    "The experiment's results change their names or shapes, or their labels, at "
                    f"{setting!r:.200}: {', '.join(changed)}. Return only what all settings share, "
                    "such as score.cost, or sweep each setting by itself."
                )
            if self._digests and trace.digest()[0] != self._digests[number]:
                raise ValueError(
                    f"The experiment changes between two calls at {setting!r:.200}, so its runs "
                    "cannot be pooled. Take all random numbers from its key."
                )
            self._latest = number, trace
        return self._latest[1]

    def describe(self, *, lasting: bool) -> dict[str, object]:
        """All that decides the results, in values that JSON can hold, alike in every process.

        A `lasting` description must hold for later calls too, which a callback rules out.
        """
        found = [self._traced(number).digest() for number in range(self._grid.settings)]
        self._digests = [text for text, _ in found]
        if lasting and any(operations & _CALLBACKS for _, operations in found):
            raise ValueError(
                "An experiment that calls back into Python cannot have a store, since a change to "
                "the function that it calls would go unseen."
            )
        grid = self._grid.labels() | self._grid.traced
        return {
            "key": jax.random.key_data(self._key).tolist(),
            "precision": jax.dtypes.canonicalize_dtype(float).name,
            "keep": self._keep,
            "grid": {name: x.tolist() for name, x in grid.items()},
            "outline": dataclasses.asdict(self.outline),
            "trace": self._digests,
        }

    def run(self, gaps: Gaps, seeds: int) -> Iterator[Chunk]:
        """Computes this host's share of the missing runs, with a row for each."""
        runs = self._grid.batched_cells * seeds
        for number in range(self._grid.settings):
            backlog = gaps.within(number * runs, (number + 1) * runs)
            if backlog.size:
                yield from self._run_setting(self._traced(number), backlog, seeds)

    def _run_setting(self, trace: Batched, backlog: Backlog, seeds: int) -> Iterator[Chunk]:
        share, turn = hosts.own_share(backlog.size)
        # The size ignores what is already done, so that a resumed sweep rounds in the same way.
        mesh, runs = local_mesh(), -(-self._grid.batched_cells * seeds // jax.process_count())
        executable, size = _compile_to_fit(trace, runs, mesh)

        def cells_and_seeds(first: int) -> tuple[np.ndarray, np.ndarray]:
            own = np.minimum(np.arange(first, first + size), share - 1)
            return np.divmod(backlog.at(hosts.places(own, turn)), seeds)

        firsts = range(0, share, size)
        jobs, labels = itertools.tee(map(cells_and_seeds, firsts))
        batches = ((seed.astype(np.int32), self._grid.parameters(cell)) for cell, seed in jobs)
        results = run_all(executable, batches, mesh)
        for first, found, pair in zip(firsts, results, labels, strict=True):
            values = [found[name] for name in self.outline.layouts]
            yield Chunk(*pair, np.ones(size, np.int64), values).rows(slice(share - first))


def _compile_to_fit(
    trace: Batched, runs: int, mesh: Mesh | None
) -> tuple[Callable[..., PyTree], int]:
    """The experiment for chunks that fit the devices' memory, and the runs in such a chunk."""
    devices, workers = mesh.size if mesh else 1, worker_count(mesh)
    budget, most = capacity() // _MEMORY_PARTS, 1 << 18
    if jax.default_backend() == "cpu":
        budget = min(budget // (workers * devices), _CPU_CHUNK_BYTES)
        # Few sizes are used, so that sweeps of different lengths share their compiled code.
        most = 768 if runs < 1 << 14 else 1408 if runs < 1 << 17 else 2816
    each = min(-(-runs // (workers * devices)), most)
    executable, needed = trace.compile(each * devices, mesh)
    while needed > budget and each > 1:
        each = max(1, min(each // 2, each * budget // needed))
        executable, needed = trace.compile(each * devices, mesh)
    return executable, each * devices
