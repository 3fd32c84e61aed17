"""Timing warm calls."""

import statistics
import time

import jax

_ROUNDS = 3
_PAUSE = 0.15  # BLAS's threads spin for a while after a call, and would slow the next program.


def seconds(call, budget=1.0):
    """The median time of `call` after a first one, over about `budget` seconds."""
    jax.block_until_ready(call())
    return statistics.median(_times(call, budget))


def in_turns(calls, budget=1.5):
    """The same for several calls, which take turns so that a drifting machine slows all alike."""
    for call in calls:
        jax.block_until_ready(call())
    times = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(_PAUSE)
            own += _times(call, budget / _ROUNDS)
    return [statistics.median(own) for own in times]


def _times(call, budget):
    times = []
    while sum(times) < budget:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return times
