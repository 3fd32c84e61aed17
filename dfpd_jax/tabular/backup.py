"""One step of the discounted-FPD recursion, which every solver and agent shares.

With model m, stage cost c, ideal rule ri, weight w and the next step's value v:

    K  = gamma * m v                              the cost of the future
    v1 = -ln sum_a ri exp(-c - K)                 pointer 1: the step counts
    v0 = min_a K                                  pointer 0: the step is left to the fate
    v  = -ln(w exp(-v1) + (1 - w) exp(-v0))       the optimal pointer
    v  = w v1 + (1 - w) v0                        the fixed pointer

Without an ideal rule, v1 = min_a (c + K). Values here are in units of the temperature.

Separate weights draw one pointer for the stage cost and one for the rule, which adds two cases to
the mixture: min_a (c + K) if only the cost counts, and -ln sum_a ri exp(-K) if only the rule does.
They are merged into v0 and v1 first, so "the pointer" is then the rule's.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core import kernels
from dfpd_jax.core.kernels import evenly
from dfpd_jax.core.records import record
from dfpd_jax.core.reductions import computed_once, row_min, row_sum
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
        soft_costs: `[S, A]`, c - ln ri + K.
        free_costs: `[S, A]`, K.
        split: What separate weights add, or None.
    """

    value: Array
    optimal_weight: Array
    soft_rule: Array
    soft_costs: Array
    free_costs: Array
    split: Split | None


class _Case(NamedTuple):
    """A value of the pointers, or several merged. Its own value is low - ln(mass).

    It adds weight * mass * exp(-low) to the optimal pointer's mixture.
    """

    weight: Array
    low: Array
    mass: Any = None
    known: Any = None  # Weight times value, for cases that were merged under the fixed pointer.

    @property
    def term(self) -> Array:
        return self.weight if self.mass is None else self.weight * self.mass

    @property
    def weighted_value(self) -> Array:
        if self.known is not None:
            return self.known
        return self.weight * (self.low if self.mass is None else self.low - kernels.log(self.mass))


def _terms(first: _Case, second: _Case, pointer: str) -> tuple[Array, Array, Array]:
    """Two cases' odds, and the value that their mixture has apart from the sum of those."""
    if pointer == "fixed":
        return first.weight, second.weight, first.weighted_value + second.weighted_value
    # The terms are scaled by the larger one that has any weight, so that their sum neither
    # underflows nor loses its one-sided derivative at w = 1.
    leads = ((first.low < second.low) & (first.weight > 0)) | (second.weight == 0)
    gap = jnp.where(leads, first.low - second.low, second.low - first.low)
    trailing = jnp.exp(jnp.minimum(gap, math.log(jnp.finfo(gap.dtype).max) - 8))
    odds = first.term * jnp.where(leads, 1, trailing), second.term * jnp.where(leads, trailing, 1)
    return *odds, jnp.where(leads, first.low, second.low)


def _merged(first: _Case, second: _Case, pointer: str, default: Any) -> tuple[_Case, Array]:
    """Two cases as one, and the first's probability within it, or `default` if it has no weight."""
    first_odds, second_odds, low = _terms(first, second, pointer)
    weight = first_odds + second_odds
    share = jnp.where(weight == 0, default, first_odds / jnp.where(weight == 0, 1, weight))
    return _Case(weight, low, known=low if pointer == "fixed" else None), share


def backup(stage: Stage, value: Array) -> Backup:
    """Goes one step back from the next step's `value`, `[S]`."""
    return backup_from(stage, stage.future(value))


def backup_from(stage: Stage, future: Array) -> Backup:
    """The same, given the cost of the future, `[S, A]`."""
    soft_costs, free_costs = stage.cost + future, stage.barrier + future
    soft, free = (
        _Case(stage.soft_weight, row_min(soft_costs)),
        _Case(stage.free_weight, row_min(free_costs)),
    )
    if stage.randomised:
        odds = jnp.exp(soft.low[..., None] - soft_costs)
        soft = soft._replace(mass=row_sum(odds))
        soft_rule = odds * (1 / soft.mass)[..., None]
    else:
        soft_rule = evenly(soft_costs == soft.low[..., None], future.dtype)

    split = None
    if stage.apart is None:
        soft_odds, free_odds, new_value = _terms(soft, free, stage.pointer)
    else:
        apart, ideal_rule = stage.apart, stage.apart.ideal_rule
        model_costs = apart.stage_cost + free_costs
        odds = jnp.where(ideal_rule == 0, 1, ideal_rule) * jnp.exp(free.low[..., None] - free_costs)
        # Dividing by the rule's own sum makes this exactly 1 where the future is level.
        whole = row_sum(ideal_rule)
        rule_only = _Case(apart.rule_only, free.low, row_sum(odds) / (whole + (whole == 0)))
        model_only = _Case(apart.model_only, row_min(model_costs))
        ones, given_soft = _merged(soft, rule_only, stage.pointer, True)
        zeros, given_free = _merged(model_only, free, stage.pointer, stage.soft_weight == 1)
        soft_odds, free_odds, new_value = _terms(ones, zeros, stage.pointer)
        soft_rule = mix(given_soft, soft_rule, odds * (1 / row_sum(odds))[..., None])
        split = Split(model_costs=model_costs, given_soft=given_soft, given_free=given_free)

    weight = soft_odds
    if stage.pointer == "optimal":
        weight = soft_odds / (soft_odds + free_odds)
        new_value -= kernels.log(soft_odds + free_odds)
    return Backup(
        value=jnp.where(stage.pinned, 0, new_value),
        optimal_weight=weight,
        soft_rule=soft_rule,
        soft_costs=soft_costs,
        free_costs=free_costs,
        split=split,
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
