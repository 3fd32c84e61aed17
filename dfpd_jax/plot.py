"""Figures from results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas
import xarray
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import QuadMesh
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from dfpd_jax.core.checks import as_labels
from dfpd_jax.loop.scores import Score
from dfpd_jax.search.tuning import Tuned

__all__ = [
    "action_histogram",
    "curve",
    "heat_map",
    "learning_curve",
    "rule_map",
    "stability_region",
    "state_histogram",
    "trajectories",
    "tuning_path",
]

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
_DASHES = "-", "--", ":", "-."
_MARKERS = "o", "s", "^", "D", "v"
_HATCHES = "", "///", "...", "xxx", "---"
_TITLES = {"weight": "weight w", "forgetting": "forgetting factor \N{GREEK SMALL LETTER LAMDA}"}
_WITH_ERROR = "\n\N{PLUS-MINUS SIGN} standard error"
# In points: the room that a character and a line of a tick label take.
_CHARACTER, _LINE = 6.0, 10.0
_MANY = 20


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
    noise = f"\nmedian standard error {float(f'{np.median(known):.1g}'):g}" if known.any() else ""
    ax.figure.colorbar(mesh, ax=ax, label=_describe(data) + noise)
    if _even(across) and _even(up):
        low, high = mesh.get_clim()
        digits = 4 if high - low < 0.02 or max(-low, high) >= 100 else 3
        _print_cells(ax, mesh, across, up, mean.values, f"#.{digits}g")
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_label_text(_title(name))
        if mean[name].dtype.kind not in "iuf":
            _label_ticks(ax, axis, list(mean[name].values))
    return ax


def rule_map(rule: Any, *, states: Any = None, actions: Any = None, ax: Axes | None = None) -> Axes:
    """Draws the probability of each action in each state.

    Args:
        rule: `[S, A]`, such as `plan.rule_at(0)`, or a labelled table such as `advice.rule`.
        states: The `S` labels of the states. By default the table's own, or their numbers.
        actions: Likewise for the actions.
        ax: Where to draw.
    """
    if np.ndim(rule) != 2 or 0 in np.shape(rule):
        raise ValueError(
            f"rule must be one table [state, action], but has shape {np.shape(rule)}. For a plan, "
            "pass plan.rule_at(t)."
        )
    table = rule if isinstance(rule, pandas.DataFrame) else pandas.DataFrame(np.asarray(rule))
    rows = as_labels("states", states, table.shape[0]) or list(table.index)
    columns = as_labels("actions", actions, table.shape[1]) or list(table.columns)
    ax, values = _axes(ax), table.to_numpy(float)
    across, up = np.arange(len(columns)), np.arange(len(rows))
    mesh = ax.pcolormesh(_edges(across), _edges(up), values, cmap="cividis", vmin=0, vmax=1)
    ax.figure.colorbar(mesh, ax=ax, label="probability of the action")
    _print_cells(ax, mesh, across, up, values, ".2f")
    _label_ticks(ax, ax.xaxis, columns)
    _label_ticks(ax, ax.yaxis, rows)
    ax.set(xlabel="action", ylabel="state")
    ax.yaxis.set_inverted(True)
    return ax


def curve(data: xarray.DataArray, *, x: str = "weight", ax: Axes | None = None) -> Axes:
    """Draws a swept measure's mean over seeds against `x`, with a band of one standard error.

    Curves on the same axes differ in colour, dashes and markers, and `ax.legend()` names them.

    Args:
        data: One number per value of `x` and seed, such as `results.cost.sel(forgetting=0.9)`.
        x: The dimension to run across.
        ax: Where to draw.
    """
    mean, error = _over_seeds(data, x)
    ax = _axes(ax)
    earlier, across = len(ax.lines), _positions(mean[x])
    style: dict[str, Any] = _style(earlier) | {
        "marker": _MARKERS[earlier % len(_MARKERS)],
        "ms": 3.5,
    }
    ax.plot(across, mean, label=_describe(data), **style)
    ax.fill_between(across, mean - error, mean + error, color=style["color"], alpha=0.25, lw=0)
    # What was selected tells curves apart, so it cannot label an axis that they share.
    measure = _describe(data.reset_coords(drop=True) if earlier else data)
    ax.set(xlabel=_title(x), ylabel=measure + _WITH_ERROR * bool((error > 0).any()))
    if mean[x].dtype.kind not in "iuf":
        _label_ticks(ax, ax.xaxis, list(mean[x].values))
    return ax


def learning_curve(
    scores: Any, *, measure: str = "cost", state: Any = None, ax: Axes | None = None
) -> Axes:
    """Draws a measure by step or by episode, with a band of one standard error.

    Args:
        scores: A score with `per_step` or `episodes`, one cell of a sweep's results, or a dict of
            either by name.
        measure: The measure's name.
        state: For a measure over the states, such as "ending_share", the label of the one to draw.
        ax: Where to draw.
    """
    named = _by_name(scores)
    chosen = {} if state is None else {"state": state}
    curves = [_summarised(score, measure, chosen) for score in named.values()]
    if {mean.dims for mean, _ in curves} not in ({("step",)}, {("episode",)}):
        raise ValueError(
            f"A learning curve needs {measure} by step or by episode alone, but it has the axes "
            f"{[mean.dims for mean, _ in curves]}. Score with per_step= or episodes=, and choose "
            "one state, or one cell of a sweep."
        )
    ax, keys = _axes(ax), list[Any]()
    for name, (mean, error) in zip(named, curves, strict=True):
        style = _style(len(ax.lines))
        style.update(marker="o" if len(mean) <= _MANY else "", ms=3.5)
        times = mean[mean.dims[0]]
        keys += ax.plot(times, mean, label=_text(name), **style)
        ax.fill_between(times, mean - error, mean + error, color=style["color"], alpha=0.25, lw=0)
    noisy = any((error > 0).any() for _, error in curves)
    ax.set(xlabel=times.name, ylabel=_describe(mean) + _WITH_ERROR * noisy)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if list(named) != [""]:
        _legend(ax, keys)
    return ax


def tuning_path(
    tuned: Tuned, *, x: str = "forgetting", y: str = "weight", ax: Axes | None = None
) -> Axes:
    """Draws the path from each start, the winner's in bold. Give it a heat map's axes to overlay.

    Args:
        tuned: The result of `tune`.
        x: The scalar parameter to run across, or "step".
        y: The one to run up, or "objective". The star then has `tuned.value` and its error.
        ax: Where to draw.
    """
    paths = tuned.paths
    if x == "step":
        paths = paths.drop_vars(x).rename_dims(step="along")
        paths[x] = ("attempt", "along"), np.indices(paths.objective.shape)[1]
    for name in (x, y):
        if name not in paths or paths[name].ndim != 2:
            scalars = [key for key, table in paths.items() if table.ndim == 2]
            raise ValueError(f"{name!r} is not one of the tuned scalars, {scalars}.")
    ax = _axes(ax)

    def outline(width: float) -> list[Any]:
        return [patheffects.withStroke(linewidth=width, foreground="white")]

    style: dict[str, Any] = {"color": _COLOURS[5], "marker": "o", "markevery": [0]}
    others = paths.drop_isel(attempt=tuned.winner)
    thin: dict[str, Any] = style | {
        "color": "black",
        "lw": 0.7,
        "ms": 3,
        "path_effects": outline(1.7),
    }
    lines = ax.plot(others[x].T, others[y].T, **thin)
    if lines:
        lines[0].set_label("other starts")
    best = paths.isel(attempt=tuned.winner)
    ax.plot(best[x], best[y], lw=1.8, ms=5, path_effects=outline(3.5), label="best start", **style)
    end = float(best[x][-1]), tuned.value if y == "objective" else float(best[y][-1])
    if y == "objective" and tuned.error:
        ax.errorbar(*end, tuned.error, color="black", capsize=4, zorder=5)
    star: dict[str, Any] = {"ms": 16, "color": _COLOURS[5], "mec": "white", "zorder": 4}
    ax.plot(*end, "*", label="tuned", **star)
    ax.set(xlabel=_title(x), ylabel=ax.get_ylabel() or _title(y))
    _legend(ax, ax.get_legend_handles_labels()[0])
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
    ax, keys = _axes(ax), list[Any]()
    for i, (name, runs) in enumerate(paths.items()):
        low, median, high = np.quantile(np.atleast_2d(runs), [0.1, 0.5, 0.9], axis=0)
        keys += ax.plot(median, label=_text(name), **_style(i))
        ax.fill_between(range(len(median)), low, high, color=keys[-1].get_color(), alpha=0.2, lw=0)
    if any(len(np.atleast_2d(runs)) > 1 for runs in paths.values()):
        keys.append(Patch(color="grey", alpha=0.3, lw=0, label="80% of runs"))
    ax.set(xlabel="step", ylabel=_text(label))
    _legend(ax, keys)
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
    label = "growth of second moments\nstable below 1"
    bar = ax.figure.colorbar(filled, ax=ax, label=label, ticks=np.linspace(0, 2, 5))
    if radius.min() < 1 < radius.max():
        bar.add_lines(ax.contour(*grid, [1], colors="black"))
    ax.set(xlabel=_title(x), ylabel=_title(y))
    return ax


def _histogram(scores: Any, of: str, ax: Axes | None) -> Axes:
    named = _by_name(scores)
    bars = [_shares(score, of) for score in named.values()]
    if not bars or any(labels != bars[0][0] for labels, _, _ in bars):
        raise ValueError(f"A histogram needs one or more scores over the same {of}s.")
    ax, keys = _axes(ax), []
    width, places = 0.8 / len(bars), np.arange(len(bars[0][0]))
    for i, (name, (_, mean, error)) in enumerate(zip(named, bars, strict=True)):
        centres = places + (i - (len(bars) - 1) / 2) * width
        style: dict[str, Any] = {"color": _style(i)["color"], "hatch": _HATCHES[i % len(_HATCHES)]}
        if np.any(error > 0):
            style |= {"yerr": error, "capsize": 2 * (len(places) <= _MANY)}
        keys.append(ax.bar(centres, mean, width, ec="white", lw=0, label=_text(name), **style))
    _label_ticks(ax, ax.xaxis, bars[0][0])
    noisy = any(np.any(error > 0) for _, _, error in bars)
    ax.set(xlabel=of, ylabel="share of steps" + _WITH_ERROR * noisy)
    if list(named) != [""]:
        _legend(ax, keys)
    return ax


def _shares(score: Any, of: str) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The labels, shares and standard errors of the states or the actions."""
    mean, error = _summarised(score, f"{of}_share", {})
    if mean.dims != (of,):
        raise ValueError(
            f"A histogram needs one share for each {of}, but these have the dimensions "
            f"{mean.dims}. Choose one cell, or score without per_step and episodes."
        )
    return mean[of].values.tolist(), mean.values, error.values


