"""What a backup needs to know of one step, in coordinates that lose little to rounding.

The state is measured from its target, and along axes of which the first that an input moves is the
only one. A free action leaves the value nearly flat in the input's direction, and on a plant that
is sampled fast its curvature there would otherwise be the difference of far larger numbers.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record
from dfpd_jax.linear.algebra import by_columns, diagonal, entry_at, largest, outer, product, row_at
from dfpd_jax.linear.lyapunov import spread
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.rounding import clean_product, cleaned

# The costs of this many steps show well enough how much each state matters.
_STEPS_FOR_SCALE = 256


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
class Frame:
    """The coordinates `z = into @ [1, x - origin]`, whose first entry stays 1.

    Attributes:
        origin: `[X]`.
        into: `[1 + X, 1 + X]`.
        back: Its inverse.
    """

    origin: Array
    into: Array
    back: Array


@record
class Stage:
    """One step, as a function of z and of v, the action's distance from `usual @ z`.

    Attributes:
        drift: `[1 + X, 1 + X]`. The mean of the next z is `z + drift @ z + push @ v`.
        push: `[1 + X, U]`.
        noise: `[X, X]`.
        error: `[X + U, 1 + X]`. A counted step costs `constant + |error @ z + effort @ v|^2 / 2`,
            less the entropy of the inputs that are minded.
        effort: `[X + U, U]`.
        constant: The part of that cost that no rule changes.
        usual: `[U, 1 + X]`, the ideal rule's mean.
        weight: The probability of pointer 1.
        gamma: Classical discounting.
        leak: `1 - gamma`.
    """

    drift: Array
    push: Array
    noise: Array
    error: Array
    effort: Array
    constant: Array
    usual: Array
    weight: Array
    gamma: Array
    leak: Array

    @property
    def minded(self) -> Array:
        """`[U]`, true for the inputs whose ideal variance is finite."""
        return diagonal(self.effort[-len(self.usual) :]) != 0


def build_stage(model: Model, ideal: Any, options: Options, frame: Frame) -> Stage:
    """The stage for a model, an ideal and options in which nothing varies."""
    costs, size = ideal.costs(model, frame.origin), len(frame.into)
    own = model.A - jnp.eye(size - 1, dtype=model.A.dtype)
    changes = jnp.concatenate([model.drift(frame.origin)[:, None], own, model.B], 1)
    changes = jnp.pad(changes, ((1, 0), (0, 0)))
    errors = jnp.concatenate([costs.model_error * options.temperature**-0.5, costs.rule_error])
    usual, into = product(costs.usual, frame.back), frame.into
    lift = jnp.concatenate([frame.back, usual])
    return Stage(
        drift=clean_product(into, changes, lift),
        push=clean_product(into, changes[:, size:]),
        noise=product(into[1:, 1:], model.noise, into[1:, 1:].T),
        error=clean_product(errors, lift),
        effort=errors[:, size:],
        constant=costs.least / options.temperature + costs.rule_volume,
        usual=usual,
        weight=options.weight,
        gamma=options.gamma,
        leak=1 - options.gamma,
    )


def choose_frame(model: Model, ideal: Any) -> Frame:
    """Eliminates the inputs from all the states but those where they matter most."""
    origin, _ = ideal.targets()
    A, B, error = lax.stop_gradient((model.A, model.B, ideal.costs(model, origin).model_error))
    error = error[:, 1 : 1 + len(A)]
    scales = jnp.sqrt(spread(A.T, product(error.T, error), _STEPS_FOR_SCALE)[0])

    def eliminate(carry: Any, marked: Array) -> Any:
        pushes, into, back = carry
        push = row_at(pushes.T, marked)
        chosen = largest(abs(push) * scales) & (abs(push) * scales > 0)
        ratios = jnp.where(chosen | ~chosen.any(), 0, push / entry_at(push, chosen))
        rest = cleaned(pushes - outer(ratios, row_at(pushes, chosen)), abs(pushes))
        return (
            jnp.where(chosen[:, None], 0, rest),
            into - outer(ratios, row_at(into, chosen)),
            back + outer(ratios, chosen),
        )

    identity = jnp.eye(len(A), dtype=A.dtype)
    _, *bases = by_columns(eliminate, (B, identity, identity), B.shape[1])
    into, back = (jnp.pad(x, (1, 0)).at[0, 0].set(1) for x in bases)
    return Frame(origin=origin, into=into, back=back)
