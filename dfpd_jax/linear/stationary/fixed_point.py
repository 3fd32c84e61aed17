"""The stabilising fixed point of the backup, with implicit derivatives.

An unstable mode that costs nothing leaves the equation with several solutions. The stabilising one
is the limit as a cost on every state vanishes, and is found that way.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.core.options import Options
from dfpd_jax.core.records import either
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.backup import backup
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.lyapunov import Jumps, is_stable, settle, spread
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Quadratic, Rule, rule_of
from dfpd_jax.linear.rounding import RANK_ULPS
from dfpd_jax.linear.stages import Stage, build_stage
from dfpd_jax.linear.stationary.doubt import rests_on_rounding
from dfpd_jax.linear.stationary.newton import Progress, form_of, least_leak, newton, scales, units
from dfpd_jax.xla.elimination import solve_linear
from dfpd_jax.xla.matrices import diagonal, outer
from dfpd_jax.xla.tracing import jvp_of_moving


class Verdict(NamedTuple):
    """What is known of a stationary design.

    Attributes:
        solved: Whether the fixed point was found.
        firm: Whether it does not rest on rounding.
        stable: Whether its rule makes the model mean-square stable.
    """

    solved: Array
    firm: Array
    stable: Array


class _Attempts(NamedTuple):
    """Where the search among the solutions stands.

    Attributes:
        number: That of the next attempt.
        start: The frame and the curvature that it starts from.
        nudge: The cost that fades away.
        answer: The best frame and curvature so far, and whether they had settled.
        stable: Whether those are known to stabilise the model.
    """

    number: Array
    start: tuple[Frame, Array]
    nudge: Array
    answer: tuple[Frame, Array, Array]
    stable: Array


def _nudge(stage: Stage, found: Progress) -> Array:
    """`[X, X]`, a cost that makes it worth steering a mode that grows. It is 0 if none grows."""
    mean, eps = found.loop.discounted(stage.leak).mean, jnp.finfo(stage.leak.dtype).eps
    variances, steps, grown = spread(mean, found.authority, 1 / (16 * eps))
    costs = jnp.where(grown & (variances > 0), stage.weight / (variances * steps), 0)
    return found.frame.unframed(form_of(jnp.diag(costs)))[1:, 1:]


def _search(stage: Stage, start: Array, tolerance: Array) -> tuple[Frame, Array, Array]:
    """Solves the equation. If a mode then grows, solves it with a nudge that fades away.

    Without any nudge, the free actions that hold such a mode may tie with those that do not. Then
    a nudge of the size of rounding stays.
    """
    eps = float(jnp.finfo(start.dtype).eps)
    fading = jnp.array([0, 1, eps, eps**2, 0], start.dtype)

    def attempt(last: _Attempts) -> _Attempts:
        number = last.number
        found = newton(stage, *last.start, last.nudge * fading[number], tolerance)
        needed, reached = _nudge(stage, found), (found.frame, found.curvature)
        stable = lax.cond(
            number > 1, _stabilises, lambda *_: False, *reached, found.loop, found.authority
        )
        better = (number == 0) | (number > 1) & found.settled & ~needed.any() & (
            stable | ~last.stable
        )
        answer, stable = either(
            better, ((*reached, found.settled), stable), (last.answer, last.stable)
        )
        nudge = jnp.where(number == 0, needed, last.nudge)
        return _Attempts(number + 1, reached, nudge, answer, stable)

    def going(last: _Attempts) -> Array:
        return (last.number == 0) | (last.number < len(fading)) & last.nudge.any()

    given, no = (Frame.plain(form_of(start)), start), jnp.array(False)
    first = _Attempts(jnp.int32(0), given, jnp.zeros_like(start), (*given, no), no)
    return lax.while_loop(going, attempt, first).answer


def _units(frame: Frame, curvature: Array, loop: Jumps, authority: Array) -> Array:
    """`[X]`. A state with nothing at stake is measured by what it would cost to move it."""
    sizes = scales(frame, curvature, loop)
    mean, authority = lax.stop_gradient((loop.mean, authority))
    variances, *_ = spread(mean, authority, len(sizes) * (sizes == 0).any())
    reached = (sizes == 0) & (variances > 0) & (variances < np.inf)
    return units(jnp.where(reached, 1 / variances, sizes))


def _stabilises(frame: Frame, curvature: Array, loop: Jumps, authority: Array) -> Array:
    return is_stable(loop.adjoint().in_units(_units(frame, curvature, loop, authority)))


@jax.custom_jvp
def _implicit(stage: Stage, frame: Frame, curvature: Array) -> Array:
    """A curvature that solves the stage's equation, with the derivative that this implies."""
    return curvature


@functools.partial(_implicit.defjvp, symbolic_zeros=True)
def _implicit_jvp(
    primals: tuple[Stage, Frame, Array], tangents: tuple[Stage, Frame, Array]
) -> tuple[Array, Array]:
    (stage, frame, _), curvature = primals, _implicit(*primals)
    result, moved = jvp_of_moving(lambda x: backup(x, form_of(curvature)), (stage,), tangents[:1])
    unit = _units(frame, curvature, result.loop, result.authority)
    loop = result.loop.discounted(least_leak(stage)).adjoint().in_units(unit)
    return curvature, settle(loop, moved.change[1:, 1:] / outer(unit, unit)) * outer(unit, unit)


def fixed_point(
    model: Model, ideal: Aims, options: Options, start: Array
) -> tuple[Rule, Quadratic, Verdict]:
    """The stationary design, found from the curvature `start`, `[X, X]`.

    Returns:
        The rule; the value, whose level is the cost that one step adds; and the verdict on them.
    """
    origin, _ = ideal.targets()
    given = build_stage(model, ideal, options, origin)
    frame, curvature, settled = _search(*lax.stop_gradient((given, start, options.tolerance)))
    stage = given.within(frame)
    curvature = _implicit(stage, frame, curvature)
    # Given the curvature, a backup is affine in the value's slope, so one linear solve finds it.
    flat = backup(stage, form_of(curvature))
    unit = _units(frame, curvature, flat.loop, flat.authority)
    loop, identity = flat.loop.adjoint().in_units(unit), jnp.eye(len(start), dtype=start.dtype)
    system = least_leak(stage) * identity - stage.gamma * loop.mean_change
    slope = solve_linear(system, flat.change[1:, 0] / unit, pivoting=True)[0] * unit
    top = jnp.pad(slope, (1, 0))[None]
    result = backup(stage, jnp.concatenate([top, jnp.concatenate([slope[:, None], curvature], 1)]))
    # A mode that is marginal up to rounding does not count as stable.
    margin = RANK_ULPS * jnp.finfo(start.dtype).eps * abs(diagonal(given.drift)).max()
    verdict = Verdict(
        solved=settled & jnp.isfinite(result.value).all(),
        firm=~rests_on_rounding(given, frame, curvature, flat),
        stable=is_stable(loop.discounted(-margin)),
    )
    rule = rule_of(result, options.weight, frame, origin, options.pointer)
    return rule, Quadratic.of(result.value, frame, origin), verdict
