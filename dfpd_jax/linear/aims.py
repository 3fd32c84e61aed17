"""The ideal of a linear design, and the quadratic costs that it sets.

With x and u measured from their targets, the ideal model is N(A x + B u, state_covariance) and the
ideal rule is N(feedback x, action_covariance). An infinite variance leaves its state or input to
the fate: there the ideal is whatever happens, so only the others' marginal is compared.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import Checks
from dfpd_jax.core.kernels import dot
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record
from dfpd_jax.core.timing import common_duration
from dfpd_jax.linear.algebra import diagonal, half_log_determinant, product
from dfpd_jax.linear.arrays import (
    Size,
    as_array,
    as_covariance,
    check_aim,
    check_array,
    side,
)
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.replanning import Replanner
from dfpd_jax.linear.rounding import block_whitener, independent
from dfpd_jax.linear.stages import Costs


@record
class Ideal:
    """The aims of a linear design. Build it with `ideal`, which describes the fields."""

    default_pointer: ClassVar[str] = "fixed"

    state_covariance: Any
    action_covariance: Any
    state_target: Any
    action_target: Any
    A: Any
    B: Any
    feedback: Any

    @property
    def size(self) -> Size:
        """The numbers of states and inputs."""
        return Size(
            side("state_covariance", self.state_covariance),
            side("action_covariance", self.action_covariance),
        )

    def check(self, checks: Checks) -> None:
        """Checks the values and the shapes."""
        states, inputs = self.size
        common_duration(ideal=self)
        check_aim(checks, "state_covariance", self.state_covariance, states, "state")
        check_aim(checks, "action_covariance", self.action_covariance, inputs, "input")
        check_array(checks, "state_target", self.state_target, (states,), "[state]")
        check_array(checks, "action_target", self.action_target, (inputs,), "[input]")
        check_array(checks, "the ideal A", self.A, (states, states), "[state, state]")
        check_array(checks, "the ideal B", self.B, (states, inputs), "[state, input]")
        check_array(checks, "the ideal feedback", self.feedback, (inputs, states), "[input, state]")

    def planner(self, options: Options) -> Replanner:
        """What an adaptive agent plans with."""
        return Replanner(ideal=self, options=options)

    def blank_step(self, dtype: Any) -> tuple[Array, Array]:
        """A state and an action, to hold their places in an agent's memory."""
        return jnp.zeros(self.size.states, dtype), jnp.zeros(self.size.inputs, dtype)

    def targets(self) -> tuple[Array, Array]:
        """`[X]` and `[U]`, the targets of an ideal in which nothing varies."""
        states, inputs = self.size
        return self._or_zero(self.state_target, states), self._or_zero(self.action_target, inputs)

    def costs(self, model: Model, origin: Array) -> Costs:
        """The costs of one step on `model`, with its states measured from `origin`."""
        states, inputs = self.size
        state_target, action_target = self.targets()
        distance, unseen = origin[:states] - state_target, ((0, 0), (0, model.hidden))
        A, B = self._or_zero(self.A, states, states), self._or_zero(self.B, states, inputs)
        feedback = self._or_zero(self.feedback, inputs, states)

        drift = dot(A, distance) - dot(B, action_target) - distance
        wanted = jnp.concatenate([drift[:, None], jnp.pad(A, unseen), B], 1)
        actual = jnp.concatenate([model.drift(origin)[:, None], model.A, model.B], 1)[:states]
        centre = action_target + dot(feedback, distance)
        usual = jnp.concatenate([centre[:, None], jnp.pad(feedback, unseen)], 1)
        departure = jnp.concatenate([-usual, jnp.eye(inputs, dtype=origin.dtype)], 1)

        state_white, action_white = (
            block_whitener(x, diagonal(x) != np.inf)
            for x in (self.state_covariance, self.action_covariance)
        )
        return Costs(
            model_error=product(state_white, actual - wanted),
            rule_error=product(action_white, departure),
            usual=usual,
            least=_noise_divergence(model.noise[:states, :states], state_white),
            rule_volume=half_log_determinant(action_white),
        )

    def _or_zero(self, x: Array | None, *shape: int) -> Array:
        return jnp.zeros(shape, self.state_covariance.dtype) if x is None else x


def _noise_divergence(noise: Array, white: Array) -> Array:
    """KL(noise || ideal), over the directions that have noise and that the ideal minds.

    It is the sum of `(r - 1 - ln r) / 2` over the eigenvalues r of `white noise white'` but 0.
    """
    minded = diagonal(white) != 0
    noise = jnp.where(minded[:, None] & minded[None], noise, 0)
    noisy = independent(noise)
    own = block_whitener(noise, noisy)
    # The noise of the other states follows from that of the `noisy` ones.
    follows = jnp.where(noisy[:, None], jnp.diag(noisy), product(noise, own.T, own))
    seen = product(white, follows)
    volume = half_log_determinant(own)
    volume += half_log_determinant(block_whitener(product(seen.T, seen), noisy))
    return ((product(white, noise) * white).sum() - noisy.sum(dtype=noise.dtype)) / 2 - volume


def ideal(
    *,
    state_covariance: Any,
    action_covariance: Any,
    state_target: Any = None,
    action_target: Any = None,
    A: Any = None,
    B: Any = None,
    feedback: Any = None,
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


def require_ideal(x: Any) -> None:
    """Refuses anything but a linear ideal."""
    if not isinstance(x, Ideal):
        raise ValueError(
            f"ideal must come from dfpd.linear.ideal(), but got a {type(x).__module__}."
            f"{type(x).__name__}."
        )
