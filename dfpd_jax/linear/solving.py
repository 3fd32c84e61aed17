"""Designing the optimal rule for a known linear model."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Flag, Numeric, Table
from dfpd_jax.core.checks import Checks, nan_unless
from dfpd_jax.core.options import Options, option_fields
from dfpd_jax.core.records import cast
from dfpd_jax.core.varying import check_durations, durations
from dfpd_jax.linear.diagnosis import overflowed, why_unsolved, why_unstable
from dfpd_jax.linear.finite import recurse
from dfpd_jax.linear.ideals import Ideal, require_ideal
from dfpd_jax.linear.lyapunov import working_size
from dfpd_jax.linear.models import Model, require_model
from dfpd_jax.linear.plans import Plan, Quadratic, Rule
from dfpd_jax.linear.stationary.fixed_point import fixed_point
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.tracing import differentiated_as, float_dtype, is_traced


def solve(
    model: Model,
    ideal: Ideal,
    *,
    weight: Table = 1.0,
    horizon: int | None = None,
    pointer: str = "fixed",
    temperature: Numeric = 1.0,
    gamma: Numeric = 1.0,
    tolerance: Numeric = 0.0,
    allow_unstable: bool = False,
) -> Plan:
    """Finds the linear-Gaussian rule whose closed loop is nearest to the ideal.

    Args:
        model: The system, from `linear.model`.
        ideal: The aims, from `linear.ideal`.
        weight: The ideal probability that a step counts, a scalar that may be `varying`. At 1 the
            mean action is that of a linear-quadratic regulator.
        horizon: The number of steps, or None for the stationary rule.
        pointer: "fixed" holds the probability that a step counts at `weight`, and is exact.
            "approximate" keeps those rules and values, and lowers it where counting costs most.
        temperature: The stage cost is divided by it, and values are multiplied back.
        gamma: Classical geometric discounting.
        tolerance: A stationary solver stops once a further step would change the value by less
            than this share of its terms. By default it goes on until only rounding error is left.
        allow_unstable: Whether to return a stationary rule that does not stabilise `model`.

    Returns:
        The plan, whose `feedback` is `[U, X]`, or `[horizon, U, X]`. Under tracing, invalid values
        or a failure make it NaN and not `converged`.

    Raises:
        ValueError: If a shape or a concrete value is wrong, or there is no stationary solution, or
            it does not stabilise `model`.

    Example:
        >>> model = dfpd.linear.model(1.0, 1.0, noise=1.0)
        >>> ideal = dfpd.linear.ideal(state_covariance=1.0, action_covariance=1.0)
        >>> print(f"{dfpd.linear.solve(model, ideal).feedback[0, 0]:.6f}")
        -0.618034
    """
    require_model("model", model)
    require_ideal(ideal)
    numbers = {"weight": weight, "temperature": temperature, "gamma": gamma, "tolerance": tolerance}
    options = Options(**option_fields(pointer=pointer, ties="soft", horizon=horizon, **numbers))
    plan = _solve(model, ideal, options, bool(allow_unstable))
    if is_traced(plan.converged) or not plan.converged:
        # The compiled code makes the same checks much faster, but cannot say what is wrong.
        _check(Checks(), model, ideal, options)
    if is_traced(plan.converged) or plan.converged:
        return plan
    if durations(model=model):
        raise ValueError(overflowed(plan.feedback.dtype))
    plan = _solve(model, ideal, options, True)
    if plan.converged:
        raise ValueError(why_unstable(model, options, plan))
    raise ValueError(why_unsolved(model, options, plan.feedback.dtype))


def _check(checks: Checks, model: Model, ideal: Ideal, options: Options) -> None:
    ideal.planner(options).check(checks, ideal.size)
    check_durations(options.horizon, "horizon", model=model, ideal=ideal, weight=options.weight)
    model.check(checks, ideal.size)


@jax.jit
def _solve(model: Model, ideal: Ideal, options: Options, allow_unstable: Flag) -> Plan:
    _check(Checks(), model, ideal, options)
    inputs = cast((model, ideal, options), float_dtype((model, ideal, options)))

    def design(model: Model, ideal: Ideal, options: Options, allow_unstable: Array) -> Plan:
        checks = Checks(traced=True)
        _check(checks, model, ideal, options)
        # This stops a solver at once.
        temperature = nan_unless(options.temperature, checks.passed)
        options = dataclasses.replace(options, temperature=temperature)
        if options.horizon is None:
            rule, value, gain, solved, stable = _stationary(model, ideal, options)
        else:
            rule, value = recurse(model, ideal, options, jnp.arange(options.horizon))
            gain, solved, stable = None, jnp.isfinite(value.curvature).all(), jnp.array(True)
            solved &= jnp.isfinite(value.level).all()
        converged = solved & checks.passed & (allow_unstable | stable)
        scaled = jax.tree.map(lambda x: x * temperature, (value, gain))
        value, gain = dataclasses.replace(scaled[0], origin=value.origin), scaled[1]
        rule, value, gain = nan_unless((rule, value, gain), converged)
        fields = {"value": value, "gain": gain, "converged": converged, "horizon": options.horizon}
        return Plan(**vars(rule), **fields)

    batched = batched_well(design, working_size(*ideal.size))
    return differentiated_as(batched, design)(*inputs, allow_unstable)


def _stationary(
    model: Model, ideal: Ideal, options: Options
) -> tuple[Rule, Quadratic, Array, Array, Array]:
    rule, value, (solved, firm, stable) = fixed_point(
        model, ideal, options, jnp.zeros_like(model.A)
    )
    leak = options.complement("gamma")
    level = jnp.where(leak > 0, value.level / jnp.where(leak > 0, leak, 1), 0)
    gain = jnp.where(leak > 0, 0, value.level)
    return rule, dataclasses.replace(value, level=level), gain, solved & firm, stable
