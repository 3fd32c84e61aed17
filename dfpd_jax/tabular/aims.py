"""The ideal: how we would like the closed loop to behave, and what falling short costs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import Checks, check_constant, check_index, check_shape
from dfpd_jax.core.kernels import log_or_zero
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import (
    Domain,
    as_numbers,
    cast,
    detached,
    float_dtype,
    is_traced,
    leaf,
    record,
    static,
)
from dfpd_jax.core.reductions import row_sum
from dfpd_jax.core.timing import common_duration, step_shape, tabulate, unwrap
from dfpd_jax.tabular import tables
from dfpd_jax.tabular.chains import flood
from dfpd_jax.tabular.replanning import Replanner
from dfpd_jax.tabular.sparse import as_model
from dfpd_jax.tabular.transitions import aligned, entries, is_sparse

# From this many entries on, it pays to skip a pass over the model if nothing is forbidden.
_WORTH_A_BRANCH = 300


@record
class Ideal:
    """The aims of a tabular design. Build it with `ideal`, which describes the fields."""

    model: Any = leaf(Domain.ROWS)
    rule: Any = leaf(Domain.ROWS)
    loss: Any
    arrival_loss: Any
    final_loss: Any
    terminal_states: tuple[int, ...] = static()
    forbid: bool = static()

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
            if self.terminal_states:
                check_index("the first terminal state", min(self.terminal_states), states)
                check_index("the last terminal state", max(self.terminal_states), states)
        tables.check_rows(checks, "the ideal model", self.model, may_be_empty=True)
        tables.check_rows(checks, "the ideal rule", self.rule, may_be_empty=True)
        for name in ("loss", "arrival_loss", "final_loss"):
            must = "be a number, or +inf to forbid"
            checks.entries(name, getattr(self, name), lambda a: a > -np.inf, must)

    def check_model(self, checks: Checks, name: str, model: Any) -> None:
        """Checks a model's rows. Those that are never used may be empty."""
        if is_traced((model, self)) and not checks.traced:
            tables.check_rows(checks, name, model, may_be_empty=True)
            return
        size = tables.model_size(name, model)
        unused = self.forbidden_actions(size)
        unused = unused | np.broadcast_to(self.terminal(size[0])[:, None], unused.shape)
        tables.check_rows(checks, name, model, may_be_empty=unused)

    def planner(self, options: Options) -> Replanner:
        """What an adaptive agent plans with."""
        return Replanner(ideal=self, options=options)

    def terminal(self, states: int) -> np.ndarray:
        """`[S]`, true in the terminal states."""
        return tables.marked_states(self.terminal_states, states)

    def forbidden_actions(self, size: tuple[int, int]) -> Any:
        """`[S, A]`, true for actions forbidden on any model, after a time axis if that varies."""
        marks = [np.zeros(size, bool)]
        for table, forbids in ((self.rule, 0), (self.model, 0), (self.loss, np.inf)):
            if table is not None:
                array = unwrap(entries(table))
                marked = (array if is_traced(array) else np.asarray(array)) == forbids
                marks.append(marked.all(-1) if len(step_shape(table)) == 3 else marked)
        rank = max(mark.ndim for mark in marks)
        return sum(mark[(None,) * (rank - mark.ndim)] for mark in marks) > 0

    def forbidden_transitions(self, model: Any) -> Array:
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
    def allowed_transitions(self, model: Any) -> Array:
        """`[S, A, K]`, true in the slots that are never forbidden and lead to no dead end."""

        def ever(marks: Any, rank: int) -> Array:
            return jnp.asarray(marks).reshape(-1, *marks.shape[-rank:]).any(0)

        allowed = ~ever(unwrap(tabulate(lambda x: x.forbidden_transitions(model), self)), 3)
        if not self.forbid:
            return allowed
        states, actions, _ = model.shape
        usable = allowed & ~ever(self.forbidden_actions((states, actions)), 2)[..., None]

        def cornered(dead: Array) -> Array:
            return ~(usable & ~aligned(dead, model)).any((1, 2)) & ~self.terminal(states)

        return allowed & ~aligned(flood(cornered, cornered(jnp.zeros(states, bool))), model)

    def stage_cost(self, model: Any) -> tuple[Array, Array]:
        """KL(model || ideal model) + E[loss] at one instant.

        Returns:
            The finite part of the cost, `[S, A]`, and a mask of where the cost is infinite. They
            are kept apart because an infinity in the arithmetic makes every gradient NaN.
        """
        chances = tables.normalise(entries(model))
        cost = jnp.zeros(chances.shape[:2], chances.dtype)
        if self.model is not None:
            wanted = aligned(tables.normalise(self.model), model)
            cost = row_sum(chances * (log_or_zero(chances) - log_or_zero(wanted)))
        for loss in (self.loss, self.arrival_loss):
            if loss is not None:
                finite = jnp.where(jnp.isposinf(loss), 0, loss)
                cost += finite if loss.ndim == 2 else row_sum(chances * aligned(finite, model))
        if self.model is None and self.arrival_loss is None and np.ndim(self.loss) == 2:
            return cost, jnp.isposinf(self.loss)  # This saves a pass over the model.
        forbidden = self.forbidden_transitions(model)

        def risky() -> Array:
            return row_sum(jax.lax.stop_gradient(entries(model)) * forbidden.astype(cost.dtype)) > 0

        if chances.size < _WORTH_A_BRANCH:
            return cost, risky()
        return cost, jax.lax.cond(forbidden.any(), risky, lambda: jnp.zeros(cost.shape, bool))


