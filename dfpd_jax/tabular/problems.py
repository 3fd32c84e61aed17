"""A true system, the ideal that it is judged by, and the length of a run."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import (
    Checks,
    as_labels,
    check_constant,
    check_count,
    check_index,
    check_shape,
)
from dfpd_jax.core.records import as_numbers, cast, record, static
from dfpd_jax.core.varying import check_durations, check_horizon, durations, is_varying
from dfpd_jax.loop.failures import decision_fault
from dfpd_jax.loop.protocols import Agent, Decision
from dfpd_jax.loop.spans import Axes
from dfpd_jax.loop.visits import as_tables
from dfpd_jax.tabular import tables
from dfpd_jax.tabular.dynamics import World, build_world
from dfpd_jax.tabular.expectations import expected
from dfpd_jax.tabular.ideals import Ideal, require_ideal
from dfpd_jax.tabular.ordering import Names, by_labels, names_of, require_order
from dfpd_jax.tabular.plans import Plan, as_agent
from dfpd_jax.tabular.sparse import as_model
from dfpd_jax.tabular.transitions import Transitions, is_sparse
from dfpd_jax.xla.operations import one_hot
from dfpd_jax.xla.tracing import float_dtype, unfolded


@record
class Problem:
    """A tabular closed loop. Build it with `problem`, which describes the fields."""

    true_model: Transitions
    design_model: Transitions
    ideal: Ideal
    start: Array
    steps: int = static()
    state_names: tuple[str, ...] | None = static()
    action_names: tuple[str, ...] | None = static()

    averaged = "state_share", "action_share", "occupancy"

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The sizes, the labels and the kinds of table."""
        states, actions = self.size
        sizes = (states, "state"), (actions, "action"), (self.steps, "step")
        yield f"{type(self).__name__}: {', '.join(display.count(*size) for size in sizes)}"

        def kind(model: Transitions) -> str:
            return ("sparse" if is_sparse(model) else "dense") + varies(model)

        def varies(table: Table) -> str:
            return " (varying)" * bool(durations(table=table))

        def named(numbers: Sequence[int] | np.ndarray) -> str:
            labels = self.state_names
            return display.names([labels[i] for i in numbers] if labels else numbers)

        (starts,) = np.nonzero(np.asarray(self.start, float))
        parts = "model", "rule", "loss", "arrival_loss", "final_loss"
        aims = {name: x for name in parts if (x := getattr(self.ideal, name)) is not None}
        same = self.design_model is self.true_model
        known = {
            "states": display.names(self.state_names or ()),
            "actions": display.names(self.action_names or ()),
            "start": "one of " * (len(starts) > 1) + named(starts),
            "terminal_states": named(self.ideal.terminal_states),
            "true_model": kind(self.true_model),
            "design_model": "the true model" if same else kind(self.design_model),
            "ideal": ", ".join(name + varies(x) for name, x in aims.items()),
        }
        yield from display.facts({name: x for name, x in known.items() if x})

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.start.shape[:-1]

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of states and actions."""
        return tables.model_size("true_model", self.true_model)

    @property
    def axes(self) -> Axes:
        """The names and labels of the axes of each measure."""
        states, actions = self.size
        state = "state", tuple(self.state_names or range(states))
        action = "action", tuple(self.action_names or range(actions))
        return (
            ("state_share", (state,)),
            ("action_share", (action,)),
            ("occupancy", (state, action)),
            ("ending_share", (state,)),
        )

    def check(self, checks: Checks) -> None:
        """Checks everything that a run depends on."""
        check_durations(self.steps, "number of steps", true_model=self.true_model, ideal=self.ideal)
        self.ideal.check(checks, self.size)
        require_order("the ideal", names_of(self.ideal), names_of(self), "Use ideal.in_order().")
        self.ideal.check_model(checks, "true_model", self.true_model)
        check_constant("start", self.start)
        check_shape(
            "start", self.start, self.size[:1], meaning="a state, or a distribution [state]"
        )
        tables.check_rows(checks, "start", self.start)
        checks.require(
            lambda start, terminal: (start == 0) | ~terminal,
            lambda index: f"start includes state {index[0]}, but that is terminal.",
            self.start,
            self.ideal.terminal(self.size[0]),
        )

    def admit(self, agent: Agent | Table) -> Agent:
        """Checks that `agent` fits this problem. A bare rule `[S, A]` becomes a plan."""
        agent = as_agent(agent, self.size, beside=self.true_model, names=names_of(self))
        if isinstance(agent, Plan):
            check_horizon(agent.horizon, self.steps)
        return agent

    def prepare(self) -> World | Problem:
        """What a simulation runs: the tables, worked out once. A subclass keeps its own methods."""
        return self.world() if type(self) is Problem else self

    def world(self) -> World:
        """The tables, checked and ready to run."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Problem)}
        checks, ready = (
            Checks(traced=True),
            dataclasses.replace(Problem(**fields), design_model=None),
        )
        ready = unfolded(cast(ready, float_dtype(ready)))
        ready.check(checks)
        return build_world(ready.true_model, ready.ideal, ready.start, self.steps, checks.passed)

    def expectation(self, agent: Agent) -> dict[str, Array] | None:
        """The exact means of the measures if `agent` is a plan, and otherwise None."""
        return self.expectation_by(None, agent)

    def expectation_by(self, axis: str | None, agent: Agent) -> dict[str, Array] | None:
        """The same at each "step", or for one "episode"."""
        if not isinstance(agent, Plan) or type(self) is not Problem:
            return None
        return expected(self.world(), agent, axis)

    def diagnose(self, decision: Decision) -> str | None:
        """Raises if this problem is invalid, and says what is unlawful in a concrete decision."""
        self.check(Checks())
        return decision_fault(decision.action, decision.rule, self.size[1])

    def reset(self, key: Array) -> Array:
        """Draws a first state."""
        return self.world().reset(key)

    def step(self, key: Array, t: Index, state: Index, action: Index) -> tuple[Array, Flag]:
        """Draws the next state, and says whether it is terminal."""
        return self.world().step(key, t, state, action)

    def measure(
        self, t: Index, state: Index, decision: Decision, next_state: Index
    ) -> dict[str, Array]:
        """One step's contribution to each measure of a score."""
        return as_tables(self.world().measure(t, state, decision, next_state))

    def loss(self, t: Index, state: Index, action: Index, next_state: Index) -> Array:
        """`[]`, the ideal's `loss` and `arrival_loss` for one transition."""
        return self.world().loss(t, state, action, next_state)

    def ending(self, state: Index, done: Flag) -> dict[str, Array]:
        """The measures of the state in which an episode ends."""
        return as_tables(self.world().ending(state, done))


