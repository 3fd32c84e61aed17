"""A true linear system, the ideal that it is judged by, and the length of a run."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, PyTree, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import Checks, as_labels, check_constant, check_count
from dfpd_jax.core.records import as_numbers, cast, record, static
from dfpd_jax.core.varying import check_durations, check_horizon, durations, is_varying, unwrap
from dfpd_jax.linear.arrays import Size, as_array, as_covariance, check_array, check_covariance
from dfpd_jax.linear.dynamics import Measures, World, build_instant
from dfpd_jax.linear.ideals import Ideal, require_ideal
from dfpd_jax.linear.models import Model, require_model
from dfpd_jax.linear.plans import Plan, plan_of_feedback
from dfpd_jax.loop.protocols import Agent, Decision, require_methods
from dfpd_jax.loop.spans import Axes
from dfpd_jax.xla.tracing import float_dtype


@record
class Blinkered:
    """An agent that is shown only the first `seen` states."""

    agent: Agent
    seen: int = static()

    def init(self) -> PyTree:
        """The agent's first memory."""
        return self.agent.init()

    def act(self, key: Array, memory: PyTree, t: Index, state: Array) -> tuple[Decision, PyTree]:
        """The agent's decision."""
        return self.agent.act(key, memory, t, state[: self.seen])

    def update(
        self, memory: PyTree, state: Array, action: Array, next_state: Array, done: Flag
    ) -> PyTree:
        """The agent's memory after a transition."""
        return self.agent.update(memory, state[: self.seen], action, next_state[: self.seen], done)


@record
class Problem:
    """A linear closed loop. Build it with `problem`, which describes the fields."""

    # By episode, these stay means per step, and the costs are sums.
    averaged = "state_mean", "state_square", "action_mean", "action_square"

    true_model: Model
    design_model: Model | None
    ideal: Ideal
    start: Table
    start_covariance: Table
    steps: int = static()
    state_names: tuple[str, ...] | None = static()
    action_names: tuple[str, ...] | None = static()

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The sizes, the labels and the kinds of model."""
        yield f"Linear problem: {self.size}, {display.count(self.steps, 'step')}"

        def kind(model: Model | None) -> str:
            if model is None:
                return "none"
            hidden = f", with {display.count(model.hidden, 'hidden state')}" * bool(model.hidden)
            return ("varying" if durations(model=model) else "constant") + hidden

        start = "0" if self.start is None else display.entries(self.start)
        same = self.design_model is self.true_model
        known = {
            "states": display.names(self.state_names or ()),
            "actions": display.names(self.action_names or ()),
            "start": start + " on average" * (self.start_covariance is not None),
            "true_model": kind(self.true_model),
            "design_model": "the true model" if same else kind(self.design_model),
        }
        yield from display.facts({name: x for name, x in known.items() if x})

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        dynamics = self.true_model.A
        return unwrap(dynamics).shape[: -2 - is_varying(dynamics)]

    @property
    def size(self) -> Size:
        """The numbers of states that an agent sees, and of inputs."""
        return self.ideal.size

    @property
    def axes(self) -> Axes:
        """The names and labels of the axes of each measure."""
        labels = {
            "state": self.state_names or range(self.true_model.order),
            "action": self.action_names or range(self.size.inputs),
        }
        return tuple(
            (f"{axis}_{kind}", ((axis, tuple(labels[axis])),))
            for axis in labels
            for kind in ("mean", "square")
        )

    def check(self, checks: Checks) -> None:
        """Checks everything that a run depends on."""
        check_durations(self.steps, "number of steps", true_model=self.true_model, ideal=self.ideal)
        self.ideal.check(checks)
        self.true_model.check(checks, self.size, "true_model")
        order = self.true_model.order
        check_constant("start", self.start)
        check_constant("start_covariance", self.start_covariance)
        check_array(checks, "start", self.start, (order,), "[state]")
        check_covariance(checks, "start_covariance", self.start_covariance, order, "state")

    def admit(self, agent: Agent | Table) -> Agent:
        """Checks that `agent` fits this problem. A bare feedback `[U, X]` becomes a plan."""
        agent = fitted(agent, self.true_model)
        if isinstance(agent, Plan):
            check_horizon(agent.horizon, self.steps)
        if not self.true_model.hidden:
            return agent
        require_methods("An agent", agent, "init", "act", "update")
        return Blinkered(agent=agent, seen=self.size.states)

    def prepare(self) -> World | Problem:
        """What a simulation runs. A subclass keeps its own methods."""
        return self.world() if type(self) is Problem else self

    def world(self) -> World:
        """The problem, checked and ready to run."""
        parts = self.true_model, self.ideal, self.start, self.start_covariance
        model, ideal, start, covariance = cast(parts, float_dtype(parts))
        checks = Checks(traced=True)
        self.check(checks)
        return World(
            instant=build_instant(model, ideal),
            start=jnp.zeros(model.order, float_dtype(parts)) if start is None else start,
            start_covariance=covariance,
            valid=checks.passed,
            steps=self.steps,
        )

    def expectation(self, agent: Agent) -> Measures | None:
        """The exact means of the measures for a plan with a fixed pointer, and otherwise None."""
        return self.expectation_by(None, agent)

    def expectation_by(self, axis: str | None, agent: Agent) -> Measures | None:
        """The same at each "step", or for one "episode", which is a whole run."""
        if (plan := exact_plan(self, agent)) is None:
            return None
        means = self.world().expectation(plan, per_step=axis == "step")
        if axis != "episode":
            return means
        sums = {name: x * self.steps for name, x in means.items() if name not in self.averaged}
        return means | sums | {"length": jnp.full_like(means["cost"], self.steps)}

    def reset(self, key: Array) -> Array:
        """Draws a first state, `[N]`."""
        return self.world().reset(key)

    def step(self, key: Array, t: Index, state: Table, action: Table) -> tuple[Array, bool]:
        """Draws the next state, `[N]`, from a `state`, `[N]`, and an `action`, `[U]`.

        No episode ever ends.
        """
        return self.world().step(key, t, state, action)

    def measure(self, t: Index, state: Table, decision: Decision, next_state: Table) -> Measures:
        """One step's contribution to each measure of a score."""
        return self.world().measure(t, state, decision, next_state)


