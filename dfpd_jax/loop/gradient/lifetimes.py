"""How long a twin is worth following.

A twin of an agent that learns may never rejoin its run: each difference in what they have learnt
leads to others. Once the first difference is forgotten, the later ones only add noise. So the twins
show how fast a difference fades, in the entry of the carry where that is slowest. An agent that
never forgets keeps its twins to the end.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.totals import across
from dfpd_jax.loop.gradient.twins import Twins

# A twin lives for this many time constants, after which a tenth of a difference is left.
_CONSTANTS = 2.25
_SHORTEST_LAG = 4
_ENOUGH = 16


class Watch(NamedTuple):
    """A measurement of how much of the twins' differences from their runs lasts for `lag` ticks.

    Attributes:
        first: The differences when it began.
        since: The tick at which it began.
        lag: Its length.
        faded: By how many nats the differences faded in the last few measurements.
        ticks: In how many ticks.
    """

    first: list[Array]
    since: Array
    lag: Array
    faded: Array
    ticks: Array

    @property
    def lifetime(self) -> Array:
        """In ticks. It is long enough for the measurement to go on."""
        return jnp.maximum(_CONSTANTS * self.ticks / self.faded, 1.5 * self.lag)


def first_watch(twins: Twins, carry: list[Any]) -> Watch:
    """Before any measurement, twins live for ever."""
    first = list(map(jnp.zeros_like, _differences(twins, carry)))
    return Watch(first, jnp.int32(0), jnp.int32(_SHORTEST_LAG), jnp.float32(0), jnp.float32(1))


def watched(watch: Watch, twins: Twins, carry: list[Any], now: Array) -> Watch:
    """The watch after a tick, at which it may end and begin again."""

    def measure() -> Watch:
        last = _differences(twins, carry)
        same = (twins.birth <= watch.since) & (twins.worth > 0)
        shares = [_lasting(same, *pair) for pair in zip(watch.first, last, strict=True)]
        share = jnp.stack([jnp.float32(0.05), *shares]).max()
        known = across.bind(same.sum(dtype=jnp.float32)) >= _ENOUGH
        faded, ticks = (
            watch.faded / 2 - known * jnp.log(jnp.minimum(share, 1)),
            watch.ticks / 2 + watch.lag,
        )
        lag = jnp.where(share > 0.5, 2 * watch.lag, watch.lag)
        lag = jnp.where(known & (share > 0.1), lag, jnp.maximum(watch.lag // 2, _SHORTEST_LAG))
        return Watch(last, now, lag, faded, ticks)

    return jax.lax.cond(now >= watch.since + watch.lag, measure, lambda: watch)


def _differences(twins: Twins, carry: list[Any]) -> list[Array]:
    pairs = (
        x
        for x in zip(twins.carry, carry, strict=True)
        if not jnp.issubdtype(x[1].dtype, jax.dtypes.prng_key)
    )
    return [x.astype(jnp.result_type(x, np.float32)) - y[None] for x, y in pairs]


def _lasting(same: Array, first: Array, last: Array) -> Array:
    """The regression of `last` on `first`: over all entries, or in one where it is surely more."""
    usable = same.reshape(-1, *(1,) * (first.ndim - 1)) & jnp.isfinite(first + last)
    first, last = (jnp.where(usable, x, 0) for x in (first, last))

    def total(x: Array) -> Array:
        return across.bind(x.sum(0))

    size = total(abs(first))
    first, last = (x / jnp.where(size > 0, size, 1)[None] for x in (first, last))
    square, overlap = total(first**2), total(first * last)
    slope = overlap / jnp.where(size > 0, square, 1)
    error = jnp.sqrt(total((first * (last - slope[None] * first)) ** 2)) / square
    alone = jnp.where((size > 0) & (square < 1 / _ENOUGH), abs(slope) - 2 * error, 0)
    weights = jnp.where(size > 0, size / size.max(initial=0), 0) ** 2
    pooled = (weights * overlap).sum() / (weights * square).sum()
    return jnp.fmax(abs(pooled), alone.max(initial=0)).astype(jnp.float32)
