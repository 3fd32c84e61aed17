"""The figures that several kinds of study share."""

import numpy as np
import xarray
from matplotlib.figure import Figure

from dfpd_jax import plot
from dfpd_jax.cli import tables
from dfpd_jax.cli.request import Target

SIZE = 7.5, 5.5
# Beyond this, results leave out the occupancy, and figures some states.
MANY_STATES = 20


def curve(data: xarray.DataArray, label: str, weight: float) -> Figure:
    """A score against the weight, with a line at one weight."""
    figure = Figure(SIZE, layout="constrained")
    ax = plot.curve(data, ax=figure.subplots())
    ax.axvline(weight, color="black", ls="--", label=f"{label}: {weight:.4g}")
    ax.legend()
    return figure


def landscape(target: Target, results: xarray.Dataset, comparison: xarray.Dataset) -> Figure:
    """The swept score, with a mark at the tuned factors."""
    swept = target.of(results).rename(target.title).drop_vars("state", errors="ignore")
    tuned = comparison.sel(setting=tables.TUNED)
    if "forgetting" not in swept.dims:
        return curve(swept, tables.TUNED, tuned.weight.item())
    figure = Figure(SIZE, layout="constrained")
    ax = plot.heat_map(swept, ax=figure.subplots())
    ax.plot(tuned.forgetting, tuned.weight, "*", ms=16, c="#D55E00", mec="white", label="tuned")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    return figure


def histograms(comparison: xarray.Dataset) -> Figure:
    """Each setting's shares of the states and of the actions."""
    if "episode" in comparison.dims:
        comparison = comparison.mean("episode")
    figure = Figure((10, 4), layout="constrained")
    many = comparison.sizes["state"] > MANY_STATES
    left, right = figure.subplots(1, 2, sharey=not many)
    shares = comparison.state_share.mean(["setting", "seed"]).values
    shown = comparison.isel(state=np.sort(np.argsort(-shares)[:MANY_STATES]))
    settings = {name: shown.sel(setting=name) for name in shown.setting.values}
    plot.state_histogram(settings, ax=left)
    plot.action_histogram(settings, ax=right)
    if many:
        left.set_xlabel(f"the {MANY_STATES} commonest of {len(shares):,} states")
    for ax in (left, right):
        if sum(len(label.get_text()) + 1 for label in ax.get_xticklabels()) > 50:
            ax.tick_params("x", labelrotation=90)
    return figure
