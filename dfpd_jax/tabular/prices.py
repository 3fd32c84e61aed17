"""What each action costs at one instant, whatever the weight and the future."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric
from dfpd_jax.core.options import Risk
from dfpd_jax.core.records import record
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.risk import Gamble, gamble_on
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.tabular.transitions import Transitions, entries
from dfpd_jax.xla.reductions import computed_once, row_min, row_sum

SINGLE_UNIT = float(np.finfo(np.float32).eps)
# The relative error of a cost, as pointer 0's ties take it. Float32's own is a small part of it.
COST_ERROR = 4 * SINGLE_UNIT


@record
class Prices:
    """The costs of one instant, in units of the temperature.

    Attributes:
        model: The model as it was given. A normalised copy of a large one would be slow to make.
        scale: `[S, A]`, gamma over the sum of each of its rows.
        common: The part of the stage cost that all states and actions share. Left in, it would
            round their differences away.
        cost: `[S, A]`, the rest of its finite part.
        size: `[S]`, the size of the terms that make up the cheapest action's `cost`.
        error: `[S]`, one rounding unit of that cost with the common part.
        ideal_rule: `[S, A]`, ri, or None.
        surcharge: `[S, A]` or 0, what an action costs beyond what `ideal_rule` can show.
        exists: `[S, A]`, false where the model's row is empty.
        usable: `[S, A]`, true where the action exists and the ideal does not name it as forbidden.
        allowed: `[S, A]`, true where it is usable and leads nowhere forbidden either.
        gamble: What a risk measure needs to know of the outcomes, or None.
    """

    model: Transitions
    scale: Array
    common: Array
    cost: Array
    size: Array
    error: Array
    ideal_rule: Array | None
    surcharge: Array | float
    exists: Array
    usable: Array
    allowed: Array
    gamble: Gamble | None


def nearest_zero(low: Array, high: Array) -> Array:
    """The most that can be taken off numbers from `low` to `high`, with none growing in size."""
    return jnp.where(low > 0, low, jnp.minimum(high, 0))


def cooled(cost: Array, temperature: Numeric) -> Array:
    """`cost / temperature`, in two factors so that the derivative has room in any units."""
    unit = jax.lax.stop_gradient(temperature)
    return cost * (1 / unit) * (1 / (temperature / unit))


def _gambled(
    model: Transitions, ideal: Aims, temperature: Numeric, gamma: Array | float, risk: Risk
) -> tuple[Gamble, Array]:
    """The gamble, and the stage cost as `risk` measures it."""
    rows, terms = entries(model), list(ideal.cost_terms(model))
    costs = sum((x for x in terms if x.ndim == 3), jnp.zeros_like(rows))
    gamble, cost = gamble_on(risk, rows, cooled(costs, temperature), gamma)
    return gamble, sum((x for x in terms if x.ndim == 2), cost * temperature)


def price(
    model: Transitions,
    ideal: Aims,
    temperature: Numeric,
    gamma: Array | float,
    risk: Risk | None = None,
) -> Prices:
    """Prices the actions of `model` by the ideal of the same instant."""
    sums = row_sum(entries(model))
    exists = sums > 0
    cost, infinite = ideal.stage_cost(model)
    gamble = None
    if risk is not None:
        gamble, cost = _gambled(model, ideal, temperature, gamma, risk)
    cost, rule = computed_once(cost), normalise(ideal.rule)
    usable = exists & ~ideal.forbidden_actions((model.shape[0], model.shape[1]))
    allowed, known = usable & ~infinite, jax.lax.stop_gradient(cost)

    cheapest = row_min(jnp.where(allowed, known, np.inf))
    common = nearest_zero(cheapest.min(), jnp.where(allowed, known, -np.inf).max())
    # An ended episode pays nothing, so with terminal states no cost is common to all.
    common = jnp.where(jnp.isfinite(common) & (not ideal.terminal_states), common, 0)
    if not ideal.forbid or ideal.rule_excess is not None:
        # A common reward would round pointer 0's odds to 0, though it may be all that is left.
        common = jnp.maximum(common, 0)
    cheapest = jnp.where(cheapest == np.inf, common, cheapest)
    size = abs(cheapest - common) + ideal.hidden_size(abs(cheapest))
    if gamble is not None:
        gamble = dataclasses.replace(gamble, common=cooled(common, temperature))
        size += temperature * jnp.where(known == cheapest[:, None], gamble.size, 0).max(-1)
    if rule is not None:
        # A state with nothing allowed still needs some rule, since a wrong model can lead to it.
        rule = jnp.where((rule == 0) & ~usable.any(-1, keepdims=True), 1, rule)
    return Prices(
        model=model,
        scale=gamma * (1 / (sums + (sums == 0))),
        common=cooled(common, temperature),
        cost=cooled(cost - common, temperature),
        size=jax.lax.stop_gradient(size / temperature),
        error=jax.lax.stop_gradient(jnp.finfo(cost.dtype).eps * abs(cheapest) / temperature),
        ideal_rule=rule,
        surcharge=ideal.rule_surcharge(),
        exists=exists,
        usable=usable,
        allowed=allowed,
        gamble=gamble,
    )
