"""One step of the discounted-FPD recursion with a fixed pointer, for a linear-Gaussian model.

A value is the quadratic form z' value z / 2 in the coordinates z of a `Frame`. The action v moves
the mean of the next z to `motion z + push v`. With weight w and the next step's value V:

    future     = gamma V
    soft_rule  = argmin_v (cost + future)                pointer 1: the step counts
    soft_value = cost + soft_loop' future soft_loop
    free_rule  = argmin_v future                         pointer 0: left to the fate
    free_value = free_loop' future free_loop
    value      = w soft_value + (1 - w) free_value + trace(future noise)

Each loop is `motion + push rule`. Under pointer 1 the action is Gaussian around its rule, with the
inverse of the curvature of `cost + future` for its covariance. These sums of squares, unlike the
usual Schur complements, stay semi-definite under rounding.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.linear.lyapunov import Jumps, moment_change
from dfpd_jax.linear.rounding import (
    clean_product,
    cleaned,
    eliminate,
    half_log_determinant,
    independent,
    reach,
)
from dfpd_jax.linear.stages import Stage
from dfpd_jax.linear.ties import invert, nearest_inverse
from dfpd_jax.xla.matrices import outer, product, symmetric

_INVERSION_ROUNDINGS = 4


@record
class Backup:
    """The result of one backup.

    Attributes:
        value: `[1 + X, 1 + X]`, the new value.
        change: `[1 + X, 1 + X]`, that minus the following value, without the rounding of either.
        excess: `[1 + X, 1 + X]`, the value under pointer 1 minus that under pointer 0.
        soft_rule: `[U, 1 + X]`, the map from z to the mean action under pointer 1.
        covariance: `[U, U]`, that action's covariance.
        free_rule: `[U, 1 + X]`, the map from z to the action under pointer 0.
        loop: The closed loop.
        authority: `[X, X]`, how far the inputs can move the state for a unit of cost.
    """

    value: Array
    change: Array
    excess: Array
    soft_rule: Array
    covariance: Array
    free_rule: Array
    loop: Jumps
    authority: Array


class _Soft(NamedTuple):
    """The best step under pointer 1.

    Attributes:
        rule: `[U, 1 + X]`, the map from z to the mean of v.
        covariance: `[U, U]`, that of v.
        steer: `[1 + X, 1 + X]`, what the rule adds to the motion.
        loop: The motion with that.
        cost: The step's own cost, as a form in z.
        inverse: `[U, U]`, that of the curvature of `cost + future` in v.
        metric: `[U, U]`, that curvature, made definite. It settles ties under pointer 0.
        basis: `[U, U]`, inputs in which those that are nearly alike become their differences.
    """

    rule: Array
    covariance: Array
    steer: Array
    loop: Array
    cost: Array
    inverse: Array
    metric: Array
    basis: Array


def corner(form: Array) -> np.ndarray:
    """True at the entry of `form` that holds twice the value at the origin."""
    first = np.arange(len(form)) == 0
    return np.outer(first, first)


@jax.jit
def backup(stage: Stage, following: Array) -> Backup:
    """Goes one step back from the value `following`, `[1 + X, 1 + X]`, less its level."""
    chex.assert_equal_shape([following, stage.drift])
    chex.assert_rank([stage.weight, stage.gamma], 0)
    following = jnp.where(corner(following), 0, following)
    future, weight = stage.gamma * following, stage.weight

    soft = _soft_step(stage, future)
    soft_value = product(soft.loop.T, future, soft.loop) + soft.cost

    shift, swerve, saved = _free_step(stage, future, soft)
    free_loop, carried = soft.loop + swerve, reach(future, soft.loop)
    free_value = cleaned(product(free_loop.T, future, free_loop), outer(carried, carried))

    shaken = jnp.where(corner(future), (future[1:, 1:] * stage.noise).sum(), 0)
    value = symmetric(weight * soft_value + (1 - weight) * free_value) + shaken

    # The same less `following`, from the terms that do not cancel.
    drift = stage.drift + soft.steer
    moved = moment_change(drift.T, future) - stage.leak * following
    change = symmetric(moved + weight * soft.cost - (1 - weight) * saved) + shaken

    soft_rule, soft_change, push = stage.usual + soft.rule, drift[1:, 1:], stage.push[1:]
    return Backup(
        value=value,
        change=change,
        excess=symmetric(soft.cost + saved),
        soft_rule=soft_rule,
        covariance=soft.covariance,
        free_rule=soft_rule + shift,
        loop=Jumps(weight=weight, changes=(soft_change, soft_change + swerve[1:, 1:])),
        authority=product(push, soft.inverse, push.T),
    )


def _soft_step(stage: Stage, future: Array) -> _Soft:
    """Minimises `|error z + effort v|^2` plus the future of `motion z + push v`."""
    push, error, effort = stage.push, stage.error, stage.effort
    motion = jnp.eye(len(future), dtype=future.dtype) + stage.drift
    pull = product(push.T, future)
    bend, terms = product(pull, push), _terms(future, push, stage.push_terms)
    precision = bend + product(effort.T, effort)
    inverse, white, covariance, used = invert(precision, terms + (effort**2).sum(0), stage.minded)
    rule = -product(inverse, product(pull, motion) + product(effort.T, error))

    # Where the action cancels everything, it leaves the rounding of a whole inversion.
    steer = product(push, rule)
    left = cleaned(error + product(effort, rule), _INVERSION_ROUNDINGS * abs(error))
    level = 2 * (stage.constant + half_log_determinant(white))
    return _Soft(
        rule=rule,
        covariance=covariance,
        steer=steer,
        loop=cleaned(motion + steer, _INVERSION_ROUNDINGS * abs(steer)),
        cost=product(left.T, left) + jnp.where(corner(future), level, 0),
        inverse=inverse,
        metric=jnp.where(outer(used, used), precision, jnp.diag(~used)),
        basis=eliminate(bend, terms).back,
    )


def _free_step(stage: Stage, future: Array, soft: _Soft) -> tuple[Array, Array, Array]:
    """Minimises the future alone, starting from the soft step.

    Returns:
        What that adds to the soft rule and to its loop, and what it takes from their future.
    """
    basis = soft.basis
    push, push_terms = clean_product(stage.push, basis), product(stage.push_terms, abs(basis))
    pull, terms = product(push.T, future), _terms(future, push, push_terms)
    bend, slope = product(pull, push), product(pull, soft.loop)
    inverse = nearest_inverse(bend, product(basis.T, soft.metric, basis), independent(bend, terms))
    shift = -product(inverse, slope)
    return product(basis, shift), product(push, shift), -product(shift.T, slope)


def _terms(future: Array, push: Array, push_terms: Array) -> Array:
    """`[U]`, the size of the terms behind each input's curvature. A push's rounding is squared."""
    return reach(future, push) ** 2 + jnp.finfo(push.dtype).eps * reach(future, push_terms) ** 2
