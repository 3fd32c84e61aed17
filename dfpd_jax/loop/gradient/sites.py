"""The marked choices of a run: how fast each option gains probability, and how to force it.

An option's *lever* is a smooth number whose rise makes it likelier. For a draw that is its
probability. For a rule that jumps it is minus its gap, and the gain per unit of the lever is the
density of the gap at 0. That is estimated from the decisions that lie nearest to a jump.
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.loop.failures import RULE_SLACK
from dfpd_jax.xla.operations import inverse, one_hot
from dfpd_jax.xla.steering import Mark
from dfpd_jax.xla.totals import across

# A soft rule counts as a jump if the near gaps span this many nats.
_STEEP = 8
_DISTANCES = 2.0 ** np.arange(-24, 8)
_FIRST_TICKS = 16


class Tally(NamedTuple):
    """How far a site's decisions have been from a jump, in lengths of a probe.

    Attributes:
        counts: Of those within each of the `_DISTANCES`, and of all, over the block.
        reach: The distance that counts as near.
        ticks: How many have passed.
    """

    counts: Array
    reach: Array
    ticks: Array


class Offer(NamedTuple):
    """The options that a site did not take, flat.

    Attributes:
        gain: The probability that each gains per unit of its lever.
        rate: About how much hangs on each, for a typical move of the numbers.
        steep: Whether a soft rule counts as a jump, for each of its rows, or None.
        tally: The site's, or None.
    """

    gain: Array
    rate: Array
    steep: Array | None = None
    tally: Tally | None = None


def options(mark: Mark) -> int:
    """The number of a mark's options."""
    return math.prod(mark.shape)


def first_tally(mark: Mark) -> Tally | None:
    """A site's tally before any decision."""
    counts = jnp.zeros(len(_DISTANCES) + 1, jnp.float32)
    return None if mark.drawn else Tally(counts, jnp.float32(0), jnp.int32(0))


def levers(mark: Mark, operands: list[Array]) -> Array:
    """`[N]`."""
    if mark.drawn:
        total = operands[1].sum(-1, keepdims=True)
        return (operands[1] * inverse(total + (total == 0))).ravel()
    return -operands[1].ravel()


def forced(mark: Mark, first: Array, option: Array) -> Array:
    """A mark's result, with `option` taken instead if it is one of the mark's own."""
    shape = mark.shape
    chosen = one_hot(option, options(mark)).reshape(shape)
    if mark.drawn:
        return jnp.where(chosen.any(-1), (option % shape[-1]).astype(first.dtype), first)
    return jnp.where(chosen.any(-1, keepdims=True), chosen.astype(first.dtype), first)


def lawful(mark: Mark, rule: Array, option: Array) -> Array:
    """An agent's rule that allows a forced action, even if it had no probability."""
    least = jnp.finfo(rule.dtype).tiny ** 0.5
    return jnp.where(one_hot(option, len(rule)) & (rule == 0), least, rule)


def flattened_if(steep: Array, operands: list[Array]) -> Array:
    """A soft rule. Where it counts as a jump, only its steepness has a derivative."""
    rule, gaps, rivals, sizes, _ = operands
    scale = jax.lax.stop_gradient(gaps * rivals) * (sizes - jax.lax.stop_gradient(sizes))
    still = jax.lax.stop_gradient(rule)
    change = still * ((still * scale).sum(-1, keepdims=True) - scale)
    return jnp.where(steep, still + change, rule)


def near_share(decisions: int) -> float:
    """The share of so many decisions that count as near to a jump. More allow a smaller bias."""
    return min(0.1, 0.08 * (200_000 / decisions) ** 0.2)


def offer(
    mark: Mark, operands: list[Array], speeds: Array, tally: Tally | None, share: float
) -> Offer:
    """What a site offers, given the `speeds` of its levers, `[N]`.

    `share` of the decisions in its `tally` count as near to a jump.
    """
    chex.assert_shape(speeds, (options(mark),))
    if tally is None:  # Only a draw has none.
        index, chances = operands
        taken = _one_hot_rows(index, chances.shape[-1])
        gain = (~taken).astype(speeds.dtype).ravel()
        if mark.whole:  # Any other rule is not what it was taken for.
            fits = (abs(chances.sum() - 1) <= RULE_SLACK) & (taken & (chances > 0)).any()
            gain *= jnp.where(fits, 1, np.nan)
        return Offer(gain, gain * speeds)

    rule, gaps, rivals, sizes, stake = operands
    speed = speeds.reshape(gaps.shape)
    gaps, rivals = jnp.maximum(gaps, 0), (rivals > 0) & (stake > 0)
    distances = jnp.where(rivals & (gaps > 0), gaps / speed, np.inf).min(-1).ravel()
    tally = _tallied(tally, distances, share)
    width = tally.reach.astype(speed.dtype) * speed

    near, steep = rivals & (gaps < width), None
    if mark.soft:
        steep = (rivals & (width * sizes > _STEEP)).any(-1, keepdims=True)
        near &= steep
    # Only the nearest rival takes over. Several that tie share the gain.
    behind = jnp.where(near, gaps * sizes, np.inf)
    near &= behind <= behind.min(-1, keepdims=True) * (1 + 2.0**-10)
    # The kernel's negative tail cancels half of the bias from the density's own slope.
    kernel = (1 - gaps / width) * (2 - 3 * gaps / width) / width
    shared = near.sum(-1, speed.dtype, keepdims=True) * (1 - rule)
    gain = jnp.where(near, kernel / shared, 0)
    rate = jnp.where(near, abs(gain) * speed * stake, 0)
    return Offer(gain.ravel(), rate.ravel(), steep, tally)


def _tallied(tally: Tally, distances: Array, share: float) -> Tally:
    """The tally after one more tick. Once it is large, it takes only some ticks, to save time."""

    def counted() -> Tally:
        within = distances[:, None] < _DISTANCES[None].astype(distances.dtype)
        seen = jnp.append(within.sum(0, jnp.float32), np.float32(len(distances)))
        counts = tally.counts + across.bind(seen)
        return Tally(counts, _reach(counts, share), tally.ticks)

    due = (tally.ticks < _FIRST_TICKS) | (tally.ticks % 7 == 0)
    return jax.lax.cond(due, counted, lambda: tally)._replace(ticks=tally.ticks + 1)


def _one_hot_rows(index: Array, size: int) -> Array:
    """`one_hot` for an index of any shape."""
    places = jax.lax.broadcasted_iota(jnp.int32, (*index.shape, size), index.ndim)
    return places == index.astype(jnp.int32)[..., None]


def _reach(counts: Array, share: float) -> Array:
    """The distance within which `share` of the decisions lie.

    Real jumps have an even density near 0. Where it thins out instead, the gaps only change their
    size, and the reach stops short of them.
    """
    within, wanted, edges = counts[:-1], share * counts[-1], _DISTANCES.astype(np.float32)
    quarter = jnp.concatenate([within[:2], within[:-2]])
    thins = within > 8 * quarter + 8 + 12 * jnp.sqrt(quarter + 1)
    most = jnp.where(within > wanted, edges * jnp.maximum(wanted / (within + 1), 0.5), edges[-1])
    return jnp.where(thins, edges / 2, most).min()