def _by_name(scores: Any) -> Mapping[Any, Any]:
    several = isinstance(scores, Mapping) and not isinstance(scores, xarray.Dataset)
    return scores if several else {"": scores}


def _summarised(
    score: Any, name: str, chosen: Mapping[str, Any]
) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The mean and the standard error of a measure of a score or a dataset, at `chosen` labels."""
    if isinstance(score, Score) and score.error is not None and name in score.measures:
        if np.ndim(score.converged):
            raise ValueError("This is a batch of scores. Pass a dict of single ones.")
        axes = [(axis, list(labels)) for axis, labels in dict(score.axes).get(name, ())] or None
        mean, error = (
            xarray.DataArray(np.asarray(x.measures[name]), axes, name=name)
            for x in (score, score.error)
        )
    elif isinstance(score, xarray.Dataset) and name in score:
        dims = [str(axis) for axis in score[name].dims if axis != "seed"]
        mean, error = _over_seeds(score[name], *dims, ordered=False)
        if score.sizes.get("seed", 1) == 1 and f"{name}_error" in score:
            error, _ = _over_seeds(score[f"{name}_error"], *dims, ordered=False)
    else:
        raise ValueError(
            f"This figure needs a score or a dataset with {name}, but this "
            f"{type(score).__name__} has none."
        )
    for axis, label in chosen.items():
        if axis not in mean.dims or label not in mean[axis].values.tolist():
            raise ValueError(f"{name} has no {axis} called {label!r}.")
    return mean.sel(chosen), error.sel(chosen)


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


def _style(number: int) -> dict[str, Any]:
    """A line's colour, and dashes that tell it apart without colour."""
    return {"color": _COLOURS[number % len(_COLOURS)], "ls": _DASHES[number % len(_DASHES)]}


