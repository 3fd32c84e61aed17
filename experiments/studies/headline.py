"""The share of the wanted state on `switching`: what w and λ gain, and what temperature does."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas
import xarray

import dfpd_jax as dfpd
from experiments.studies import families, report
from experiments.studies.report import LAMBDA
from experiments.studies.selection import SHARE, held_out, product, tuning


def experiment(key, **setting):
    """The share of the third state."""
    score = families.learn(key, dfpd.examples.switching(), prior=0.3, **setting)
    return {SHARE: score.state_share[2]}


def draw(shares):
    """The map over w and λ, and a cut along w and along the temperature."""
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(11, 4.4), width_ratios=(3, 2), layout="constrained"
    )
    dfpd.plot.heat_map(shares.sel(temperature=1, drop=True), ax=left)
    left.set(yscale="log", ylim=(float(shares.weight.min()), 1), xlim=left.get_xlim())
    forgetting = float(shares.sel(weight=1, temperature=1).mean("seed").idxmax())
    cuts = {"weight": {"temperature": 1}, "temperature": {"weight": 1}}
    for i, (name, rest) in enumerate(cuts.items()):
        cut = shares.sel(forgetting=forgetting, **rest).dropna(name).transpose(name, "seed")
        mean, error = report.estimate(cut)
        style = {"fmt": report.MARKERS[i] + "-", "color": report.COLOURS[i], "ms": 3}
        right.errorbar(cut[name], mean, 2 * error, label=f"lowering the {name}", **style)
    right.set(xscale="log", xlabel=f"weight or temperature, at {LAMBDA} = {forgetting:g}")
    right.set_ylabel(f"{shares.name} (bars: 2 standard errors)")
    right.legend()
    return figure


def study(quick):
    """The README's figure."""
    levels = np.geomspace(1, 0.001, 3 if quick else 19)
    factors = np.linspace(1, 0.1, 4 if quick else 19).round(2)
    settings = pandas.concat(
        [
            product(weight=levels, temperature=[1], forgetting=factors),
            product(weight=levels[::9], temperature=levels[2::2], forgetting=factors),
        ],
        ignore_index=True,
    )
    plain, tempered = tuning(settings, "forgetting"), tuning(settings, "forgetting", "temperature")
    contests = {
        f"{LAMBDA} alone": (tuning(settings), plain),
        "then w": (plain, tuning(settings, "forgetting", "weight")),
        "then temperature": (plain, tempered),
        "w on top of that": (tempered, tuning(settings, *settings)),
    }
    key, tuning_key = jax.random.split(jax.random.key(0))
    sizes = (48, 48) if quick else (300, 4000)
    lines, seen = held_out(key, experiment, {"switching": {}}, settings, contests, sizes)
    shares = xarray.DataArray(seen[SHARE][0], dims=("row", "seed"), name="share of wanted state")
    shares = shares.assign_coords({name: ("row", x) for name, x in settings.items()})
    figure = draw(shares.set_index(row=list(settings)).unstack())
    if not quick:  # Tuning takes longer than all the rest.
        tuned = dfpd.tune(
            tuning_key,
            lambda key, **factors: -experiment(key, runs=64, **factors)[SHARE],
            {"weight": 0.9, "forgetting": 0.98},
            bounds={"weight": (levels.min(), 1), "forgetting": (factors.min(), 1)},
        )
        dfpd.plot.tuning_path(tuned, ax=figure.axes[0])
    return {"headline": lines}, {"headline": figure}


if __name__ == "__main__":
    report.main(study)
