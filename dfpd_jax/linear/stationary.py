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
from dfpd_jax.linear.algebra import diagonal, is_definite, outer, solve_square
from dfpd_jax.linear.backup import Backup, backup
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
        curvature: P.
        result: The backup of the P before it.
        change: The relative size of the last step.
        damping: The chance at each step that the next Newton step stops following its rule.
        safe: The damping of the last step that succeeded.
        rounds: The steps tried.
        settled: Whether P is found.
    """

    curvature: Array
    result: Backup
    change: Array
    damping: Array
    safe: Array
    rounds: Array
    settled: Array


def _flat_backup(stage: Stage, curvature: Array) -> Backup:
    """The backup of a value that has no slope at the origin."""
    return backup(stage, jnp.pad(curvature, ((1, 0), (1, 0))))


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


def _newton(stage: Stage, start: Array, extra: Array, tolerance: Array) -> _Progress:
    """Solves `P = T(P) + diag(extra)`."""
    eps, extra = float(jnp.finfo(start.dtype).eps), jnp.diag(extra)
    identity = jnp.eye(len(start), dtype=start.dtype)

    def sweep(_: Any, carry: Any) -> Any:
        result = _flat_backup(stage, carry[1])
        return carry[1], result.form[1:, 1:] + extra, result

    def improve(last: _Progress) -> _Progress:
        sweeps = jnp.where((last.rounds == 0) & ~start.any(), _FIRST_SWEEPS, 1)
        before, after, result = lax.fori_loop(0, sweeps, sweep, (start, *last[:2]))
        # A curvature on its way to 0 is there once it is negligible beside where it began.
        scales = _scales(after, result.loop) + abs(diagonal(before)) + eps * abs(diagonal(start))
        loop = result.loop.discounted(_least_leak(stage)).discounted(last.damping)
        step = _damped_step(loop, result.change[1:, 1:] + extra, scales)
        squares = outer(_units(scales), _units(scales))
        usable = is_definite(before / squares + step + eps**0.5 * identity)
        change = jnp.where(usable, abs(step).max(), np.inf)
        # Newton's method squares the error, until rounding keeps it from falling.
        stalled = (change <= eps**0.4) & (change >= last.change)
        small = change <= jnp.maximum(tolerance, eps**0.75)
        bolder = last.damping * jnp.minimum(change, 1 / 4)
        warier = jnp.clip(jnp.maximum(2 * last.damping, last.safe), eps, 1)
        return _Progress(
            curvature=jnp.where(usable, cleaned(before + step * squares, abs(before)), after),
            result=result,
            change=jnp.where(usable, change, last.change),
            damping=jnp.where(usable, bolder, warier),
            safe=jnp.where(usable, last.damping, last.safe),
            rounds=last.rounds + 1,
            settled=(small | stalled) & (last.damping <= RANK_ULPS * eps),
        )

    def going(last: _Progress) -> Array:
        return ~last.settled & (last.rounds < _MOST_ROUNDS) & jnp.isfinite(last.curvature).all()

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_flat_backup, stage, start))
    numbers = (jnp.array(x, start.dtype) for x in (np.inf, 0, _FIRST_DAMPING))
    first = _Progress(start, blank, *numbers, jnp.int32(0), jnp.array(False))  # type: ignore[call-arg]
    return lax.while_loop(going, improve, first)


def _nudge(stage: Stage, result: Backup) -> Array:
    """`[X]`, costs that make it worth steering a mode that grows. They are 0 if none grows."""
    mean, eps = result.loop.discounted(stage.leak).mean, jnp.finfo(stage.leak.dtype).eps
    variances, steps, grown = spread(mean, result.authority, 1 / (16 * eps))
    return jnp.where(grown & (variances > 0), stage.weight / (variances * steps), 0)


@jax.custom_jvp
def _fixed_curvature(stage: Stage, start: Array, tolerance: Array) -> tuple[Array, Array]:
    """Solves the equation. If a mode then grows, solves it with a nudge, and with almost none."""

    def attempt(carry: Any) -> Any:
        number, start, extra, answer = carry
        found = _newton(stage, start, extra, tolerance)
        better = (number == 0) | (number == 2) & found.settled
        answer = jax.tree.map(
            functools.partial(jnp.where, better), (found.curvature, found.settled), answer
        )
        faded = extra * found.settled * jnp.finfo(extra.dtype).eps ** 2
        extra = jnp.where(number == 0, _nudge(stage, found.result), faded)
        return jnp.where(extra.any(), number + 1, 3), found.curvature, extra, answer

    first = jnp.int32(0), start, jnp.zeros_like(start[0]), (start, jnp.array(False))
    return lax.while_loop(lambda carry: carry[0] < 3, attempt, first)[3]


@functools.partial(_fixed_curvature.defjvp, symbolic_zeros=True)
def _fixed_curvature_jvp(primals: Any, tangents: Any) -> Any:
    stage = primals[0]
    curvature, settled = _fixed_curvature(*primals)
    result, moved = jvp_of_moving(lambda x: _flat_backup(x, curvature), (stage,), tangents[:1])
    units = _units(_scales(curvature, result.loop))
    loop = result.loop.discounted(_least_leak(stage)).adjoint().in_units(units)
    change = settle(loop, moved.change[1:, 1:] / outer(units, units)) * outer(units, units)
    return (curvature, settled), (change, np.zeros((), jax.dtypes.float0))


def fixed_point(stage: Stage, start: Array, tolerance: Array) -> tuple[Backup, Array, Array]:
    """The backup at its fixed point, found from the curvature `start`.

    Returns:
        The backup, in whose value the level is the cost that one step adds; whether it was found;
        and whether its rule makes the model mean-square stable.
    """
    curvature, settled = _fixed_curvature(stage, start, tolerance)
    # Given the curvature, a backup is affine in the value's slope, so one linear solve finds it.
    flat = _flat_backup(stage, curvature)
    units = _units(_scales(curvature, flat.loop))
    loop, identity = flat.loop.adjoint().in_units(units), jnp.eye(len(start), dtype=start.dtype)
    system = _least_leak(stage) * identity - stage.gamma * loop.mean_change
    slope = solve_square(system, flat.change[1:, 0] / units) * units
    top = jnp.pad(slope, (1, 0))[None]
    result = backup(stage, jnp.concatenate([top, jnp.concatenate([slope[:, None], curvature], 1)]))
    return result, settled & jnp.isfinite(result.form).all(), is_stable(loop)
