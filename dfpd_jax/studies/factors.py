"""The study of a problem: sweep its factors, tune them, and score the findings on fresh seeds."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray
from jax import Array
from matplotlib.figure import Figure

import dfpd_jax as dfpd
from dfpd_jax import plot
from dfpd_jax.search.comparing import best_cell, paired_table
from dfpd_jax.studies import report
from dfpd_jax.studies.request import Request, Target
from dfpd_jax.studies.subjects import Subject, subject

# Enough for two parameters, and short enough that a whole study takes seconds.
_TUNING_STEPS = 60
_STARTS = 6
_RUNS_PER_STEP = 32
_BASELINE_SEEDS = 500
# Tuning never lands on a bound, but a factor that gets this close stands for it.
_NEARLY_ONE = 1 - 1e-7
# Beyond this, tuning has one start, results leave out the occupancy, and figures some states.
_MANY_STATES = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """What a study found.

    Attributes:
        target: What was optimised.
        swept: The results of the sweep.
        tuned: The result of tuning.
        comparison: Fresh runs of three settings, along ("setting", "seed").
    """

    target: Target
    swept: xarray.Dataset
    tuned: dfpd.Tuned
    comparison: xarray.Dataset


def study_problem(request: Request) -> report.Report:
    """Checks the request for a tabular problem, and then carries it out."""
    chosen = subject(request)
    states = chosen.problem.state_names or tuple(map(str, range(chosen.problem.size[0])))
    target = request.target(chosen.score, states)
    study, files = carry_out(request, chosen, target, report.PROBLEM_FILES)
    files["histograms.png"] = _histograms(study)
    return report.Report(files=files, settings=chosen.settings | {"score": target.name})


def carry_out(
    request: Request, chosen: Subject, target: Target, names: Collection[str]
) -> tuple[Study, dict[str, Any]]:
    """Runs a study that will write the files `names`, and makes those that every problem has."""
    grid = {"weight": sorted({*request.grid("weights", chosen.grids[0]), 1.0})}
    if chosen.learns:
        grid["forgetting"] = request.grid("forgettings", chosen.grids[1])
    report.check_folder(request, names)
    seeds = {"seeds": 200, "fresh_seeds": 2000} | request.only("seeds", "fresh_seeds")
    study = run(jax.random.key(request.key), chosen, grid, target, **seeds)
    return study, {
        "sweep.nc": study.swept,
        "tuning.nc": study.tuned.paths.assign_attrs(winner=study.tuned.winner),
        "comparison.nc": study.comparison,
        "sweep.png": _landscape(study),
        report.SUMMARY: f"{chosen.description}\n\n{_table(study)}",
    }


def run(
    key: Array,
    subject: Subject,
    grid: dict[str, list[float]],
    target: Target,
    *,
    seeds: int,
    fresh_seeds: int,
) -> Study:
    """Runs a study. The grid's weights must include 1, which is the baseline."""
    sweep_key, tune_key, fresh_key = jax.random.split(key, 3)
    sweep = functools.partial(_sweep, subject, len(grid["weight"]))
    best = functools.partial(_best, target)
    swept = sweep(sweep_key, grid, seeds)
    tuned = _tune(tune_key, subject, target, best(swept))
    found = {name: 1.0 if x > _NEARLY_ONE else float(x) for name, x in tuned.parameters.items()}
    baseline = {"weight": 1.0}
    if subject.learns:
        # The baseline may use the tuned forgetting factor too, or its gain would go to discounting.
        plain = {"weight": [1.0], "forgetting": sorted({*grid["forgetting"], found["forgetting"]})}
        baseline = best(sweep(sweep_key, plain, max(seeds, _BASELINE_SEEDS)))
    settings = {report.BASELINE: baseline, "best grid cell": best(swept), "tuned": found}
    rows = [
        sweep(fresh_key, {name: [x] for name, x in cell.items()}, fresh_seeds)
        for cell in settings.values()
    ]
    comparison = xarray.concat(
        [row.squeeze(list(grid)) for row in rows], "setting", coords=list(grid)
    ).assign_coords(setting=list(settings))
    return Study(target=target, swept=swept, tuned=tuned, comparison=comparison)


def _best(target: Target, results: xarray.Dataset) -> dict[str, float]:
    """The best cell. One with a failed run, which the sweep has warned of, is never that."""
    scores = target.of(results)
    if not np.isfinite(scores).all("seed").any():
        raise ValueError(
            f"The {target.title} is not finite in any cell. Either the runs fail, or the agent "
            "does what the ideal forbids: give that a finite loss, or choose a state's share with "
            "--score."
        )
    worst = -np.inf if target.maximise else np.inf
    return best_cell(scores.fillna(worst), {}, maximise=target.maximise)


