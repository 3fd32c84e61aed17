"""Axes, styles, ticks and labels that the figures share."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import QuadMesh
from matplotlib.container import BarContainer

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
_DASHES = "-", "--", ":", "-."
MARKERS = "o", "s", "^", "D", "v"
HATCHES = "", "///", "...", "xxx", "---"
_TITLES = {"weight": "weight w", "forgetting": "forgetting factor \N{GREEK SMALL LETTER LAMDA}"}
WITH_ERROR = "\n\N{PLUS-MINUS SIGN} standard error"
# In points: the room that a character and a line of a tick label take.
_CHARACTER, _LINE = 6.0, 10.0
MANY = 20

type Style = dict[str, Any]
"""Keywords for matplotlib, each of its own type."""


def axes_or_new(ax: Axes | None) -> Axes:
    """`ax`, or the axes of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def line_style(number: int) -> Style:
    """A line's colour, and dashes that tell it apart without colour."""
    return {"color": COLOURS[number % len(COLOURS)], "ls": _DASHES[number % len(_DASHES)]}


def add_legend(ax: Axes, keys: Sequence[Artist | BarContainer]) -> None:
    """A legend above the axes."""
    style: Style = {"frameon": False, "fontsize": "small", "columnspacing": 1}
    legend = ax.legend(
        keys, [" "] * len(keys), loc="lower left", bbox_to_anchor=(0, 1), ncols=3, **style
    )
    # Matplotlib would leave out a name that starts with an underscore.
    for text, key in zip(legend.get_texts(), keys, strict=True):
        text.set_text(str(key.get_label()))


def _room(ax: Axes) -> tuple[float, float]:
    """The width and the height of the axes in points, before the layout adjusts them."""
    return ax.bbox.width * 72 / ax.figure.dpi, ax.bbox.height * 72 / ax.figure.dpi


def label_ticks(ax: Axes, axis: Axis, labels: Sequence[object]) -> None:
    """Labels the positions 0, 1 and so on, turning and thinning labels that would collide."""
    room = _room(ax)[axis is ax.yaxis]
    # A number that is left out can be inferred, so numbers are thinned sooner than names.
    each = _LINE * (4 if isinstance(labels[-1], int) and len(labels) > MANY else 1)
    places = range(0, len(labels), int(np.ceil(len(labels) * each / room)))
    texts = [as_text(labels[i]) for i in places]
    axis.set_ticks(places, texts)
    if axis is ax.xaxis and max(map(len, texts)) * _CHARACTER * len(texts) > room:
        axis.set_tick_params(labelrotation=90)


def print_cells(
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


def positions_of(coordinate: xarray.DataArray) -> np.ndarray:
    """Where values lie along an axis: numbers at their size, and others in turn."""
    return coordinate.values if coordinate.dtype.kind in "iuf" else np.arange(coordinate.size)


def edges(positions: np.ndarray) -> np.ndarray:
    """The borders of cells, halfway between their positions. An end cell is not stretched far."""
    halves = np.diff(positions) / 2 if len(positions) > 1 else np.array([0.05])
    first, last = np.minimum(halves[[0, -1]], np.median(halves))
    return np.r_[positions[0] - first, positions[:-1] + halves, positions[-1] + last]


def is_even(positions: np.ndarray) -> bool:
    """Whether the positions are about evenly spaced."""
    gaps = np.diff(positions)
    return len(gaps) == 0 or bool(gaps.min() > 0.7 * gaps.max())


def as_text(label: object) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return str(label).replace("$", r"\$")


def title(name: str) -> str:
    """The label for a parameter's axis."""
    return _TITLES.get(name, as_text(name))


def describe(data: xarray.DataArray) -> str:
    """A variable's name, and what was selected from it."""
    values = {name: x.item() for name, x in data.coords.items() if x.ndim == 0}
    chosen = [f"{name} {x:{'g' if isinstance(x, float) else ''}}" for name, x in values.items()]
    return as_text(", ".join([str(data.name or "value").replace("_", " "), *chosen]))
