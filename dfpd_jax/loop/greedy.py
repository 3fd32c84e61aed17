"""A greedy choice that a score's gradient can see."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import nan_unless
from dfpd_jax.core.records import as_numbers
from dfpd_jax.xla.choices import contested
from dfpd_jax.xla.operations import evenly
from dfpd_jax.xla.reductions import computed_once
from dfpd_jax.xla.tracing import float_dtype


def greedy(values: Table) -> Array:
    """The rule that takes the action of greatest value, for use in your own agent.

    An `argmax` jumps when another action takes the lead, and JAX gives it a derivative of 0. The
    gradient of `evaluate` counts the jumps of this function, in any number of parameters. Outside
    `evaluate` its derivative is 0 too.

    Args:
        values: `[..., A]`. Negate costs. An action of value `-inf` is never taken.

    Returns:
        `[..., A]`, even over the actions that tie for the greatest value. It is NaN if a value is
        NaN, or all are `-inf`.

    Raises:
        ValueError: If there is no axis for the actions.

    Example:
        >>> dfpd.greedy([1.0, 3.0, 3.0]).tolist()
        [0.0, 0.5, 0.5]
    """
    values = as_numbers("values", values)
    if not np.ndim(values) or not np.shape(values)[-1]:
        raise ValueError(f"values needs a last axis of actions, but has shape {np.shape(values)}.")
    values = computed_once(jnp.asarray(values, float_dtype(values)))
    best, finite = values.max(-1, keepdims=True), jnp.isfinite(values)
    rule, known = evenly(values == best, values.dtype), jnp.where(finite, values, 0)
    gaps = (rule * known).sum(-1, keepdims=True) - known
    rivals = finite & jnp.isfinite(best) & (rule < 1)
    gaps -= jax.lax.stop_gradient(jnp.where(rule > 0, gaps, 0))  # A tie's is exactly 0.
    return nan_unless(contested(rule, gaps, rivals), best > -np.inf)
