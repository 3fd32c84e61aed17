"""Built-in problems."""

from dfpd_jax.examples.exploring import bandit, chain, double_loop, river_swim
from dfpd_jax.examples.generated import drifting_problem, random_problem, switching_problem
from dfpd_jax.examples.logged import pump_log
from dfpd_jax.examples.plants import cart_pole, drifting_gain, unmodelled_lag
from dfpd_jax.examples.published import paper, switching, thesis

__all__ = [
    "bandit",
    "cart_pole",
    "chain",
    "double_loop",
    "drifting_gain",
    "drifting_problem",
    "paper",
    "pump_log",
    "random_problem",
    "river_swim",
    "switching",
    "switching_problem",
    "thesis",
    "unmodelled_lag",
]
