"""Problems from the transition tables of Gymnasium environments.

An environment's `P[state][action]` lists outcomes `(probability, next_state, reward, terminated)`.
There an outcome ends an episode, whereas here a state does.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from dfpd_jax.aliases import Model, Table
from dfpd_jax.core.checks import Checks, check_index, check_shape
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import as_numbers
from dfpd_jax.readers import DEFAULT_STEPS
from dfpd_jax.readers.auditing import Outcomes, check_behaviour, check_classes
from dfpd_jax.readers.spaces import Element, Key, Numbering, numberings
from dfpd_jax.tabular.ideals import ideal
from dfpd_jax.tabular.problems import Problem, problem
from dfpd_jax.tabular.sparse import sparse_model

if TYPE_CHECKING:
    import gymnasium

type _Transitions = Mapping[Key, Mapping[Key, Iterable[tuple[float, Element, float, bool]]]]

_MOST_DENSE_STATES = 1024

_ACTION_NAMES = {
    "CliffWalkingEnv": ("up", "right", "down", "left"),
    "FrozenLakeEnv": ("left", "down", "right", "up"),
    "TaxiEnv": ("south", "north", "east", "west", "pick up", "drop off"),
}


class _Names(TypedDict):
    state_names: tuple[str, ...] | None
    action_names: tuple[str, ...] | None


def from_gymnasium(
    env: "gymnasium.Env | str",
    *,
    steps: int | None = None,
    sparse: bool | None = None,
    start: int | Table | None = None,
    trust_table: bool = False,
) -> Problem:
    """Reads a Gymnasium environment that has a table `P`, such as FrozenLake, CliffWalking or Taxi.

    States and actions keep their order, the loss is minus the reward, and the ideal rule is
    uniform. If episodes can both pass through a state and end in it, one more state is added
    after the others. It is called "terminated", and every episode ends there.

    Args:
        env: An environment with discrete spaces, or its id.
        steps: The length of a run. By default the environment's time limit, or 200 without one.
        sparse: Whether the model is sparse, with a loss `[S, A]`, or dense, with a loss
            `[S, A, S]`. By default it is dense up to 1024 states.
        start: The first state, counted from 0, or a distribution `[S]`. By default the
            environment's `initial_state_distrib`.
        trust_table: Whether to read the table without checking that `step` and `reset` follow it.

    Returns:
        The problem. Spaces with several parts are flattened in C order, and labelled.

    Raises:
        ValueError: If the environment has no table, or one that does not describe its steps.

    Example:
        >>> lake = dfpd.from_gymnasium("FrozenLake-v1")
        >>> lake.size, lake.steps, lake.ideal.terminal_states
        ((16, 4), 100, (5, 7, 11, 12, 15))
    """
    with opened(env) as made:
        wrappers, core = _layers(made)
        if (table := getattr(core, "P", None)) is None:
            raise ValueError(
                f"{type(core).__name__} has no transition table P. If its spaces are discrete, an "
                "agent can learn it in dfpd.run_gymnasium()."
            )
        if not trust_table:
            check_classes(wrappers, core, own_start=start is None)
        observations, moves = numberings(core)
        outcomes, first = _read_table(table, observations, moves), _start(core, start, observations)
        timers = (x for x in wrappers if type(x).__name__ == "TimeLimit")
        limit = min((vars(x)["_max_episode_steps"] for x in timers), default=DEFAULT_STEPS)
        result = _assemble(core, outcomes, first, limit if steps is None else steps, sparse)
        if not trust_table:
            check_behaviour(
                core, outcomes, first if start is None else None, None if steps else limit
            )
    return result


def _assemble(
    env: "gymnasium.Env", outcomes: Outcomes, first: np.ndarray, steps: int, sparse: bool | None
) -> Problem:
    observations, moves = numberings(env)
    terminal, state_names = _terminal_states(outcomes, first), observations.names
    if not terminal[outcomes.next_state[outcomes.terminated]].all():
        redirected = np.where(outcomes.terminated, len(observations), outcomes.next_state)
        outcomes = dataclasses.replace(outcomes, next_state=redirected)
        first, terminal = np.append(first, 0), np.append(terminal, True)
        state_names = (*map(str, observations.keys), "terminated")

    size = len(first), len(moves)
    sparse = size[0] > _MOST_DENSE_STATES if sparse is None else sparse
    model, loss = (_sparse_tables if sparse else _dense_tables)(outcomes, *size)
    names = _Names(state_names=state_names, action_names=action_names(env))
    rule, ends = np.full(size, 1 / size[1]), terminal.nonzero()[0]
    aims = ideal(loss=loss, rule=rule, terminal_states=ends, **names)
    return problem(true_model=model, ideal=aims, steps=steps, start=first, **names)


@contextlib.contextmanager
def opened(env: "gymnasium.Env | str") -> "Iterator[gymnasium.Env]":
    """The environment itself, or one that is made from its id and closed afterwards."""
    import gymnasium

    if isinstance(env, gymnasium.Env):
        yield env
        return
    if not isinstance(env, str):
        raise ValueError(f"env must be one Gymnasium environment or its id, but got {env!r:.80}.")
    try:
        made = gymnasium.make(env)
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {env!r}: {error}") from None
    with made:
        yield made


def action_names(env: "gymnasium.Env") -> tuple[str, ...] | None:
    """The actions' names where they are known, or else those of their `Numbering`."""
    import gymnasium

    wrappers, core = _layers(env)
    altered = any(isinstance(wrapper, gymnasium.ActionWrapper) for wrapper in wrappers)
    altered |= env.action_space != core.action_space
    if type(core).__module__.startswith("gymnasium.envs.toy_text") and not altered:
        return _ACTION_NAMES.get(type(core).__name__)
    return Numbering("action_space", env.action_space).names


