"""How much of the way to a fine grid's best cell `tune` gets, untouched, from a poor start.

Run it with `python -m experiments.tuning_reliability`. Each random drifting problem is swept on a
grid, and tuned with 64 runs per step. The start, the grid's best cell and the tuned setting are
then scored on fresh, shared seeds.
"""

import argparse
import time

import jax
import numpy as np

import dfpd_jax as dfpd

START = {"weight": 0.9, "forgetting": 0.98}
GRID = {
    "weight": [0.01, 0.03, *np.arange(1, 10) / 10, 0.95, 0.98, 1.0],
    "forgetting": [
        0.1,
        0.2,
        0.3,
        0.4,
        0.5,
        0.6,
        0.7,
        0.75,
        0.8,
        0.85,
        0.88,
        0.91,
        0.94,
        0.96,
        0.98,
        0.99,
        1.0,
    ],
}
LOSSES = {"share": lambda score: -score.state_share[-1], "cost": lambda score: score.cost}


def trial(key, loss):
    """The tuned setting, the seconds that it took, the gap, and the share of it that was closed."""
    problem_key, sweep_key, tune_key, fresh_key = jax.random.split(key, 4)
    problem = dfpd.examples.drifting_problem(problem_key)

    def objective(key, weight, forgetting, runs=64):
        learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
        return loss(dfpd.evaluate(key, problem, agent, runs=runs))

    def runs(key, grid, seeds):
        return dfpd.sweep(
            key, lambda key, **x: objective(key, **x, runs=1), grid, seeds=seeds, progress=False
        ).value

    began = time.perf_counter()
    tuned = dfpd.tune(tune_key, objective, START, bounds=(0, 1), progress=False).parameters
    seconds = time.perf_counter() - began
    means = runs(sweep_key, GRID, 300).mean("seed")
    best = means.isel(means.argmin(...))
    start, cell, found = (
        runs(fresh_key, {name: [float(x[name])] for name in START}, 10_000).values.ravel()
        for x in (START, best, tuned)
    )
    gap = (start - cell).mean()
    return tuned, seconds, gap, (start - found).mean() / gap, (found - cell).std() / 100 / gap


def main():
    """Prints a row for each problem."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--score", choices=LOSSES, default="share")
    parser.add_argument("--problems", type=int, default=20)
    parser.add_argument("--key", type=int, default=0)
    options = parser.parse_args()
    closed = []
    for key in jax.random.split(jax.random.key(options.key), options.problems):
        tuned, seconds, gap, share, error = trial(key, LOSSES[options.score])
        closed.append(gap > 0 and share >= 0.9)
        setting = ", ".join(f"{name} {x:.3f}" for name, x in tuned.items())
        print(
            f"{setting}  {seconds:4.1f} s  gap {gap:.4f}  closed {share:.2f} ± {abs(error):.2f}",
            flush=True,
        )
    print(f"{sum(closed)} of {len(closed)} closed 90% of the gap.")


if __name__ == "__main__":
    main()
