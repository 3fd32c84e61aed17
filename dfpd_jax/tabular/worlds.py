"""A tabular problem in motion: drawing its steps, measuring them, and their exact expectation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import check_index, check_shape, spoil
from dfpd_jax.core.kernels import cumulate, log_or_zero, one_hot, pick, take
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import record, static
from dfpd_jax.core.sampling import as_key, draw
from dfpd_jax.core.timing import Varying, at_time, over_time, tabulate
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.loop.sums import each_step, time_average
from dfpd_jax.loop.visits import Visits
from dfpd_jax.tabular.aims import Ideal
from dfpd_jax.tabular.chains import Chain, chain_of
from dfpd_jax.tabular.tables import marked_states, normalise
from dfpd_jax.tabular.transitions import entries, expect, is_sparse

# Wider than a table's slack, since a gradient moves the entries of a user's rule by up to 5%.
_RULE_SLACK = 0.06


@record
class Costs:
    """What each action costs, `[S, A]`, or `[A]` in one state.

    Attributes:
        stage: The stage cost on the true model, which may be infinite.
        surprise: Minus the logarithm of the ideal rule, or None without one.
    """

    stage: Array
    surprise: Array | None

    def of(self, rule: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """The finite parts of a rule's two costs, and its probabilities of infinite ones."""
        zero = 0 * rule.sum(-1)
        finite, risks = {"rule_cost": zero}, {"rule_cost": zero}
        tables = {"stage_cost": self.stage}
        if self.surprise is not None:
            tables["rule_cost"] = log_or_zero(rule) + self.surprise
        for name, table in tables.items():
            finite[name] = (rule * jnp.where(table == np.inf, 0, table)).sum(-1)
            risks[name] = jnp.where(table == np.inf, rule, 0).sum(-1)
        return finite, risks


def _measures(finite: Any, risks: Any, **shares: Any) -> dict[str, Any]:
    costs = {
        name: x + jnp.where(risks[name] > 0, np.inf, 0).astype(x.dtype)
        for name, x in finite.items()
    }
    return costs | {"cost": costs["stage_cost"] + costs["rule_cost"]} | shares


def _visit(place: Any, shape: tuple[int, ...], dtype: Any) -> Visits:
    return Visits(places=jnp.asarray(place, jnp.int32), amount=jnp.ones((), dtype), shape=shape)


@record
class Loop:
    """A rule and a world at one instant, joined.

    Attributes:
        rule: `[S, A]`.
        chain: The transitions from state to state.
        staying: `[S]`, the probability of an action whose row is empty.
        costs: What `Costs.of` gives for the rule in each state.
    """

    rule: Array
    chain: Chain
    staying: Array
    costs: Any

    def arrivals(self, here: Array) -> Array:
        """`[S]`, the distribution of the state reached from the distribution `here`."""
        return self.chain.push(here) + self.staying * here

    def terms(self, here: Array, arrivals: Array) -> tuple[Any, ...]:
        """What one step adds to the measures, in the form that `World.measures` takes."""
        expected = jax.tree.map(lambda cost: (here * cost).sum(), self.costs)
        return here[:, None] * self.rule, arrivals, *expected


