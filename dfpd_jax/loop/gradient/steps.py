"""The length of a difference's step, chosen by what it does to a few trial runs.

A step should be as long as it can be, for less noise. But the runs at its two ends must stay alike,
the slope must be the same as over a shorter step, and both ends must be valid. And some runs must
choose otherwise, or the jumps would be missed. None of that has units, so it does not matter how
the number is written.
"""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Index, Numeric, PyTree
from dfpd_jax.core.records import either
from dfpd_jax.loop.measuring import Sample
from dfpd_jax.loop.visits import is_visits

MOST_TRIALS = 20
# How unlike the runs at the two ends may be, where independent runs have 1, and by what share a
# slope may differ from that over a very short step. Both are lower where there is little noise.
_UNLIKE = 0.55
_BEND = 0.06
# How many runs, at the least, should choose otherwise at the two ends.
_CHANGED = 400
# A number is on the edge of what is valid if so many ever shorter steps fail on one side.
_EDGE_FAILURES = 4
# A number is taken to change no choice if so many leaps show none.
_LEAP, _LEAPS = 1024, 4


class Search(NamedTuple):
    """Where the search for one step stands.

    Attributes:
        step: The one to try next, or to use.
        side: 0 for a central difference, and otherwise the side that is valid, 1 or -1.
        most: The longest step that is still thought good.
        failures: How many trials in a row were invalid.
        leaps: How many more to take in search of a changed choice.
        least: The shortest step at which enough runs change, as far as is known.
        last: The step of the last valid trial, or 0.
        slopes: What each run gave in it.
        same: Which runs did not change in it.
        done: Whether `step` is final.
    """

    step: Array
    side: Numeric
    most: Numeric
    failures: Index
    leaps: Index
    least: Numeric
    last: Numeric
    slopes: list[Array]
    same: Array
    done: Array


def first_search(step: Array, example: Sample) -> Search:
    """A search that starts from `step`. `example` is shaped like the results of the trial runs."""
    slopes = [jnp.zeros(x.shape, x.dtype) for x in reals(example)]
    same, done = jnp.zeros(example.path.shape, bool), jnp.bool_(False)
    search = Search(step, 0.0, np.inf, 0, _LEAPS, 0.0, 0.0, slopes, same, done)
    return jax.tree.map(
        lambda x: jnp.asarray(x, step.dtype if type(x) is float else jnp.result_type(x)), search
    )


def ends(search: Search) -> Array:
    """`[2]`, where to evaluate."""
    return search.step * jnp.where(
        search.side == 0, jnp.array([-1, 1]), search.side * jnp.array([1, 2])
    )


def slope(search: Search, centre: Array, first: Array, second: Array) -> Array:
    """The slope at 0 of the parabola through the values there and at the two `ends`."""
    chex.assert_equal_shape([centre, first, second])

    def rise(x: Array) -> Array:
        return jnp.where(jnp.isinf(x) & (x == centre), 0, x - centre)

    one_sided = search.side * (4 * rise(first) - rise(second))
    found = jnp.where(search.side == 0, rise(second) - rise(first), one_sided) / (2 * search.step)
    return found.astype(centre.dtype)


def refined(search: Search, guess: Array, runs: int, *trial: Sample) -> Search:
    """The search after trial runs at 0 and at the two ends."""
    valid = jnp.stack([_is_valid(trial[0].measures, x.measures) for x in trial[1:]])
    same = (trial[1].path == trial[0].path) & (trial[2].path == trial[0].path)
    blank, afresh = (
        same.all() & (search.leaps > 0),
        search._replace(last=0, most=np.inf, failures=0),
    )
    lopsided = valid.any() & (search.side == 0)
    starved = search.least > search.step / 2
    edge = lopsided & (starved | (search.failures + 1 == _EDGE_FAILURES))
    further = jnp.where(starved, search.step, guess)
    leap = search._replace(step=search.step * _LEAP, leaps=search.leaps - 1, least=np.inf)
    again = afresh._replace(step=guess, side=0, leaps=0, least=0)
    ways = [
        (search.done, search),
        (valid.all() & blank & (search.leaps > 1), leap),
        (valid.all() & blank, again),
        (valid.all(), _adjusted(search, runs, same, trial)),
        (edge, afresh._replace(step=further, side=jnp.where(valid[1], 1, -1))),
        ((search.least == np.inf) & (search.failures > 1), again),
    ]
    result = search._replace(
        step=search.step / 8, most=search.step / 2, failures=search.failures + 1
    )
    for condition, way in reversed(ways):
        result = either(condition, way, result)
    return jax.tree.map(lambda x, y: x.astype(y.dtype), result, search)


def finished(search: Search) -> Search:
    """A search that has run out of trials, with the last step that was valid."""
    unsure = ~search.done & (search.last > 0)
    return search._replace(
        step=jnp.where(unsure, search.last, search.step), done=jnp.ones_like(unsure)
    )


