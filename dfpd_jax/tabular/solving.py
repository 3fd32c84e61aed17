"""Designing the optimal rule for a known model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.checks import Checks, raise_unless, spoil
from dfpd_jax.core.options import Options, option_fields
from dfpd_jax.core.records import as_numbers, cast, float_dtype
from dfpd_jax.core.timing import check_durations
from dfpd_jax.core.tracing import differentiated_as, unfolded
from dfpd_jax.tabular.aims import Ideal, require_ideal
from dfpd_jax.tabular.backup import Backup, backup, centre, rules
from dfpd_jax.tabular.finite import recurse
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.stages import Stage, build_stage, price
from dfpd_jax.tabular.stationary import NO_FIXED_POINT, earning_rules, fixed_point
from dfpd_jax.tabular.tables import model_size


def solve(
    model: Any,
    ideal: Ideal,
    *,
    weight: Any = 1.0,
    horizon: int | None = None,
    pointer: str = "optimal",
    temperature: Any = 1.0,
    gamma: Any = 1.0,
    ties: str = "soft",
    tolerance: Any = 0.0,
) -> Plan:
    """Finds the decision rule whose closed loop is nearest to the ideal.

    Args:
        model: `[S, A, S]`, the probability of each next state. It may be `varying`.
        ideal: The aims, from `ideal`.
        weight: The ideal probability that a step counts, a scalar or `[S]`. It may be `varying`.
            1 is standard FPD.
        horizon: The number of steps, or None for the stationary rule.
        pointer: "optimal" also designs the probability that a step counts. "fixed" holds it at
            `weight`.
        temperature: The stage cost is divided by it, and values are multiplied back.
        gamma: Classical geometric discounting.
        ties: How to choose among equally good actions. "soft" shares them out in proportion to
            the rule under pointer 1, and "first" and "last" go by their numbers.
        tolerance: The residual at which the stationary solver may stop. By default it goes on
            until only rounding error is left.

    Returns:
        The plan. Under tracing, invalid values or a failure make it NaN and not `converged`.

    Raises:
        ValueError: If a shape or a concrete value is wrong, or there is no stationary solution.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> print(f"{plan.gain:.5f}", plan.rule.shape)
        0.06785 (3, 2)
    """
    require_ideal(ideal)
    model = as_numbers("model", model)
    numbers = {"weight": weight, "temperature": temperature, "gamma": gamma, "tolerance": tolerance}
    options = Options(**option_fields(pointer=pointer, ties=ties, horizon=horizon, **numbers))
    _check(Checks(), model, ideal, options)
    plan = _solve(model, ideal, options)
    overflow = "The values overflowed. Scale the losses down, or raise the temperature."
    no_solution = f"The stationary solver did not converge. {NO_FIXED_POINT}"
    raise_unless(plan.converged, overflow if horizon else no_solution)
    return plan


def _check(checks: Checks, model: Any, ideal: Ideal, options: Options) -> None:
    check_durations(options.horizon, "horizon", model=model, ideal=ideal, weight=options.weight)
    ideal.planner(options).check(checks, model_size("model", model))
    ideal.check_model(checks, "model", model)


@jax.jit
def _solve(model: Any, ideal: Ideal, options: Options) -> Plan:
    inputs = unfolded(cast((model, ideal, options), float_dtype((model, ideal, options))))
    states, actions = model_size("model", model)
    if states > 24:
        # Here a batch of values meets the model in a matrix product, which needs no help.
        return design(*inputs)
    return differentiated_as(batched_well(design, states * actions * states), design)(*inputs)


def design(model: Any, ideal: Ideal, options: Options) -> Plan:
    """What `solve` computes, for inputs that are arrays of one dtype."""
    checks = Checks(traced=True)
    _check(checks, model, ideal, options)
    solver = _stationary if options.horizon is None else _finite
    (value, dead, weight, soft_rule, free_rule), gain, converged = solver(model, ideal, options)
    value, gain = jax.tree.map(lambda x: x * options.temperature, (value, gain))
    converged &= checks.passed & jnp.isfinite(value).all()
    numbers = {
        "value": jnp.where(dead, np.inf, value),
        "optimal_weight": weight,
        "soft_rule": soft_rule,
        "free_rule": free_rule,
        "gain": gain,
    }
    return Plan(**spoil(numbers, converged), converged=converged, horizon=options.horizon)


def _finite(model: Any, ideal: Ideal, options: Options) -> tuple[Any, Any, Array]:
    def tables(stage: Stage, following: Array, result: Backup, value: Array) -> tuple[Array, ...]:
        return (
            value,
            stage.dead,
            result.optimal_weight,
            *rules(stage, following, result, options.ties),
        )

    _, _, kept = recurse(model, ideal, options, jnp.arange(options.horizon), tables)
    return kept, None, jnp.array(True)


def _stationary(model: Array, ideal: Ideal, options: Options) -> tuple[Any, Any, Array]:
    gamma = options.gamma
    prices = price(model, ideal, options.temperature, gamma)
    stage = build_stage(prices, ideal, options.weight, options.pointer)
    # A discounted value's error can be 1 / (1 - gamma) times the residual.
    patience = jnp.where(gamma < 1, 1 - gamma, 1)
    tolerance = options.tolerance * patience / jnp.maximum(options.temperature, 1)
    relative, converged = fixed_point(stage, jnp.zeros(len(model), model.dtype), tolerance)
    relative, _ = centre(relative, stage.dead, stage.pinned)
    result = backup(stage, relative)
    soft_rule, free_rule, earned = earning_rules(stage, relative, result, options.ties, gamma)
    if stage.ending is not None:
        level, gain = -relative[stage.ending.state], 0 * gamma
    else:
        lowest = jnp.argmin(jnp.where(stage.dead, np.inf, relative))
        offset = result.value[lowest] - relative[lowest]
        level = jnp.where(gamma < 1, offset / patience, -relative[jnp.argmin(stage.dead)])
        gain = jnp.where(gamma < 1, 0, offset)
    tables = relative + level, stage.dead, result.optimal_weight, soft_rule, free_rule
    return tables, gain, converged & earned
