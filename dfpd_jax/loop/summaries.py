"""From the measures of many runs to their means and standard errors."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from dfpd_jax.loop.visits import Term, Visits, for_each_time, is_visits
from dfpd_jax.xla.widening import in_float64

type Measures = dict[str, Array]


def summarise(samples: Mapping[str, Term]) -> tuple[Measures, Measures]:
    """The means and the standard errors of measures whose first axis is the run."""
    means, errors = {}, {}
    for name, x in samples.items():
        if is_visits(x):
            means[name] = for_each_time(Visits.mean, x)
            errors[name] = jnp.sqrt(for_each_time(Visits.variance, x) / len(x.amount))
        else:
            means[name], errors[name] = _mean_and_error(x)
    return means, errors


@in_float64
def _mean_and_error(x: Array) -> tuple[Array, Array]:
    """In float32 a sum over many runs drifts, and the square of a huge or tiny cost is lost."""
    # Measured from the first, equal runs have an error of exactly 0.
    first = jnp.where(jnp.isfinite(x[:1]), x[:1], 0)
    return first[0] + (x - first).mean(0), jnp.sqrt((x - first).var(0, ddof=1) / len(x))