def _layers(env: "gymnasium.Env") -> "tuple[list[gymnasium.Env], gymnasium.Env]":
    """The wrappers from the outside in, and the environment inside them."""
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].get_wrapper_attr("env"))
    return layers[:-1], layers[-1]


def _read_table(table: _Transitions, observations: Numbering, moves: Numbering) -> Outcomes:
    rows, state_keys, action_keys = [], observations.keys, moves.keys
    for state, observation in enumerate(state_keys):
        for action, move in enumerate(action_keys):
            try:
                rows += [
                    (state, action, float(p), observations.number(to), float(reward), bool(end))
                    for p, to, reward, end in table[observation][move]
                    if p != 0
                ]
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(
                    f"P[{observation}][{move}] must list outcomes (probability, next_state, "
                    f"reward, terminated) within the observation space, but gave {error!r}."
                ) from None
    if not rows:
        raise ValueError("The table P lists no outcome.")
    outcomes = Outcomes(*map(np.array, zip(*rows, strict=True)))

    def complain(index: tuple[int, ...]) -> str:
        place = f"P[{state_keys[outcomes.state[index]]}][{action_keys[outcomes.action[index]]}]"
        return f"{place} has a probability that is negative or NaN."

    Checks().require(lambda probability: probability > 0, complain, outcomes.probability)
    return outcomes


def _start(env: "gymnasium.Env", start: int | Table | None, observations: Numbering) -> np.ndarray:
    states = len(observations)
    start = getattr(env, "initial_state_distrib", None) if start is None else start
    if start is None:
        raise ValueError(f"{type(env).__name__} has no initial_state_distrib, so give start=.")
    if np.ndim(as_numbers("start", start)) == 0:
        check_index("start", start, states)
        return 1.0 * (np.arange(states) == start)
    shapes = dict.fromkeys([(states,), observations.shape])
    check_shape("start", start, *shapes, meaning="a state, or a distribution [state]")
    return np.array(start, float).ravel()


def _terminal_states(outcomes: Outcomes, start: np.ndarray) -> np.ndarray:
    """`[S]`, true in the states that an episode can end in but cannot pass through.

    States that lead to those without ending, as Taxi's do once the passenger has arrived, are
    beyond any episode's reach. They are terminal too, or their values would count a false ending.
    """
    going_on = ~outcomes.terminated
    tails, heads = outcomes.state[going_on], outcomes.next_state[going_on]
    endings = np.isin(np.arange(len(start)), outcomes.next_state[outcomes.terminated])
    return _reachable(endings & ~_reachable(start > 0, tails, heads), heads, tails)


def _reachable(sources: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """`[S]`, true where some path of edges leads from the `sources`, `[S]`."""
    from scipy.sparse import csgraph, csr_matrix

    graph = csr_matrix((np.ones(len(tails)), (tails, heads)), shape=2 * sources.shape)
    return csgraph.dijkstra(graph, indices=sources.nonzero()[0], min_only=True) < np.inf


def _dense_tables(outcomes: Outcomes, states: int, actions: int) -> tuple[np.ndarray, np.ndarray]:
    shape = states, actions, states
    # The model and the loss, each in NumPy, normalised and on the device.
    require_memory(6 * 8 * math.prod(shape), "A dense table of this size", "Pass sparse=True.")
    model, loss = np.zeros(shape), np.zeros(shape)
    places = outcomes.state, outcomes.action, outcomes.next_state
    np.add.at(model, places, outcomes.probability)
    np.add.at(loss, places, -outcomes.reward * (outcomes.probability / model[places]))
    return model, loss


def _sparse_tables(outcomes: Outcomes, states: int, actions: int) -> tuple[Model, np.ndarray]:
    from scipy.sparse import csr_matrix

    rows, pairs = outcomes.state * actions + outcomes.action, states * actions
    matrix = csr_matrix((outcomes.probability, (rows, outcomes.next_state)), shape=(pairs, states))
    shares = outcomes.probability / np.bincount(rows, outcomes.probability)[rows]
    loss = np.bincount(rows, -outcomes.reward * shares, pairs)
    return sparse_model(matrix), loss.reshape(states, actions)