def _sweep(
    subject: Subject, slots: int, key: Array, grid: dict[str, Any], seeds: int
) -> xarray.Dataset:
    agent = subject.agent if subject.learns else _solved(subject, grid["weight"], slots)
    unwanted = "occupancy" if subject.problem.size[0] > _MANY_STATES else None

    def experiment(key: Array, **factors: Any) -> dfpd.Score:
        score = dfpd.evaluate(key, subject.problem, agent(**factors), runs=1)
        kept = {name: x for name, x in score.measures.items() if name != unwanted}
        return dataclasses.replace(score, measures=kept)

    return dfpd.sweep(key, experiment, grid, seeds=seeds)


def _solved(subject: Subject, weights: list[float], slots: int) -> Callable[..., dfpd.Plan]:
    """Looks up the plan for one of `weights`, so that no seed solves it again.

    The table always has `slots` rows, which lets a study's sweeps share their compiled code.
    """
    plans = []
    for weight in weights:
        try:
            plans.append(subject.agent(weight=weight))
        except ValueError as error:
            raise ValueError(f"At weight {weight:g}: {error}") from None
    table = jax.tree.map(lambda *x: np.resize(x, (slots, *x[0].shape)), *plans)
    table, labels = jax.device_put((table, np.resize(weights, slots)))
    return lambda weight: jax.tree.map(lambda x: x[(labels == weight).argmax()], table)


def _tune(key: Array, subject: Subject, target: Target, best: dict[str, float]) -> dfpd.Tuned:
    def objective(key: Array, **factors: Any) -> Array:
        agent = subject.agent(**factors)
        if subject.learns:
            score = dfpd.evaluate(key, subject.problem, agent, runs=_RUNS_PER_STEP)
        else:
            score = dfpd.evaluate_exact(subject.problem, agent)
        if subject.is_linear:  # The cost of an unstable loop spans many orders of magnitude.
            return jnp.log(target.of(score))
        return -target.of(score) if target.maximise else target.of(score)

    tune = functools.partial(dfpd.tune, key, objective, bounds=(0, 1), steps=_TUNING_STEPS)
    if subject.problem.size[0] <= _MANY_STATES:
        try:
            return tune(dict.fromkeys(best, 0.5), starts=_STARTS)
        except ValueError as error:  # The starts lie all over, also where the runs fail.
            reason = str(error).partition(". ")[0]
            warnings.warn(f"{reason}. Tuning starts again from the best grid cell.", stacklevel=2)
    return tune(best, starts=1)


def _table(study: Study) -> str:
    # This is the table of `compare`, which would run and compile everything again for one measure.
    scores, factors = study.target.of(study.comparison), list(study.tuned.parameters)
    paired = paired_table({row.setting.item(): row.values for row in scores}, report.CONFIDENCE)
    paired = paired.assign(**{name: scores[name].values for name in factors})
    return report.table(paired, factors, study.target, f"{scores.sizes['seed']} fresh seeds")


def _landscape(study: Study) -> Figure:
    data = study.target.of(study.swept)
    if "forgetting" not in data.dims:
        return report.curve(data, "tuned", float(study.tuned.parameters["weight"]))
    figure = Figure(report.FIGURE_SIZE, layout="constrained")
    ax = plot.heat_map(data, ax=figure.subplots())
    # Paths that start far outside a narrow grid would squeeze its cells.
    tuned, margin = float(study.tuned.parameters["forgetting"]), np.ptp(ax.get_xlim()) / 30
    shown = *ax.get_xlim(), tuned - margin, tuned + margin
    plot.tuning_path(study.tuned, ax=ax).set_xlim(min(shown), max(shown))
    return figure


def _histograms(study: Study) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    many = study.comparison.sizes["state"] > _MANY_STATES
    left, right = figure.subplots(1, 2, sharey=not many)
    shares = study.comparison.state_share.mean(["setting", "seed"]).values
    shown = study.comparison.isel(state=np.sort(np.argsort(-shares)[:_MANY_STATES]))
    settings = {name: shown.sel(setting=name) for name in shown.setting.values}
    plot.state_histogram(settings, ax=left)
    plot.action_histogram(settings, ax=right)
    if many:
        left.set_xlabel(f"the {_MANY_STATES} commonest of {len(shares):,} states")
    for ax in (left, right):
        if sum(len(label.get_text()) + 1 for label in ax.get_xticklabels()) > 50:
            ax.tick_params("x", labelrotation=90)
    return figure
