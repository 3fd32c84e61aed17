"""The time and memory of large sparse models: a stationary solve, and its gradient in the weight.

Run it with `python -m experiments.benchmarks.million`. Each size has a process of its own. The
model has 4 actions and 8 random successors, the design is discounted FPD, and numbers are float64.
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import scipy.sparse

import dfpd_jax as dfpd
from experiments.benchmarks.clock import seconds


def measure(states):
    """Warm seconds of a solve, a gradient and one SciPy product, and the peak memory in GiB."""
    jax.config.update("jax_enable_x64", True)
    rng, shape = np.random.default_rng(0), (states, 4)
    model = dfpd.sparse_model(
        rng.integers(states, size=(*shape, 8)), rng.dirichlet(np.ones(8), shape)
    )
    ideal = dfpd.ideal(loss=rng.random(shape), rule=np.full(shape, 0.25))

    def value(weight):
        return dfpd.solve(model, ideal, weight=weight, gamma=0.99).value[0]

    slope = jax.grad(value)
    np.testing.assert_allclose(slope(0.9), (value(0.9001) - value(0.8999)) / 0.0002, rtol=1e-4)
    times = seconds(lambda: value(0.9)), seconds(lambda: slope(0.9))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    starts = np.arange(0, model.successors.size + 1, 8, dtype=np.int32)
    rows = np.ravel(model.probabilities), np.ravel(model.successors), starts
    matrix, ones = scipy.sparse.csr_array(rows), np.ones(states)
    return *times, seconds(lambda: matrix @ ones), peak


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("states", nargs="*", type=int, default=[100_000, 300_000, 1_000_000])
    print("| States | Solve, s | Gradient, s | SciPy, s | Peak, GiB |\n" + "|---" * 5 + "|")
    for states in parser.parse_args().states:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(measure, states).result()
        print(f"| {states:,} | {' | '.join(f'{x:.3g}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
