"""The fixed point of the backup T, by Newton's method, with implicit derivatives.

The unknowns are centred values h and an offset g with T(h) = h + g. With gamma = 1 the offset is
the gain, and with gamma < 1 the absolute value is h + g / (1 - gamma). A terminal state acts as one
that is absorbing and free.
T's Jacobian is the closed loop's transition matrix P, so a Newton step is one of policy iteration.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.tracing import jvp_of_moving
from dfpd_jax.tabular import iteration, newton
from dfpd_jax.tabular.backup import Backup, backup, mix
from dfpd_jax.tabular.chains import flood, is_matrix_free
from dfpd_jax.tabular.residuals import centred, residual_of
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.ties import rules

NO_FIXED_POINT = (
    "Either parts of the model cannot reach each other and differ in long-run cost, or the best "
    "rule never ends an episode, or no state can avoid what the ideal forbids, or the chain mixes "
    "too slowly for this precision. Mark absorbing states as terminal_states, set gamma further "
    'below 1, give a horizon, use ties="soft", or use float64.'
)

_WIDE_TIE_ULPS = 512


def _method(stage: Stage) -> Any:
    return iteration if is_matrix_free(stage.model) else newton


@jax.custom_jvp
def fixed_point(stage: Stage, start: Array, tolerance: Any) -> tuple[Array, Array]:
    """Iterates from `start` until the residual is within `tolerance`, or is only rounding.

    Returns:
        The centred values `[S]`, whose derivatives are right up to a common shift, and whether
        they converged.
    """
    value, settled = _method(stage).find(stage, centred(stage, start), tolerance)
    return value, settled & ~stage.dead.all()


@functools.partial(fixed_point.defjvp, symbolic_zeros=True)
def _fixed_point_jvp(primals: Any, tangents: Any) -> Any:
    stage = primals[0]
    value, converged = fixed_point(*primals)

    def residual(stage: Stage) -> Array:
        return residual_of(stage, value, backup(stage, value))

    _, moved = jvp_of_moving(residual, (stage,), tangents[:1])
    change = _method(stage).solve_linearised(stage, backup(stage, value), moved)
    return (value, converged), (change, np.zeros((), jax.dtypes.float0))


def earning_rules(
    stage: Stage, value: Array, result: Backup, ties: str, gamma: Array
) -> tuple[Array, Array, Array]:
    """The two rules of a fixed point, and whether following them really earns its value.

    In an undiscounted episode, an action that stays on a cycle without cost ties with one that
    heads for the reward, and a rule that always stays earns nothing. So every state must lead to
    one of absolute value 0. Where the solver's rounding may hide the way out, ties are widened.
    """
    strict = rules(stage, value, result, ties)
    if stage.ending is None:
        return *strict, jnp.array(True)
    size = jnp.where(stage.dead, 0, abs(value - value[stage.ending.state]))
    ends = (size <= _WIDE_TIE_ULPS * jnp.finfo(value.dtype).eps * size.max()) | (gamma < 1)

    def arriving(soft_rule: Array, free_rule: Array) -> Array:
        chain = jax.lax.stop_gradient(stage.chain(mix(result.optimal_weight, soft_rule, free_rule)))
        return flood(lambda found: chain.pull(found.astype(value.dtype)) > 0, ends)

    fine, wide = arriving(*strict)[:, None], rules(stage, value, result, ties, _WIDE_TIE_ULPS)
    soft_rule, free_rule = (jnp.where(fine, *pair) for pair in zip(strict, wide, strict=True))
    return soft_rule, free_rule, arriving(soft_rule, free_rule).all()
