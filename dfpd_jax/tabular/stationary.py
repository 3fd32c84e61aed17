"""The fixed point of the backup T, by Newton's method, with implicit derivatives.

The unknowns are centred values h and an offset g with T(h) = h + g. With gamma = 1 the offset is
the gain, and with gamma < 1 the absolute value is h + g / (1 - gamma). A terminal state acts as one
that is absorbing and free.
T's Jacobian is the closed loop's transition matrix P, so a Newton step is one of policy iteration.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import dot, evenly, solve_linear
from dfpd_jax.tabular.backup import Backup, backup, centre, hidden_scale, mix, rules
from dfpd_jax.tabular.stages import Stage

NO_FIXED_POINT = (
    "Either parts of the model cannot reach each other and differ in long-run cost, or the best "
    "rule never ends an episode, or no state can avoid what the ideal forbids, or the chain mixes "
    "too slowly for this precision. Mark absorbing states as terminal_states, set gamma further "
    'below 1, give a horizon, use ties="soft", or use float64.'
)

_ROUNDING_ULPS = 8
_SINGULAR_ULPS = 256
_WIDE_TIE_ULPS = 512
# Beyond this many states a Newton step costs as much as several backups, so these go first.
_NEWTON_STATES = 8
_GOOD_CONTRACTION = 0.7


def _newton_matrix(stage: Stage, result: Backup, diagonal: Any = 1) -> Array:
    """I - P, plus a constant in each live column to fix the shift that T cannot see."""
    dtype, states = result.value.dtype, len(result.value)
    greedy = evenly(result.free_costs == result.free_costs.min(-1, keepdims=True), dtype)
    rule = mix(result.optimal_weight, result.soft_rule, greedy)
    live = (~stage.pinned).astype(dtype)
    matrix = -(rule[..., None] * stage.model).sum(1)
    if stage.ending is None:
        matrix += live[None] * (1 / states)
    return diagonal * np.eye(states, dtype=dtype) + live[:, None] * matrix


def _linearisation_error(stage: Stage, result: Backup, change: Array) -> Array:
    """`[S]`, a bound on the residual that a Newton step leaves, which saves a backup to find out.

    A soft minimum departs from its tangent by at most an eighth of the squared range of the moves
    (Hoeffding's lemma). A hard one departs only if another action takes the lead.
    """
    moved = dot(stage.model, change)

    def overtaken(costs: Array) -> Array:
        leaders = jnp.where(costs == costs.min(-1, keepdims=True), costs + moved, -np.inf)
        return abs(leaders.max(-1) - (costs + moved).min(-1))

    error = (moved.max(-1) - moved.min(-1)) ** 2 / 8
    error += jnp.where(stage.free_weight > 0, overtaken(result.free_costs), 0)
    return error if stage.randomised else error + overtaken(result.soft_costs)


def _centred(stage: Stage, value: Array) -> Array:
    return centre(value, stage.dead, stage.pinned)[0]


def _residual(stage: Stage, value: Array, result: Backup) -> Array:
    """`[S]`, T(h) - h - g."""
    if stage.ending is None:
        return _centred(stage, result.value) - value
    gain = -stage.ending.leak * value[stage.ending.state]
    return jnp.where(stage.pinned, 0, result.value - gain - value)


def _excess(stage: Stage, error: Array, scale: Array, tolerance: Any) -> Array:
    """How far the worst `error` is beyond both the tolerance and the rounding of `scale`."""
    rounding = _ROUNDING_ULPS * jnp.finfo(error.dtype).eps * scale
    return jnp.where(stage.pinned, 0, error - jnp.maximum(tolerance, rounding)).max()


def _sweep(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Repeats the backup for as long as that converges fast. Says whether it arrived."""

    def step(state: Any) -> Any:
        value, before, _, _ = state
        result = backup(stage, value)
        residual = _residual(stage, value, result)
        scale = abs(value) + abs(result.value) + hidden_scale(stage, value)
        settled = _excess(stage, abs(residual), scale, tolerance) <= 0
        size = abs(residual).sum()
        return _centred(stage, value + residual), size, size < _GOOD_CONTRACTION * before, settled

    first = start, jnp.array(np.inf, start.dtype), jnp.array(True), jnp.array(False)
    value, _, _, settled = jax.lax.while_loop(lambda s: s[2] & ~s[3], step, first)
    return value, settled


@jax.custom_jvp
def fixed_point(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Iterates from `start` until the residual is within `tolerance`, or is only rounding.

    Returns:
        The centred values `[S]`, whose derivatives are right up to a common shift, and whether
        they converged.
    """
    eps = float(jnp.finfo(start.dtype).eps)
    rounding, damping = _ROUNDING_ULPS * eps, 4 * math.sqrt(eps)
    # With no single gain the values drift apart by 1 / damping per step. Stop before they are so
    # large that rounding hides the residual.
    limit = min(200 + 2 * len(start), int(damping / (32 * eps)))

    def step(state: Any) -> Any:
        value, count, singular, _ = state
        result = backup(stage, value)
        residual = _residual(stage, value, result)
        size = abs(result.value) + hidden_scale(stage, value)

        # A rule on the way may split the chain. Its step is skipped and then retaken as if the
        # future were slightly discounted, which always has a solution.
        shift = jnp.where(singular, damping, 0).astype(value.dtype)
        # That would magnify mere rounding, which nothing undoes on a cycle without cost.
        residual = jnp.where(singular & (abs(residual) <= rounding * size), 0, residual)
        change, pivot = solve_linear(_newton_matrix(stage, result, 1 + shift), residual)
        singular = ~(pivot > _SINGULAR_ULPS * eps)
        value = _centred(stage, jnp.where(singular, value, value + change))

        left = _linearisation_error(stage, result, change) + (shift + rounding) * abs(change)
        scale = abs(value) + jnp.minimum(
            size, abs(result.value + change) + hidden_scale(stage, value)
        )
        # Costs of opposite signs can cancel, and leave a small value with a large one's rounding.
        excess = _excess(stage, left, jnp.where(count < limit, scale, scale.max()), tolerance)
        count = jnp.where(jnp.isnan(residual.sum()), limit, count) + 1
        return value, count, singular, (excess <= 0) & ~singular

    value, settled = _centred(stage, start), jnp.array(False)
    if len(start) > _NEWTON_STATES:
        value, settled = _sweep(stage, value, tolerance)
    first = value, jnp.int32(0), jnp.array(False), settled
    value, _, _, settled = jax.lax.while_loop(lambda s: ~s[3] & (s[1] <= limit), step, first)
    return value, settled & ~stage.dead.all()


@fixed_point.defjvp
def _fixed_point_jvp(primals: Any, tangents: Any) -> Any:
    stage = primals[0]
    value, converged = fixed_point(*primals)

    def residual(stage: Stage) -> tuple[Array, Backup]:
        result = backup(stage, value)
        return _residual(stage, value, result), result

    _, moved, result = jax.jvp(residual, (stage,), (tangents[0],), has_aux=True)
    change, _ = solve_linear(_newton_matrix(stage, result), moved)
    return (value, converged), (change, np.zeros((), jax.dtypes.float0))


def earning_rules(
    stage: Stage, value: Array, result: Backup, ties: str, gamma: Array
) -> tuple[Array, Array, Array]:
    """The two rules of a fixed point, and whether following them really earns its value.

    In an undiscounted episode, an action that stays on a cycle without cost ties with one that
    heads for the reward, and a rule that always stays earns nothing. So every state must lead to
    one of absolute value 0. Where the solver's rounding may hide the way out, ties are widened.
    """
    strict = rules(stage, value, result, ties)
    if stage.ending is None:
        return *strict, jnp.array(True)
    size = jnp.where(stage.dead, 0, abs(value - value[stage.ending.state]))
    ends = (size <= _WIDE_TIE_ULPS * jnp.finfo(value.dtype).eps * size.max()) | (gamma < 1)

    def arriving(soft_rule: Array, free_rule: Array) -> Array:
        rule = mix(result.optimal_weight, soft_rule, free_rule)
        moves = (rule[..., None] * stage.model).sum(1) > 0

        def widen(found: Array) -> Array:
            return found | (moves & found[None]).any(1)

        return jax.lax.while_loop(lambda found: (widen(found) != found).any(), widen, ends)

    fine, wide = arriving(*strict)[:, None], rules(stage, value, result, ties, _WIDE_TIE_ULPS)
    soft_rule, free_rule = (jnp.where(fine, *pair) for pair in zip(strict, wide, strict=True))
    return soft_rule, free_rule, arriving(soft_rule, free_rule).all()
