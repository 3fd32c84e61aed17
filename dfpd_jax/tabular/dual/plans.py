"""The exact design for an agent that learns as it acts."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, Numeric, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import Checks, check_constant, check_count, has_failed, nan_unless
from dfpd_jax.core.options import Options, option_fields
from dfpd_jax.core.records import cast, record, static
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.varying import check_durations, is_varying, unwrap
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.tabular.dual.nodes import Layout, Nodes, list_nodes
from dfpd_jax.tabular.dual.recursion import Learning, instant_at, node_backup, recurse
from dfpd_jax.tabular.finite import step_rules
from dfpd_jax.tabular.ideals import Ideal, require_ideal
from dfpd_jax.tabular.learning import Dirichlet
from dfpd_jax.tabular.naming import Labels
from dfpd_jax.tabular.plans import check_instant, decide
from dfpd_jax.tabular.transitions import aligned, entries
from dfpd_jax.xla.operations import pick, take
from dfpd_jax.xla.tracing import float_dtype, is_traced, unfolded


@record
class DualPlan:
    """The best way to act while learning, which is also an agent. Build it with `dual_plan`.

    Its memory is the number of the node that it has reached. Each episode starts from the first.

    Attributes:
        value: `[]`, the value at the start, averaged over the learner's belief.
        converged: False, with the value NaN, if traced input was invalid.
        horizon: `T`.
        node_count: The number of pairs of a state and counts that were backed up.
        state_names: Those of the ideal, or None.
        action_names: Likewise.
    """

    value: Array
    converged: Array
    horizon: int = static()
    node_count: int = static()
    state_names: tuple[str, ...] | None = static()
    action_names: tuple[str, ...] | None = static()
    learning: Learning
    nodes: Nodes
    twins: Array
    node_values: Array
    dead: Array

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The size and the value."""
        yield f"DualPlan: horizon {self.horizon:,}, {display.count(self.node_count, 'node')}"
        yield f"value  {display.number(self.value)}"

    @property
    def size(self) -> tuple[int, ...]:
        """The numbers of states and actions."""
        return self.learning.evidence.shape[-3:-1]

    def init(self) -> Array:
        """The first node."""
        return jnp.int32(self.size[0])

    def act(self, key: Array, memory: Array, t: Index, state: Index) -> tuple[Decision, Array]:
        """Draws the action for what has been seen so far."""
        check_instant(t, state, self.size[0], None)
        decision, memory = _follow(as_key(key), self, memory, t, state)
        if has_failed(decision.converged):
            raise ValueError(
                f"The dual plan does not cover state {state} at step {t}. It covers "
                f"{display.count(self.horizon, 'step')} from its start, by transitions to which "
                "the learner's prior gives some probability."
            )
        return decision, memory

    def update(
        self, memory: Array, state: Index, action: Index, next_state: Index, done: Flag
    ) -> Array:
        """Moves to the node that has counted this transition."""
        return _advance(self, memory, state, action, next_state, done)

    def end_episode(self, memory: Array) -> Array:
        """Returns to the first node."""
        return self.init()

    def _holds(self, node: Array, state: Array) -> Array:
        return (node >= self.init()) & (self.nodes.states[self._place(node)] == self.twins[state])

    def _place(self, node: Array) -> tuple[Array, Array]:
        return jnp.divmod(jnp.maximum(node - self.init(), 0), self.nodes.states.shape[1])


@jax.jit
def _follow(
    key: Array, plan: DualPlan, node: Array, t: Array, state: Array
) -> tuple[Decision, Array]:
    node, nodes = jnp.where(t == 0, plan.init(), node), plan.nodes
    place = plan._place(node)
    later, step = take(plan.node_values, nodes.children[place]), nodes.times[place[0]]
    instant = instant_at(plan.learning, step, plan.dead[step + 1])
    stage, result = node_backup(instant, nodes.states[place], nodes.seen[place], later)
    rules = step_rules(stage, later, result, plan.learning.options.ties)
    valid = plan.converged & plan._holds(node, state)
    return decide(key, rules.optimal_weight, rules.soft_rule, rules.free_rule, valid), node


@jax.jit
def _advance(
    plan: DualPlan, node: Array, state: Array, action: Array, next_state: Array, done: Array
) -> Array:
    prior = plan.learning.prior
    taken = (aligned(jnp.arange(plan.size[0]), prior) == next_state) & (entries(prior) > 0)
    place = plan._place(node)
    taken = pick(pick(taken, state), action) & plan._holds(node, state)
    child = jnp.where(taken, plan.nodes.children[*place, action], -1).max()
    return jnp.where(done, plan.init(), child)


