"""Newton's method for a stationary design, with each step solved as a matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.systems import solve_linear
from dfpd_jax.tabular.backup import Backup
from dfpd_jax.tabular.residuals import (
    ROUNDING_ULPS,
    SINGULAR_ULPS,
    Tolerance,
    Values,
    drifts,
    is_relative,
    shifts,
    survey,
)
from dfpd_jax.tabular.stages import Stage

# Beyond this many states a Newton step costs as much as several backups, so these go first.
_NEWTON_STATES = 8
_GOOD_CONTRACTION = 0.7


def _solve(
    stage: Stage, rule: Array, residual: Array, shift: Any = 0
) -> tuple[Array, Array, Array]:
    """Solves (I - P) change + common = residual. Also gives the least pivot."""
    dtype, states = residual.dtype, len(residual)
    live, unit = (~stage.pinned).astype(dtype), np.eye(states, dtype=dtype)
    moves = stage.chain(rule).matrix * (1 - unit)
    # As a sum, the diagonal keeps a rare move that 1 - P would round away.
    leaving = stage.leak + moves.sum(-1)
    matrix = unit * jnp.where(stage.pinned, 1, leaving + shift)[:, None] - moves * live[None]
    # The same number in each live column makes the sum of the change stand for the common part.
    tie = is_relative(stage).astype(dtype) * (1 / states)
    if not stage.episodic:
        matrix += tie * live[:, None] * live[None]
    change, pivot = solve_linear(matrix, residual)
    return change, tie * change.sum(), pivot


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
    error += jnp.where(stage.weight.off > 0, overtaken(result.free_costs), 0)
    if result.split is not None:
        error += overtaken(result.split.model_costs)
    return error if stage.randomised else error + overtaken(result.soft_costs)


def _sweep(stage: Stage, start: Values, tolerance: Tolerance) -> tuple[Values, Array]:
    """Repeats the backup for as long as that converges fast. Says whether it arrived."""

    def step(state: Any) -> Any:
        values, before, _, _ = state
        now = survey(stage, values)
        common = now.common(stage)
        rest = jnp.where(stage.pinned, 0, now.residual - common)
        size, settled = abs(rest).sum() + abs(common), now.excuses(stage, now.residual, tolerance)
        values = values.moved(stage, rest, common, settled)
        return values, size, size < _GOOD_CONTRACTION * before, settled

    first = start, jnp.array(np.inf, start.high.dtype), jnp.array(True), jnp.array(False)
    values, _, _, settled = jax.lax.while_loop(lambda s: s[2] & ~s[3], step, first)
    return values, settled


def find(stage: Stage, values: Values, tolerance: Tolerance) -> tuple[Values, Array]:
    """Iterates from `values`. Gives the last ones, and whether they converged."""
    dtype, states = values.high.dtype, len(values.high)
    eps, (damping, least) = float(jnp.finfo(dtype).eps), shifts(dtype)
    limit = 200 + 2 * states
    # A discounted system is regular, and a rough solution of it is refined by the next step.
    least_pivot = eps * jnp.where(stage.leak[0] > 0, ROUNDING_ULPS, SINGULAR_ULPS)

    def step(state: Any) -> Any:
        values, count, shift, _ = state
        now = survey(stage, values)
        residual = now.beyond_noise()
        change, common, pivot = _solve(stage, now.rule, residual, shift)
        singular = ~(pivot > least_pivot) & (shift == 0)
        change, common = jnp.where(singular, 0, change), jnp.where(singular, 0, common)

        moved = abs(change).max()
        left = (
            _linearisation_error(stage, now.result, change) + (shift + ROUNDING_ULPS * eps) * moved
        )
        settled = now.excuses(stage, jnp.where(singular, residual, left), tolerance, moved)
        shift = jnp.where(singular, damping, shift / 2 * drifts(shift, change, residual))
        hopeless = ~jnp.isfinite(now.residual.sum()) | ((shift > 0) & (shift < least))
        count = jnp.where(hopeless, limit, count) + 1
        return values.moved(stage, change, common, settled), count, shift, settled & ~hopeless

    settled = jnp.array(False)
    if states > _NEWTON_STATES:
        values, settled = _sweep(stage, values, tolerance)
    else:  # The first step is seldom the last, and judging a step costs a third of it.
        now = survey(stage, values)
        *move, pivot = _solve(stage, now.rule, now.residual)
        values = values.moved(stage, *(jnp.where(pivot > least_pivot, x, 0) for x in move))
    first = values, jnp.int32(0), jnp.zeros((), dtype), settled
    values, _, _, settled = jax.lax.while_loop(lambda s: ~s[3] & (s[1] <= limit), step, first)
    return values, settled


def solve_linearised(stage: Stage, rule: Array, residual: Array) -> tuple[Array, Array]:
    """The change of the values, and the common part, that remove `residual` to first order."""
    return _solve(stage, rule, residual)[:2]
