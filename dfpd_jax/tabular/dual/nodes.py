"""All that a learner can come to know within a horizon, listed step by step in NumPy.

A node is a state and the counts gathered on the way to it. Without forgetting, the orders in which
the same counts arrive are one node, so their number grows as a power of the horizon. With it they
differ, and it grows exponentially.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.memory import capacity
from dfpd_jax.core.records import indices, record

_LARGEST_BLOCK = 1024
# Once a step has this many nodes, their growth shows how many are still to come.
_TELLING = 20_000
_MOST_AGES = 31
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@record
class Nodes:
    """The nodes, in blocks of `B` that each belong to one step.

    They are numbered from `S`. A lower number is the state in which the plan has come to an end.

    Attributes:
        times: `[blocks]`, the step of each block.
        states: `[blocks, B]`.
        children: `[blocks, B, A, K]`, the node that each slot of the model leads to.
        seen: `[blocks, B, A, K]`, how often that slot has been counted. With forgetting it has a
            bit for each time, and the lowest is the latest.
    """

    times: Array = indices()
    states: Array = indices()
    children: Array = indices()
    seen: Array = indices()


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """All that decides which nodes there are.

    Attributes:
        successors: `[S, A, K]`, the next states.
        possible: `[S, A, K]`, true in the slots that can occur.
        rows: `[S, A]`, equal for the rows that share their counts.
        twins: `[S]`, for each state the first that it cannot be told from, whose nodes it shares.
        terminal: `[S]`, true in the terminal states.
        start: The first state.
        horizon: The number of steps.
        forgets: Whether the order of the counts matters.
    """

    successors: np.ndarray
    possible: np.ndarray
    rows: np.ndarray
    twins: np.ndarray
    terminal: np.ndarray
    start: int
    horizon: int
    forgets: bool

    def __hash__(self) -> int:
        """Equal layouts have the same size."""
        return hash((self.possible.shape, self.start, self.horizon))

    def __eq__(self, other: object) -> bool:
        """Whether all the entries are equal."""
        return all(map(np.array_equal, vars(self).values(), vars(other).values(), strict=True))


@functools.lru_cache(1)
def list_nodes(layout: Layout) -> tuple[Nodes, int]:
    """The nodes and their number. The last result is kept, for a call with other numbers."""
    states, _, slots = layout.possible.shape
    if layout.forgets and layout.horizon > _MOST_AGES:
        raise ValueError(
            f"With forgetting, every order of the counts is a node of its own, so the horizon can "
            f"be at most {_MOST_AGES}. Leave forgetting at 1, and do not trace it."
        )
    # A row with one outcome teaches nothing, so it has the count 0, which is never read.
    counted = layout.possible & (layout.possible.sum(-1, keepdims=True) > 1)
    numbers = (layout.rows[..., None] * slots + np.arange(slots) + 1) * counted
    cells = np.unique(np.append(0, numbers), return_inverse=True)[1][1:].reshape(counted.shape)
    cells = cells.astype(np.min_scalar_type(cells.max()))
    # Counts are told apart by 128 random bits, which is as good as comparing them.
    marks = np.random.default_rng(0).integers(2**64, size=(2, cells.max() + 1), dtype=np.uint64)
    marks[:, 0] = 0
    going = layout.possible & ~layout.terminal[layout.successors]

    here, tags = layout.twins[[layout.start]], np.zeros((2, 1), np.uint64)
    past, layers, sizes = np.zeros((0, 1), cells.dtype), [], []
    for t in range(layout.horizon):
        sizes.append(len(here))
        _require_room(sizes, layout)
        own, children = cells[here], layout.successors[here].astype(np.int32)
        layers.append((here, children, _seen(own, past, layout)))
        parents, *_ = slot = np.nonzero(going[here])
        if t + 1 == layout.horizon or not len(parents):
            break
        tags = tags[:, parents] * (_MIXER if layout.forgets else 1) + marks[:, own[slot]]
        reached = layout.twins[children[slot]]
        kept, places = _distinct(tags, reached)
        here, tags = reached[kept], tags[:, kept]
        past = np.vstack([past[:, parents[kept]], own[slot][kept]])
        children[slot] = states + places
    return _in_blocks(layers, states), sum(sizes)


def _seen(own: np.ndarray, past: np.ndarray, layout: Layout) -> np.ndarray:
    """`[N, A, K]`, how often the nodes' `own` counts are in their `past`, `[t, N]`."""
    own = np.ascontiguousarray(np.moveaxis(own, 0, -1))
    seen = np.zeros(own.shape, np.int32 if layout.forgets else np.min_scalar_type(layout.horizon))
    for cell in past:
        seen <<= layout.forgets
        seen += own == cell
    return np.moveaxis(seen * (own > 0), -1, 0)


def _distinct(tags: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One member of each kind of node, and the number of each node's kind."""
    order = np.argsort(tags[0] + states.astype(np.uint64))
    new = np.append(True, np.diff(tags[:, order]).any(0) | (np.diff(states[order]) != 0))
    places = np.empty(len(order), np.int32)
    places[order] = new.cumsum() - 1
    return order[new], places


def _require_room(sizes: list[int], layout: Layout) -> None:
    """Refuses too many nodes as soon as the `sizes` of the first steps foretell them."""
    slots, done = layout.possible[0].size, len(sizes)
    # The tables, a second copy while they are built, and the work on the last steps.
    most = min(capacity() // (32 + 40 * slots), (2**31 - 1) // slots)
    total = float(sum(sizes))
    if done > 2 and sizes[-1] * slots > _TELLING:
        growth = math.log(sizes[-1] / sizes[-3])
        later = np.geomspace(done, layout.horizon, 1000)
        steps = (later - done) / 2 if layout.forgets else np.log(later / done)
        rate = growth if layout.forgets else growth / math.log(done / (done - 2))
        total += sizes[-1] * np.trapezoid(np.exp(np.minimum(rate * steps, 200)), later)
    if total > most:
        raise ValueError(
            f"A dual plan over {layout.horizon:,} steps needs about {total:.1e} nodes or more, but "
            f"there is room for {most:,}. Shorten the horizon, or learn less: list the possible "
            "transitions with successors=, or let rows share their counts with groups=."
        )


def _in_blocks(layers: Sequence[tuple[np.ndarray, ...]], ends: int) -> Nodes:
    """Blocks of one size share their compiled code, and waste little."""
    sizes = np.array([len(states) for states, _, _ in layers])
    block = min(1 << int(sizes.mean() / 4).bit_length(), _LARGEST_BLOCK)
    counts = -(-sizes // block)

    def joined(parts: list[np.ndarray]) -> np.ndarray:
        shapes = [(n * block, *parts[0].shape[1:]) for n in counts]
        table = np.concatenate(list(map(np.resize, parts, shapes, strict=True)))
        return table.reshape(-1, block, *table.shape[1:])

    states, children, seen = map(list, zip(*layers, strict=True))
    for table, following in zip(children, counts.cumsum() * block, strict=True):
        table[table >= ends] += np.int32(following)
    times = np.repeat(np.arange(len(layers), dtype=np.int32), counts)
    with jax.ensure_compile_time_eval():
        tables = {"states": joined(states), "children": joined(children), "seen": joined(seen)}
        return Nodes(times=jnp.asarray(times), **{k: jnp.asarray(x) for k, x in tables.items()})
