"""The means and standard errors that a figure shows."""

from collections.abc import Mapping

import numpy as np
import xarray

from dfpd_jax.loop.scores import Score

type Scored = Score | xarray.Dataset
"""A score, or one cell of a sweep's results."""

type Scores = Score | xarray.Dataset | Mapping[str, Scored]


def by_name(scores: Scores) -> Mapping[str, Scored]:
    """A dict of scores, in which a lone one has an empty name."""
    if isinstance(scores, Mapping) and not isinstance(scores, xarray.Dataset):
        return scores
    return {"": scores}


def summarised(
    score: Scored, name: str, chosen: Mapping[str, object]
) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The mean and the standard error of a measure of a score or a dataset, at `chosen` labels."""
    if isinstance(score, Score) and score.error is not None and name in score.measures:
        if np.ndim(score.converged):
            raise ValueError("This is a batch of scores. Pass a dict of single ones.")
        axes = [(axis, list(labels)) for axis, labels in dict(score.axes).get(name, ())] or None
        mean, error = (
            xarray.DataArray(np.asarray(x.measures[name]), axes, name=name)
            for x in (score, score.error)
        )
    elif isinstance(score, xarray.Dataset) and name in score:
        dims = [str(axis) for axis in score[name].dims if axis != "seed"]
        mean, error = over_seeds(score[name], *dims, ordered=False)
        if score.sizes.get("seed", 1) == 1 and f"{name}_error" in score:
            error, _ = over_seeds(score[f"{name}_error"], *dims, ordered=False)
    else:
        raise ValueError(
            f"This figure needs a score or a dataset with {name}, but this "
            f"{type(score).__name__} has none."
        )
    for axis, label in chosen.items():
        if axis not in mean.dims or label not in mean[axis].values.tolist():
            raise ValueError(f"{name} has no {axis} called {label!r}.")
    return mean.sel(chosen), error.sel(chosen)


def over_seeds(
    data: xarray.DataArray, *dimensions: str, ordered: bool = True
) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The mean over seeds and its standard error. A failed run makes its cell NaN."""
    if not isinstance(data, xarray.DataArray) or set(data.dims) - {"seed"} != set(dimensions):
        found = data.dims if isinstance(data, xarray.DataArray) else type(data).__name__
        raise ValueError(
            f"This figure needs one variable with the dimensions {dimensions} and perhaps 'seed', "
            f"but got {found}. Choose one, as in results.state_share.sel(state=...)."
        )
    data = (data if "seed" in data.dims else data.expand_dims("seed")).transpose(
        *dimensions, "seed"
    )
    if ordered:
        data = data.sortby([name for name in dimensions if data[name].dtype.kind in "iuf"])
    mean, seeds = data.mean("seed", skipna=False), data.sizes["seed"]
    spread = ((data - mean) ** 2).sum("seed", skipna=False)
    return mean, (spread / (seeds * (seeds - 1) or np.nan)) ** 0.5
