"""Inverting a cost's curvature in the action, where several actions may be equally good."""

import jax.numpy as jnp
from jax import Array

from dfpd_jax.linear.rounding import block_whitener, independent
from dfpd_jax.xla.elimination import whitener
from dfpd_jax.xla.matrices import outer, product


def invert(precision: Array, terms: Array, minded: Array) -> tuple[Array, Array, Array, Array]:
    """Inverts the curvature of a step's cost in the action.

    An input that is not `minded` earns nothing by being random, so it is the best answer to the
    others. If it changes nothing either, it stays at the ideal rule's mean.

    Returns:
        The inverse, the whitener of the minded inputs' precision, the action's covariance, and
        the inputs that are used.
    """
    answering = independent(jnp.where(outer(~minded, ~minded), precision, 0), terms)
    own = block_whitener(precision, answering)
    lift = jnp.eye(len(own), dtype=own.dtype) - product(own.T, own, precision)
    white = block_whitener(product(lift.T, precision, lift), minded)
    root = product(lift, white.T)
    covariance = product(root, root.T)
    return covariance + product(own.T, own), white, covariance, minded | answering


def nearest_inverse(bend: Array, metric: Array, used: Array) -> Array:
    """The inverse of a semi-definite `bend` whose solutions are the shortest in `metric`.

    So of tied actions, the free rule takes the one that the soft rule finds most probable. Unlike
    eigenvectors, the factors used here have a derivative at repeated eigenvalues.
    """
    white = block_whitener(bend, used)
    inverse = product(white.T, white)
    if len(bend) == 1:
        return inverse
    identity = jnp.eye(len(bend), dtype=bend.dtype)
    ties = jnp.where(used[:, None], 0, identity - product(bend, inverse))
    ties = product(whitener(product(ties, metric, ties.T) + jnp.diag(used)), ties)
    return inverse - product(ties.T, ties, metric, inverse)
