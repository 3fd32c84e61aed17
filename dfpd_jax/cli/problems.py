"""The study of a tabular problem: loading it, its two agents, and its best rule."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

import dfpd_jax as dfpd
from dfpd_jax.aliases import Model, Numeric
from dfpd_jax.cli import factors, figures, report, tables
from dfpd_jax.cli.request import Keywords, Option, Request, Target
from dfpd_jax.cli.subjects import Agents, Subject, choose_agent
from dfpd_jax.core.varying import common_duration, unwrap

# The tie rules that the documented figures use.
_LEARNING_EXAMPLES = {"thesis": "last", "switching": "soft"}
# Beyond this, a run is too short to learn the model, and replanning at each step is slow.
_MOST_STATES_TO_LEARN = 8
_SOURCES = (
    "The problem must be one of 'paper', 'thesis', 'switching', 'cart_pole', 'drifting_gain', "
    "'unmodelled_lag', a Gymnasium id such as FrozenLake-v1, a .npz or .mat file, or a log in a "
    ".csv, .tsv or .txt file."
)


def study_problem(request: Request) -> report.Report:
    """Checks the request, and then carries it out."""
    chosen = subject(request)
    study, files = factors.carry_out(request, chosen, report.PROBLEM_FILES)
    files["histograms.png"] = figures.histograms(study.comparison)
    if chosen.target.terminal_states:
        endings = tables.endings(study.comparison, chosen.target)
        files[report.SUMMARY] = f"{files[report.SUMMARY]}\n\n{endings}"
    return report.Report(files=files, settings=chosen.settings)


def subject(request: Request) -> Subject[dfpd.Problem]:
    """Loads a tabular problem, and chooses its agent unless the user did."""
    name = request.source.lower()
    problem, score, settings = _load(request)
    states, actions = problem.size
    labels = problem.state_names or tuple(map(str, range(states)))
    target = request.target(score, labels, problem.ideal.terminal_states)
    target = dataclasses.replace(target, has_final_loss=problem.ideal.final_loss is not None)
    known = _alike(problem.design_model, problem.true_model)
    small = known and states <= _MOST_STATES_TO_LEARN
    options: Keywords = {"ties": _LEARNING_EXAMPLES.get(name, "soft")} | request.only("gamma")
    costs = np.asarray(unwrap(problem.world().costs.stage))
    sizes = _sizes(problem.ideal, costs[..., ~problem.ideal.terminal(states), :])
    # The rule's own cost is in nats, and so gives a meaning to a temperature of 1.
    in_nats = not target.maximise and target.name == "cost" and problem.ideal.rule is not None
    agents = Agents(
        default="adaptive" if small or name in _LEARNING_EXAMPLES else "plan",
        plan=functools.partial(_plan, problem, **options),
        planning=f"plans on the {'true' if known else 'design'} model",
        adaptive=functools.partial(_adaptive, problem, **options),
        learning="learns the model as it acts",
        costs=sizes,
        usual_temperature=1.0 if in_nats else sizes[0],
    )
    # A share of an episode's steps is a ratio of two sums, which no plan is designed to maximise.
    ratio = target.terminal_states and target.state not in (None, *target.terminal_states)
    return choose_agent(
        request,
        problem,
        agents,
        target,
        opening=f"{states:,} states, {actions:,} actions",
        settings=settings | options,
        best_plan=None if ratio else functools.partial(_best_plan, problem, target, costs),
    )


def _load(request: Request) -> tuple[dfpd.Problem, str, Keywords]:
    """The problem, its default score, and the settings that identify it."""
    source, name = request.source, request.source.lower()
    if name != "paper":
        request.refuse(["reading"], "applies only to the problem 'paper'")
    if Path(name).suffix in (".npz", ".mat"):
        problem = dfpd.read_problem(source, **request.only("axes", "steps"))
        return problem, "cost", {"problem": source}
    request.refuse(["axes"], "applies only to a .npz or .mat file")
    if name == "paper" or name in _LEARNING_EXAMPLES:
        request.refuse(["steps"], "does not apply to a built-in problem")
        if name != "paper":
            return getattr(dfpd.examples, name)(), "s3", {"problem": name}
        reading = request.given.get("reading", "rows")
        return dfpd.examples.paper(reading), "cost", {"problem": name, "reading": reading}
    if Path(source).is_file():
        raise ValueError(f"{source} is not a kind of file that can be read. {_SOURCES}")
    try:
        # A sparse model is quicker, but would tell a learner which transitions are possible.
        sparse = None if request.given.get("agent") == "adaptive" else True
        problem = dfpd.from_gymnasium(source, sparse=sparse, **request.only("steps"))
    except ImportError as error:
        hint = "A Gymnasium id needs `pip install gymnasium`."
        raise ValueError(f"{source!r} cannot be loaded: {error}. {hint} {_SOURCES}") from None
    except ValueError as error:
        raise ValueError(f"{error}\n{_SOURCES}") from None
    return problem, "stage_cost", {"problem": source}


def _alike(one: Model, other: Model) -> bool:
    ones, others = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(ones) == len(others) and all(map(np.array_equal, ones, others, strict=True))


def _sizes(ideal: dfpd.Ideal, costs: np.ndarray) -> tuple[float, float]:
    """A small and a large size of the costs, whose differences count as well as their levels."""
    costs = costs[np.isfinite(costs)]
    # A divergence that should be 0 is left with rounding, whatever the unit of the loss.
    rounding = 1e-12 * (abs(costs) + (ideal.model is not None))
    sizes = np.array([abs(costs), costs - costs.min(initial=np.inf)])
    sizes = sizes[sizes > rounding]
    return (np.quantile(sizes, 0.1, method="lower"), sizes.max()) if sizes.size else (1.0, 1.0)


def _plan(problem: dfpd.Problem, **options: Option) -> dfpd.Plan:
    model, ideal = problem.design_model, problem.ideal
    timed = common_duration(model=model, ideal=ideal) or ideal.final_loss is not None
    horizon = problem.steps if timed or ideal.terminal_states else None
    return dfpd.solve(model, ideal, horizon=horizon, **options)


def _adaptive(
    problem: dfpd.Problem, prior: Numeric, forgetting: Numeric, **options: Option
) -> dfpd.AdaptiveAgent:
    model, ideal = problem.true_model, problem.ideal
    successors = model if hasattr(model, "successors") else None
    if ideal.size is None:  # A scalar prior takes its shape from the ideal.
        ideal = dataclasses.replace(ideal, loss=np.zeros(problem.size))
    learner = dfpd.dirichlet(prior=prior, forgetting=forgetting, successors=successors)
    return dfpd.adaptive_agent(ideal, learner, **options)


def _best_plan(problem: dfpd.Problem, target: Target, costs: np.ndarray) -> dfpd.Plan:
    """The best rule for `target` that takes no forbidden action. `costs` are the stage costs."""
    ideal, arrival_loss = problem.ideal, None
    if target.maximise:
        costs, arrival_loss = np.zeros(()), -1.0 * (np.arange(problem.size[0]) == target.state)
    loss = np.where(ideal.forbidden_actions(problem.size), np.inf, costs)
    aims = dfpd.ideal(
        loss=dfpd.varying(loss) if loss.ndim == 3 else loss,
        arrival_loss=arrival_loss,
        final_loss=None if target.maximise else ideal.final_loss,
        rule=ideal.rule if not target.maximise and target.name == "cost" else None,
        terminal_states=ideal.terminal_states,
    )
    return dfpd.solve(problem.true_model, aims, horizon=problem.steps)