def problem(
    *,
    true_model: Transitions,
    ideal: Ideal,
    steps: int,
    start: Table = 0,
    design_model: Transitions = None,
    state_names: Iterable[object] | None = None,
    action_names: Iterable[object] | None = None,
) -> Problem:
    """Builds a problem for agents to act in.

    Args:
        true_model: `[S, A, S]` or sparse, how the system really moves. It may be `varying`.
        ideal: The yardstick of every score, at temperature 1 and undiscounted.
        steps: The length of a run, which starts again when it reaches a terminal state. In a score
            by episode, the greatest length of an episode.
        start: The first state, by number or by name, or a distribution `[S]`.
        design_model: What a designer believes, in either form. By default, the true model.
        state_names: Labels for the states, which results and figures keep in this order. By default
            those of a labelled model, or of the ideal. Whatever has names is matched by them.
        action_names: Labels for the actions.

    Returns:
        A problem for `simulate`, `evaluate` and `evaluate_exact`.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> ideal = dfpd.ideal(loss=[[1.0], [0.0]])
        >>> flip = [[[0.0, 1.0]], [[1.0, 0.0]]]
        >>> problem = dfpd.problem(true_model=flip, ideal=ideal, steps=4)
        >>> float(dfpd.evaluate_exact(problem, [[1.0], [1.0]]).cost)
        0.5
    """
    require_ideal(ideal)
    labelled, true_model = true_model, as_model("true_model", true_model)
    states, actions = size = tables.model_size("true_model", true_model)
    names = Names(
        as_labels("state_names", state_names, states),
        as_labels("action_names", action_names, actions),
    )
    names = names.filled(names_of(labelled)).filled(names_of(ideal))
    if (ordered := by_labels("true_model", labelled, names)) is not labelled:
        true_model = as_model("true_model", ordered)
    ideal = ideal.in_order(*names)
    result = Problem(
        true_model=true_model,
        design_model=None,
        ideal=ideal,
        start=_start(by_labels("start", start, names), states, names.states),
        steps=check_count("steps", steps),
        state_names=names.states,
        action_names=names.actions,
    )
    result.check(Checks())
    if design_model is not None:
        design_model = as_model("design_model", by_labels("design_model", design_model, names))
        tables.check_model_shape("design_model", design_model, size)
        check_durations(result.steps, "number of steps", design_model=design_model)
        ideal.check_model(Checks(), "design_model", design_model)

    numbers = {"true_model": true_model, "design_model": design_model, "start": result.start}
    dtype = float_dtype((true_model, design_model, ideal))
    stored = {name: cast(tables.stored(table, dtype), dtype) for name, table in numbers.items()}
    if design_model is None:
        stored["design_model"] = stored["true_model"]
    return dataclasses.replace(result, **stored)


def _start(start: Table, states: int, names: tuple[str, ...] | None) -> Table:
    if isinstance(start, str):
        if start not in (names or ()):
            raise ValueError(f"start is {start!r}, which is not among the state_names, {names}.")
        start = (names or ()).index(start)
    if is_varying(start) or np.ndim(as_numbers("start", start)):
        return as_numbers("start", start)
    check_index("start", start, states)
    return (
        one_hot(start, states) if isinstance(start, jax.Array) else np.arange(states) == start
    ) * 1
