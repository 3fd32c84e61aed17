"""One tick of a run, with its twins and its probes.

The probes are random moves of the numbers, carried along in forward mode. They only say which
choices are worth a twin, and which are near to a jump.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Index
from dfpd_jax.core.sampling import derive
from dfpd_jax.loop.gradient import lifetimes, lottery, sites, twins
from dfpd_jax.loop.gradient.stretches import Course, Played, Stretch, partly
from dfpd_jax.loop.stepping import FORKING
from dfpd_jax.xla.totals import Lane
from dfpd_jax.xla.tracing import chosen, merged

# One probe alone would too often all but miss a choice, whose twin would then weigh too much.
PROBES = 2

# The leaves of a carry that move, and the levers.
type _Smooth = tuple[list[Array], Array]


class Shared(NamedTuple):
    """What the runs of a block share in one stretch, and its changes along the probes."""

    arrays: list[Array]
    probes: list[Array]


class Run(NamedTuple):
    """One run of a block.

    Attributes:
        key: Its luck.
        lane: Its place in the block.
        counts: False if it only fills the block up.
        ticket: The block's key for the lottery of twins.
        among: The number of runs in all blocks.
    """

    key: Array
    lane: Lane
    counts: Array
    ticket: Array
    among: int


class Scouts(NamedTuple):
    """What a run with sites carries to find out about its other options.

    Attributes:
        changes: Those of its carry's moving leaves, along the probes.
        tallies: Each site's.
        twins: The block's twins.
        sound: False once a probe or a proposal has not been finite, which may hide a choice.
    """

    changes: list[Array]
    tallies: list[sites.Tally | None]
    twins: twins.Twins
    sound: Array


class State(NamedTuple):
    """What the forward pass carries: the run's own carry, and its scouts if it has sites."""

    carry: list[Array]
    scouts: Scouts | None = None


class Note(NamedTuple):
    """What the backward pass needs of a stretch: the option tried, and which rules were steep."""

    option: Index = -1
    steep: Sequence[Array | None] = ()


def probes_for(key: Array, point: list[Array]) -> list[Array]:
    """Random moves of the numbers, each in proportion to the spread of its array."""

    def probe(number: int, x: Array) -> Array:
        x = jnp.where(jnp.isfinite(x), x, 0)
        spread, size = abs(x - x.mean()).mean(), abs(x).mean()
        scale = jnp.where(spread > size / 1024, spread, jnp.where(size > 0, size, 1))
        return scale * jax.random.normal(derive(key, number), (PROBES, *x.shape), x.dtype)

    return [probe(*pair) for pair in enumerate(point)]


def advance(
    course: Course, shared: Shared, run: Run, now: Array, state: State | None
) -> tuple[State, tuple[Note, twins.Credits | None]]:
    """Plays the tick that ends at `now`, or without a `state` the start.

    Returns:
        The next state, a note, and the twins' credits.
    """
    stretch, carry = (course.begin, []) if state is None else (course.tick, state.carry)
    lane, lucky = run.lane, [x.lucky for x in course.carry]

    def arrays(key: Array, carry: list[Array]) -> list[Array]:
        return [*shared.arrays, key] + ([] if state is None else [now - 1, *carry])

    def play(key: Array, own: list[Array], option: Array) -> tuple[list[Array], Array]:
        other = stretch.play(arrays(key, carry and merged(own, carry, lucky)), option=option)
        return chosen(other.carry, lucky), other.reward

    if not course.begin.marks and not course.tick.marks:
        return State(stretch.play(arrays(run.key, carry)).carry), (Note(), None)

    scouts = state.scouts if state else None
    probes = shared.probes + (scouts.changes if scouts else [])
    played, changes, speeds = _probed(course, stretch, arrays(run.key, carry), probes)
    sound = jnp.isfinite(jnp.concatenate(speeds)).all() & (scouts is None or scouts.sound)
    tallies = scouts.tallies if scouts else list(map(sites.first_tally, stretch.marks))
    rows = zip(stretch.marks, played.operands, speeds, tallies, strict=False)
    offers = [sites.offer(*row, sites.near_share(run.among * course.length)) for row in rows]

    dtype, option = played.reward.dtype, jnp.int32(-1)
    slots = scouts.twins.slots if scouts else lottery.empty_slots(lane.size, dtype)
    if offers:
        gain, rate = map(jnp.concatenate, ([x.gain for x in offers], [x.rate for x in offers]))
        luck = derive(derive(run.key, FORKING), now)
        option, weight, worth = lottery.propose(luck, gain, rate * run.counts)
        proposals = (lane.pool(x.astype(dtype)) for x in (weight, worth))
        slots = lottery.allot(derive(run.ticket, now), slots, now, *proposals)
        sound &= jnp.isfinite(worth)
    lead = twins.Lead(run.key, chosen(carry, lucky), option, played.reward)
    carries = scouts.twins.carries if scouts else []
    carries, credits = twins.follow(slots, carries, lane, play, lead, now)

    if scouts:
        own, places = chosen(played.carry, lucky), chosen(course.places, lucky)
        pool = twins.review(twins.Twins(slots, carries, scouts.twins.watch), lane, own, places, now)
        tallies = [x.tally for x in offers]
    else:
        pool = twins.Twins(slots, carries, lifetimes.first_watch(carries))
        tallies = list(map(sites.first_tally, course.tick.marks))
    note = Note(option, [x.steep for x in offers])
    return State(played.carry, Scouts(changes, tallies, pool, sound)), (note, credits)


def _probed(
    course: Course, stretch: Stretch, arrays: list[Array], probes: list[Array]
) -> tuple[Played, list[Array], list[Array]]:
    """A stretch's results, its carry's changes along the probes, and each site's speeds."""
    moves = [x.moves for x in course.carry]
    flags = [*stretch.moving, False] + ([False, *moves] if stretch is course.tick else [])

    def smooth(arrays: list[Array]) -> tuple[_Smooth, Played]:
        played = stretch.play(arrays)
        return (chosen(played.carry, moves), played.levers), played

    def push(probe: list[Array]) -> tuple[_Smooth, Played]:
        along = partly(smooth, arrays, flags)
        return jax.jvp(along, (chosen(arrays, flags),), (probe,), has_aux=True)[1:]

    (changes, pulls), run = jax.vmap(push, out_axes=(0, None), axis_size=PROBES)(probes)
    return run, changes, jnp.split(abs(pulls).mean(0), stretch.offsets[1:])
