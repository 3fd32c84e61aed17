"""Ideals from preferences.

Each state and each action has a grade: preferred, neutral, avoided or forbidden. Each grade is
`exp(-strength)` times as desirable as the one before, and what is forbidden has desirability 0.
Arriving in a state costs minus the log of its desirability, and the ideal rule is proportional to
the actions' desirabilities. The best grade in use has desirability 1, so no preference costs 0.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, check_constant, check_shape, nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.precision import least_probability, require_held
from dfpd_jax.core.records import as_numbers
from dfpd_jax.tabular.ideals import Ideal, ideal
from dfpd_jax.tabular.naming import Labels, Selection
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.xla.operations import log_or_zero
from dfpd_jax.xla.tracing import float_dtype, is_traced

_PREFERRED, _NEUTRAL, _AVOIDED, _FORBIDDEN = range(4)
_VERBS = {_PREFERRED: "prefer", _AVOIDED: "avoid", _FORBIDDEN: "forbid"}


def preferences(
    states: int | Iterable[object],
    actions: int | Iterable[object],
    *,
    prefer: Selection = (),
    avoid: Selection = (),
    forbid: Selection = (),
    prefer_actions: Selection = (),
    avoid_actions: Selection = (),
    forbid_actions: Selection = (),
    strength: Table = 1.0,
    terminal_states: Selection = (),
) -> Ideal:
    """Builds an ideal from the states and actions that are wanted and unwanted.

    Each preference is a name, a number, or a list of them. One for actions may also be a mapping
    from states to actions. In those states it overrides what is preferred or avoided everywhere.

    Args:
        states: The number of states, or their names in order.
        actions: The number of actions, or their names in order.
        prefer: States that cost `strength` less to arrive in than neutral ones.
        avoid: States that cost `strength` more.
        forbid: States that must never be reached.
        prefer_actions: Actions that the ideal rule takes `exp(strength)` times as often as
            neutral ones.
        avoid_actions: Actions that it takes `exp(-strength)` times as often.
        forbid_actions: Actions that must never be taken.
        strength: A scalar that is not negative. It may be traced and differentiated.
        terminal_states: The states that end an episode.

    Returns:
        An ideal with an `arrival_loss` `[S]` and a `rule` `[S, A]`, which keeps the names.

    Raises:
        ValueError: If a label is unknown, or two preferences contradict each other.

    Example:
        >>> ideal = dfpd.preferences(
        ...     ["good", "worn", "broken"],
        ...     ["run", "repair"],
        ...     prefer="good",
        ...     avoid="broken",
        ...     forbid_actions={"broken": "run"},
        ...     strength=2.0,
        ... )
        >>> print(ideal.arrival_loss, ideal.rule[2])
        [0. 2. 4.] [0. 1.]
    """
    rows, columns = Labels("state", states), Labels("action", actions)
    what = f"An ideal rule for {len(rows):,} states and {len(columns):,} actions"
    require_memory(32 * len(rows) * len(columns), what, "Give fewer of either.")
    terminal = rows.find("terminal_states", terminal_states)
    wishes = dict(zip(_VERBS, (prefer, avoid, forbid), strict=True))
    state_grades = _grade(rows, wishes)
    wishes = dict(zip(_VERBS, (prefer_actions, avoid_actions, forbid_actions), strict=True))
    action_grades = _grade_actions(rows, columns, wishes)
    for argument, grades in (("forbid", state_grades), ("forbid_actions", action_grades)):
        if (grades == _FORBIDDEN).all():
            raise ValueError(f"{argument} leaves nothing that is allowed.")
    _warn_of_lures(rows, state_grades, terminal)

    strength = _checked(strength)
    allowed = action_grades != _FORBIDDEN
    # What a probability has no room for goes into the rule's excess.
    surprise, most = strength * _ranks(action_grades), -np.log(least_probability(strength.dtype))
    aims = ideal(
        arrival_loss=jnp.where(state_grades == _FORBIDDEN, np.inf, strength * _ranks(state_grades)),
        rule=normalise(jnp.exp(-jnp.minimum(surprise, most)) * allowed),
        terminal_states=terminal,
        state_names=rows.listed,
        action_names=columns.listed,
    )
    if not is_traced(surprise) and surprise.max() <= most:
        return aims
    shown = log_or_zero(aims.rule) - log_or_zero(aims.rule.max(-1, keepdims=True))
    return dataclasses.replace(aims, rule_excess=jnp.where(surprise > most, surprise + shown, 0))


def _merge(masks: dict[int, np.ndarray], suffix: str, describe: Callable[..., str]) -> np.ndarray:
    """One array of grades from a mask for each, no two of which may overlap."""
    grades = np.full(next(iter(masks.values())).shape, _NEUTRAL, np.int8)
    for grade, mask in masks.items():
        clashes = np.argwhere(mask & (grades != _NEUTRAL))
        if len(clashes):
            place = tuple(clashes[0])
            raise ValueError(
                f"{_VERBS[grades[place]]}{suffix} and {_VERBS[grade]}{suffix} contradict each "
                f"other: both hold {describe(*place)}."
            )
        grades[mask] = grade
    return grades


def _grade(states: Labels, wishes: Mapping[int, Selection]) -> np.ndarray:
    """`[S]`."""
    for grade, items in wishes.items():
        if isinstance(items, Mapping):
            raise ValueError(f"{_VERBS[grade]} must list states, but got a mapping.")
    masks = {grade: states.mask(_VERBS[grade], items) for grade, items in wishes.items()}
    return _merge(masks, "", states.describe)


def _grade_actions(states: Labels, actions: Labels, wishes: Mapping[int, Selection]) -> np.ndarray:
    """`[S, A]`."""
    general, local = {}, {}
    for grade, items in wishes.items():
        argument = f"{_VERBS[grade]}_actions"
        by_state, overall = (items, ()) if isinstance(items, Mapping) else ({}, items)
        general[grade] = actions.mask(argument, overall)
        local[grade] = np.zeros((len(states), len(actions)), bool)
        for where, what in by_state.items():
            local[grade][states.find(argument, where)] |= actions.mask(argument, what)
    local[_FORBIDDEN] |= general[_FORBIDDEN]

    def describe(state: int, action: int) -> str:
        return f"{actions.describe(action)} in {states.describe(state)}"

    everywhere = _merge(general, "_actions", actions.describe)
    grades = _merge(local, "_actions", describe)
    return np.where(grades == _NEUTRAL, everywhere, grades)


def _ranks(grades: np.ndarray) -> np.ndarray:
    """How many grades each entry lies below the best in its row, or 0 if it is forbidden."""
    return (grades - grades.min(-1, keepdims=True)) * (grades != _FORBIDDEN)


def _checked(strength: Table) -> Array:
    check_constant("strength", strength)
    strength = as_numbers("strength", strength)
    check_shape("strength", strength, (), meaning="a scalar")
    checks, dtype = Checks(traced=True), float_dtype(strength)
    checks.non_negative("strength", strength)
    require_held("strength", strength, dtype)
    return nan_unless(jnp.asarray(strength, dtype), checks.passed)


def _warn_of_lures(states: Labels, grades: np.ndarray, terminal: list[int]) -> None:
    lures = [state for state in terminal if grades[state] == _AVOIDED]
    if lures and (grades == _PREFERRED).any():
        warnings.warn(
            f"The avoided {states.describe(lures[0])} is terminal. Ending there costs as much as "
            "two steps among neutral states, so a plan may seek it. Forbid it, or give it a "
            "larger cost with dfpd.ideal(arrival_loss=...).",
            stacklevel=3,
        )
