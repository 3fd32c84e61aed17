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
from dfpd_jax.tabular.stationary import NO_FIXED_POINT, fixed_point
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
        return _design(*inputs)
    return differentiated_as(batched_well(_design, states * actions * states), _design)(*inputs)


def _design(model: Any, ideal: Ideal, options: Options) -> Plan:
    checks = Checks(traced=True)
    _check(checks, model, ideal, options)

    def tables(stage: Stage, following: Array, result: Backup, value: Array) -> dict[str, Array]:
        soft_rule, free_rule = rules(stage, following, result, options.ties)
        return {
            "value": value * options.temperature,
            "dead": stage.dead,
            "optimal_weight": result.optimal_weight,
            "soft_rule": soft_rule,
            "free_rule": free_rule,
        }

    if options.horizon is None:
        stage, following, result, value, gain, converged = _stationary(model, ideal, options)
        fields = tables(stage, following, result, value) | {"gain": gain * options.temperature}
    else:
        _, _, fields = recurse(model, ideal, options, jnp.arange(options.horizon), tables)
        fields, converged = fields | {"gain": None}, jnp.array(True)

    converged &= checks.passed & jnp.isfinite(fields["value"]).all()
    fields["value"] = jnp.where(fields.pop("dead"), np.inf, fields["value"])
    return Plan(**spoil(fields, converged), converged=converged, horizon=options.horizon)


def _stationary(model: Array, ideal: Ideal, options: Options) -> tuple[Any, ...]:
    gamma = options.gamma
    prices = price(model, ideal, options.temperature, gamma)
    stage = build_stage(prices, ideal, options.weight, options.pointer)
    # A discounted value's error can be 1 / (1 - gamma) times the residual.
    patience = jnp.where(gamma < 1, 1 - gamma, 1)
    tolerance = options.tolerance * patience / jnp.maximum(options.temperature, 1)
    relative, converged = fixed_point(stage, jnp.zeros(len(model), model.dtype), tolerance)
    relative, _ = centre(relative, stage.pinned, stage.episodic)
    result = backup(stage, relative)
    if stage.episodic:
        return stage, relative, result, relative, 0 * gamma, converged
    lowest = jnp.argmin(jnp.where(stage.dead, np.inf, relative))
    offset = result.value[lowest] - relative[lowest]
    level = jnp.where(gamma < 1, offset / patience, -relative[jnp.argmin(stage.dead)])
    return stage, relative, result, relative + level, jnp.where(gamma < 1, 0, offset), converged
