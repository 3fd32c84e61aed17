"""Keeping the processes of `jax.distributed` in step during a sweep.

Each host computes its own runs on its own devices, and about once a second all hosts exchange what
they have finished. With one process, nothing here has any effect.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.experimental.multihost_utils import live_devices, process_allgather

from dfpd_jax.sweeps.chunks import Chunk, decode, encode
from dfpd_jax.sweeps.signals import TERMINATED, on_sigterm

_ROUND_SECONDS = 1.0
_LEAST_MESSAGE_BYTES = 1 << 16
_LONGEST_TURN = 3072

_told_to_stop = threading.Event()


class _FailureElsewhereError(RuntimeError):
    """Another host has stopped."""


def _gather(data: bytes, *, failed: bool = False) -> list[bytes]:
    """Every host's `data`. A host that has `failed` sends the reason, which the others raise."""
    if not failed:
        _stop_if_told()
    # This waits for as long as the others are alive. The first collective would wait 30 seconds.
    with live_devices(jax.devices()):
        pass
    # As bytes, the numbers survive whether or not JAX has 64 bits.
    header = np.array([len(data), failed], np.int64).view(np.uint8)
    lengths, failures = process_allgather(header).view(np.int64).T
    # Each size is compiled for, so few are used.
    size = max(_LEAST_MESSAGE_BYTES, 1 << int(lengths.max()).bit_length())
    rows = process_allgather(np.frombuffer(data.ljust(size), np.uint8))
    messages = [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
    if failures.any() and not failed:
        host = failures.argmax()
        raise _FailureElsewhereError(f"Process {host} stopped with {messages[host].decode()}")
    return messages


def _stop_if_told() -> None:
    if _told_to_stop.is_set():
        _told_to_stop.clear()
        raise SystemExit(TERMINATED)


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """An error on one host is raised on the others too, which would otherwise wait for it.

    SIGTERM counts as one. It is acted on between two exchanges, since half of one cannot be undone.
    """
    if jax.process_count() == 1:
        yield
        return
    with on_sigterm(_told_to_stop.set):
        try:
            yield
            _gather(b"")
        except _FailureElsewhereError:
            raise
        except BaseException as error:
            _gather(f"{error!r}".encode(errors="replace"), failed=True)
            raise
    _stop_if_told()


def require_agreement(summary: str) -> None:
    """Requires the same `summary` of the sweep on every host."""
    if jax.process_count() > 1 and len(set(_gather(summary.encode()))) > 1:
        raise ValueError(
            "The processes were given different sweeps. Each needs the same key, experiment, grid, "
            "seeds, precision and versions, and constants that are equal to the last bit."
        )


def own_share(total: int) -> tuple[int, int]:
    """How many of a queue's `total` runs are this host's, and how many it takes in each turn."""
    hosts = jax.process_count()
    turn = max(1, min(-(-total // hosts), _LONGEST_TURN))
    rounds, rest = divmod(total, turn * hosts)
    return rounds * turn + min(max(rest - turn * jax.process_index(), 0), turn), turn


def places(own: np.ndarray, turn: int) -> np.ndarray:
    """Where this host's `own` runs are in the queue. Taking turns shares out the slow cells."""
    return (own // turn * jax.process_count() + jax.process_index()) * turn + own % turn


def from_all_hosts(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Each host supplies its own `chunks`, and gets everyone's, in the same order."""
    supply = iter(chunks)
    if jax.process_count() == 1:
        yield from supply
        return
    while True:
        mine, deadline = [], time.monotonic() + _ROUND_SECONDS
        for chunk in supply:
            mine.append(chunk)
            if time.monotonic() > deadline:
                break
        messages = _gather(encode(mine) if mine else b"")
        if not any(messages):
            return
        yield from map(decode, filter(None, messages))
