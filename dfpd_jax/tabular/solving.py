"""Designing the optimal rule for a known model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, nan_unless
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.options import Options, Risk, option_fields
from dfpd_jax.core.precision import floored, require_held
from dfpd_jax.core.records import cast, detached
from dfpd_jax.core.varying import check_durations, unwrap
from dfpd_jax.tabular.diagnosis import explain
from dfpd_jax.tabular.finite import recurse
from dfpd_jax.tabular.ideals import Ideal, require_ideal
from dfpd_jax.tabular.ordering import by_labels, names_of
from dfpd_jax.tabular.plans import Plan, Rules
from dfpd_jax.tabular.recipes import Recipe
from dfpd_jax.tabular.risk import check_risk, with_measure
from dfpd_jax.tabular.sparse import as_model
from dfpd_jax.tabular.stationary.design import stationary_design
from dfpd_jax.tabular.stationary.fixed_point import is_hopeless
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.transitions import Transitions
from dfpd_jax.xla.batching import MAX_WIDTH, batched_well
from dfpd_jax.xla.operations import SMALL
from dfpd_jax.xla.tracing import differentiated_as, float_dtype, is_traced, unfolded

_SMALL_RULE_BYTES = 1 << 20


def solve(
    model: Transitions,
    ideal: Ideal,
    *,
    weight: Table = 1.0,
    model_weight: Table = None,
    rule_weight: Table = None,
    horizon: int | None = None,
    pointer: str = "optimal",
    temperature: Table = 1.0,
    gamma: Table = 1.0,
    ties: str = "soft",
    tolerance: Table = 0.0,
    risk: Risk | None = None,
) -> Plan:
    """Finds the decision rule whose closed loop is nearest to the ideal.

    Args:
        model: `[S, A, S]`, the probability of each next state, which may be `varying`. Or a
            sparse model, or what `sparse_model` takes from SciPy.
        ideal: The aims, from `ideal`.
        weight: The ideal probability that a step counts, a scalar or `[S]`. It may be `varying`.
            1 is standard FPD.
        model_weight: A weight for the stage cost alone, a scalar or `[S]`, in place of `weight`.
        rule_weight: Likewise for the ideal rule alone.
        horizon: The number of steps, or None for the stationary rule.
        pointer: "optimal" also designs the probability that a step counts. "fixed" holds it at
            `weight`.
        temperature: A scalar. The stage cost is divided by it, and values are multiplied back.
        gamma: A scalar, for classical geometric discounting.
        ties: How to choose among equally good actions. "soft" shares them out in proportion to
            the rule under pointer 1, and "first" and "last" go by their numbers.
        tolerance: A stationary solver stops once a backup would change each value by less than
            this share of a step's costs. By default it goes on until only rounding error is left.
        risk: A function of the chances and the costs of some outcomes, `[K]`, to use in place of
            their mean wherever chance decides. The manual's page on extending has an example.

    Returns:
        The plan, whose `rule` is `[T, S, A]` and `value` `[T, S]`, with no `T` if it is stationary.
        Under tracing, invalid values or a failure make it NaN and not `converged`.

    Raises:
        ValueError: If a shape or a concrete value is wrong, or there is no solution. The message
            says why.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> print(f"{plan.gain:.5f}", plan.rule.shape)
        0.06785 (3, 2)
    """
    require_ideal(ideal)
    numbers = {"weight": weight, "temperature": temperature, "gamma": gamma, "tolerance": tolerance}
    numbers |= {"model_weight": model_weight, "rule_weight": rule_weight}
    ideal, numbers = ideal.matched(model, numbers)
    model = as_model("model", by_labels("model", model, names_of(ideal)))
    fields = option_fields(pointer=pointer, ties=ties, horizon=horizon, **numbers)
    given = Options(**fields, risk=risk)
    if isinstance(table := unwrap(model), np.ndarray) and jnp.result_type(table) != table.dtype:
        model = jax.tree.map(lambda x: floored(x, jnp.result_type(float)), model)
    options = given if risk is None else with_measure(given, model, _dtype(model, ideal, given))
    # Names would be compiled for, and the solver has no use for them.
    plan = _solve(model, dataclasses.replace(ideal, state_names=None, action_names=None), options)
    if is_traced(plan.converged) or not plan.converged:
        # The compiled code makes the same checks much faster, but cannot say what is wrong.
        _check(Checks(), model, ideal, options)
        if not is_traced(plan.converged):
            plan = _rescued(model, ideal, given, plan.value.dtype)
    plan = dataclasses.replace(plan, state_names=ideal.state_names, action_names=ideal.action_names)
    if isinstance(plan.source, Rules):
        return plan
    # The inputs are attached here, since compiled code would copy them.
    model, options = detached((model, options))
    recipe = Recipe(model=model, ideal=ideal, options=options, following=plan.source)
    return dataclasses.replace(plan, source=recipe)


def _rescued(model: Transitions, ideal: Ideal, options: Options, dtype: DTypeLike) -> Plan:
    """A chain that mixes too slowly for float32 is solved in float64. Any other failure raises."""
    if dtype == np.float64 or options.horizon is not None:
        raise ValueError(explain(model, ideal, with_measure(options, model, dtype), dtype))
    with jax.enable_x64(True):
        inputs = cast((model, ideal, with_measure(options, model, np.float64)), np.float64)
        plan = _solve(*inputs)
        if not plan.converged:
            raise ValueError(explain(*inputs, plan.value.dtype))
        require_held("The plan's value", (plan.value, plan.gain), dtype)
        value, gain, source = cast((plan.value, plan.gain, plan.source), dtype)
    return dataclasses.replace(plan, value=value, gain=gain, source=source)


def _dtype(model: Transitions, ideal: Ideal, options: Options) -> np.dtype:
    return float_dtype((model, ideal, options.numbers))


def _check(checks: Checks, model: Transitions, ideal: Ideal, options: Options) -> None:
    check_durations(options.horizon, "horizon", model=model, ideal=ideal, **options.weights)
    ideal.planner(options).check(checks, model_size("model", model))
    ideal.check_model(checks, "model", model)
    check_risk(checks, options, _dtype(model, ideal, options))


@jax.jit
def _solve(model: Transitions, ideal: Ideal, options: Options) -> Plan:
    """A plan whose source is its rules or, if that is smaller, what a `Recipe` needs added."""
    _check(Checks(), model, ideal, options)
    dtype = _dtype(model, ideal, options)
    inputs = unfolded(cast((model, ideal, options), dtype))
    states, actions = model_size("model", model)
    column = (options.horizon or 1) * states * dtype.itemsize
    most = max(bytes_of(inputs), _SMALL_RULE_BYTES)
    with_rules = options.horizon is None or 2 * actions * column <= most
    require_memory(
        bytes_of(inputs) + column * (2 + 2 * actions * with_rules),
        f"A plan for {states:,} states and a horizon of {options.horizon}",
        "Shorten the horizon, or leave it out for a stationary plan.",
    )
    solver = functools.partial(design, with_rules=with_rules)
    # Unless the model itself is batched, a large one is shared, and only its rows' results count.
    width = states * actions * states if states <= SMALL else min(states * actions, MAX_WIDTH)
    return differentiated_as(batched_well(solver, width), solver)(*inputs)


def design(model: Transitions, ideal: Ideal, options: Options, *, with_rules: bool = True) -> Plan:
    """What `solve` computes, for inputs that are arrays of one dtype."""
    checks = Checks(traced=True)
    _check(checks, model, ideal, options)
    # This spoils every result and its gradients, and stops a solver at once.
    temperature = nan_unless(options.temperature, checks.passed)
    options = dataclasses.replace(options, temperature=temperature)
    if options.horizon is None:
        value, gain, source, converged = stationary_design(model, ideal, options)
    else:
        times = jnp.arange(options.horizon)
        _, dead, (value, source, failed) = recurse(model, ideal, options, times, with_rules)
        hopeless = is_hopeless(dead, dead | ideal.terminal(len(dead)))
        gain, converged = None, ~failed.any() & ~hopeless
    converged &= checks.passed
    value, gain = nan_unless((value, gain), converged)
    # A recipe's rules are spoilt when they are worked out.
    source = nan_unless(source, converged) if with_rules else source
    return Plan(value=value, gain=gain, source=source, converged=converged, horizon=options.horizon)
