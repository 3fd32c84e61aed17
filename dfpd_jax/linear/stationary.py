"""The fixed point of the backup, by Newton's method, with implicit derivatives.

The value's curvature P has an equation of its own, P = T(P). T's Jacobian is the closed loop's map
of quadratic values, so a Newton step is one of policy iteration: it follows the present rule for
ever. That needs a rule whose cost is finite. Until there is one, a step follows the rule only for a
random time, whose mean grows geometrically, so a slow plant takes a logarithmic number of steps.

An unstable mode that costs nothing leaves the equation with several solutions. The stabilising one
is the limit as a cost on every state vanishes, and is found that way.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.core.tracing import jvp_of_moving
from dfpd_jax.linear.algebra import diagonal, is_definite, outer, product, solve_square
from dfpd_jax.linear.backup import Backup, backup
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.lyapunov import Jumps, is_stable, settle, settle_within, spread
from dfpd_jax.linear.rounding import RANK_ULPS, cleaned, reach
from dfpd_jax.linear.stages import Stage

_MOST_ROUNDS = 400
# A Newton step costs several backups, so a search starts with some of those.
_FIRST_SWEEPS = 8
_FIRST_DAMPING = 1 / 16
# The share of the residual that a Newton step on a large model may leave.
_ROUGH = 1e-4


class _Progress(NamedTuple):
    """Where Newton's method stands.

    Attributes:
        frame: The coordinates of the next two fields.
        curvature: P.
        result: The backup of the P before it.
        change: The relative size of the last step.
        damping: The chance at each step that the next Newton step stops following its rule.
        safe: The damping of the last step that succeeded.
        rounds: The steps tried.
        settled: Whether P is found.
    """

    frame: Frame
    curvature: Array
    result: Backup
    change: Array
    damping: Array
    safe: Array
    rounds: Array
    settled: Array


def _flat(curvature: Array) -> Array:
    """The form of a value that has no slope at the origin."""
    return jnp.pad(curvature, (1, 0))


def _scales(curvature: Array, loop: Jumps) -> Array:
    """`[X]`, the size of the terms behind each state's curvature. 0 if nothing is at stake."""
    moves = jnp.eye(len(curvature), dtype=curvature.dtype) + loop.changes[0]
    return abs(diagonal(lax.stop_gradient(curvature))) + reach(curvature, moves) ** 2


def _units(scales: Array) -> Array:
    """`[X]`, so that no test depends on the units that the states are given in."""
    return jnp.sqrt(jnp.where(scales == 0, 1, scales))


def _least_leak(stage: Stage) -> Array:
    """The discount, kept from 0 so that a free integrator does not make an equation 0 / 0."""
    return jnp.maximum(stage.leak, jnp.finfo(stage.leak.dtype).eps ** 2)


def _damped_step(loop: Jumps, residual: Array, scales: Array) -> Array:
    """The Newton step in the units of `scales`. It leaves out the states with nothing at stake."""
    units, both = _units(scales), outer(scales != 0, scales != 0)
    loop, identity = loop.adjoint().in_units(units), jnp.eye(len(units), dtype=units.dtype)
    changes = tuple(jnp.where(both, x, -identity) for x in loop.changes)
    residual = residual / outer(units, units)
    loop = Jumps(weight=loop.weight, changes=changes, leak=loop.leak)
    return settle_within(loop, residual, _ROUGH * jnp.linalg.norm(residual))


def _newton(stage: Stage, frame: Frame, start: Array, extra: Array, tolerance: Array) -> _Progress:
    """Solves `P = T(P) + extra` from `start`, which is given in `frame`."""
    eps, identity = float(jnp.finfo(start.dtype).eps), jnp.eye(len(start), dtype=start.dtype)
    # A curvature on its way to 0 is there once it is negligible beside where it began.
    floor = eps * jnp.sqrt(abs(diagonal(frame.unframed(_flat(start)))[1:]))

    def improve(last: _Progress) -> _Progress:
        frame, form, _ = last.frame.follow(_flat(last.curvature))
        now, first, back = stage.within(frame), form[1:, 1:], frame.back[1:, 1:]
        added = product(back.T, extra, back)

        def sweep(_: Any, carry: Any) -> Any:
            result = backup(now, _flat(carry[1]))
            return carry[1], result.form[1:, 1:] + added, result

        sweeps = jnp.where((last.rounds == 0) & ~start.any(), _FIRST_SWEEPS, 1)
        before, after, result = lax.fori_loop(0, sweeps, sweep, (first, first, last.result))
        scales = _scales(after, result.loop) + abs(diagonal(before)) + frame.noise(form) + floor**2
        loop = result.loop.discounted(_least_leak(stage)).discounted(last.damping)
        step = _damped_step(loop, result.change[1:, 1:] + added, scales)
        squares = outer(_units(scales), _units(scales))
        usable = is_definite(before / squares + step + eps**0.5 * identity)
        change = jnp.where(usable, abs(step + (before - first) / squares).max(), np.inf)
        # Newton's method squares the error, until rounding keeps it from falling.
        stalled = (change <= eps**0.4) & (change >= last.change)
        small = change <= jnp.maximum(tolerance, eps**0.75)
        bolder = last.damping * jnp.minimum(change, 1 / 4)
        between = jnp.maximum(jnp.sqrt(last.damping * last.safe), last.safe / 16)
        warier = jnp.clip(jnp.maximum(2 * last.damping, between), eps, 1)
        moved = cleaned(before + step * squares, abs(before) + outer(floor, floor) / eps)
        return _Progress(
            frame=frame,
            curvature=jnp.where(usable, moved, after),
            result=result,
            change=jnp.where(usable, change, last.change),
            damping=jnp.where(usable, bolder, warier),
            safe=jnp.where(usable, last.damping, last.safe),
            rounds=last.rounds + 1,
            settled=(small | stalled) & (last.damping <= RANK_ULPS * eps),
        )

    def going(last: _Progress) -> Array:
        return ~last.settled & (last.rounds < _MOST_ROUNDS) & jnp.isfinite(last.curvature).all()

    first = _Progress(
        frame=frame,
        curvature=start,
        result=jax.tree.map(jnp.zeros_like, jax.eval_shape(backup, stage, _flat(start))),
        change=jnp.array(np.inf, start.dtype),
        damping=jnp.array(0, start.dtype),
        safe=jnp.array(_FIRST_DAMPING, start.dtype),
        rounds=jnp.int32(0),
        settled=jnp.array(False),
    )
    return lax.while_loop(going, improve, first)


