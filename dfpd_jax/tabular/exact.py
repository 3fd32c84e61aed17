"""Scoring a fixed rule without sampling."""

from typing import Any

import jax
import jax.numpy as jnp

from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.checks import raise_unless
from dfpd_jax.core.kernels import SMALL
from dfpd_jax.core.timing import durations
from dfpd_jax.core.tracing import differentiated_as
from dfpd_jax.loop.exact import exact_score
from dfpd_jax.loop.scores import Score, build_score
from dfpd_jax.loop.spans import Span
from dfpd_jax.tabular.limits import averages
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.problems import Problem


@exact_score.register
def _exact_score(problem: Problem, plan: Any, long_run: bool) -> Score:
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
    score = _score(problem, plan, long_run)
    too_slow = " Or the chain mixes too slowly for a long-run average in this precision."
    invalid = "The plan or the problem holds NaN or invalid numbers."
    raise_unless(score.converged, invalid + too_slow * long_run)
    return score


@jax.jit(static_argnums=2)
def _score(problem: Problem, plan: Plan, long_run: bool) -> Score:
    states, actions = problem.size
    function: Any = averages if long_run else Problem.expectation
    if states <= SMALL:
        function = differentiated_as(batched_well(function, states * actions * states), function)
    means = function(problem, plan)
    errors = jax.tree.map(jnp.zeros_like, means)
    return build_score(means, errors, plan.converged, Span().axes(problem, means), None)
