"""How much of a stationary design is decided by rounding.

Rounding lets the inputs reach any mode a little. A rule that relies on that solves its equation as
well as any other, so no residual shows it. But its value changes wholly with the last digits of A
and B.
"""

import jax.numpy as jnp
from jax import Array, lax

from dfpd_jax.linear.backup import Backup
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.lyapunov import settle_within
from dfpd_jax.linear.rounding import RANK_ULPS
from dfpd_jax.linear.stages import Stage
from dfpd_jax.linear.stationary.newton import at_stake, least_leak, scales, units
from dfpd_jax.xla.matrices import outer, product

_MOST_DOUBT = 1 / 8
# A change of basis or a matrix exponential leaves more error than float64's last digits.
_FLOAT64_ERROR = 1e-11
_ROUGH = 0.1


def rests_on_rounding(stage: Stage, frame: Frame, curvature: Array, result: Backup) -> Array:
    """Whether rounding in A and B could change a large share of the value.

    The rule is optimal, so to first order it can be held fixed while they change.

    Args:
        stage: The step, in the states as they are given.
        frame: The coordinates of the other two.
        curvature: `[X, X]`, the fixed point.
        result: Its backup.
    """
    stage, curvature, result = lax.stop_gradient((stage, curvature, result))
    eps, identity = jnp.finfo(curvature.dtype).eps, jnp.eye(len(curvature), dtype=curvature.dtype)
    sizes = scales(frame, curvature, result.loop)
    squares = outer(units(sizes), units(sizes))
    loop = at_stake(result.loop, sizes).discounted(least_leak(stage)).adjoint()
    # Each direction starts with a value of about 1, so that none hides behind a steeper one.
    moments = settle_within(loop, identity * abs(curvature) / squares, _ROUGH) / squares

    own = jnp.concatenate([stage.drift[1:, 1:], stage.push[1:]], 1)
    errors = max(RANK_ULPS * eps, _FLOAT64_ERROR) * abs(own)
    # The diagonal of A is also rounded beside its 1, unless it is exactly that.
    errors += eps * jnp.eye(len(own), own.shape[1], dtype=own.dtype) * (own != 0)
    into, back, usual = frame.into[1:, 1:], frame.back[1:, 1:], product(stage.usual, frame.back)

    def effects(change: Array, rule: Array) -> tuple[Array, Array]:
        """The value's slopes in A and B, and how far B's error moves the loop."""
        feedback = (rule - usual)[:, 1:]
        moves = jnp.concatenate([back, feedback])
        slopes = 2 * product(into.T, curvature, identity + change, moments, moves.T)
        return slopes, (errors[:, len(own) :] * abs(product(feedback, into).T)).sum()

    both = map(effects, result.loop.changes, (result.soft_rule, result.free_rule), strict=True)
    slopes, blur = map(lambda x, y: stage.weight * x + (1 - stage.weight) * y, *both, strict=True)
    # A loop that is left to drift may have no moments. The test of stability judges that.
    return jnp.nan_to_num(stage.gamma * (abs(slopes) * errors).sum()) + blur > _MOST_DOUBT
