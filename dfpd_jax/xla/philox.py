"""The Philox 4x32 generator of Salmon, Moraes, Dror and Shaw (2011), with ten rounds.

It gives the numbers of JAX's "philox4x32", which multiplies with `lax.mulhi`. XLA cannot compile
that in a program for several devices, so here the products are taken in 64 bits.
"""

import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from dfpd_jax.aliases import Index, Shape

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_INCREMENTS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def _product(x: Array, multiplier: int) -> tuple[Array, Array]:
    """The high and the low word of a product."""
    with jax.enable_x64(True):
        high = (x.astype(np.uint64) * np.uint64(multiplier)) >> np.uint64(32)
        return high.astype(np.uint32), x * np.uint32(multiplier)


def _round(_: Index, state: tuple[Array, ...]) -> tuple[Array, ...]:
    a, b, c, d, first, second = state
    (high_a, low_a), (high_c, low_c) = map(_product, (a, c), _MULTIPLIERS, strict=True)
    words = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
    return *words, first + _INCREMENTS[0], second + _INCREMENTS[1]


@functools.partial(jax.jit, static_argnums=0)
def _rounds(looped: bool, key: Array, *words: ArrayLike) -> tuple[Array, ...]:
    if looped:
        return lax.fori_loop(0, _ROUNDS, _round, (*jnp.broadcast_arrays(*words), *key))[:4]
    state: tuple[Any, ...] = *words, key[0], key[1]
    for number in range(_ROUNDS):
        state = _round(number, state)
    return state[:4]


def _encrypt(key: Array, *words: ArrayLike) -> tuple[Array, ...]:
    """XLA copies rounds that are spelt out into many kernels, which run fast and compile slowly."""
    return _rounds(jax.config.read("jax_disable_most_optimizations"), key, *words)


def _fold_in(key: Array, number: Index) -> Array:
    zero = np.uint32(0)
    # With `jnp.stack`, XLA keeps each new key in memory, which slows a sweep by a third.
    return jnp.array(_encrypt(key, zero, zero, zero, jnp.asarray(number, np.uint32))[:2])


def _words(key: Array, _: int, shape: Shape) -> Array:
    zero, counter = np.uint32(0), lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    a, b, c, d = _encrypt(key, zero, counter, zero, zero)
    return a ^ b ^ c ^ d


def _refuse(*_: object) -> NoReturn:
    raise TypeError("These keys only fold in numbers and draw 32-bit words.")


PHILOX: Any = define_prng_impl(
    key_shape=(2,), seed=_refuse, split=_refuse, random_bits=_words, fold_in=_fold_in, name="philox"
)
