"""Long-run averages: the limit of a chain's mean distribution, also if it is periodic or splits.

Replacing a distribution by its mean over a slightly discounted future keeps that limit, and all but
removes the rest. A few such rounds are differentiable and need no matrix, but cannot see a move
that is much rarer than the discount. So their result is always checked in another way.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from dfpd_jax.core.checks import spoil
from dfpd_jax.core.kernels import dot
from dfpd_jax.core.systems import factorise
from dfpd_jax.core.tracing import differentiated_as
from dfpd_jax.tabular.chains import SparseChain, flood, is_matrix_free
from dfpd_jax.tabular.equations import solve_fully
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.problems import Problem
from dfpd_jax.tabular.tables import normalise

Advance = Callable[[Array], Array]


def averages(problem: Problem, plan: Plan) -> dict[str, Array]:
    """The measures of a score over endless steps, or NaN."""
    world = problem.world()
    loop = world.close_loop(plan.rule)
    start = world.start.astype(jnp.result_type(world.start, loop.rule))

    def advance(here: Array) -> Array:
        return world.restarted(loop.arrivals(here))

    reached = flood(lambda found: advance(found.astype(start.dtype)) > 0, start > 0)
    if is_matrix_free(world.model):
        terminal = problem.ideal.terminal(len(start))

        def highest(numbers: Array) -> Array:
            restart = numbers.max(where=start > 0, initial=-len(start))
            return cast(SparseChain, loop.chain).highest(jnp.where(terminal, restart, numbers))

        classes = _closed_classes(advance, highest, reached, start.dtype)
        here = _from_two_starts(advance, start, classes)
    else:
        matrix = jax.vmap(advance, out_axes=1)(jnp.eye(len(start), dtype=start.dtype))
        here = differentiated_as(_by_squaring, _confirmed_by_squaring)(matrix, start)
    occupancy, arrivals, finite, _ = loop.terms(here, loop.arrivals(here))
    # Rounding cannot tell a tiny probability from 0, so an infinite cost counts if it can be met.
    *_, risks = loop.terms(reached.astype(start.dtype), arrivals)
    shares = (x - lax.stop_gradient(jnp.minimum(x, 0)) for x in (occupancy, arrivals))
    return world.measures(*shares, finite, risks)


def _discount(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps) ** 0.5


def _agree(a: Array, b: Array) -> Array:
    return abs(a - b).sum() < 16 * _discount(a)


def _by_rounds(advance: Advance, start: Array, solver: Callable[[Advance], Advance]) -> Array:
    """`solver(follow)` solves x = b + follow(x) for any b."""
    # A change sums to 0, so the last term only makes the system better conditioned.
    solve = solver(lambda x: advance(x) - _discount(x) * x - x.sum() * start)

    def improve(pair: tuple[Array, Array], _: None) -> Any:
        return (pair[0] + solve(advance(pair[0]) - pair[0]), pair[0]), None

    rounds = 6 if start.dtype == jnp.float64 else 16
    (here, before), _ = lax.scan(improve, (start, start), length=rounds)
    return spoil(here, _agree(here, before))


def _by_squaring(matrix: Array, start: Array) -> Array:
    """Doubles the time until no entry moves. Nothing is subtracted, so the rarest move counts."""

    def double(state: Any) -> Any:
        return (
            normalise(jnp.matmul(state[0], state[0], precision="highest")),
            state[0],
            state[2] + 1,
        )

    def moving(state: Any) -> Array:
        return (abs(state[0] - state[1]) > _discount(start) * state[0]).any() & (state[2] < 1100)

    # Pausing half of the time leaves the limit as it is, and ends any period.
    lazy = (matrix.T + jnp.eye(len(start), dtype=start.dtype)) / 2
    limit, _, _ = lax.while_loop(moving, double, (lazy, 0 * lazy, 0))
    return dot(limit.T, start)


def _confirmed_by_squaring(matrix: Array, start: Array) -> Array:
    def solver(follow: Advance) -> Advance:
        units = jnp.eye(len(start), dtype=start.dtype)
        return factorise(units - jax.vmap(follow, out_axes=1)(units))[0]

    here = _by_rounds(functools.partial(dot, matrix), start, solver)
    return spoil(here, _agree(here, _by_squaring(*lax.stop_gradient((matrix, start)))))


def _closed_classes(advance: Advance, highest: Advance, reached: Array, dtype: Any) -> Array:
    """`[S]`, for a state of a class that is never left, the class's last state. Otherwise -1."""
    numbers = jnp.where(reached, jnp.arange(len(reached), dtype=jnp.int32), -1)
    last = flood(highest, numbers)
    # Such a state leads to no later one, and all that it leads to lead back to it.
    heads = reached & (last == numbers) & (-flood(highest, -last) == numbers)
    return jnp.where(flood(lambda found: advance(found.astype(dtype)) > 0, heads), last, -1)


def _from_two_starts(advance: Advance, start: Array, classes: Array) -> Array:
    """The limit lies in the closed classes, and stays the same if their mass is stirred within."""
    limit = functools.partial(
        _by_rounds, advance, solver=lambda follow: functools.partial(solve_fully, follow)
    )

    def of_class(x: Array) -> Array:
        return jnp.zeros(len(x) + 1, x.dtype).at[classes].add(x)[classes]

    here, ramp = limit(start), jnp.linspace(1, 3, len(start), dtype=start.dtype)
    stirred = jnp.where(classes < 0, 0, of_class(lax.stop_gradient(here)) * ramp / of_class(ramp))
    return spoil(here, _agree(here, limit(stirred)))
