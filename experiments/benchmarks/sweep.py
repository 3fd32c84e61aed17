"""Times the adaptive sweep beside a hand-written Numba program, and checks that they agree.

Run it with `python -m experiments.benchmarks.sweep`. Each row is measured in a new process, so its
cold time includes all tracing and compilation.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import dfpd_jax as dfpd
from experiments.benchmarks import numba_sweep

GRID = np.linspace(0, 1, 11)


def build(name):
    """A built-in problem, or a random drifting one named like "random:3x2:0" by size and seed."""
    if ":" not in name:
        return getattr(dfpd.examples, name)()
    _, size, seed = name.split(":")
    states, actions = map(int, size.split("x"))
    rng = np.random.default_rng(int(seed))
    first, last, target = rng.dirichlet(np.ones(states), (3, states, actions))
    ideal = dfpd.ideal(model=target, rule=rng.dirichlet(np.ones(actions), states))
    return dfpd.problem(
        true_model=dfpd.varying(np.linspace(first, last, 200)), ideal=ideal, steps=200
    )


def timed(function, *args):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def measure(name, precision, seeds, repeats):
    """One row of the table."""
    jax.config.update("jax_enable_x64", precision == "float64")
    problem = build(name)

    def experiment(key, weight, forgetting):
        learner = dfpd.dirichlet(prior=1.0, forgetting=forgetting)
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
        return dfpd.evaluate(key, problem, agent, runs=1)

    def ours(seeds):
        grid = {"weight": GRID, "forgetting": GRID}
        results = dfpd.sweep(jax.random.key(0), experiment, grid, seeds=seeds, progress=False)
        return results.state_share.values

    def theirs(seeds):
        tables = problem.true_model.values, problem.ideal.model, problem.ideal.rule
        return numba_sweep.sweep(*(np.asarray(x, float) for x in tables), GRID, GRID, seeds=seeds)

    (cold, a), (peer_cold, b) = timed(ours, seeds), timed(theirs, seeds)
    gap, noise = abs(a.mean(2) - b.mean(2)), np.sqrt((a.var(2, ddof=1) + b.var(2, ddof=1)) / seeds)
    worst = np.unravel_index((gap / noise).argmax(), gap.shape)
    cells = [name, precision, f"{cold:.1f} / {peer_cold:.1f}"]
    for count in (seeds, max(seeds // 10, 1)):
        ours(count)
        # The two alternate, so that a drift in the machine's speed affects both alike.
        times = [[timed(function, count)[0] for function in (ours, theirs)] for _ in range(repeats)]
        mine, peer = np.median(times, 0)
        cells += [f"{mine:.3f} / {peer:.3f}", f"{peer / mine:.1f}×"]
    return [*cells, f"{gap[worst]:.3f} ± {noise[worst]:.3f} at λ = {GRID[worst[1]]:.1f}"]


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["thesis", "switching", "random:3x2:0", "random:3x2:1"]
    parser.add_argument("problems", nargs="*", default=default, help=build.__doc__)
    parser.add_argument("--precisions", nargs="+", default=["float32", "float64"])
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(
        "Seconds for dfpd_jax / Numba. The last column is the most significant difference between"
    )
    print("their mean shares, over all cells and states. The two use different random numbers.\n")
    seeds = [f"{options.seeds} seeds", "Ratio", f"{max(options.seeds // 10, 1)} seeds", "Ratio"]
    print("|", " | ".join(["Problem", "Precision", "Cold", *seeds, "Difference"]), "|")
    print("|---" * 8 + "|")
    for name in options.problems:
        for precision in options.precisions:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                row = pool.submit(measure, name, precision, options.seeds, options.repeats).result()
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
