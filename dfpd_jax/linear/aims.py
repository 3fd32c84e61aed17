"""The quadratic costs that a linear ideal sets.

With x and u measured from their targets, the ideal model is N(A x + B u, state_covariance) and the
ideal rule is N(feedback x, action_covariance). An infinite variance leaves its state or input to
the fate: there the ideal is whatever happens, so only the others' marginal is compared.
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.records import record
from dfpd_jax.core.varying import common_duration
from dfpd_jax.linear.arrays import Size, check_aim, check_array, side
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.rounding import block_whitener, half_log_determinant, independent
from dfpd_jax.xla.matrices import diagonal, product
from dfpd_jax.xla.operations import dot


@record
class Costs:
    """The costs of one step, as functions of y = [1, x - origin, u].

    Attributes:
        model_error: `[X, 1 + X + U]`. KL(model || ideal model) is `least + |model_error y|^2 / 2`.
        rule_error: `[U, 1 + X + U]`, likewise for minus the log density of the ideal rule. Both
            have a row of zeros for each infinite variance.
        usual: `[U, 1 + X]`, the ideal rule's mean.
        least: The divergence that the noise alone causes.
        rule_volume: Half the log determinant of the ideal rule's covariance.
    """

    model_error: Array
    rule_error: Array
    usual: Array
    least: Array
    rule_volume: Array


@record
class Aims:
    """All of an ideal that planning needs. `ideal` describes the fields."""

    default_pointer: ClassVar[str] = "fixed"

    state_covariance: Table
    action_covariance: Table
    state_target: Table
    action_target: Table
    A: Table
    B: Table
    feedback: Table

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
