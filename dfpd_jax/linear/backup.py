"""One step of the discounted-FPD recursion with a fixed pointer, for a linear-Gaussian model.

In the coordinates z of a `Frame`, a value is z' form z / 2. Under pointer 1 the best rule is
Gaussian, and its mean minimises the step's cost plus the expected value. Under pointer 0 the step
is free, and the action minimises the expected value alone. The new value is the mean of the two by
the weight.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.linear.lyapunov import Jumps, moment_change
from dfpd_jax.linear.rounding import (
    block_whitener,
    clean_product,
    cleaned,
    eliminate,
    half_log_determinant,
    independent,
    reach,
)
from dfpd_jax.linear.stages import Stage
from dfpd_jax.xla.elimination import whitener
from dfpd_jax.xla.matrices import outer, product, symmetric

_INVERSION_ROUNDINGS = 4


@record
class Backup:
    """The result of one backup.

    Attributes:
        form: `[1 + X, 1 + X]`, the new value.
        change: `[1 + X, 1 + X]`, that minus the following value, without the rounding of either.
        excess: `[1 + X, 1 + X]`, the value under pointer 1 minus that under pointer 0.
        soft_rule: `[U, 1 + X]`, the map from z to the mean action under pointer 1.
        covariance: `[U, U]`, that action's covariance.
        free_rule: `[U, 1 + X]`, the map from z to the action under pointer 0.
        loop: The closed loop.
        authority: `[X, X]`, how far the inputs can move the state for a unit of cost.
    """

    form: Array
    change: Array
    excess: Array
    soft_rule: Array
    covariance: Array
    free_rule: Array
    loop: Jumps
    authority: Array


def corner(form: Array) -> np.ndarray:
    """True at the entry of `form` that holds twice the value at the origin."""
    first = np.arange(len(form)) == 0
    return np.outer(first, first)


@jax.jit
def backup(stage: Stage, following: Array) -> Backup:
    """Goes one step back from the value `following`, less its level at the origin."""
    following = jnp.where(corner(following), 0, following)
    future, push, effort, weight = stage.gamma * following, stage.push, stage.effort, stage.weight
    motion = jnp.eye(len(future), dtype=future.dtype) + stage.drift

    pull = product(push.T, future)
    bend, terms = product(pull, push), _terms(future, push, stage.push_terms)
    precision = bend + product(effort.T, effort)
    inverse, white, covariance, used = _invert(precision, terms + (effort**2).sum(0), stage.minded)
    soft_rule = -product(inverse, product(pull, motion) + product(effort.T, stage.error))
    steer = product(push, soft_rule)
    # Where the action cancels everything, it leaves the rounding of a whole inversion.
    soft_loop = cleaned(motion + steer, _INVERSION_ROUNDINGS * abs(steer))
    left = cleaned(
        stage.error + product(effort, soft_rule), _INVERSION_ROUNDINGS * abs(stage.error)
    )

    metric = jnp.where(outer(used, used), precision, jnp.diag(~used))
    # Inputs that are nearly alike are first replaced by their differences.
    apart = eliminate(bend, terms).back
    shift, swerve, saved = _free_step(stage, future, soft_loop, metric, apart)
    free_loop, carried = soft_loop + swerve, reach(future, soft_loop)

    # Sums of squares, unlike the usual Schur complements, stay semi-definite under rounding.
    counted = 2 * (stage.constant + half_log_determinant(white))
    cost = product(left.T, left) + jnp.where(corner(future), counted, 0)
    soft = product(soft_loop.T, future, soft_loop) + cost
    free = cleaned(product(free_loop.T, future, free_loop), outer(carried, carried))
    shaken = jnp.where(corner(future), (future[1:, 1:] * stage.noise).sum(), 0)
    moved = moment_change((stage.drift + steer).T, future) - stage.leak * following
    soft_change = (stage.drift + steer)[1:, 1:]
    return Backup(
        form=symmetric(weight * soft + (1 - weight) * free) + shaken,
        change=symmetric(moved + weight * cost - (1 - weight) * saved) + shaken,
        excess=symmetric(cost + saved),
        soft_rule=stage.usual + soft_rule,
        covariance=covariance,
        free_rule=stage.usual + soft_rule + shift,
        loop=Jumps(weight=weight, changes=(soft_change, soft_change + swerve[1:, 1:])),
        authority=product(push[1:], inverse, push[1:].T),
    )


def _terms(future: Array, push: Array, push_terms: Array) -> Array:
    """`[U]`, the size of the terms behind each input's curvature. A push's rounding is squared."""
    return reach(future, push) ** 2 + jnp.finfo(push.dtype).eps * reach(future, push_terms) ** 2


def _free_step(
    stage: Stage, future: Array, soft_loop: Array, metric: Array, basis: Array
) -> tuple[Array, Array, Array]:
    """What the free action changes beside the soft one: the rule, the loop and minus the value."""
    push, push_terms = clean_product(stage.push, basis), product(stage.push_terms, abs(basis))
    pull, terms = product(push.T, future), _terms(future, push, push_terms)
    bend, slope = product(pull, push), product(pull, soft_loop)
    inverse = _nearest_inverse(bend, product(basis.T, metric, basis), independent(bend, terms))
    shift = -product(inverse, slope)
    return product(basis, shift), product(push, shift), -product(shift.T, slope)


def _invert(precision: Array, terms: Array, minded: Array) -> tuple[Array, Array, Array, Array]:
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


def _nearest_inverse(bend: Array, metric: Array, used: Array) -> Array:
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