@record
class World:
    """A problem's tables, normalised and ready to run. All but `start` may be varying.

    Attributes:
        model: The model. An action with an empty row leaves the state as it is.
        cumulative: `[S, A, K]`, running sums of the model's rows.
        costs: What each action costs.
        start: `[S]`.
        final_loss: `[S]`, what it costs to run out of steps in each state, or None.
        valid: Whether the problem passed its checks.
        terminal_states: Indices of the states that end an episode.
        steps: The length of a run.
    """

    model: Any
    cumulative: Any
    costs: Costs
    start: Array
    final_loss: Array | None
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
        pair = state * table.shape[1] + action
        rows = table.reshape(-1, table.shape[-1])
        next_state = slot = draw(as_key(key), rows, pair)
        if is_sparse(self.model):
            next_state = take(self.model.successors.reshape(rows.shape), (pair, slot))
        # Only an empty row draws a slot beyond its end.
        next_state = jnp.where(valid, jnp.where(slot < rows.shape[1], next_state, state), -1)
        if not self.terminal_states:
            return next_state, False
        return next_state, pick(jnp.asarray(self._terminal), next_state)

    def measure(self, t: Any, state: Any, decision: Decision, next_state: Any) -> dict[str, Any]:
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
        return _measures(
            finite,
            risks,
            state_share=_visit(next_state, (states,), rule.dtype),
            action_share=_visit(decision.action, (actions,), rule.dtype),
            occupancy=_visit(state * actions + decision.action, (states, actions), rule.dtype),
        )

    def ending(self, state: Any, done: Any) -> dict[str, Any]:
        """The measures of the state in which an episode ends."""
        share = {"ending_share": _visit(state, self.start.shape, self.start.dtype)}
        if self.final_loss is None:
            return share
        return share | {"final_cost": jnp.where(done, 0, pick(self.final_loss, state))}

    def close_loop(self, rule: Array) -> Loop:
        """Joins `rule` to a world in which nothing varies."""
        staying = (rule * (self.cumulative[..., -1] == 0)).sum(-1)
        chain = chain_of(self.model, rule)
        return Loop(rule=rule, chain=chain, staying=staying, costs=self.costs.of(rule))

    def restarted(self, arrivals: Array) -> Array:
        """`[S]`, the distribution of the state to act in, once ended episodes start again."""
        if not self.terminal_states:
            return arrivals
        ended = jnp.where(self._terminal, arrivals, 0)
        return arrivals - ended + ended.sum() * self.start

    def measures(self, occupancy: Array, arrivals: Array, *costs: Any) -> dict[str, Array]:
        """The measures of a score, from the means of `Loop.terms`."""
        shares = {"state_share": arrivals, "action_share": occupancy.sum(0), "occupancy": occupancy}
        return spoil(_measures(*costs, **shares), self.valid)

    def expectation(
        self, rule_at: Callable[[Any], Array], *, varies: bool, axis: str | None = None
    ) -> dict[str, Array]:
        """The exact measures under the rule `rule_at(t)`, `[S, A]`.

        They are means over a run, or by the `axis` "step", or those of one "episode".
        """
        clock = Varying(values=jnp.arange(self.steps)) if varies else 0
        loop_at = over_time(lambda world, t: world.close_loop(rule_at(t)), self, clock)
        start = self.start.astype(jnp.result_type(self.start, jax.eval_shape(rule_at, 0)))
        if axis == "episode":
            return self._episode(loop_at, start)

        def step(here: Array, t: Array) -> tuple[Array, Any]:
            loop = loop_at(t)
            # Rounding would otherwise let the total probability drift over a long run.
            arrivals = normalise(loop.arrivals(here))
            return self.restarted(arrivals), loop.terms(here, arrivals)

        if axis == "step":
            return jax.vmap(self.measures)(*each_step(step, start, self.steps))
        return self.measures(*time_average(step, start, self.steps))

    def _episode(self, loop_at: Callable[[Any], Loop], start: Array) -> dict[str, Array]:
        """A step's share is 1 over the episode's length, whose mean a backward pass finds."""
        require_memory(
            self.steps * start.nbytes,
            f"Following {len(start):,} states through an episode of {self.steps:,} steps",
            "Sample it with dfpd.evaluate.",
        )

        def ends(t: Array) -> Array:
            return self._terminal | (t == self.steps - 1)

        def of_actions(t: Array, share: Array) -> Array:
            empty = at_time(self.cumulative, t)[..., -1] == 0
            return jnp.where(empty, share[:, None], expect(at_time(self.model, t), share))

        def back(later: Array, t: Array) -> tuple[Array, Array]:
            share = jnp.where(ends(t), 1 / (t + 1).astype(start.dtype), later)
            return (loop_at(t).rule * of_actions(t, share)).sum(-1), share

        times = jnp.arange(self.steps, dtype=jnp.int32)
        _, shares = jax.lax.scan(back, jnp.zeros_like(start), times, reverse=True)

        def forth(state: Any, now: Any) -> tuple[Any, None]:
            (here, totals), (t, share) = state, now
            loop = loop_at(t)
            occupancy, arrivals, *costs = loop.terms(here, loop.arrivals(here))
            ended = jnp.where(ends(t), arrivals, 0)
            terms = here.sum(), ended, occupancy * of_actions(t, share), arrivals * share, *costs
            return (arrivals - ended, jax.tree.map(jnp.add, totals, terms)), None

        zero, (occupancy, _, *costs) = 0 * start.sum(), loop_at(0).terms(start, start)
        zeros = jax.tree.map(jnp.zeros_like, (zero, start, occupancy, start, *costs))
        (_, (length, ended, *terms)), _ = jax.lax.scan(forth, (start, zeros), (times, shares))
        own = {"length": length, "ending_share": ended}
        if self.final_loss is not None:
            late, barred = jnp.where(self._terminal, 0, ended), self.final_loss == np.inf
            finite = (late * jnp.where(barred, 0, self.final_loss)).sum()
            own["final_cost"] = finite + jnp.where((barred & (late > 0)).any(), np.inf, 0)
        return self.measures(*terms) | spoil(own, self.valid)

    @property
    def _terminal(self) -> np.ndarray:
        return marked_states(self.terminal_states, len(self.start))


def build_world(model: Any, ideal: Ideal, start: Array, steps: int, valid: Any) -> World:
    """Works out a problem's tables."""

    def costs(model: Any, ideal: Ideal) -> Costs:
        stage, infinite = ideal.stage_cost(model)
        infinite |= entries(model).sum(-1) == 0
        rule = normalise(ideal.rule)
        surprise = None if rule is None else jnp.where(rule == 0, np.inf, -log_or_zero(rule))
        return Costs(stage=jnp.where(infinite, np.inf, stage), surprise=surprise)

    model = normalise(model)
    return World(
        model=model,
        cumulative=jax.tree.map(cumulate, entries(model)),
        costs=tabulate(costs, model, ideal),
        start=normalise(start),
        final_loss=ideal.final_loss,
        valid=valid,
        terminal_states=ideal.terminal_states,
        steps=steps,
    )
