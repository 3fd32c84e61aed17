"""How long a twin is worth following.

A twin of an agent that learns may never rejoin its run: each difference in what they have learnt
leads to others. Once the first difference is forgotten, the later ones only add noise. So the twins
show how fast a difference fades, in the entry of the carry where that is slowest. An agent that
never forgets keeps its twins to the end.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import either
from dfpd_jax.xla.totals import across
from dfpd_jax.xla.tracing import is_key

# A twin lives for this many time constants, after which an eighth of a difference is left.
_CONSTANTS = 2.0
# A measurement ends so much sooner, while some of the twins that it began with are still there.
_MARGIN = 1.4
_ENOUGH = 16


class Watch(NamedTuple):
    """A measurement of how long the twins' differences from their runs take to fade.

    Attributes:
        first: The differences when it began.
        since: The tick at which it began.
        due: The tick from which on they are to be looked at again.
        lifetime: In ticks. It is long enough for the measurement to go on.
    """

    first: list[Array]
    since: Array
    due: Array
    lifetime: Array


def first_watch(twins: list[Array]) -> Watch:
    """Before any measurement, twins live for ever."""
    first = list(map(jnp.zeros_like, _differences(twins, twins)))
    return Watch(first, jnp.int32(0), jnp.float32(0), jnp.float32(np.inf))


def watched(
    watch: Watch, twins: list[Array], runs: list[Array], births: Array, now: Array
) -> Watch:
    """The watch at the tick `now`, at which it may end and begin again."""

    def look() -> Watch:
        # A fork takes a tick or two to show in all of the carry.
        last, same = _differences(twins, runs), births <= watch.since - 2
        shares = [_lasting(same, *pair) for pair in zip(watch.first, last, strict=True)]
        faded = -jnp.log(jnp.stack([jnp.float32(0.05), *shares]).max())
        known = across.bind(same.sum(dtype=jnp.float32)) >= _ENOUGH
        elapsed = (now - watch.since).astype(jnp.float32)
        measured = elapsed * _CONSTANTS / jnp.maximum(faded, _CONSTANTS / _MARGIN)
        # If too few are left to tell, it may be their lifetime that ended them.
        lifetime = jnp.where(known, measured, 2 * watch.lifetime)
        again = Watch(last, now, now + known * elapsed / 2, lifetime)
        onward = watch._replace(due=now + elapsed / 5, lifetime=jnp.fmax(watch.lifetime, measured))
        return either(known & (faded < _CONSTANTS / _MARGIN), onward, again)

    return jax.lax.cond(now >= watch.due, look, lambda: watch)


def _differences(twins: list[Array], runs: list[Array]) -> list[Array]:
    pairs = zip(twins, runs, strict=True)
    return [x.astype(jnp.result_type(x, np.float32)) - y for x, y in pairs if not is_key(y)]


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
