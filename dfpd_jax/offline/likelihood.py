"""The one-step-ahead likelihood of a log under a Dirichlet learner, in time linear in its length.

Before step t, the learner's evidence for an event is the sum of forgetting^(t - k) over the earlier
steps k at which it occurred. With e the evidence for the transition at t, n that for its state and
action, and K the number of possible next states, the learner predicts the transition with
probability (prior + e) / (K prior + n). From one occurrence of an event to the next, its evidence
goes from x to forgetting^gap (x + 1), so no table is needed.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record


@record
class Terms:
    """A log's numerators and denominators, sorted by event, running down the columns of a square.

    Attributes:
        gaps: `[L, L]`, the steps since the event last occurred, or 0 if it never has.
        widths: `[L, L]`, how many prior counts the term holds: 1 or K.
        factors: `[L, L]`, 1 / N for a numerator, -1 / N for a denominator and 0 for padding.
    """

    gaps: Array
    widths: Array
    factors: Array


def build_terms(pairs: np.ndarray, next_states: np.ndarray, widths: np.ndarray) -> Terms:
    """Lays out a log from each step's state-action pair, next state and K, which are all `[N]`."""
    steps = len(pairs)
    # Few sizes are used, so that logs of similar lengths share their compiled code.
    side = 64 * math.ceil(math.sqrt(2 * steps) / 64)

    def gaps(events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(events, kind="stable")
        repeated = np.diff(events[order], prepend=-1) == 0
        return np.diff(order, prepend=0) * repeated, order

    def square(*parts: np.ndarray, padding: float) -> Array:
        flat = np.concatenate([*parts, np.full(side**2 - 2 * steps, padding)], dtype=float)
        return jax.device_put(flat.reshape(side, side).T.copy())

    above, _ = gaps(pairs * (next_states.max() + 1) + next_states)
    below, order = gaps(pairs)
    ones = np.ones(steps)
    return Terms(
        gaps=square(above, below, padding=0),
        widths=square(ones, widths[order], padding=1),
        factors=square(ones / steps, -ones / steps, padding=0),
    )


@jax.jit
def mean_log_predictive(terms: Terms, forgetting: Any, prior: Any) -> Array:
    """The mean log probability that the learner gives to each transition before counting it.

    Example:
        >>> terms = build_terms(np.array([0, 0]), np.array([1, 1]), np.array([2, 2]))
        >>> print(f"{np.exp(2 * mean_log_predictive(terms, 0.5, 1.0)):.4f}")  # 1/2 * 1.5/2.5
        0.3000
    """
    kept = jnp.exp(jnp.maximum(terms.gaps, 1) * jnp.log(forgetting))
    evidence = _accumulate(jnp.where(terms.gaps > 0, kept, 0))
    return (terms.factors * jnp.log(terms.widths * prior + evidence)).sum()


def _accumulate(kept: Array) -> Array:
    """x[i] = kept[i] (x[i - 1] + 1) down all columns at once, each continuing the one before."""

    def down(carry: tuple[Array, Array], row: Array) -> Any:
        own, share = row * (carry[0] + 1), row * carry[1]
        return (own, share), (own, share)

    def across(inherited: Array, column: tuple[Array, Array]) -> tuple[Array, Array]:
        return column[0] + column[1] * inherited, inherited

    ends, (own, share) = jax.lax.scan(down, (0 * kept[0], 1 + 0 * kept[0]), kept)
    _, inherited = jax.lax.scan(across, 0 * kept[0, 0], ends)
    return own + share * inherited[None]
