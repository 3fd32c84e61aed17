"""The problems that the command can study, and the agents that it studies on them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import dfpd_jax as dfpd
from dfpd_jax.core.timing import common_duration
from dfpd_jax.studies.request import DEFAULT_GRID, Request

# The priors and the tie rules that the documented figures use.
_LEARNING_EXAMPLES = {"thesis": (1.0, "last"), "switching": (0.3, "soft")}
# Beyond this, a run is too short to learn the model, and replanning at each step is slow.
_MOST_STATES_TO_LEARN = 8
_SOURCES = (
    "The problem must be one of 'paper', 'thesis', 'switching', 'cart_pole', 'drifting_gain', "
    "'unmodelled_lag', a Gymnasium id such as FrozenLake-v1, a .npz or .mat file, or a log in a "
    ".csv, .tsv or .txt file."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    """A problem, and the agents whose factors are studied on it.

    Attributes:
        problem: The problem.
        agent: Builds an agent from the factors.
        learns: Whether the factors include `forgetting` as well as `weight`.
        score: The default of --score.
        description: A sentence on the problem and the agent.
        settings: What the files record of the choices made.
        grids: The defaults of --weights and --forgettings.
    """

    problem: Any
    agent: Callable[..., Any]
    learns: bool
    score: str
    description: str
    settings: dict[str, Any]
    grids: tuple[str, str] = DEFAULT_GRID, DEFAULT_GRID

    @property
    def is_linear(self) -> bool:
        """Whether the problem is linear-Gaussian, and not tabular."""
        return isinstance(self.problem, dfpd.linear.Problem)


def subject(request: Request) -> Subject:
    """Loads the problem, and chooses its agent unless the user did."""
    name = request.source.lower()
    problem, score, settings = _load(request)
    states, actions = problem.size
    known = _alike(problem.design_model, problem.true_model)
    small = known and states <= _MOST_STATES_TO_LEARN
    kind = request.given.get("agent", "adaptive" if small or name in _LEARNING_EXAMPLES else "plan")
    prior, ties = _LEARNING_EXAMPLES.get(name, (1.0, "soft"))
    options = {"ties": ties} | request.only("temperature", "gamma")
    settings |= options | {"agent": kind, "steps": problem.steps}

    if kind == "plan":
        refuse_learning(request)
        agent = _planner(problem, options)
        acting = f"plans on the {'true' if known else 'design'} model"
    else:
        settings["prior"] = prior = request.given.get("prior", prior)
        agent = _learner(problem, prior, options)
        agent(weight=1.0, forgetting=1.0)  # Traced values could not say what is wrong with them.
        acting = f"learns the model as it acts, from prior counts of {prior:g}"
    return Subject(
        problem=problem,
        agent=agent,
        learns=kind != "plan",
        score=score,
        description=f"{states:,} states, {actions:,} actions and {problem.steps:,} steps in a run. "
        f"The agent {acting}.",
        settings=settings,
    )


def refuse_learning(request: Request) -> None:
    """Refuses the options that only an adaptive agent has."""
    reason = f"does not apply to '{request.source}', whose agent does not learn"
    request.refuse(["forgettings", "prior"], f"{reason}. Pass --agent adaptive")


def _load(request: Request) -> tuple[dfpd.Problem, str, dict[str, Any]]:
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


def _alike(one: Any, other: Any) -> bool:
    ones, others = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(ones) == len(others) and all(map(np.array_equal, ones, others))


def _planner(problem: dfpd.Problem, options: dict[str, Any]) -> Callable[..., dfpd.Plan]:
    model, ideal = problem.design_model, problem.ideal
    timed = common_duration(model=model, ideal=ideal) or ideal.final_loss is not None
    horizon = problem.steps if timed else None
    return lambda weight: dfpd.solve(model, ideal, weight=weight, horizon=horizon, **options)


def _learner(problem: dfpd.Problem, prior: float, options: dict[str, Any]) -> Callable[..., Any]:
    model, ideal = problem.true_model, problem.ideal
    successors = model if hasattr(model, "successors") else None
    if ideal.size is None:  # A scalar prior takes its shape from the ideal.
        ideal = dataclasses.replace(ideal, loss=np.zeros(problem.size))

    def agent(weight: Any, forgetting: Any) -> dfpd.AdaptiveAgent:
        learner = dfpd.dirichlet(prior=prior, forgetting=forgetting, successors=successors)
        return dfpd.adaptive_agent(ideal, learner, weight=weight, **options)

    return agent
