"""The long run of a linear loop: whether it is stable, and its measures if so."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import cast
from dfpd_jax.core.varying import durations
from dfpd_jax.linear.dynamics import Instant, Measures, full_feedbacks
from dfpd_jax.linear.lyapunov import Jumps, is_stable, settle, spectral_radius, spread
from dfpd_jax.linear.models import Model, require_model
from dfpd_jax.linear.plans import Plan, Rule, require_sound
from dfpd_jax.linear.problems import Problem, fitted
from dfpd_jax.xla.elimination import solve_linear
from dfpd_jax.xla.matrices import outer, product
from dfpd_jax.xla.tracing import float_dtype, is_traced
from dfpd_jax.xla.widening import in_float64

# The map of second moments, its factors, and the eigenvalue routine's copy.
_MATRICES_HELD = 6
_STEPS_FOR_SCALE = 2.0**20


def long_run_measures(problem: Problem, plan: Plan) -> Measures:
    """The measures of a late step, which are NaN unless the loop is stable."""
    world = problem.world()
    dtype = jnp.result_type(world.start, plan.feedback)
    measures, stable = _stationary(cast((world.instant, plan.rule_at(0)), dtype))
    return nan_unless(measures, world.valid & stable)


@in_float64
def _stationary(pair: tuple[Instant, Rule]) -> tuple[Measures, Array]:
    """The measures under the stationary moments. A step is affine in each, given the mean."""
    now, rule = pair
    loop, units = _balanced_loop(now.model, rule, rule.weight)
    origin, certain, scales = now.state_target, jnp.zeros_like(now.model.A), outer(units, units)
    (moved, _), _ = now.advance(rule, origin, certain)
    mean = (
        origin + solve_linear(loop.mean_change, (origin - moved) / units, pivoting=True)[0] * units
    )
    (_, source), _ = now.advance(rule, mean, certain)
    _, measures = now.advance(rule, mean, settle(loop, source / scales) * scales)
    return measures, is_stable(loop)


def _balanced_loop(model: Model, rule: Rule, weight: Array) -> tuple[Jumps, Array]:
    """The closed loop, in the units of the deviations that it builds up, and those units."""
    soft, free = (product(model.B, x) for x in full_feedbacks(model, rule))
    loop = Jumps.of(weight, soft, free, model.A)
    shocks = model.noise + product(model.B, rule.covariance, model.B.T)
    variances, *_ = spread(*jax.lax.stop_gradient((loop.mean, shocks)), _STEPS_FOR_SCALE)
    units = jnp.sqrt(jnp.where((variances > 0) & (variances < np.inf), variances, 1))
    return loop.in_units(units), units


def stability(model: Model, plan: Plan | Table) -> Array:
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
        _MATRICES_HELD * (model.order * (model.order + 1) // 2) ** 2 * np.dtype(float).itemsize,
        f"The test of stability for {model.order} states",
        "dfpd.evaluate_exact(..., long_run=True) fails for an unstable loop, and needs far less.",
    )
    radius = _radius(model, plan)
    if not is_traced(radius) and jnp.isnan(radius):
        model.check(Checks(), model.size)
        require_sound(plan)
        raise ValueError(f"The loop grows by more than {radius.dtype} can hold in one step.")
    return radius


@jax.jit
def _radius(model: Model, plan: Plan) -> Array:
    model, rule = cast((model, plan.rule_at(0)), float_dtype((model, plan)))
    checks = Checks(traced=True)
    model.check(checks, model.size)
    weight = rule.weight if rule.excess is None else jnp.floor(rule.weight)
    radius = in_float64(lambda x: spectral_radius(_balanced_loop(*x)[0].matrix()))
    return nan_unless(radius((model, rule, weight)), checks.passed & plan.converged)
