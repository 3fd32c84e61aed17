"""Coordinates in which a value loses little to rounding.

A value is often far steeper in some directions than in others: on a plant that is very unstable or
has a delay, or that is sampled fast and has free steps. The flat directions then hide in the last
digits of its matrix. So the value is held in coordinates in which it is nearly diagonal, and these
follow it as it changes.
"""

import jax.numpy as jnp
from jax import Array, lax

from dfpd_jax.core.records import record
from dfpd_jax.linear.rounding import RANK_ULPS, clean_product, eliminate
from dfpd_jax.xla.matrices import diagonal, outer, product, symmetric

# A frame is kept while the correlations in each row of the curvature add up to less than this.
_MOST_CORRELATION = 0.5


@record
class Frame:
    """The coordinates `z = into @ [1, x - origin]`, whose first entry stays 1.

    Attributes:
        into: `[1 + X, 1 + X]`.
        back: Its inverse.
    """

    into: Array
    back: Array

    @classmethod
    def plain(cls, like: Array) -> Frame:
        """The states as they are given, for forms with the shape and the type of `like`."""
        identity = jnp.eye(len(like), dtype=like.dtype)
        return cls(into=identity, back=identity)

    def unframed(self, form: Array) -> Array:
        """A quadratic form in z, as one in `[1, x - origin]`."""
        return symmetric(product(self.into.T, form, self.into))

    def noise(self, form: Array) -> Array:
        """`[X]`, the curvatures below which `form` would be rounding in the given states."""
        curvatures = diagonal(self.unframed(lax.stop_gradient(form)))[1:]
        return RANK_ULPS * jnp.finfo(form.dtype).eps * abs(curvatures)

    def follow(self, form: Array) -> tuple[Frame, Array, Array]:
        """A frame that suits the value `form`, the value in it, and whether this one still does."""
        own, noise = lax.stop_gradient(form)[1:, 1:], self.noise(form)
        units = jnp.sqrt(abs(diagonal(own)) + noise)
        correlations = abs(own - jnp.diag(diagonal(own))) / outer(units, units)
        crossed = jnp.where(own == 0, 0, correlations).sum(0) > _MOST_CORRELATION
        suits = ~(crossed | (diagonal(own) < 0)).any()

        def move() -> tuple[Frame, Array]:
            curvature = self.unframed(form)[1:, 1:]
            _, _, *bases = eliminate(curvature, diagonal(curvature))
            into, back = (jnp.pad(x, (1, 0)).at[0, 0].set(1) for x in bases)
            between = clean_product(self.into, back)
            moved = symmetric(product(between.T, form, between))
            # A curvature that rounding has made negative would grow along an unstable mode.
            rest = eliminate(moved[1:, 1:], abs(diagonal(moved)[1:]) + noise / RANK_ULPS).rest
            return Frame(into=into, back=back), moved - jnp.pad(symmetric(rest), (1, 0))

        frame, moved = lax.cond(suits, lambda: (self, form), move)
        return frame, moved, suits
