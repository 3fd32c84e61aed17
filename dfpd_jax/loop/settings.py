"""Settings that are a function of what an adaptive agent knows: what it sees, and what it gives.

The function sees the last transition counted and not yet forgotten, but a learner does both in one
`update`, whose rounding a split would change. So the agent keeps that transition and the belief
from before it, and learns it again: with a factor of 1 for the view, and then with the one given.
"""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Belief, Index, Numeric, Shape, State, Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.options import NUMBERS, check_range
from dfpd_jax.core.precision import require_held
from dfpd_jax.core.records import as_numbers, record, static, when
from dfpd_jax.loop.mixing import without_forgetting
from dfpd_jax.loop.protocols import Learner

_NAMES = *NUMBERS, "forgetting", "curiosity"
_TABLE_AXES = dict.fromkeys(("weight", "model_weight", "rule_weight"), ("state",)) | {
    "forgetting": ("state", "action")
}


@record
class View:
    """What the `settings` of an adaptive agent see at one step.

    Attributes:
        t: The step of the run or the episode, from 0.
        state: The state to act in: its number, or `[X]` for a linear problem.
        belief: The learner's belief, with the last transition counted and not yet forgotten.
        surprise: Minus the log predictive of the last transition, from before it was counted. It
            is 0 at the start of a run, and infinite for a transition that the learner rules out.
    """

    t: Array
    state: Array
    belief: Belief
    surprise: Array


@record
class _ViewWithoutSurprise:
    t: Array
    state: Array
    belief: Belief

    @property
    def surprise(self) -> Array:
        raise ValueError("view.surprise needs a learner with log_predictive.")


type Settings = Callable[[View], Mapping[str, Table]]
"""A user's function, which gives the numbers for one step by name."""


@record
class Lesson:
    """The last transition, kept so that it can be learnt again.

    Attributes:
        belief: The belief from before it.
        transition: The state, the action and the next state.
        t: Its step if the learner varies with time, and otherwise None.
        happened: False at the start of a run, when `transition` only holds its place.
    """

    belief: Belief
    transition: tuple[Array, Array, Array]
    t: Array | None
    happened: Array

    def learnt_by(self, learner: Learner) -> Belief:
        """The belief after the transition, or the first belief if there has been none."""
        return when(
            self.happened, lambda: learner.update(self.belief, *self.transition), self.belief
        )

    def view(
        self, learner: Learner, t: Index, state: State, dtype: DTypeLike
    ) -> View | _ViewWithoutSurprise:
        """What the settings see at step `t`, in `state`."""
        seen = {
            "t": jnp.asarray(t, jnp.int32),
            "state": jnp.asarray(state, self.transition[0].dtype),
            "belief": self.learnt_by(without_forgetting(learner)),
        }
        if not hasattr(learner, "log_predictive"):
            return _ViewWithoutSurprise(**seen)

        def surprise() -> Array:
            return -jnp.asarray(learner.log_predictive(self.belief, *self.transition), dtype)

        return View(**seen, surprise=when(self.happened, surprise, jnp.zeros((), dtype)))


@record
class _Whole:
    value: int = static()


def held[T](settings: T) -> T:
    """`settings` with its Python integers kept from tracing, as a module's sizes and flags need."""
    return jax.tree.map(lambda x: _Whole(value=x) if isinstance(x, int) else x, settings)


def read(settings: Settings, view: View | _ViewWithoutSurprise) -> dict[str, Table]:
    """What `settings`, from `held`, give for a view, if that is a mapping of known names."""
    given = jax.tree.map(
        lambda x: x.value if isinstance(x, _Whole) else x,
        settings,
        is_leaf=lambda x: isinstance(x, _Whole),
    )(view)
    if not isinstance(given, Mapping):
        raise ValueError(
            'settings must return a dict, such as {"temperature": 2.0}, but returned a '
            f"{type(given).__name__}."
        )
    if unknown := [name for name in given if name not in _NAMES]:
        raise ValueError(f"settings returned {unknown[0]!r}, but can set only {', '.join(_NAMES)}.")
    return dict(given)


def checked(checks: Checks, name: str, x: Table, size: Shape, label: str) -> Numeric:
    """One step's value of the setting `name`, as numbers.

    Args:
        checks: Takes the verdict on its range.
        name: One of the numeric options, "forgetting" or "curiosity".
        x: What a user's function gave.
        size: The numbers of states and actions, or `()` if those are not finite.
        label: What to call it in an error.
    """
    x, axes = as_numbers(label, x), _TABLE_AXES.get(name, ())[: len(size)]
    if dataclasses.is_dataclass(x):
        raise ValueError(f"{label} must be the numbers for one step, but is a {type(x).__name__}.")
    if np.shape(x) not in ((), size[: len(axes)]):
        table = f" or [{', '.join(axes)}]: {size[: len(axes)]}" * bool(axes)
        raise ValueError(f"{label} has shape {np.shape(x)}, but must be a scalar{table}.")
    if name != "tolerance":
        require_held(label, x, jnp.result_type(float))
    check_range(checks, name, x, label)
    return x
