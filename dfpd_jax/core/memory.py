"""Refusing work that cannot fit, before any of it is done."""

import functools
from typing import Any

import jax
import psutil


@functools.cache
def capacity() -> int:
    """The bytes of memory that JAX's first device has."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Refuses `what` if it takes more bytes than the device has."""
    if needed > capacity():
        raise ValueError(
            f"{what[:1].upper()}{what[1:]} would take {needed / 2**30:,.1f} GiB, but there are "
            f"{capacity() / 2**30:,.1f} GiB of memory. {remedy}"
        )


def bytes_of(tree: Any) -> int:
    """The size of the arrays in `tree`, or of those that its shapes describe."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