def _nudge(stage: Stage, found: _Progress) -> Array:
    """`[X, X]`, a cost that makes it worth steering a mode that grows. It is 0 if none grows."""
    mean, eps = found.result.loop.discounted(stage.leak).mean, jnp.finfo(stage.leak.dtype).eps
    variances, steps, grown = spread(mean, found.result.authority, 1 / (16 * eps))
    costs = jnp.where(grown & (variances > 0), stage.weight / (variances * steps), 0)
    return found.frame.unframed(_flat(jnp.diag(costs)))[1:, 1:]


def _search(stage: Stage, start: Array, tolerance: Array) -> tuple[Frame, Array, Array]:
    """Solves the equation. If a mode then grows, solves it with a nudge that fades away.

    Without any nudge, the free actions that hold such a mode may tie with those that do not. Then
    a nudge of the size of rounding stays.
    """
    eps = float(jnp.finfo(start.dtype).eps)
    fading = jnp.array([0, 1, eps, eps**2, 0], start.dtype)

    def attempt(carry: Any) -> Any:
        number, last, nudge, answer = carry
        found = _newton(stage, *last, nudge * fading[number], tolerance)
        needed = _nudge(stage, found)
        better = (number == 0) | (number > 1) & found.settled & ~needed.any()
        answer = jax.tree.map(
            functools.partial(jnp.where, better), (*found[:2], found.settled), answer
        )
        return number + 1, found[:2], jnp.where(number == 0, needed, nudge), answer

    def going(carry: Any) -> Array:
        return (carry[0] == 0) | (carry[0] < len(fading)) & carry[2].any()

    given = Frame.plain(_flat(start)), start
    first = jnp.int32(0), given, jnp.zeros_like(start), (*given, jnp.array(False))
    return lax.while_loop(going, attempt, first)[3]


@jax.custom_jvp
def _implicit(stage: Stage, curvature: Array) -> Array:
    """A curvature that solves the stage's equation, with the derivative that this implies."""
    return curvature


@functools.partial(_implicit.defjvp, symbolic_zeros=True)
def _implicit_jvp(primals: Any, tangents: Any) -> Any:
    stage, curvature = primals[0], _implicit(*primals)
    result, moved = jvp_of_moving(lambda x: backup(x, _flat(curvature)), (stage,), tangents[:1])
    units = _units(_scales(curvature, result.loop))
    loop = result.loop.discounted(_least_leak(stage)).adjoint().in_units(units)
    return curvature, settle(loop, moved.change[1:, 1:] / outer(units, units)) * outer(units, units)


def fixed_point(stage: Stage, start: Array, tolerance: Array) -> tuple[Frame, Backup, Array, Array]:
    """The backup at its fixed point, found from the curvature `start`.

    Returns:
        A frame, the backup in it, whether it was found, and whether its rule is stabilising.
    """
    frame, curvature, settled = _search(*lax.stop_gradient((stage, start, tolerance)))
    stage = stage.within(frame)
    curvature = _implicit(stage, curvature)
    # Given the curvature, a backup is affine in the value's slope, so one linear solve finds it.
    flat = backup(stage, _flat(curvature))
    units = _units(_scales(curvature, flat.loop))
    loop, identity = flat.loop.adjoint().in_units(units), jnp.eye(len(start), dtype=start.dtype)
    system = _least_leak(stage) * identity - stage.gamma * loop.mean_change
    slope = solve_square(system, flat.change[1:, 0] / units) * units
    top = jnp.pad(slope, (1, 0))[None]
    result = backup(stage, jnp.concatenate([top, jnp.concatenate([slope[:, None], curvature], 1)]))
    return frame, result, settled & jnp.isfinite(result.form).all(), is_stable(loop)
