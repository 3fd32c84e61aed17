"""Slopes of a Monte Carlo score in a few directions, by differences with shared random numbers.

A difference of the real agent's scores includes every jump, marked or not. It costs two evaluations
for each direction, and for a few directions it has the least noise for the time.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from dfpd_jax.aliases import PyTree
from dfpd_jax.core.records import either
from dfpd_jax.loop.gradient import steps
from dfpd_jax.loop.measuring import Sample
from dfpd_jax.loop.stepping import run_keys
from dfpd_jax.loop.summaries import Measures
from dfpd_jax.loop.visits import Visits, for_each_time, is_visits
from dfpd_jax.xla.batching import batched_well, block_length, even_blocks
from dfpd_jax.xla.devices import vmap_over
from dfpd_jax.xla.programs import traced

# The runs go in blocks, of which the first few only try steps. A smaller block says too little.
_LEAST_BLOCK, _BLOCKS = 32, 32
_FEWEST_RUNS = 4
_MEMORY_ENTRIES = 256


class _Progress(NamedTuple):
    """Each direction's search, the blocks of trials and of runs so far, and what the runs gave."""

    searches: steps.Search
    trials: Array
    number: Array
    samples: dict[str, PyTree]
    total: Measures


def differences(
    run: Callable[[list[Array], Array], Sample],
    moved: Callable[[Array], list[Array]],
    guesses: Array,
    key: Array,
    runs: int,
    width: int,
    mesh: Mesh | None,
) -> tuple[dict[str, PyTree], Measures]:
    """The measures of `runs` runs, and the slopes of their means along `N` directions, `[N, ...]`.

    Args:
        run: From the numbers and a key, one run's `Sample`.
        moved: From `[N]`, how far to go in each direction, the numbers.
        guesses: `[N]`, the first steps to try.
        key: The key of all the runs.
        runs: Their number.
        width: About how many numbers one run keeps at work.
        mesh: The devices to share the runs over, or None.
    """
    chex.assert_rank(guesses, 1)

    def brief(numbers: list[Array], key: Array) -> Sample:
        sample = run(numbers, key)
        return sample._replace(memory=list(map(_folded, steps.reals(sample.memory))))

    program, shapes = traced(brief, moved(guesses), key)
    # What does not depend on the key, such as an agent's `init`, is not repeated for each run.
    setup, body = program.split(len(program.inputs) - 1)
    most = min(runs // _BLOCKS // _LEAST_BLOCK * _LEAST_BLOCK, block_length(width))
    count, size = even_blocks(runs, max(_LEAST_BLOCK, most))
    size = min(size, max(runs, _FEWEST_RUNS))
    one = batched_well(lambda shared, key: body([*shared, key]), width)

    def block(searches: steps.Search, number: Array) -> list[Sample]:
        """The results at 0, and then at both ends of each direction."""
        ends = (
            jax.vmap(steps.ends)(searches)[:, :, None] * np.eye(len(guesses), dtype=bool)[:, None]
        )
        offsets = jnp.concatenate([0 * guesses[None], ends.reshape(-1, len(guesses))])
        keys = run_keys(key, number * size + jnp.arange(size))
        found = jax.vmap(lambda x: vmap_over(mesh, one, (None, 0))(setup(moved(x)), keys))(offsets)
        found = jax.tree.unflatten(jax.tree.structure(shapes), found)
        return [jax.tree.map(lambda x, i=i: x[i], found) for i in (0, np.s_[1::2], np.s_[2::2])]

    def turn(state: _Progress) -> _Progress:
        searches, trials, number, samples, total = state
        searches = either(trials < steps.MOST_TRIALS, searches, steps.finished(searches))
        trying = ~searches.done.all()
        # The trials have keys of their own, so that the steps do not depend on the runs that count.
        found = block(searches, jnp.where(trying, count, number))
        refine = jax.vmap(steps.refined, (0, 0, None, None, 0, 0))
        better = refine(searches, guesses, runs, *found)
        counted = ~trying & (number * size + jnp.arange(size) < runs)
        part = jax.vmap(_summed, (0, None, None, 0, 0))(searches, counted, *(x[0] for x in found))
        return _Progress(
            either(trying, better, searches),
            trials + trying,
            number + ~trying,
            jax.tree.map(lambda x, y: x.at[number].set(y), samples, found[0][0]),
            jax.tree.map(lambda x, y: x + jnp.where(trying, 0, y), total, part),
        )

    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), shapes)
    searches = jax.vmap(lambda step: steps.first_search(step, example))(guesses)
    samples = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), example[0])
    first = jax.tree.map(lambda x: x[0], (searches, samples))
    total = jax.eval_shape(_summed, first[0], np.ones(size, bool), *first[1:] * 3)
    total = jax.tree.map(lambda x: jnp.zeros((len(guesses), *x.shape), x.dtype), total)
    start = _Progress(searches, jnp.int32(0), jnp.int32(0), samples, total)
    *_, samples, total = jax.lax.while_loop(lambda state: state.number < count, turn, start)
    samples = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:runs], samples)
    return samples, jax.tree.map(lambda x: x / runs, total)


def _folded(x: Array) -> Array:
    """A few sums of a table's entries, which show a bend as well as all of it would."""
    width = max(1, min(x.size, _MEMORY_ENTRIES))
    return jnp.pad(x.ravel(), (0, -x.size % width)).reshape(-1, width).sum(0)


def _summed(search: steps.Search, counted: Array, *measures: PyTree) -> Measures:
    """The sum of the slopes of the runs that are `counted`."""

    def masked(x: Array) -> Array:
        return jnp.where(counted.reshape(-1, *(1,) * (x.ndim - 1)), x, 0)

    def table(x: Visits) -> Array:
        kept = Visits(places=x.places, amount=masked(x.amount), shape=x.shape)
        return for_each_time(Visits.mean, kept) * len(counted)

    def summed(*three: PyTree) -> Array:
        if is_visits(three[0]):
            return steps.slope(search, *map(table, three))
        return masked(steps.slope(search, *three)).sum(0)

    return jax.tree.map(summed, *measures, is_leaf=is_visits)
