"""Paired comparisons, which keep noise from being reported as a gain."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric, Table
from dfpd_jax.core.checks import check_count
from dfpd_jax.core.sampling import as_key
from dfpd_jax.loop.evaluation import evaluate
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.scores import Score
from dfpd_jax.loop.spans import as_span
from dfpd_jax.sweeps.sweeping import sweep
from dfpd_jax.xla.tracing import is_numeric

if TYPE_CHECKING:
    import pandas
    import xarray

_ROUNDINGS = 8


def compare(
    key: Array,
    problem: Environment,
    agents: Mapping[str, Agent | Table],
    *,
    measure: str | Callable[[Score], Numeric] = "cost",
    runs: int = 1000,
    per_step: bool = False,
    episodes: int | None = None,
    confidence: float = 0.95,
    progress: bool = True,
) -> "pandas.DataFrame":
    """Scores agents on shared seeds, and gives each one's paired difference from the first.

    Args:
        key: A random key.
        problem: The problem.
        agents: The agents by name. The first is the baseline.
        measure: The name of a scalar measure, or a function from one run's score to a scalar. By
            step or episode it may give one for each, or one in all, as
            `lambda score: score.cost[-10:].mean()` does.
        runs: The number of runs for each agent.
        per_step: Whether to score by step, as in `evaluate`.
        episodes: The number of episodes in a run, to score by episode.
        confidence: The coverage of each interval, taken alone.
        progress: Whether to show a progress bar once the work has taken a second.

    Returns:
        A table with a row for each agent. It has the "mean" and its standard "error", the
        "difference" from the baseline and its "difference_error", the "low" and "high" ends of the
        difference's interval, and whether it is more than noise and rounding, "significant". A
        measure with a value for each step or episode has a row for each agent and each of those.

    Raises:
        ValueError: If an argument is malformed, or a run fails or has an infinite score.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> design = problem.design_model, problem.ideal
        >>> plans = {"plain": dfpd.solve(*design), "discounted": dfpd.solve(*design, weight=0.9)}
        >>> table = dfpd.compare(jax.random.key(0), problem, plans)
        >>> table.difference.round(2).tolist(), table.significant.tolist()
        ([0.0, -0.07], [False, True])
    """
    if not isinstance(agents, Mapping) or not agents:
        raise ValueError(f"agents must map names to agents, but got {agents!r:.80}.")
    _check_confidence(confidence)
    axis = as_span(per_step, episodes).axis
    # As arrays, the settings are arguments of the compiled code, which similar agents then share.
    members = [
        agent
        if isinstance(agent, list | tuple)
        else jax.tree.map(lambda x: jnp.asarray(x) if is_numeric(x) else x, agent)
        for agent in agents.values()
    ]

    def experiment(key: Array, agent: int) -> Array:
        score = evaluate(key, problem, members[agent], runs=1, per_step=per_step, episodes=episodes)
        value = measure(score) if callable(measure) else score.measures.get(measure)
        times = next(iter(score.measures.values())).shape[: bool(axis)]
        if value is None or not is_numeric(value) or np.shape(value) not in ((), times):
            scalars = [name for name, x in score.measures.items() if x.shape == times]
            raise ValueError(
                f"measure must be one of {scalars}, or a function that gives a scalar, such as "
                f"lambda score: score.state_share[{'-1, ' * bool(axis)}0]."
            )
        return jnp.asarray(value)

    grid, seeds = {"agent": range(len(agents))}, check_count("runs", runs)
    samples = sweep(key, experiment, grid, seeds=seeds, progress=progress).value.values
    for agent, seed, *_ in np.argwhere(np.isnan(samples))[:1].tolist():
        try:  # A concrete call names the cause.
            experiment(jax.random.fold_in(as_key(key), seed), agent)
        except ValueError as error:
            raise ValueError(f"{list(agents)[agent]!r} failed on seed {seed}. {error}") from None
    table = paired_table(dict(zip(agents, samples, strict=True)), confidence)
    return table.rename_axis(["agent", axis]) if table.index.nlevels > 1 else table


def compare_best(
    data: "xarray.DataArray",
    baseline: Mapping[str, str | float],
    *,
    maximise: bool = False,
    confidence: float = 0.95,
) -> "pandas.DataFrame":
    """Chooses a sweep's best cell on half of its seeds, and scores it on the other half.

    Args:
        data: One number per cell and seed, such as `results.cost`.
        baseline: The values of some axes, such as `{"weight": 1}`. The baseline is the best cell
            that has them, chosen in the same way.
        maximise: Whether higher is better.
        confidence: The coverage of the interval.

    Returns:
        The table of `compare`, with the rows "baseline" and "best" and a column for each axis.

    Raises:
        ValueError: If the data lack seeds or the baseline, or hold a number that is not finite.

    Example:
        >>> def noise(key, weight):
        ...     return jax.random.normal(key) * weight
        >>> results = dfpd.sweep(jax.random.key(0), noise, {"weight": [-1.0, 0.0, 1.0]}, seeds=99)
        >>> dfpd.compare_best(results.value, {"weight": 0}).significant.tolist()
        [False, False]
    """
    _check_confidence(confidence)
    if not hasattr(data, "dtype") or getattr(data, "sizes", {}).get("seed", 0) < 4:
        raise ValueError(
            "data must be one variable of a sweep with 4 or more seeds, such as results.cost."
        )
    for axis in ("step", "episode"):
        if axis in data.dims and data[axis].values.tolist() == list(range(data.sizes[axis])):
            raise ValueError(
                f"data has a value for each {axis}, and the best {axis} is no setting to choose. "
                f'Reduce it first, as in results.cost.mean("{axis}").'
            )
    half = data.sizes["seed"] // 2
    choosing, scoring = data.isel(seed=slice(half)), data.isel(seed=slice(half, None))
    cells = {
        "baseline": best_cell(choosing, baseline, maximise=maximise),
        "best": best_cell(choosing, {}, maximise=maximise),
    }
    table = paired_table(
        {name: scoring.sel(cell).values for name, cell in cells.items()}, confidence
    )
    for place, axis in enumerate(cells["best"]):
        table.insert(place, axis, [cell[axis] for cell in cells.values()], allow_duplicates=True)
    return table


def best_cell(
    data: "xarray.DataArray", among: Mapping[str, str | float], *, maximise: bool
) -> dict[str, str | float]:
    """The cell with the best mean over seeds, of those whose axes have the values in `among`."""
    means = data.mean("seed", skipna=False)
    if means.isnull().any():
        raise ValueError("Some cells hold NaN. Leave them out, or mend the experiment.")
    for axis, value in among.items():
        if axis not in means.dims:
            raise ValueError(
                f"The baseline names {axis!r}, which is not among the axes {means.dims}."
            )
        labels = means[axis].values
        found = (
            np.isclose(labels, value, rtol=1e-6, atol=0)
            if labels.dtype.kind == "f"
            else labels == value
        )
        if not found.any():
            raise ValueError(f"The baseline has {axis}={value!r}, which is not among {labels}.")
        if labels.dtype.kind == "f":  # 1 - 1e-7 is close to 1, but is another setting.
            found = labels == min(labels[found].tolist(), key=lambda x: abs(x - value))
        means = means.isel({axis: found})
    place = np.unravel_index(np.argmin(-means.values if maximise else means.values), means.shape)
    return {
        str(axis): means[axis].values[i].item() for axis, i in zip(means.dims, place, strict=True)
    }


def paired_table(samples: Mapping[str, np.ndarray], confidence: float) -> "pandas.DataFrame":
    """The table of `compare`, from each row's scores on the same seeds, the baseline's first.

    Scores `[seed, time]` get a row for each time.
    """
    import pandas
    import scipy.stats

    for name, row in samples.items():
        if not np.isfinite(row).all():
            fault = "a score of NaN" if np.isnan(row).any() else "an infinite score"
            raise ValueError(f"Some runs of {name!r} have {fault}, so it has no mean.")
    given = np.array(list(samples.values()))
    scores = given.astype(float)
    seeds, changes = scores.shape[1], scores - scores[0]
    if seeds < 2:
        raise ValueError("A comparison needs 2 or more runs, to measure the noise.")
    change, noise = changes.mean(1), changes.std(1, ddof=1) / np.sqrt(seeds)
    reach = scipy.stats.t.ppf((1 + confidence) / 2, seeds - 1) * noise
    # Rounding can lean the same way on every seed, and then leaves no noise to hide in.
    precision = np.finfo(given.dtype if given.dtype.kind == "f" else float)
    rounding = _ROUNDINGS * float(precision.eps) * abs(scores[0]).mean(0)
    columns = {
        "mean": scores.mean(1),
        "error": scores.std(1, ddof=1) / np.sqrt(seeds),
        "difference": change,
        "difference_error": noise,
        "low": change - reach,
        "high": change + reach,
        "significant": abs(change) > np.maximum(reach, rounding),
    }
    index = list(samples)
    if scores.ndim > 2:
        index = pandas.MultiIndex.from_product([index, range(scores.shape[2])])
    return pandas.DataFrame({name: x.ravel() for name, x in columns.items()}, index=index)


def _check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(
            f"confidence must lie between 0 and 1, such as 0.95, but got {confidence!r}."
        )
