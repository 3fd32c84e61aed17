"""Figures of what agents do: their rules, their scores and their runs."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas
import xarray
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import as_labels
from dfpd_jax.plot.drawing import (
    HATCHES,
    MANY,
    WITH_ERROR,
    Style,
    add_legend,
    as_text,
    axes_or_new,
    describe,
    edges,
    label_ticks,
    line_style,
    print_cells,
)
from dfpd_jax.plot.summaries import Scored, Scores, by_name, over_seeds, summarised

type _Curve = tuple[xarray.DataArray, xarray.DataArray]


def state_histogram(scores: Scores, *, ax: Axes | None = None) -> Axes:
    """Draws the share of each state, with bars of one standard error.

    Args:
        scores: A score, one cell of a sweep's results, or a dict of either by name.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    return _histogram(scores, "state", ax)


def action_histogram(scores: Scores, *, ax: Axes | None = None) -> Axes:
    """Draws the share of each action, with bars of one standard error.

    Args:
        scores: A score, one cell of a sweep's results, or a dict of either by name.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    return _histogram(scores, "action", ax)


def rule_map(
    rule: Table,
    *,
    states: Sequence[object] | None = None,
    actions: Sequence[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the probability of each action in each state.

    Args:
        rule: `[S, A]`, such as `plan.rule_at(0)`, or a labelled table such as `advice.rule`.
        states: The `S` labels of the states. By default the table's own, or their numbers.
        actions: Likewise for the actions.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    if np.ndim(rule) != 2 or 0 in np.shape(rule):
        raise ValueError(
            f"rule must be one table [state, action], but has shape {np.shape(rule)}. For a plan, "
            "pass plan.rule_at(t)."
        )
    table = rule if isinstance(rule, pandas.DataFrame) else pandas.DataFrame(np.asarray(rule))
    rows = as_labels("states", states, table.shape[0]) or list(table.index)
    columns = as_labels("actions", actions, table.shape[1]) or list(table.columns)
    ax, values = axes_or_new(ax), table.to_numpy(float)
    across, up = np.arange(len(columns)), np.arange(len(rows))
    mesh = ax.pcolormesh(edges(across), edges(up), values, cmap="cividis", vmin=0, vmax=1)
    ax.figure.colorbar(mesh, ax=ax, label="probability of the action")
    print_cells(ax, mesh, across, up, values, ".2f")
    label_ticks(ax, ax.xaxis, columns)
    label_ticks(ax, ax.yaxis, rows)
    ax.set(xlabel="action", ylabel="state")
    ax.yaxis.set_inverted(True)
    return ax


def learning_curve(
    scores: Scores, *, measure: str = "cost", state: object = None, ax: Axes | None = None
) -> Axes:
    """Draws a measure by step or by episode, with a band of one standard error.

    Args:
        scores: A score with `per_step` or `episodes`, one cell of a sweep's results, or a dict of
            either by name.
        measure: The measure's name.
        state: For a measure over the states, such as "ending_share", the label of the one to draw.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    return _draw_curves(_curves(scores, measure, {} if state is None else {"state": state}), ax)


