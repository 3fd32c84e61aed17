"""Times a huge sweep that keeps only means, against a smaller one, one core and a store.

Run it with `python -m experiments.benchmarks.scale`, on Linux with two or more cores. Each row is
measured in a new process, which `taskset` confines to its cores.
"""

import argparse
import dataclasses
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import dfpd_jax as dfpd

GRID = {"weight": np.linspace(0.1, 1, 10), "forgetting": np.linspace(0.1, 1, 10)}
CELLS, STEPS = 100, 20
# Enough seeds for the chunks to have their full size, so that the timed call compiles nothing.
WARMING_SEEDS = 1500


def measure(runs, stored):
    """The seconds that a warm sweep takes, and this process's peak memory in GB."""
    problem = dataclasses.replace(dfpd.examples.paper(), steps=STEPS)

    def experiment(key, weight, forgetting):
        learner = dfpd.dirichlet(forgetting=forgetting)
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
        return dfpd.evaluate(key, problem, agent, runs=1)

    def sweep(seeds, store=None):
        options = {"seeds": seeds, "keep": "means", "store": store, "progress": False}
        return dfpd.sweep(jax.random.key(0), experiment, GRID, **options)

    sweep(WARMING_SEEDS)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        sweep(runs // CELLS, folder if stored else None)
        seconds = time.perf_counter() - began
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000_000)
    parser.add_argument("--row", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.row:
        print(json.dumps(measure(*options.row)))
        return
    print("| Runs | Cores | Store | Seconds | Microseconds per run | Peak GB |")
    print("|---" * 6 + "|")
    many, few = options.runs, options.runs // 10
    for runs, cores, stored in (few, 1, False), (few, 2, False), (many, 2, False), (many, 2, True):
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
        command = [sys.executable, "-m", __spec__.name, "--row", json.dumps([runs, stored])]
        seconds, peak = json.loads(subprocess.check_output(["taskset", "-c", allowed, *command]))
        print(
            f"| {runs:,} | {cores} | {'yes' if stored else 'no'} | {seconds:.1f} | "
            f"{1e6 * seconds / runs:.2f} | {peak:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
