"""A few twins that go along with a run, and find out what other choices would have earned.

At each tick a twin forks from the run: it takes one other option, and goes on with the same luck.
What it earns beyond the run is that option's credit. Then one twin must make room, and the others'
weights grow by their risk of having been that one. So an effect is counted however late it
comes, and the time goes to the twins that still differ from the run.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.kernels import cumulate, one_hot, pick
from dfpd_jax.core.sampling import draw

SLOTS = 4


class Twins(NamedTuple):
    """A run's twins. Every array has a first axis for their slots.

    Attributes:
        carry: The leaves of their carries that differ between runs.
        free: True in the slot that is empty.
        birth: The tick at which each forked, counting the start as 0.
        weight: What a unit of its extra reward adds to its credit.
        worth: About how much hangs on it.
        idle: For how many ticks its state has been the run's.
        credit: Its weighted extra reward so far.
    """

    carry: list[Array]
    free: Array
    birth: Array
    weight: Array
    worth: Array
    idle: Array
    credit: Array


def no_twins(carry: list[Any], dtype: Any) -> Twins:
    """Empty slots, which hold copies of a run's carry."""
    copies, zeros = [jnp.broadcast_to(x, (SLOTS, *x.shape)) for x in carry], jnp.zeros(SLOTS, dtype)
    return Twins(copies, one_hot(0, SLOTS), jnp.zeros(SLOTS, jnp.int32), *(zeros,) * 4)


def fork(
    key: Array, twins: Twins, carry: list[Any], birth: Any, gain: Array, rate: Array
) -> tuple[Twins, Array]:
    """Puts a copy of `carry` in the free slot, and draws its option in proportion to `rate`."""
    total, option = rate.sum(), draw(key, cumulate(rate))
    # A rate that is NaN must spoil the credit.
    weight = jnp.where(total == 0, 0, pick(gain, option) * (total / pick(rate, option)))

    def put(x: Any, slots: Array) -> Array:
        free = twins.free.reshape(-1, *(1,) * (slots.ndim - 1))
        return jnp.where(free, jnp.asarray(x, slots.dtype)[None], slots)

    new: Any = carry, True, birth, weight, total, 0, 0
    return jax.tree.map(put, Twins(*new), twins), jnp.where(total == 0, -1, option)


def review(
    key: Array,
    twins: Twins,
    carry: list[Any],
    places: list[bool],
    extra: Array,
    now: Any,
    lifetime: Array,
) -> tuple[Twins, tuple[Array, Array]]:
    """Credits the twins' `extra` rewards, and frees a slot. Gives its birth and its credit.

    A twin ends once its carry is the run's, or once it is older than `lifetime` and has the
    run's `places`.
    """
    differs = strays = jnp.zeros(SLOTS, bool)
    for own, run, place in zip(twins.carry, carry, places, strict=True):
        other = (own != run[None]).reshape(SLOTS, -1).any(1)
        differs |= other
        strays |= other & place
    credit = twins.credit + jnp.where(twins.weight == 0, 0, twins.weight * extra)
    idle, age = jnp.where(strays, 0, twins.idle + 1), now - twins.birth
    worth = jnp.where(differs & (strays | (age < lifetime)), twins.worth, 0)
    risk = _risks(worth * jax.lax.rsqrt((1 + age) * (1 + idle)))
    free = one_hot(draw(key, cumulate(risk)), SLOTS)
    growth = jnp.where(free | ~(worth > 0), 0, 1 / (1 - risk))
    ended = jnp.where(free, twins.birth, 0).sum(dtype=jnp.int32), jnp.where(free, credit, 0).sum()
    rest = twins.weight * growth, worth * growth, idle, jnp.where(free, 0, credit)
    return Twins(twins.carry, free, twins.birth, *rest), ended


def _risks(worth: Array) -> Array:
    """Each twin's probability of making room. Those at risk survive in proportion to `worth`."""
    empty = ~(worth > 0)
    worth = jnp.where(empty, 1, worth)
    exposed = jnp.ones(SLOTS, worth.dtype)
    for _ in range(SLOTS - 1):
        survival = (exposed.sum() - 1) * (worth / (exposed * worth).sum())
        exposed = jnp.where(survival <= 1, exposed, 0)
    risk = jnp.where(empty.any(), empty, jnp.where(exposed > 0, 1 - survival, 0))
    return risk / risk.sum()