def regret(
    scores: Scores, best: float, *, measure: str = "stage_cost", ax: Axes | None = None
) -> Axes:
    """Draws how much more an agent has paid so far than the best rule would have.

    The curve flattens once the agent has learnt. A sweep's cell with several seeds gets a band of
    one standard error. A score gets none, since its steps' errors do not add up.

    Args:
        scores: A score with `per_step` or `episodes`, one cell of a sweep's results, or a dict of
            either by name.
        best: The best rule's cost for a step or an episode, such as a stationary plan's `gain`.
        measure: The cost's name.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    if np.ndim(best) or not np.isfinite(best):
        raise ValueError(f"best must be one finite number, but is {best!r:.80}.")
    curves = {}
    for name, (mean, _) in _curves(scores, measure, {}).items():
        score, axis = by_name(scores)[name], str(mean.dims[0])
        runs = score[measure] if isinstance(score, xarray.Dataset) else mean
        total, error = over_seeds((runs - float(best)).cumsum(axis, skipna=False), axis)
        curves[name] = total.rename(f"regret in {measure}"), error.fillna(0)
    return _draw_curves(curves, ax)


def _curves(scores: Scores, measure: str, chosen: Mapping[str, object]) -> dict[str, _Curve]:
    curves = {name: summarised(x, measure, chosen) for name, x in by_name(scores).items()}
    if (axes := {mean.dims for mean, _ in curves.values()}) not in ({("step",)}, {("episode",)}):
        raise ValueError(
            f"A learning curve needs {measure} by step or by episode alone, but it has the axes "
            f"{list(axes)}. Score with per_step= or episodes=, and choose one state, or one "
            "cell of a sweep."
        )
    return curves


def _draw_curves(curves: dict[str, _Curve], ax: Axes | None) -> Axes:
    ax, keys = axes_or_new(ax), list[Artist]()
    for name, (mean, error) in curves.items():
        style = line_style(len(ax.lines))
        style.update(marker="o" if len(mean) <= MANY else "", ms=3.5)
        times = mean[mean.dims[0]]
        keys += ax.plot(times, mean, label=as_text(name), **style)
        ax.fill_between(times, mean - error, mean + error, color=style["color"], alpha=0.25, lw=0)
    noisy = any((error > 0).any() for _, error in curves.values())
    ax.set(xlabel=times.name, ylabel=describe(mean) + WITH_ERROR * noisy)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if list(curves) != [""]:
        add_legend(ax, keys)
    return ax


def trajectories(
    paths: Mapping[str, Table], *, label: str = "state", ax: Axes | None = None
) -> Axes:
    """Draws one variable over time: each agent's median, and a band that holds 80% of its runs.

    Args:
        paths: By the agent's name, one run `[T]` or several `[R, T]`, such as `run.states[..., 0]`.
        label: The variable's name.
        ax: Where to draw.

    Returns:
        The axes that were drawn on.
    """
    if not isinstance(paths, Mapping) or any(np.ndim(x) not in (1, 2) for x in paths.values()):
        raise ValueError("paths must map names to arrays [step] or [run, step] of one variable.")
    ax, keys = axes_or_new(ax), list[Artist]()
    for i, (name, runs) in enumerate(paths.items()):
        low, median, high = np.quantile(np.atleast_2d(runs), [0.1, 0.5, 0.9], axis=0)
        style = line_style(i)
        keys += ax.plot(median, label=as_text(name), **style)
        ax.fill_between(range(len(median)), low, high, color=style["color"], alpha=0.2, lw=0)
    if any(len(np.atleast_2d(runs)) > 1 for runs in paths.values()):
        keys.append(Patch(color="grey", alpha=0.3, lw=0, label="80% of runs"))
    ax.set(xlabel="step", ylabel=as_text(label))
    add_legend(ax, keys)
    return ax


def _histogram(scores: Scores, of: str, ax: Axes | None) -> Axes:
    named = by_name(scores)
    bars = [_shares(score, of) for score in named.values()]
    if not bars or any(labels != bars[0][0] for labels, _, _ in bars):
        raise ValueError(f"A histogram needs one or more scores over the same {of}s.")
    ax, keys = axes_or_new(ax), []
    width, places = 0.8 / len(bars), np.arange(len(bars[0][0]))
    for i, (name, (_, mean, error)) in enumerate(zip(named, bars, strict=True)):
        centres = places + (i - (len(bars) - 1) / 2) * width
        style: Style = {"color": line_style(i)["color"], "hatch": HATCHES[i % len(HATCHES)]}
        if np.any(error > 0):
            style |= {"yerr": error, "capsize": 2 * (len(places) <= MANY)}
        keys.append(ax.bar(centres, mean, width, ec="white", lw=0, label=as_text(name), **style))
    label_ticks(ax, ax.xaxis, bars[0][0])
    noisy = any(np.any(error > 0) for _, _, error in bars)
    ax.set(xlabel=of, ylabel="share of steps" + WITH_ERROR * noisy)
    if list(named) != [""]:
        add_legend(ax, keys)
    return ax


def _shares(score: Scored, of: str) -> tuple[list[object], np.ndarray, np.ndarray]:
    """The labels, shares and standard errors of the states or the actions."""
    mean, error = summarised(score, f"{of}_share", {})
    if mean.dims != (of,):
        raise ValueError(
            f"A histogram needs one share for each {of}, but these have the dimensions "
            f"{mean.dims}. Choose one cell, or score without per_step and episodes."
        )
    return mean[of].values.tolist(), mean.values, error.values
