"""Scoring many settings of an agent, with code that is compiled once for a whole study."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
import pandas
import xarray
from jax import Array
from tqdm.auto import tqdm

import dfpd_jax as dfpd
from dfpd_jax.cli import figures, tables
from dfpd_jax.cli.subjects import Subject


def scorer(seed: int, subject: Subject, batch: int) -> Callable[[np.ndarray, int], xarray.Dataset]:
    """Gives the results of settings `[N, P]` along ("setting", "seed"), on new seeds each time.

    A sweep compiles again for another number of runs, so every sweep here has `batch` of them.
    """
    keys = (jax.random.fold_in(jax.random.key(seed), i) for i in itertools.count())

    @jax.jit
    def experiment(key: Array, setting: Array) -> dfpd.Score:
        own_key = jax.random.fold_in(key, setting[-1].astype(np.uint32))
        return _trimmed(subject.run(own_key, setting[:-1]))

    def results(settings: np.ndarray, seeds: int) -> xarray.Dataset:
        key, runs = next(keys), len(settings) * seeds
        rows = np.c_[settings.repeat(seeds, 0), np.arange(runs) % seeds]
        batches = np.resize(rows, (-(-runs // batch), batch, rows.shape[1]))
        parts = [
            _sweep(key, experiment, {"setting": x}).squeeze("seed", drop=True)
            for x in tqdm(batches, "sweep", unit="batch", delay=1, disable=len(batches) == 1)
        ]
        flat = xarray.concat(parts, "setting").isel(setting=slice(runs)).rename(setting="run")
        found = unstacked(flat, "run", {"setting": range(len(settings)), "seed": range(seeds)})
        labels = zip(subject.ranges, settings.T, strict=True)
        return found.assign_coords({name: ("setting", x) for name, x in labels})

    return results


def unstacked(
    results: xarray.Dataset, flat: str, axes: dict[str, Sequence[float]]
) -> xarray.Dataset:
    """Splits the dimension `flat` into `axes`, of which the last runs fastest."""
    index = pandas.MultiIndex.from_product(axes.values(), names=axes)
    labels = xarray.Coordinates.from_pandas_multiindex(index, flat)
    return results.drop_vars(flat).assign_coords(labels).unstack(flat).transpose(*axes, ...)


def with_yardstick(subject: Subject, rows: xarray.Dataset) -> xarray.Dataset:
    """Adds the exact score of the best rule on the true model, as that of every seed."""
    if (best_plan := subject.best_plan) is None:
        return rows
    best = _sweep(jax.random.key(0), lambda key: _trimmed(subject.exact_score(best_plan())), {})
    first = {name: 0 for name in ("seed", "episode") if name in best.dims}
    best = best.isel(first, drop=True).expand_dims(setting=[tables.YARDSTICK])
    best = best.assign_coords({name: ("setting", [np.nan]) for name in subject.ranges})
    return xarray.concat([rows, best], "setting").transpose("setting", "seed", ...)


def _sweep(
    key: Array, experiment: Callable[..., dfpd.Score], grid: dict[str, np.ndarray]
) -> xarray.Dataset:
    with warnings.catch_warnings():  # Tuning is bound to try some settings that fail.
        warnings.filterwarnings("ignore", ".* cells hold NaN", RuntimeWarning)
        return dfpd.sweep(key, experiment, grid, progress=False)


def _trimmed(score: dfpd.Score) -> dfpd.Score:
    measures = dict(score.measures)
    if "occupancy" in measures and score.occupancy.shape[-2] > figures.MANY_STATES:
        del measures["occupancy"]
    return dataclasses.replace(score, measures=measures)
