"""The fixed point of the backup T, by Newton's method, with implicit derivatives.

The unknowns are values v and, with gamma = 1 and no terminal state, a gain g with T(v) = v + g.
T's Jacobian is the closed loop's transition matrix P, so a Newton step is one of policy iteration.
"""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric, PyTree
from dfpd_jax.tabular.chains import flood, is_matrix_free
from dfpd_jax.tabular.softening import mix
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.stationary import iteration, newton
from dfpd_jax.tabular.stationary.residuals import Survey, Values, survey
from dfpd_jax.tabular.ties import rules
from dfpd_jax.xla.tracing import jvp_of_moving

# Rounding builds up over the steps to a far state, but is allowed for over no more than these.
_LONGEST_BUILD_UP = 64
_WIDER = 32


def _method(stage: Stage) -> ModuleType:
    return iteration if is_matrix_free(stage.model) else newton


@jax.custom_jvp
def fixed_point(stage: Stage, start: Array, tolerance: Numeric) -> tuple[Values, Array]:
    """Iterates from `start`, `[S]`, until the residual is within `tolerance`, or is only rounding.

    Returns:
        The values, and whether they converged.
    """
    start = jnp.where(stage.pinned, 0, start)
    first = Values(start, jnp.zeros_like(start), jnp.zeros((), start.dtype))
    values, settled = _method(stage).find(stage, first, tolerance)
    return values, settled & ~is_hopeless(stage.dead, stage.pinned)


@functools.partial(fixed_point.defjvp, symbolic_zeros=True)
def _fixed_point_jvp(
    primals: tuple[Stage, Array, Numeric], tangents: PyTree
) -> tuple[tuple[Values, Array], PyTree]:
    stage = primals[0]
    values, converged = fixed_point(*primals)
    look = functools.partial(survey, values=values, at_rest=True)
    _, moved = jvp_of_moving(lambda x: look(x).residual, (stage,), tangents[:1])
    change, common = _method(stage).solve_linearised(stage, look(stage), moved)
    shift, gain = Values.shares(stage, common)
    # A huge common shift goes into one float and the differences into the other.
    tangent = Values(shift, jnp.where(stage.pinned, 0, change), gain)
    return (values, converged), (tangent, np.zeros((), jax.dtypes.float0))


def is_hopeless(dead: Array, pinned: Array) -> Array:
    """Whether the value is infinite in every state that is not terminal."""
    return dead.any() & pinned.all()


def lowest_value(stage: Stage, values: Values) -> Array:
    """The lowest value of a state that is not pinned, or 0 if there is none."""
    return jnp.where(stage.pinned.all(), 0, jnp.where(stage.pinned, np.inf, values.high).min())


def rounded_size(seen: Survey, own: Values, lowest: Array) -> Array:
    """The size of the values whose rounding is in the future of each state's `own` value."""
    distance = jnp.minimum(abs(own.high - lowest), _LONGEST_BUILD_UP * seen.size)
    least = _LONGEST_BUILD_UP * seen.floor / jnp.finfo(lowest.dtype).eps
    return seen.size + jnp.minimum(distance, abs(own.high)) + least


def earning_rules(
    stage: Stage, values: Values, seen: Survey, ties: str
) -> tuple[Array, Array, Array]:
    """The two rules of a fixed point, and `[S]`, whether following them really earns its value.

    In an undiscounted episode, an action that stays on a cycle without cost ties with one that
    heads for the reward, and a rule that always stays earns nothing. So every state must lead to
    one of value 0. Where the solver's rounding may hide the way out, ties are widened.
    """
    dtype, result = values.high.dtype, seen.result
    unit, size = (
        float(jnp.finfo(dtype).eps),
        rounded_size(seen, values, lowest_value(stage, values)),
    )
    strict = rules(stage, result, ties, size, unit)
    if not stage.episodic:
        return *strict, jnp.ones_like(stage.dead)
    worth = abs(values.high)
    ends = (worth <= 16 * _WIDER * unit * worth.max()) | (stage.leak > 0)

    def arriving(soft_rule: Array, free_rule: Array) -> Array:
        rule = mix(result.optimal_weight, soft_rule, free_rule)
        chain = jax.lax.stop_gradient(seen._replace(rule=rule, model=stage.model).chain(stage))
        return flood(lambda found: chain.pull(found.astype(dtype)) > 0, ends)

    fine, wide = arriving(*strict)[:, None], rules(stage, result, ties, size + worth, _WIDER * unit)
    soft_rule, free_rule = (jnp.where(fine, *pair) for pair in zip(strict, wide, strict=True))
    return soft_rule, free_rule, arriving(soft_rule, free_rule)
