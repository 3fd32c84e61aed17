"""Writing a study's results and figures, without losing earlier ones."""

import tempfile
from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

from dfpd_jax import __version__, plot
from dfpd_jax.study import Study, measured, table

FILES = ("sweep.nc", "tuning.nc", "comparison.nc", "sweep.png", "histograms.png", "summary.txt")


def check_folder(folder: Path, *, overwrite: bool) -> None:
    """Makes sure, before any work is done, that the results can be written."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but --out must be a folder.")
    taken = [name for name in FILES if (folder / name).exists()]
    if taken and not overwrite:
        raise ValueError(
            f"{folder} already holds {', '.join(taken)}. Choose another --out, or pass --overwrite."
        )
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def write(study: Study, folder: Path, settings: dict[str, Any], *, overwrite: bool) -> None:
    """Writes all the files aside first, so that a failure leaves earlier results as they were."""
    attributes = settings | {"dfpd_version": __version__, "jax_version": jax.__version__}
    datasets = {
        "sweep.nc": study.swept,
        "tuning.nc": study.tuned.paths.assign_attrs(winner=study.tuned.winner),
        "comparison.nc": study.comparison,
    }
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
        aside = Path(temporary)
        for name, dataset in datasets.items():
            dataset.assign_attrs(attributes).to_netcdf(aside / name, engine="h5netcdf")
        _landscape(study).savefig(aside / "sweep.png", dpi=150)
        _histograms(study).savefig(aside / "histograms.png", dpi=150)
        (aside / "summary.txt").write_text(table(study) + "\n", encoding="utf-8")
        check_folder(folder, overwrite=overwrite)  # Another study may have finished meanwhile.
        for name in FILES:
            (aside / name).replace(folder / name)


def _landscape(study: Study) -> Figure:
    figure = Figure((7.5, 5.5), layout="constrained")
    ax, data = figure.subplots(), measured(study.swept, study.score)
    if "forgetting" in data.dims:
        plot.tuning_path(study.tuned, ax=plot.heat_map(data, ax=ax))
    else:
        weight = float(study.tuned.parameters["weight"])
        plot.curve(data, ax=ax).axvline(
            weight, color="black", ls="--", label=f"tuned: {weight:.4g}"
        )
        ax.legend()
    return figure


def _histograms(study: Study) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    settings = {
        name: study.comparison.sel(setting=name) for name in study.comparison.setting.values
    }
    plot.state_histogram(settings, ax=left)
    plot.action_histogram(settings, ax=right)
    return figure
