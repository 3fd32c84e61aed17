"""The gradient in any number of parameters, from one pass forward and one back.

The numbers reach a score smoothly along a run, and by making other choices likelier:

    d score = E sum_t [ d reward_t + sum_options  d probability * (its return - the run's return) ]

Going forward, twins find the second factor. Going back over the same run, reverse mode gives both
terms for all the numbers at once.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from dfpd_jax.aliases import PyTree
from dfpd_jax.core.checks import nan_unless
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.sampling import derive
from dfpd_jax.loop.gradient.forward import PROBES, Note, Run, Shared, State, advance, probes_for
from dfpd_jax.loop.gradient.lottery import SLOTS
from dfpd_jax.loop.gradient.stretches import Course, Stretch, partly
from dfpd_jax.loop.stepping import FORKING, run_keys
from dfpd_jax.xla.batching import MAX_WIDTH, block_length, even_blocks
from dfpd_jax.xla.devices import vmap_over
from dfpd_jax.xla.lanes import vmap_last
from dfpd_jax.xla.operations import one_hot
from dfpd_jax.xla.totals import Lane, across
from dfpd_jax.xla.tracing import chosen

# If a block's carries take more than this, only some are kept, and the others are found again.
_MOST_STORED_BYTES = 128 << 20
_NOTE_BYTES = 64
_SMALL_BLOCK = 64
# A gradient calls many more kernels than a score, so blocks that outgrow the cache still pay.
_CROWDING = 3

# Arrays for each stretch: the start and the tick.
type _Pair = list[list[Array]]
# Going back, the cotangents of the carry, and the sum of those of what the ticks share.
type _Pulled = tuple[list[Array], list[Array]]


def pull_back(
    course: Course, given: list[Array], moving: list[bool], key: Array, runs: int, mesh: Mesh | None
) -> list[Array]:
    """The gradient of the expected sum of the rewards, in those of `given` that are `moving`."""
    stretches = course.begin, course.tick

    def setup(given: list[Array]) -> tuple[_Pair, _Pair]:
        arrays = [x.setup(given) for x in stretches]
        return [chosen(x, y.moving) for x, y in zip(arrays, stretches, strict=True)], arrays

    point, prepare = chosen(given, moving), partly(setup, given, moving)
    still, pull, arrays = jax.vjp(prepare, point, has_aux=True)
    shapes = chosen(course.begin.body.shapes, [x.lucky for x in course.carry])
    width = (1 + PROBES + SLOTS) * max(1, sum(x.size for x in shapes))
    # Smaller blocks cost less than going through the runs once more.
    room = _MOST_STORED_BYTES // (course.length * max(1, bytes_of(shapes)))
    most = min(block_length(width // _CROWDING), max(room // _SMALL_BLOCK, 1) * _SMALL_BLOCK)
    count, size = even_blocks(runs, most)
    every = 1 if size <= room else math.isqrt(course.length)
    require_memory(
        size * ((course.length // every + every) * bytes_of(shapes) + course.length * _NOTE_BYTES),
        f"The gradient of a run of {course.length:,} steps",
        "Use fewer steps.",
    )

    def block(point: list[Array], arrays: _Pair, key: Array, number: Array) -> _Pair:
        def push(probe: list[Array]) -> _Pair:
            return jax.jvp(prepare, (point,), (probe,), has_aux=True)[1]

        luck = derive(derive(key, FORKING), number)
        probes = jax.vmap(push)(probes_for(derive(luck, 0), point))
        shared = list(map(Shared, arrays, probes, strict=True))

        def run(key: Array, lane: Array) -> _Pair:
            one = Run(key, Lane(lane, size), number * size + lane < runs, derive(luck, 1), runs)
            return _one_run(course, shared, every, one)

        places = jnp.arange(size, dtype=jnp.int32)
        lanes = run_keys(key, number * size + places), places
        found = vmap_last(run, lanes) if width <= MAX_WIDTH else jax.vmap(run)(*lanes)
        return jax.tree.map(lambda x: x[0] / runs, found)

    def add(total: _Pair, numbers: Array) -> tuple[_Pair, None]:
        if mesh is None:
            return jax.tree.map(jnp.add, total, block(point, arrays, key, numbers[0])), None
        found = vmap_over(mesh, block, (None, None, None, 0))(point, arrays, key, numbers)
        return jax.tree.map(lambda x, y: x + y.sum(0), total, found), None

    devices = 1 if mesh is None else mesh.size
    numbers = jnp.arange(count + -count % devices).reshape(-1, devices)
    return pull(jax.lax.scan(add, jax.tree.map(jnp.zeros_like, still), numbers)[0])[0]


def _one_run(course: Course, shared: Sequence[Shared], every: int, run: Run) -> _Pair:
    """The cotangents of what each stretch shares, summed over the runs of a block that count."""
    key, lane, counts = run.key, run.lane, run.counts
    moves, arrays = [x.moves for x in course.carry], [*shared[1].arrays, key]
    rounds = -(-course.length // every)
    ticks = jnp.arange(rounds * every, dtype=jnp.int32).reshape(rounds, every)

    def scan[C, Y](
        step: Callable[[C, PyTree], tuple[C, Y]], start: C, rows: PyTree, reverse: bool = False
    ) -> tuple[C, Y]:
        """Goes through the ticks of one round. Those beyond the run's end do nothing."""

        def real(state: C, row: PyTree) -> tuple[C, Y]:
            idle = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced, state, row)[1])
            return jax.lax.cond(row[0] < course.length, traced, lambda x, _: (x, idle), state, row)

        if every == 1:
            last, found = step(start, jax.tree.map(lambda x: x[0], rows))
            return last, jax.tree.map(lambda x: jnp.asarray(x)[None], found)
        traced = jax.jit(step)
        return jax.lax.scan(real if course.length % every else step, start, rows, reverse=reverse)

    def forward(state: State, numbers: Array) -> tuple[State, PyTree]:
        def step(state: State, row: tuple[Array]) -> tuple[State, PyTree]:
            return advance(course, shared[1], run, row[0] + 1, state)

        after, found = scan(step, state, (numbers,))
        return after, (state.carry, *found)

    def replay(carry: list[Array], row: tuple[Array]) -> tuple[list[Array], list[Array]]:
        return course.tick.play([*arrays, row[0], *carry]).carry, carry

    def back(state: _Pulled, row: PyTree) -> tuple[_Pulled, None]:
        (later, total), (n, carry, note, credit) = state, row
        flags = [*course.tick.moving, False, False, *moves]
        found = _pull(course.tick, [*arrays, n, *carry], flags, moves, later, note, credit, counts)
        total = [x + across.bind(y) for x, y in zip(total, found, strict=False)]
        return (found[len(total) :], total), None

    def backward(state: _Pulled, row: PyTree) -> tuple[_Pulled, None]:
        numbers, carry, *rest = row
        _, carries = scan(replay, carry, (numbers,))
        return scan(back, state, (numbers, carries, *rest), reverse=True)

    state, (first, start) = advance(course, shared[0], run, jnp.int32(0), None)
    state, (carries, notes, ended) = jax.lax.scan(forward, state, ticks)
    table = jnp.zeros((ticks.size + 1) * lane.size, course.tick.body.shapes[-1].dtype)
    for places, amounts in filter(None, (start, ended)):
        table = table.at[places.ravel()].add(amounts.ravel())
    credits = lane.share(table)
    zeros = jax.tree.map(
        jnp.zeros_like, (chosen(state.carry, moves), chosen(arrays, course.tick.moving))
    )
    rows = ticks, carries, notes, credits[1:].reshape(ticks.shape)
    (later, total), _ = jax.lax.scan(backward, zeros, rows, reverse=True)
    given, flags = [*shared[0].arrays, key], [*course.begin.moving, False]
    found = _pull(course.begin, given, flags, moves, later, first, credits[0], counts)
    sound = state.scouts is None or state.scouts.sound
    faults = across.bind((counts & jnp.logical_not(sound)).astype(credits.dtype))
    return nan_unless([list(map(across.bind, found)), total], faults == 0)


def _pull(
    stretch: Stretch,
    arrays: list[Array],
    flags: list[bool],
    moves: list[bool],
    later: list[Array],
    note: Note,
    credit: Array,
    counts: Array,
) -> list[Array]:
    """The cotangents of a stretch's flagged `arrays`, given those of its carry."""

    def earned(arrays: list[Array]) -> tuple[list[Array], Array, Array]:
        played = stretch.play(arrays, steep=note.steep)
        return chosen(played.carry, moves), played.reward, played.levers

    (*_, levers), pull = jax.vjp(partly(earned, arrays, flags), chosen(arrays, flags))
    tried = jnp.where(one_hot(note.option, len(levers)) & counts, credit, 0)
    return pull((later, counts.astype(credit.dtype), tried))[0]