def exact_plan(problem: Problem, agent: Agent) -> Plan | None:
    """The plan behind an admitted agent, if its score in `problem` has a closed form."""
    plan = agent.agent if isinstance(agent, Blinkered) else agent
    if isinstance(plan, Plan) and plan.excess is None and type(problem) is Problem:
        return plan
    return None


def fitted(agent: Agent | Table, model: Model) -> Agent:
    """Checks that `agent` fits `model`, and returns it. A bare feedback becomes a plan."""
    if isinstance(agent, jax.Array | np.ndarray | list | tuple):
        feedback = as_numbers("the feedback", agent)
        check_array(Checks(), "the feedback", feedback, model.size[::-1], "[input, state]")
        return plan_of_feedback(cast(feedback, float_dtype((model, feedback))))
    size = getattr(agent, "size", None)
    if isinstance(size, tuple) and (not isinstance(size, Size) or size != model.size):
        kind = size if isinstance(size, Size) else "a tabular problem"
        raise ValueError(f"The agent is for {kind}, but the linear system shows {model.size}.")
    return agent


def problem(
    *,
    true_model: Model,
    ideal: Ideal,
    steps: int,
    start: Table = None,
    start_covariance: Table = None,
    design_model: Model | None = None,
    state_names: Iterable[object] | None = None,
    action_names: Iterable[object] | None = None,
) -> Problem:
    """Builds a linear problem for agents to act in. `N` counts the hidden states too.

    Args:
        true_model: How the system really moves, from `linear.model`.
        ideal: The yardstick of every score, at temperature 1 and undiscounted.
        steps: The length of a run.
        start: `[N]`, the first state, or its mean. By default 0.
        start_covariance: `[N, N]`, or its diagonal `[N]`. By default the first state is certain.
        design_model: What a designer believes. By default the true model, unless that has hidden
            states.
        state_names: `N` labels for the states, which results and figures keep in this order.
        action_names: `U` labels for the inputs.

    Returns:
        A problem for `simulate`, `evaluate` and `evaluate_exact`.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> model = dfpd.linear.model(1.0, 1.0, noise=1.0)
        >>> ideal = dfpd.linear.ideal(state_covariance=1.0, action_covariance=1.0)
        >>> problem = dfpd.linear.problem(true_model=model, ideal=ideal, steps=4)
        >>> print(dfpd.evaluate_exact(problem, [[0.0]]).state_square)
        [2.5]
    """
    require_model("true_model", true_model, may_hide=True)
    require_ideal(ideal)
    result = Problem(
        true_model=true_model,
        design_model=None if true_model.hidden else true_model,
        ideal=ideal,
        start=as_array("start", start, 1),
        start_covariance=as_covariance("start_covariance", start_covariance),
        steps=check_count("steps", steps),
        state_names=as_labels("state_names", state_names, true_model.order),
        action_names=as_labels("action_names", action_names, true_model.size.inputs),
    )
    result.check(Checks())
    if design_model is None:
        return result
    require_model("design_model", design_model)
    design_model.check(Checks(), ideal.size, "design_model")
    check_durations(result.steps, "number of steps", design_model=design_model)
    return dataclasses.replace(result, design_model=design_model)
