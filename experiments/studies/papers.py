"""The paper's example under both readings, and the thesis's experiment with many more seeds."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import dfpd_jax as dfpd
from experiments.studies import families, report
from experiments.studies.report import estimate, line

READINGS = "rows", "literal"
THESIS_SEEDS = 50
THESIS_CELLS = {"w = 0.1, λ = 0.2": (0.1, 0.2), "w = 1, λ = 0.7": (1.0, 0.7)}


def paper():
    """Exact scores, with the best weight and the best temperature for the cost."""
    problem, fine = dfpd.examples.paper(), np.arange(1, 1001) / 1000

    @jax.jit
    @jax.vmap
    def scores(true_model, weight, temperature):
        world = dfpd.problem(true_model=true_model, ideal=problem.ideal, steps=problem.steps)
        options = {"weight": weight, "temperature": temperature}
        return dfpd.evaluate_exact(world, dfpd.solve(problem.design_model, world.ideal, **options))

    lines, ones = [], np.ones_like(fine)
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for reading, colour, dashes in zip(READINGS, report.COLOURS, ("-", "--"), strict=False):
        models = np.tile(dfpd.examples.paper(reading).true_model, (len(fine), 1, 1, 1))
        weighted, tempered = jax.device_get(
            [scores(models, fine, ones), scores(models, ones, fine)]
        )
        curves = {"share of s3": weighted.state_share[:, 2], "cost": weighted.cost}
        for ax, (measure, curve) in zip(axes, curves.items(), strict=True):
            ax.plot(fine, curve, dashes, color=colour, label=reading)
            ax.set(xlabel="weight w", ylabel=f"{measure} (exact)")
            lines += [line(reading, measure, f"w = {w}", curve[fine == w][0]) for w in (1, 0.4)]
        for name, x in {"w": weighted, "temperature": tempered}.items():
            share, best = x.state_share[:, 2].max(), x.cost.argmin()
            lines.append(line(reading, "share of s3", f"best {name}", share))
            setting = f"{name}={fine[best]}"
            lines.append(line(reading, "cost", f"best {name}", x.cost[best], setting=setting))
    axes[0].legend(title="reading")
    return lines, figure


def thesis(quick):
    """The three heat maps, the histograms, and what becomes of the thesis's gain."""
    problem = dfpd.examples.thesis()
    grid = np.array([0.1, 0.2, 0.7, 1]) if quick else np.arange(11) / 10

    def experiment(key, **factors):
        return families.learn(key, problem, prior=1.0, ties="last", **factors)

    axes, seeds = {"weight": grid, "forgetting": grid}, THESIS_SEEDS * (2 if quick else 50)
    results = dfpd.sweep(jax.random.key(0), experiment, axes, seeds=seeds)
    cells = {name: results.sel(weight=w, forgetting=x) for name, (w, x) in THESIS_CELLS.items()}
    share = results.state_share.sel(state="s3")
    discounted, plain = (x.state_share.sel(state="s3") for x in cells.values())
    batches = share.coarsen(seed=THESIS_SEEDS).mean()
    flattered = batches.max(tuple(axes)) - batches.sel(weight=1).max("forgetting")
    best = dfpd.compare_best(share, {"weight": 1}, maximise=True).loc["best"]
    gains = {
        "The thesis's two cells": estimate(discounted - plain),
        "Best cells, chosen and scored on the same 50 seeds": estimate(flattered),
        "Best cells, scored on other seeds": (best.difference, best.difference_error),
    }
    lines = [line(case, "share of s3", "gain of w < 1", *x) for case, x in gains.items()]
    lines[-1]["setting"] = f"weight={best.weight}, forgetting={best.forgetting}"

    figure, panels = plt.subplot_mosaic("112233;sssaaa", figsize=(13, 7), layout="constrained")
    for i, state in enumerate(problem.state_names, 1):
        shares = results.state_share.sel(state=state, drop=True).rename(f"share of {state}")
        ax = dfpd.plot.heat_map(shares, ax=panels[str(i)])
        for text in list(ax.texts):  # The cells are too narrow for their numbers.
            text.remove()
    dfpd.plot.state_histogram(cells, ax=panels["s"])
    dfpd.plot.action_histogram(cells, ax=panels["a"])
    return lines, figure


def study(quick):
    """Both published experiments."""
    (paper_lines, curves), (thesis_lines, maps) = paper(), thesis(quick)
    return {"paper": paper_lines, "thesis": thesis_lines}, {"paper": curves, "thesis": maps}


if __name__ == "__main__":
    report.main(study)
