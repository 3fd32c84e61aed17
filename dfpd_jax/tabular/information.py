"""What one more transition is expected to tell a Dirichlet learner."""

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.xla.operations import inverse
from dfpd_jax.xla.reductions import row_sum

# From here on, the series for the digamma function is good to 1e-13.
_SHIFT = 8
_SERIES = -1 / 12, 1 / 120, -1 / 252, 1 / 240, -1 / 132, 691 / 32760


@jax.jit
def information_gain(counts: Array) -> Array:
    """`[...]`, the mean KL divergence of the next posterior from that with `counts`, `[..., K]`.

    With chances p and the total n, that is sum p (digamma(counts + 1) - digamma(n + 1) - ln p).
    """
    total = row_sum(counts)
    total = jnp.where(total == 0, 1, total)
    return row_sum(counts * (_excess(counts) - _excess(total)[..., None])) * inverse(total)


def _excess(x: Array) -> Array:
    """The difference digamma(x + 1) - ln x, which subtracting would lose as it nears 1 / (2 x)."""
    small = x < _SHIFT
    near = jnp.where(small & (x > 0), x, 1)
    # The sum of 1 / (x + k) is one fraction, and it shares its division, which costs many products.
    above, below = jnp.ones_like(x), near + 1
    for k in range(2, _SHIFT + 1):
        above, below = above * (near + k) + below, below * (near + k)
    far, below = jnp.where(small, near + _SHIFT, x), jnp.where(small, below, 1)
    both = inverse(far * below)
    reciprocal, series = below * both, 0 * x
    for coefficient in reversed(_SERIES):
        series = (series + coefficient) * reciprocal**2
    steps = jnp.log(near * reciprocal) + above * (near + _SHIFT) * both
    return reciprocal / 2 + series - jnp.where(small, steps, 0)
