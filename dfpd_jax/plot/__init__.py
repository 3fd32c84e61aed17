"""Figures from results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from dfpd_jax.plot.scores import (
    action_histogram,
    learning_curve,
    regret,
    rule_map,
    state_histogram,
    trajectories,
)
from dfpd_jax.plot.sweeps import curve, heat_map, stability_region, tuning_path

__all__ = [
    "action_histogram",
    "curve",
    "heat_map",
    "learning_curve",
    "regret",
    "rule_map",
    "stability_region",
    "state_histogram",
    "trajectories",
    "tuning_path",
]
