"""One tick of a run, with its twins and its probes.

The probes are random moves of the numbers, carried along in forward mode. They only say which
choices are worth a twin, and which are near to a jump.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.sampling import derive
from dfpd_jax.loop.gradient import lifetimes, sites, twins
from dfpd_jax.loop.gradient.stretches import Course, Played, Stretch, chosen, merged, partly
from dfpd_jax.loop.stepping import FORKING

# One probe alone would too often all but miss a choice, whose twin would then weigh too much.
PROBES = 2


class Shared(NamedTuple):
    """What the runs of a block share in one stretch, and its changes along the probes."""

    arrays: list[Any]
    probes: list[Any]


class State(NamedTuple):
    """What the forward pass carries. A run without sites has only its own carry.

    Attributes:
        carry: The run's own carry.
        changes: Those of its moving leaves, along the probes.
        tallies: Each site's.
        twins: The twins.
        watch: What decides their lifetime.
        sound: False once a probe has not been finite, and so may have hidden a choice.
    """

    carry: list[Any]
    changes: Any = None
    tallies: Any = None
    twins: Any = None
    watch: Any = None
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
    course: Course, shared: Shared, key: Array, runs: int, now: Any, state: State | None
) -> tuple[State, tuple[Note, Any]]:
    """Plays the tick that ends at `now`, or without a `state` the start.

    Returns:
        The next state, a note, and the birth and the credit of the twin that made room.
    """
    stretch, carry = (course.begin, []) if state is None else (course.tick, state.carry)
    fixed = [*shared.arrays, key] + ([] if state is None else [now - 1])
    if not course.begin.marks and not course.tick.marks:
        return State(stretch.play(fixed + carry).carry), (Note(), None)

    probes = shared.probes + ([] if state is None else state.changes)
    run, changes, speeds = _probed(course, stretch, fixed + carry, probes)
    lucky, luck = [x.lucky for x in course.carry], derive(derive(key, FORKING), now)
    own, near = chosen(run.carry, lucky), sites.near_share(runs * course.length)
    pool = twins.no_twins(own, run.reward.dtype) if state is None else state.twins
    tallies = list(map(sites.first_tally, stretch.marks)) if state is None else state.tallies
    rows = zip(stretch.marks, run.operands, speeds, tallies, strict=False)
    offers = [sites.offer(*row, near) for row in rows]
    newest, option = pool.free, jnp.int32(-1)
    if offers:
        gain, rate = map(jnp.concatenate, ([x.gain for x in offers], [x.rate for x in offers]))
        pool, option = twins.fork(luck, pool, chosen(carry, lucky) or own, now, gain, rate)

    def twin(own: list[Any], option: Array) -> tuple[list[Any], Array]:
        played = stretch.play(fixed + (merged(own, carry, lucky) if carry else []), option=option)
        return chosen(played.carry, lucky), played.reward - run.reward

    moved, extra = jax.vmap(twin)(pool.carry, jnp.where(newest, option, -1))
    pool, places = pool._replace(carry=moved), chosen(course.places, lucky)
    if state is None:
        watch = lifetimes.first_watch(pool, own)
        tallies = list(map(sites.first_tally, course.tick.marks))
    else:
        watch, tallies = lifetimes.watched(state.watch, pool, own, now), [x.tally for x in offers]
    pool, ended = twins.review(derive(luck, 1), pool, own, places, extra, now, watch.lifetime)
    note = Note(option, [x.steep for x in offers])
    sound = jnp.isfinite(jnp.concatenate(speeds, 1)).all() & (state is None or state.sound)
    return State(run.carry, changes, tallies, pool, watch, sound), (note, ended)


def _probed(
    course: Course, stretch: Stretch, arrays: list[Any], probes: list[Any]
) -> tuple[Played, list[Any], list[Array]]:
    """A stretch's results, its carry's changes along the probes, and each site's speeds."""
    moves = [x.moves for x in course.carry]
    flags = [*stretch.moving, False] + ([False, *moves] if stretch is course.tick else [])

    def smooth(arrays: list[Any]) -> Any:
        played = stretch.play(arrays)
        scales = [
            played.levers[:0],
            *map(sites.scales, stretch.marks, played.operands, strict=True),
        ]
        pair = jnp.stack([played.levers, jnp.concatenate(scales, dtype=played.levers.dtype)])
        return (chosen(played.carry, moves), pair), played

    def push(probe: list[Any]) -> tuple[Any, Played]:
        along = partly(smooth, arrays, flags)
        return jax.jvp(along, (chosen(arrays, flags),), (probe,), has_aux=True)[1:]

    (changes, pulls), run = jax.vmap(push, out_axes=(0, None), axis_size=PROBES)(probes)
    return run, changes, jnp.split(abs(pulls).mean(0), stretch.offsets[1:], 1)
