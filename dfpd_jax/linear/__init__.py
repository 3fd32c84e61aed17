"""Discounted FPD for linear-Gaussian systems, x' = A x + B u + noise.

The adaptive agent, `mixture`, `simulate`, `evaluate`, `evaluate_exact`, `compare`, `sweep` and
`tune` are those of the main package.
"""

from dfpd_jax.linear import exact  # noqa: F401  It registers itself with `evaluate_exact`.
from dfpd_jax.linear.ideals import Ideal, ideal
from dfpd_jax.linear.learning import Regression, regression
from dfpd_jax.linear.long_run import stability
from dfpd_jax.linear.models import Model, model
from dfpd_jax.linear.plans import Plan
from dfpd_jax.linear.problems import Problem, problem
from dfpd_jax.linear.solving import solve

__all__ = [
    "Ideal",
    "Model",
    "Plan",
    "Problem",
    "Regression",
    "ideal",
    "model",
    "problem",
    "regression",
    "solve",
    "stability",
]
