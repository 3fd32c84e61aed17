"""Rules that are fixed in advance, as agents."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, PyTree, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import Checks, check_index, check_shape, nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import as_numbers, cast, detached, record, static
from dfpd_jax.core.sampling import as_key, derive, draw, uniform
from dfpd_jax.core.varying import Varying, at_time, common_duration, in_time, is_varying, unwrap
from dfpd_jax.loop.protocols import Agent, Decision
from dfpd_jax.tabular.backup import Backup
from dfpd_jax.tabular.ordering import NO_NAMES, Names, by_labels, names_of, require_order
from dfpd_jax.tabular.softening import mix
from dfpd_jax.tabular.tables import check_rows, normalise
from dfpd_jax.xla.choices import drawn
from dfpd_jax.xla.operations import cumulate, pick
from dfpd_jax.xla.tracing import float_dtype, is_traced

_MOST_READY_BYTES = 256 << 20


def decide(key: Array, weight: Array, soft_rule: Array, free_rule: Array, valid: Flag) -> Decision:
    """Draws an action and a pointer in one state, from its `weight` and its two rules, `[A]`.

    The action is drawn first, and the pointer given it. The pair has the same law as in the other
    order, but agents with similar rules then take the same action from the same key.
    """
    weight = nan_unless(weight, valid)
    rule = mix(weight, soft_rule, free_rule)
    action = drawn(draw(key, cumulate(rule)), rule)
    chance = uniform(derive(key, 1), rule.dtype)
    whole, soft = pick(rule, action), weight * pick(soft_rule, action)
    pointer = drawn((chance * whole < soft).astype(jnp.int32), jnp.stack([whole - soft, soft]))
    info = {"pointer": jnp.where(valid, pointer, -1), "optimal_weight": weight}
    return Decision(action=jnp.where(valid, action, -1), rule=rule, info=info, converged=valid)


def check_instant(t: Index, state: Index, states: int, steps: int | None) -> None:
    """Checks the time and the state given to an agent's `act`, as far as they are concrete."""
    check_index("state", state, states)
    if steps is not None:
        check_index("t", t, steps)


def in_range(t: Index, state: Index, states: int, steps: int | None) -> Flag:
    """What `check_instant` requires, as a flag."""
    return (state >= 0) & (state < states) & in_time(t, steps)


@record
class Rules:
    """A plan's tables, at one step or with a first axis for time. `Plan` describes them."""

    optimal_weight: Array
    soft_rule: Array
    free_rule: Array
    model_share: Array | None = None

    @classmethod
    def of(cls, result: Backup, soft_rule: Array, free_rule: Array) -> Rules:
        """The tables of one backup, given its rules with their ties settled."""
        weight, split = result.optimal_weight, result.split
        share = (
            None if split is None else weight * split.given_soft + (1 - weight) * split.given_free
        )
        return cls(
            optimal_weight=weight, soft_rule=soft_rule, free_rule=free_rule, model_share=share
        )

    @property
    def optimal_model_weight(self) -> Array:
        """The probability that the stage cost counts."""
        return self.optimal_weight if self.model_share is None else self.model_share

    @property
    def size(self) -> tuple[int, ...]:
        """The numbers of states and actions."""
        return self.soft_rule.shape[-2:]

    @property
    def rule(self) -> Array:
        """The rule with the pointer summed out."""
        return mix(self.optimal_weight, self.soft_rule, self.free_rule)


