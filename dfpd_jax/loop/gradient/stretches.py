"""The start of a run and its tick, ready to be played with a choice forced or its levers shown."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.loop.gradient import sites
from dfpd_jax.loop.gradient.ticks import Ticks, places, rewarded
from dfpd_jax.xla.jumps import FRESH, PAST, Flow, Hidden, follow, joined
from dfpd_jax.xla.programs import Program, traced
from dfpd_jax.xla.steering import Change, Mark, marks_of, steer


class Played(NamedTuple):
    """The results of a stretch.

    Attributes:
        carry: The next carry's leaves.
        reward: What was earned.
        levers: `[N]`, those of all the options of all sites.
        operands: Those of each site's mark.
    """

    carry: list[Any]
    reward: Array
    levers: Array
    operands: list[list[Any]]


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
        self, arrays: Sequence[Any], *, option: Any = None, steep: Sequence[Any] = ()
    ) -> Played:
        """Runs the body, with an `option` forced, or with soft rules that count as jumps."""
        operands: list[Any] = [None] * len(self.marks)

        def at_mark(i: int, given: list[Any]) -> Any:
            operands[i] = given
            return (
                sites.flattened_if(steep[i], given) if steep and steep[i] is not None else given[0]
            )

        def forcing(change: Callable[[Mark, Any, Array], Any]) -> Change:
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
    ticks: Ticks, numbers: list[Any], moving: list[bool], weights: Any, key: Array, dtype: Any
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
    flows, grown = [], kept(first)
    while True:
        flows = grown
        later = follow(programs[1], [*shared, Flow(lucky=FRESH), Flow(), *flows])
        grown = [joined(pair) for pair in zip(flows, kept(later), strict=True)]
        if grown == flows:
            break
    causes = joined(first + later).causes
    return Course(
        begin=_stretch(programs[0], shared, causes),
        tick=_stretch(programs[1], shared, causes),
        length=ticks.length,
        carry=flows,
        places=jax.tree.leaves(places(carry)),
        hidden=sorted(x.where for x in causes if isinstance(x, Hidden)),
    )


def _stretch(program: Program, shared: list[Flow], causes: frozenset[Any]) -> Stretch:
    setup, body = program.split(len(shared))
    marks = marks_of(body, causes)
    return Stretch(setup, body, marks, [x.moves for x in follow(setup, shared)])


def partly(
    function: Callable[[list[Any]], Any], arrays: Sequence[Any], flags: Sequence[bool]
) -> Callable[[Sequence[Any]], Any]:
    """`function` of `arrays`, as a function of those that are flagged."""
    return lambda some: function(merged(some, arrays, flags))


def chosen(arrays: Sequence[Any], flags: Sequence[Any]) -> list[Any]:
    """Those that are flagged."""
    return list(itertools.compress(arrays, flags))


def merged(some: Sequence[Any], arrays: Sequence[Any], flags: Sequence[Any]) -> list[Any]:
    """`arrays`, with `some` in the flagged places."""
    supply = iter(some)
    return [next(supply) if flag else x for x, flag in zip(arrays, flags, strict=True)]
