"""The length of a difference's step, chosen by what it does to a few trial runs.

A step should be as long as it can be, for less noise. But the runs at its two ends must stay alike,
the slope must be the same as over a shorter step, and both ends must be valid. None of that has
units, so it does not matter how the number is written.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.loop.visits import is_visits

MOST_TRIALS = 16
# How unlike the runs at the two ends may be. Independent runs have 1.
_UNLIKE = 0.3
# By what share a slope may differ from that over a very short step.
_BEND = 0.06
# A number is on the edge of what is valid if so many ever shorter steps fail on one side.
_EDGE_FAILURES = 4


class Search(NamedTuple):
    """Where the search for one step stands.

    Attributes:
        step: The one to try next, or to use.
        side: 0 for a central difference, and otherwise the side that is valid, 1 or -1.
        most: The longest step that is still thought good.
        failures: How many trials in a row were invalid.
        last: The last valid step, or 0.
        slopes: What each trial run gave for it.
        done: Whether `step` is final.
    """

    step: Array
    side: Array
    most: Array
    failures: Array
    last: Array
    slopes: Any
    done: Array


def first_search(step: Array, example: Any) -> Search:
    """A search that starts from `step`. `example` is shaped like the results of the trial runs."""
    zero, slopes = jnp.zeros_like(step), [jnp.zeros(x.shape, x.dtype) for x in _reals(example)]
    return Search(step, zero, zero + np.inf, jnp.int32(0), zero, slopes, jnp.bool_(False))


def ends(search: Search) -> Array:
    """`[2]`, where to evaluate."""
    return search.step * jnp.where(
        search.side == 0, jnp.array([-1, 1]), search.side * jnp.array([1, 2])
    )


def slope(search: Search, centre: Array, first: Array, second: Array) -> Array:
    """The slope at 0 of the parabola through the values there and at the two `ends`."""

    def rise(x: Array) -> Array:
        return jnp.where(jnp.isinf(x) & (x == centre), 0, x - centre)

    one_sided = search.side * (4 * rise(first) - rise(second))
    found = jnp.where(search.side == 0, rise(second) - rise(first), one_sided) / (2 * search.step)
    return found.astype(centre.dtype)


def refined(search: Search, guess: Array, runs: int, *trials: Any) -> Search:
    """The search after trial runs at 0 and at the two ends: each a pair of measures and memories."""
    measures, step, last = [x[0] for x in trials], search.step, search.last
    valid = jnp.stack([_is_valid(measures[0], x) for x in measures[1:]])
    slopes = [slope(search, *x) for x in zip(*map(_reals, trials), strict=True)]

    # More runs have less noise, and so deserve less bias.
    care = min(1.0, (2000 / runs) ** 0.2)
    longer, shorter = jnp.maximum(step, last), jnp.minimum(step, last)
    bend = _bend(slopes, search.slopes) * longer**2 / (longer**2 - shorter**2)
    straight = jnp.maximum(longer * jnp.sqrt(_BEND * care**2 / bend), shorter / 8)
    most = jnp.where((last > 0) & (bend > 0), jnp.minimum(search.most, straight), search.most)
    pair = jax.tree.map(lambda x, y: jnp.where(search.side == 0, x, y), measures[1], measures[0])
    wanted = jnp.minimum(
        step * jnp.clip(_UNLIKE * care / _unlike(pair, measures[2]), 1 / 8, 64), most
    )
    done = (last > 0) & (wanted <= 1.25 * longer) & (wanted >= longer / 3)
    # A second step that is too like the first would not show a bend.
    wanted = jnp.where(~done & (wanted > step / 1.5) & (wanted < step * 1.25), step / 2, wanted)
    good = Search(wanted, search.side, most, jnp.int32(0), step, slopes, done)

    edge = (search.failures + 1 == _EDGE_FAILURES) & (search.side == 0) & valid.any()
    bad = search._replace(
        step=jnp.where(edge, guess, jnp.where(last > 0, jnp.minimum(last / 2, step / 8), step / 8)),
        side=jnp.where(edge, jnp.where(valid[1], 1, -1), search.side).astype(step.dtype),
        most=jnp.where(edge, np.inf, step / 4),
        failures=search.failures + 1,
    )
    return jax.tree.map(
        lambda old, x, y: jnp.where(search.done, old, jnp.where(valid.all(), x, y)).astype(
            old.dtype
        ),
        search,
        good,
        bad,
    )


def _reals(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_visits)
    return [x for x in leaves if not is_visits(x) and jnp.issubdtype(x.dtype, jnp.floating)]


def _is_valid(centre: Any, moved: Any) -> Array:
    """Whether no measure has become NaN or infinite."""
    pairs = zip(jax.tree.leaves(centre), jax.tree.leaves(moved), strict=True)
    return jnp.array([(jnp.isfinite(y) | ~jnp.isfinite(x)).all() for x, y in pairs]).all()


def _scaled(*arrays: Array) -> list[Array]:
    """`[runs, N]` each, finite, and in a unit whose squares cannot overflow."""
    tables = [jnp.where(jnp.isfinite(x), x, 0).reshape(len(x), -1) for x in arrays]
    unit = sum(abs(x).max(initial=0) for x in tables)
    return [x / jnp.where(unit > 0, unit, 1) for x in tables]


def _unlike(first: Any, second: Any) -> Array:
    """How unlike the paired runs are, on average over the measures that differ at all."""

    def share(a: Any, b: Any) -> Array:
        if is_visits(a):
            chance = (a.places != jnp.roll(b.places, 1, 0)).mean()
            a, b, ratio = a.places, b.places, (a.places != b.places).mean() / chance
        else:
            a, b = _scaled(a, b)
            ratio = (a - b).var(0).sum() / (a.var(0) + b.var(0)).sum()
        # If only the moved runs vary, the ratio is 1 however few of them do.
        changed = (a != b).reshape(len(a), -1).any(1).mean()
        return jnp.minimum(jnp.nan_to_num(ratio), changed).astype(jnp.float32)

    shares = jnp.array(jax.tree.leaves(jax.tree.map(share, first, second, is_leaf=is_visits)))
    return shares.sum() / jnp.maximum((shares > 0).sum(), 1)


def _bend(slopes: list[Array], others: list[Array]) -> Array:
    """The greatest share by which a mean slope differs between two steps, beyond its noise."""

    def share(a: Array, b: Array) -> Array:
        a, b = _scaled(a, b)
        noise = (a - b).var(0).sum() / len(a)
        change = jnp.linalg.norm((a - b).mean(0)) - 3 * jnp.sqrt(noise)
        size = jnp.maximum(jnp.linalg.norm(a.mean(0)), jnp.linalg.norm(b.mean(0)))
        return jnp.where(change > 0, change / size, 0).astype(jnp.float32)

    return jnp.array([0.0, *map(share, slopes, others)]).max()
