"""Scoring a fixed rule without sampling."""

import jax

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, raise_unless
from dfpd_jax.core.varying import durations
from dfpd_jax.loop.exact import exact_score, without_error
from dfpd_jax.loop.scores import Score, free_of_nan
from dfpd_jax.loop.spans import Span
from dfpd_jax.tabular.chains import is_matrix_free
from dfpd_jax.tabular.expectations import expected
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.problems import Problem
from dfpd_jax.xla.tracing import is_traced


@exact_score.register
def _exact_score(problem: Problem, plan: Plan | Table, long_run: bool) -> Score:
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
    varying = [*durations(true_model=problem.true_model, ideal=problem.ideal), "the rule"]
    if long_run and (plan.horizon or len(varying) > 1):
        raise ValueError(
            f"long_run needs a stationary rule and problem, but {varying[0]} varies with time."
        )
    score = _score(problem, plan, long_run)
    if is_traced(score.converged) or score.converged:
        return score
    problem.check(Checks())
    raise_unless(plan.converged, "The plan did not converge, so its rule is NaN.")
    raise_unless(long_run and free_of_nan(plan.rule), "The plan's rule holds NaN.")
    sparse = is_matrix_free(problem.true_model)
    remedy = " A dense model can resolve up to 1e308." * sparse
    raise ValueError(
        "The chain mixes too slowly for float64 to find its long-run average: some states reach "
        f"others less than about once in {'1e13' if sparse else '1e308'} steps.{remedy}"
    )


@jax.jit(static_argnums=2)
def _score(problem: Problem, plan: Plan, long_run: bool) -> Score:
    means = expected(problem.world(), plan, "long run" if long_run else None)
    return without_error(means, True, Span().axes(problem, means))
