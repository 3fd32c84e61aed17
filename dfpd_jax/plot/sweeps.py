"""Figures of how a score depends on settings, from sweeps and from tuning."""

import numpy as np
import xarray
from matplotlib import patheffects
from matplotlib.axes import Axes

from dfpd_jax.plot.drawing import (
    COLOURS,
    MARKERS,
    WITH_ERROR,
    Style,
    add_legend,
    axes_or_new,
    describe,
    edges,
    is_even,
    label_ticks,
    line_style,
    positions_of,
    print_cells,
    title,
)
from dfpd_jax.plot.summaries import over_seeds
from dfpd_jax.tuning.tuning import Tuned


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

    Returns:
        The axes that were drawn on.
    """
    mean, error = over_seeds(data, y, x)
    ax = axes_or_new(ax)
    across, up = positions_of(mean[x]), positions_of(mean[y])
    mesh = ax.pcolormesh(edges(across), edges(up), mean.values, cmap="cividis")
    known = error.values[np.isfinite(error.values)]
    noise = f"\nmedian standard error {float(f'{np.median(known):.1g}'):g}" if known.any() else ""
    ax.figure.colorbar(mesh, ax=ax, label=describe(data) + noise)
    if is_even(across) and is_even(up):
        low, high = mesh.get_clim()
        digits = 4 if high - low < 0.02 or max(-low, high) >= 100 else 3
        print_cells(ax, mesh, across, up, mean.values, f"#.{digits}g")
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_label_text(title(name))
        if mean[name].dtype.kind not in "iuf":
            label_ticks(ax, axis, list(mean[name].values))
    return ax


def curve(data: xarray.DataArray, *, x: str = "weight", ax: Axes | None = None) -> Axes:
    """Draws a swept measure's mean over seeds against `x`, with a band of one standard error.

    Curves on the same axes differ in colour, dashes and markers, and `ax.legend()` names them.

    Args:
        data: One number per value of `x` and seed, such as `results.cost.sel(forgetting=0.9)`.
        x: The dimension to run across.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    mean, error = over_seeds(data, x)
    ax = axes_or_new(ax)
    earlier, across = len(ax.lines), positions_of(mean[x])
    style: Style = line_style(earlier) | {"marker": MARKERS[earlier % len(MARKERS)], "ms": 3.5}
    ax.plot(across, mean, label=describe(data), **style)
    ax.fill_between(across, mean - error, mean + error, color=style["color"], alpha=0.25, lw=0)
    # What was selected tells curves apart, so it cannot label an axis that they share.
    measure = describe(data.reset_coords(drop=True) if earlier else data)
    ax.set(xlabel=title(x), ylabel=measure + WITH_ERROR * bool((error > 0).any()))
    if mean[x].dtype.kind not in "iuf":
        label_ticks(ax, ax.xaxis, list(mean[x].values))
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

    Returns:
        The axes that were drawn on.
    """
    paths = tuned.paths
    if x == "step":
        paths = paths.drop_vars(x).rename_dims(step="along")
        paths[x] = ("attempt", "along"), np.indices(paths.objective.shape)[1]
    for name in (x, y):
        if name not in paths or paths[name].ndim != 2:
            scalars = [key for key, table in paths.items() if table.ndim == 2]
            raise ValueError(f"{name!r} is not one of the tuned scalars, {scalars}.")
    ax = axes_or_new(ax)

    def outline(width: float) -> list[patheffects.AbstractPathEffect]:
        return [patheffects.withStroke(linewidth=width, foreground="white")]

    style: Style = {"color": COLOURS[5], "marker": "o", "markevery": [0]}
    others = paths.drop_isel(attempt=tuned.winner)
    thin: Style = style | {"color": "black", "lw": 0.7, "ms": 3, "path_effects": outline(1.7)}
    lines = ax.plot(others[x].T, others[y].T, **thin)
    if lines:
        lines[0].set_label("other starts")
    best = paths.isel(attempt=tuned.winner)
    ax.plot(best[x], best[y], lw=1.8, ms=5, path_effects=outline(3.5), label="best start", **style)
    end = float(best[x][-1]), tuned.value if y == "objective" else float(best[y][-1])
    if y == "objective" and tuned.error:
        ax.errorbar(*end, tuned.error, color="black", capsize=4, zorder=5)
    ax.plot(*end, "*", label="tuned", ms=16, color=COLOURS[5], mec="white", zorder=4)
    ax.set(xlabel=title(x), ylabel=ax.get_ylabel() or title(y))
    add_legend(ax, ax.get_legend_handles_labels()[0])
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

    Returns:
        The axes that were drawn on.
    """
    radius, _ = over_seeds(data, y, x)
    if min(radius.shape) < 2:
        raise ValueError(f"A region needs two or more values of both {x} and {y}.")
    ax, grid = axes_or_new(ax), (radius[x].values, radius[y].values, radius.values)
    filled = ax.contourf(*grid, np.linspace(0, 2, 21), cmap="RdBu_r", extend="max")
    label = "growth of second moments\nstable below 1"
    bar = ax.figure.colorbar(filled, ax=ax, label=label, ticks=np.linspace(0, 2, 5))
    if radius.min() < 1 < radius.max():
        bar.add_lines(ax.contour(*grid, [1], colors="black"))
    ax.set(xlabel=title(x), ylabel=title(y))
    return ax