def _legend(ax: Axes, keys: Sequence[Any]) -> None:
    """A legend above the axes."""
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1}
    legend = ax.legend(
        keys, [" "] * len(keys), loc="lower left", bbox_to_anchor=(0, 1), ncols=3, **style
    )
    # Matplotlib would leave out a name that starts with an underscore.
    for text, key in zip(legend.get_texts(), keys, strict=True):
        text.set_text(key.get_label())


def _room(ax: Axes) -> tuple[float, float]:
    """The width and the height of the axes in points, before the layout adjusts them."""
    return ax.bbox.width * 72 / ax.figure.dpi, ax.bbox.height * 72 / ax.figure.dpi


def _label_ticks(ax: Axes, axis: Axis, labels: Sequence[Any]) -> None:
    """Labels the positions 0, 1 and so on, turning and thinning labels that would collide."""
    room = _room(ax)[axis is ax.yaxis]
    # A number that is left out can be inferred, so numbers are thinned sooner than names.
    each = _LINE * (4 if isinstance(labels[-1], int) and len(labels) > _MANY else 1)
    places = range(0, len(labels), int(np.ceil(len(labels) * each / room)))
    texts = [_text(labels[i]) for i in places]
    axis.set_ticks(places, texts)
    if axis is ax.xaxis and max(map(len, texts)) * _CHARACTER * len(texts) > room:
        axis.set_tick_params(labelrotation=90)


