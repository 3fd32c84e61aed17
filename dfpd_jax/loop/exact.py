"""Scoring a fixed rule without sampling, which each family of models does in its own way."""

import functools
from typing import Any

from dfpd_jax.loop.scores import Score


@functools.singledispatch
def exact_score(problem: Any, plan: Any, long_run: bool) -> Score:
    """What `evaluate_exact` gives. Each family registers the type of its problems."""
    raise ValueError(
        "problem must come from dfpd.problem() or dfpd.linear.problem(), but got a "
        f"{type(problem).__name__}."
    )


def evaluate_exact(problem: Any, plan: Any, *, long_run: bool = False) -> Score:
    """Gives the expected score of a fixed rule, by carrying the state's distribution forward.

    Args:
        problem: A problem from `problem` or `linear.problem`.
        plan: A plan, or a bare rule `[S, A]` that may be `varying`. For a linear problem, a plan
            with a fixed pointer or a bare feedback `[U, X]`.
        long_run: Whether to average over endless steps from the problem's start, and not over its
            `steps`. Nothing may then vary with time, and a linear loop must be stable.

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
    return exact_score(problem, plan, bool(long_run))
