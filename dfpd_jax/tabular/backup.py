"""One step of the discounted-FPD recursion, which every solver and agent shares.

With model m, stage cost c, ideal rule ri, weight w and the next step's value v:

    K  = gamma * m v                              the cost of the future
    v1 = -ln sum_a ri exp(-c - K)                 pointer 1: the step counts
    v0 = min_a K                                  pointer 0: the step is left to the fate
    v  = -ln(w exp(-v1) + (1 - w) exp(-v0))       the optimal pointer
    v  = w v1 + (1 - w) v0                        the fixed pointer

Without an ideal rule, v1 = min_a (c + K). Values here are in units of the temperature, and leave
out the stage's `level`, which all states share.

Separate weights draw one pointer for the stage cost and one for the rule, which adds two cases to
the mixture: min_a (c + K) if only the cost counts, and -ln sum_a ri exp(-K) if only the rule does.
They are merged into v0 and v1 first, so "the pointer" is then the rule's.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import evenly
from dfpd_jax.core.records import record
from dfpd_jax.core.reductions import computed_once, row_min
from dfpd_jax.tabular.softening import mixture, soft_minimum
from dfpd_jax.tabular.stages import Stage


@record
class Split:
    """What separate weights add to a backup.

    Attributes:
        model_costs: `[S, A]`, c + K.
        given_soft: `[S]`, the probability that the stage cost counts, if the rule's pointer is 1.
        given_free: `[S]`, the same if it is 0.
    """

    model_costs: Array
    given_soft: Array
    given_free: Array


@record
class Backup:
    """The result of a backup, for all states or, without the first axis, for one.

    Attributes:
        value: `[S]`, and 0 in dead and terminal states.
        optimal_weight: `[S]`, the probability of pointer 1.
        soft_rule: `[S, A]`, the rule under pointer 1 before any allowance for near ties.
        soft_costs: `[S, A]`, c + K.
        free_costs: `[S, A]`, K.
        split: What separate weights add, or None.
    """

    value: Array
    optimal_weight: Array
    soft_rule: Array
    soft_costs: Array
    free_costs: Array
    split: Split | None


def backup(stage: Stage, future: Array) -> Backup:
    """Goes one step back, given the cost of the future, `[S, A]`."""
    soft_costs, free_costs = computed_once(stage.cost + future), stage.barrier + future
    free_value = row_min(free_costs)
    if stage.ideal_rule is None:
        soft_value, soft_rule = row_min(soft_costs), greedy(soft_costs)
    else:
        soft_value, soft_rule = soft_minimum(stage.ideal_rule, soft_costs)

    split = None
    if (apart := stage.apart) is not None:
        model_costs = apart.stage_cost + free_costs
        rule_value, rule = soft_minimum(apart.ideal_rule, apart.surcharge + free_costs)
        soft_value, given_soft = mixture(apart.given_soft, soft_value, rule_value, stage.pointer)
        model_value = row_min(model_costs)
        free_value, given_free = mixture(apart.given_free, model_value, free_value, stage.pointer)
        soft_rule = mix(given_soft.on, soft_rule, rule)
        split = Split(model_costs=model_costs, given_soft=given_soft.on, given_free=given_free.on)

    value, odds = mixture(stage.weight, soft_value, free_value, stage.pointer)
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


def mix(optimal_weight: Array, soft_rule: Array, free_rule: Array) -> Array:
    """The rule with the pointer summed out."""
    weight = optimal_weight[..., None]
    return weight * soft_rule + (1 - weight) * free_rule


def reported(value: Array, dead: Array) -> Array:
    """`value` as a plan gives it: infinite in dead states, and NaN where it has overflowed."""
    return jnp.where(dead, np.inf, value + 0 * jax.lax.stop_gradient(value))
