"""Running an agent in a Gymnasium environment, through `reset` and `step` alone."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Numeric, PyTree, Table
from dfpd_jax.core.checks import check_count
from dfpd_jax.core.records import either
from dfpd_jax.core.sampling import as_key, derive
from dfpd_jax.core.varying import check_durations
from dfpd_jax.loop.failures import decision_fault
from dfpd_jax.loop.protocols import Agent, require_methods, takes_loss
from dfpd_jax.readers.environments import action_names, opened
from dfpd_jax.readers.spaces import numberings
from dfpd_jax.tabular.ordering import Names, names_of
from dfpd_jax.tabular.plans import Plan, as_agent
from dfpd_jax.xla.caching import bind_objects
from dfpd_jax.xla.tracing import is_numeric, is_traced, select_leaves

if TYPE_CHECKING:
    import gymnasium
    import xarray

type _Event = Mapping[str, np.ndarray | float]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LiveRun:
    """What happened in a live run of `T` steps, in which `E` episodes ended.

    Attributes:
        history: Along "step", `[T]`: `states`, `actions` and `next_states`, counted from 0,
            `rewards`, `terminated`, `truncated`, `rules` `[T, A]`, and the agent's `decision.info`
            under names that start with `info_`. Along "episode", `[E]`: `returns` and `lengths`.
            The coordinates "state" and "action" hold the labels.
        memory: The agent's memory at the end.
    """

    history: "xarray.Dataset"
    memory: PyTree

    @property
    def returns(self) -> np.ndarray:
        """`[E]`, the sum of the rewards in each episode that ended."""
        return self.history["returns"].values


def run_gymnasium(
    key: Array,
    env: "gymnasium.Env | str",
    agent: Agent | Table,
    *,
    steps: int | None = None,
    episodes: int | None = None,
) -> LiveRun:
    """Runs an agent in a Gymnasium environment with discrete spaces. It needs no table `P`.

    The environment is reset whenever an episode is terminated or truncated, and the agent keeps
    its memory. Only termination reaches the agent as `done`. A plan with a horizon starts again
    with each episode. For any other agent `t` counts the steps of the whole run, whereas in
    `evaluate(episodes=...)` it starts again too. The realised loss is minus the reward.

    Args:
        key: A random key, which also seeds the environment.
        env: An environment, or its id.
        agent: A plan, an adaptive agent, a bare rule `[S, A]` or your own agent. One with a state
            more than the environment is told that episodes terminate there, as in `from_gymnasium`.
        steps: Stop after this many steps.
        episodes: Stop after this many episodes, if that comes first.

    Returns:
        The steps and the episodes, and the agent's last memory.

    Raises:
        ValueError: If the agent does not fit the environment, or fails.

    Example:
        >>> cliff = dfpd.from_gymnasium("CliffWalking-v1")
        >>> plan = dfpd.solve(cliff.true_model, cliff.ideal, horizon=100, temperature=0.01)
        >>> dfpd.run_gymnasium(jax.random.key(0), "CliffWalking-v1", plan, episodes=3).returns
        array([-13., -13., -13.])
    """
    key = as_key(key)
    if is_traced((key, agent)):
        raise ValueError(
            "run_gymnasium calls Python at each step, so it cannot be used under jit, vmap, grad "
            "or sweep. Use dfpd.evaluate on the problem from dfpd.from_gymnasium."
        )
    if steps is None and episodes is None:
        raise ValueError("Say how long to run: give steps, episodes or both.")
    steps = None if steps is None else check_count("steps", steps)
    episodes = None if episodes is None else check_count("episodes", episodes)
    with opened(env) as made:
        observations, moves = numberings(made)
        driver = _Driver(derive(key, 0), _admit(agent, made, steps))
        seed = int(jax.random.key_data(derive(key, 1))[0])
        events = list(itertools.islice(_play(made, driver, seed, episodes), steps))
        labels = {"state": observations.labels, "action": action_names(made) or range(len(moves))}
    return LiveRun(history=_history(events, labels), memory=driver.memory)


def _admit(agent: Agent | Table, env: "gymnasium.Env", steps: int | None) -> Agent:
    (observations, moves), own = numberings(env), names_of(agent)
    states, actions = len(observations), len(moves)
    names = Names(
        _shared_names(own.states, observations.names, states),
        _shared_names(own.actions, action_names(env), actions),
    )
    agent = as_agent(agent, (states, actions), (states + 1, actions), names=names)
    require_methods("An agent", agent, "init", "act", "update")
    check_durations(steps, "number of steps", agent=agent)
    return agent


def _shared_names(
    own: Sequence[str] | None, known: tuple[str, ...] | None, count: int
) -> tuple[str, ...] | None:
    """The names that an agent's `own` must agree with, for a space whose names may be `known`."""
    if own is None:
        return None
    names = known or tuple(map(str, range(count)))
    if len(own) != count + 1:
        return names
    extra = set(own) - set(names)  # The state in which episodes end comes last.
    return (*names, *extra) if len(extra) == 1 else tuple(map(str, range(count + 1)))


