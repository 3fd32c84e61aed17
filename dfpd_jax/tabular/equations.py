"""Solving x = b + follow(x), where `follow` applies a Markov chain, without forming a matrix.

Sweeping, x <- b + follow(x), never makes the error larger, but is slow if the chain mixes slowly.
BiCGSTAB is usually much faster there, but can break down, as it does on a long cycle. So a hard
system gets BiCGSTAB first, and falls back on the mean of many sweeps, which also settles cycles.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import nan_unless
from dfpd_jax.xla.elimination import one_at_a_time
from dfpd_jax.xla.operations import dot
from dfpd_jax.xla.tracing import hoist

Follow = Callable[[Array], Array]

# An effort is a number of sweeps. Up to `EASY`, they are usually all that is tried.
_FIRST_EFFORT, EASY = 8, 256


def most_effort(states: int) -> int:
    """The effort beyond which a system is given up."""
    return min((1 << 17) + 64 * states, 1 << 29)


def span(x: Array) -> Array:
    """The greatest entry less the least."""
    return x.max() - x.min()


def _size(x: Array, norm: float) -> Array:
    return abs(x).sum() if norm == 1 else abs(x).max()


class _Iterate(NamedTuple):
    """Where BiCGSTAB stands. `left` is the residual of `x`, and `least` the size of `best`'s."""

    steps: Array
    least: Array
    best: Array
    x: Array
    left: Array
    direction: Array
    overlap: Array


class _Refinement(NamedTuple):
    """A solution so far, with its residual, `left`."""

    x: Array
    left: Array
    effort: Array
    settled: Array


def _bicgstab(product: Follow, b: Array, most: Array) -> Array:
    """Van der Vorst's method. Unlike JAX's, it gives the best iterate, and needs no transpose."""
    # Inner products would underflow or overflow at the ends of the range of floats.
    unit = abs(b).max() + jnp.finfo(b.dtype).tiny
    first = b / unit
    # A rough solution of a hard system can make policy iteration go round in a circle.
    goal = jnp.finfo(b.dtype).eps ** 0.75

    def step(now: _Iterate) -> _Iterate:
        steps, least, best, x, left, direction, overlap = now
        image = product(direction)
        stride = overlap / dot(first, image)
        left -= stride * image
        again = product(left)
        polish = dot(again, left) / (dot(again, again) + jnp.finfo(b.dtype).tiny)
        x += stride * direction + polish * left
        left -= polish * again
        size, following = abs(left).max(), dot(first, left)
        direction = left + following / overlap * stride * (direction / polish - image)
        best, least = jnp.where(size < least, x, best), jnp.fmin(size, least)
        steps = jnp.where(jnp.isfinite(size), steps + 1, most)
        return _Iterate(steps, least, best, x, left, direction, following)

    start = _Iterate(0 * most, abs(first).max(), 0 * b, 0 * b, first, first, dot(first, first))
    last = jax.lax.while_loop(lambda now: (now.steps < most) & (now.least > goal), step, start)
    return unit * last.best


def solve_roughly(
    follow: Follow,
    b: Array,
    effort: Array,
    shift: Array | float = 0,
    norm: float = np.inf,
    quick: Follow | None = None,
    easy_effort: Array | int = EASY,
) -> tuple[Array, Array]:
    """Works on (1 + shift) x = b + follow(x) for about `effort` sweeps. Gives x and its residual.

    An easy system is taken without its `shift`, which is only there to make a hard one regular,
    and with `quick` for `follow` if that is given.
    """

    def easy() -> tuple[Array, Array]:
        def sweep(x: Array) -> Array:
            return b + (quick or follow)(x)

        def twice(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return (middle := sweep(pair[1])), sweep(middle)

        # A sweep cannot write over its own input, so going to and fro saves a copy.
        before, x = jax.lax.fori_loop(0, effort // 2, twice, (0 * b, b))
        # If they are slow, only half of the last counts, so that a periodic chain cannot go round.
        slow = span(x - before) > span(b) / 10
        return jnp.where(slow, (before + x) / 2, x), x - before

    def product(x: Array) -> Array:
        return (1 + shift) * x - follow(x)

    def averaged(x: Array) -> tuple[Array, Array]:
        def step(count: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            x = (b + follow(pair[0])) * (1 / (1 + shift))
            return x, pair[1] + (x - pair[1]) / jnp.maximum(count + 1 - effort, 1).astype(x.dtype)

        _, x = jax.lax.fori_loop(0, 2 * effort, step, (x, x))
        return x, b - product(x)

    def hard() -> tuple[Array, Array]:
        x = _bicgstab(product, b, effort)
        left = b - product(x)
        share = _size(left, norm) / _size(b, norm)
        start = jnp.where(share < 1, x, 0)
        return jax.lax.cond(share < 0.1, lambda: (x, left), lambda: averaged(start))

    return jax.lax.cond(effort > easy_effort, hard, easy)


def solve_fully(follow: Follow, b: Array) -> Array:
    """Solves x = b + follow(x) to rounding error, or gives NaN. Derivatives are implicit."""

    def solve(product: Follow, b: Array, norm: float) -> Array:
        replay, tables, _ = hoist(functools.partial(converge, product, norm=norm), b)
        return one_at_a_time(replay)(tables, b)

    def converge(product: Follow, b: Array, norm: float) -> Array:
        eps, whole = jnp.finfo(b.dtype).eps, _size(b, norm)

        def refine(now: _Refinement) -> _Refinement:
            x, before, effort, _ = now
            x += solve_roughly(lambda x: x - product(x), before, effort, norm=norm)[0]
            left = b - product(x)
            size, rounding = _size(left, norm), 16 * eps * (whole + _size(x, norm))
            stalled = ~(size < 0.1 * _size(before, norm))
            # A sum over many states rounds more, which shows as a stall just above that level.
            floor = stalled & (size <= jnp.minimum(rounding * len(b) ** 0.5, whole * eps**0.5))
            settled = floor | (size <= jnp.minimum(rounding, whole / 100))
            return _Refinement(x, left, jnp.where(stalled, 2 * effort, effort), settled)

        def going(now: _Refinement) -> Array:
            _, left, effort, settled = now
            return ~settled & (effort <= most_effort(len(b))) & jnp.isfinite(left).all()

        first = _Refinement(0 * b, b, jnp.int32(_FIRST_EFFORT), whole == 0)
        x, _, _, settled = jax.lax.while_loop(going, refine, first)
        return nan_unless(x, settled)

    forward, backward = (functools.partial(solve, norm=norm) for norm in (np.inf, 1))
    _, product = jax.linearize(lambda x: x - follow(x), jnp.zeros_like(b))  # This form transposes.
    return jax.lax.custom_linear_solve(product, b, forward, backward)
