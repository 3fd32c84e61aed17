"""Scoring a fixed rule without sampling, which each family of models does in its own way."""

import functools

import jax
import jax.numpy as jnp

from dfpd_jax.aliases import Flag, Table
from dfpd_jax.core.checks import has_failed
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.scores import Score, build_score
from dfpd_jax.loop.spans import Axes, Span, as_span
from dfpd_jax.loop.stepping import admit
from dfpd_jax.loop.summaries import Measures


@functools.singledispatch
def exact_score(problem: Environment, plan: Agent | Table, long_run: bool) -> Score:
    """What `evaluate_exact` gives. Each family registers the type of its problems."""
    raise ValueError(
        "problem must come from dfpd.problem() or dfpd.linear.problem(), but got a "
        f"{type(problem).__name__}."
    )


def evaluate_exact(
    problem: Environment,
    plan: Agent | Table,
    *,
    long_run: bool = False,
    per_step: bool = False,
    episodes: int | None = None,
) -> Score:
    """Gives the expected score of a fixed rule, by carrying the state's distribution forward.

    Args:
        problem: A problem from `problem` or `linear.problem`.
        plan: A plan, or a bare rule `[S, A]` that may be `varying`. For a linear problem, a plan
            with a fixed pointer or a bare feedback `[U, X]`.
        long_run: Whether to average over endless steps from the problem's start, and not over its
            `steps`. Nothing may then vary with time, and a linear loop must be stable.
        per_step: Whether to give each measure at each step, with a first axis `[T]`.
        episodes: Gives each measure a first axis for this many episodes, as in `evaluate`. A fixed
            rule scores the same in all of them.

    Returns:
        The score, with the shapes that `Score` lists and errors of 0. Under tracing, invalid input
        makes it NaN and not `converged`.

    Raises:
        ValueError: If the rule does not fit the problem, or the agent learns.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> print(f"{dfpd.evaluate_exact(problem, plan).state_share[2]:.4f}")
        0.3245
    """
    span = as_span(per_step, episodes)
    if span.axis is None:
        return exact_score(problem, plan, bool(long_run))
    if long_run:
        raise ValueError(f"long_run gives one average, so it cannot be by {span.axis}.")
    # This refuses what has no exact score, and computes nothing.
    jax.eval_shape(lambda: exact_score(problem, plan, False))
    score = _score(problem, admit(problem, plan), span)
    if has_failed(score.converged):
        exact_score(problem, plan, False)  # It fails in the same way, and names the cause.
        raise ValueError(f"A measure by {span.axis} is NaN.")
    return score


@jax.jit(static_argnums=2)
def _score(problem: Environment, plan: Agent, span: Span) -> Score:
    means = span.expectation(problem, plan)
    if means is None:
        raise ValueError(f"This problem has no exact score by {span.axis}.")
    require_memory(2 * bytes_of(means), f"A score by {span.axis}", f"Ask for fewer {span.axis}s.")
    return without_error(means, True, span.axes(problem, means), span.axis)


def without_error(means: Measures, valid: Flag, axes: Axes, first_axis: str | None = None) -> Score:
    """The score of exact means, which is spoilt unless `valid`."""
    return build_score(means, jax.tree.map(jnp.zeros_like, means), valid, axes, None, first_axis)
