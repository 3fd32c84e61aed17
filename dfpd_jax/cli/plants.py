"""The study of a linear plant: that of any problem, with trajectories and a region of stability."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import xarray
from jax import Array
from matplotlib.figure import Figure

import dfpd_jax as dfpd
from dfpd_jax import linear, plot
from dfpd_jax.aliases import Numeric
from dfpd_jax.cli import factors, figures, report, tables
from dfpd_jax.cli.request import PLANT_GRIDS, Keywords, Option, Request
from dfpd_jax.cli.subjects import Agents, Subject, choose_agent
from dfpd_jax.core.varying import at_time

# Each plant's default agent.
AGENTS = {"cart_pole": "plan", "drifting_gain": "adaptive", "unmodelled_lag": "plan"}

_Planner = Callable[..., linear.Plan]

_NARROWING = 1e-12
_DRAWN_RUNS = 200
_REGION = {"weight": np.arange(1, 51) / 50, "gain": 2 ** (np.arange(-48, 49) / 16)}


def study_plant(request: Request) -> report.Report:
    """Checks the request, and then carries it out."""
    chosen = _subject(request)
    study, files = factors.carry_out(request, chosen, report.PLANT_FILES)
    key, rows = jax.random.key(request.key), study.comparison
    settings = {
        name: {x: rows[x].sel(setting=name).item() for x in chosen.ranges}
        for name in (tables.BASELINE, tables.GRID_CELL, tables.TUNED)
    }
    plan = functools.partial(_plan, chosen.problem, **request.only("gamma"))
    region = _region(key, chosen.problem, plan, settings[tables.TUNED]["temperature"])
    files |= {
        report.SUMMARY: f"{files[report.SUMMARY]}\n\n{_radii(chosen.problem, plan, settings)}",
        "stability.nc": region,
        "stability.png": _draw_region(region),
        "trajectories.png": _draw_trajectories(key, chosen, settings),
    }
    return report.Report(files=files, settings=chosen.settings)


def _subject(request: Request) -> Subject[linear.Problem]:
    name = request.source.lower()
    request.refuse(["reading", "axes", "steps"], "does not apply to a built-in plant")
    problem, options = getattr(dfpd.examples, name)(), request.only("gamma")
    target = request.target("cost")

    def adaptive(
        prior: Numeric, forgetting: Numeric, weight: Numeric, temperature: Numeric
    ) -> dfpd.AdaptiveAgent:
        learner = linear.regression(_design(problem), precision=prior, forgetting=forgetting)
        aims = _certain(problem, temperature)
        return dfpd.adaptive_agent(learner=learner, weight=weight, **aims, **options)

    def best_plan() -> linear.Plan:
        return linear.solve(problem.true_model, horizon=problem.steps, **_certain(problem, 1.0))

    agents = Agents(
        default=AGENTS[name],
        plan=functools.partial(_plan, problem, **options),
        planning="plans on the design model",
        adaptive=adaptive,
        learning="learns as it acts, starting from the design model",
        grids=PLANT_GRIDS,
        shortest_memory=0.7,
    )
    # No agent sees a hidden state, and the stage cost alone falls as the inputs grow without bound.
    defined = target.name == "cost" and not problem.true_model.hidden
    return choose_agent(
        request,
        problem,
        agents,
        target,
        opening=f"A linear plant with {problem.size},",
        settings={"problem": name} | options,
        best_plan=best_plan if defined else None,
    )


def _design(problem: linear.Problem) -> linear.Model:
    assert problem.design_model is not None, "Every built-in plant has a design model."
    return problem.design_model


def _certain(problem: linear.Problem, temperature: Numeric) -> Keywords:
    """An ideal and a temperature whose rule has the usual mean, and next to no variance.

    A plant's score gives no credit for randomness, so a low weight would win just by having less.
    """
    covariance = _NARROWING * problem.ideal.action_covariance
    ideal = dataclasses.replace(problem.ideal, action_covariance=covariance)
    return {"ideal": ideal, "temperature": _NARROWING * temperature}


def _plan(problem: linear.Problem, temperature: Numeric, **options: Option) -> linear.Plan:
    """The summary reports a plan that does not stabilise, so it need not end the study."""
    aims = _certain(problem, temperature)
    return linear.solve(_design(problem), allow_unstable=True, **aims, **options)


def _radii(problem: linear.Problem, plan: _Planner, settings: dict[str, dict[str, float]]) -> str:
    models = _design(problem), at_time(problem.true_model, problem.steps - 1)
    lines = [
        "Growth of second moments per step under the design model's plan, which is stable below 1:"
    ]
    for name, setting in settings.items():
        rule = plan(weight=setting["weight"], temperature=setting["temperature"])
        design, true = (float(linear.stability(model, rule)) for model in models)
        lines.append(
            f"for '{name}', {design:.3f} on the design model and {true:.3f} on the true "
            f"one at the last step{'' if max(design, true) < 1 else ': NOT STABLE'}."
        )
    return "\n".join(lines)


def _region(
    key: Array, problem: linear.Problem, plan: _Planner, temperature: float
) -> xarray.Dataset:
    """The stability of the design model's plans on the first true model, with a changed gain."""
    true = at_time(problem.true_model, 0)

    def radius(key: Array, weight: Array, gain: Array, temperature: Array) -> dict[str, Array]:
        changed = dataclasses.replace(true, B=gain * true.B)
        return {"radius": linear.stability(changed, plan(weight=weight, temperature=temperature))}

    region = dfpd.sweep(key, radius, _REGION | {"temperature": [temperature]})
    return region.squeeze("seed", drop=True).squeeze("temperature")


def _draw_region(region: xarray.Dataset) -> Figure:
    figure = Figure(figures.SIZE, layout="constrained")
    ax = plot.stability_region(region.radius, y="gain", ax=figure.subplots())
    ax.axhline(1, color="black", ls=":")
    ax.set_yscale("log", base=2)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylabel("the input's gain, as a multiple of the true one at the first step")
    ax.set_title(
        f"The design model's plan at temperature {region.temperature:.4g} on the true plant"
    )
    return figure


def _draw_trajectories(
    key: Array, chosen: Subject[linear.Problem], settings: dict[str, dict[str, float]]
) -> Figure:
    problem, keys = chosen.problem, jax.random.split(key, _DRAWN_RUNS)
    simulate = jax.jit(jax.vmap(dfpd.simulate, (0, None, None)))
    runs = {name: simulate(keys, problem, chosen.agent(**x)) for name, x in settings.items()}
    panels = [("states", *x) for x in enumerate(problem.state_names or ())]
    panels += [("actions", *x) for x in enumerate(problem.action_names or ())]
    figure = Figure((7.5, 1 + 1.6 * len(panels)), layout="constrained")
    figure.suptitle(f"Medians, and bands that hold 80% of {_DRAWN_RUNS} runs")
    axes = figure.subplots(len(panels), sharex=True)
    for ax, (field, i, label) in zip(axes, panels, strict=True):
        paths = {name: np.asarray(getattr(run, field))[..., i] for name, run in runs.items()}
        plot.trajectories(paths, label=label, ax=ax).label_outer()
        ax.get_legend().set_visible(ax is axes[0])
    return figure
