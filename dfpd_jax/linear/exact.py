"""Scoring a linear plan without sampling."""

import jax

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.varying import durations
from dfpd_jax.linear.dynamics import Measures
from dfpd_jax.linear.long_run import long_run_measures
from dfpd_jax.linear.lyapunov import working_size
from dfpd_jax.linear.plans import Plan, require_sound
from dfpd_jax.linear.problems import Problem, exact_plan
from dfpd_jax.loop.exact import exact_score, without_error
from dfpd_jax.loop.scores import Score
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.tracing import differentiated_as, is_traced


@exact_score.register
def _exact_score(problem: Problem, agent: Plan | Table, long_run: bool) -> Score:
    if (plan := exact_plan(problem, problem.admit(agent))) is None:
        raise ValueError(
            "evaluate_exact needs a problem from dfpd.linear.problem(), and a feedback or a plan "
            'with pointer="fixed". Score anything else with dfpd.evaluate.'
        )
    if long_run and (plan.horizon or durations(problem=(problem.true_model, problem.ideal))):
        raise ValueError("long_run needs a stationary rule, and a problem that does not vary.")
    score = _score(problem, plan, long_run)
    if is_traced(score.converged) or score.converged:
        return score
    problem.check(Checks())
    require_sound(plan)
    if long_run:
        raise ValueError("The loop is not mean-square stable, so it has no long run.")
    raise ValueError(
        f"The loop is so unstable that within {problem.steps} steps its moments exceed the range "
        f"of {score.cost.dtype}."
    )


@jax.jit(static_argnums=2)
def _score(problem: Problem, plan: Plan, long_run: bool) -> Score:
    function = long_run_measures if long_run else _mean_measures
    width = working_size(problem.true_model.order, problem.size.inputs)
    means = differentiated_as(batched_well(function, width), function)(problem, plan)
    return without_error(means, plan.converged, problem.axes)


def _mean_measures(problem: Problem, plan: Plan) -> Measures:
    return problem.world().expectation(plan, per_step=False)
