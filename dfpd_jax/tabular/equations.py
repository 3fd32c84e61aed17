"""Solving x = b + follow(x), where `follow` applies a Markov chain, without forming a matrix.

Sweeping, x <- b + follow(x), never makes the error larger, but is slow if the chain mixes slowly.
BiCGSTAB is usually much faster there, but can break down, as it does on a long cycle. So a hard
system gets BiCGSTAB first, and falls back on the mean of many sweeps, which also settles cycles.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import spoil

Follow = Callable[[Array], Array]

# Up to this many states, a sparse chain is better solved as a matrix, of at most 2 MiB.
DIRECT_STATES = 512
# An effort is a number of sweeps. Up to `EASY`, they are all that is tried.
FIRST_EFFORT, EASY = 8, 64
# What one attempt tries to shrink the residual by.
GOAL = 1e-3


def most_effort(states: int) -> int:
    """The effort beyond which a system is given up."""
    return min((1 << 17) + 64 * states, 1 << 29)


def _size(x: Array, norm: float) -> Array:
    return abs(x).sum() if norm == 1 else abs(x).max()


def solve_roughly(
    follow: Follow, b: Array, effort: Array, shift: Any = 0, norm: float = np.inf
) -> tuple[Array, Array]:
    """Works on (1 + shift) x = b + follow(x) for about `effort` sweeps. Gives x and its residual.

    An easy system is taken without its `shift`, which is only there to make a hard one regular.
    """

    def sweep(x: Array, count: Array, shrink: Any = 1) -> Array:
        return jax.lax.fori_loop(0, count, lambda _, x: (b + follow(x)) * shrink, x)

    def easy() -> tuple[Array, Array]:
        x = sweep(b, effort)
        left = b + follow(x) - x
        # Half a sweep more keeps a periodic chain from going round for ever.
        return x + left / 2, left

    def product(x: Array) -> Array:
        return (1 + shift) * x - follow(x)

    def averaged(x: Array) -> tuple[Array, Array]:
        def add(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            x = (b + follow(pair[0])) * (1 / (1 + shift))
            return x, pair[1] + (x - start)

        start = sweep(x, effort, 1 / (1 + shift))
        x = start + jax.lax.fori_loop(0, effort, add, (start, 0 * start))[1] / effort
        return x, b - product(x)

    def hard() -> tuple[Array, Array]:
        # Its inner products would underflow or overflow at the ends of the range of floats.
        unit = _size(b, np.inf) + jnp.finfo(b.dtype).tiny
        x, _ = jax.scipy.sparse.linalg.bicgstab(product, b / unit, tol=GOAL / 10, maxiter=effort)
        x, left = x * unit, b - product(x * unit)
        share = _size(left, norm) / _size(b, norm)
        start = jnp.where(share < 1, x, 0)
        return jax.lax.cond(share < 0.1, lambda: (x, left), lambda: averaged(start))

    return jax.lax.cond(effort > EASY, hard, easy)


def solve_fully(follow: Follow, b: Array) -> Array:
    """Solves x = b + follow(x) to rounding error, or gives NaN. Derivatives are implicit."""

    def solve(product: Follow, b: Array, norm: float) -> Array:
        rounding = 16 * jnp.finfo(b.dtype).eps

        def unsettled(x: Array, left: Array) -> Array:
            return _size(left, norm) > rounding * (_size(b, norm) + _size(x, norm))

        def refine(state: Any) -> Any:
            x, before, effort = state
            x += solve_roughly(lambda x: x - product(x), before, effort, norm=norm)[0]
            left = b - product(x)
            enough = _size(left, norm) < 0.1 * _size(before, norm)
            return x, left, jnp.where(enough, effort, 2 * effort)

        def going(state: Any) -> Array:
            return unsettled(*state[:2]) & (state[2] <= most_effort(len(b)))

        x, left, _ = jax.lax.while_loop(going, refine, (0 * b, b, jnp.int32(FIRST_EFFORT)))
        return spoil(x, ~unsettled(x, left))

    forward, backward = (functools.partial(solve, norm=norm) for norm in (np.inf, 1))
    return jax.lax.custom_linear_solve(lambda x: x - follow(x), b, forward, backward)
