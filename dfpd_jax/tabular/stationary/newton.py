"""Newton's method for a stationary design, with each step solved as a matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.stationary.residuals import (
    ROUNDING_ULPS,
    SINGULAR_ULPS,
    Survey,
    Values,
    drifts,
    is_relative,
    patience,
    shifts,
    stride,
    survey,
)
from dfpd_jax.xla.elimination import solve_linear
from dfpd_jax.xla.reductions import computed_once

# Beyond this many states a Newton step costs as much as several backups, so these go first.
_NEWTON_STATES = 8
_GOOD_CONTRACTION = 0.7
# After so many steps at the least shift, the values are taken to drift apart for ever.
_MOST_DRIFTS = 64


class _Search(NamedTuple):
    """Where Newton's method stands."""

    values: Values
    steps: Array
    relative: Array
    shift: Array
    best: Array
    settled: Array


class _Sweep(NamedTuple):
    """Where plain backups stand. `size` is that of the last one's change."""

    values: Values
    size: Array
    quick: Array
    settled: Array


def _solve(
    stage: Stage, seen: Survey, residual: Array, relative: Array, shift: Array | float = 0
) -> tuple[Array, Array, Array]:
    """Solves (I - P) change + common = residual, where `common` is 0 unless `relative`.

    Also says whether the system was regular. Its rows are scaled by how often the states are left,
    so a slow chain is as regular as a quick one.
    """
    dtype, states = residual.dtype, len(residual)
    eps, live, unit = (
        jnp.finfo(dtype).eps,
        computed_once((~stage.pinned).astype(dtype)),
        np.eye(states, dtype=dtype),
    )
    moves = seen.chain(stage).matrix * (1 - unit)
    # As a sum, the diagonal keeps a rare move that 1 - P would round away.
    held = stage.pinned if stage.resting is None else stage.pinned | (seen.rule == 0).all(-1)
    leaving = jnp.where(held, 1, stage.leak + moves.sum(-1) + shift)
    rate = jax.lax.stop_gradient(jnp.where(relative, (leaving * live).max(), leaving))
    # A step any longer would leave the values too few digits to show that they drift for ever.
    slow = ((rate < eps**1.25) & (rate > 0)).any()
    rate = jnp.where(stage.pinned | (rate == 0), 1, rate)
    matrix = (unit * leaving[:, None] - moves * live[None]) * (1 / rate)[:, None]
    # The same number in each live column makes the sum of the change stand for the common part.
    tie = relative.astype(dtype) * (1 / states)
    if not stage.episodic:
        matrix += (tie * live)[:, None] * live[None]
    change, pivot = solve_linear(matrix, residual * (1 / rate))
    # With a discount it is regular in truth, and a rough solution is refined by the next step.
    regular = pivot > eps * jnp.where(stage.leak > 0, ROUNDING_ULPS, SINGULAR_ULPS)
    return change, tie * (rate * live).max() * change.sum(), regular & ~slow


def _linearisation_error(stage: Stage, seen: Survey, change: Array) -> Array:
    """`[S]`, a bound on the residual that a Newton step leaves, which saves a backup to find out.

    A soft minimum departs from its tangent by at most an eighth of the squared range of the moves
    (Hoeffding's lemma). A hard one departs only if another action takes the lead.
    """
    if stage.gamble is not None:  # Nothing is known of its curvature.
        return abs(seen.residual)
    result, moved = seen.result, stage.future(change).alone

    def overtaken(costs: Array) -> Array:
        leaders = jnp.where(costs == costs.min(-1, keepdims=True), costs + moved, -np.inf)
        return abs(leaders.max(-1) - (costs + moved).min(-1))

    error = (moved.max(-1) - moved.min(-1)) ** 2 / 8
    error += jnp.where(stage.weight.off > 0, overtaken(result.free_costs), 0)
    if result.split is not None:
        error += overtaken(result.split.model_costs)
    return error if stage.randomised else error + overtaken(result.soft_costs)


