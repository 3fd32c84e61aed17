"""Bringing a caller's numbers into the working precision without changing what they mean.

JAX rounds to float32 without a word. That turns a tiny probability into a prohibition, a huge loss
into another, and a discount near 1 into none. So concrete numbers are looked at in NumPy first.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import PyTree, Table
from dfpd_jax.xla.tracing import is_traced


def least_probability(dtype: DTypeLike) -> float:
    """The smallest probability that is kept as it is. Products with it have room to be exact."""
    limits = jnp.finfo(dtype)
    return float(limits.tiny / limits.eps)


def floored[T](probabilities: T, dtype: DTypeLike) -> T | np.ndarray:
    """A concrete table in which nothing that is possible rounds to 0 in `dtype`."""
    least = least_probability(dtype)
    if is_traced(probabilities) or not _has_tiny(table := np.asarray(probabilities), least):
        return probabilities
    return np.where((table > 0) & (table < least), table.dtype.type(least), table)


def _has_tiny(table: np.ndarray, least: float) -> bool:
    return table.dtype.kind == "f" and table.min(initial=1, where=table > 0) < least


def shortfall(probabilities: Table, dtype: DTypeLike) -> np.ndarray | None:
    """How far `floored` raises each logarithm, or None if it raises none."""
    raised = floored(probabilities, dtype)
    if raised is probabilities:
        return None
    given = np.asarray(probabilities, float)
    return np.log(np.where(given > 0, raised, 1.0)) - np.log(np.where(given > 0, given, 1))


def require_held(name: str, numbers: PyTree, dtype: DTypeLike) -> None:
    """Refuses concrete numbers that would become infinite in `dtype`, or would all become 0."""
    limits = jnp.finfo(dtype)
    for x in jax.tree.leaves(numbers):
        if is_traced(x) or getattr(x, "dtype", None) == dtype:
            continue
        sizes = abs(np.asarray(x, float))
        largest = sizes.max(initial=0, where=np.isfinite(sizes))
        if largest > float(limits.max) or 0 < largest < float(limits.tiny):
            raise ValueError(
                f"{name} has a size of {largest:g}, which {limits.dtype} cannot hold. Change its "
                'units, or call jax.config.update("jax_enable_x64", True) and give float64 arrays.'
            )


def remainder[T](share: T) -> T | None:
    """1 less a number in [0, 1] that JAX has not yet rounded, or else None. It may be varying."""
    if any(isinstance(x, Array) for x in jax.tree.leaves(share)):
        return None
    return jax.tree.map(lambda x: 1.0 - x, share)


def complement(share: Array, known: Array | None) -> Array:
    """`1 - share`, with the digits of its `remainder`, `known`, unless `share` has changed."""
    plain = 1 - share
    if known is None or jnp.shape(known) != jnp.shape(plain):
        return plain
    fits = abs(known - plain) <= jnp.finfo(jnp.result_type(plain)).eps / 4
    held = jax.lax.stop_gradient(jnp.where(fits & (known > 0), known, plain))
    return held + (jax.lax.stop_gradient(share) - share)
