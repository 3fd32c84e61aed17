"""The rules of a backup, where several actions may be equally good.

Costs tie if rounding could have put them in either order. The choice under pointer 0 changes
behaviour a great deal and the value hardly at all, so it must not hang on the precision. There the
costs that the values came from count as good to five digits, in float64 too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.tabular.backup import Backup, free_rule_of
from dfpd_jax.tabular.contests import Contest, marked, value_growth
from dfpd_jax.tabular.prices import COST_ERROR
from dfpd_jax.tabular.softening import soft_minimum
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.xla.operations import evenly, log_or_zero
from dfpd_jax.xla.reductions import row_min, row_sum

# Each of two costs may be off by this many rounding units.
_ULPS = 8
# From this many entries on, it pays to skip the tie rule if nothing ties.
_WORTH_A_BRANCH = 1000


class Faint(NamedTuple):
    """What a learner's evidence adds to each action, `[A]`, also where it is too faint to show.

    Attributes:
        cost: To the stage cost.
        future: To the cost of the future.
        size: The size of its change to the model's row.
        lift: A factor on all three, which keeps them from underflowing.
    """

    cost: Array
    future: Array
    size: Array
    lift: float


def rules(
    stage: Stage,
    result: Backup,
    ties: str,
    size: Array,
    unit: float,
    faint: Faint | None = None,
    whole: Stage | None = None,
) -> tuple[Array, Array]:
    """The rules under pointers 1 and 0, with ties settled.

    Args:
        stage: The stage, or one state's row of it.
        result: Its backup.
        ties: "soft", "first" or "last".
        size: `[S]`, the size of the values whose rounding is in the cost of the future.
        unit: Their relative error.
        faint: What tells apart actions that would otherwise tie, if the model was learnt.
        whole: The whole stage, if `stage` is a row.
    """
    dtype, growth = result.value.dtype, value_growth(whole or stage)

    def near_lowest(costs: Array, with_cost: bool) -> Contest:
        if with_cost:
            own = unit * (size + stage.cost_size + abs(row_min(costs))) + stage.cost_error
            slack = _ULPS * (own[..., None] + unit * stage.future_size)
        else:
            slack = _ULPS * (unit * size[..., None] + max(unit, COST_ERROR) * stage.future_size)
        if stage.gamble is not None:
            slack += _ULPS * stage.gamble.noise
        tied = _overlapping(costs, slack)
        if faint is None:
            return Contest(tied, costs, slack, tied, None, None)
        effects = faint.future + faint.cost if with_cost else faint.future
        lowest = row_min(jnp.where(tied, effects, np.inf))[..., None]
        # Evidence that differs by more than this was seen in the costs, and the prior offset it.
        unseen = (~tied | (effects - lowest <= 4 * faint.lift * slack)).all(-1, keepdims=True)
        best = _overlapping(jnp.where(tied, effects * unseen, np.inf), slack * faint.size)
        return Contest(best, costs, slack, tied, effects / faint.lift, faint.size / faint.lift)

    def settle(tied: Array) -> Array:
        if ties == "soft":
            return evenly(tied, dtype)
        rank = jnp.arange(tied.shape[-1], dtype=dtype) * (1 if ties == "first" else -1)
        rank = jnp.where(tied, rank.reshape((1,) * (tied.ndim - 1) + (-1,)), np.inf)
        return (rank == row_min(rank)[..., None]).astype(dtype)

    def choose(costs: Array, with_cost: bool, stake: Array) -> Array:
        contest = near_lowest(costs, with_cost)
        return marked(stage, growth, share_quickly(contest.tied), contest, with_cost, stake)

    def share_quickly(tied: Array) -> Array:
        if tied.size < _WORTH_A_BRANCH:
            return share_out(tied)
        ones = tied.astype(dtype)
        return jax.lax.cond((row_sum(ones) == 1).all(), lambda: ones, lambda: share_out(tied))

    def share_out(tied: Array) -> Array:
        if ties != "soft":
            return settle(tied)
        # Tied actions that pointer 1 forbids, as happens with forbid=False, are a last resort.
        allowed = (tied & (result.soft_costs < np.inf)).any(-1, keepdims=True)
        costs = jnp.where(tied, jnp.where(allowed, result.soft_costs, 0), np.inf)
        if stage.ideal_rule is None:
            return settle(near_lowest(costs, with_cost=True).tied)
        _, rule = soft_minimum(jnp.where(allowed, stage.ideal_rule, 1), costs)
        return jnp.where(tied.sum(-1, dtype, keepdims=True) == 1, tied, rule)

    weight = result.optimal_weight
    if stage.ideal_rule is None:
        contest = near_lowest(result.soft_costs, with_cost=True)
        soft_rule = marked(stage, growth, settle(contest.tied), contest, True, weight)
    else:
        costs = result.soft_costs - log_or_zero(stage.ideal_rule)
        costs = jnp.where(stage.ideal_rule > 0, costs, np.inf)
        best = _overlapping(costs, 0)
        contest = near_lowest(costs, with_cost=True)._replace(tied=best, close=best & False)
        soft_rule = marked(stage, growth, result.soft_rule, contest, True, weight, soft=True)
    return soft_rule, free_rule_of(result, functools.partial(choose, stake=1 - weight))


def _overlapping(costs: Array, slack: Array | float) -> Array:
    """Which costs could be the lowest, if each may be off by its `slack`."""
    return costs - slack <= row_min(costs + slack)[..., None]
