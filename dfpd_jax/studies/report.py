"""Writing a study's results, figures and table, without losing earlier ones."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import pandas
import xarray
from matplotlib.figure import Figure

from dfpd_jax import __version__, plot
from dfpd_jax.studies.request import Request, Target

SUMMARY = "summary.txt"
_SHARED_FILES = "sweep.nc", "tuning.nc", "comparison.nc", "sweep.png", SUMMARY
PROBLEM_FILES = *_SHARED_FILES, "histograms.png"
PLANT_FILES = *_SHARED_FILES, "stability.nc", "stability.png", "trajectories.png"
LOG_FILES = "advice.nc", "sweep.png", "rule.csv", "visits.csv", SUMMARY
BASELINE = "no discounting"
CONFIDENCE = 0.95
FIGURE_SIZE = 7.5, 5.5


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
        for name, content in report.files.items():
            if isinstance(content, xarray.Dataset):
                content.assign_attrs(attributes).to_netcdf(aside / name, engine="h5netcdf")
            elif isinstance(content, Figure):
                content.savefig(aside / name, dpi=150)
            elif isinstance(content, pandas.DataFrame):
                # Excel takes a file for UTF-8 only if it has a byte-order mark.
                inert = content.rename(index=_inert, columns=_inert)
                inert.to_csv(aside / name, encoding="utf-8-sig")
            else:
                (aside / name).write_text(content + "\n", encoding="utf-8")
        check_folder(request, report.files)  # Another study may have finished meanwhile.
        for name in report.files:
            (aside / name).replace(request.out / name)


def _inert(label: str) -> str:
    """A label that a spreadsheet will not run as a formula, whichever separator it splits at."""
    if re.fullmatch(r"[+-]?\d+(\.\d+)?", label):
        return label
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", label)


def table(paired: pandas.DataFrame, factors: list[str], target: Target, samples: str) -> str:
    """Words a table of `compare` that also has a column for each of the `factors`."""
    rows = [["setting", *factors, target.title, "paired difference", "more than noise?"]]
    for name, row in paired.iterrows():
        better = (row.difference > 0) == target.maximise
        verdict = ("yes, better" if better else "yes, worse") if row.significant else "no"
        change = _with_error(row.difference, row.difference_error, "+")
        setting = [f"{row[x]:.{7 if row[x] > 0.999 else 4}g}" for x in factors]
        rows.append([name, *setting, _with_error(row["mean"], row.error), change, verdict])
    rows[1][-2:] = "", ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note = (
        f"Means and standard errors over {samples}, shared by the rows.\n"
        f"A difference is more than noise if its {CONFIDENCE:.0%} interval leaves out 0."
    )
    return "\n".join([*lines, "", note])


def _with_error(value: float, error: float, sign: str = "") -> str:
    """Four decimals, or up to ten if the error would otherwise show as 0."""
    if abs(value) >= 1e6:
        return f"{value:{sign}.3e} +- {error:.1e}"
    digits = next((n for n in range(4, 11) if round(error, n)), 4)
    return f"{value:{sign}.{digits}f} +- {error:.{digits}f}"


def curve(data: xarray.DataArray, label: str, weight: float) -> Figure:
    """A score against the weight, with a line at one weight."""
    figure = Figure(FIGURE_SIZE, layout="constrained")
    ax = plot.curve(data, ax=figure.subplots())
    ax.axvline(weight, color="black", ls="--", label=f"{label}: {weight:.4g}")
    ax.legend()
    return figure
