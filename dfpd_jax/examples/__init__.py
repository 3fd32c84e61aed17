"""Built-in problems."""

from dfpd_jax.examples.exploring import chain
from dfpd_jax.examples.generated import drifting_problem, random_problem, switching_problem
from dfpd_jax.examples.logged import pump_log
from dfpd_jax.examples.plants import cart_pole, drifting_gain, unmodelled_lag
from dfpd_jax.examples.published import paper, switching, thesis

__all__ = [
    "cart_pole",
    "chain",
    "drifting_gain",
    "drifting_problem",
    "paper",
    "pump_log",
    "random_problem",
    "switching",
    "switching_problem",
    "thesis",
    "unmodelled_lag",
]
