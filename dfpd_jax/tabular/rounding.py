"""How large the terms behind a value are, which says how far rounding may have moved it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.tabular.prices import COST_ERROR, Prices
from dfpd_jax.xla.reductions import row_min, row_sum


def step_size_of(prices: Prices, counted: Array, pinned: Array, pointer: str) -> Array:
    """`[S]`, the size of a step's value, given the probability that the stage cost counts."""
    costs = jax.lax.stop_gradient(jnp.where(prices.allowed, prices.cost, np.inf))
    excess, size = row_min(costs), prices.size + prices.error * (1 / COST_ERROR)
    choice: Array | float = 0.0
    excess = jnp.where(excess == np.inf, 0, excess)
    if prices.ideal_rule is not None:  # Turning away from the dearer actions has a cost of its own.
        rule = jax.lax.stop_gradient(prices.ideal_rule)
        choice = row_sum(rule * jnp.minimum(costs - excess[:, None], 1))
    felt: Array | float = 1.0
    if pointer == "optimal":
        # The pointer turns off where a cost is far above the least, and then hardly feels it.
        felt = 1 / (1 + (1 - counted) * jnp.maximum(excess, 0))
        size = jnp.where((excess == 0) & (counted < 1), 0, abs(excess) + felt * size)
    return jnp.where(pinned, 0, counted * felt * (size + choice))
