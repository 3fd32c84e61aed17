"""Scoring a linear plan, and testing its stability, without sampling."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.checks import Checks, raise_unless, spoil
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import cast, float_dtype
from dfpd_jax.core.timing import durations
from dfpd_jax.core.tracing import differentiated_as
from dfpd_jax.linear.algebra import outer, product, solve_square
from dfpd_jax.linear.lyapunov import is_stable, settle, spectral_radius, spread, working_size
from dfpd_jax.linear.models import Model, require_model
from dfpd_jax.linear.plans import Plan
from dfpd_jax.linear.problems import Blinkered, Problem, fitted
from dfpd_jax.linear.worlds import close_loop
from dfpd_jax.loop.exact import exact_score
from dfpd_jax.loop.scores import Score, build_score

_INVALID = "The plan or the model holds NaN or invalid numbers"
# The map of second moments, its factors, and the eigenvalue routine's copy.
_MATRICES_HELD = 6


@exact_score.register
def _exact_score(problem: Problem, plan: Any, long_run: bool) -> Score:
    plan = problem.admit(plan)
    plan = plan.agent if isinstance(plan, Blinkered) else plan
    if not isinstance(plan, Plan) or plan.excess is not None or type(problem) is not Problem:
        raise ValueError(
            "evaluate_exact needs a problem from dfpd.linear.problem(), and a feedback or a plan "
            'with pointer="fixed". Score anything else with dfpd.evaluate.'
        )
    if long_run and (plan.horizon or durations(problem=(problem.true_model, problem.ideal))):
        raise ValueError("long_run needs a stationary rule, and a problem that does not vary.")
    score = _score(problem, plan, long_run)
    other = "is not mean-square stable" if long_run else "is so unstable that its moments overflow"
    raise_unless(score.converged, f"{_INVALID}, or the loop {other}.")
    return score


@jax.jit(static_argnums=2)
def _score(problem: Problem, plan: Plan, long_run: bool) -> Score:
    function: Any = _long_run if long_run else Problem.expectation
    width = working_size(problem.true_model.order, problem.size.inputs)
    means = differentiated_as(batched_well(function, width), function)(problem, plan)
    errors = jax.tree.map(jnp.zeros_like, means)
    return build_score(means, errors, plan.converged, problem.axes, None)


def _long_run(problem: Problem, plan: Plan) -> dict[str, Array]:
    """The measures under the stationary moments. A step is affine in each, given the mean."""
    world = problem.world()
    dtype = jnp.result_type(world.start, plan.feedback)
    now, rule = cast((world.instant, plan.rule_at(0)), dtype)
    loop, origin = close_loop(now.model, rule, rule.weight), now.state_target
    certain = jnp.zeros_like(now.model.A)
    _, (moved, _), _ = now.advance(rule, origin, certain)
    # The variances that the loop builds up show the scale of each state.
    shocks = now.model.noise + rule.weight * product(now.model.B, rule.covariance, now.model.B.T)
    variances = spread(*jax.lax.stop_gradient((loop.mean, shocks)), 1 / jnp.finfo(dtype).eps)[0]
    units = jnp.sqrt(jnp.where(variances > 0, variances, 1))
    loop, scales = loop.in_units(units), outer(units, units)
    mean = origin - solve_square(loop.mean_change, moved / units) * units
    (_, source), _, _ = now.advance(rule, mean, certain)
    *_, measures = now.advance(rule, mean, settle(loop, source / scales) * scales)
    return spoil(measures, world.valid & is_stable(loop))


def stability(model: Model, plan: Any) -> Array:
    """The factor by which a loop's second moments grow at each step. Below 1, it is stable.

    This is the spectral radius of `sum_b q_b kron(M_b, M_b)`, where `M_b` is the closed loop under
    pointer `b`, which has the probability `q_b`. Far from its target, an approximate pointer with a
    weight below 1 is nearly always 0, so then the result is that of the free rule alone.

    Args:
        model: The system to close the loop on, in which nothing varies.
        plan: A stationary plan, or a bare feedback `[U, X]`.

    Returns:
        A scalar, which has a first derivative. Under tracing, invalid input makes it NaN.

    Raises:
        ValueError: If the plan does not fit the model, or either varies with time.

    Example:
        >>> print(f"{dfpd.linear.stability(dfpd.linear.model(1.0, 1.0, noise=1.0), [[-0.5]]):.2f}")
        0.25
    """
    require_model("model", model, may_hide=True)
    plan = fitted(plan, model)
    if not isinstance(plan, Plan) or plan.horizon or durations(model=model):
        raise ValueError(
            "stability needs a stationary plan or a feedback, and a model that does not vary."
        )
    require_memory(
        _MATRICES_HELD * (model.order * (model.order + 1) // 2) ** 2 * float_dtype(model).itemsize,
        f"The test of stability for {model.order} states",
        "dfpd.evaluate_exact(..., long_run=True) fails for an unstable loop, and needs far less.",
    )
    radius = _radius(model, plan)
    raise_unless(~jnp.isnan(radius), f"{_INVALID}.")
    return radius


@jax.jit
def _radius(model: Model, plan: Plan) -> Array:
    model, rule = cast((model, plan.rule_at(0)), float_dtype((model, plan)))
    checks = Checks(traced=True)
    model.check(checks, model.size)
    weight = rule.weight if rule.excess is None else jnp.floor(rule.weight)
    matrix = close_loop(model, rule, weight).matrix()
    return spoil(spectral_radius(matrix), checks.passed & plan.converged)
