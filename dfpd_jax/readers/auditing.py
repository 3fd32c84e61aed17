"""Whether a Gymnasium environment does what its table `P` says.

Its classes are inspected for anything that stands between the table and the caller. Then a copy is
walked at random, which shows faults that the classes cannot, if they are not rare.
"""

import collections
import copy
import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from dfpd_jax.readers import DEFAULT_STEPS
from dfpd_jax.readers.spaces import numberings

if TYPE_CHECKING:
    import gymnasium

# Any other wrapper may change what `step` returns, unknown to the table.
_PASSIVE_WRAPPERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
_STEPS, _LONGEST_EPISODE = 4000, DEFAULT_STEPS
# Over a whole walk, a true table fails by chance less than once in 10,000 times.
_LEAST_CHANCE, _MOST_DEVIATIONS = 1e-9, 6
_REMEDY = (
    "An agent can learn it in dfpd.run_gymnasium(). To read the table regardless, pass "
    "trust_table=True."
)


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """Every outcome that can happen, by state. Each field is `[N]`, and numbering starts at 0."""

    state: np.ndarray
    action: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def check_classes(
    wrappers: "list[gymnasium.Env]", core: "gymnasium.Env", *, own_start: bool
) -> None:
    """Refuses whatever may change a step or, if the environment's `own_start` is read, a reset."""
    for kind in map(type, wrappers):
        if kind.__name__ not in _PASSIVE_WRAPPERS or not kind.__module__.startswith("gymnasium."):
            raise ValueError(
                f"The wrapper {kind.__name__} may change steps in ways that the table P does not "
                "show. Pass env.unwrapped to read the table without it."
            )
    if getattr(core, "fickle_passenger", False):
        raise ValueError("Taxi's table P leaves out the fickle passenger, so it would be wrong.")

    def overrides(name: str) -> bool:
        return len(_definers(core, name)) > 1 or any(name in vars(x) for x in (*wrappers, core))

    if overrides("step"):
        raise ValueError(
            f"This {type(core).__name__} overrides step, so its table P may be untrue. {_REMEDY}"
        )
    if own_start and overrides("reset"):
        raise ValueError(
            f"This {type(core).__name__} overrides reset, so initial_state_distrib may not say "
            "where the first step is taken. Give start=."
        )


def check_behaviour(
    core: "gymnasium.Env", outcomes: Outcomes, start: np.ndarray | None, limit: int | None
) -> None:
    """Refuses an environment whose steps belie the table, or whose resets belie `start`, `[S]`.

    Nor may it cut an episode off before the time `limit`. None leaves either unchecked.
    """
    if not (_definers(core, "step") and _definers(core, "reset")):
        return
    try:
        twin = copy.deepcopy(core)
    except TypeError:  # It holds a window or a connection, which a walk would disturb.
        return
    twin.render_mode = None
    name, (firsts, cut_off, seen) = type(core).__name__, _walk(twin)
    if start is not None and _unlikely(np.bincount(firsts, minlength=len(start)), start):
        raise ValueError(
            f"{name}'s reset does not draw the state of the first step from "
            "initial_state_distrib. Give start=."
        )
    if (shortest := min(cut_off, default=np.inf)) < (limit or 0):
        raise ValueError(
            f"{name}'s step cut an episode off after {shortest} steps, which its table P does not "
            "show. Give its time limit as steps=."
        )

    surprises: list[float] = []
    for (state, action), results in seen.items():
        row = np.arange(*outcomes.state.searchsorted([state, state + 1]))
        row = row[outcomes.action[row] == action]
        listed = 2 * outcomes.next_state[row] + outcomes.terminated[row]
        chances = outcomes.probability[row]
        arrivals, rewards = map(np.array, zip(*results, strict=True))
        kinds = np.union1d(listed, arrivals)
        places, found = kinds.searchsorted(listed), kinds.searchsorted(arrivals)
        totals = np.bincount(places, chances, len(kinds))
        if _unlikely(np.bincount(found, minlength=len(kinds)), totals):
            raise ValueError(
                f"{name}'s step does not follow its table P: from state {state}, action {action} "
                f"leads elsewhere, or with other probabilities. {_REMEDY}"
            )
        expected = np.bincount(places, chances * outcomes.reward[row])[found] / totals[found]
        as_listed = np.isclose(rewards[:, None], outcomes.reward[row][None], atol=0)
        as_listed &= arrivals[:, None] == listed[None]
        surprises += list((rewards - expected)[~as_listed.any(1)])
    # The table may give the mean of a noisy reward.
    if abs(sum(surprises)) > _MOST_DEVIATIONS * np.linalg.norm(surprises):
        raise ValueError(f"{name}'s step pays other rewards than its table P. {_REMEDY}")


def _definers(env: "gymnasium.Env", method: str) -> list[type]:
    """The classes of `env` that define a method, other than Gymnasium's abstract one."""
    import gymnasium

    return [x for x in type(env).__mro__ if method in vars(x) and x is not gymnasium.Env]


def _walk(
    env: "gymnasium.Env",
) -> tuple[list[int], list[int], dict[tuple[int, int], list[tuple[int, float]]]]:
    """The first states, the lengths of the episodes that were cut off, and the steps' results.

    The results are listed by state and action. Each is an arrival and a reward, and an arrival is
    twice the next state, plus 1 if the episode terminated.
    """
    observations, moves = numberings(env)
    firsts, cut_off, seen = [], [], collections.defaultdict(list)
    age, state = _LONGEST_EPISODE, 0
    for step, action in enumerate(np.random.default_rng(1).integers(len(moves), size=_STEPS)):
        if age == _LONGEST_EPISODE:
            age, state = 0, observations.number(env.reset(seed=None if step else 0)[0])
            firsts.append(state)
        observation, reward, terminated, truncated, _ = env.step(moves.element(int(action)))
        next_state = observations.number(observation)
        seen[state, int(action)].append((2 * next_state + bool(terminated), float(reward)))
        if truncated and not terminated:
            cut_off.append(age + 1)
        age, state = _LONGEST_EPISODE if terminated or truncated else age + 1, next_state
    return firsts, cut_off, seen


def _unlikely(counts: np.ndarray, chances: np.ndarray) -> bool:
    """Whether some count lies far in a tail of its binomial distribution."""
    from scipy.special import bdtr, bdtrc

    tries, chances = counts.sum(), chances / (chances.sum() or 1)
    tails = np.minimum(bdtr(counts, tries, chances), bdtrc(counts - 1, tries, chances))
    return bool(tails.min() < _LEAST_CHANCE)
