"""Makes `jax.vmap` fast over many small instances.

Nested `vmap`s are merged into one batch. That is cut into blocks that fit the cache, and each block
runs with the batch on the last axis. The batch is a primitive, so that this is worked out once,
when it is compiled, and not again for each `vmap` around it.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.effects import call_sealed, is_pure
from dfpd_jax.xla.lanes import vmap_last
from dfpd_jax.xla.primitives import Axes, define, instance_of
from dfpd_jax.xla.tracing import select_leaves

# A shorter batch does not fill a vector register, and a wider instance fills it by itself.
_MIN_LANES = 8
MAX_WIDTH = 12_000
# A block fills the widest registers exactly, since a remainder is worked one lane at a time.
_VECTOR = 16
# Bytes of state in one block. A step makes about ten times as much, which should stay in the cache.
_CPU_BLOCK_BYTES = 448 << 10
# LLVM unrolls a loop over 32 lanes or fewer, and then fails to vectorise some of it.
_LEAST_BLOCK = 64
_ACCELERATOR_BLOCK_BYTES = 256 << 20


def batched_well[R](function: Callable[..., R], width: int) -> Callable[..., R]:
    """Returns `function` with a faster `vmap` that gives the same results.

    The result must not be differentiated, so put it behind a `jax.custom_jvp`. A function with
    effects, such as printing or writing to a ref, keeps the plain `vmap`.

    Args:
        function: A function of pytrees that closes over no tracer.
        width: About how many numbers one instance keeps at work.
    """
    traced = jax.jit(function)  # Everything below then reuses the first trace.
    single = jax.custom_batching.custom_vmap(lambda *args: traced(*args))

    @single.def_vmap
    def rule(size: int, in_batched: PyTree, *args: PyTree) -> tuple[R, PyTree]:
        shapes = jax.tree.map(instance_of, args, tuple(in_batched))
        call, results = jax.make_jaxpr(traced, return_shape=True)(*shapes)
        flags = tuple(jax.tree.leaves(in_batched))
        arrays = _batch.bind(*jax.tree.leaves(args), call=call, flags=flags, size=size, width=width)
        results = jax.tree.unflatten(jax.tree.structure(results), arrays)
        return results, jax.tree.map(lambda _: True, results)

    def call(*args: PyTree) -> R:
        pure = is_pure(traced.trace(*args).jaxpr.jaxpr)
        return single(*args) if pure else call_sealed(traced, *args)

    return call


def _shapes(*_: object, call: ClosedJaxpr, size: int, **__: object) -> list[ShapedArray]:
    return [ShapedArray((size, *x.shape), x.dtype, weak_type=x.weak_type) for x in call.out_avals]


def _run(
    *args: Array, call: ClosedJaxpr, flags: Sequence[bool], size: int, width: int
) -> list[Array]:
    xs, rebuild = select_leaves(args, flags)

    largest = max(math.prod(x.shape[1:]) for x in xs)
    width = max(width, largest) if largest > MAX_WIDTH else width

    def one(*xs: Array) -> list[Array]:
        return jaxpr_as_fun(call)(*rebuild(xs))

    def block(xs: list[Array]) -> list[Array]:
        small = len(xs[0]) >= _MIN_LANES and width <= MAX_WIDTH
        return vmap_last(one, xs) if small else jax.vmap(one)(*xs)

    return _map_blocks(block, xs, size, block_length(width))


def _merge(
    args: Sequence[Array], axes: Axes, *, flags: Sequence[bool], size: int, **rest: object
) -> tuple[list[Array], Axes]:
    """The rule for a `vmap` around a batch."""
    args = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(args, axes, strict=True)]
    outer_flags = [axis is not None for axis in axes]
    xs, rebuild = select_leaves(args, outer_flags)
    outer, marks = len(xs[0]), list(zip(args, outer_flags, flags, strict=True))

    def flatten(x: Array, has_outer: bool, has_inner: bool) -> Array:
        if not has_outer and not has_inner:
            return x
        x = x if has_outer else x[None]
        x = x if has_inner else x[:, None]
        return jnp.broadcast_to(x, (outer, size, *x.shape[2:])).reshape(outer * size, *x.shape[2:])

    if any(a != b and x.size > MAX_WIDTH * len(x) for x, a, b in marks):
        # Merging would copy a large table for every member of the other batch.
        results = jax.lax.map(
            lambda xs: _batch.bind(*rebuild(xs), flags=flags, size=size, **rest), xs
        )
    else:
        flags = tuple(a or b for _, a, b in marks)
        flat = [flatten(*mark) for mark in marks]
        results = _batch.bind(*flat, flags=flags, size=outer * size, **rest)
        results = [x.reshape(outer, size, *x.shape[1:]) for x in results]
    return results, [0] * len(results)


# Maps the jaxpr `call` over a first axis of `size`, on the arguments that `flags` marks.
_batch = define("dfpd_batch", _run, _merge)
_batch.def_abstract_eval(_shapes)


def _map_blocks[T, R](block_function: Callable[[T], R], xs: T, size: int, most: int) -> R:
    """Applies a batched function to `size` rows of `xs`, in equal blocks of at most `most` rows."""
    if size <= most:
        return block_function(xs)
    blocks, length = even_blocks(size, most)

    def block(rows: Array) -> R:
        return block_function(jax.tree.map(lambda x: x[rows], xs))

    rows = jnp.minimum(jnp.arange(blocks * length), size - 1).reshape(blocks, length)
    results = jax.lax.map(block, rows)
    return jax.tree.map(lambda x: x.reshape(blocks * length, *x.shape[2:])[:size], results)


def even_blocks(size: int, most: int) -> tuple[int, int]:
    """The number and the length of equal blocks of at most `most` rows, that hold `size` rows."""
    length = -(-size // -(-size // most))
    length += -length % _VECTOR if most % _VECTOR == 0 else 0
    return -(-size // length), length


def block_length(width: int) -> int:
    """How many instances to work on at once, if each keeps `width` numbers at work."""
    itemsize = jnp.result_type(float).itemsize
    if jax.default_backend() != "cpu" or width > MAX_WIDTH:
        return max(1, _ACCELERATOR_BLOCK_BYTES // (width * itemsize))
    return min(max(_CPU_BLOCK_BYTES // (width * itemsize * _VECTOR) * _VECTOR, _LEAST_BLOCK), 2048)
