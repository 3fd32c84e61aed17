"""Times the public functions through each interface, cold and warm, to find the worst gap.

Run it with `python -m experiments.benchmarks.interfaces`, which takes about half an hour. Words
after that choose the rows whose names hold one of them. A cell gives the first call's seconds and
the best later call's milliseconds. "Compiles" marks a later call that compiled something.
"""

import argparse
import time

import jax
import numpy as np

from experiments.benchmarks.workloads import SIZES, workloads

BATCH = np.linspace(0.9, 1, 64)


def batched(function):
    """`function` for 64 numbers near its argument, under `jit`."""
    compiled = jax.jit(jax.vmap(function))
    return lambda x: compiled(x * BATCH)


INTERFACES = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": batched,
    "grad": jax.grad,
    "jit-grad": lambda f: jax.jit(jax.grad(f)),
}
EVENTS = []


def times(function):
    """One cell of the table."""
    jax.clear_caches()
    seconds = []
    while len(seconds) < 2 or (len(seconds) < 30 and sum(seconds[1:]) < 0.3):
        EVENTS.clear()
        start = time.perf_counter()
        jax.block_until_ready(function(0.7))
        seconds.append(time.perf_counter() - start)
    again = any(name.endswith("backend_compile_duration") for name in EVENTS)
    return f"{seconds[0]:.1f} s, {1000 * min(seconds[1:]):.3g} ms" + ", compiles" * again


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: EVENTS.append(name))
    print(
        "| Call | Size |",
        " | ".join(options.through),
        f"|\n|---|---{'|---' * len(options.through)}|",
    )
    for size in options.sizes:
        for name, (function, refused) in workloads(size).items():
            if any(word in name for word in options.words):
                cells = [
                    "" if way in refused else times(INTERFACES[way](function))
                    for way in options.through
                ]
                print("|", " | ".join([name, size, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
