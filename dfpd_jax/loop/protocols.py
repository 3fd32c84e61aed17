"""The methods of agents, learners, planners, ideals and problems: pure, and for one instance."""

import dataclasses
import inspect
from typing import Any, Protocol

from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Action, Belief, Flag, Index, Model, PyTree, State
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record

type ProblemSize = tuple[int, int]
"""The numbers of states and actions, or the lengths of a linear state and action."""

type FamilyIdeal = Any
"""An ideal of a learner's own family of models, which shows more than the protocol `Ideal` does."""


@record
class Decision:
    """What an agent does at one step.

    Attributes:
        action: The action taken: its number, or `[U]` for a linear problem.
        rule: The distribution that it was drawn from. For a tabular problem this is `[A]`, and
            one-hot if the agent is deterministic.
        info: Arrays to record in `run.info`.
        converged: False if the agent failed, which spoils the run.
    """

    action: Action
    rule: PyTree
    info: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    converged: Flag = True


class Agent[Memory = PyTree](Protocol):
    """Chooses actions. Its memory is any pytree of arrays whose shapes and types stay the same.

    If its `update` takes a keyword `loss`, that is given the step's realised loss. It may also have
    `end_episode(memory)`, which gives the memory after a live episode has been cut short.
    """

    def init(self) -> Memory:
        """The memory at the start of a run."""

    def act(self, key: Array, memory: Memory, t: Index, state: State) -> tuple[Decision, Memory]:
        """The decision at step `t` of the run or the episode, from 0, and the new memory."""

    def update(
        self, memory: Memory, state: State, action: Action, next_state: State, done: Flag
    ) -> Memory:
        """The memory after a transition. `done` says that `next_state` is terminal."""


class Learner(Protocol):
    """Estimates a model from transitions.

    Its belief is any pytree of arrays whose shapes and types stay the same. It may also have:

    - `size`, `state_names` and `action_names`, of the problems that it fits;
    - `check(checks, size)`, which checks its own numbers;
    - `with_forgetting(factor)`, the same learner with another forgetting factor;
    - `sample(key, belief)`, a model drawn from the posterior;
    - `information_gain(belief)`, `[S, A]`, what each action is expected to tell it, in nats;
    - `departure(belief, state)`, `[A, K]`, one state's model less the prior's, which settles ties.
    """

    def init(self, ideal: FamilyIdeal) -> Belief:
        """The belief before any data. The agent's ideal shows the sizes and what is allowed."""

    def update(self, belief: Belief, state: State, action: Action, next_state: State) -> Belief:
        """The belief after one transition."""

    def model(self, belief: Belief) -> Model:
        """The model to plan on."""

    def log_predictive(
        self, belief: Belief, state: State, action: Action, next_state: State
    ) -> Array:
        """`[]`, the log probability of a transition, before it is learnt."""


class Planner(Protocol):
    """Designs a rule for whatever model it is given, starting from what it found last time."""

    def check(self, checks: Checks, size: ProblemSize | None) -> None:
        """Checks the ideal and the options, for problems of `size` if that is not None."""

    def init(self, model: Model) -> Array:
        """What the first design starts from."""

    def decide(
        self, key: Array, start: Array, model: Model, t: Index, state: State
    ) -> tuple[Decision, Array]:
        """Plans on `model` and draws an action. Also returns what to start from next time.

        If the learner has a method `departure`, its result is passed by that keyword.
        """


class Ideal(Protocol):
    """What an adaptive agent needs of an ideal, whichever family of models that is for."""

    @property
    def size(self) -> ProblemSize | None:
        """The size of the problems that it fits, or None if that is not known."""

    def planner(self, options: Options) -> Planner:
        """What the agent plans with."""

    def blank_step(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """A state and an action, to hold their places in the agent's memory."""


class Environment(Protocol):
    """A problem to act in.

    It may also have any of these, as the built-in problems do:

    - `axes`, the names and labels of the measures' axes;
    - `admit(agent)`, which checks an agent and returns it, or one that stands for it;
    - `prepare()`, which does work that all steps share and returns an object to run instead;
    - `expectation(agent)`, the exact means of the measures, or None where they are not known;
    - `expectation_by(axis, agent)`, wherever those are known, the same at each "step" or for any
      one "episode";
    - `averaged`, the names of the measures that an episode averages over its steps. It sums others;
    - `ending(state, done)`, further measures of the state in which an episode ends;
    - `loss(t, state, action, next_state)`, the realised loss. By default, the measure "cost";
    - `diagnose(decision)`, which says what is unlawful in the decision of a failed step, or None.
    """

    @property
    def steps(self) -> int:
        """The length of a run."""

    def reset(self, key: Array) -> State:
        """Draws a first state."""

    def step(self, key: Array, t: Index, state: State, action: Action) -> tuple[State, Flag]:
        """Draws the next state, and says whether it ends an episode."""

    def measure(
        self, t: Index, state: State, decision: Decision, next_state: State
    ) -> dict[str, Array]:
        """Named arrays whose means over a run make the score. A NaN marks the run as invalid."""


def takes_loss(agent: Agent) -> bool:
    """Whether an agent's `update` is to be given the realised loss."""
    if hasattr(agent, "takes_loss"):
        return agent.takes_loss
    return "loss" in inspect.signature(agent.update).parameters


def require_methods(name: str, x: object, *methods: str) -> None:
    """Refuses an object that lacks part of a protocol."""
    missing = [method for method in methods if not hasattr(x, method)]
    if missing:
        raise ValueError(
            f"{name} must have {', '.join(methods)}, but this {type(x).__name__} has no "
            f"{', '.join(missing)}. Are the arguments in the right order?"
        )
