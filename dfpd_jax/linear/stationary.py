"""The fixed point of the backup, by Newton's method, with implicit derivatives.

The value's curvature P has an equation of its own, P = T(P). T's Jacobian is the closed loop's map
of quadratic values, so a Newton step is one of policy iteration. It gives a semi-definite P only
from a rule whose cost is finite, and plain backups go on until there is one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.core.tracing import jvp_of_moving
from dfpd_jax.linear.algebra import diagonal, is_definite, outer, solve_square
from dfpd_jax.linear.backup import Backup, Stage, backup
from dfpd_jax.linear.lyapunov import Jumps, is_stable, settle, settle_within

_MOST_ROUNDS = 100
_MOST_SWEEPS = 256
# A Newton step costs several backups, so a search starts with some of those.
_FIRST_SWEEPS = 8
# The share of the residual that a Newton step on a large model may leave.
_ROUGH = 1e-4


class _Progress(NamedTuple):
    curvature: Array
    change: Array
    sweeps: Array
    rounds: Array
    settled: Array


def _flat_backup(stage: Stage, curvature: Array) -> Backup:
    """The backup of a value that has no slope at the origin."""
    return backup(stage, jnp.pad(curvature, ((1, 0), (1, 0))))


def _sweep(stage: Stage, curvature: Array) -> tuple[Array, Jumps]:
    """T(P), and the closed loop."""
    result = _flat_backup(stage, curvature)
    return result.form[1:, 1:], result.loop


def _units(curvature: Array) -> Array:
    """`[X]`, a scale for each state, so that no test depends on the units that it is given in."""
    squares = abs(diagonal(lax.stop_gradient(curvature)))
    squares += jnp.finfo(squares.dtype).eps * squares.max()
    return jnp.sqrt(jnp.where(squares == 0, 1, squares))


def _roughly(loop: Jumps, residual: Array) -> Array:
    rounding = len(residual) * jnp.finfo(residual.dtype).eps
    return settle_within(loop, residual, jnp.maximum(_ROUGH * jnp.linalg.norm(residual), rounding))


def _newton_step(solve: Any, loop: Jumps, gamma: Array, residual: Array, units: Array) -> Array:
    scales = outer(units, units)
    return solve(loop.adjoint(gamma).in_units(units), residual / scales) * scales


@jax.custom_jvp
def _fixed_curvature(stage: Stage, start: Array, tolerance: Array) -> tuple[Array, Array]:
    eps = float(jnp.finfo(start.dtype).eps)

    def sweep(_: Any, carry: Any) -> Any:
        return carry[1], *_sweep(stage, carry[1])

    def improve(last: _Progress) -> _Progress:
        blank = Jumps.of(stage.weight, start, start)
        before, after, loop = lax.fori_loop(0, last.sweeps, sweep, (start, last.curvature, blank))
        units = _units(after)
        step = _newton_step(_roughly, loop, stage.gamma, after - before, units)
        slack = jnp.diag(eps**0.5 * _units(before + step) ** 2)
        usable = is_definite(before + step + slack)
        change = abs(jnp.where(usable, step, after - before) / outer(units, units)).max()
        # Newton's method squares the error, until rounding keeps it from falling.
        small = change <= jnp.where(usable, jnp.maximum(tolerance, eps**0.75), 16 * eps)
        stalled = usable & (change <= eps**0.4) & (change >= last.change)
        return _Progress(
            curvature=jnp.where(usable, before + step, after),
            change=change,
            sweeps=jnp.where(usable, 1, jnp.minimum(2 * last.sweeps, _MOST_SWEEPS)),
            rounds=last.rounds + 1,
            settled=small | stalled,
        )

    def going(last: _Progress) -> Array:
        return ~last.settled & (last.rounds < _MOST_ROUNDS) & ~jnp.isnan(last.change)

    sweeps = jnp.where(start.any(), 1, jnp.int32(_FIRST_SWEEPS))
    first = _Progress(start, jnp.array(np.inf, start.dtype), sweeps, jnp.int32(0), jnp.array(False))
    last = lax.while_loop(going, improve, first)
    return last.curvature, last.settled


@functools.partial(_fixed_curvature.defjvp, symbolic_zeros=True)
def _fixed_curvature_jvp(primals: Any, tangents: Any) -> Any:
    stage = primals[0]
    curvature, settled = _fixed_curvature(*primals)
    (_, loop), (moved, _) = jvp_of_moving(lambda x: _sweep(x, curvature), (stage,), tangents[:1])
    change = _newton_step(settle, loop, stage.gamma, moved, _units(curvature))
    return (curvature, settled), (change, np.zeros((), jax.dtypes.float0))


def fixed_point(stage: Stage, start: Array, tolerance: Array) -> tuple[Backup, Array]:
    """The backup at its fixed point, found from the curvature `start`, and whether it was found.

    The level of the result's value is the cost that one step adds.
    """
    curvature, settled = _fixed_curvature(stage, start, tolerance)
    # Given the curvature, a backup is affine in the value's slope, so one linear solve finds it.
    flat = _flat_backup(stage, curvature)
    identity, source = jnp.eye(len(start), dtype=start.dtype), flat.form[1:, 0]
    slope = solve_square(identity - stage.gamma * flat.loop.mean.T, source)
    # A rule that leaves an integrator alone makes the system singular, but adds no slope either.
    slope = jnp.where(jnp.isnan(slope) & ~source.any(), 0, slope)
    top = jnp.pad(slope, (1, 0))[None]
    result = backup(stage, jnp.concatenate([top, jnp.concatenate([slope[:, None], curvature], 1)]))
    return result, settled & jnp.isfinite(result.form).all()


def stabilises(result: Backup) -> Array:
    """Whether a fixed point's rule makes its own model mean-square stable."""
    return is_stable(result.loop.adjoint().in_units(_units(result.form[1:, 1:])))