def _sweep(stage: Stage, start: Values, tolerance: Numeric) -> tuple[Values, Array]:
    """Repeats the backup for as long as that converges fast. Says whether it arrived."""

    def step(last: _Sweep) -> _Sweep:
        now = survey(stage, last.values, strict=True)
        common = now.common(stage)
        rest = jnp.where(stage.pinned, 0, now.residual - common)
        size = abs(rest).sum() + jnp.abs(common)
        settled = now.excuses(stage, now.residual, tolerance)
        values = last.values.moved(stage, rest, common, settled)
        return _Sweep(values, size, size < _GOOD_CONTRACTION * last.size, settled)

    first = _Sweep(start, jnp.array(np.inf, start.high.dtype), jnp.array(True), jnp.array(False))
    last = jax.lax.while_loop(lambda now: now.quick & ~now.settled, step, first)
    return last.values, last.settled


def find(stage: Stage, values: Values, tolerance: Numeric) -> tuple[Values, Array]:
    """Iterates from `values`. Gives the last ones, and whether they converged."""
    dtype, states = values.high.dtype, len(values.high)
    eps, (damping, least) = float(jnp.finfo(dtype).eps), shifts(dtype)
    limit = patience(stage, 200 + 2 * states)

    def step(now: _Search) -> _Search:
        seen = survey(stage, now.values)
        residual, shift = seen.beyond_noise(), now.shift
        change, common, regular = _solve(stage, seen, residual, now.relative, shift)
        singular = ~regular & (shift == 0)
        change, common = jnp.where(singular, 0, change), jnp.where(singular, 0, common)

        moved = abs(change).max()
        left = _linearisation_error(stage, seen, change)
        left += (shift + ROUNDING_ULPS * eps) * moved
        if stage.resting is not None:  # A move may make it pay to rest, or to stop resting.
            risen = jnp.maximum(now.values.high + change, 0)
            left += stage.resting * jnp.where((seen.rule == 0).all(-1), moved, risen)
        settled = seen.excuses(stage, jnp.where(singular, residual, left), tolerance, moved)
        failed = ~jnp.isfinite(seen.residual.sum())

        # Discounted parts that never meet have no common part. Undiscounted ones need a shift.
        apart = singular & now.relative & (stage.leak > 0)
        lower = jnp.maximum(shift / 2, least) * drifts(shift, change, residual)
        toll = (shift == least) * (limit // _MOST_DRIFTS)
        size = abs(residual).max()
        share = stride(stage, now.steps, size, now.best)
        return _Search(
            values=now.values.moved(stage, share * change, share * common, settled),
            best=jnp.minimum(size, now.best),
            steps=now.steps + jnp.where(failed, limit, 1 + toll).astype(jnp.int32),
            relative=now.relative & ~apart,
            shift=jnp.where(singular & ~apart, damping, lower),
            settled=settled & ~failed,
        )

    settled, relative = jnp.array(False), is_relative(stage)
    if states > _NEWTON_STATES:
        values, settled = _sweep(stage, values, tolerance)
    else:  # The first step is seldom the last, and judging a step costs a third of it.
        seen = survey(stage, values)
        change, common, regular = _solve(stage, seen, seen.residual, relative)
        shift, gain = Values.shares(stage, jnp.where(regular, common, 0))
        high = values.high + jnp.where(regular & ~stage.pinned, change + shift, 0)
        values = Values(high, values.low, values.gain + gain)
    zero = jnp.zeros((), dtype)
    first = _Search(values, jnp.int32(0), relative, zero, zero + np.inf, settled)
    last = jax.lax.while_loop(lambda now: ~now.settled & (now.steps < limit), step, first)
    return last.values, last.settled


def solve_linearised(stage: Stage, seen: Survey, residual: Array) -> tuple[Array, Array]:
    """The change of the values, and the common part, that remove `residual` to first order."""
    relative = is_relative(stage)
    if not stage.episodic:
        *_, regular = jax.lax.stop_gradient(_solve(stage, seen, stage.step_size, relative))
        relative &= regular | (stage.leak == 0)
    return _solve(stage, seen, residual, relative)[:2]
