"""The study of a linear plant: that of any problem, with trajectories and a region of stability."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import xarray
from jax import Array
from matplotlib.figure import Figure

import dfpd_jax as dfpd
from dfpd_jax import linear, plot
from dfpd_jax.core.timing import at_time
from dfpd_jax.studies import factors, report
from dfpd_jax.studies.request import PLANT_GRIDS, Request
from dfpd_jax.studies.subjects import Agents, Subject, choose_agent

# Each plant's default agent.
AGENTS = {"cart_pole": "plan", "drifting_gain": "adaptive", "unmodelled_lag": "plan"}

_DRAWN_RUNS = 200
_REGION = {"weight": np.arange(1, 51) / 50, "gain": 2 ** (np.arange(-48, 49) / 16)}


def study_plant(request: Request) -> report.Report:
    """Checks the request, and then carries it out."""
    chosen = _subject(request)
    target = request.target(chosen.score, ())
    study, files = factors.carry_out(request, chosen, target, report.PLANT_FILES)
    key, rows = jax.random.key(request.key), study.comparison
    settings = {
        name: {x: rows[x].sel(setting=name).item() for x in study.tuned.parameters}
        for name in rows.setting.values.tolist()
    }
    region = _region(key, chosen.problem, request)
    files[report.SUMMARY] += f"\n\n{_radii(chosen.problem, request, settings)}"
    files |= {
        "stability.nc": region,
        "stability.png": _draw_region(region),
        "trajectories.png": _draw_trajectories(key, chosen, settings),
    }
    return report.Report(files=files, settings=chosen.settings | {"score": target.name})


def _subject(request: Request) -> Subject:
    name = request.source.lower()
    request.refuse(["reading", "axes", "steps"], "does not apply to a built-in plant")
    problem, options = getattr(dfpd.examples, name)(), request.only("temperature", "gamma")

    def adaptive(prior: float, weight: Any, forgetting: Any) -> dfpd.AdaptiveAgent:
        learner = linear.regression(problem.design_model, precision=prior, forgetting=forgetting)
        return dfpd.adaptive_agent(problem.ideal, learner, weight=weight, **options)

    agents = Agents(
        default=AGENTS[name],
        plan=functools.partial(_plan, problem, request),
        planning="plans on the design model",
        adaptive=adaptive,
        learning="learns, from the design model with a precision of",
    )
    return choose_agent(
        request,
        problem,
        agents,
        opening=f"A linear plant with {problem.size},",
        settings={"problem": name} | options,
        score="cost",
        grids=PLANT_GRIDS,
    )


def _plan(problem: linear.Problem, request: Request, weight: Any) -> linear.Plan:
    """The summary reports a plan that does not stabilise, so it need not end the study."""
    design: Any = problem.design_model
    options = request.only("temperature", "gamma")
    return linear.solve(design, problem.ideal, weight=weight, allow_unstable=True, **options)


def _radii(problem: Any, request: Request, settings: dict[str, dict[str, float]]) -> str:
    models = problem.design_model, at_time(problem.true_model, problem.steps - 1)
    lines = [
        "Growth of second moments per step under the design model's plan, which is stable below 1:"
    ]
    for weight in dict.fromkeys(setting["weight"] for setting in settings.values()):
        plan = _plan(problem, request, weight)
        design, true = (float(linear.stability(model, plan)) for model in models)
        lines.append(
            f"at weight {weight:.4g}, {design:.3f} on the design model and {true:.3f} on the true "
            f"one at the last step{'' if max(design, true) < 1 else ': NOT STABLE'}."
        )
    return "\n".join(lines)


def _region(key: Array, problem: linear.Problem, request: Request) -> xarray.Dataset:
    """The stability of the design model's plans on the first true model, with a changed gain."""
    true = at_time(problem.true_model, 0)

    def radius(key: Array, weight: Array, gain: Array) -> dict[str, Array]:
        changed = dataclasses.replace(true, B=gain * true.B)
        return {"radius": linear.stability(changed, _plan(problem, request, weight))}

    return dfpd.sweep(key, radius, _REGION, seeds=1).squeeze("seed", drop=True)


def _draw_region(region: xarray.Dataset) -> Figure:
    figure = Figure(report.FIGURE_SIZE, layout="constrained")
    ax = plot.stability_region(region.radius, y="gain", ax=figure.subplots())
    ax.axhline(1, color="black", ls=":")
    ax.set_yscale("log", base=2)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylabel("the input's gain, as a multiple of the true one at the first step")
    ax.set_title("The design model's plan on the true plant")
    return figure


def _draw_trajectories(
    key: Array, chosen: Subject, settings: dict[str, dict[str, float]]
) -> Figure:
    problem, keys = chosen.problem, jax.random.split(key, _DRAWN_RUNS)
    simulate = jax.jit(jax.vmap(dfpd.simulate, (0, None, None)))
    runs = {name: simulate(keys, problem, chosen.agent(**x)) for name, x in settings.items()}
    panels = [("states", *x) for x in enumerate(problem.state_names)]
    panels += [("actions", *x) for x in enumerate(problem.action_names)]
    figure = Figure((7.5, 1 + 1.6 * len(panels)), layout="constrained")
    figure.suptitle(f"Medians, and bands that hold 80% of {_DRAWN_RUNS} runs")
    axes = figure.subplots(len(panels), sharex=True)
    for ax, (field, i, label) in zip(axes, panels, strict=True):
        paths = {name: np.asarray(getattr(run, field))[..., i] for name, run in runs.items()}
        plot.trajectories(paths, label=label, ax=ax).label_outer()
        ax.get_legend().set_visible(ax is axes[0])
    return figure
