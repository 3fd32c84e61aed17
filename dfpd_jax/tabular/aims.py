"""What falling short of a tabular ideal costs, and what it forbids."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, check_constant, check_index, check_shape
from dfpd_jax.core.precision import least_probability
from dfpd_jax.core.records import record, static
from dfpd_jax.core.varying import common_duration, step_shape, tabulate, unwrap
from dfpd_jax.tabular import tables
from dfpd_jax.tabular.chains import flood
from dfpd_jax.tabular.ordering import names_of
from dfpd_jax.tabular.transitions import Transitions, aligned, entries
from dfpd_jax.xla.operations import log_or_zero
from dfpd_jax.xla.reductions import row_sum
from dfpd_jax.xla.tracing import is_traced

# From this many entries on, it pays to skip a pass over the model if nothing is forbidden.
_WORTH_A_BRANCH = 300
LOSSES = "loss", "arrival_loss", "final_loss"


@record
class Aims:
    """All of an ideal that planning needs. `ideal` describes the fields.

    A probability too small for the precision is held at `least_probability`. The rest of its cost,
    in nats, is in `model_excess` or `rule_excess`, which are None if there is no such entry.
    `extra_loss`, `[S, A]`, is what an adaptive agent adds to the loss at one step.
    """

    model: Transitions
    rule: Table
    loss: Table
    arrival_loss: Table
    final_loss: Table
    terminal_states: tuple[int, ...] = static()
    forbid: bool = static()
    state_names: tuple[str, ...] | None = static(default=None)
    action_names: tuple[str, ...] | None = static(default=None)
    model_excess: Transitions = None
    rule_excess: Table = None
    extra_loss: Array | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        """The numbers of states and actions, or None if the ideal has no table to show them."""
        if self.model is not None:
            return tables.model_size("the ideal model", self.model)
        for name, table, ranks in (("rule", self.rule, (2,)), ("loss", self.loss, (2, 3))):
            if table is not None:
                shape = step_shape(table)
                if len(shape) not in ranks or 0 in shape:
                    raise ValueError(
                        f"the ideal {name} has shape {shape} at each step, but must start with "
                        "[state, action]. Wrap a table that changes with time in dfpd.varying()."
                    )
                return shape[0], shape[1]
        if self.state_names and self.action_names:
            return len(self.state_names), len(self.action_names)
        return None

    def check(self, checks: Checks, size: tuple[int, int] | None) -> None:
        """Checks the values, and the shapes against `size` = (S, A) if that is known."""
        check_constant("final_loss", self.final_loss)
        common_duration(ideal=self)
        if size is not None:
            states, full = size[0], (*size, size[0])
            check_shape("the ideal model", self.model, full, meaning=tables.MODEL_AXES)
            check_shape("the ideal rule", self.rule, size, meaning="[state, action]")
            check_shape(
                "loss", self.loss, size, full, meaning=f"[state, action] or {tables.MODEL_AXES}"
            )
            check_shape("arrival_loss", self.arrival_loss, (states,), meaning="[state]")
            check_shape("final_loss", self.final_loss, (states,), meaning="[state]")
            for kind, names, count in zip(("state", "action"), names_of(self), size, strict=True):
                if names and len(names) != count:
                    raise ValueError(
                        f"The ideal names {len(names)} {kind}s, but there are {count}."
                    )
            if self.terminal_states:
                check_index("the first terminal state", min(self.terminal_states), states)
                check_index("the last terminal state", max(self.terminal_states), states)
        tables.check_rows(checks, "the ideal model", self.model, may_be_empty=True)
        tables.check_rows(checks, "the ideal rule", self.rule, may_be_empty=True)
        for name in LOSSES:
            must = "be a number, or +inf to forbid"
            checks.entries(name, getattr(self, name), lambda a: a > -np.inf, must)

    def check_model(
        self, checks: Checks, name: str, model: Transitions, *, learnt: bool = False
    ) -> None:
        """Checks a model's rows. Those that are never used may be empty."""
        size = tables.model_size(name, model)
        if not learnt:
            tables.check_undiscounted(checks, name, model, self.terminal(size[0])[:, None])
        if is_traced((model, self)) and not checks.traced:
            tables.check_rows(checks, name, model, may_be_empty=True)
            return
        unused = self.forbidden_actions(size)
        unused = unused | np.broadcast_to(self.terminal(size[0])[:, None], unused.shape)
        tables.check_rows(checks, name, model, may_be_empty=unused)

    def terminal(self, states: int) -> np.ndarray:
        """`[S]`, true in the terminal states."""
        return tables.marked_states(self.terminal_states, states)

    def forbidden_actions(self, size: tuple[int, int]) -> Table:
        """`[S, A]`, true for actions forbidden on any model, after a time axis if that varies."""
        marks = [np.zeros(size, bool)]
        for table, forbids in ((self.rule, 0), (self.model, 0), (self.loss, np.inf)):
            if table is not None:
                array = unwrap(entries(table))
                marked = (array if is_traced(array) else np.asarray(array)) == forbids
                marks.append(marked.all(-1) if len(step_shape(table)) == 3 else marked)
        rank = max(mark.ndim for mark in marks)
        return sum(mark[(None,) * (rank - mark.ndim)] for mark in marks) > 0

    def forbidden_transitions(self, model: Transitions) -> Array:
        """`[S, A, K]` at one instant, true in the slots of `model` whose cost is infinite."""
        forbidden = jnp.zeros(entries(model).shape, bool)
        if self.model is not None:
            forbidden |= aligned(self.model, model) == 0
        for loss in (self.loss, self.arrival_loss):
            if loss is not None:
                forbidden |= jnp.isposinf(
                    loss[..., None] if loss.ndim == 2 else aligned(loss, model)
                )
        return forbidden

    @jax.jit
    def allowed_transitions(self, model: Transitions) -> Array:
        """`[S, A, K]`, true in the slots that are never forbidden and lead to no dead end."""

        def ever(marks: Array | np.ndarray, rank: int) -> Array:
            return jnp.asarray(marks).reshape(-1, *marks.shape[-rank:]).any(0)

        allowed = ~ever(unwrap(tabulate(lambda x: x.forbidden_transitions(model), self)), 3)
        if not self.forbid:
            return allowed
        states, actions, _ = model.shape
        usable = allowed & ~ever(self.forbidden_actions((states, actions)), 2)[..., None]

        def cornered(dead: Array) -> Array:
            return ~(usable & ~aligned(dead, model)).any((1, 2)) & ~self.terminal(states)

        return allowed & ~aligned(flood(cornered, cornered(jnp.zeros(states, bool))), model)

    def rule_surprise(self) -> Array:
        """`[S, A]` at one instant, minus the logarithm of the rule, and 0 where that is 0."""
        return self.rule_surcharge() - log_or_zero(tables.normalise(self.rule))

    def rule_surcharge(self) -> Array | float:
        """`[S, A]` at one instant, what an action costs beyond what `rule` can show."""
        return 0.0 if self.rule_excess is None else _where_least(self.rule, self.rule_excess)

    def cost_terms(self, model: Transitions) -> Iterator[Array]:
        """The finite parts of ln(model / ideal model) and the losses: `[S, A]`, or `[S, A, K]`."""
        if self.model is not None:
            wanted = aligned(tables.normalise(self.model), model)
            ratios = log_or_zero(tables.normalise(entries(model))) - log_or_zero(wanted)
            if self.model_excess is not None:
                ratios += _where_least(wanted, aligned(self.model_excess, model))
            yield ratios
        if self.extra_loss is not None:
            yield self.extra_loss
        for loss in (self.loss, self.arrival_loss):
            if loss is not None:
                finite = jnp.where(jnp.isposinf(loss), 0, loss)
                yield finite if loss.ndim == 2 else aligned(finite, model)

    def stage_cost(self, model: Transitions) -> tuple[Array, Array]:
        """KL(model || ideal model) + E[loss] at one instant.

        Returns:
            The finite part of the cost, `[S, A]`, and a mask of where the cost is infinite. They
            are kept apart because an infinity in the arithmetic makes every gradient NaN.
        """
        chances = tables.normalise(entries(model))
        cost = jnp.zeros(chances.shape[:2], chances.dtype)
        for term in self.cost_terms(model):
            cost += term if term.ndim == 2 else row_sum(chances * term)
        if self.model is None and self.arrival_loss is None and np.ndim(self.loss) == 2:
            return cost, jnp.isposinf(self.loss)  # This saves a pass over the model.
        forbidden = self.forbidden_transitions(model)

        def risky() -> Array:
            return row_sum(jax.lax.stop_gradient(entries(model)) * forbidden.astype(cost.dtype)) > 0

        if chances.size < _WORTH_A_BRANCH:
            return cost, risky()
        return cost, jax.lax.cond(forbidden.any(), risky, lambda: jnp.zeros(cost.shape, bool))

    def hidden_size(self, cost: Array) -> Array:
        """`[S]`, the size of the terms averaged over next states, in a cost of this size."""
        size = jnp.zeros_like(cost) if self.model is None else (cost > 0) * (1 + cost)
        for loss in (self.loss, self.arrival_loss):
            if loss is not None and loss.ndim != 2:
                spread = jnp.max(loss, where=loss < np.inf, initial=-np.inf) - loss.min()
                size += jnp.clip(jnp.nan_to_num(spread), 0, cost)
        return size


def _where_least(probabilities: Array, excess: Array) -> Array:
    """An excess counts only while its probability is the least, in case that has been replaced."""
    return jnp.where(probabilities < 2 * least_probability(np.float32), excess, 0)
