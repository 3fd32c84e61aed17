"""Refusing work that cannot fit, before any of it is done."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from dfpd_jax.aliases import PyTree


@functools.cache
def capacity() -> int:
    """The bytes of memory that JAX's first device has."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or host_memory()


@functools.cache
def host_memory(root: Path = Path("/")) -> int:
    """The machine's bytes of memory, or the limit of this process's container or job if lower."""
    limits = (_read(path).strip() for path in _limit_files(root))
    return min([psutil.virtual_memory().total, *(int(x) for x in limits if x.isdigit())])


def _limit_files(root: Path) -> Iterator[Path]:
    """Linux's control groups, of version 2 and 1. Every group above the process's own binds it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup" / controllers / group / "memory.limit_in_bytes"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # Other systems have no such files, and a container sees only some.
        return ""


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Refuses `what` if it takes more bytes than the device has."""
    if needed > capacity():
        raise ValueError(
            f"{what[:1].upper()}{what[1:]} would take {needed / 2**30:,.1f} GiB, but there are "
            f"{capacity() / 2**30:,.1f} GiB of memory. {remedy}"
        )


def bytes_of(tree: PyTree) -> int:
    """The size of the arrays in `tree`, or of those that its shapes describe."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
