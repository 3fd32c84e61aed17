"""Reductions that XLA fuses with their terms, and ways to stop it from fusing."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dfpd_jax.aliases import Index
from dfpd_jax.xla.tracing import differentiated_as

_UNROLLED = 32
_MANY_ROWS = 128

type Pair = Callable[[Array, Array], Array]
"""How a reduction joins two terms."""


def greater(a: Array, b: Array) -> Array:
    """The maximum, in a spelling that XLA does not send to a library."""
    return lax.select((a > b) | (a != a), a, b)


def lesser(a: Array, b: Array) -> Array:
    """The minimum, likewise."""
    return lax.select((a < b) | (a != a), a, b)


def plus(a: Array, b: Array) -> Array:
    """The sum, likewise."""
    return a - (-b)


def _has_short_rows(x: Array) -> bool:
    many = x.ndim > 1 and x.size > _MANY_ROWS * x.shape[-1]
    return many and x.shape[-1] <= _UNROLLED and jax.default_backend() == "cpu"


def _by_rows(plain: Callable[..., Array], identity: float, pair: Pair) -> Callable[[Array], Array]:
    """A reduction of the last axis that is quick on many short rows too.

    XLA's CPU back end sends a reduction that it recognises to a library, which is several times
    slower on short rows, and needs all the terms in memory first.
    """

    def usual(x: Array) -> Array:
        return plain(x, axis=-1)

    def spelt(x: Array) -> Array:
        return lax.reduce(x, x.dtype.type(identity), pair, (x.ndim - 1,))

    def reduce(x: Array) -> Array:
        if _has_short_rows(x):
            return differentiated_as(spelt, usual)(x)
        return usual(x)

    return reduce


row_sum = _by_rows(jnp.sum, 0, plus)
row_min = _by_rows(jnp.min, np.inf, lesser)


def all_true(x: Array) -> Array:
    """`x.all()`, without first writing out a large `x`."""
    if x.size > _UNROLLED**3 and x.shape[-1] > _UNROLLED:
        pieces = (n for n in range(_UNROLLED, 0, -1) if x.size % n == 0)
        x = x.reshape(-1, next(pieces))
    return row_sum((~x).astype(jnp.float32)).max() == 0 if _has_short_rows(x) else x.all()


def stored(x: Array) -> Array:
    """Makes XLA's CPU back end compute `x` once. Left alone, it repeats it in every consumer.

    In jax 0.10 it drops `optimization_barrier` before it fuses, but it never repeats a reduction,
    and the greater of two copies of a number is that number.
    """
    twice = jnp.broadcast_to(x, (2, *x.shape))
    if x.dtype == bool:
        return twice.any(0)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return lax.reduce(twice, x.dtype.type(-np.inf), greater, (0,))
    least = x.dtype.type(jnp.iinfo(x.dtype).min)
    return lax.reduce(twice, least, lambda a, b: lax.select(a > b, a, b), (0,))


# The identity. As a primitive it can be told from a user's function of any name.
once = Primitive("dfpd_computed_once")
once.def_impl(lambda x: x)
once.def_abstract_eval(lambda x: x)
mlir.register_lowering(once, mlir.lower_fun(lax.optimization_barrier, multiple_results=False))
mlir.register_lowering(once, mlir.lower_fun(stored, multiple_results=False), platform="cpu")
batching.defvectorized(once)
ad.defjvp(once, lambda tangent, _: tangent)


def computed_once(x: Array) -> Array:
    """`x`, for numbers that are costly, or are compared with their own minimum.

    A compiler that works them out twice may round the two copies differently, and then no entry
    equals the minimum.
    """
    return once.bind(x)


def fold(pair: Pair, term: Callable[..., Array], *tables: Array) -> Array:
    """Combines, by `pair`, the `term` of each slice of `tables` along their last axis.

    Written out, the terms fuse into one kernel, and no array holds them all.
    """
    length = tables[0].shape[-1]

    def at(k: Index) -> Array:
        return term(*(lax.dynamic_index_in_dim(x, k, x.ndim - 1, keepdims=False) for x in tables))

    if length > _UNROLLED:
        return lax.fori_loop(1, length, lambda k, total: pair(total, at(k)), at(0))
    return functools.reduce(pair, (term(*(x[..., k] for x in tables)) for k in range(length)))
