"""Scoring a fixed rule without sampling."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.checks import raise_unless, spoil
from dfpd_jax.core.kernels import SMALL, factorise
from dfpd_jax.core.timing import durations
from dfpd_jax.core.tracing import differentiated_as
from dfpd_jax.loop.scores import Score, build_score
from dfpd_jax.tabular.chains import flood, is_matrix_free
from dfpd_jax.tabular.equations import solve_fully
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.problems import Problem


def evaluate_exact(problem: Problem, plan: Any, *, long_run: bool = False) -> Score:
    """Gives the expected score of a fixed rule, by carrying the state's distribution forward.

    Args:
        problem: A problem from `problem`.
        plan: A plan, or a bare rule `[S, A]` that may be `varying`.
        long_run: Whether to average over endless steps from the problem's start, and not over its
            `steps`. Nothing may then vary with time.

    Returns:
        The score, with errors of 0. Under tracing, invalid input makes it NaN and not `converged`.

    Raises:
        ValueError: If the rule does not fit the problem, or the agent learns.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> print(f"{dfpd.evaluate_exact(problem, plan).state_share[2]:.4f}")
        0.3245
    """
    if type(problem) is not Problem:
        raise ValueError(
            f"problem must come from dfpd.problem(), but got a {type(problem).__name__}."
        )
    plan = problem.admit(plan)
    if not isinstance(plan, Plan):
        raise ValueError(
            f"evaluate_exact needs a plan or a rule, but got a {type(plan).__name__}. "
            "Score an agent that learns with dfpd.evaluate."
        )
    if long_run and (plan.horizon or durations(problem=(problem.true_model, problem.ideal))):
        raise ValueError("long_run needs a stationary rule, and a problem that does not vary.")
    score = _score(problem, plan, bool(long_run))
    too_slow = " Or the chain mixes too slowly for a long-run average in this precision."
    invalid = "The plan or the problem holds NaN or invalid numbers."
    raise_unless(score.converged, invalid + too_slow * long_run)
    return score


@jax.jit(static_argnums=2)
def _score(problem: Problem, plan: Plan, long_run: bool) -> Score:
    states, actions = problem.size
    function: Any = _long_run if long_run else Problem.expectation
    if states <= SMALL:
        function = differentiated_as(batched_well(function, states * actions * states), function)
    means = function(problem, plan)
    return build_score(
        means, jax.tree.map(jnp.zeros_like, means), plan.converged, problem.axes, None
    )


def _long_run(problem: Problem, plan: Plan) -> dict[str, Array]:
    """The measures under the limit of the mean distribution, also of a periodic or split chain.

    Each round replaces the distribution by its discounted mean over the future. With a discount
    this near 1, that keeps the limit and all but removes the rest.
    """
    world = problem.world()
    loop = world.close_loop(plan.rule)
    start = world.start.astype(jnp.result_type(world.start, loop.rule))
    eps = float(jnp.finfo(start.dtype).eps)
    shift = eps**0.5

    def advance(here: Array) -> Array:
        return world.restarted(loop.arrivals(here))

    def follow(change: Array) -> Array:
        # A change sums to 0, so the last term only makes the system better conditioned.
        return advance(change) - shift * change - change.sum() * start

    solve: Callable[[Array], Array]
    if is_matrix_free(world.model):
        solve = functools.partial(solve_fully, follow)
    else:
        units = jnp.eye(len(start), dtype=start.dtype)
        solve, _ = factorise(units - jax.vmap(follow, out_axes=1)(units))

    def improve(here: Array, _: None) -> tuple[Array, Array]:
        change = solve(advance(here) - here)
        return here + change, abs(change).sum()

    here, changes = jax.lax.scan(improve, start, length=6 if eps < 1e-10 else 16)
    occupancy, arrivals, finite, _ = loop.terms(here, loop.arrivals(here))
    # Rounding cannot tell a tiny probability from 0, so an infinite cost counts if it can be met.
    reached = flood(lambda found: advance(found.astype(start.dtype)) > 0, start > 0)
    *_, risks = loop.terms(reached.astype(start.dtype), arrivals)
    shares = (x - jax.lax.stop_gradient(jnp.minimum(x, 0)) for x in (occupancy, arrivals))
    return spoil(world.measures(*shares, finite, risks), changes[-1] < 16 * shift)
