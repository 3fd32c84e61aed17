"""A stationary design: from the fixed point to the numbers of a plan."""

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.options import Options
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.backup import reported
from dfpd_jax.tabular.plans import Rules
from dfpd_jax.tabular.prices import price
from dfpd_jax.tabular.stages import build_stage
from dfpd_jax.tabular.stationary.fixed_point import earning_rules, fixed_point
from dfpd_jax.tabular.stationary.residuals import survey
from dfpd_jax.tabular.transitions import Transitions


def stationary_design(
    model: Transitions, ideal: Aims, options: Options
) -> tuple[Array, Array, Rules, Array]:
    """The value, the gain, the rules, and whether they were found."""
    temperature, leak = options.temperature, options.complement("gamma")
    stage = build_stage(
        price(model, ideal, temperature, options.gamma, options.risk), ideal, options
    )
    start = jnp.full(len(stage.dead), 0 * temperature)  # XLA is slow to fold a large constant.
    values, converged = fixed_point(stage, start, options.tolerance)
    seen = survey(stage, values)
    soft_rule, free_rule, earned = earning_rules(stage, values, seen, options.ties)
    high, low, gain = values.high, values.low, values.gain + stage.level
    if not stage.episodic:
        first, discounted = jnp.argmin(stage.dead), leak > 0
        high += jnp.where(discounted, gain / jnp.where(discounted, leak, 1), -high[first])
        low -= jnp.where(discounted, 0, low[first])
        gain = jnp.where(discounted, 0, gain)
        # A state that is as good as the first shows 0, and not the rounding of a difference.
        level = ~discounted & (abs(high + low) <= seen.noise / 4)
        low -= jax.lax.stop_gradient(jnp.where(level, high + low, 0))
    value = reported((high + low) * temperature, stage.dead)
    return (
        value,
        gain * temperature,
        Rules.of(seen.result, soft_rule, free_rule),
        converged & earned.all() & ~jnp.isnan(value).any(),
    )
