"""Figures from results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib import patheffects
from matplotlib.axes import Axes

from dfpd_jax.loop.scores import Score
from dfpd_jax.search.tuning import Tuned

__all__ = [
    "action_histogram",
    "curve",
    "heat_map",
    "stability_region",
    "state_histogram",
    "trajectories",
    "tuning_path",
]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
_DASHES = "-", "--", ":", "-."
_TITLES = {"weight": "weight w", "forgetting": "forgetting factor \N{GREEK SMALL LETTER LAMDA}"}
_MOST_PRINTED_CELLS = 13


def state_histogram(scores: Any, *, ax: Axes | None = None) -> Axes:
    """Draws the share of each state, with bars of one standard error.

    Args:
        scores: A score, one cell of a sweep's results, or a dict of either by name.
        ax: Where to draw.
    """
    return _histogram(scores, "state", ax)


def action_histogram(scores: Any, *, ax: Axes | None = None) -> Axes:
    """Draws the share of each action. The arguments are those of `state_histogram`."""
    return _histogram(scores, "action", ax)


def heat_map(
    data: xarray.DataArray, *, x: str = "forgetting", y: str = "weight", ax: Axes | None = None
) -> Axes:
    """Draws a swept measure's mean over seeds. The colour bar gives the typical standard error.

    Args:
        data: One number per cell and seed, such as `results.cost` or
            `results.state_share.sel(state="s3")`.
        x: The dimension to run across.
        y: The dimension to run up.
        ax: Where to draw.
    """
    mean, error = _over_seeds(data, y, x)
    ax = _axes(ax)
    across, up = _positions(mean[x]), _positions(mean[y])
    mesh = ax.pcolormesh(_edges(across), _edges(up), mean.values, cmap="cividis")
    known = error.values[np.isfinite(error.values)]
    noise = f" (standard error {np.median(known):.1g})" if known.size else ""
    ax.figure.colorbar(mesh, ax=ax, label=_describe(data) + noise)
    if max(mean.shape) <= _MOST_PRINTED_CELLS and _even(across) and _even(up):
        low, high = mesh.get_clim()
        digits = 4 if high - low < 0.02 else 3
        for (i, j), value in np.ndenumerate(mean.values):
            colour = "white" if value < (low + high) / 2 else "black"
            ax.text(
                across[j],
                up[i],
                f"{value:#.{digits}g}",
                ha="center",
                va="center",
                size=7,
                color=colour,
            )
    for axis, name, positions in ((ax.xaxis, x, across), (ax.yaxis, y, up)):
        axis.set_label_text(_title(name))
        if mean[name].dtype.kind not in "iuf":
            axis.set_ticks(positions, [_text(label) for label in mean[name].values])
    return ax


def curve(data: xarray.DataArray, *, x: str = "weight", ax: Axes | None = None) -> Axes:
    """Draws a swept measure's mean over seeds against `x`, with a band of one standard error."""
    mean, error = _over_seeds(data, x)
    ax = _axes(ax)
    (line,) = ax.plot(mean[x], mean, marker=".", color=_COLOURS[len(ax.lines) % len(_COLOURS)])
    ax.fill_between(mean[x], mean - error, mean + error, color=line.get_color(), alpha=0.25, lw=0)
    ax.set(xlabel=_title(x), ylabel=_describe(data))
    return ax


def tuning_path(
    tuned: Tuned, *, x: str = "forgetting", y: str = "weight", ax: Axes | None = None
) -> Axes:
    """Draws the path from each start, the winner's in bold. Give it a heat map's axes to overlay.

    Args:
        tuned: The result of `tune`.
        x: The scalar parameter to run across.
        y: The one to run up, or "objective".
        ax: Where to draw.
    """
    paths = tuned.paths
    for name in (x, y):
        if name not in paths or paths[name].ndim != 2:
            scalars = [key for key, table in paths.items() if table.ndim == 2]
            raise ValueError(f"{name!r} is not one of the tuned scalars, {scalars}.")
    ax = _axes(ax)
    outline = [patheffects.withStroke(linewidth=3.5, foreground="white")]
    style: dict[str, Any] = {"color": _COLOURS[5], "marker": "o", "markevery": [0]}
    others = paths.drop_isel(attempt=tuned.winner)
    lines = ax.plot(others[x].T, others[y].T, lw=0.8, ms=3, alpha=0.7, **style)
    if lines:
        lines[0].set_label("other starts")
    best = tuned.history
    ax.plot(best[x], best[y], lw=1.8, ms=5, path_effects=outline, label="best start", **style)
    ax.plot(best[x][-1], best[y][-1], "*", ms=16, color=_COLOURS[5], mec="white", label="tuned")
    ax.set(xlabel=_title(x), ylabel=ax.get_ylabel() or _title(y))
    _legend(ax)
    return ax


def trajectories(paths: Mapping[str, Any], *, label: str = "state", ax: Axes | None = None) -> Axes:
    """Draws one variable over time: each agent's median, and a band that holds 80% of its runs.

    Args:
        paths: By the agent's name, one run `[T]` or several `[R, T]`, such as `run.states[..., 0]`.
        label: The variable's name.
        ax: Where to draw.
    """
    if not isinstance(paths, Mapping) or any(np.ndim(x) not in (1, 2) for x in paths.values()):
        raise ValueError("paths must map names to arrays [step] or [run, step] of one variable.")
    ax = _axes(ax)
    for i, (name, runs) in enumerate(paths.items()):
        low, median, high = np.quantile(np.atleast_2d(runs), [0.1, 0.5, 0.9], axis=0)
        colour = _COLOURS[i % len(_COLOURS)]
        ax.plot(median, color=colour, ls=_DASHES[i % len(_DASHES)], label=_text(name))
        ax.fill_between(range(len(median)), low, high, color=colour, alpha=0.2, lw=0)
    ax.set(xlabel="step", ylabel=_text(label))
    _legend(ax)
    return ax


