"""Newton's method for a stationary design, with each step solved as a matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.systems import solve_linear
from dfpd_jax.tabular.backup import Backup, backup, hidden_scale
from dfpd_jax.tabular.residuals import (
    ROUNDING_ULPS,
    SINGULAR_ULPS,
    cancelled,
    centred,
    drifts,
    excess_of,
    greedy_chain,
    is_settled,
    residual_of,
    shifts,
)
from dfpd_jax.tabular.stages import Stage

# Beyond this many states a Newton step costs as much as several backups, so these go first.
_NEWTON_STATES = 8
_GOOD_CONTRACTION = 0.7


def _newton_matrix(stage: Stage, result: Backup, diagonal: Any = 1) -> Array:
    """I - P, plus a constant in each live column to fix the shift that T cannot see."""
    dtype, states = result.value.dtype, len(result.value)
    live = (~stage.pinned).astype(dtype)
    matrix = -greedy_chain(stage, result).matrix
    if stage.ending is None:
        matrix += live[None] * (1 / states)
    return diagonal * np.eye(states, dtype=dtype) + live[:, None] * matrix


def _linearisation_error(stage: Stage, result: Backup, change: Array) -> Array:
    """`[S]`, a bound on the residual that a Newton step leaves, which saves a backup to find out.

    A soft minimum departs from its tangent by at most an eighth of the squared range of the moves
    (Hoeffding's lemma). A hard one departs only if another action takes the lead.
    """
    moved = stage.future(change)

    def overtaken(costs: Array) -> Array:
        leaders = jnp.where(costs == costs.min(-1, keepdims=True), costs + moved, -np.inf)
        return abs(leaders.max(-1) - (costs + moved).min(-1))

    error = (moved.max(-1) - moved.min(-1)) ** 2 / 8
    error += jnp.where(stage.free_weight > 0, overtaken(result.free_costs), 0)
    if result.split is not None:
        error += overtaken(result.split.model_costs)
    return error if stage.randomised else error + overtaken(result.soft_costs)


def _sweep(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Repeats the backup for as long as that converges fast. Says whether it arrived."""

    def step(state: Any) -> Any:
        value, before, _, _ = state
        result = backup(stage, value)
        residual = residual_of(stage, value, result)
        settled = is_settled(stage, value, result, residual, tolerance, cancelled(result))
        size = abs(residual).sum()
        return centred(stage, value + residual), size, size < _GOOD_CONTRACTION * before, settled

    first = start, jnp.array(np.inf, start.dtype), jnp.array(True), jnp.array(False)
    value, _, _, settled = jax.lax.while_loop(lambda s: s[2] & ~s[3], step, first)
    return value, settled


def find(stage: Stage, value: Array, tolerance: Any) -> tuple[Array, Array]:
    """Iterates from the centred `value`. Gives the last values, and whether they converged."""
    eps, (damping, least) = float(jnp.finfo(value.dtype).eps), shifts(value.dtype)
    rounding, limit = ROUNDING_ULPS * eps, 200 + 2 * len(value)
    # So many discounted steps could add up to a drift that rounding hides.
    toll = math.ceil(limit * 32 * eps / damping)

    def step(state: Any) -> Any:
        value, count, shift, _ = state
        result = backup(stage, value)
        residual = residual_of(stage, value, result)
        size = abs(result.value) + hidden_scale(stage, value)
        # A discount would magnify mere rounding, which nothing undoes on a cycle without cost.
        residual = jnp.where((shift > 0) & (abs(residual) <= rounding * size), 0, residual)
        change, pivot = solve_linear(_newton_matrix(stage, result, 1 + shift), residual)
        singular = ~(pivot > SINGULAR_ULPS * eps) & (shift == 0)
        value = centred(stage, jnp.where(singular, value, value + change))

        left = _linearisation_error(stage, result, change) + (shift + rounding) * abs(change)
        scale = abs(value) + jnp.minimum(
            size, abs(result.value + change) + hidden_scale(stage, value)
        )
        excess = excess_of(stage, left, scale + (count > limit // 2) * cancelled(result), tolerance)
        count += jnp.where(shift > 0, toll, 1).astype(count.dtype)
        shift = jnp.where(singular, damping, shift / 2 * drifts(shift, change, residual))
        hopeless = jnp.isnan(residual.sum()) | ((shift > 0) & (shift < least))
        return value, jnp.where(hopeless, limit + 1, count), shift, (excess <= 0) & ~singular

    settled = jnp.array(False)
    if len(value) > _NEWTON_STATES:
        value, settled = _sweep(stage, value, tolerance)
    first = value, jnp.int32(0), jnp.zeros((), value.dtype), settled
    value, _, _, settled = jax.lax.while_loop(lambda s: ~s[3] & (s[1] <= limit), step, first)
    return value, settled


def solve_linearised(stage: Stage, result: Backup, residual: Array) -> Array:
    """The change of the values that removes `residual`, to first order."""
    return solve_linear(_newton_matrix(stage, result), residual)[0]
