"""One step of the discounted-FPD recursion, which every solver and agent shares.

With model m, stage cost c, ideal rule ri, weight w and the next step's value v:

    K  = gamma * m v                              the cost of the future
    v1 = -ln sum_a ri exp(-c - K)                 pointer 1: the step counts
    v0 = min_a K                                  pointer 0: the step is left to the fate
    v  = -ln(w exp(-v1) + (1 - w) exp(-v0))       the optimal pointer
    v  = w v1 + (1 - w) v0                        the fixed pointer

Without an ideal rule, v1 = min_a (c + K). Values here are in units of the temperature.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core import kernels
from dfpd_jax.core.kernels import computed_once, evenly, row_min, row_sum
from dfpd_jax.core.records import record
from dfpd_jax.tabular.stages import Stage


@record
class Backup:
    """The result of a backup, for all states or, without the first axis, for one.

    Attributes:
        value: `[S]`, and 0 in dead and terminal states.
        optimal_weight: `[S]`, the probability of pointer 1.
        soft_rule: `[S, A]`, the rule under pointer 1 before any allowance for near ties.
        soft_costs: `[S, A]`, c - ln ri + K.
        free_costs: `[S, A]`, K.
    """

    value: Array
    optimal_weight: Array
    soft_rule: Array
    soft_costs: Array
    free_costs: Array


def backup(stage: Stage, value: Array) -> Backup:
    """Goes one step back from the next step's `value`, `[S]`."""
    future = stage.future(value)
    soft_costs, free_costs = stage.cost + future, stage.barrier + future
    soft, free = row_min(soft_costs), row_min(free_costs)

    # From here on v1 = soft - ln(mass), and v0 = free.
    if stage.randomised:
        odds = jnp.exp(soft[..., None] - soft_costs)
        mass = row_sum(odds)
        soft_rule = odds * (1 / mass)[..., None]
    else:
        mass = jnp.ones_like(soft)
        soft_rule = evenly(soft_costs == soft[..., None], soft.dtype)

    if stage.pointer == "fixed":
        weight = stage.soft_weight
        new_value = weight * (soft - kernels.log(mass)) + stage.free_weight * free
    else:
        # The terms are scaled by the larger one that has any weight, so that their sum neither
        # underflows nor loses its one-sided derivative at w = 1.
        soft_leads = ((soft < free) & (stage.soft_weight > 0)) | (stage.free_weight == 0)
        gap = jnp.where(soft_leads, soft - free, free - soft)
        trailing = jnp.exp(jnp.minimum(gap, math.log(jnp.finfo(gap.dtype).max) - 8))
        soft_term = stage.soft_weight * mass * jnp.where(soft_leads, 1, trailing)
        mixture = soft_term + stage.free_weight * jnp.where(soft_leads, trailing, 1)
        weight = soft_term / mixture
        new_value = jnp.where(soft_leads, soft, free) - kernels.log(mixture)

    return Backup(
        value=jnp.where(stage.pinned, 0, new_value),
        optimal_weight=weight,
        soft_rule=soft_rule,
        soft_costs=soft_costs,
        free_costs=free_costs,
    )


def centre(value: Array, dead: Array, pinned: Array) -> tuple[Array, Array]:
    """Splits `value` into a part whose lowest entry that is not pinned is 0, and the offset.

    Rules depend on differences between values, which a growing offset would round away. Centring
    on the lowest also keeps one huge cost from spoiling the precision of the other states.
    Terminal states move with the rest, and dead ones stay at 0.
    """
    value = computed_once(value)
    offset = jnp.where(pinned, np.inf, value).min()
    offset = jnp.where(offset == np.inf, 0, offset)
    return jnp.where(dead, 0, value - offset), offset


def reported(value: Array, dead: Array) -> Array:
    """`value` as a plan gives it: infinite in dead states, and NaN where it has overflowed."""
    return jnp.where(dead, np.inf, value + 0 * jax.lax.stop_gradient(value))


def hidden_scale(stage: Stage, value: Array) -> Array:
    """`[S]`, the size of terms whose rounding errors remain however small the backed-up value is.

    They are the argument of a logarithm, and a cost that cancels against a terminal state's value.
    """
    scale = ((stage.free_weight > 0) | stage.randomised).astype(value.dtype)
    if stage.ending is None:
        return scale
    return scale + jnp.minimum(abs(value[stage.ending.state]), stage.ending.largest_cost)


def mix(optimal_weight: Array, soft_rule: Array, free_rule: Array) -> Array:
    """The rule with the pointer summed out."""
    weight = optimal_weight[..., None]
    return weight * soft_rule + (1 - weight) * free_rule


def rules(
    stage: Stage, value: Array, result: Backup, ties: str, ulps: int = 16
) -> tuple[Array, Array]:
    """The rules under pointers 1 and 0 of `result`, the backup of `value`, with ties settled.

    Costs tie if they are within `ulps` rounding units.
    """
    dtype = value.dtype
    best = row_min(result.free_costs)[..., None]
    nearby = (hidden_scale(stage, value) + abs(result.value))[..., None] + abs(best)
    scale = jnp.minimum(abs(value).max(), nearby)

    def near_lowest(costs: Array, own_rounding: bool) -> Array:
        low = row_min(costs)[..., None]
        return costs <= low + ulps * jnp.finfo(dtype).eps * (scale + own_rounding * abs(low))

    def settle(tied: Array) -> Array:
        if ties == "soft":
            return evenly(tied, dtype)
        rank = jnp.arange(tied.shape[-1], dtype=dtype) * (1 if ties == "first" else -1)
        rank = jnp.where(tied, rank.reshape((1,) * (tied.ndim - 1) + (-1,)), np.inf)
        return (rank == row_min(rank)[..., None]).astype(dtype)

    tied = near_lowest(result.free_costs, own_rounding=False)
    soft_rule: Any = result.soft_rule
    if not stage.randomised:
        soft_rule = settle(near_lowest(result.soft_costs, own_rounding=True))
    if ties != "soft":
        return soft_rule, settle(tied)

    # Tied actions that pointer 1 forbids, as happens with forbid=False, are a last resort.
    allowed = tied & (result.soft_costs < np.inf)
    costs = jnp.where(allowed.any(-1, keepdims=True), result.soft_costs, 0)
    costs = jnp.where(tied, costs, np.inf)
    if not stage.randomised:
        return soft_rule, settle(near_lowest(costs, own_rounding=True))
    odds = jnp.exp(row_min(costs)[..., None] - costs)
    return soft_rule, odds * (1 / row_sum(odds))[..., None]
