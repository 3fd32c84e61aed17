"""Soft minima, -ln sum p exp(-x), that keep every digit of a small result.

Written with a plain exponential and logarithm, such a sum has an error of one rounding unit however
small it is. A small weight or a high temperature makes whole values smaller than that.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.xla.operations import inverse, log_or_zero
from dfpd_jax.xla.reductions import computed_once, row_min, row_sum

_SERIES_REACH = 0.25


@record
class Odds:
    """The probabilities of a pointer's two values. Both are kept, since either may be tiny.

    Attributes:
        on: That of 1.
        off: That of 0.
        logit: About ln(on / off). It has no derivative.
    """

    on: Array
    off: Array
    logit: Array


def odds_of(on: Array, off: Array) -> Odds:
    """The odds of two probabilities that sum to 1."""
    logit = log_or_zero(on) - log_or_zero(off)
    logit = jnp.where(on == 0, -np.inf, jnp.where(off == 0, np.inf, logit))
    return Odds(on=on, off=off, logit=jax.lax.stop_gradient(logit))


def soft_minimum(shares: Array, costs: Array) -> tuple[Array, Array]:
    """-ln sum shares * exp(-costs) along the last axis, and each term's part of that sum."""
    low = jax.lax.stop_gradient(row_min(costs))
    powers, changes = _exp_and_expm1(low[..., None] - costs)
    terms = computed_once(shares * powers)
    total = row_sum(terms)
    value = low - log_total(total, row_sum(shares * changes))
    return value, terms * inverse(total)[..., None]


def mixture(odds: Odds, on: Array, off: Array, pointer: str) -> tuple[Array, Odds]:
    """The value of drawing a pointer whose cases are worth `on` and `off`, and its best odds."""
    if pointer == "fixed":
        return odds.on * on + odds.off * off, jax.tree.map(lambda x: x + jnp.zeros_like(on), odds)
    # Starting from the likelier case, the other is a correction, with a slope also at weight 0.
    logit = odds.logit - jax.lax.stop_gradient(on - off)

    def likelier(a: Array, b: Array) -> Array:
        return jnp.where(logit > 0, a, b)

    major, minor = likelier(odds.on, odds.off), likelier(odds.off, odds.on)
    gap = likelier(on - off, off - on)
    # At a weight of 0 or 1 the gap only scales the slope, which must stay finite through two of
    # these, or a saturated sigmoid before them would get 0 times inf.
    most = math.log(jnp.finfo(gap.dtype).max)
    gap = jnp.where(minor == 0, jax.lax.stop_gradient(jnp.minimum(gap, most / 2 - 8)), gap)
    power, change = _exp_and_expm1(jnp.minimum(gap, most - 8))
    total = major + minor * power
    value = likelier(on, off) - log_total(total, minor * change)
    minor *= power * inverse(total)
    major = 1 - minor
    return value, Odds(on=likelier(major, minor), off=likelier(minor, major), logit=logit)


def _exp_and_expm1(x: Array) -> tuple[Array, Array]:
    """XLA's own expm1 costs several exponentials, and does not vectorise in float64."""
    power, near = jnp.exp(x), abs(x) < _SERIES_REACH
    small, terms = jnp.where(near, x, 0), 12 if x.dtype == jnp.float64 else 6
    series = small * (1 / math.factorial(terms))
    for n in range(terms - 1, 0, -1):
        series = (series + 1 / math.factorial(n)) * small
    return power, jnp.where(near, series, power - 1)


def log_total(total: Array, change: Array) -> Array:
    """ln(total), where `change` is `total - 1` with the digits that a total near 1 has lost."""
    near = change > -0.5
    rounded = jnp.where(near, 1 + change, total)
    return jnp.log(rounded) + jnp.where(abs(change) < 0.5, change - (rounded - 1), 0)


def levelled(odds: Odds, on: Array, off: Array, pointer: str) -> tuple[Array, Odds]:
    """The value of a pointer whose cases cost `on` and `off`, and its odds with that taken out."""
    level, tilted = mixture(odds, on, off, pointer)
    if pointer == "optimal":
        # Odds this small only scale the values. So they are kept from underflowing to a tie.
        limits = jnp.finfo(level.dtype)
        least = jax.lax.stop_gradient(jnp.minimum(odds.on * limits.eps, math.sqrt(limits.tiny)))
        tilted = dataclasses.replace(tilted, on=jnp.where(tilted.on < least, least, tilted.on))
    return level, jax.tree.map(computed_once, tilted)


def mix(optimal_weight: Array, soft_rule: Array, free_rule: Array) -> Array:
    """The rule with the pointer summed out."""
    weight = optimal_weight[..., None]
    return weight * soft_rule + (1 - weight) * free_rule
