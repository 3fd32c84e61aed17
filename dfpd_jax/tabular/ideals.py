"""The ideal: how we would like the closed loop to behave."""

import dataclasses
import functools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.options import Options
from dfpd_jax.core.precision import require_held
from dfpd_jax.core.records import as_numbers, cast, detached, record
from dfpd_jax.core.varying import step_shape
from dfpd_jax.tabular import tables
from dfpd_jax.tabular.aims import LOSSES, Aims
from dfpd_jax.tabular.naming import Labels, Selection, listed_names
from dfpd_jax.tabular.ordering import Names, as_names, by_labels, names_of, reordered, require_order
from dfpd_jax.tabular.replanning import Replanner
from dfpd_jax.tabular.sparse import as_model
from dfpd_jax.tabular.transitions import SparseModel, Transitions, is_sparse
from dfpd_jax.xla.tracing import float_dtype, is_traced

_TABLES = "model", "rule", *LOSSES, "model_excess", "rule_excess", "extra_loss"


@record
class Ideal(Aims):
    """The aims of a tabular design. Build it with `ideal`, which describes the fields."""

    def in_order(
        self, state_names: Iterable[object] | None, action_names: Iterable[object] | None = None
    ) -> Ideal:
        """The same aims with their tables in the order of these names, and holding them.

        Where the ideal has no names its tables stay as they are, and None keeps its own order.

        Raises:
            ValueError: If the ideal has other names.
        """
        own = names_of(self)
        wanted = as_names(state_names, action_names).filled(own)
        if wanted == own:
            return self
        moved = {name: reordered("the ideal", getattr(self, name), own, wanted) for name in _TABLES}
        terminal = self.terminal_states
        if own.states:
            marks = reordered("the ideal", self.terminal(len(own.states)), own, wanted)
            terminal = tuple(np.flatnonzero(marks).tolist())
        moved |= {"state_names": wanted.states, "action_names": wanted.actions}
        return dataclasses.replace(self, **moved, terminal_states=terminal)

    def matched(self, other: object, options: dict[str, Table]) -> tuple[Ideal, dict[str, Table]]:
        """This ideal in the order of a model or a learner, and `options` in that order too."""
        wanted = names_of(other).filled(names_of(self))
        for name, x in options.items():
            if x is not None and not any(names_of(x)) and step_shape(as_numbers(name, x)):
                remedy = f"So it is not clear which order {name} has. Use ideal.in_order()."
                require_order("the ideal", Names(self.state_names), wanted, remedy)
        return self.in_order(*wanted), {k: by_labels(k, x, wanted) for k, x in options.items()}

    def planner(self, options: Options) -> Replanner:
        """What an adaptive agent plans with."""
        return Replanner(ideal=self, options=options)

    def with_extra_loss(self, loss: Array) -> Ideal:
        """The same aims with a finite `loss`, `[S, A]`, added to every step's."""
        extra = loss if self.extra_loss is None else self.extra_loss + loss
        return dataclasses.replace(self, extra_loss=extra)

    def blank_step(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """A state and an action, to hold their places in an agent's memory."""
        return jnp.int32(0), jnp.int32(0)


def ideal(
    *,
    model: Transitions = None,
    rule: Table = None,
    loss: Table = None,
    arrival_loss: Table = None,
    final_loss: Table = None,
    terminal_states: Selection = (),
    forbid: bool = True,
    state_names: Iterable[object] | None = None,
    action_names: Iterable[object] | None = None,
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
        terminal_states: The states that end an episode, by number or by name. Their value is 0.
        forbid: Whether what is forbidden is also forbidden under pointer 0. False follows the
            paper's Proposition 4 to the letter.
        state_names: The states, in the order of the tables. A problem, a log or a learner that has
            names is then matched by them. By default, the labels of a pandas or xarray table.
        action_names: Likewise for the actions.

    Returns:
        An ideal for `solve`, `problem` and `adaptive_agent`.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> dfpd.ideal(rule=[[0.33, 0.33, 0.33]], loss=[[0.0, 1.0, np.inf]]).size
        (1, 3)
    """
    if is_sparse(loss):
        raise ValueError("loss cannot be sparse. Give it as [state, action], or as arrival_loss.")
    given = dict(zip(_TABLES, (model, rule, loss, arrival_loss, final_loss), strict=False))
    stated = Names(listed_names("state", state_names), listed_names("action", action_names))
    names = functools.reduce(Names.filled, map(names_of, given.values()), stated)
    arrays = {
        name: (as_model if name == "model" else as_numbers)(name, by_labels(name, x, names))
        for name, x in given.items()
        if x is not None
    }
    aims = Ideal(
        **given | arrays,
        terminal_states=_terminal_numbers(terminal_states, names.states),
        forbid=bool(forbid),
        state_names=names.states,
        action_names=names.actions,
    )
    aims.check(Checks(), aims.size)
    dtype = float_dtype(aims)
    for name in LOSSES:
        require_held(name, getattr(aims, name), dtype)
    aims = dataclasses.replace(
        aims,
        model=tables.stored(aims.model, dtype),
        rule=tables.stored(aims.rule, dtype),
        model_excess=_excess(aims.model, dtype),
        rule_excess=_excess(aims.rule, dtype),
    )
    return cast(detached(aims), dtype)


def _terminal_numbers(states: Table, names: tuple[str, ...] | None) -> tuple[int, ...]:
    if is_traced(states):
        raise ValueError("terminal_states cannot be traced: give them as Python integers.")
    numbers = np.ravel(list(states) if isinstance(states, set) else states)
    if names and numbers.dtype.kind in "UO":
        numbers = np.array(Labels("state", names).find("terminal_states", states))
    if numbers.size and numbers.dtype.kind not in "iu":
        raise ValueError(f"terminal_states must be indices of states, but got {states!r}.")
    return tuple(np.unique(numbers).tolist())


def _excess(table: Transitions, dtype: DTypeLike) -> Transitions | None:
    """In the form of `table`, what its entries lose by being stored, or None if that is nothing."""
    if is_sparse(table):
        lost = table.excess
        return (
            None if lost is None else SparseModel(successors=table.successors, probabilities=lost)
        )
    return None if table is None else tables.excess(table, dtype)


def require_ideal(x: object) -> None:
    """Refuses anything but an ideal, such as a bare table."""
    if not isinstance(x, Ideal):
        raise ValueError(f"ideal must come from dfpd.ideal(), but got a {type(x).__name__}.")