def ideal(
    *,
    model: Any = None,
    rule: Any = None,
    loss: Any = None,
    arrival_loss: Any = None,
    final_loss: Any = None,
    terminal_states: Any = (),
    forbid: bool = True,
) -> Ideal:
    """Builds an ideal. A factor that is left out is left to the fate, and costs nothing.

    The stage cost is `KL(model || ideal model) + E[loss]`. A zero in a table or an infinite loss
    forbids. All tables but `final_loss` may be wrapped in `varying`.

    Args:
        model: `[S, A, S]`, or sparse, the ideal probability of each next state.
        rule: `[S, A]`, the ideal probability of each action. Without it the design is an MDP, and
            the optimal rule picks the best action.
        loss: `[S, A]` or `[S, A, S]`, paid at each step.
        arrival_loss: `[S]`, paid on arriving in a state, in addition to `loss`.
        final_loss: `[S]`, paid at the end of a finite horizon unless the state is terminal. It
            has no effect on a stationary plan or on a score.
        terminal_states: Indices of the states that end an episode. Their value is 0.
        forbid: Whether what is forbidden is also forbidden under pointer 0. False follows the
            paper's Proposition 4 to the letter.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> dfpd.ideal(rule=[[0.33, 0.33, 0.33]], loss=[[0.0, 1.0, np.inf]]).size
        (1, 3)
    """
    if is_traced(terminal_states):
        raise ValueError("terminal_states cannot be traced: give them as Python integers.")
    terminal = np.ravel(
        list(terminal_states) if isinstance(terminal_states, set) else terminal_states
    )
    if terminal.size and terminal.dtype.kind not in "iu":
        raise ValueError(f"terminal_states must be indices of states, but got {terminal_states!r}.")
    if is_sparse(loss):
        raise ValueError("loss cannot be sparse. Give it as [state, action], or as arrival_loss.")
    given = {"rule": rule, "loss": loss, "arrival_loss": arrival_loss, "final_loss": final_loss}
    arrays = {name: None if x is None else as_numbers(name, x) for name, x in given.items()}
    arrays["model"] = None if model is None else as_model("model", model)
    aims = Ideal(**arrays, terminal_states=tuple(np.unique(terminal).tolist()), forbid=bool(forbid))
    aims.check(Checks(), aims.size)
    aims = dataclasses.replace(aims, model=tables.stored(aims.model), rule=tables.stored(aims.rule))
    return cast(detached(aims), float_dtype(aims))


def require_ideal(x: Any) -> None:
    """Refuses anything but an ideal, such as a bare table."""
    if not isinstance(x, Ideal):
        raise ValueError(f"ideal must come from dfpd.ideal(), but got a {type(x).__name__}.")
