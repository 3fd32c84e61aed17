"""Rules that are fixed in advance, as agents."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.checks import check_index, spoil
from dfpd_jax.core.kernels import cumulate, pick
from dfpd_jax.core.records import Domain, leaf, record, static
from dfpd_jax.core.sampling import as_key, derive, draw, uniform
from dfpd_jax.core.timing import Varying, at_time, common_duration
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.tabular.backup import mix


def decide(key: Array, weight: Array, soft_rule: Array, free_rule: Array, valid: Any) -> Decision:
    """Draws an action and a pointer in one state, from its `weight` and its two rules, `[A]`.

    The action is drawn first, and the pointer given it. The pair has the same law as in the other
    order, but agents with similar rules then take the same action from the same key.
    """
    weight = spoil(weight, valid)
    rule = mix(weight, soft_rule, free_rule)
    action = draw(key, cumulate(rule))
    chance = uniform(derive(key, 1), rule.dtype)
    pointer = (chance * pick(rule, action) < weight * pick(soft_rule, action)).astype(jnp.int32)
    info = {"pointer": jnp.where(valid, pointer, -1), "optimal_weight": weight}
    return Decision(action=jnp.where(valid, action, -1), rule=rule, info=info, converged=valid)


def check_instant(t: Any, state: Any, states: int, steps: int | None) -> None:
    """Checks the time and the state given to an agent's `act`, as far as they are concrete."""
    check_index("state", state, states)
    if steps is not None:
        check_index("t", t, steps)


def in_range(t: Any, state: Any, states: int, steps: int | None) -> Array:
    """What `check_instant` requires, as a flag."""
    return (state >= 0) & (state < states) & (steps is None or (t >= 0) & (t < steps))


@record
class Plan:
    """An optimal design, which is also an agent. A stationary plan has no `T` axis.

    Attributes:
        value: `[T, S]`, -ln n before each step, infinite where what is forbidden cannot be
            avoided. A stationary value is absolute if `gamma < 1` or there are terminal states.
            Otherwise it is 0 at the first state where it is finite.
        optimal_weight: `[T, S]`, the probability of pointer 1.
        soft_rule: `[T, S, A]`, the rule under pointer 1.
        free_rule: `[T, S, A]`, the rule under pointer 0.
        gain: A stationary plan's cost per step: `backup(value) = value + gain`. It is None for a
            finite horizon.
        converged: False, with every number NaN, if traced input was invalid or the solver failed.
        horizon: `T`, or None.
    """

    value: Array
    optimal_weight: Array = leaf(Domain.UNIT)
    soft_rule: Array = leaf(Domain.ROWS)
    free_rule: Array = leaf(Domain.ROWS)
    gain: Array | None
    converged: Array
    horizon: int | None = static()

    @property
    def rule(self) -> Array:
        """`[T, S, A]`, the rule to apply, with the pointer summed out."""
        return mix(self.optimal_weight, self.soft_rule, self.free_rule)

    @property
    def size(self) -> tuple[int, ...]:
        """The numbers of states and actions."""
        if self.converged.ndim:
            raise ValueError("This is a batch of plans. Use it inside jax.vmap, one at a time.")
        return self.soft_rule.shape[-2:]

    def timed(self, table: Array) -> Any:
        """One of the plan's tables, wrapped as varying if it has a time axis."""
        return table if self.horizon is None else Varying(values=table)

    def init(self) -> None:
        """A plan remembers nothing."""

    def act(self, key: Array, memory: None, t: Any, state: Any) -> tuple[Decision, None]:
        """Draws the action for step `t`. `decision.info` holds the pointer and its weight."""
        check_instant(t, state, self.size[0], self.horizon)
        return _follow(as_key(key), self, t, state), memory

    def update(self, memory: None, state: Any, action: Any, next_state: Any, done: Any) -> None:
        """A plan learns nothing."""


@jax.jit
def _follow(key: Array, plan: Plan, t: Array, state: Array) -> Decision:
    tables = (plan.timed(table) for table in (plan.optimal_weight, plan.soft_rule, plan.free_rule))
    weight, soft_rule, free_rule = (pick(at_time(table, t), state) for table in tables)
    valid = plan.converged & in_range(t, state, plan.size[0], plan.horizon)
    return decide(key, weight, soft_rule, free_rule, valid)


def plan_of_rule(rule: Any, valid: Any) -> Plan:
    """A plan that applies `rule`, `[S, A]` and possibly varying. Its value is unknown."""
    table = jax.tree.leaves(rule)[0]
    ones = jnp.ones(table.shape[:-1], table.dtype)
    return Plan(
        value=ones * jnp.nan,
        optimal_weight=ones,
        soft_rule=table,
        free_rule=table,
        gain=None,
        converged=jnp.asarray(valid),
        horizon=common_duration(rule=rule),
    )
