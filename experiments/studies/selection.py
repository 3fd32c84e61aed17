"""Choosing settings on some problems, and scoring them on others.

An experiment is `f(key, **setting)`. It draws its problem from the key, and returns measures by
name. Settings are the rows of a data frame, whose first row holds the defaults. A method is a mask
of the settings that it may choose among, and a contest is a pair of methods, the baseline first.
"""

import itertools

import jax
import numpy as np
import pandas

import dfpd_jax as dfpd
from experiments.studies.report import estimate, line

SHARE = "share"  # The one measure of which more is better.


def product(**axes):
    """Every combination of the axes' values. Each axis starts with its default."""
    return pandas.DataFrame(itertools.product(*axes.values()), columns=list(axes), dtype=float)


def tuning(settings, *free):
    """The method that leaves all but the `free` parameters at their defaults."""
    return (settings == settings.iloc[0]).drop(columns=list(free)).all(axis=1)


def weight_contests(settings, rivals):
    """Each parameter alone against the defaults, all the rivals together, and w added to them."""
    defaults, rest = tuning(settings), tuning(settings, *rivals)
    return {
        "w alone": (defaults, tuning(settings, "weight")),
        **{f"{name} alone": (defaults, tuning(settings, name)) for name in rivals},
        "all but w": (defaults, rest),
        "w on top": (rest, tuning(settings, *rivals, "weight")),
    }


def costs(score):
    """The measures of the weight studies."""
    return {"cost": score.cost, "stage cost": score.stage_cost}


def scores(key, experiment, settings, problems):
    """Each measure by setting and problem. All settings meet the same problems and luck."""

    def run(key, row):
        return experiment(key, **dict(zip(settings, row, strict=True)))

    results = dfpd.sweep(key, run, {"row": settings.to_numpy()}, seeds=problems)
    return {name: x.values for name, x in results.items()}


def as_loss(measure, values):
    """The values, with the sign that makes lower better."""
    return -values if measure == SHARE else values


def held_out(key, experiment, cases, settings, contests, sizes, fresh_experiment=None):
    """Plays each contest in each case, for each measure.

    Args:
        key: A random key.
        experiment: Takes a key, a case's parameters and a setting.
        cases: By name, the parameters that say what kind of problem to draw.
        settings: The data frame of settings.
        contests: By name, the baseline method and its challenger.
        sizes: The number of problems on which methods choose, and of those that score them.
        fresh_experiment: The experiment for scoring, if a new key is not enough for a new problem.

    Returns:
        The lines of a table of the challengers' paired gains, and by measure the scores
        `[case, setting, problem]` on which the choices were made.
    """
    choosing_key, scoring_key = jax.random.split(key)
    cells = pandas.concat([settings.assign(**x) for x in cases.values()]).astype(float)
    seen = scores(choosing_key, experiment, cells, sizes[0])
    seen = {name: x.reshape(len(cases), len(settings), -1) for name, x in sorted(seen.items())}

    choices = {}
    for (i, case), measure, name in itertools.product(enumerate(cases), seen, contests):
        loss = as_loss(measure, seen[measure][i].mean(-1))
        best = [np.where(method, loss, np.inf).argmin() for method in contests[name]]
        choices[case, measure, name] = i * len(settings) + np.array(best)
    chosen = np.unique(list(choices.values()))
    if sizes[0] == sizes[1]:
        chosen = np.arange(len(cells))  # Sweeps of one size share their compiled code.
    fresh = scores(scoring_key, fresh_experiment or experiment, cells.iloc[chosen], sizes[1])

    lines = []
    for (case, measure, name), pair in choices.items():
        baseline, challenger = as_loss(measure, fresh[measure][chosen.searchsorted(pair)])
        setting = settings.iloc[pair[1] % len(settings)]
        changes = ", ".join(f"{k}={x:.3g}" for k, x in setting[setting != settings.iloc[0]].items())
        lines.append(line(case, measure, name, *estimate(baseline - challenger), changes))
    return lines, seen
