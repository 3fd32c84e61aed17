"""Modified policy iteration, for the stationary design of a large sparse model.

It is Newton's method with each step solved only as well as its linearisation deserves: the effort
grows while the rule stays the same and the residual falls slowly, and shrinks when the rule moves.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.systems import one_at_a_time
from dfpd_jax.tabular.backup import Backup, backup_from, hidden_scale
from dfpd_jax.tabular.chains import Chain, chain_of_actions
from dfpd_jax.tabular.equations import (
    EASY,
    Follow,
    most_effort,
    solve_fully,
    solve_roughly,
    span,
)
from dfpd_jax.tabular.residuals import (
    ROUNDING_ULPS,
    SINGULAR_ULPS,
    cancelled,
    centred,
    drifts,
    greedy_chain,
    is_settled,
    residual_of,
    shifts,
)
from dfpd_jax.tabular.stages import Stage

_USUAL_EFFORT = 32
_BOLD_STEPS = 40
_MOST_LONG_DRIFTS = 64


def _follower(stage: Stage, chain: Chain) -> Follow:
    """What multiplies a vector by the identity less Newton's matrix, for the Jacobian `chain`."""

    def follow(x: Array) -> Array:
        level = 0 if stage.ending else jnp.where(stage.pinned, 0, x).sum() / (~stage.pinned).sum()
        return jnp.where(stage.pinned, 0, chain.pull(x) - level)

    return follow


class _Search(NamedTuple):
    """Where modified policy iteration stands."""

    value: Array
    expected: Array  # The residual that would be left if T were linear.
    effort: Array
    shift: Array
    long_drifts: Array
    was_enough: Array
    steps: Array
    settled: Array


def find(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Iterates from the centred `start`. Gives the last values, and whether they converged."""
    return one_at_a_time(_find)(stage, start, tolerance)


def _find(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    (damping, least), states = shifts(start.dtype), len(start)
    rounding, limit = ROUNDING_ULPS * jnp.finfo(start.dtype).eps, 1000 + 4 * states
    may_split = stage.leak[0] <= SINGULAR_ULPS * jnp.finfo(start.dtype).eps

    def improve(now: _Search, result: Backup, future: Array, residual: Array) -> _Search:
        # One huge value's rounding must not drown the other states' residuals.
        noise = rounding / 2 * (abs(result.value) + hidden_scale(stage, now.value))
        residual = jnp.where(abs(residual) <= noise, 0, residual)
        size = span(residual)
        linear = span(residual - now.expected) < size / 2
        more = ~now.was_enough & (linear | (now.effort < _USUAL_EFFORT))
        less = ~linear & ~now.was_enough & (now.effort > _USUAL_EFFORT)
        effort = jnp.where(more, 2 * now.effort, jnp.where(less, now.effort // 2, now.effort))

        discount = now.shift * may_split
        # A soft rule moves little, so BiCGSTAB pays sooner. Only sweeps are sure to converge.
        bold = stage.randomised & (now.steps < _BOLD_STEPS)
        easy = jnp.where(bold, _USUAL_EFFORT // 2, EASY)

        def along(chain: Chain) -> tuple[Array, Array]:
            follow = _follower(stage, chain)
            return solve_roughly(
                follow, residual, effort, discount, quick=chain.pull, easy_effort=easy
            )

        def mixed() -> tuple[Array, Array]:
            known = result if stage.randomised else backup_from(stage, future)
            return along(greedy_chain(stage, known))

        def deterministic() -> tuple[Array, Array]:
            actions = backup_from(stage, future).soft_costs.argmin(-1)
            weights = jnp.where(stage.pinned[:, None], 0, stage.scale)
            return along(chain_of_actions(stage.model, weights, actions))

        plain = (stage.free_weight == 0).all()
        change, left = mixed() if stage.randomised else jax.lax.cond(plain, deterministic, mixed)
        value, drifting = centred(stage, now.value + change), drifts(discount, change, residual)
        shift = jnp.where(drifting, now.shift / 2, damping)
        long_drifts = now.long_drifts + (shift < damping / 4)
        # A failed solve starts the discount afresh, so drifts can add up until rounding hides them.
        no_gain = drifting & (size < 8 * rounding * abs(value).max())
        no_gain |= (shift < least) | (long_drifts > _MOST_LONG_DRIFTS)
        hopeless = no_gain | ~jnp.isfinite(size) | (effort > most_effort(states))
        return now._replace(
            value=value,
            long_drifts=long_drifts,
            expected=left,
            effort=effort,
            shift=shift,
            was_enough=span(left) <= 0.1 * size,
            steps=jnp.where(hopeless, limit, now.steps) + 1,
        )

    def step(now: _Search) -> _Search:
        # The branches work other tables out again from this one, which is quicker than storing.
        future = stage.future(now.value)
        result = backup_from(stage, future)
        residual = residual_of(stage, now.value, result)
        allowing = functools.partial(is_settled, stage, now.value, result, residual, tolerance)
        settled = jax.lax.cond(
            allowing(abs(now.value).max()),
            lambda: allowing(cancelled(backup_from(stage, future))),
            lambda: jnp.array(False),
        )
        moved = jax.lax.cond(settled, lambda: now, lambda: improve(now, result, future, residual))
        return moved._replace(settled=settled)

    first = _Search(
        value=start,
        expected=0 * start,
        # A sweep over all the actions costs almost as much as a backup.
        effort=jnp.int32(2 if stage.randomised else 4),
        shift=jnp.array(damping, start.dtype),
        long_drifts=jnp.int32(0),
        was_enough=jnp.array(True),
        steps=jnp.int32(0),
        settled=jnp.array(False),
    )
    last = jax.lax.while_loop(lambda now: ~now.settled & (now.steps <= limit), step, first)
    return last.value, last.settled


def solve_linearised(stage: Stage, result: Backup, residual: Array) -> Array:
    """The change of the values that removes `residual`, to first order."""
    return solve_fully(_follower(stage, greedy_chain(stage, result)), residual)
