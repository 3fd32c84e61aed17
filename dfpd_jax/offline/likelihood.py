"""The one-step-ahead likelihood of a log under a Dirichlet learner, in time linear in its length.

Before step t, the learner's evidence for an event is the sum of forgetting^(t - k) over the earlier
steps k at which it occurred. With e the evidence for the transition at t, n that for its state and
action, and K the number of possible next states, the learner predicts the transition with
probability (prior + e) / (K prior + n). From one occurrence of an event to the next, its evidence
goes from x to forgetting^gap (x + 1), so no table is needed.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric
from dfpd_jax.core.records import record

# A log without noise would drive the prior to 0, and one of pure noise to infinity.
_LEAST_ROW_PRIOR = 1e-3
_MOST_PRIOR = 1e4
_LOGIT_REACH = 30.0
_PRECISION = 1e-13
_MOST_STEPS = 500

type _Pair = tuple[Array, Array]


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
def mean_log_predictive(terms: Terms, forgetting: Numeric, prior: Numeric) -> Array:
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

    def down(carry: _Pair, row: Array) -> tuple[_Pair, _Pair]:
        own, share = row * (carry[0] + 1), row * carry[1]
        return (own, share), (own, share)

    def across(inherited: Array, column: _Pair) -> _Pair:
        return column[0] + column[1] * inherited, inherited

    ends, parts = jax.lax.scan(down, (0 * kept[0], 1 + 0 * kept[0]), kept)
    _, inherited = jax.lax.scan(across, 0 * kept[0, 0], ends)
    own, share = parts
    return own + share * inherited[None]


def maximise(terms: Terms, fixed: dict[str, float]) -> tuple[dict[str, float], float]:
    """The best "forgetting" and "prior", unless they are `fixed`, and the likelihood there.

    SciPy's L-BFGS compiles nothing, and needs fewer passes over the log than `tune` does.
    """
    import scipy.optimize

    def loss(point: tuple[float, float]) -> float:
        return -float(mean_log_predictive(terms, **_factors(np.asarray(point), fixed)))

    # The likelihood is flat where the memory outlasts the log, and may have several peaks.
    width = float(terms.widths.max())
    logits = [0.0] if "forgetting" in fixed else np.linspace(0.5, math.log(terms.gaps.size), 8)
    logarithms = [0.0] if "prior" in fixed else np.log([0.3 / width, 0.3, 10])
    point = np.array(min(itertools.product(logits, logarithms), key=loss))
    if len(fixed) < 2:
        result = scipy.optimize.minimize(
            lambda point: jax.device_get(_loss_and_slope(point, terms, fixed)),
            point,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_LOGIT_REACH, _LOGIT_REACH), np.log([_LEAST_ROW_PRIOR / width, _MOST_PRIOR])],
            options={"ftol": _PRECISION / 100, "gtol": 1e-10, "maxiter": _MOST_STEPS},
        )
        if result.nit >= _MOST_STEPS:
            raise ValueError("The fit did not converge. Give the forgetting factor or the prior.")
        point = result.x
    found = {name: float(x) for name, x in _factors(point, fixed).items()}
    # A logit never reaches 1, which is the answer for a system that does not change.
    steady = {"forgetting": 1.0, "prior": found["prior"]} | fixed
    value, steady_value = (float(mean_log_predictive(terms, **x)) for x in (found, steady))
    return (steady, steady_value) if steady_value > value - _PRECISION else (found, value)


def _factors(point: Array | np.ndarray, fixed: dict[str, float]) -> dict[str, Numeric]:
    """The two factors at a logit and a logarithm."""
    return {"forgetting": jax.nn.sigmoid(point[0]), "prior": jnp.exp(point[1]), **fixed}


@jax.jit
@jax.value_and_grad
def _loss_and_slope(point: Array, terms: Terms, fixed: dict[str, float]) -> Array:
    return -mean_log_predictive(terms, **_factors(point, fixed))
