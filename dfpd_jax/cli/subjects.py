"""What a study of a problem needs to know, whichever family the problem is of."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

import dfpd_jax as dfpd
from dfpd_jax import linear
from dfpd_jax.cli.request import DEFAULT_GRID, Keywords, Request, Target
from dfpd_jax.cli.searching import WEIGHT, Range

_SEEDS = {"seeds": 200, "fresh_seeds": 2000}
# A run of many episodes takes that much longer, and has less noise.
_EPISODES, _EPISODIC_SEEDS = 10, {"seeds": 20, "fresh_seeds": 200}
_MOST_RESULTS = 50_000_000

type Plan = dfpd.Plan | linear.Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject[P: (dfpd.Problem, linear.Problem)]:
    """A problem, and the agents whose settings are studied on it.

    Attributes:
        problem: The problem.
        target: What is optimised.
        agent: Builds an agent from the settings.
        ranges: Where to look for each setting, the weight first.
        grid: The values of the factors to sweep.
        seeds: The runs in each cell of the grid, or None for a plan, whose score is exact.
        fresh_seeds: The runs for each row of the table.
        episodes: The episodes in a run, or None if the score is per step.
        unit: A typical size of the target.
        best_plan: Builds the best rule on the true model, if that is defined.
        description: A sentence on the problem and the agent.
        settings: What the files record of the choices made.
    """

    problem: P
    target: Target
    agent: Callable[..., Plan | dfpd.AdaptiveAgent]
    ranges: dict[str, Range]
    grid: dict[str, list[float]]
    seeds: int | None
    fresh_seeds: int
    episodes: int | None
    unit: float
    best_plan: Callable[[], Plan] | None
    description: str
    settings: Keywords

    def run(self, key: Array, settings: Array | np.ndarray, runs: int = 1) -> dfpd.Score:
        """The score of `runs` runs with the `settings`, `[P]`, or a plan's exact score."""
        agent = self.agent(**dict(zip(self.ranges, settings, strict=True)))
        if self.seeds is None:
            return self.exact_score(agent)
        return dfpd.evaluate(key, self.problem, agent, runs=runs, episodes=self.episodes)

    def exact_score(self, plan: Plan | dfpd.AdaptiveAgent) -> dfpd.Score:
        """A plan's expected score, which is the same in every episode."""
        return dfpd.evaluate_exact(self.problem, plan, episodes=1 if self.episodes else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agents:
    """The two agents that can be studied on a problem.

    Attributes:
        default: The default of --agent.
        plan: Builds a plan from `weight` and `temperature`.
        planning: What that agent does, in words.
        adaptive: Builds an adaptive agent from those, `forgetting` and `prior`.
        learning: What that agent does, in words.
        costs: The smallest and the largest size of the costs that a temperature divides.
        usual_temperature: The one to take if it makes no difference.
        grids: The defaults of --weights and --forgettings.
        shortest_memory: The lowest forgetting factor that is likely to be of use.
    """

    default: str
    plan: Callable[..., Plan]
    planning: str
    adaptive: Callable[..., dfpd.AdaptiveAgent]
    learning: str
    costs: tuple[float, float] = 1.0, 1.0
    usual_temperature: float = 1.0
    grids: tuple[str, str] = DEFAULT_GRID, DEFAULT_GRID
    shortest_memory: float = 0.1


def choose_agent[P: (dfpd.Problem, linear.Problem)](
    request: Request,
    problem: P,
    agents: Agents,
    target: Target,
    *,
    opening: str,
    settings: Keywords,
    best_plan: Callable[[], Plan] | None,
) -> Subject[P]:
    """The subject with the agent that was asked for. `opening` begins its description."""
    kind = request.given.get("agent", agents.default)
    learns, episodic = kind == "adaptive", target.by_episode
    grid = {"weight": sorted({*request.grid("weights", agents.grids[0]), 1.0})}
    if not episodic:
        request.refuse(
            ["episodes"], "applies only to a problem with terminal states or a final loss"
        )
    if learns:
        grid["forgetting"] = request.grid("forgettings", agents.grids[1])
        effort = _EPISODIC_SEEDS | {"episodes": _EPISODES} if episodic else _SEEDS
        effort = effort | request.only("seeds", "fresh_seeds", "episodes")
        _check_effort(math.prod(map(len, grid.values())), **effort)
    else:
        reason = f"does not apply to '{request.source}', whose agent does not learn"
        request.refuse(["forgettings", "prior", "episodes"], f"{reason}. Pass --agent adaptive")
        if request.only("seeds", "fresh_seeds"):
            warnings.warn("A plan is scored exactly, so no seeds are used.", stacklevel=2)
        effort = {"episodes": 1} if episodic else {}
    length = f"{problem.steps:,} steps in a run"
    if episodic:
        length = f"at most {problem.steps:,} steps in an episode"
    acting = agents.learning if learns else agents.planning
    if learns and episodic:
        acting += f", over {effort['episodes']:,} episodes"
    fixed = request.only("temperature", "prior")
    for name, value in fixed.items():
        if not 0 < value < math.inf:
            raise ValueError(f"--{name} must be above 0 and finite, but is {value:g}.")
    chosen = Subject(
        problem=problem,
        target=target,
        agent=agents.adaptive if learns else agents.plan,
        ranges=_ranges(agents, learns) | {name: Range.fixed(x) for name, x in fixed.items()},
        grid=grid,
        seeds=effort.get("seeds"),
        fresh_seeds=effort.get("fresh_seeds", 1),
        episodes=effort.get("episodes"),
        unit=1.0 if target.maximise else agents.costs[0],
        best_plan=best_plan,
        description=f"{opening} and {length}. The agent {acting}.",
        settings=settings | fixed | {"agent": kind, "steps": problem.steps, "score": target.name},
    )
    # Unlike a traced agent, one with the usual settings can say what is wrong with the options.
    jax.eval_shape(lambda: chosen.agent(**{name: x.usual for name, x in chosen.ranges.items()}))
    return chosen


def _check_effort(cells: int, seeds: int, fresh_seeds: int, episodes: int = 1) -> None:
    if (count := episodes * max(cells * seeds, fresh_seeds)) > _MOST_RESULTS:
        raise ValueError(
            f"The study would keep {count:,} results, but may keep {_MOST_RESULTS:,}. Ask for a "
            "smaller grid, or for fewer seeds or episodes."
        )


def _ranges(agents: Agents, learns: bool) -> dict[str, Range]:
    sizes = *agents.costs, agents.usual_temperature
    temperature = Range(
        usual=agents.usual_temperature,
        likely=(min(sizes) / 100, max(sizes) * 3),
        limits=(min(sizes) / 1e8, max(sizes) * 1e4),
    )
    if not learns:
        return {"weight": WEIGHT, "temperature": temperature}
    return {
        "weight": WEIGHT,
        "forgetting": dataclasses.replace(WEIGHT, likely=(agents.shortest_memory, 0.999)),
        "temperature": temperature,
        "prior": Range(usual=1.0, likely=(0.01, 10.0), limits=(1e-6, 1e6)),
    }
