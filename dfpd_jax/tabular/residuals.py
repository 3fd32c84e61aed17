"""The equation T(h) = h + g of a stationary design, as both of its solvers see it."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import evenly
from dfpd_jax.core.reductions import row_min
from dfpd_jax.tabular.backup import Backup, centre, hidden_scale, mix
from dfpd_jax.tabular.chains import Chain
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.ties import free_rule_of

ROUNDING_ULPS = 8
SINGULAR_ULPS = 256


def greedy_chain(stage: Stage, result: Backup) -> Chain:
    """T's Jacobian, P."""

    def greedy(costs: Array, _: bool) -> Array:
        return evenly(costs == row_min(costs)[..., None], costs.dtype)

    return stage.chain(mix(result.optimal_weight, result.soft_rule, free_rule_of(result, greedy)))


def centred(stage: Stage, value: Array) -> Array:
    """`[S]`, `value` less its lowest entry."""
    return centre(value, stage.dead, stage.pinned)[0]


def residual_of(stage: Stage, value: Array, result: Backup) -> Array:
    """`[S]`, T(h) - h - g."""
    if stage.ending is None:
        return centred(stage, result.value) - value
    gain = -stage.leak * value[stage.ending.state]
    return jnp.where(stage.pinned, 0, result.value - gain - value)


def excess_of(stage: Stage, error: Array, scale: Array, tolerance: Any) -> Array:
    """How far the worst `error` is beyond both the tolerance and the rounding of `scale`."""
    rounding = ROUNDING_ULPS * jnp.finfo(error.dtype).eps * scale
    return jnp.where(stage.pinned, 0, error - jnp.maximum(tolerance, rounding)).max()


def cancelled(result: Backup) -> Array:
    """`[S]`, the best action's future. A negative cost can cancel it, and leave its rounding."""
    best = result.soft_costs == row_min(result.soft_costs)[..., None]
    future = row_min(jnp.where(best, result.free_costs, np.inf))
    return jnp.where(future == np.inf, 0, abs(future))


def is_settled(
    stage: Stage, value: Array, result: Backup, residual: Array, tolerance: Any, hidden: Array
) -> Array:
    """Whether `residual` is small enough to stop, where terms of size `hidden` were `cancelled`."""
    scale = abs(value) + abs(result.value) + hidden_scale(stage, value) + hidden
    return excess_of(stage, abs(residual), scale, tolerance) <= 0


def shifts(dtype: Any) -> tuple[float, float]:
    """The first and the least discount with which to take a step for a rule that splits the chain.

    Such a step makes the parts' values drift apart by their difference in gain over the discount,
    until leaving the dearer part pays. While they drift the discount is halved. Below the least,
    the values would be so large that rounding hid the residual, so there is no single gain.
    """
    eps = float(jnp.finfo(dtype).eps)
    return 4 * math.sqrt(eps), 64 * eps


def drifts(shift: Array, change: Array, residual: Array) -> Array:
    """Whether only the discount kept a step finite."""
    return shift * abs(change).max() > abs(residual).max() / 8
