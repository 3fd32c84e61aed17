"""The main job: sweep a problem's factors, tune them, and score the findings on fresh seeds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.stats
import xarray

import dfpd_jax as dfpd

BASELINE = "no discounting"
CONFIDENCE = 0.95

# Enough for two parameters, and short enough that a whole study takes seconds.
_TUNING: dict[str, Any] = {"steps": 60, "starts": 6}
_RUNS_PER_STEP = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    """A problem, and the agents whose factors are studied on it.

    Attributes:
        name: What to call it.
        problem: The problem.
        agent: Builds an agent from the factors.
        learns: Whether the factors include `forgetting` as well as `weight`.
        score: The default score, "cost" or the name of a state.
    """

    name: str
    problem: dfpd.Problem
    agent: Callable[..., Any]
    learns: bool
    score: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """What a study found.

    Attributes:
        score: "cost", or the name of the state whose share was maximised.
        swept: The results of the sweep.
        tuned: The result of tuning.
        comparison: Fresh runs of three settings, along ("setting", "seed").
    """

    score: str
    swept: xarray.Dataset
    tuned: dfpd.Tuned
    comparison: xarray.Dataset


def example(name: str, reading: str = "rows") -> Subject:
    """One of the built-in problems, with the agent that its documented figures use."""
    if name == "paper":
        problem = dfpd.examples.paper(reading)

        def plan(weight: Any) -> dfpd.Plan:
            return dfpd.solve(problem.design_model, problem.ideal, weight=weight)

        return Subject(name=name, problem=problem, agent=plan, learns=False, score="cost")

    build, prior, ties = {
        "thesis": (dfpd.examples.thesis, 1.0, "last"),
        "switching": (dfpd.examples.switching, 0.3, "soft"),
    }[name]
    problem = build()

    def agent(weight: Any, forgetting: Any) -> Any:
        learner = dfpd.dirichlet(prior=prior, forgetting=forgetting)
        return dfpd.adaptive_agent(problem.ideal, learner, weight=weight, ties=ties)

    return Subject(name=name, problem=problem, agent=agent, learns=True, score="s3")


def measured(results: xarray.Dataset, score: str) -> xarray.DataArray:
    """The chosen score in a sweep's results."""
    return results.cost if score == "cost" else results.state_share.sel(state=score)


def run(
    subject: Subject,
    grid: dict[str, list[float]],
    *,
    score: str,
    seeds: int,
    fresh_seeds: int,
    key: int,
) -> Study:
    """Runs a study. The grid's weights must include 1, which is the baseline."""
    problem, sign = subject.problem, 1 if score == "cost" else -1
    sweep_key, tune_key, fresh_key = jax.random.split(jax.random.key(key), 3)

    def experiment(key: Any, **factors: Any) -> dfpd.Score:
        return dfpd.evaluate(key, problem, subject.agent(**factors), runs=1)

    def objective(key: Any, **factors: Any) -> Any:
        agent = subject.agent(**factors)
        if subject.learns:
            result = dfpd.evaluate(key, problem, agent, runs=_RUNS_PER_STEP)
        else:
            result = dfpd.evaluate_exact(problem, agent)
        return (
            result.cost
            if sign > 0
            else -result.state_share[(problem.state_names or ()).index(score)]
        )

    swept = dfpd.sweep(sweep_key, experiment, grid, seeds=seeds)
    losses = sign * measured(swept, score).mean("seed", skipna=False)
    tuned = dfpd.tune(tune_key, objective, dict.fromkeys(grid, 0.5), bounds=(0, 1), **_TUNING)

    def best(losses: xarray.DataArray) -> dict[str, float]:
        cell = losses.isel(losses.argmin(...))
        return {name: float(cell[name]) for name in grid}

    settings = {
        BASELINE: best(losses.sel(weight=[1.0])),
        "best grid cell": best(losses),
        "tuned": {name: float(x) for name, x in tuned.parameters.items()},
    }
    rows = [
        dfpd.sweep(
            fresh_key, experiment, {name: [x] for name, x in factors.items()}, seeds=fresh_seeds
        ).squeeze(list(grid))
        for factors in settings.values()
    ]
    comparison = xarray.concat(rows, "setting", coords=list(grid)).assign_coords(
        setting=list(settings)
    )
    return Study(score=score, swept=swept, tuned=tuned, comparison=comparison)


def table(study: Study) -> str:
    """The three settings' scores, and their paired differences from no discounting."""
    scores = measured(study.comparison, study.score)
    seeds = scores.sizes["seed"]
    factors = list(study.tuned.parameters)
    reach = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, seeds - 1)

    def estimate(samples: np.ndarray) -> tuple[float, float]:
        return samples.mean(), samples.std(ddof=1) / np.sqrt(seeds)

    title = "cost" if study.score == "cost" else f"share of {study.score}"
    rows = [["setting", *factors, title, "paired difference", "more than noise?"]]
    for row in scores:
        mean, error = estimate(row.values)
        change, noise = estimate(row.values - scores.sel(setting=BASELINE).values)
        verdict = "no"
        if abs(change) > reach * noise:
            verdict = "yes, better" if (change < 0) == (study.score == "cost") else "yes, worse"
        paired = ["", ""] if row.setting == BASELINE else [f"{change:+.4f} +- {noise:.4f}", verdict]
        setting = [f"{float(row[name]):.4g}" for name in factors]
        rows.append([str(row.setting.item()), *setting, f"{mean:.4f} +- {error:.4f}", *paired])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note = (
        f"Means and standard errors over {seeds} fresh seeds, shared by the rows. A difference is "
        f"more than noise\nif its {CONFIDENCE:.0%} interval leaves out 0."
    )
    return "\n".join([*lines, "", note])
