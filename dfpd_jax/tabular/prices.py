"""What each action costs at one instant, whatever the weight and the future."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.core.reductions import computed_once, row_min, row_sum
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.tabular.transitions import entries

if TYPE_CHECKING:
    from dfpd_jax.tabular.aims import Ideal


@record
class Prices:
    """The costs of one instant, in units of the temperature.

    Attributes:
        model: The model as it was given. A normalised copy of a large one would be slow to make.
        scale: `[S, A]`, gamma over the sum of each of its rows.
        common: The part of the stage cost that all states and actions share. Left in, it would
            round their differences away.
        cost: `[S, A]`, the rest of its finite part.
        size: `[S]`, the size of the terms that make up the cheapest action's cost.
        ideal_rule: `[S, A]`, ri, or None.
        surcharge: `[S, A]` or 0, what an action costs beyond what `ideal_rule` can show.
        exists: `[S, A]`, false where the model's row is empty.
        usable: `[S, A]`, true where the action exists and the ideal does not name it as forbidden.
        allowed: `[S, A]`, true where it is usable and leads nowhere forbidden either.
    """

    model: Any
    scale: Array
    common: Array
    cost: Array
    size: Array
    ideal_rule: Array | None
    surcharge: Any
    exists: Array
    usable: Array
    allowed: Array


def nearest_zero(low: Array, high: Array) -> Array:
    """The most that can be taken off numbers from `low` to `high`, with none growing in size."""
    return jnp.where(low > 0, low, jnp.minimum(high, 0))


def price(model: Any, ideal: "Ideal", temperature: Any, gamma: Any) -> Prices:
    """Prices the actions of `model` by the ideal of the same instant."""
    sums = row_sum(entries(model))
    exists = sums > 0
    cost, infinite = ideal.stage_cost(model)
    cost, rule = computed_once(cost), normalise(ideal.rule)
    usable = exists & ~ideal.forbidden_actions((model.shape[0], model.shape[1]))
    allowed, known = usable & ~infinite, jax.lax.stop_gradient(cost)

    cheapest = row_min(jnp.where(allowed, known, np.inf))
    common = nearest_zero(cheapest.min(), jnp.where(allowed, known, -np.inf).max())
    # An ended episode pays nothing, so with terminal states no cost is common to all.
    common = jnp.where(jnp.isfinite(common) & (not ideal.terminal_states), common, 0)
    size = jnp.where(cheapest == np.inf, 0, abs(cheapest))
    if ideal.model is not None:
        size += size > 0  # A divergence is a difference of logarithms.
    if rule is not None:
        # A state with nothing allowed still needs some rule, since a wrong model can lead to it.
        rule = jnp.where((rule == 0) & ~usable.any(-1, keepdims=True), 1, rule)
    return Prices(
        model=model,
        scale=gamma * (1 / (sums + (sums == 0))),
        common=common * (1 / temperature),
        cost=(cost - common) * (1 / temperature),
        size=size * jax.lax.stop_gradient(1 / temperature),
        ideal_rule=rule,
        surcharge=ideal.rule_surcharge(),
        exists=exists,
        usable=usable,
        allowed=allowed,
    )