class _Driver:
    """An agent with its memory, and with its methods compiled for calls from Python."""

    def __init__(self, key: Array, agent: Agent) -> None:
        numbers, rebuild = select_leaves(agent, is_numeric)
        # A typed key takes longer to pass to compiled code than its data does.
        numbers, bits = jax.device_put((numbers, jax.random.key_data(key)))
        init, self._act, self._update = (
            bind_objects(_probe, method, rebuild(numbers), bits)
            for method in (_init, _act, _update)
        )
        self.agent, self.memory, self._key = agent, init(), key

    def act(self, step: int, t: int, state: int) -> dict[str, np.ndarray]:
        """What to record of the decision."""
        report, converged, memory = self._act(self.memory, np.array([step, t, state], np.int32))
        if not converged:
            # Compiled code cannot say why, but with concrete numbers an agent raises its own error.
            self.agent.act(derive(self._key, step), self.memory, t, state)
            raise ValueError(f"At step {step}, the agent's decision is marked as not converged.")
        self.memory = memory
        return {name: np.array(x) for name, x in report.items()}

    def update(self, transition: Sequence[int], loss: float) -> None:
        """Tells the agent of the state, the action, the next state, and how the episode ended."""
        if self.memory is not None:
            self.memory = self._update(self.memory, np.array(transition, np.int32), loss)


def _init(agent: Agent, bits: Array) -> PyTree:
    return agent.init()


def _act(
    agent: Agent, bits: Array, memory: PyTree, instant: Array
) -> tuple[dict[str, Array], Flag, PyTree]:
    step, t, state = instant
    key = derive(jax.random.wrap_key_data(bits, impl="threefry2x32"), step)
    decision, memory = agent.act(key, memory, t, state)
    require_methods("The decision that act returns", decision, "action", "rule")
    info = {f"info_{name}": x for name, x in getattr(decision, "info", {}).items()}
    report = {"actions": jnp.asarray(decision.action), "rules": jnp.asarray(decision.rule)}
    return report | info, getattr(decision, "converged", True), memory


def _update(agent: Agent, bits: Array, memory: PyTree, transition: Array, loss: Numeric) -> PyTree:
    state, action, next_state, terminated, truncated = transition
    told = {"loss": loss} if takes_loss(agent) else {}
    memory = agent.update(memory, state, action, next_state, terminated == 1, **told)
    if hasattr(agent, "end_episode"):
        return either(truncated == 1, agent.end_episode(memory), memory)
    return memory


def _probe(agent: Agent, bits: Array) -> tuple[PyTree, None]:
    """Calls every method, on numbers that are not known."""
    unknown, first = jnp.tile(bits, 3).astype(jnp.int32), agent.init()
    acted = _act(agent, bits, first, unknown[:3])
    return (
        first,
        acted,
        _update(agent, bits, acted[-1], unknown[:5], unknown[5].astype(float)),
    ), None


def _play(
    env: "gymnasium.Env", driver: _Driver, seed: int, episodes: int | None
) -> Iterator[_Event]:
    """Plays episodes, and yields each step once the agent has learnt from it."""
    observations, moves = numberings(env)
    horizon = driver.agent.horizon if isinstance(driver.agent, Plan) else None
    has_end_state = getattr(driver.agent, "size", None) == (len(observations) + 1, len(moves))
    clock = itertools.count()
    for episode in itertools.islice(itertools.count(), episodes):
        state = observations.number(env.reset(seed=None if episode else seed)[0])
        for age, step in enumerate(clock):
            if age == horizon:
                raise ValueError(
                    f"An episode has outlasted the plan's horizon of {horizon}. Plan further "
                    f"ahead, or make the environment with max_episode_steps={horizon}."
                )
            decision = driver.act(step, step if horizon is None else age, state)
            if fault := decision_fault(decision["actions"], decision["rules"], len(moves)):
                raise ValueError(f"At step {step}, the decision was not lawful: {fault}.")
            action = int(decision["actions"])
            observation, reward, terminated, truncated, _ = env.step(moves.element(action))
            next_state = observations.number(observation)
            told = len(observations) if terminated and has_end_state else next_state
            driver.update((state, action, told, terminated, truncated), -float(reward))
            yield decision | {
                "states": state,
                "next_states": next_state,
                "rewards": float(reward),
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            if terminated or truncated:
                break
            state = next_state


def _history(events: list[_Event], labels: Mapping[str, Iterable[int | str]]) -> "xarray.Dataset":
    import xarray

    columns = {name: np.array([event[name] for event in events]) for name in events[0]}
    ended = columns["terminated"] | columns["truncated"]
    episode, finished = ended.cumsum() - ended, ended.sum()
    variables: dict[str, tuple[str | tuple[str, ...], np.ndarray]] = {
        name: (("step", *(f"{name}_axis_{i}" for i in range(x.ndim - 1))), x)
        for name, x in columns.items()
    }
    variables["rules"] = ("step", "action"), columns["rules"]
    variables["returns"] = "episode", np.bincount(episode, columns["rewards"])[:finished]
    variables["lengths"] = "episode", np.bincount(episode)[:finished]
    return xarray.Dataset(variables, coords={axis: list(x) for axis, x in labels.items()})
