"""The rules of a backup, where several actions may be equally good."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import evenly
from dfpd_jax.core.reductions import row_min, row_sum
from dfpd_jax.tabular.backup import Backup, hidden_scale, mix
from dfpd_jax.tabular.stages import Stage

# From this many entries on, it pays to skip the tie rule if nothing ties.
_WORTH_A_BRANCH = 1000


def free_rule_of(result: Backup, choose: Callable[[Array, bool], Array]) -> Array:
    """The rule under pointer 0, given `choose(costs, whether they include the stage cost)`."""
    rule = choose(result.free_costs, False)
    if result.split is None:
        return rule
    return mix(result.split.given_free, choose(result.split.model_costs, True), rule)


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

    def choose(costs: Array, own_rounding: bool) -> Array:
        tied = near_lowest(costs, own_rounding)
        if tied.size < _WORTH_A_BRANCH:
            return share_out(tied)
        ones = tied.astype(dtype)
        return jax.lax.cond((row_sum(ones) == 1).all(), lambda: ones, lambda: share_out(tied))

    def share_out(tied: Array) -> Array:
        if ties != "soft":
            return settle(tied)
        # Tied actions that pointer 1 forbids, as happens with forbid=False, are a last resort.
        allowed = tied & (result.soft_costs < np.inf)
        costs = jnp.where(allowed.any(-1, keepdims=True), result.soft_costs, 0)
        costs = jnp.where(tied, costs, np.inf)
        if not stage.randomised:
            return settle(near_lowest(costs, own_rounding=True))
        odds = jnp.exp(row_min(costs)[..., None] - costs)
        return odds * (1 / row_sum(odds))[..., None]

    soft_rule = result.soft_rule
    if not stage.randomised:
        soft_rule = settle(near_lowest(result.soft_costs, own_rounding=True))
    return soft_rule, free_rule_of(result, choose)
