"""Makes `jax.vmap` fast over many small instances.

Nested `vmap`s are merged into one batch. That is cut into blocks that fit the cache, and each block
runs with the batch on the last axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dfpd_jax.core.lanes import vmap_last
from dfpd_jax.core.tracing import select_leaves

# A shorter batch does not fill a vector register, and a wider instance fills it by itself.
_MIN_LANES = 8
_MAX_WIDTH = 12_000
# Bytes of state in one block. A step makes about ten times as much, which should stay in the cache.
_CPU_BLOCK_BYTES = 448 << 10
_ACCELERATOR_BLOCK_BYTES = 256 << 20


def batched_well(function: Callable[..., Any], width: int) -> Callable[..., Any]:
    """Returns `function` with a faster `vmap` that gives the same results.

    The result must not be differentiated, so put it behind a `jax.custom_jvp`.

    Args:
        function: A function of pytrees that closes over no tracer.
        width: About how many numbers one instance keeps at work.
    """
    single = jax.custom_batching.custom_vmap(function)

    @single.def_vmap
    def rule(size: int, in_batched: Any, *args: Any) -> tuple[Any, Any]:
        return _all_batched(_batch(function, width, size, jax.tree.leaves(in_batched))(*args))

    return single


def map_blocks(block_function: Callable[[Any], Any], xs: Any, size: int, most: int) -> Any:
    """Applies a batched function to `size` rows of `xs`, in equal blocks of at most `most` rows."""
    blocks = -(-size // most)
    if blocks <= 1:
        return block_function(xs)
    length = -(-size // blocks)
    length += -length % _MIN_LANES if most % _MIN_LANES == 0 else 0
    blocks = -(-size // length)

    def block(rows: jax.Array) -> Any:
        return block_function(jax.tree.map(lambda x: x[rows], xs))

    rows = jnp.minimum(jnp.arange(blocks * length), size - 1).reshape(blocks, length)
    results = jax.lax.map(block, rows)
    return jax.tree.map(lambda x: x.reshape(blocks * length, *x.shape[2:])[:size], results)


def _all_batched(results: Any) -> tuple[Any, Any]:
    return results, jax.tree.map(lambda _: True, results)


def _batch(
    function: Callable[..., Any], width: int, size: int, flags: Sequence[bool]
) -> Callable[..., Any]:
    """`function` over a first axis of `size`, on the leaves that `flags` marks."""

    @jax.custom_batching.custom_vmap
    def run(*args: Any) -> Any:
        xs, rebuild = select_leaves(args, flags)

        def one(*xs: Any) -> Any:
            return function(*rebuild(xs))

        def block(xs: list[Any]) -> Any:
            small = len(xs[0]) >= _MIN_LANES and width <= _MAX_WIDTH
            return vmap_last(one, xs) if small else jax.vmap(one)(*xs)

        return map_blocks(block, xs, size, _block_length(width))

    @run.def_vmap
    def merge(outer: int, in_batched: Any, *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        outer_flags = jax.tree.leaves(in_batched)
        marks = list(zip(leaves, outer_flags, flags, strict=True))
        if any(a != b and x.size > _MAX_WIDTH * len(x) for x, a, b in marks):
            # Merging would copy a large table for every member of the other batch.
            xs, rebuild = select_leaves(args, outer_flags)
            return _all_batched(jax.lax.map(lambda xs: run(*rebuild(xs)), xs))

        def flatten(x: Any, has_outer: bool, has_inner: bool) -> Any:
            if not has_outer and not has_inner:
                return x
            x = x if has_outer else x[None]
            x = x if has_inner else x[:, None]
            return jnp.broadcast_to(x, (outer, size, *x.shape[2:])).reshape(
                outer * size, *x.shape[2:]
            )

        merged = _batch(function, width, outer * size, [a or b for _, a, b in marks])
        results = merged(*jax.tree.unflatten(structure, [flatten(*mark) for mark in marks]))
        return _all_batched(jax.tree.map(lambda x: x.reshape(outer, size, *x.shape[1:]), results))

    return run


def _block_length(width: int) -> int:
    itemsize = jnp.result_type(float).itemsize
    if jax.default_backend() != "cpu" or width > _MAX_WIDTH:
        return max(1, _ACCELERATOR_BLOCK_BYTES // (width * itemsize))
    return min(max(_CPU_BLOCK_BYTES // (width * itemsize * _MIN_LANES) * _MIN_LANES, 32), 2048)
