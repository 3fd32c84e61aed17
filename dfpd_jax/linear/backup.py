"""One step of the discounted-FPD recursion with a fixed pointer, for a linear-Gaussian model.

With z = [1, x - origin], a value is z' form z / 2. Under pointer 1 the best rule is Gaussian, and
its mean minimises the step's cost plus the expected value. Under pointer 0 the step is free, and
the action minimises the expected value alone. The new value is the mean of the two by the weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import SMALL
from dfpd_jax.core.records import record
from dfpd_jax.linear.algebra import (
    by_columns,
    diagonal,
    entry_at,
    half_log_determinant,
    is_definite,
    largest,
    outer,
    product,
    row_at,
    symmetric,
    whitener,
)
from dfpd_jax.linear.lyapunov import Jumps

# Actions tie along a direction whose curvature is within this many roundings of 0.
_TIE_ULPS = 64


@record
class Costs:
    """The costs of one step, as functions of y = [1, x - origin, u].

    Attributes:
        model_error: `[X, 1 + X + U]`. KL(model || ideal model) is `least + |model_error y|^2 / 2`.
        rule_error: `[U, 1 + X + U]`, likewise for minus the log density of the ideal rule.
        least: The divergence that the noise alone causes.
        rule_volume: Half the log determinant of the ideal rule's covariance.
    """

    model_error: Array
    rule_error: Array
    least: Array
    rule_volume: Array


@record
class Stage:
    """All that a backup needs to know of one step.

    Attributes:
        motion: `[1 + X, 1 + X + U]`, the map from y to the mean of the next z.
        noise: `[X, X]`.
        errors: `[X + U, 1 + X + U]`, both errors of `Costs`, at the design's temperature.
        constant: The part of a counted step's cost that no rule changes.
        weight: The probability of pointer 1.
        gamma: Classical discounting.
    """

    motion: Array
    noise: Array
    errors: Array
    constant: Array
    weight: Array
    gamma: Array


def build_stage(model: Any, ideal: Any, options: Any, origin: Array) -> Stage:
    """The stage for a model, an ideal and options in which nothing varies."""
    costs, moves = ideal.costs(model, origin), model.about(origin)
    return Stage(
        motion=jnp.concatenate([jnp.eye(1, moves.shape[1], dtype=moves.dtype), moves]),
        noise=model.noise,
        errors=jnp.concatenate([costs.model_error * options.temperature**-0.5, costs.rule_error]),
        constant=costs.least / options.temperature + costs.rule_volume,
        weight=options.weight,
        gamma=options.gamma,
    )


@record
class Backup:
    """The result of one backup.

    Attributes:
        form: `[1 + X, 1 + X]`, the new value.
        excess: `[1 + X, 1 + X]`, the value under pointer 1 minus that under pointer 0.
        soft_rule: `[U, 1 + X]`, the map from z to the mean action under pointer 1.
        covariance: `[U, U]`, that action's covariance.
        free_rule: `[U, 1 + X]`, the map from z to the action under pointer 0.
        loop: The closed loop.
    """

    form: Array
    excess: Array
    soft_rule: Array
    covariance: Array
    free_rule: Array
    loop: Jumps


def corner(form: Array) -> np.ndarray:
    """True at the entry of `form` that holds twice the value at the origin."""
    first = np.arange(len(form)) == 0
    return np.outer(first, first)


@jax.jit
def backup(stage: Stage, following: Array) -> Backup:
    """Goes one step back from the value `following`, less its level at the origin."""
    size = len(following)
    future = stage.gamma * jnp.where(corner(following), 0, following)
    drift, push = stage.motion[:, :size], stage.motion[:, size:]
    error, effort = stage.errors[:, :size], stage.errors[:, size:]

    pull = product(push.T, future)
    bend = product(pull, push)
    precision = bend + product(effort.T, effort)
    white = whitener(precision)
    soft_rule = -product(white.T, white, product(pull, drift) + product(effort.T, error))
    soft_loop, left = drift + product(push, soft_rule), error + product(effort, soft_rule)

    reach = (abs(push) * jnp.sqrt(abs(diagonal(jax.lax.stop_gradient(future))))[:, None]).sum(0)
    rounding = jnp.finfo(bend.dtype).eps * (_TIE_ULPS * reach**2 + diagonal(precision))
    free_rule = soft_rule - product(_nearest_inverse(bend, precision, rounding), pull, soft_loop)
    free_loop = drift + product(push, free_rule)

    # Sums of squares, unlike the usual Schur complements, stay semi-definite under rounding.
    counted = 2 * (stage.constant + half_log_determinant(white))
    soft = product(soft_loop.T, future, soft_loop) + product(left.T, left)
    soft += jnp.where(corner(soft), counted, 0)
    free = product(free_loop.T, future, free_loop)
    shaken = jnp.where(corner(soft), (future[1:, 1:] * stage.noise).sum(), 0)
    return Backup(
        form=symmetric(stage.weight * soft + (1 - stage.weight) * free) + shaken,
        excess=symmetric(soft - free),
        soft_rule=soft_rule,
        covariance=product(white.T, white),
        free_rule=free_rule,
        loop=Jumps.of(stage.weight, soft_loop[1:, 1:], free_loop[1:, 1:]),
    )


def _nearest_inverse(bend: Array, metric: Array, rounding: Array) -> Array:
    """The inverse of a semi-definite `bend` whose solutions are the shortest in `metric`.

    So of tied actions, the free rule takes the one that the soft rule finds most probable. Unlike
    eigenvectors, the factors used here have a derivative at repeated eigenvalues.
    """
    used = _independent(*jax.lax.stop_gradient((bend, rounding)))
    identity, both = jnp.eye(len(bend), dtype=bend.dtype), outer(used, used)
    white = jnp.where(both, whitener(jnp.where(both, bend, identity)), 0)
    inverse = product(white.T, white)
    if len(bend) == 1:
        return inverse
    ties = jnp.where(used[:, None], 0, identity - product(bend, inverse))
    ties = product(whitener(product(ties, metric, ties.T) + identity * both), ties)
    return inverse - product(ties.T, ties, metric, inverse)


def _independent(bend: Array, rounding: Array) -> Array:
    """`[U]`, true for a largest set of inputs whose effects are independent, found by pivoting."""

    def eliminate(carry: Any, _: Array) -> Any:
        rest, used = carry
        clearance = diagonal(rest) / rounding
        chosen = largest(clearance) & (clearance > 1)
        row = row_at(rest, chosen)
        pivot = jnp.where(chosen.any(), entry_at(row, chosen), 1)
        return rest - outer(row / pivot, row), used | chosen

    def search() -> Array:
        return by_columns(eliminate, (bend, jnp.zeros(len(bend), bool)), len(bend))[1]

    if len(bend) <= SMALL:
        return search()
    # Usually nothing ties, which one factorisation shows much sooner.
    everything = is_definite(bend - jnp.diag(rounding))
    return jax.lax.cond(everything, lambda: jnp.ones(len(bend), bool), search)
