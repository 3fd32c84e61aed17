"""Is the best weight equal to the best forgetting factor, and what does setting w = λ cost?"""

import jax
import matplotlib.pyplot as plt
import numpy as np

from experiments.studies import families, report
from experiments.studies.report import LAMBDA
from experiments.studies.selection import SHARE, as_loss, held_out, product, tuning

PERIODS = 25, 50, 100, 200


def experiment(key, **setting):
    """One run on one problem whose model jumps."""
    score = families.learn_changing(key, drift=0, prior=0.3, **setting)
    return {"cost": score.cost, SHARE: score.state_share[-1]}


def resampled_best(loss, settings):
    """The best setting in each of 500 resamplings of the problems of `loss[setting, problem]`."""
    problems = loss.shape[1]
    repeats = np.random.default_rng(0).multinomial(problems, np.ones(problems) / problems, 500)
    return settings.iloc[(loss @ repeats.T).argmin(0)]


def draw(seen, settings, cases):
    """The best w and the best λ against the rate of change, on a scale that spreads out near 1."""
    figure, axes = plt.subplots(1, 2, sharey=True, figsize=(10, 4), layout="constrained")
    factors = {"weight": "best w", "forgetting": f"best {LAMBDA}"}
    for ax, (measure, values) in zip(axes, seen.items(), strict=True):
        best = [resampled_best(loss, settings) for loss in as_loss(measure, values)]
        for i, (name, label) in enumerate(factors.items()):
            low, middle, high = np.quantile([1 - x[name] for x in best], [0.05, 0.5, 0.95], axis=1)
            style = {"fmt": report.MARKERS[i] + "-", "color": report.COLOURS[i], "capsize": 3}
            places = np.arange(len(cases)) + 0.08 * (i - 0.5)
            ax.errorbar(places, middle, [middle - low, high - middle], label=label, **style)
        ax.set_xticks(range(len(cases)), [*PERIODS[:-1], "never"])
        ax.set(xlabel="steps between jumps", title=f"for the {measure}")
    ticks = np.array([1, 0.99, 0.98, 0.95, 0.9, 0.8, 0.5, 0])
    axes[0].set_yscale("symlog", linthresh=0.01, linscale=0.4)
    axes[0].set_yticks(1 - ticks, [f"{x:g}" for x in ticks])
    axes[0].set_yticks([], minor=True)
    axes[0].set(ylim=(1.3, -0.003), ylabel="best value (bars: 90% bootstrap interval)")
    axes[0].legend(loc="lower right")
    return figure


def study(quick):
    """The best w and λ, as the system changes more or less often."""
    factors = [1, 0.96] if quick else [1, 0.99, 0.98, 0.96, 0.93, 0.9, 0.8]
    settings = product(weight=[*factors, 0.4, 0.02], forgetting=factors)
    cases = {f"Period {x}" if x < 200 else "Steady": {"period": x} for x in PERIODS}
    plain = tuning(settings, "forgetting")
    contests = {
        f"{LAMBDA} alone": (tuning(settings), plain),
        f"w = {LAMBDA} instead of w = 1": (plain, settings.weight == settings.forgetting),
        "free w instead of w = 1": (plain, tuning(settings, "weight", "forgetting")),
    }
    sizes = (32, 32) if quick else (500, 2000)
    lines, seen = held_out(jax.random.key(0), experiment, cases, settings, contests, sizes)
    return {"forgetting": lines}, {"forgetting": draw(seen, settings, cases)}


if __name__ == "__main__":
    report.main(study)
