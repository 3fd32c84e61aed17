"""The start of a run and its tick, ready to be played with a choice forced or its levers shown."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.loop.gradient import sites
from dfpd_jax.loop.gradient.ticks import Ticks, places, rewarded
from dfpd_jax.loop.summaries import Measures
from dfpd_jax.xla.jumps import FRESH, PAST, Cause, Flow, Hidden, follow, joined
from dfpd_jax.xla.programs import Program, traced
from dfpd_jax.xla.steering import Change, Mark, marks_of, steer
from dfpd_jax.xla.tracing import merged


class Played(NamedTuple):
    """The results of a stretch.

    Attributes:
        carry: The next carry's leaves.
        reward: What was earned.
        levers: `[N]`, those of all the options of all sites.
        operands: Those of each site's mark.
    """

    carry: list[Array]
    reward: Array
    levers: Array
    operands: list[list[Array]]


@dataclasses.dataclass(frozen=True)
class Stretch:
    """A function of what all runs share, a key, and for a tick its number and a carry.

    Attributes:
        setup: From the numbers and the weights, what all runs and ticks share.
        body: The rest.
        marks: Its sites: the marks whose choice depends on the numbers, and matters.
        moving: For each shared array, whether it has a derivative.
    """

    setup: Program
    body: Program
    marks: list[Mark]
    moving: list[bool]

    @property
    def offsets(self) -> list[int]:
        """The number of each site's first option, and the number of all options."""
        return list(itertools.accumulate(map(sites.options, self.marks), initial=0))

    def play(
        self,
        arrays: Sequence[Array],
        *,
        option: Array | None = None,
        steep: Sequence[Array | None] = (),
    ) -> Played:
        """Runs the body, with an `option` forced, or with soft rules that count as jumps."""
        operands: list[list[Array]] = [[] for _ in self.marks]

        def at_mark(i: int, given: list[Array]) -> Array:
            operands[i] = given
            rows = steep[i] if steep else None
            return given[0] if rows is None else sites.flattened_if(rows, given)

        def forcing(change: Callable[[Mark, Array, Array], Array]) -> Change:
            return lambda i, x: (
                x if option is None else change(self.marks[i], x, option - self.offsets[i])
            )

        changes = {"at_choice": forcing(sites.forced), "at_rule": forcing(sites.lawful)}
        *carry, reward = steer(self.body, self.marks, arrays, at_mark=at_mark, **changes)
        levers = [jnp.zeros(0, reward.dtype), *map(sites.levers, self.marks, operands, strict=True)]
        return Played(carry, reward, jnp.concatenate(levers, dtype=reward.dtype), operands)


class Course(NamedTuple):
    """A whole run.

    Attributes:
        begin: Its start.
        tick: Its tick.
        length: The number of ticks.
        carry: What reaches each leaf of the carry.
        places: Which leaves are whole numbers that say where the world is.
        hidden: The jumps that cannot be allowed for, in words.
    """

    begin: Stretch
    tick: Stretch
    length: int
    carry: list[Flow]
    places: list[bool]
    hidden: list[str]


def chart(
    ticks: Ticks,
    numbers: list[Array],
    moving: list[bool],
    weights: Measures,
    key: Array,
    dtype: DTypeLike,
) -> Course:
    """Finds the sites and the hidden jumps that the `moving` numbers reach."""
    begin, tick = rewarded(ticks, dtype)
    given = numbers, weights
    shared = [Flow(x) for x in moving] + [Flow()] * len(jax.tree.leaves(weights))
    start, (carry, _) = traced(begin, given, key)
    programs = start, traced(tick, given, key, jnp.int32(0), carry)[0]

    def kept(flows: Sequence[Flow]) -> list[Flow]:
        return [Flow(x.moves, min(x.lucky, PAST)) for x in flows[:-1]]

    first = follow(programs[0], [*shared, Flow(lucky=FRESH)])
    flows = kept(first)
    while True:
        later = follow(programs[1], [*shared, Flow(lucky=FRESH), Flow(), *flows])
        grown = [joined(pair) for pair in zip(flows, kept(later), strict=True)]
        if grown == flows:
            break
        flows = grown
    causes = joined(first + later).causes
    return Course(
        begin=_stretch(programs[0], shared, causes),
        tick=_stretch(programs[1], shared, causes),
        length=ticks.length,
        carry=flows,
        places=jax.tree.leaves(places(carry)),
        hidden=sorted(x.where for x in causes if isinstance(x, Hidden)),
    )


def _stretch(program: Program, shared: list[Flow], causes: frozenset[Cause]) -> Stretch:
    setup, body = program.split(len(shared))
    marks = marks_of(body, causes)
    return Stretch(setup, body, marks, [x.moves for x in follow(setup, shared)])


def partly[R](
    function: Callable[[list[Array]], R], arrays: Sequence[Array], flags: Sequence[bool]
) -> Callable[[Sequence[Array]], R]:
    """`function` of `arrays`, as a function of those that are flagged."""
    return lambda some: function(merged(some, arrays, flags))