@record
class Plan:
    """An optimal design, which is also an agent. A stationary plan has no `T` axis.

    Storing every step's rules can cost more than finding them. A plan may hold its model instead,
    and work them out when they are first asked for.

    Attributes:
        value: `[T, S]`, -ln n before each step, infinite where what is forbidden cannot be
            avoided. A stationary value is absolute if `gamma < 1` or there are terminal states.
            Otherwise it is 0 at the first state where it is finite.
        gain: A stationary plan's cost per step: `backup(value) = value + gain`. It is None for a
            finite horizon.
        converged: False, with every number NaN, if traced input was invalid or the solver failed.
        horizon: `T`, or None.
        source: The rules, or what they follow from.
        state_names: Those of the ideal, or None.
        action_names: Likewise.
    """

    value: Array
    gain: Array | None
    converged: Array
    horizon: int | None = static()
    source: PyTree = dataclasses.field(repr=False)
    state_names: tuple[str, ...] | None = static(default=None, repr=False)
    action_names: tuple[str, ...] | None = static(default=None, repr=False)

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The first states' values at the first step, and their rules if those are stored."""
        states, actions = self.size
        length = "stationary" if self.horizon is None else f"horizon {self.horizon:,}"
        size = f"{display.count(states, 'state')}, {display.count(actions, 'action')}"
        yield f"Plan: {size}, {length}"
        if self.gain is not None:
            yield f"gain  {display.number(self.gain)}"

        def first(table: Array) -> np.ndarray:
            step = () if self.horizon is None else (0,)
            return display.corner(table, *step, slice(display.ROWS))

        columns, more = [("value", first(self.value))], False
        if isinstance(self.source, Rules):
            rules = jax.tree.map(first, self.source)
            columns.append(("optimal_weight", rules.optimal_weight))
            columns += [(f"action {a}", x) for a, x in enumerate(rules.rule.T[: display.COLUMNS])]
            more = actions > display.COLUMNS
        title = "state" if self.horizon is None else "state at step 0"
        shown = [(name, display.cells(x)) for name, x in columns]
        yield from display.table(title, range(states), shown, more=more)
        if not isinstance(self.source, Rules):
            yield "The rules are worked out on demand. plan.rule_at(t) gives those of one step."

    @property
    def rule(self) -> Array:
        """`[T, S, A]`, the rule to apply, with the pointer summed out."""
        return self._table("rule")

    @property
    def optimal_weight(self) -> Array:
        """`[T, S]`, the probability of pointer 1. With separate weights, of the rule's pointer."""
        return self._table("optimal_weight")

    @property
    def optimal_model_weight(self) -> Array:
        """`[T, S]`, the probability that the stage cost counts."""
        return self._table("optimal_model_weight")

    @property
    def soft_rule(self) -> Array:
        """`[T, S, A]`, the rule under pointer 1."""
        return self._table("soft_rule")

    @property
    def free_rule(self) -> Array:
        """`[T, S, A]`, the rule under pointer 0."""
        return self._table("free_rule")

    @property
    def size(self) -> tuple[int, ...]:
        """The numbers of states and actions."""
        if self.converged.ndim:
            raise ValueError("This is a batch of plans. Use it inside jax.vmap, one at a time.")
        return self.source.size

    def rules_at(self, t: Index) -> Rules:
        """The tables of step `t`."""
        if not isinstance(self.source, Rules):
            return nan_unless(self.source.rules_at(t), self.converged)
        if self.horizon is None:
            return self.source
        return at_time(jax.tree.map(lambda x: Varying(values=x), self.source), t)

    def rule_at(self, t: Index) -> Array:
        """`[S, A]`, the rule to apply at step `t`, which needs no memory for the other steps."""
        check_instant(t, 0, self.size[0], self.horizon)
        return _rule_at(self, t)

    def ready(self) -> Plan:
        """The same plan with its rules worked out, unless they are large."""
        if isinstance(self.source, Rules) or 2 * self._rule_bytes > _MOST_READY_BYTES:
            return self
        return dataclasses.replace(self, source=_derive(self, None))

    @property
    def _rule_bytes(self) -> int:
        return self.value.nbytes * self.source.actions

    def _table(self, name: str) -> Array:
        if isinstance(self.source, Rules):
            return getattr(self.source, name)
        known = self.__dict__.setdefault("_derived", {})
        if name in known:
            return known[name]
        remedy = "Ask for one step at a time, with plan.rule_at(t)."
        require_memory(self._rule_bytes * name.endswith("rule"), f"plan.{name}", remedy)
        table = _derive(self, name)
        return table if is_traced(table) else known.setdefault(name, table)

    def init(self) -> None:
        """A plan remembers nothing."""

    def act(self, key: Array, memory: None, t: Index, state: Index) -> tuple[Decision, None]:
        """Draws the action for step `t`. `decision.info` holds the pointer and its weight."""
        check_instant(t, state, self.size[0], self.horizon)
        return _follow(as_key(key), self, t, state), memory

    def update(
        self, memory: None, state: Index, action: Index, next_state: Index, done: Flag
    ) -> None:
        """A plan learns nothing."""


@jax.jit
def _rule_at(plan: Plan, t: Array) -> Array:
    return nan_unless(plan.rules_at(t).rule, in_time(t, plan.horizon))


@jax.jit(static_argnums=1)
def _derive(plan: Plan, name: str | None) -> PyTree:
    """The table called `name`, or all the rules, at every step of a plan or of a batch of plans."""

    def derive(plan: Plan) -> PyTree:
        return plan.source.all_rules(
            lambda rules: nan_unless(getattr(rules, name) if name else rules, plan.converged)
        )

    for _ in plan.converged.shape:
        derive = jax.vmap(derive)
    return derive(plan)


@jax.jit
def _follow(key: Array, plan: Plan, t: Array, state: Array) -> Decision:
    here = jax.tree.map(lambda table: pick(table, state), plan.rules_at(t))
    valid = plan.converged & in_range(t, state, plan.size[0], plan.horizon)
    return decide(key, here.optimal_weight, here.soft_rule, here.free_rule, valid)


def as_agent(
    agent: Agent | Table, *sizes: tuple[int, int], beside: PyTree = None, names: Names = NO_NAMES
) -> Agent:
    """An agent to run: a bare rule of one of `sizes` becomes a plan, and a plan is made ready.

    A bare rule has at least the precision of the arrays `beside` it. A labelled one is put in the
    order of `names`, and an agent that has names must have them in that order.
    """
    agent = by_labels("the rule", agent, names)
    if not (is_varying(agent) or isinstance(agent, jax.Array | np.ndarray | list | tuple)):
        size = getattr(agent, "size", None)
        if isinstance(size, tuple) and size not in sizes:
            raise ValueError(
                f"The agent is for {size[0]} states and {size[1]} actions, but the problem has "
                f"{sizes[0][0]} and {sizes[0][1]}."
            )
        remedy = "Build it from problem.ideal, or from ideal.in_order(state_names, action_names)."
        require_order("the agent", names_of(agent), names, remedy)
        return agent.ready() if isinstance(agent, Plan) else agent
    rule, checks = as_numbers("the rule", agent), Checks(traced=True)
    check_shape("the rule", rule, *sizes, meaning="[state, action]")
    check_rows(checks, "the rule", rule)
    table = unwrap(normalise(cast(detached(rule), float_dtype((beside, rule)))))
    ones = jnp.ones(table.shape[:-1], table.dtype)
    return Plan(
        value=ones * jnp.nan,
        source=Rules(optimal_weight=ones, soft_rule=table, free_rule=table),
        gain=None,
        converged=jnp.asarray(checks.passed),
        horizon=common_duration(rule=rule),
    )
