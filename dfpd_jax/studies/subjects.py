"""The problems that the command can study, and the agents that it studies on them."""

import dataclasses
import functools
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agents:
    """The two agents that can be studied on a problem.

    Attributes:
        default: The default of --agent.
        plan: Builds a plan from `weight`.
        planning: What that agent does, in words.
        adaptive: Builds an adaptive agent from a prior, `weight` and `forgetting`.
        learning: What that agent does, in words that its prior completes.
        prior: The default of --prior.
    """

    default: str
    plan: Callable[..., Any]
    planning: str
    adaptive: Callable[..., Any]
    learning: str
    prior: float = 1.0


def choose_agent(
    request: Request,
    problem: Any,
    agents: Agents,
    *,
    opening: str,
    settings: dict[str, Any],
    **fields: Any,
) -> Subject:
    """The subject with the agent that was asked for. `opening` begins its description."""
    kind = request.given.get("agent", agents.default)
    settings = settings | {"agent": kind, "steps": problem.steps}
    if kind == "plan":
        reason = f"does not apply to '{request.source}', whose agent does not learn"
        request.refuse(["forgettings", "prior"], f"{reason}. Pass --agent adaptive")
        agent, acting = agents.plan, agents.planning
    else:
        settings["prior"] = prior = request.given.get("prior", agents.prior)
        agent, acting = functools.partial(agents.adaptive, prior), f"{agents.learning} {prior:g}"
        agent(weight=1.0, forgetting=1.0)  # Traced values could not say what is wrong with them.
    return Subject(
        problem=problem,
        agent=agent,
        learns=kind != "plan",
        description=f"{opening} and {problem.steps:,} steps in a run. The agent {acting}.",
        settings=settings,
        **fields,
    )


def subject(request: Request) -> Subject:
    """Loads a tabular problem, and chooses its agent unless the user did."""
    name = request.source.lower()
    problem, score, settings = _load(request)
    states, actions = problem.size
    known = _alike(problem.design_model, problem.true_model)
    small = known and states <= _MOST_STATES_TO_LEARN
    prior, ties = _LEARNING_EXAMPLES.get(name, (1.0, "soft"))
    options = {"ties": ties} | request.only("temperature", "gamma")
    agents = Agents(
        default="adaptive" if small or name in _LEARNING_EXAMPLES else "plan",
        plan=functools.partial(_plan, problem, options),
        planning=f"plans on the {'true' if known else 'design'} model",
        adaptive=functools.partial(_adaptive, problem, options),
        learning="learns the model as it acts, from prior counts of",
        prior=prior,
    )
    opening = f"{states:,} states, {actions:,} actions"
    return choose_agent(
        request, problem, agents, opening=opening, settings=settings | options, score=score
    )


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


def _plan(problem: dfpd.Problem, options: dict[str, Any], weight: Any) -> dfpd.Plan:
    model, ideal = problem.design_model, problem.ideal
    timed = common_duration(model=model, ideal=ideal) or ideal.final_loss is not None
    horizon = problem.steps if timed else None
    return dfpd.solve(model, ideal, weight=weight, horizon=horizon, **options)


def _adaptive(
    problem: dfpd.Problem, options: dict[str, Any], prior: float, weight: Any, forgetting: Any
) -> dfpd.AdaptiveAgent:
    model, ideal = problem.true_model, problem.ideal
    successors = model if hasattr(model, "successors") else None
    if ideal.size is None:  # A scalar prior takes its shape from the ideal.
        ideal = dataclasses.replace(ideal, loss=np.zeros(problem.size))
    learner = dfpd.dirichlet(prior=prior, forgetting=forgetting, successors=successors)
    return dfpd.adaptive_agent(ideal, learner, weight=weight, **options)
