"""Which forks of a block's runs get one of its few slots, and for how long.

Each tick, a lottery decides which twins stay and which forks begin. The winners' weights grow by
their risk of having lost. So an effect is counted however late it comes, and the time goes where
most hangs on it.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Index
from dfpd_jax.core.sampling import draw
from dfpd_jax.xla.operations import cumulate, pick, take

# For each run of the block.
SLOTS = 3
# A twin's claim to its slot falls with the root of its age and its idle time, beyond these.
_OLD, _IDLE = 48, 8
_ROUNDS = 6


class Slots(NamedTuple):
    """Who holds a block's slots. Every array has one entry for each.

    Attributes:
        owner: The run that the twin forked from.
        birth: The tick at which it did, counting the start as 0.
        weight: What a unit of its extra reward adds to its credit.
        worth: About how much hangs on it, and 0 once it has ended.
        idle: For how many ticks its state has been the run's.
    """

    owner: Array
    birth: Array
    weight: Array
    worth: Array
    idle: Array


def empty_slots(runs: int, dtype: DTypeLike) -> Slots:
    """The slots of a block of `runs`."""
    owner = jnp.tile(jnp.arange(runs, dtype=jnp.int32), SLOTS)
    return Slots(owner, -jnp.ones_like(owner), *(jnp.zeros(len(owner), dtype),) * 3)


def propose(key: Array, gain: Array, rate: Array) -> tuple[Array, Array, Array]:
    """Draws one of a run's options in proportion to `rate`. Also gives its weight and its worth."""
    chex.assert_equal_shape([gain, rate])
    total, option = rate.sum(), draw(key, cumulate(rate))
    weight = jnp.where(total == 0, 0, pick(gain, option) * (total / pick(rate, option)))
    return jnp.where(total == 0, -1, option), weight, total


def allot(key: Array, slots: Slots, now: Array, weights: Array, worths: Array) -> Slots:
    """Holds the lottery between the twins and each run's proposal. New twins are born `now`."""
    chex.assert_shape([weights, worths], (len(slots.owner) // SLOTS,))
    count, age = len(slots.owner), (now - slots.birth).astype(worths.dtype)
    claims = slots.worth * jax.lax.rsqrt((1 + age / _OLD) * (1 + slots.idle / _IDLE))
    staying, joining = jnp.split(winners(key, jnp.append(claims, worths), count), [count])

    def ranks(flags: Array) -> Array:
        return jnp.where(flags, jnp.cumsum(flags, dtype=jnp.int32) - 1, count)

    runs = jnp.where(joining > 0, jnp.arange(len(worths), dtype=jnp.int32), -1)
    queue = jnp.full(count + 1, -1, jnp.int32).at[ranks(joining > 0)].set(runs)
    owner = take(queue, ranks(staying == 0))
    new, owner = owner >= 0, jnp.where(owner >= 0, owner, slots.owner)
    return Slots(
        owner=owner,
        birth=jnp.where(new, now, slots.birth),
        weight=jnp.where(new, take(weights * joining, owner), slots.weight * staying),
        worth=jnp.where(new, take(worths * joining, owner), slots.worth * staying),
        idle=jnp.where(new, 0, slots.idle),
    )


def winners(key: Array, claims: Array, prizes: int) -> Array:
    """One over its chance for each of at most `prizes` winners, and 0 for the others.

    Chances are in proportion to the `claims`, up to 1.
    """
    claims = jnp.where(claims > 0, claims / claims.max(), 0)

    def lower(_: Index, bar: Array) -> Array:
        sure = claims >= bar
        left = prizes * (1 - 2.0**-12) - sure.sum(dtype=bar.dtype)
        return jnp.fmin(bar, jnp.where(sure, 0, claims).sum() / jnp.maximum(left, 0))

    bar = jax.lax.fori_loop(0, _ROUNDS, lower, jnp.array(np.inf, claims.dtype))
    chances = jnp.where(claims > 0, claims / bar, 0)
    # The chances lie end to end round a circle of whole numbers, which rounding cannot disturb.
    # Those that cross its zero win.
    arcs = jnp.where(chances < 1, chances * 2.0**32, 0).astype(jnp.uint32)
    ends = jax.random.bits(key, (), jnp.uint32) + jnp.cumsum(arcs, dtype=jnp.uint32)
    return jnp.where(chances >= 1, 1, jnp.where(ends < arcs, 1 / chances, 0))
