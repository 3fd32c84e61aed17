"""What every study shares: its arguments, its tables and its files.

A study is a function of `quick` that returns tables and figures, both by name. A table has a line
for each number: its "case", "measure" and "quantity", its "value" and standard "error", and the
"setting" that was chosen, if any was.
"""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas

COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
MARKERS = "osD^"
LAMBDA = "\N{GREEK SMALL LETTER LAMDA}"


def main(study, arguments=None):
    """Runs a study in float64, prints and saves what it gives, and returns its tables."""
    parser = argparse.ArgumentParser(description=study.__doc__)
    parser.add_argument("--quick", action="store_true", help="use tiny sizes, to check the code")
    parser.add_argument("--out", type=Path, default="results/studies", metavar="DIR")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_enable_x64", True)
    lines, figures = study(options.quick)
    tables = {name: pandas.DataFrame(x) for name, x in lines.items()}
    for name, table in tables.items():
        table.to_csv(options.out / f"{name}.csv", index=False)
        print(f"{name}\n\n{markdown(table)}\n")
    for name, figure in figures.items():
        figure.savefig(options.out / f"{name}.png", dpi=100)
        plt.close(figure)
    return tables


def line(case, measure, quantity, value, error=np.nan, setting=""):
    """One line of a table. An exact value has no error."""
    labels = {"case": case, "measure": measure, "quantity": quantity}
    return labels | {"value": float(value), "error": float(error), "setting": setting}


def estimate(samples):
    """The mean and its standard error along the last axis. Differences give a paired error."""
    samples = np.asarray(samples, float)
    return samples.mean(-1), samples.std(-1, ddof=1) / np.sqrt(samples.shape[-1])


def markdown(table):
    """A row for each case and measure, and a column for each quantity."""

    def text(x):
        if np.isnan(x.error) or x.value == x.error == 0:
            return f"{x.value:.4g}"
        digits = 4 if x.error < 0.00095 else 3 if x.error < 0.0195 else 2
        return f"{x.value:z.{digits}f} ± {max(x.error, 1e-4):.{digits}f}"

    columns = table.quantity.unique()
    rows = [["Case", "Measure", *columns], ["---"] * (2 + len(columns))]
    for labels, group in table.groupby(["case", "measure"], sort=False):
        cells = {x.quantity: text(x) for x in group.itertuples()}
        rows.append([*labels, *(cells.get(name, "") for name in columns)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_intervals(ax, table, quantities, label):
    """Draws some quantities of one measure by case, with bars of two standard errors."""
    cases = list(table.case.unique())
    for i, name in enumerate(quantities):
        part = table[table.quantity == name]
        heights = part.case.map(cases.index) + 0.7 * ((i + 0.5) / len(quantities) - 0.5)
        style = {"fmt": MARKERS[i], "color": COLOURS[i], "ms": 5, "capsize": 2}
        ax.errorbar(part.value, heights, xerr=2 * part.error, label=name, **style)
    ax.set_yticks(range(len(cases)), cases)
    ax.set_yticks(np.arange(1, len(cases)) - 0.5, minor=True)
    ax.grid(axis="y", which="minor", color="0.9")
    ax.set(ylim=(len(cases) - 0.5, -0.5), xlabel=f"{label}\n(bars: 2 standard errors)")


def gains_figure(lines, quantities):
    """A panel of gains for each measure."""
    table = pandas.DataFrame(lines)
    size = 10, 1.6 + 0.5 * table.case.nunique()
    figure, axes = plt.subplots(1, 2, sharey=True, figsize=size, layout="constrained")
    for ax, (measure, part) in zip(axes, table.groupby("measure", sort=False), strict=True):
        ax.axvline(0, color="0.4", lw=0.8)
        draw_intervals(ax, part, quantities, f"gain in {measure}")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
