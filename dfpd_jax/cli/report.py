"""Writing a study's results, figures and table, without losing earlier ones."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas
import xarray
from matplotlib.figure import Figure

from dfpd_jax import __version__
from dfpd_jax.cli.request import Request, Target

SUMMARY = "summary.txt"
_SHARED_FILES = "sweep.nc", "tuning.nc", "comparison.nc", "sweep.png", SUMMARY
PROBLEM_FILES = *_SHARED_FILES, "histograms.png"
PLANT_FILES = *_SHARED_FILES, "stability.nc", "stability.png", "trajectories.png"
LOG_FILES = "advice.nc", "sweep.png", "rule.csv", "visits.csv", SUMMARY
BASELINE, GRID_CELL, TUNED = "no discounting", "best grid cell", "tuned"
YARDSTICK = "best on the true model"
CONFIDENCE = 0.95
_MOST_ENDINGS = 6
_ROUNDING = 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What a study has to write.

    Attributes:
        files: A dataset, a figure, a data frame or text, by the name of its file.
        settings: The attributes of each dataset.
    """

    files: dict[str, Any]
    settings: dict[str, Any]


def check_folder(request: Request, names: Collection[str]) -> None:
    """Makes sure, before any work is done, that the files `names` can be written."""
    folder = request.out
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but --out must be a folder.")
    known = dict.fromkeys(PROBLEM_FILES + PLANT_FILES + LOG_FILES)
    taken = [name for name in known if (folder / name).exists()]
    if any((folder / name).resolve() == Path(request.source).resolve() for name in names):
        raise ValueError(f"The results would replace {request.source}. Choose another --out.")
    # A figure or a table with no results beside it is the user's own.
    foreign = [name for name in taken if name not in names and not name.endswith(".csv")]
    if foreign and any(name.endswith(".nc") for name in taken):
        raise ValueError(
            f"{folder} holds {', '.join(foreign)} from another kind of study. Choose another --out."
        )
    if (taken := [name for name in taken if name in names]) and not request.overwrite:
        raise ValueError(
            f"{folder} already holds {', '.join(taken)}. Choose another --out, or pass --overwrite."
        )
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    tempfile.TemporaryFile(dir=nearest).close()


def write(request: Request, report: Report) -> None:
    """Writes all the files aside first, so that a failure leaves earlier results as they were."""
    attributes = report.settings | {
        "key": request.key,
        "options": json.dumps(request.given, ensure_ascii=False),
        "dfpd_version": __version__,
        "jax_version": jax.__version__,
    }
    request.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=request.out, prefix=".partial-") as temporary:
        aside = Path(temporary)
        try:
            for name, content in report.files.items():
                _save(content, aside / name, attributes)
        except OSError as error:
            raise OSError(
                f"The results cannot be written to {request.out}, which is left as it was: {error}"
            ) from None
        check_folder(request, report.files)  # Another study may have finished meanwhile.
        for name in report.files:
            (aside / name).replace(request.out / name)


def _save(content: Any, path: Path, attributes: dict[str, Any]) -> None:
    if isinstance(content, xarray.Dataset):
        # HDF5 crashes the process if a write fails, so it is kept away from the disk.
        path.write_bytes(content.assign_attrs(attributes).to_netcdf(engine="h5netcdf"))
    elif isinstance(content, Figure):
        content.savefig(path, dpi=150)
    elif isinstance(content, pandas.DataFrame):
        # Excel takes a file for UTF-8 only if it has a byte-order mark.
        content.rename(index=_inert, columns=_inert).to_csv(path, encoding="utf-8-sig")
    else:
        path.write_text(content + "\n", encoding="utf-8")


def _inert(label: str) -> str:
    """A label that a spreadsheet will not run as a formula, whichever separator it splits at."""
    if re.fullmatch(r"[+-]?\d+(\.\d+)?", label):
        return label
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", label)


def table(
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
    rows = [["setting", *settings, target.title, "paired difference", asked]]
    helped = False
    for name, row in paired.iterrows():
        values = ["" if np.isnan(row[x]) else _setting(row[x]) for x in settings]
        change = verdict = ""
        if name != BASELINE and np.isfinite(row["mean"]):
            change = _with_error(row.difference, row.difference_error, row["mean"], "+")
        if change and any(values):
            better = (row.difference > 0) == target.maximise
            verdict = ("yes, better" if better else "yes, worse") if row.significant else "no"
            helped |= better and row.significant
        rows.append(
            [name, *values, _with_error(row["mean"], row.error, row["mean"]), change, verdict]
        )
    notes = ["The scores are exact."]
    if samples:
        notes = [
            f"Means and standard errors over {samples}, shared by the rows.",
            f"A difference is more than noise if its {CONFIDENCE:.0%} interval leaves out 0.",
        ]
    finding = "Discounting helped." if helped else "Discounting was not found to help."
    if helped and fixed:
        finding = "Discounting helped at the settings that you fixed. Tuning them may gain more."
    return "\n".join([_aligned(rows), "", finding, *notes])


def endings(comparison: xarray.Dataset, target: Target) -> str:
    """A table of how long the episodes last, and of the terminal states that most of them reach."""
    means = comparison.mean(["seed", "episode"], skipna=False)
    shares = means.ending_share.isel(state=list(target.terminal_states)).to_pandas()
    most = shares.max()
    shown = (most.rank(method="first", ascending=False) <= _MOST_ENDINGS) & (most > 0)
    commonest = shares if len(most) <= _MOST_ENDINGS else shares.loc[:, shown]
    columns = {f"ends in {name}": x for name, x in commonest.items()}
    if len(columns) < (most > 0).sum():
        columns["ends elsewhere"] = shares.sum(axis=1) - commonest.sum(axis=1)
    columns["cut off"] = (1 - shares.sum(axis=1, skipna=False)).clip(0)
    rows = [
        [name, f"{length:.2f}", *(f"{x[name]:.4f}" for x in columns.values())]
        for name, length in means.length.to_pandas().items()
    ]
    table = _aligned([["setting", "steps", *columns], *rows])
    return (
        f"The mean length of an episode, and the share of episodes that end in each way:\n{table}"
    )


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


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
