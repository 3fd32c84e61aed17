"""Newton's method for the value's curvature P, which has an equation of its own, P = T(P).

T's Jacobian is the closed loop's map of quadratic values, so a Newton step is one of policy
iteration: it follows the present rule for ever. That needs a rule whose cost is finite. Until there
is one, a step follows the rule only for a random time, whose mean grows geometrically. So the steps
that a slow plant needs grow with the logarithm of its time constant.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.linear.backup import backup
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.lyapunov import Jumps, settle_within
from dfpd_jax.linear.rounding import RANK_ULPS, cleaned, reach
from dfpd_jax.linear.stages import Stage
from dfpd_jax.xla.elimination import is_definite
from dfpd_jax.xla.matrices import diagonal, outer, product

_MOST_ROUNDS = 400
# A Newton step costs several backups, so a search starts with some of those.
_FIRST_SWEEPS = 8
_FIRST_DAMPING = 1 / 16
# The share of the residual that a Newton step on a large model may leave.
_ROUGH = 1e-4


# P before and after a backup, its change, and the backup's loop and authority.
type _Sweep = tuple[Array, Array, Array, Jumps, Array]


class Progress(NamedTuple):
    """Where Newton's method stands.

    Attributes:
        frame: The coordinates of the next three fields.
        curvature: P.
        loop: The closed loop of the P before it.
        authority: Its `Backup.authority`.
        change: The relative size of the last step.
        damping: The chance at each step that the next Newton step stops following its rule.
        safe: The damping of the last step that succeeded.
        rounds: The steps tried.
        settled: Whether P is found.
    """

    frame: Frame
    curvature: Array
    loop: Jumps
    authority: Array
    change: Array
    damping: Array
    safe: Array
    rounds: Array
    settled: Array


def form_of(curvature: Array) -> Array:
    """The form of a value that has no slope at the origin."""
    return jnp.pad(curvature, (1, 0))


def scales(frame: Frame, curvature: Array, loop: Jumps) -> Array:
    """`[X]`, the size of the terms behind each state's curvature. 0 if nothing is at stake."""
    moves = jnp.eye(len(curvature), dtype=curvature.dtype) + loop.changes[0]
    own = abs(diagonal(lax.stop_gradient(curvature))) + frame.noise(form_of(curvature))
    return own + reach(curvature, moves) ** 2


def units(sizes: Array) -> Array:
    """`[X]`, so that no test depends on the units that the states are given in."""
    return jnp.sqrt(jnp.where(sizes == 0, 1, sizes))


def least_leak(stage: Stage) -> Array:
    """The discount, kept from 0 so that a free integrator does not make an equation 0 / 0."""
    return jnp.maximum(stage.leak, jnp.finfo(stage.leak.dtype).eps ** 2)


def at_stake(loop: Jumps, sizes: Array) -> Jumps:
    """The loop's map of values, in `units`, and without the states that have nothing at stake."""
    loop, identity = loop.adjoint().in_units(units(sizes)), jnp.eye(len(sizes), dtype=sizes.dtype)
    changes = (jnp.where(outer(sizes != 0, sizes != 0), x, -identity) for x in loop.changes)
    return dataclasses.replace(loop, changes=tuple(changes))


def newton(stage: Stage, frame: Frame, start: Array, extra: Array, tolerance: Array) -> Progress:
    """Solves `P = T(P) + extra` from `start`, which is given in `frame`."""
    eps, identity = float(jnp.finfo(start.dtype).eps), jnp.eye(len(start), dtype=start.dtype)
    # A curvature on its way to 0 is there once it is negligible beside where it began.
    floor = eps * jnp.sqrt(abs(diagonal(frame.unframed(form_of(start)))[1:]))

    def improve(last: Progress) -> Progress:
        frame, form, _ = last.frame.follow(form_of(last.curvature))
        now, first, back = stage.within(frame), form[1:, 1:], frame.back[1:, 1:]
        added = product(back.T, extra, back)

        def sweep(_: Array, carry: _Sweep) -> _Sweep:
            result = backup(now, form_of(carry[1]))
            after, residual = (x[1:, 1:] + added for x in (result.value, result.change))
            return carry[1], after, residual, result.loop, result.authority

        sweeps = jnp.where((last.rounds == 0) & ~start.any(), _FIRST_SWEEPS, 1)
        swept = lax.fori_loop(0, sweeps, sweep, (first, first, first, last.loop, last.authority))
        before, after, residual, closed, authority = swept
        sizes = scales(frame, after, closed) + abs(diagonal(before)) + floor**2
        loop = at_stake(closed, sizes).discounted(least_leak(stage)).discounted(last.damping)
        squares = outer(units(sizes), units(sizes))
        residual /= squares
        step = settle_within(loop, residual, _ROUGH * jnp.linalg.norm(residual))
        usable = is_definite(before / squares + step + eps**0.5 * identity)
        change = jnp.where(usable, abs(step + (before - first) / squares).max(), np.inf)
        # Newton's method squares the error, until rounding keeps it from falling.
        stalled = (change <= eps**0.4) & (change >= last.change)
        small = change <= jnp.maximum(tolerance, eps**0.75)
        bolder = last.damping * jnp.minimum(change, 1 / 4)
        between = jnp.maximum(jnp.sqrt(last.damping * last.safe), last.safe / 16)
        warier = jnp.clip(jnp.maximum(2 * last.damping, between), eps, 1)
        moved = cleaned(before + step * squares, abs(before) + outer(floor, floor) / eps)
        return Progress(
            frame=frame,
            curvature=jnp.where(usable, moved, after),
            loop=closed,
            authority=authority,
            change=jnp.where(usable, change, last.change),
            damping=jnp.where(usable, bolder, warier),
            safe=jnp.where(usable, last.damping, last.safe),
            rounds=last.rounds + 1,
            settled=(small | stalled) & (last.damping <= RANK_ULPS * eps),
        )

    def going(last: Progress) -> Array:
        return ~last.settled & (last.rounds < _MOST_ROUNDS) & jnp.isfinite(last.curvature).all()

    first = Progress(
        frame=frame,
        curvature=start,
        loop=Jumps(weight=stage.weight, changes=(start, start)),
        authority=start,
        change=jnp.array(np.inf, start.dtype),
        damping=jnp.array(0, start.dtype),
        safe=jnp.array(_FIRST_DAMPING, start.dtype),
        rounds=jnp.int32(0),
        settled=jnp.array(False),
    )
    return lax.while_loop(going, improve, first)
