"""Modified policy iteration, for the stationary design of a large sparse model.

It is Newton's method with each step solved only as well as its linearisation deserves: the effort
grows while the rule stays the same and the residual falls slowly, and shrinks when the rule moves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Numeric
from dfpd_jax.tabular.chains import Chain, chain_of_actions
from dfpd_jax.tabular.equations import (
    EASY,
    Follow,
    most_effort,
    solve_fully,
    solve_roughly,
    span,
)
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.stationary.residuals import (
    ROUNDING_ULPS,
    Survey,
    Values,
    drifts,
    is_relative,
    patience,
    shifts,
    stride,
    survey,
)
from dfpd_jax.xla.elimination import one_at_a_time

_USUAL_EFFORT = 32
_BOLD_STEPS = 40
_ROUGH_MARGIN = 1024
_MOST_LONG_DRIFTS = 64


def _common(stage: Stage, change: Array, relative: Array | bool) -> Array:
    """If `relative`, the mean of a change stands for its common part, which sweeps find slowly."""
    return relative * jnp.where(stage.pinned, 0, change).sum() / (~stage.pinned).sum()


def _follower(stage: Stage, chain: Chain, relative: Array | bool) -> Follow:
    """What multiplies a vector by the identity less Newton's matrix, for the Jacobian `chain`."""

    def follow(x: Array) -> Array:
        common = 0 if stage.episodic else _common(stage, x, relative)
        return jnp.where(stage.pinned, 0, chain.pull(x) - common)

    return follow


class _Search(NamedTuple):
    """Where modified policy iteration stands."""

    values: Values
    expected: Array  # The residual that would be left if T were linear.
    effort: Array
    shift: Array
    long_drifts: Array
    best: Array
    was_enough: Array
    steps: Array
    rough: Array
    settled: Array


def find(stage: Stage, start: Values, tolerance: Numeric) -> tuple[Values, Array]:
    """Iterates from `start`. Gives the last values, and whether they converged."""
    return one_at_a_time(_find)(stage, start, tolerance)


def _find(stage: Stage, start: Values, tolerance: Numeric) -> tuple[Values, Array]:
    dtype, states = start.high.dtype, len(start.high)
    (damping, least), limit = shifts(dtype), patience(stage, 1000 + 4 * states)
    may_split = stage.leak <= ROUNDING_ULPS * jnp.finfo(dtype).eps

    def improve(now: _Search, seen: Survey) -> _Search:
        common = seen.common(stage)
        residual = jnp.where(stage.pinned, 0, seen.beyond_noise(common))
        size = span(residual)
        linear = span(residual - now.expected) < size / 2
        # While a discounted soft rule's residual keeps halving, short solves gain more per sweep.
        stalled = linear & ~(stage.randomised & ~may_split & (size < now.best / 2))
        more = ~now.was_enough & (stalled | (now.effort < _USUAL_EFFORT))
        less = ~linear & ~now.was_enough & (now.effort > _USUAL_EFFORT)
        effort = jnp.where(more, 2 * now.effort, jnp.where(less, now.effort // 2, now.effort))

        discount = now.shift * may_split
        # A soft rule moves little, so BiCGSTAB pays sooner. Only sweeps are sure to converge.
        bold = stage.randomised & (now.steps < _BOLD_STEPS)
        easy = jnp.where(bold, _USUAL_EFFORT // 2, EASY)

        def along(chain: Chain) -> tuple[Array, Array]:
            follow = _follower(stage, chain, is_relative(stage))
            return solve_roughly(
                follow, residual, effort, discount, quick=chain.pull, easy_effort=easy
            )

        def mixed() -> tuple[Array, Array]:
            return along(seen.chain(stage))

        def deterministic() -> tuple[Array, Array]:
            weights = jnp.where(stage.pinned[:, None] | (seen.rule == 0), 0, stage.scale)
            return along(chain_of_actions(seen.model, weights, seen.rule.argmax(-1)))

        plain = (stage.weight.off == 0).all()
        change, left = mixed() if stage.randomised else jax.lax.cond(plain, deterministic, mixed)
        drifting = drifts(discount, change, residual)
        shift = jnp.where(drifting, jnp.maximum(now.shift / 2, least), damping)
        # A failed solve starts the discount afresh, so long drifts are counted too.
        long_drifts = now.long_drifts + (shift < damping / 4)
        no_gain = long_drifts > _MOST_LONG_DRIFTS
        hopeless = no_gain | ~jnp.isfinite(size) | (effort > most_effort(states))
        share = stride(stage, now.steps, size, now.best)
        return now._replace(
            values=now.values.moved(stage, share * change, common),
            best=jnp.minimum(size, now.best),
            long_drifts=long_drifts,
            expected=left,
            effort=effort,
            shift=shift,
            was_enough=span(left) <= 0.1 * size,
            steps=jnp.where(hopeless, limit, now.steps) + 1,
        )

    def step(now: _Search) -> _Search:
        seen = survey(stage, now.values, rough=now.rough)
        near = seen.excuses(stage, seen.residual, tolerance)
        moved = jax.lax.cond(near, lambda: now, lambda: improve(now, seen))
        exact = stage.pinned | ((now.values.high == 0) & (seen.residual == 0))
        clear = (exact | (seen.noise < seen.wanted(stage, tolerance) / 4)).all()
        settled = near & (~now.rough | clear)
        # A rough residual serves until its noise begins to show.
        rough = now.rough & ~near & (abs(seen.residual).max() > _ROUGH_MARGIN * seen.noise.max())
        return moved._replace(settled=settled, rough=rough)

    first = _Search(
        values=start,
        expected=0 * start.high,
        # A sweep over all the actions costs almost as much as a backup.
        effort=jnp.int32(2 if stage.randomised else 4),
        shift=jnp.array(damping, dtype),
        long_drifts=jnp.int32(0),
        best=jnp.array(jnp.inf, dtype),
        was_enough=jnp.array(True),
        steps=jnp.int32(0),
        rough=jnp.array(stage.gamble is None),
        settled=jnp.array(False),
    )
    last = jax.lax.while_loop(lambda now: ~now.settled & (now.steps <= limit), step, first)
    return last.values, last.settled


def solve_linearised(stage: Stage, seen: Survey, residual: Array) -> tuple[Array, Array]:
    """The change of the values, and the common part, that remove `residual` to first order."""
    change = solve_fully(_follower(stage, seen.chain(stage), True), residual)
    return change, _common(stage, change, not stage.episodic)
