"""How near a rule is to jumping to another action, which only a score's gradient asks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.tabular.stages import Stage
from dfpd_jax.xla.choices import contested
from dfpd_jax.xla.operations import evenly, inverse, log_or_zero
from dfpd_jax.xla.reductions import row_min, row_sum


class Contest(NamedTuple):
    """How the actions compare, `[A]`.

    Attributes:
        tied: True for the best.
        costs: What they were compared by.
        slack: How far each cost may be off.
        close: True for those that the costs alone could not tell from the best.
        effects: What a learner's evidence has added to the costs, or None.
        evidence: The size of its change to the model's row, or None.
    """

    tied: Array
    costs: Array
    slack: Array
    close: Array
    effects: Array | None
    evidence: Array | None


def marked(
    stage: Stage,
    growth: Array,
    rule: Array,
    contest: Contest,
    with_cost: bool,
    stake: Array,
    soft: bool = False,
) -> Array:
    """The rule, marked with how near it is to a jump."""
    possible = contest.costs < np.inf
    leaders = evenly(contest.tied, rule.dtype)

    def lead(x: Array) -> Array:
        return row_sum(leaders * jnp.where(possible, x, 0))[..., None]

    gaps = jnp.where(possible, contest.costs, 0) - lead(contest.costs)
    sizes = stage.future_size + lead(stage.future_size)
    if with_cost:
        sizes += stage.cost_size[..., None] + 1
    else:
        sizes *= growth
    if contest.effects is not None and contest.evidence is not None:
        learnt = contest.effects - lead(contest.effects)
        # Actions with the same prior differ only by their evidence, which fades.
        alike = contest.close | (abs(gaps - learnt) <= 4 * contest.slack)
        gaps = jnp.where(contest.close, learnt, gaps)
        sizes *= contest.evidence + lead(contest.evidence) + ~alike
    rivals = possible & (leaders < 1 if soft else ~contest.tied) & (sizes > 0)
    sizes = jnp.where(rivals, sizes, 1)
    gaps = jnp.where(rivals, gaps, 0) * inverse(sizes)
    return contested(rule, gaps, rivals, sizes=sizes, stake=stake, soft=soft)


def value_growth(stage: Stage) -> Array:
    """1, with the derivative of the logarithm of the values' scale.

    That is the probability that a cost counts where it is likeliest to. At a low temperature it
    changes by many orders, which says nothing about which action leads.
    """
    counted = stage.counted.mean()
    change = log_or_zero(counted)
    if stage.pointer == "optimal":
        costs = row_min(stage.cost)
        lead = jnp.where(costs > costs.min(), costs, np.inf).min() - costs.min()
        # Where two states trade places as the cheapest, this makes a gap about straight in `lead`.
        least = costs.min() + jnp.arcsinh(jnp.where(lead < np.inf, lead, 0) / 2)
        rest = 1 - jax.lax.stop_gradient(jax.nn.sigmoid(jax.scipy.special.logit(counted) - least))
        change = rest * (change - least)
    return 1 + (change - jax.lax.stop_gradient(change))
