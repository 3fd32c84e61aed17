"""Discounted FPD for finite sets of states and actions."""

from dfpd_jax.tabular import exact  # noqa: F401  It registers itself with `evaluate_exact`.
