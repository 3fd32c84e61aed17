"""A tabular problem in motion: drawing its steps, measuring them, and their exact expectation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Flag, Index, Table
from dfpd_jax.core.checks import check_index, check_shape, nan_unless
from dfpd_jax.core.records import record, static
from dfpd_jax.core.sampling import as_key, draw, running_counts
from dfpd_jax.core.varying import Varying, at_time, over_time, tabulate
from dfpd_jax.loop.failures import RULE_SLACK
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.loop.summaries import Measures
from dfpd_jax.loop.sums import each_step, time_average
from dfpd_jax.loop.visits import Term, Visits
from dfpd_jax.tabular.chains import Chain, chain_of
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.tables import marked_states, normalise
from dfpd_jax.tabular.transitions import Transitions, entries, is_sparse
from dfpd_jax.xla.choices import drawn
from dfpd_jax.xla.operations import log_or_zero, one_hot, pick, take

type Terms = tuple[Array, Array, Measures, Measures]
"""The occupancy `[S, A]`, the arrivals `[S]`, and the means of what `Costs.of` gives."""


@record
class Costs:
    """What each action costs, `[S, A]`, or `[A]` in one state.

    Attributes:
        stage: The stage cost on the true model, which may be infinite.
        surprise: Minus the logarithm of the ideal rule, or None without one.
    """

    stage: Array
    surprise: Array | None

    def of(self, rule: Array) -> tuple[Measures, Measures]:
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


def _measures[T](finite: Measures, risks: Measures, **shares: T) -> dict[str, Array | T]:
    costs = {
        name: x + jnp.where(risks[name] > 0, np.inf, 0).astype(x.dtype)
        for name, x in finite.items()
    }
    return {**costs, "cost": costs["stage_cost"] + costs["rule_cost"], **shares}


def empty_rows(model: Transitions) -> Array:
    """`[S, A]`, true for the actions that a model gives no next state."""
    return entries(model).sum(-1) == 0


def _visit(place: Index, shape: tuple[int, ...], dtype: DTypeLike) -> Visits:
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
    costs: tuple[Measures, Measures]

    def arrivals(self, here: Array) -> Array:
        """`[S]`, the distribution of the state reached from the distribution `here`."""
        return self.chain.push(here) + self.staying * here

    def terms(self, here: Array, arrivals: Array) -> Terms:
        """What one step adds to the measures, in the form that `World.measures` takes."""
        finite, risks = jax.tree.map(lambda cost: (here * cost).sum(), self.costs)
        return here[:, None] * self.rule, arrivals, finite, risks


@record
class World:
    """A problem's tables, normalised and ready to run. All but `start` may be varying.

    Attributes:
        model: The model. An action with an empty row leaves the state as it is.
        cumulative: `[S, A, K]`, the `running_counts` of the model's rows.
        costs: What each action costs.
        losses: The ideal's `loss` and `arrival_loss`.
        start: `[S]`.
        final_loss: `[S]`, what it costs to run out of steps in each state, or None.
        valid: Whether the problem passed its checks.
        terminal_states: Indices of the states that end an episode.
        steps: The length of a run.
    """

    model: Transitions
    cumulative: Table
    costs: Costs
    losses: tuple[Table, Table]
    start: Array
    final_loss: Array | None
    valid: Flag
    terminal_states: tuple[int, ...] = static()
    steps: int = static()

    def reset(self, key: Array) -> Array:
        """Draws a first state."""
        state = drawn(draw(as_key(key), running_counts(self.start)), self.start)
        return jnp.where(self.valid, state, -1)

    def step(self, key: Array, t: Index, state: Index, action: Index) -> tuple[Array, Flag]:
        """Draws the next state, or -1 for invalid traced input, and says whether it is terminal."""
        table = at_time(self.cumulative, t)
        valid = self.valid
        limits = {"t": self.steps, "state": table.shape[0], "action": table.shape[1]}
        for (name, limit), index in zip(limits.items(), (t, state, action), strict=True):
            check_index(name, index, limit)
            valid = valid & (index >= 0) & (index < limit)
        pair = state * table.shape[1] + action
        rows = table.reshape(-1, table.shape[-1])
        chances = pick(entries(at_time(self.model, t)).reshape(rows.shape), pair)
        next_state = slot = drawn(draw(as_key(key), rows, pair), chances)
        if is_sparse(self.model):
            next_state = take(self.model.successors.reshape(rows.shape), (pair, slot))
        # Only an empty row draws a slot beyond its end.
        next_state = jnp.where(valid, jnp.where(slot < rows.shape[1], next_state, state), -1)
        if not self.terminal_states:
            return next_state, False
        return next_state, pick(jnp.asarray(self.terminal), next_state)

    def measure(
        self, t: Index, state: Index, decision: Decision, next_state: Index
    ) -> dict[str, Term]:
        """One step's measures. The costs are averaged over the rule, which lowers their noise."""
        costs = at_time(self.costs, t)
        states, actions = costs.stage.shape
        rule = jnp.asarray(decision.rule)
        check_shape("decision.rule", rule, (actions,), meaning="a distribution over the actions")
        rule = rule.astype(jnp.promote_types(rule.dtype, costs.stage.dtype))
        taken = one_hot(decision.action, actions)
        lawful = (
            (abs(rule.sum() - 1) <= RULE_SLACK) & (rule >= 0).all() & (taken & (rule > 0)).any()
        )
        here = jax.tree.map(lambda table: pick(table, state), costs)
        finite, risks = here.of(nan_unless(normalise(rule), lawful & self.valid))
        return _measures(
            finite,
            risks,
            state_share=_visit(next_state, (states,), rule.dtype),
            action_share=_visit(decision.action, (actions,), rule.dtype),
            occupancy=_visit(state * actions + decision.action, (states, actions), rule.dtype),
        )

    def loss(self, t: Index, state: Index, action: Index, next_state: Index) -> Array:
        """The loss of one transition, which leaves out the divergences from the ideal's tables."""
        (loss, arrival), total = at_time(self.losses, t), jnp.zeros((), self.start.dtype)
        if loss is not None:
            total += loss[(state, action, next_state)[: loss.ndim]]
        return total if arrival is None else total + arrival[next_state]

    def ending(self, state: Index, done: Flag) -> dict[str, Term]:
        """The measures of the state in which an episode ends."""
        share: dict[str, Term] = {"ending_share": _visit(state, self.start.shape, self.start.dtype)}
        if self.final_loss is None:
            return share
        return share | {"final_cost": jnp.where(done, 0, pick(self.final_loss, state))}

    def close_loop(self, rule: Array) -> Loop:
        """Joins `rule` to a world in which nothing varies."""
        rule = normalise(rule.astype(jnp.result_type(rule, self.start)))
        staying = (rule * empty_rows(self.model)).sum(-1)
        chain = chain_of(self.model, rule)
        return Loop(rule=rule, chain=chain, staying=staying, costs=self.costs.of(rule))

    def restarted(self, arrivals: Array) -> Array:
        """`[S]`, the distribution of the state to act in, once ended episodes start again."""
        if not self.terminal_states:
            return arrivals
        ended = jnp.where(self.terminal, arrivals, 0)
        return arrivals - ended + ended.sum() * self.start

    def measures(
        self, occupancy: Array, arrivals: Array, finite: Measures, risks: Measures
    ) -> Measures:
        """The measures of a score, from the means of `Loop.terms`."""
        shares = {"state_share": arrivals, "action_share": occupancy.sum(0), "occupancy": occupancy}
        return nan_unless(_measures(finite, risks, **shares), self.valid)

    def loops(self, rule_at: Callable[[Index], Array], *, varies: bool) -> Callable[[Index], Loop]:
        """The closed loop at each step, under the rule `rule_at(t)`, `[S, A]`."""
        clock = Varying(values=jnp.arange(self.steps)) if varies else 0
        return over_time(lambda world, t: world.close_loop(rule_at(t)), self, clock)

    def expectation(
        self, rule_at: Callable[[Index], Array], *, varies: bool, per_step: bool = False
    ) -> Measures:
        """The exact means of the measures under that rule, over a run or at each step."""
        loop_at = self.loops(rule_at, varies=varies)

        def step(here: Array, t: Array) -> tuple[Array, Terms]:
            loop = loop_at(t)
            # Rounding would otherwise let the total probability drift over a long run.
            arrivals = normalise(loop.arrivals(here))
            return self.restarted(arrivals), loop.terms(here, arrivals)

        start = self.start.astype(jnp.result_type(self.start, jax.eval_shape(rule_at, 0)))
        if per_step:
            return jax.vmap(self.measures)(*each_step(step, start, self.steps)[1])
        return self.measures(*time_average(step, start, self.steps)[1])

    @property
    def terminal(self) -> np.ndarray:
        """`[S]`, true in the terminal states."""
        return marked_states(self.terminal_states, len(self.start))


def build_world(model: Transitions, ideal: Ideal, start: Array, steps: int, valid: Flag) -> World:
    """Works out a problem's tables."""

    def costs(model: Transitions, ideal: Ideal) -> Costs:
        stage, infinite = ideal.stage_cost(model)
        infinite |= empty_rows(model)
        rule = ideal.rule
        surprise = None if rule is None else jnp.where(rule == 0, np.inf, ideal.rule_surprise())
        return Costs(stage=jnp.where(infinite, np.inf, stage), surprise=surprise)

    model = normalise(model)
    return World(
        model=model,
        cumulative=jax.tree.map(running_counts, entries(model)),
        costs=tabulate(costs, model, ideal),
        losses=(ideal.loss, ideal.arrival_loss),
        start=normalise(start),
        final_loss=ideal.final_loss,
        valid=valid,
        terminal_states=ideal.terminal_states,
        steps=steps,
    )
