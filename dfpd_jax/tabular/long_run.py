"""Long-run averages: the limit of a chain's mean distribution, also if it is periodic or splits.

Where a chain nearly splits, its rarest moves decide the limit, and one rounding error in a common
move outweighs them. So a matrix is squared, which subtracts nothing. A chain that is too large for
a matrix has its equations solved and then refined, from residuals in which no probability is lost.
"""

import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dfpd_jax.core.checks import nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.tabular.chains import SparseChain, flood, is_matrix_free
from dfpd_jax.tabular.dynamics import World
from dfpd_jax.tabular.equations import solve_fully
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.xla.operations import dot, one_hot, take
from dfpd_jax.xla.reductions import computed_once
from dfpd_jax.xla.tracing import differentiated_as

type Advance = Callable[[Array], Array]
type _Doubling = tuple[Array, Array, Array]
type _Refinement = tuple[Array, Array, Array]

# Its square is a number of doublings, after which the rarest move that float64 holds has been made.
_BLOCK = 33
_MOST_REFINEMENTS = 12
_SETTLED, _AGREED = 1e-14, 1e-12


def averages(world: World, rule: Array) -> dict[str, Array]:
    """The measures of a score over endless steps, or NaN. The world must be in float64."""
    loop, start = world.close_loop(rule), world.start

    def advance(here: Array) -> Array:
        return world.restarted(loop.arrivals(here))

    if is_matrix_free(world.model):
        here = _by_solving(world, cast(SparseChain, loop.chain), advance)
    else:
        matrix = jax.vmap(advance)(jnp.eye(len(start), dtype=start.dtype))
        # Pausing half of the time leaves the limit as it is, and ends any period.
        lazy = (matrix + jnp.eye(len(start), dtype=start.dtype)) / 2
        limit = differentiated_as(lambda x: _limit(x)[0], _limit_with_slope)(lazy)
        here = dot(limit.T, start)
        here = nan_unless(here, _saw_every_move(lazy, limit, here))
    occupancy, arrivals, finite, _ = loop.terms(here, loop.arrivals(here))
    # Rounding cannot tell a tiny probability from 0, so an infinite cost counts if it can be met.
    *_, risks = loop.terms(_reached(advance, start > 0).astype(start.dtype), arrivals)
    occupancy, arrivals = (x - lax.stop_gradient(jnp.minimum(x, 0)) for x in (occupancy, arrivals))
    return world.measures(occupancy, arrivals, finite, risks)


def _reached(advance: Advance, seeds: Array) -> Array:
    return flood(lambda found: advance(found.astype(np.float64)) > 0, seeds)


def _squared(matrix: Array) -> Array:
    return normalise(jnp.matmul(matrix, matrix, precision="highest"))


def _limit(matrix: Array) -> tuple[Array, Array]:
    """Doubles the time until no entry moves, and counts the doublings."""

    def moving(state: _Doubling) -> Array:
        now, before, count = state
        # The next doubling would square this change, which leaves only rounding.
        return (abs(now - before) > 1e-8 * now).any() & (count < _BLOCK**2)

    def double(state: _Doubling) -> _Doubling:
        now, _, count = state
        return _squared(now), now, count + 1

    limit, _, count = lax.while_loop(moving, double, (matrix, 0 * matrix, jnp.int32(0)))
    return limit, count


def _saw_every_move(matrix: Array, limit: Array, here: Array) -> Array:
    """Whether all that the states kept `here` can reach leads back. A move may have underflowed."""

    def linked(a: Array, b: Array) -> Array:
        return jnp.matmul((a > 0).astype(np.float32), (b > 0).astype(np.float32)) > 0

    reach = lax.fori_loop(0, len(here).bit_length(), lambda _, x: linked(x, x), matrix > 0)
    return (linked(limit, limit.T) | ~reach | (here == 0)[:, None]).all()


@jax.custom_batching.custom_vmap
def _greatest_in_batch(count: Array) -> Array:
    """Under `vmap`, a branch is skipped only if its condition is the same for the whole batch."""
    return count


_greatest_in_batch.def_vmap(lambda _, __, counts: (_greatest_in_batch(counts.max()), False))


def _limit_with_slope(matrix: Array) -> Array:
    """The same doublings in loops of a fixed length, which can be differentiated in reverse."""
    require_memory(
        (2 * _BLOCK + 4) * matrix.nbytes,
        f"The derivative of a long-run average over {len(matrix):,} states",
        "A sparse model needs no matrix.",
    )
    count = _greatest_in_batch(_limit(lax.stop_gradient(matrix))[1])

    def repeat(function: Callable[[Array, Array], Array], x: Array, numbers: Array) -> Array:
        @jax.checkpoint
        def step(x: Array, number: Array) -> tuple[Array, None]:
            return lax.cond(number < count, function, lambda x, _: x, x, number), None

        return lax.scan(step, x, numbers)[0]

    def block(x: Array, first: Array) -> Array:
        return repeat(lambda x, _: _squared(x), x, first + jnp.arange(_BLOCK))

    return repeat(block, matrix, _BLOCK * jnp.arange(_BLOCK))


