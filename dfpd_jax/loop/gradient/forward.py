"""One tick of a run, with its twins and its probes.

The probes are random moves of the numbers, carried along in forward mode. They only say which
choices are worth a twin, and which are near to a jump.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.sampling import derive
from dfpd_jax.loop.gradient import lifetimes, lottery, sites, twins
from dfpd_jax.loop.gradient.stretches import Course, Played, Stretch, chosen, merged, partly
from dfpd_jax.loop.stepping import FORKING
from dfpd_jax.xla.totals import Lane

# One probe alone would too often all but miss a choice, whose twin would then weigh too much.
PROBES = 2


class Shared(NamedTuple):
    """What the runs of a block share in one stretch, and its changes along the probes."""

    arrays: list[Any]
    probes: list[Any]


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


class State(NamedTuple):
    """What the forward pass carries. A run without sites has only its own carry.

    Attributes:
        carry: The run's own carry.
        changes: Those of its moving leaves, along the probes.
        tallies: Each site's.
        twins: The block's twins.
        sound: False once a probe or a proposal has not been finite, which may hide a choice.
    """

    carry: list[Any]
    changes: Any = None
    tallies: Any = None
    twins: Any = None
    sound: Any = True


class Note(NamedTuple):
    """What the backward pass needs of a stretch: the option tried, and which rules were steep."""

    option: Any = -1
    steep: Any = ()


def probes_for(key: Array, point: list[Array]) -> list[Array]:
    """Random moves of the numbers, each in proportion to the spread of its array."""

    def probe(number: int, x: Array) -> Array:
        x = jnp.where(jnp.isfinite(x), x, 0)
        spread, size = abs(x - x.mean()).mean(), abs(x).mean()
        scale = jnp.where(spread > size / 1024, spread, jnp.where(size > 0, size, 1))
        return scale * jax.random.normal(derive(key, number), (PROBES, *x.shape), x.dtype)

    return [probe(*pair) for pair in enumerate(point)]


def advance(
    course: Course, shared: Shared, run: Run, now: Any, state: State | None
) -> tuple[State, tuple[Note, Any]]:
    """Plays the tick that ends at `now`, or without a `state` the start.

    Returns:
        The next state, a note, and the twins' credits.
    """
    stretch, carry = (course.begin, []) if state is None else (course.tick, state.carry)
    lane, lucky = run.lane, [x.lucky for x in course.carry]

    def arrays(key: Array, carry: list[Any]) -> list[Any]:
        return [*shared.arrays, key] + ([] if state is None else [now - 1, *carry])

    def play(key: Array, own: list[Any], option: Array) -> tuple[list[Any], Array]:
        other = stretch.play(arrays(key, carry and merged(own, carry, lucky)), option=option)
        return chosen(other.carry, lucky), other.reward

    if not course.begin.marks and not course.tick.marks:
        return State(stretch.play(arrays(run.key, carry)).carry), (Note(), None)

    probes = shared.probes + ([] if state is None else state.changes)
    played, changes, speeds = _probed(course, stretch, arrays(run.key, carry), probes)
    sound = jnp.isfinite(jnp.concatenate(speeds)).all() & (state is None or state.sound)
    tallies = list(map(sites.first_tally, stretch.marks)) if state is None else state.tallies
    rows = zip(stretch.marks, played.operands, speeds, tallies, strict=False)
    offers = [sites.offer(*row, sites.near_share(run.among * course.length)) for row in rows]

    dtype, option = played.reward.dtype, jnp.int32(-1)
    pool = twins.Twins(lottery.empty_slots(lane.size, dtype)) if state is None else state.twins
    if offers:
        gain, rate = map(jnp.concatenate, ([x.gain for x in offers], [x.rate for x in offers]))
        luck = derive(derive(run.key, FORKING), now)
        option, weight, worth = lottery.propose(luck, gain, rate * run.counts)
        proposals = (lane.pool(x.astype(dtype)) for x in (weight, worth))
        slots = lottery.allot(derive(run.ticket, now), pool.slots, now, *proposals)
        pool, sound = pool._replace(slots=slots), sound & jnp.isfinite(worth)
    lead = twins.Lead(run.key, chosen(carry, lucky), option, played.reward)
    pool, credits = twins.follow(pool, lane, play, lead, now)

    if state is None:
        pool = pool._replace(watch=lifetimes.first_watch(pool.carries))
        tallies = list(map(sites.first_tally, course.tick.marks))
    else:
        own, places = chosen(played.carry, lucky), chosen(course.places, lucky)
        pool, tallies = twins.review(pool, lane, own, places, now), [x.tally for x in offers]
    note = Note(option, [x.steep for x in offers])
    return State(played.carry, changes, tallies, pool, sound), (note, credits)


def _probed(
    course: Course, stretch: Stretch, arrays: list[Any], probes: list[Any]
) -> tuple[Played, list[Any], list[Array]]:
    """A stretch's results, its carry's changes along the probes, and each site's speeds."""
    moves = [x.moves for x in course.carry]
    flags = [*stretch.moving, False] + ([False, *moves] if stretch is course.tick else [])

    def smooth(arrays: list[Any]) -> Any:
        played = stretch.play(arrays)
        return (chosen(played.carry, moves), played.levers), played

    def push(probe: list[Any]) -> tuple[Any, Played]:
        along = partly(smooth, arrays, flags)
        return jax.jvp(along, (chosen(arrays, flags),), (probe,), has_aux=True)[1:]

    (changes, pulls), run = jax.vmap(push, out_axes=(0, None), axis_size=PROBES)(probes)
    return run, changes, jnp.split(abs(pulls).mean(0), stretch.offsets[1:])
