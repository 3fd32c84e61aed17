"""The tables of a study's summary, and its verdict."""

import numpy as np
import pandas
import xarray

from dfpd_jax.cli.request import Target
from dfpd_jax.core.display import aligned

BASELINE, GRID_CELL, TUNED = "no discounting", "best grid cell", "tuned"
YARDSTICK = "best on the true model"
CONFIDENCE = 0.95
_MOST_ENDINGS = 6
_ROUNDING = 1e-12


def verdicts(
    paired: pandas.DataFrame,
    settings: list[str],
    target: Target,
    samples: str | None,
    *,
    fixed: bool,
) -> str:
    """Words a table of `compare` that also has a column for each of the `settings`.

    A row without settings is there for comparison, and gets no verdict. `samples` says what the
    means are over, and is None if the scores are exact. `fixed` says that the user chose the
    temperature or the prior.
    """
    asked = "more than noise?" if samples else "more than rounding?"
    headings = *settings, target.title, "paired difference", asked
    rows, helped = [], False
    for name, row in paired.iterrows():
        values = ["" if np.isnan(row[x]) else _setting(row[x]) for x in settings]
        change = verdict = ""
        if name != BASELINE and np.isfinite(row["mean"]):
            change = _with_error(row.difference, row.difference_error, row["mean"], "+")
        if change and any(values):
            better = (row.difference > 0) == target.maximise
            verdict = ("yes, better" if better else "yes, worse") if row.significant else "no"
            helped |= better and row.significant
        rows.append([*values, _with_error(row["mean"], row.error, row["mean"]), change, verdict])
    notes = ["The scores are exact."]
    if samples:
        notes = [
            f"Means and standard errors over {samples}, shared by the rows.",
            f"A difference is more than noise if its {CONFIDENCE:.0%} interval leaves out 0.",
        ]
    finding = "Discounting helped." if helped else "Discounting was not found to help."
    if helped and fixed:
        finding = "Discounting helped at the settings that you fixed. Tuning them may gain more."
    lines = aligned(pandas.DataFrame(rows, paired.index, headings), "setting")
    return "\n".join([*lines, "", finding, *notes])


def endings(comparison: xarray.Dataset, target: Target) -> str:
    """A table of how long the episodes last, and of the terminal states that most of them reach."""
    means = comparison.mean(["seed", "episode"], skipna=False)
    shares = means.ending_share.isel(state=list(target.terminal_states)).to_pandas()
    most = shares.max()
    shown = (most.rank(method="first", ascending=False) <= _MOST_ENDINGS) & (most > 0)
    commonest = shares if len(most) <= _MOST_ENDINGS else shares.loc[:, shown]
    ways = commonest.add_prefix("ends in ")
    if ways.shape[1] < (most > 0).sum():
        ways["ends elsewhere"] = shares.sum(axis=1) - commonest.sum(axis=1)
    ways["cut off"] = (1 - shares.sum(axis=1, skipna=False)).clip(0)
    ways = ways.map("{:.4f}".format)
    ways.insert(0, "steps", means.length.to_pandas().map("{:.2f}".format))
    opening = "The mean length of an episode, and the share of episodes that end in each way:"
    return "\n".join([opening, *aligned(ways, "setting")])


def _setting(value: float) -> str:
    return f"{value:.{7 if 0.999 < value < 1 else 4}g}"


def _with_error(value: float, error: float, size: float, sign: str = "") -> str:
    """A number beside a score of the given `size`, with more decimals if its error needs them."""
    if not np.isfinite(value):
        return "not finite"
    rounding = _ROUNDING * abs(size)
    if error <= rounding:
        return f"{value:{sign}.6g}" if abs(value) > rounding else "0"
    if not 1e-3 <= max(abs(size), error) < 1e6:
        return f"{value:{sign}.3e} +- {error:.1e}"
    digits = next((n for n in range(4, 11) if round(error, n)), 4)
    return f"{value:{sign}.{digits}f} +- {error:.{digits}f}"