def _by_solving(world: World, chain: SparseChain, advance: Advance) -> Array:
    """Finds the chance of ending in each closed class, and then how that spreads over the class."""
    start, classes = world.start, _closed_classes(world, chain, advance)

    def of_class(x: Array) -> Array:
        return jnp.where(classes < 0, 0, jnp.zeros(len(x) + 1, x.dtype).at[classes].add(x)[classes])

    def total(x: Array) -> Array:
        coarse, fine = _split(x, abs(x).sum())
        return of_class(coarse) + of_class(fine)

    def spread(weights: Array) -> Array:
        return jnp.where(classes < 0, 0, weights / jnp.where(classes < 0, 1, total(weights)))

    def solve(within: Array, b: Array) -> Array:
        """Solves x = b + advance(x) - within * of_class(x), where `within` makes it regular."""

        def follow(x: Array) -> Array:
            return advance(x) - within * of_class(x)

        def forward(_: Advance, b: Array) -> Array:
            def residual(x: Array) -> Array:
                return _net_flow(world, chain, x) + (b - within * total(x))

            return _refined(functools.partial(solve_fully, follow), residual, b)

        def backward(product: Advance, b: Array) -> Array:
            return solve_fully(lambda x: x - product(x), b)

        return lax.custom_linear_solve(lambda x: x - follow(x), b, forward, backward)

    even = spread(jnp.ones_like(start))
    left = (classes < 0) & ~world.terminal
    passing = jnp.where(left, solve(even, jnp.where(left, start, 0)), 0)
    masses = total(start + advance(passing))
    # A move too rare for the solver to see leaves the first guess's split, so two guesses are made.
    guesses = jnp.stack([even, spread(1 + jax.random.uniform(jax.random.key(0), start.shape))])
    here, again = normalise(lax.map(lambda within: solve(within, masses * within), guesses))
    return nan_unless(here, abs(here - again).sum() < _AGREED)


def _refined(solve: Advance, residual: Advance, b: Array) -> Array:
    """Adds the solution for the residual until that changes nothing, or else gives NaN."""

    def refine(state: _Refinement) -> _Refinement:
        x, _, count = state
        change = solve(residual(x))
        x = x + change
        return x, abs(change).sum() - _SETTLED * abs(x).sum(), count + 1

    def going(state: _Refinement) -> Array:
        _, excess, count = state
        return (excess > 0) & (count < _MOST_REFINEMENTS)

    x, excess, _ = lax.while_loop(going, refine, (0 * b, jnp.ones((), b.dtype), jnp.int32(0)))
    return nan_unless(x, excess <= 0)


def _split(x: Array, most: Array) -> tuple[Array, Array]:
    """`x` as a coarse part, whose sums up to `most` are exact, and a tiny remainder."""
    unit = jnp.ldexp(jnp.finfo(x.dtype).eps, jnp.frexp(4 * lax.stop_gradient(most))[1])
    x = computed_once(x)
    coarse = jnp.round(x / unit) * unit
    return coarse, x - coarse


def _net_flow(world: World, chain: SparseChain, x: Array) -> Array:
    """`[S]`, `advance(x) - x`, in which what leaves one state arrives in another exactly."""
    flows = (x[:, None] * chain.weights)[..., None] * chain.model.probabilities
    ending = jnp.where(take(jnp.asarray(world.terminal), chain.model.successors), flows, 0).sum()

    def net(flows: Array, restarts: Array) -> Array:
        change = jnp.zeros_like(x).at[chain.model.successors].add(flows) - flows.sum((1, 2))
        ended = jnp.where(world.terminal, change, 0)
        spare = (ended.sum() - restarts.sum()) * one_hot(world.start.argmax(), len(x))
        return change - ended + restarts + spare

    coarse, fine = map(
        net, *(_split(part, abs(x).sum()) for part in (flows, ending * world.start)), strict=True
    )
    return coarse + fine


def _closed_classes(world: World, chain: SparseChain, advance: Advance) -> Array:
    """`[S]`, for a state of a class that is never left, the class's last state. Otherwise -1."""
    numbers = jnp.arange(len(world.start), dtype=jnp.int32)

    def highest(numbers: Array) -> Array:
        restart = numbers.max(where=world.start > 0, initial=-len(numbers))
        return chain.highest(jnp.where(world.terminal, restart, numbers))

    acting = jnp.where(world.terminal, -1, numbers)
    last = flood(highest, acting)
    # Such a state leads to no later one, and all that it leads to lead back to it.
    heads = (last == numbers) & (-flood(highest, -last) == numbers) & ~world.terminal
    return jnp.where(_reached(advance, heads), last, -1)
