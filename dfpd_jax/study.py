"""The main job: sweep a problem's factors, tune them, and score the findings on fresh seeds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import xarray

import dfpd_jax as dfpd
from dfpd_jax.search.comparing import best_cell, paired_table

BASELINE = "no discounting"
CONFIDENCE = 0.95

# Enough for two parameters, and short enough that a whole study takes seconds.
_TUNING: dict[str, Any] = {"steps": 60, "starts": 6}
_RUNS_PER_STEP = 32
_BASELINE_SEEDS = 500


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
    problem, maximise = subject.problem, score != "cost"
    sweep_key, tune_key, fresh_key = jax.random.split(jax.random.key(key), 3)

    def experiment(key: Any, **factors: Any) -> dfpd.Score:
        return dfpd.evaluate(key, problem, subject.agent(**factors), runs=1)

    def objective(key: Any, **factors: Any) -> Any:
        agent = subject.agent(**factors)
        if subject.learns:
            result = dfpd.evaluate(key, problem, agent, runs=_RUNS_PER_STEP)
        else:
            result = dfpd.evaluate_exact(problem, agent)
        if not maximise:
            return result.cost
        return -result.state_share[(problem.state_names or ()).index(score)]

    swept = dfpd.sweep(sweep_key, experiment, grid, seeds=seeds)
    tuned = dfpd.tune(tune_key, objective, dict.fromkeys(grid, 0.5), bounds=(0, 1), **_TUNING)
    found = {name: float(x) for name, x in tuned.parameters.items()}
    # The baseline may use the tuned forgetting factor too, or its gain would go to discounting.
    plain = {name: sorted({*grid[name], found[name]}) for name in grid} | {"weight": [1.0]}
    undiscounted = dfpd.sweep(sweep_key, experiment, plain, seeds=max(seeds, _BASELINE_SEEDS))
    settings = {
        BASELINE: best_cell(measured(undiscounted, score), {}, maximise=maximise),
        "best grid cell": best_cell(measured(swept, score), {}, maximise=maximise),
        "tuned": found,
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
    paired = paired_table({row.setting.item(): row.values for row in scores}, CONFIDENCE)

    title = "cost" if study.score == "cost" else f"share of {study.score}"
    rows = [["setting", *factors, title, "paired difference", "more than noise?"]]
    for name, row in paired.iterrows():
        better = (row.difference < 0) == (study.score == "cost")
        verdict = ("yes, better" if better else "yes, worse") if row.significant else "no"
        change = f"{row.difference:+.4f} +- {row.difference_error:.4f}"
        setting = [f"{float(scores.sel(setting=name)[factor]):.4g}" for factor in factors]
        rows.append([name, *setting, f"{row['mean']:.4f} +- {row.error:.4f}", change, verdict])
    rows[1][-2:] = "", ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note = (
        f"Means and standard errors over {seeds} fresh seeds, shared by the rows. A difference is "
        f"more than noise\nif its {CONFIDENCE:.0%} interval leaves out 0."
    )
    return "\n".join([*lines, "", note])