def dual_plan(
    ideal: Ideal,
    learner: Dirichlet,
    *,
    horizon: int,
    start: int | str = 0,
    weight: Table = 1.0,
    pointer: str = "optimal",
    temperature: Numeric = 1.0,
    gamma: Numeric = 1.0,
    ties: str = "soft",
) -> DualPlan:
    """Finds the best rule for an agent that learns as it acts, over all that it may come to know.

    It explores exactly as much as pays, on average over the learner's belief. The work grows as a
    power of the horizon, whose exponent is the number of counts to learn, so this is a yardstick
    for small problems.

    Args:
        ideal: The aims, from `ideal`.
        learner: A learner from `dirichlet`. Forgetting makes the work grow exponentially.
        horizon: The number of steps.
        start: The first state, by number or by name. It cannot be traced.
        weight: w, a scalar or `[S]`, which may be `varying`.
        pointer: "optimal" or "fixed".
        temperature: What the stage cost is divided by.
        gamma: The discount on the future.
        ties: "soft", "first" or "last".

    Returns:
        An agent, whose `value` is one number, with gradients in the ideal, the prior and the
        options. Under tracing, invalid values make it NaN and not `converged`.

    Raises:
        ValueError: If a shape or a concrete value is wrong, or the nodes would not fit in memory.

    Example:
        >>> bandit = dfpd.examples.bandit(arms=2)
        >>> learner = dfpd.dirichlet(prior=1.0, groups=[[0, 1], [0, 1]])
        >>> plan = dfpd.dual_plan(dfpd.ideal(loss=bandit.ideal.loss), learner, horizon=2)
        >>> print(f"{-12 * plan.value:.1f}")
        13.0
    """
    require_ideal(ideal)
    if type(learner) is not Dirichlet:  # A subclass's own methods would be passed over.
        raise ValueError(
            f"learner must come from dfpd.dirichlet(), but is a {type(learner).__name__}."
        )
    check_constant("A dual plan's forgetting", learner.forgetting)
    numbers = {"weight": weight, "temperature": temperature, "gamma": gamma, "tolerance": 0.0}
    ideal, numbers = ideal.matched(learner, numbers)
    horizon = check_count("horizon", horizon)
    options = Options(**option_fields(pointer=pointer, ties=ties, horizon=horizon, **numbers))
    check_durations(horizon, "horizon", ideal=ideal, weight=options.weight)
    layout = _layout(ideal, learner, options.weight, start, horizon)
    ideal.planner(options).check(Checks(), layout.rows.shape)
    if not is_traced(options.weight) and np.all(unwrap(options.weight) == 1):
        options = dataclasses.replace(options, pointer="fixed")  # The same design, with less work.
    nodes, count = list_nodes(layout)
    learning, values, dead, value, converged = _design(
        ideal, learner, options, nodes, layout.forgets
    )
    if has_failed(converged):
        raise ValueError(
            "The dual plan's value is not finite. Either no rule can keep clear of what is "
            "forbidden, or the values overflowed, and a higher temperature would help."
        )
    return DualPlan(
        value=value,
        converged=converged,
        horizon=horizon,
        node_count=count,
        state_names=ideal.state_names,
        action_names=ideal.action_names,
        learning=learning,
        nodes=nodes,
        twins=jnp.asarray(layout.twins),
        node_values=values,
        dead=dead,
    )


def _layout(
    ideal: Ideal, learner: Dirichlet, weight: Table, start: int | str, horizon: int
) -> Layout:
    """Where tracing hides which transitions are possible, all are taken to be."""
    forgets = is_traced(learner.forgetting) or bool(np.any(np.asarray(learner.forgetting) != 1))
    with jax.ensure_compile_time_eval():
        hidden = is_traced(learner.prior) and not np.ndim(learner.prior)
        belief = (dataclasses.replace(learner, prior=1.0) if hidden else learner).init(ideal)
    if is_traced((start, belief.successors, belief.leaders)):
        raise ValueError(
            "start, successors and groups decide which nodes there are, so they cannot be traced."
        )
    shape = states, actions, _ = belief.prior.shape
    terminal, labels = ideal.terminal(states), Labels("state", ideal.state_names or states)
    if np.ndim(start):
        raise ValueError(f"start must be one state, but is {start!r:.80}.")
    (start,) = labels.find("start", start)
    if terminal[start]:
        raise ValueError(f"start is state {start}, but that is terminal.")
    own = np.arange(states * actions).reshape(states, actions)
    following = np.arange(states) if belief.successors is None else np.asarray(belief.successors)
    rows = own if belief.leaders is None else np.asarray(belief.leaders)
    successors = np.broadcast_to(following, shape)
    by_state: tuple[Table, ...] = (
        rows,
        successors,
        terminal,
        weight,
        ideal.model,
        ideal.rule,
        ideal.loss,
    )
    by_state += ideal.model_excess, ideal.rule_excess, ideal.extra_loss
    return Layout(
        successors=successors,
        possible=np.ones(shape, bool) if is_traced(belief.prior) else np.asarray(belief.prior) > 0,
        rows=rows,
        twins=_twins(by_state, states),
        terminal=terminal,
        start=start,
        horizon=horizon,
        forgets=forgets,
    )


def _twins(tables: Table, states: int) -> np.ndarray:
    """`[S]`, for each state the first with the same rows in all the `tables`, as in a bandit."""
    found = [(unwrap(x), is_varying(x)) for x in jax.tree.leaves(tables, is_varying)]
    parts = [(x, axis) for x, axis in found if np.ndim(x) > axis]
    if is_traced(parts):
        return np.arange(states, dtype=np.int32)
    firsts: dict[bytes, int] = {}
    rows = (
        b"".join(np.asarray(x).take(s, int(i)).tobytes() for x, i in parts) for s in range(states)
    )
    return np.array([firsts.setdefault(row, s) for s, row in enumerate(rows)], np.int32)


@jax.jit(static_argnums=4)
def _design(
    ideal: Ideal, learner: Dirichlet, options: Options, nodes: Nodes, forgets: bool
) -> tuple[Learning, Array, Array, Array, Array]:
    checks, belief = Checks(traced=True), learner.init(ideal)
    size = belief.shape[0], belief.shape[1]
    ideal.planner(options).check(checks, size)
    learning = Learning(
        prior=belief.table(belief.prior),
        evidence=belief.evidence,
        forgetting=jnp.broadcast_to(learner.forgetting, size) if forgets else None,
        ideal=ideal,
        options=options,
    )
    learning = cast(learning, float_dtype(learning))
    assert options.horizon is not None
    values, dead = recurse(learning, unfolded(nodes), options.horizon)
    value = values[size[0]] * learning.options.temperature
    converged = checks.passed & jnp.isfinite(value + 0 * belief.evidence.sum())
    converged &= ~dead[0, nodes.states[0, 0]]
    return learning, values, dead, nan_unless(value, converged), converged
