"""Timing warm calls."""

import statistics
import time

import jax


def seconds(call, budget=1.0):
    """The median time of `call` after a first one, over about `budget` seconds."""
    jax.block_until_ready(call())
    times = []
    while sum(times) < budget:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return statistics.median(times)
