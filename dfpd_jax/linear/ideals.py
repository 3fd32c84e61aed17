"""The ideal: how we would like a linear loop to behave."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.arrays import as_array, as_covariance
from dfpd_jax.linear.replanning import Replanner


@record
class Ideal(Aims):
    """The aims of a linear design. Build it with `ideal`, which describes the fields."""

    def planner(self, options: Options) -> Replanner:
        """What an adaptive agent plans with."""
        return Replanner(ideal=self, options=options)

    def blank_step(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """A state and an action, to hold their places in an agent's memory."""
        return jnp.zeros(self.size.states, dtype), jnp.zeros(self.size.inputs, dtype)


def ideal(
    *,
    state_covariance: Table,
    action_covariance: Table,
    state_target: Table = None,
    action_target: Table = None,
    A: Table = None,
    B: Table = None,
    feedback: Table = None,
) -> Ideal:
    """Builds the aims of a linear design. Any array may be `varying`, and the optional ones are 0.

    With `dx = x - state_target` and `du = u - action_target`, we would like the next state to be
    `N(state_target + A @ dx + B @ du, state_covariance)`, and the action to be
    `N(action_target + feedback @ dx, action_covariance)`.

    Args:
        state_covariance: `[X, X]`, or its diagonal `[X]`. Its inverse weighs the state's errors.
            A state with the variance `inf` costs nothing.
        action_covariance: `[U, U]`, or its diagonal `[U]`. Its inverse weighs the action's.
            An input with the variance `inf` costs nothing, and has no randomness of its own.
        state_target: `[X]`, the set point.
        action_target: `[U]`, the action that costs nothing there.
        A: `[X, X]`, how the distance from the set point should evolve.
        B: `[X, U]`, how it should answer to the action.
        feedback: `[U, X]`, a rule to stay close to.

    Returns:
        An ideal for `linear.solve`, `linear.problem` and `adaptive_agent`.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> dfpd.linear.ideal(state_covariance=[1.0, 4.0], action_covariance=0.1).size
        Size(states=2, inputs=1)
    """
    result = Ideal(
        state_covariance=as_covariance("state_covariance", state_covariance),
        action_covariance=as_covariance("action_covariance", action_covariance),
        state_target=as_array("state_target", state_target, 1),
        action_target=as_array("action_target", action_target, 1),
        A=as_array("A", A, 2),
        B=as_array("B", B, 2),
        feedback=as_array("feedback", feedback, 2),
    )
    result.check(Checks())
    return result


def require_ideal(x: object) -> None:
    """Refuses anything but a linear ideal."""
    if not isinstance(x, Ideal):
        raise ValueError(
            f"ideal must come from dfpd.linear.ideal(), but got a {type(x).__module__}."
            f"{type(x).__name__}."
        )
