"""Writing a study's results, figures and summary, without losing earlier ones."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
import pandas
import xarray
from matplotlib.figure import Figure

from dfpd_jax import __version__
from dfpd_jax.cli.request import Request

SUMMARY = "summary.txt"
_SHARED_FILES = "sweep.nc", "tuning.nc", "comparison.nc", "sweep.png", SUMMARY
PROBLEM_FILES = *_SHARED_FILES, "histograms.png"
PLANT_FILES = *_SHARED_FILES, "stability.nc", "stability.png", "trajectories.png"
LOG_FILES = "advice.nc", "sweep.png", "rule.csv", "visits.csv", SUMMARY

type Content = xarray.Dataset | Figure | pandas.DataFrame | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What a study has to write.

    Attributes:
        files: What each file holds, by its name.
        settings: The attributes of each dataset.
    """

    files: dict[str, Content]
    settings: Mapping[str, object]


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
    attributes = {
        **report.settings,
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


def _save(content: Content, path: Path, attributes: Mapping[str, object]) -> None:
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
