"""Built-in problems."""

from dfpd_jax.examples.generated import drifting_problem, random_problem, switching_problem
from dfpd_jax.examples.published import paper, switching, thesis

__all__ = [
    "drifting_problem",
    "paper",
    "random_problem",
    "switching",
    "switching_problem",
    "thesis",
]
