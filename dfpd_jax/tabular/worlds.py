"""A tabular problem in motion: drawing its steps, measuring them, and their exact expectation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import check_index, check_shape, spoil
from dfpd_jax.core.kernels import cumulate, dot, log_or_zero, one_hot, pick
from dfpd_jax.core.records import record, static
from dfpd_jax.core.sampling import as_key, draw
from dfpd_jax.core.timing import at_time, over_time, tabulate
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.loop.scores import time_average
from dfpd_jax.tabular.aims import Ideal
from dfpd_jax.tabular.tables import normalise

# Wider than a table's slack, since a gradient moves the entries of a user's rule by up to 5%.
_RULE_SLACK = 0.06


@record
class Costs:
    """What each action costs, `[S, A]`, or `[A]` in one state.

    Attributes:
        stage: The finite part of the stage cost on the true model.
        infinite: True where the stage cost is infinite.
        ideal_rule: The ideal rule, or None.
    """

    stage: Array
    infinite: Array
    ideal_rule: Array | None

    def of(self, rule: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """The finite parts of a rule's two costs, and its probabilities of infinite ones."""
        zero = 0 * rule.sum(-1)
        finite = {"stage_cost": (rule * self.stage).sum(-1), "rule_cost": zero}
        risks = {"stage_cost": (rule * self.infinite).sum(-1), "rule_cost": zero}
        if self.ideal_rule is not None:
            finite["rule_cost"] = (rule * (log_or_zero(rule) - log_or_zero(self.ideal_rule))).sum(
                -1
            )
            risks["rule_cost"] = (rule * (self.ideal_rule == 0)).sum(-1)
        return finite, risks


def _measures(occupancy: Array, arrivals: Array, finite: Any, risks: Any) -> dict[str, Array]:
    costs = {
        name: x + jnp.where(risks[name] > 0, np.inf, 0).astype(x.dtype)
        for name, x in finite.items()
    }
    return costs | {
        "cost": costs["stage_cost"] + costs["rule_cost"],
        "state_share": arrivals,
        "action_share": occupancy.sum(0),
        "occupancy": occupancy,
    }


@record
class World:
    """A problem's tables, normalised and ready to run. All but `start` may be varying.

    Attributes:
        model: `[S, A, S]`. An action with an empty row leaves the state as it is.
        cumulative: `[S, A, S]`, running sums of the model's rows.
        costs: What each action costs.
        start: `[S]`.
        valid: Whether the problem passed its checks.
        terminal_states: Indices of the states that end an episode.
        steps: The length of a run.
    """

    model: Any
    cumulative: Any
    costs: Costs
    start: Array
    valid: Any
    terminal_states: tuple[int, ...] = static()
    steps: int = static()

    def reset(self, key: Array) -> Array:
        """Draws a first state."""
        return jnp.where(self.valid, draw(as_key(key), cumulate(self.start)), -1)

    def step(self, key: Array, t: Any, state: Any, action: Any) -> tuple[Array, Any]:
        """Draws the next state, or -1 for invalid traced input, and says whether it is terminal."""
        table = at_time(self.cumulative, t)
        valid = self.valid
        limits = {"t": self.steps, "state": table.shape[0], "action": table.shape[1]}
        for (name, limit), index in zip(limits.items(), (t, state, action), strict=True):
            check_index(name, index, limit)
            valid &= (index >= 0) & (index < limit)
        row = pick(table.reshape(-1, len(table)), state * table.shape[1] + action)
        next_state = jnp.where(valid, draw(as_key(key), row), -1)
        if not self.terminal_states:
            return next_state, False
        return next_state, pick(jnp.asarray(self._terminal), next_state)

    def measure(self, t: Any, state: Any, decision: Decision, next_state: Any) -> dict[str, Array]:
        """One step's measures. The costs are averaged over the rule, which lowers their noise."""
        costs = at_time(self.costs, t)
        states, actions = costs.stage.shape
        rule = jnp.asarray(decision.rule)
        check_shape("decision.rule", rule, (actions,), meaning="a distribution over the actions")
        rule = rule.astype(jnp.promote_types(rule.dtype, costs.stage.dtype))
        taken = one_hot(decision.action, actions)
        lawful = (
            (abs(rule.sum() - 1) <= _RULE_SLACK) & (rule >= 0).all() & (taken & (rule > 0)).any()
        )
        here = jax.tree.map(lambda table: pick(table, state), costs)
        finite, risks = here.of(spoil(normalise(rule), lawful & self.valid))
        occupancy = one_hot(state, states)[:, None] & taken[None]
        arrivals = one_hot(next_state, states)
        return _measures(occupancy.astype(rule.dtype), arrivals.astype(rule.dtype), finite, risks)

    def expectation(self, rule: Any) -> dict[str, Array]:
        """The exact means of the measures under `rule`, `[S, A]` and possibly varying."""

        def close_loop(model: Array, costs: Costs, rule: Array) -> tuple[Any, ...]:
            return rule, (rule[..., None] * model).sum(1).T, costs.of(rule)

        loop_at = over_time(close_loop, self.model, self.costs, rule)

        def step(here: Array, t: Array) -> tuple[Array, Any]:
            rule, backward, costs = loop_at(t)
            # Rounding would otherwise let the total probability drift over a long run.
            arrivals = normalise(dot(backward, here))
            expected = jax.tree.map(lambda cost: (here * cost).sum(), costs)
            ended = jnp.where(self._terminal, arrivals, 0)
            return arrivals - ended + ended.sum() * self.start, (
                here[:, None] * rule,
                arrivals,
                *expected,
            )

        start = self.start.astype(jnp.result_type(self.start, *jax.tree.leaves(rule)))
        return spoil(_measures(*time_average(step, start, self.steps)), self.valid)

    @property
    def _terminal(self) -> np.ndarray:
        return np.isin(np.arange(len(self.start)), self.terminal_states)


def build_world(model: Any, ideal: Ideal, start: Array, steps: int, valid: Any) -> World:
    """Works out a problem's tables."""

    def fill(model: Array) -> Array:
        stay = np.eye(len(model), dtype=model.dtype)[:, None]
        return jnp.where(model.sum(-1, keepdims=True) == 0, stay, normalise(model))

    def costs(model: Array, ideal: Ideal) -> Costs:
        stage, infinite = ideal.stage_cost(normalise(model))
        infinite |= model.sum(-1) == 0
        return Costs(stage=stage, infinite=infinite, ideal_rule=normalise(ideal.rule))

    filled = tabulate(fill, model)
    return World(
        model=filled,
        cumulative=jax.tree.map(cumulate, filled),
        costs=tabulate(costs, model, ideal),
        start=normalise(start),
        valid=valid,
        terminal_states=ideal.terminal_states,
        steps=steps,
    )
