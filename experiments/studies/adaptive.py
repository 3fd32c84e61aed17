"""Does a weight below 1 improve an agent that learns while its system changes?"""

import jax

from experiments.studies import families, report
from experiments.studies.selection import costs, held_out, product, weight_contests

RIVALS = "temperature", "gamma", "prior", "forgetting"
CASES = {
    "Steady": {"period": 200, "drift": 0},
    "Drifting, period 50": {"period": 50, "drift": 1},
    "Jumping, period 50": {"period": 50, "drift": 0},
}


def experiment(key, **setting):
    """One run on one changing problem."""
    return costs(families.learn_changing(key, **setting))


def study(quick):
    """The adaptive agent's weight, against its other settings."""
    settings = product(
        weight=[1, 0.5] if quick else [1, 0.98, 0.9, 0.5, 0.05],
        temperature=[1, 0.1] if quick else [1, 0.6, 0.2, 0.05],
        gamma=[1] if quick else [1, 0.6],
        prior=[1] if quick else [1, 0.3, 0.1],
        forgetting=[1] if quick else [1, 0.97, 0.9],
    )
    contests, sizes = weight_contests(settings, RIVALS), (24, 24) if quick else (120, 1500)
    lines, _ = held_out(jax.random.key(0), experiment, CASES, settings, contests, sizes)
    figure = report.gains_figure(lines, ["w alone", "temperature alone", "all but w", "w on top"])
    return {"adaptive": lines}, {"adaptive": figure}


if __name__ == "__main__":
    report.main(study)
