"""One step of the discounted-FPD recursion: the paper's Proposition 4.

Every solver and agent shares it. With model m, stage cost c, ideal rule ri, weight w and the next
step's value v:

    future     = gamma * m v
    soft_value = -ln sum_a ri exp(-c - future)                       pointer 1: the step counts
    free_value = min_a future                                        pointer 0: left to the fate
    value      = -ln(w exp(-soft_value) + (1 - w) exp(-free_value))  the optimal pointer
    value      = w soft_value + (1 - w) free_value                   the fixed pointer

Without an ideal rule, the soft value is min_a (c + future). Values here are in units of the
temperature, and leave out the stage's `level`, which all states share. A risk measure
(`risk.py`) replaces the means: those over next states in c and the future, and the fixed pointer's.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.tabular.separate_weights import Split
from dfpd_jax.tabular.softening import mix, mixture, soft_minimum
from dfpd_jax.tabular.stages import Future, Stage
from dfpd_jax.xla.operations import evenly
from dfpd_jax.xla.reductions import computed_once, row_min


@record
class Backup:
    """The result of a backup, for all states or, without the first axis, for one.

    Attributes:
        value: `[S]`, and 0 in dead and terminal states.
        optimal_weight: `[S]`, the probability of pointer 1.
        soft_rule: `[S, A]`, the rule under pointer 1 before any allowance for near ties.
        soft_costs: `[S, A]`, c + future.
        free_costs: `[S, A]`, the future.
        split: What separate weights add, or None.
    """

    value: Array
    optimal_weight: Array
    soft_rule: Array
    soft_costs: Array
    free_costs: Array
    split: Split | None


def backup(stage: Stage, future: Future) -> Backup:
    """Goes one step back, given `stage.future(v)`."""
    chex.assert_equal_shape([stage.cost, *future])
    soft_costs = computed_once(stage.cost + future.with_cost)
    free_costs = stage.barrier + future.alone
    free_value = row_min(free_costs)
    if stage.ideal_rule is None:
        soft_value, soft_rule = row_min(soft_costs), greedy(soft_costs)
    else:
        soft_value, soft_rule = soft_minimum(stage.ideal_rule, soft_costs)

    split = None
    if stage.apart is not None:
        soft_value, soft_rule, free_value, split = stage.apart.merge(
            soft_value, soft_rule, free_value, free_costs, stage.pointer
        )

    value, odds = mixture(stage.weight, soft_value, free_value, stage.pointer)
    if stage.gamble is not None and stage.pointer == "fixed":
        value = stage.gamble.on_pointer(odds, soft_value, free_value)
    return Backup(
        value=jnp.where(stage.pinned, 0, value if stage.toll is None else value + stage.toll),
        optimal_weight=odds.on,
        soft_rule=soft_rule,
        soft_costs=soft_costs,
        free_costs=free_costs,
        split=split,
    )


def greedy(costs: Array) -> Array:
    """The rule that is even over the actions whose cost is exactly the lowest."""
    return evenly(costs == row_min(costs)[..., None], costs.dtype)


def free_rule_of(result: Backup, choose: Callable[[Array, bool], Array]) -> Array:
    """The rule under pointer 0, given `choose(costs, whether they include the stage cost)`."""
    rule = choose(result.free_costs, False)
    if result.split is None:
        return rule
    return mix(result.split.given_free, choose(result.split.model_costs, True), rule)


def reported(value: Array, dead: Array) -> Array:
    """`value` as a plan gives it: infinite in dead states, and NaN where it has overflowed."""
    return jnp.where(dead, np.inf, value + 0 * jax.lax.stop_gradient(value))
