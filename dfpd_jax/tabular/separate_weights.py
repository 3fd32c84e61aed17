"""One weight for the stage cost and another for the rule.

Each has a pointer of its own, which adds two cases to the backup's mixture: min_a (c + K) if only
the cost counts, and -ln sum_a ri exp(-K) if only the rule does. They are merged into the free and
the soft value first, so "the pointer" is then the rule's.
"""

import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.tabular.prices import Prices
from dfpd_jax.tabular.softening import Odds, levelled, mix, mixture, odds_of, soft_minimum
from dfpd_jax.xla.operations import inverse
from dfpd_jax.xla.reductions import row_min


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
class Apart:
    """What a stage needs for the two cases in which only one of the two pointers is 1.

    Attributes:
        stage_cost: `[S, A]`, c.
        ideal_rule: `[S, A]`, ri.
        surcharge: `[S, A]`, what an action costs beyond what `ideal_rule` can show.
        given_soft: The ideal odds that the stage cost counts, if the rule does.
        given_free: The same if it does not.
    """

    stage_cost: Array
    ideal_rule: Array
    surcharge: Array
    given_soft: Odds
    given_free: Odds

    def counted(self, weight: Odds) -> Array:
        """The ideal probability that the stage cost counts, given the rule's `weight`."""
        return weight.on * self.given_soft.on + weight.off * self.given_free.on

    def merge(
        self, soft_value: Array, soft_rule: Array, free_value: Array, future: Array, pointer: str
    ) -> tuple[Array, Array, Array, Split]:
        """The first three with the two further cases merged in, and what those add to a backup."""
        model_costs = self.stage_cost + future
        rule_value, rule = soft_minimum(self.ideal_rule, self.surcharge + future)
        soft_value, given_soft = mixture(self.given_soft, soft_value, rule_value, pointer)
        free_value, given_free = mixture(self.given_free, row_min(model_costs), free_value, pointer)
        split = Split(model_costs=model_costs, given_soft=given_soft.on, given_free=given_free.on)
        return soft_value, mix(given_soft.on, soft_rule, rule), free_value, split


def separate(prices: Prices, model: Odds, rule: Odds, pointer: str) -> tuple[Array, Odds, Apart]:
    """A stage's level, its weight and the rest, from the odds of the two pointers."""
    assert prices.ideal_rule is not None
    nothing = jnp.zeros_like(prices.common)
    given = [levelled(x, prices.common, nothing, pointer) for x in _conditional(model, rule)]
    (soft_level, given_soft), (free_level, given_free) = given
    return *levelled(rule, soft_level, free_level, pointer), Apart(
        stage_cost=prices.cost,
        ideal_rule=prices.ideal_rule,
        surcharge=jnp.broadcast_to(prices.surcharge, prices.cost.shape).astype(nothing.dtype),
        given_soft=given_soft,
        given_free=given_free,
    )


def _conditional(model: Odds, rule: Odds) -> tuple[Odds, Odds]:
    """The odds of the model's pointer if the rule's is 1, and if it is 0.

    The two agree as often as they can. A case that never occurs takes the odds that give each
    weight its one-sided derivative.
    """
    # The kink where the weights are equal gets the mean slope, except at the corners.
    gap = jnp.where(model.on + rule.on > 1, rule.off - model.off, model.on - rule.on)
    top, bottom = (model.off == 0) & (rule.off == 0), (model.on == 0) & (rule.on == 0)
    rule_only = jnp.where(top, model.off, jnp.maximum(-gap, 0))
    model_only = jnp.where(bottom, model.on, jnp.maximum(gap, 0))
    both = jnp.where(top, rule.on - model.off, jnp.minimum(model.on, rule.on))
    neither = jnp.where(bottom, rule.off - model.on, jnp.minimum(model.off, rule.off))

    def given(whole: Array, on: Array, off: Array, default: Array) -> Odds:
        scale = inverse(jnp.where(whole == 0, 1, whole))
        on = jnp.where(whole == 0, default, on * scale)
        return odds_of(on, jnp.where(whole == 0, ~default, off * scale))

    return given(rule.on, both, rule_only, jnp.array(True)), given(
        rule.off, model_only, neither, top
    )
