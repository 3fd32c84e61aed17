"""The unit in which a sweep's results are passed on, and the account of what is still to do.

A run's number is `cell * seeds + seed`. A chunk names cells and seeds instead, so that it stays
valid when a sweep is given more seeds.
"""

import io
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np


class Chunk(NamedTuple):
    """`N` rows, each of which stands for one or more consecutive seeds of one cell.

    Attributes:
        cells: `[N]`.
        firsts: `[N]`, each row's first seed.
        counts: `[N]`, its number of seeds.
        values: `[N, ...]` for each variable.
    """

    cells: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    values: list[np.ndarray]

    def rows(self, index: np.ndarray | slice) -> Chunk:
        """Some of the rows."""
        return jax.tree.map(lambda x: x[index], self)


def encode(chunks: Sequence[Chunk]) -> bytes:
    """The rows of all `chunks` as the contents of a .npz file."""
    joined = jax.tree.leaves(jax.tree.map(lambda *x: np.concatenate(x), *chunks))
    file = io.BytesIO()
    np.savez(file, *joined)
    return file.getvalue()


def decode(data: bytes) -> Chunk:
    """The chunk that `encode` wrote."""
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        cells, firsts, counts, *values = (file[f"arr_{i}"] for i in range(len(file)))
    return Chunk(cells, firsts, counts, values)


class Gaps:
    """The runs that are missing, as ranges of their numbers, so that a huge sweep needs no list."""

    def __init__(self, cells: int, seeds: int) -> None:
        """At first every run is missing."""
        self._seeds = seeds
        # The empty range in front is never dropped, so that every run has a range to its left.
        self._starts, self._stops = np.array([-1, 0]), np.array([-1, cells * seeds])

    def fill(self, chunk: Chunk) -> Chunk:
        """Takes and returns the rows whose runs are all missing, so that none is counted twice."""
        starts = chunk.cells * self._seeds + chunk.firsts
        stops = starts + chunk.counts
        inside = stops <= self._stops[np.searchsorted(self._starts, starts, "right") - 1]
        new = inside & (chunk.firsts + chunk.counts <= self._seeds)
        self._starts = np.sort(np.append(self._starts, stops[new]), kind="stable")
        self._stops = np.sort(np.append(self._stops, starts[new]), kind="stable")
        kept = (self._starts < self._stops) | (self._starts < 0)
        self._starts, self._stops = self._starts[kept], self._stops[kept]
        return chunk.rows(new)

    def within(self, start: int, stop: int) -> Backlog:
        """The missing runs whose numbers are from `start` up to `stop`."""
        starts, stops = np.clip([self._starts, self._stops], start, stop)
        return Backlog(stops, np.cumsum(stops - starts))


class Backlog(NamedTuple):
    """A queue of runs: where each of its ranges stops, and the queue's length up to there."""

    stops: np.ndarray
    lengths: np.ndarray

    @property
    def size(self) -> int:
        """The number of runs."""
        return int(self.lengths[-1])

    def at(self, places: np.ndarray) -> np.ndarray:
        """The numbers of the runs at some `places` in the queue."""
        ranges = np.searchsorted(self.lengths, places, "right")
        return self.stops[ranges] - (self.lengths[ranges] - places)
