"""The fixed point of the backup T, by Newton's method, with implicit derivatives.

The unknowns are centred values h and an offset g with T(h) = h + g. With gamma = 1 the offset is
the gain, and with gamma < 1 the absolute value is h + g / (1 - gamma). A terminal state acts as one
that is absorbing and free.
T's Jacobian is the closed loop's transition matrix P, so a Newton step is one of policy iteration.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import evenly, solve_linear
from dfpd_jax.core.tracing import jvp_of_moving
from dfpd_jax.tabular.backup import Backup, backup, centre, hidden_scale, mix, rules
from dfpd_jax.tabular.equations import (
    DIRECT_STATES,
    EASY,
    FIRST_EFFORT,
    Follow,
    most_effort,
    solve_fully,
    solve_roughly,
)
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.transitions import dense, expect, flood, is_sparse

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
_USUAL_EFFORT = 32


def _is_direct(stage: Stage) -> bool:
    return not is_sparse(stage.model) or len(stage.dead) <= DIRECT_STATES


def _greedy_chain(stage: Stage, result: Backup) -> Any:
    """T's Jacobian, P."""
    tied = result.free_costs == result.free_costs.min(-1, keepdims=True)
    return stage.chain(
        mix(result.optimal_weight, result.soft_rule, evenly(tied, result.value.dtype))
    )


def _newton_matrix(stage: Stage, result: Backup, diagonal: Any = 1) -> Array:
    """I - P, plus a constant in each live column to fix the shift that T cannot see."""
    dtype, states = result.value.dtype, len(result.value)
    live = (~stage.pinned).astype(dtype)
    matrix = -dense(_greedy_chain(stage, result))
    if stage.ending is None:
        matrix += live[None] * (1 / states)
    return diagonal * np.eye(states, dtype=dtype) + live[:, None] * matrix


def _follower(stage: Stage, chain: Any) -> Follow:
    """What multiplies a vector by the identity less Newton's matrix, for the Jacobian `chain`."""

    def follow(x: Array) -> Array:
        level = 0 if stage.ending else jnp.where(stage.pinned, 0, x).sum() / (~stage.pinned).sum()
        return jnp.where(stage.pinned, 0, expect(chain, x) - level)

    return follow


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


def _examine(stage: Stage, value: Array, tolerance: Any, lenient: Any = False) -> tuple[Any, ...]:
    """The backup of `value`, its residual, and whether that is small enough to stop."""
    result = backup(stage, value)
    residual = _residual(stage, value, result)
    scale = abs(value) + abs(result.value) + hidden_scale(stage, value)
    scale = scale if lenient is False else jnp.where(lenient, scale.max(), scale)
    return result, residual, _excess(stage, abs(residual), scale, tolerance) <= 0