def _adjusted(search: Search, runs: int, same: Array, trial: Sequence[Sample]) -> Search:
    """The search after a valid trial."""
    step, last, values = search.step, search.last, reals(trial[0])
    slopes = [slope(search, *x) for x in zip(*map(reals, trial), strict=True)]
    longer, shorter = jnp.maximum(step, last), jnp.minimum(step, last)
    noises = [_noise(x, runs) for x in slopes[: len(reals(trial[0].measures))]]
    noise = jnp.nan_to_num(jnp.exp(jnp.nanmean(jnp.log(jnp.array(noises)))), nan=0.3)
    # In runs that chose alike every time, a bend shows with no noise at all.
    bends = (
        _bend(new, old, x, shorter, group)
        for new, old, x in zip(slopes, search.slopes, values, strict=True)
        for group in (jnp.ones_like(same), same & search.same)
    )
    bend = jnp.array([0.0, *bends]).max()
    straight = longer * jnp.sqrt(jnp.minimum(noise, _BEND) * (1 - (shorter / longer) ** 2) / bend)
    most = jnp.where((last > 0) & (bend > 0), jnp.minimum(search.most, straight), search.most)
    near = jax.tree.map(lambda x, y: jnp.where(search.side == 0, x, y), trial[1], trial[0])
    unlike = jnp.minimum(2 * jnp.sqrt(noise), _UNLIKE)
    alike = step * jnp.clip(unlike / _unlike(near.measures, trial[2].measures), 1 / 8, 64)
    plenty = -jnp.log(same.mean() + 0.5 / len(same)) / min(0.25, _CHANGED / runs)
    least = jnp.where(same.all(), 0, step / plenty)
    wanted = jnp.minimum(alike, jnp.maximum(most, jnp.minimum(least, step)))
    done = (wanted <= 1.25 * longer) & (wanted >= longer / 3) & (last > 0)
    # A second step that is too like the first would not show a bend.
    repeats = ~done & (wanted > step / 1.5) & (wanted < step * 1.25)
    wanted = jnp.where(repeats, step / 2, jnp.where(done, jnp.minimum(wanted, longer), wanted))
    return Search(wanted, search.side, most, 0, 0, least, step, slopes, same, done)


def reals(tree: PyTree) -> list[Array]:
    """The arrays of real numbers in a pytree."""
    leaves = jax.tree.leaves(tree, is_visits)
    return [x for x in leaves if not is_visits(x) and jnp.issubdtype(x.dtype, jnp.floating)]


def _is_valid(centre: PyTree, moved: PyTree) -> Array:
    """Whether no measure has become NaN or infinite."""
    pairs = zip(jax.tree.leaves(centre), jax.tree.leaves(moved), strict=True)
    return jnp.array([(jnp.isfinite(y) | ~jnp.isfinite(x)).all() for x, y in pairs]).all()


def _scaled(*arrays: Array) -> list[Array]:
    """`[runs, N]` each, finite, and in a unit whose squares cannot overflow."""
    tables = [jnp.where(jnp.isfinite(x), x, 0).reshape(len(x), -1) for x in arrays]
    unit = sum(abs(x).max(initial=0) for x in tables)
    return [x / jnp.where(unit > 0, unit, 1) for x in tables]


def _unlike(first: PyTree, second: PyTree) -> Array:
    """How unlike the paired runs are, on average over the measures that differ at all."""

    def share(x: PyTree, y: PyTree) -> Array:
        if is_visits(x):
            a, b = x.places, y.places
            ratio = (a != b).mean() / (a != jnp.roll(b, 1, 0)).mean()
        else:
            a, b = _scaled(x, y)
            ratio = (a - b).var(0).sum() / (a.var(0) + b.var(0)).sum()
        # If only the moved runs vary, the ratio is 1 however few of them do.
        changed = (a != b).reshape(len(a), -1).any(1).mean()
        return jnp.minimum(jnp.nan_to_num(ratio), changed).astype(jnp.float32)

    shares = jnp.array(jax.tree.leaves(jax.tree.map(share, first, second, is_leaf=is_visits)))
    return shares.sum() / jnp.maximum((shares > 0).sum(), 1)


def _noise(slopes: Array, runs: int) -> Array:
    """The error of a measure's slope after all the `runs`, as a share of its size, or NaN for 0."""
    (x,) = _scaled(slopes)
    return jnp.clip(jnp.sqrt(x.var(0).sum() / runs / (x.mean(0) ** 2).sum()), 0.002, 0.3)


def _bend(a: Array, b: Array, values: Array, step: Array, group: Array) -> Array:
    """The share by which a `group`'s mean slope differs between two steps, beyond its noise."""
    rounding = 64 * jnp.finfo(values.dtype).eps * abs(values) / step
    a, b, rounding = (jnp.where(group[:, None], x, 0) for x in _scaled(a, b, rounding))
    count = group.sum()

    def length(x: Array) -> Array:
        return jnp.sqrt((x.sum(0) ** 2).sum())

    spread = jnp.where(group[:, None], a - b - (a - b).sum(0, keepdims=True) / count, 0)
    change = length(a - b) - 3 * jnp.sqrt((spread**2).sum()) - length(rounding)
    share = change / jnp.maximum(length(a), length(b))
    return jnp.where((change > 0) & (count >= 4), share, 0).astype(jnp.float32)
