"""Does a weight below 1 improve a rule that is designed once, from a log's counts?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd
from experiments.studies import families, report
from experiments.studies.selection import costs, held_out, product, tuning, weight_contests

RIVALS = "temperature", "gamma", "prior"
PER_STATE, SEPARATE = ("scarce_weight", "ample_weight"), ("model_weight", "rule_weight")
CASES = {
    families.random: {
        "Random, 60 records": {"sharpness": 1, "records": 60, "unseen": 0},
        "Sharp, 60 records": {"sharpness": 3, "records": 60, "unseen": 0},
        "Sharp, gaps": {"sharpness": 3, "records": 300, "unseen": 1 / 3},
    },
    families.machine: {
        "Machine, 60 records": {"records": 60, "unseen": 0},
        "Machine, 300 records": {"records": 300, "unseen": 0},
        "Machine, gaps": {"records": 300, "unseen": 1 / 3},
    },
}


def experiment(family, key, *, records, temperature, gamma, prior, weight, **rest):
    """Plans on the posterior mean, and scores the rule exactly on the true model."""
    scarce, ample, model_weight, rule_weight = map(rest.pop, PER_STATE + SEPARATE)
    problem, log = families.logged(key, family, **rest)
    counts = jnp.zeros_like(problem.true_model).at[log].add(np.arange(len(log[0])) < records)
    least = counts.sum(-1).min(-1)
    weight = weight * jnp.where(least < least.mean(), scarce, ample)
    plan = dfpd.solve(
        (counts + prior) / (counts + prior).sum(-1, keepdims=True),
        problem.ideal,
        model_weight=weight * model_weight,
        rule_weight=weight * rule_weight,
        temperature=temperature,
        gamma=gamma,
    )
    return costs(dfpd.evaluate_exact(problem, plan))


def study(quick):
    """Offline designs, with one weight, weights per state and separate weights."""
    weights = [1, 0.5] if quick else [1, 0.97, 0.9, 0.3]
    settings = product(
        temperature=[1, 0.1] if quick else [1, 5, 3, 2, 1.4, 0.7, 0.3, 0.1, 0.03],
        gamma=[1] if quick else [1, 0.8],
        prior=[1, 0.3, 0.1] if quick else [1, 3, 0.3, 0.1, 0.01],
        weight=weights if quick else [*weights, 0.99, 0.6, 0.02],
        **dict.fromkeys(PER_STATE + SEPARATE, weights),
    )
    settings = settings[(settings.filter(like="weight") < 1).sum(axis=1) <= 1]
    contests, rest = weight_contests(settings, RIVALS), tuning(settings, *RIVALS)
    contests["w per state on top"] = rest, tuning(settings, *RIVALS, *PER_STATE)
    contests["separate w on top"] = rest, tuning(settings, *RIVALS, *SEPARATE)
    contests["prior of 0.3"] = tuning(settings), tuning(settings, "prior") & (settings.prior == 0.3)
    lines, sizes = [], (24, 24) if quick else (120, 3000)
    for family in [families.machine] if quick else CASES:
        trial = functools.partial(experiment, family)
        lines += held_out(jax.random.key(0), trial, CASES[family], settings, contests, sizes)[0]
    figure = report.gains_figure(lines, ["w alone", "all but w", "w on top", "separate w on top"])
    return {"offline": lines}, {"offline": figure}


if __name__ == "__main__":
    report.main(study)