def _sweep(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Repeats the backup for as long as that converges fast. Says whether it arrived."""

    def step(state: Any) -> Any:
        value, before, _, _ = state
        _, residual, settled = _examine(stage, value, tolerance)
        size = abs(residual).sum()
        return _centred(stage, value + residual), size, size < _GOOD_CONTRACTION * before, settled

    first = start, jnp.array(np.inf, start.dtype), jnp.array(True), jnp.array(False)
    value, _, _, settled = jax.lax.while_loop(lambda s: s[2] & ~s[3], step, first)
    return value, settled


def _shifts(dtype: Any) -> tuple[float, float]:
    """The first and the least discount with which to take a step for a rule that splits the chain.

    Such a step makes the parts' values drift apart by their difference in gain over the discount,
    until leaving the dearer part pays. While they drift the discount is halved. Below the least,
    the values would be so large that rounding hid the residual, so there is no single gain.
    """
    eps = float(jnp.finfo(dtype).eps)
    return 4 * math.sqrt(eps), 64 * eps


def _drifts(shift: Array, change: Array, residual: Array) -> Array:
    return shift * abs(change).max() > abs(residual).max() / 8


def _newton(stage: Stage, value: Array, tolerance: Any) -> tuple[Array, Array]:
    """Newton's method, with each step solved exactly."""
    eps, (damping, least) = float(jnp.finfo(value.dtype).eps), _shifts(value.dtype)
    rounding, limit = _ROUNDING_ULPS * eps, min(200 + 2 * len(value), int(damping / (32 * eps)))

    def step(state: Any) -> Any:
        value, count, shift, _ = state
        result = backup(stage, value)
        residual = _residual(stage, value, result)
        size = abs(result.value) + hidden_scale(stage, value)
        # A discount would magnify mere rounding, which nothing undoes on a cycle without cost.
        residual = jnp.where((shift > 0) & (abs(residual) <= rounding * size), 0, residual)
        change, pivot = solve_linear(_newton_matrix(stage, result, 1 + shift), residual)
        singular = ~(pivot > _SINGULAR_ULPS * eps) & (shift == 0)
        value = _centred(stage, jnp.where(singular, value, value + change))

        left = _linearisation_error(stage, result, change) + (shift + rounding) * abs(change)
        scale = abs(value) + jnp.minimum(
            size, abs(result.value + change) + hidden_scale(stage, value)
        )
        # Costs of opposite signs can cancel, and leave a small value with a large one's rounding.
        excess = _excess(stage, left, jnp.where(count < limit, scale, scale.max()), tolerance)
        shift = jnp.where(singular, damping, shift / 2 * _drifts(shift, change, residual))
        hopeless = jnp.isnan(residual.sum()) | ((shift > 0) & (shift < least))
        return value, jnp.where(hopeless, limit, count) + 1, shift, (excess <= 0) & ~singular

    settled = jnp.array(False)
    if len(value) > _NEWTON_STATES:
        value, settled = _sweep(stage, value, tolerance)
    first = value, jnp.int32(0), jnp.zeros((), value.dtype), settled
    value, _, _, settled = jax.lax.while_loop(lambda s: ~s[3] & (s[1] <= limit), step, first)
    return value, settled


class _Search(NamedTuple):
    """Where modified policy iteration stands."""

    value: Array
    expected: Array  # The residual that would be left if T were linear.
    effort: Array
    shift: Array
    was_enough: Array
    count: Array
    near_rounding: Array  # Steps at which the residual was only the largest value's rounding.
    settled: Array


def _modified_policy_iteration(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Newton's method, with each step solved only as well as its linearisation deserves."""
    (damping, least), states = _shifts(start.dtype), len(start)
    rounding, limit = _ROUNDING_ULPS * jnp.finfo(start.dtype).eps, 1000 + 4 * states

    def improve(now: _Search, result: Backup, residual: Array) -> _Search:
        size = _span(residual)
        linear = _span(residual - now.expected) < size / 2
        more = ~now.was_enough & (linear | (now.effort < _USUAL_EFFORT))
        less = ~linear & ~now.was_enough & (now.effort > _USUAL_EFFORT)
        effort = jnp.where(more, 2 * now.effort, jnp.where(less, now.effort // 2, now.effort))
        noise = rounding * (abs(result.value) + hidden_scale(stage, now.value))
        residual = jnp.where((effort > EASY) & (abs(residual) <= noise), 0, residual)

        def along(chain: Any) -> tuple[Array, Array]:
            return solve_roughly(_follower(stage, chain), residual, effort, now.shift)

        def mixed() -> tuple[Array, Array]:
            return along(_greedy_chain(stage, result))

        def deterministic() -> tuple[Array, Array]:
            return along(stage.chain_of_actions(result.soft_costs.argmin(-1)))

        plain = (stage.free_weight == 0).all()
        change, left = mixed() if stage.randomised else jax.lax.cond(plain, deterministic, mixed)
        shift = jnp.where(_drifts(now.shift, change, residual), now.shift / 2, damping)
        hopeless = ~jnp.isfinite(size) | (shift < least) | (effort > most_effort(states))
        return now._replace(
            value=_centred(stage, now.value + change),
            expected=left,
            effort=effort,
            shift=shift,
            was_enough=_span(left) <= 0.1 * size,
            count=jnp.where(hopeless, limit, now.count) + 1,
            near_rounding=now.near_rounding + (size <= 4 * noise.max()),
        )

    def step(now: _Search) -> _Search:
        result, residual, settled = _examine(stage, now.value, tolerance, now.near_rounding > 20)
        moved = jax.lax.cond(settled, lambda: now, lambda: improve(now, result, residual))
        return moved._replace(settled=settled)

    first = _Search(
        value=start,
        expected=0 * start,
        effort=jnp.int32(FIRST_EFFORT),
        shift=jnp.array(damping, start.dtype),
        was_enough=jnp.array(True),
        count=jnp.int32(0),
        near_rounding=jnp.int32(0),
        settled=jnp.array(False),
    )
    last = jax.lax.while_loop(lambda now: ~now.settled & (now.count <= limit), step, first)
    return last.value, last.settled


def _span(x: Array) -> Array:
    return x.max() - x.min()


@jax.custom_jvp
def fixed_point(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Iterates from `start` until the residual is within `tolerance`, or is only rounding.

    Returns:
        The centred values `[S]`, whose derivatives are right up to a common shift, and whether
        they converged.
    """
    method = _newton if _is_direct(stage) else _modified_policy_iteration
    value, settled = method(stage, _centred(stage, start), tolerance)
    return value, settled & ~stage.dead.all()


@functools.partial(fixed_point.defjvp, symbolic_zeros=True)
def _fixed_point_jvp(primals: Any, tangents: Any) -> Any:
    stage = primals[0]
    value, converged = fixed_point(*primals)

    def residual(stage: Stage) -> Array:
        return _residual(stage, value, backup(stage, value))

    _, moved = jvp_of_moving(residual, (stage,), tangents[:1])
    result = backup(stage, value)
    if _is_direct(stage):
        change, _ = solve_linear(_newton_matrix(stage, result), moved)
    else:
        change = solve_fully(_follower(stage, _greedy_chain(stage, result)), moved)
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
        chain = jax.lax.stop_gradient(stage.chain(mix(result.optimal_weight, soft_rule, free_rule)))
        return flood(lambda found: expect(chain, found.astype(value.dtype)) > 0, ends)

    fine, wide = arriving(*strict)[:, None], rules(stage, value, result, ties, _WIDE_TIE_ULPS)
    soft_rule, free_rule = (jnp.where(fine, *pair) for pair in zip(strict, wide, strict=True))
    return soft_rule, free_rule, arriving(soft_rule, free_rule).all()