def _print_cells(
    ax: Axes, mesh: QuadMesh, across: np.ndarray, up: np.ndarray, values: np.ndarray, form: str
) -> None:
    """Writes each finite value in its cell, if there is room for all."""
    (width, height), size = _room(ax), 7
    if len(up) * 1.5 * size > height or len(across) * 2 * size > width:
        return
    finite = np.argwhere(np.isfinite(values))
    texts = [format(values[i, j], form).removesuffix(".") for i, j in finite]
    if max(map(len, texts), default=0) * 0.6 * size * len(across) > width:
        return
    for (i, j), text in zip(finite, texts, strict=True):
        colour = "white" if values[i, j] < np.mean(mesh.get_clim()) else "black"
        ax.text(across[j], up[i], text, ha="center", va="center", size=size, color=colour)


def _positions(coordinate: xarray.DataArray) -> np.ndarray:
    return coordinate.values if coordinate.dtype.kind in "iuf" else np.arange(coordinate.size)


def _edges(positions: np.ndarray) -> np.ndarray:
    """The borders of cells, halfway between their positions. An end cell is not stretched far."""
    halves = np.diff(positions) / 2 if len(positions) > 1 else np.array([0.05])
    first, last = np.minimum(halves[[0, -1]], np.median(halves))
    return np.r_[positions[0] - first, positions[:-1] + halves, positions[-1] + last]


def _even(positions: np.ndarray) -> bool:
    gaps = np.diff(positions)
    return len(gaps) == 0 or bool(gaps.min() > 0.7 * gaps.max())


def _text(label: Any) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return str(label).replace("$", r"\$")


def _title(name: str) -> str:
    return _TITLES.get(name, _text(name))


def _describe(data: xarray.DataArray) -> str:
    values = {name: x.item() for name, x in data.coords.items() if x.ndim == 0}
    chosen = [f"{name} {x:{'g' if isinstance(x, float) else ''}}" for name, x in values.items()]
    return _text(", ".join([str(data.name or "value").replace("_", " "), *chosen]))
