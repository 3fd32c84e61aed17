"""Random numbers for the inner loop.

On a CPU, JAX's default generator costs a third of a whole adaptive step, and Philox a seventh of
that. Both have 64-bit keys, so the keys here keep the default type, which every sampler in
`jax.random` accepts, and are only read as Philox keys for splitting and drawing.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Index, Shape
from dfpd_jax.xla.operations import cumulate, pick, take
from dfpd_jax.xla.philox import PHILOX
from dfpd_jax.xla.tracing import is_key

# A longer distribution is searched by bisection.
_LONGEST_SCANNED = 24


def as_key(key: Array) -> Array:
    """Requires one random key, of any of JAX's kinds, and returns it as a typed Threefry key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    elif not is_key(key) or key.shape != ():
        raise ValueError(f"key must be one key, such as jax.random.key(0), but got {key!r:.80}.")
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def _as_philox(key: Array) -> Array:
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=PHILOX)


def derive(key: Array, number: Index) -> Array:
    """An independent key for each `number`."""
    words = jax.random.key_data(jax.random.fold_in(_as_philox(key), number))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _bits(key: Array, width: int, shape: Shape) -> Array:
    words = jax.random.bits(_as_philox(key), shape, jnp.uint32)
    return (words >> (32 - width)).astype(jnp.int32)


def uniform(key: Array, dtype: DTypeLike, shape: Shape = ()) -> Array:
    """Numbers from (0, 1), with up to 31 random bits. Both precisions get the same numbers."""
    width = min(jnp.finfo(dtype).nmant, 31)
    return (_bits(key, width, shape).astype(dtype) + 0.5) * 2.0**-width


def normal(key: Array, size: int, dtype: DTypeLike) -> Array:
    """`[size]` standard normal numbers, which both precisions share too."""
    return 2**0.5 * jax.lax.erf_inv(2 * uniform(key, dtype, (size,)) - 1)


def running_counts(probabilities: Array) -> Array:
    """The running sums of distributions `[..., N]`, as whole numbers out of 2**31, for `draw`.

    In float32 a running sum near 1 cannot show an entry below 1e-7, but these keep it.
    """
    counts = jnp.round(jax.lax.stop_gradient(probabilities) * 2.0**31).astype(jnp.uint32)
    sums = cumulate(counts).astype(jnp.uint32)
    # The greatest entry makes up what rounding has lost. A surplus wraps round, and is taken off.
    lost = jnp.where(sums[..., -1:] > 0, np.uint32(2**31) - sums[..., -1:], 0)
    places = jax.lax.broadcasted_iota(jnp.int32, counts.shape, counts.ndim - 1)
    sums += jnp.where(places >= counts.argmax(-1, keepdims=True), lost, 0)
    # Less 1 they fit a signed integer, which is quicker to compare.
    return jax.lax.bitcast_convert_type(sums - np.uint32(1), jnp.int32)


def draw(key: Array, cumulative: Array, row: Index | None = None) -> Array:
    """Draws an index from the running sums `[N]` of a distribution, or from a `row` of `[R, N]`.

    Inverting the distribution makes nearby distributions draw the same index from the same key,
    which is what lets shared seeds cancel noise. An entry without mass is never drawn. The sums
    may be real, or from `running_counts`.
    """
    chex.assert_rank(cumulative, 1 if row is None else 2)
    size = cumulative.shape[-1]

    def level_in(total: Array) -> Array:
        if total.dtype == np.int32:
            return _bits(key, 31, ()) - 1
        return uniform(key, total.dtype) * total

    if size <= _LONGEST_SCANNED:
        sums = cumulative if row is None else pick(cumulative, row)
        # A sum of floats vectorises better than one of integers.
        return (sums <= level_in(sums[-1])).sum(dtype=jnp.float32).astype(jnp.int32)

    first = (
        0
        if row is None
        else jnp.asarray(row, np.min_scalar_type(-(2**16) - cumulative.size)) * size
    )

    def at(index: Index) -> Array:
        return take(cumulative.ravel(), first + index)

    level, found = level_in(at(size - 1)), jnp.int32(0)
    for bit in reversed(range((size - 1).bit_length())):
        further = jnp.minimum(found + (1 << bit), size)
        found = jnp.where(at(further - 1) <= level, further, found)
    return found


def log_gamma(key: Array, shapes: Array) -> Array:
    """The logarithms of gamma variates with these positive `shapes`, however small."""
    boost = jnp.log(uniform(derive(key, 0), shapes.dtype, shapes.shape))
    return jnp.log(_gamma(derive(key, 1), shapes + 1)) + boost / shapes


@jax.custom_jvp
def _gamma(key: Array, shapes: Array) -> Array:
    """Marsaglia and Tsang's method for shapes from 1 on. On a CPU, JAX's goes one by one."""
    mode, dtype = shapes - 1 / 3, shapes.dtype

    def attempt(last: tuple[Array, Array]) -> tuple[Array, Array]:
        level, chance = uniform(derive(key, last[0]), dtype, (2, *shapes.shape))
        shock = 2**0.5 * jax.lax.erf_inv(2 * level - 1)
        step = shock * jax.lax.rsqrt(9 * mode)
        # For a large shape the test's terms all but cancel, and their series stands in.
        series = -0.75 * step**4 * (1 - 0.8 * step + 2 / 3 * step**2)
        exact = 3 * jnp.log1p(step) - step * (3 - step * (1.5 - step))
        refused = (step <= -1) | (
            jnp.log(chance) > mode * jnp.where(abs(step) < 0.03, series, exact)
        )
        return last[0] + 1, jnp.where((last[1] == 0) & ~refused, mode * (1 + step) ** 3, last[1])

    start = jnp.int32(0), jnp.zeros_like(shapes)
    return jax.lax.while_loop(lambda last: (last[1] == 0).any(), attempt, start)[1]


_gamma.defjvps(None, lambda tangent, x, _, shapes: tangent * jax.lax.random_gamma_grad(shapes, x))
