"""Scoring a fixed rule without sampling."""

from typing import Any

import jax
import jax.numpy as jnp

from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.checks import raise_unless
from dfpd_jax.core.tracing import differentiated_as
from dfpd_jax.loop.scores import Score, build_score
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.problems import Problem


def evaluate_exact(problem: Problem, plan: Any) -> Score:
    """Gives the expected score of a fixed rule, by carrying the state's distribution forward.

    Args:
        problem: A problem from `problem`.
        plan: A plan, or a bare rule `[S, A]` that may be `varying`.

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
    score = _score(problem, plan)
    raise_unless(score.converged, "The plan or the problem holds NaN or invalid numbers.")
    return score


@jax.jit
def _score(problem: Problem, plan: Plan) -> Score:
    states, actions = problem.size
    batched = batched_well(Problem.expectation, states * actions * states)
    means = differentiated_as(batched, Problem.expectation)(problem, plan)
    return build_score(
        means, jax.tree.map(jnp.zeros_like, means), plan.converged, problem.axes, None
    )