def stability_region(
    data: xarray.DataArray, *, x: str = "weight", y: str, ax: Axes | None = None
) -> Axes:
    """Draws `linear.stability` over two swept numbers, with a line where it crosses 1.

    Args:
        data: One radius per cell. Cells without one are left blank.
        x: The dimension to run across.
        y: The dimension to run up, such as an error in the model.
        ax: Where to draw.
    """
    radius, _ = _over_seeds(data, y, x)
    if min(radius.shape) < 2:
        raise ValueError(f"A region needs two or more values of both {x} and {y}.")
    ax, grid = _axes(ax), (radius[x].values, radius[y].values, radius.values)
    filled = ax.contourf(*grid, np.linspace(0, 2, 21), cmap="RdBu_r", extend="max")
    bar = ax.figure.colorbar(filled, ax=ax, label="growth of second moments (stable below 1)")
    if radius.min() < 1 < radius.max():
        bar.add_lines(ax.contour(*grid, [1], colors="black"))
    ax.set(xlabel=_title(x), ylabel=_title(y))
    return ax


def _histogram(scores: Any, of: str, ax: Axes | None) -> Axes:
    named = (
        scores
        if isinstance(scores, Mapping) and not isinstance(scores, xarray.Dataset)
        else {"": scores}
    )
    bars = [_shares(score, of) for score in named.values()]
    if not bars or any(labels != bars[0][0] for labels, _, _ in bars):
        raise ValueError(f"A histogram needs one or more scores over the same {of}s.")
    ax = _axes(ax)
    width, places = 0.8 / len(bars), np.arange(len(bars[0][0]))
    for i, (name, (_, mean, error)) in enumerate(zip(named, bars, strict=True)):
        centres = places + (i - (len(bars) - 1) / 2) * width
        colour = _COLOURS[i % len(_COLOURS)]
        ax.bar(centres, mean, width, yerr=error, capsize=2, color=colour, label=_text(name))
    ax.set_xticks(places, [_text(label) for label in bars[0][0]])
    ax.set(xlabel=of, ylabel="share of steps")
    if any(named):
        _legend(ax)
    return ax


def _shares(score: Any, of: str) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The labels, shares and standard errors of the states or the actions."""
    name = f"{of}_share"
    if isinstance(score, Score) and score.error is not None:
        ((_, labels),) = dict(score.axes)[name]
        return (
            list(labels),
            np.asarray(score.measures[name]),
            np.asarray(score.error.measures[name]),
        )
    if not isinstance(score, xarray.Dataset) or name not in score:
        raise ValueError(
            f"A histogram needs a score or a dataset with {name}, but got {score!r:.80}."
        )
    mean, error = _over_seeds(score[name], of, ordered=False)
    if score.sizes.get("seed", 1) == 1 and f"{name}_error" in score:
        error, _ = _over_seeds(score[f"{name}_error"], of, ordered=False)
    return mean[of].values.tolist(), mean.values, error.values


def _over_seeds(
    data: xarray.DataArray, *dimensions: str, ordered: bool = True
) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The mean over seeds and its standard error. A failed run makes its cell NaN."""
    if not isinstance(data, xarray.DataArray) or set(data.dims) - {"seed"} != set(dimensions):
        found = data.dims if isinstance(data, xarray.DataArray) else type(data).__name__
        raise ValueError(
            f"This figure needs one variable with the dimensions {dimensions} and perhaps 'seed', "
            f"but got {found}. Choose one, as in results.state_share.sel(state=...)."
        )
    data = (data if "seed" in data.dims else data.expand_dims("seed")).transpose(
        *dimensions, "seed"
    )
    if ordered:
        data = data.sortby([name for name in dimensions if data[name].dtype.kind in "iuf"])
    mean, seeds = data.mean("seed", skipna=False), data.sizes["seed"]
    spread = ((data - mean) ** 2).sum("seed", skipna=False)
    return mean, (spread / (seeds * (seeds - 1) or np.nan)) ** 0.5


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _legend(ax: Axes) -> None:
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize="small")


def _positions(coordinate: xarray.DataArray) -> np.ndarray:
    return coordinate.values if coordinate.dtype.kind in "iuf" else np.arange(coordinate.size)


def _edges(positions: np.ndarray) -> np.ndarray:
    """The borders of cells, halfway between their positions."""
    halves = np.diff(positions) / 2 if len(positions) > 1 else np.array([0.05])
    return np.r_[positions[0] - halves[0], positions[:-1] + halves, positions[-1] + halves[-1]]


def _even(positions: np.ndarray) -> bool:
    gaps = np.diff(positions)
    return len(gaps) == 0 or bool(gaps.min() > 0.7 * gaps.max())


def _text(label: Any) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return str(label).replace("$", r"\$")


def _title(name: str) -> str:
    return _TITLES.get(name, _text(name))


def _describe(data: xarray.DataArray) -> str:
    chosen = [f"{name} {x.item()}" for name, x in data.coords.items() if x.ndim == 0]
    return _text(", ".join([str(data.name or "value").replace("_", " "), *chosen]))
