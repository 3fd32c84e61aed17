"""The stabilising fixed point of the backup, with implicit derivatives.

An unstable mode that costs nothing leaves the equation with several solutions. The stabilising one
is the limit as a cost on every state vanishes, and is found that way.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.linear.backup import Backup, backup
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.lyapunov import Jumps, is_stable, settle, spread
from dfpd_jax.linear.rounding import RANK_ULPS
from dfpd_jax.linear.stages import Stage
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

    def attempt(carry: Any) -> Any:
        number, (frame, start), nudge, answer, best = carry
        found = newton(stage, frame, start, nudge * fading[number], tolerance)
        needed = _nudge(stage, found)
        stable = lax.cond(number > 1, _stabilises, lambda *_: False, *found[:4])
        better = (number == 0) | (number > 1) & found.settled & ~needed.any() & (stable | ~best)
        answer, best = jax.tree.map(
            functools.partial(jnp.where, better),
            ((*found[:2], found.settled), stable),
            (answer, best),
        )
        return number + 1, found[:2], jnp.where(number == 0, needed, nudge), answer, best

    def going(carry: Any) -> Array:
        return (carry[0] == 0) | (carry[0] < len(fading)) & carry[2].any()

    given, no = (Frame.plain(form_of(start)), start), jnp.array(False)
    first = jnp.int32(0), given, jnp.zeros_like(start), (*given, no), no
    return lax.while_loop(going, attempt, first)[3]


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
def _implicit_jvp(primals: Any, tangents: Any) -> Any:
    (stage, frame, _), curvature = primals, _implicit(*primals)
    result, moved = jvp_of_moving(lambda x: backup(x, form_of(curvature)), (stage,), tangents[:1])
    unit = _units(frame, curvature, result.loop, result.authority)
    loop = result.loop.discounted(least_leak(stage)).adjoint().in_units(unit)
    return curvature, settle(loop, moved.change[1:, 1:] / outer(unit, unit)) * outer(unit, unit)


def fixed_point(stage: Stage, start: Array, tolerance: Array) -> tuple[Frame, Backup, Verdict]:
    """The backup at its fixed point, found from the curvature `start`, and its frame."""
    frame, curvature, settled = _search(*lax.stop_gradient((stage, start, tolerance)))
    given, stage = stage, stage.within(frame)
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
        solved=settled & jnp.isfinite(result.form).all(),
        firm=~rests_on_rounding(given, frame, curvature, flat),
        stable=is_stable(loop.discounted(-margin)),
    )
    return frame, result, verdict
