"""What a backup needs to know of one step."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.rounding import clean_product
from dfpd_jax.xla.matrices import diagonal, product


@record
class Stage:
    """One step, as a function of z = [1, x - origin] and of v = u - `usual @ z`.

    Attributes:
        drift: `[1 + X, 1 + X]`. The mean of the next z is `z + drift @ z + push @ v`.
        push: `[1 + X, U]`.
        push_terms: The size of the terms behind each entry of `push`.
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
    push_terms: Array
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

    def within(self, frame: Frame) -> Stage:
        """The same step, with the frame's coordinates as z."""
        into, back = frame.into, frame.back
        return dataclasses.replace(
            self,
            drift=clean_product(into, self.drift, back),
            push=clean_product(into, self.push),
            push_terms=product(abs(into), self.push_terms),
            noise=product(into[1:, 1:], self.noise, into[1:, 1:].T),
            error=clean_product(self.error, back),
            usual=product(self.usual, back),
        )


def build_stage(model: Model, ideal: Aims, options: Options, origin: Array) -> Stage:
    """The stage for a model, an ideal and options in which nothing varies."""
    costs, size = ideal.costs(model, origin), 1 + len(origin)
    own = model.A - jnp.eye(len(origin), dtype=origin.dtype)
    changes = jnp.concatenate([model.drift(origin)[:, None], own, model.B], 1)
    changes = jnp.pad(changes, ((1, 0), (0, 0)))
    errors = jnp.concatenate([costs.model_error * options.temperature**-0.5, costs.rule_error])
    lift = jnp.concatenate([jnp.eye(size, dtype=origin.dtype), costs.usual])
    return Stage(
        drift=product(changes, lift),
        push=changes[:, size:],
        push_terms=abs(changes[:, size:]),
        noise=model.noise,
        error=clean_product(errors, lift),
        effort=errors[:, size:],
        constant=costs.least / options.temperature + costs.rule_volume,
        usual=costs.usual,
        weight=options.weight,
        gamma=options.gamma,
        leak=options.complement("gamma"),
    )
