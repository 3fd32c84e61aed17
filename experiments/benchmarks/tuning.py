"""Times `tune` beside Optuna's TPE and CMA-ES samplers, compilation included.

Run it with `python -m experiments.benchmarks.tuning`. All three get the same noisy objective, the
third state's share on `switching` from 64 runs, in a new process. Every result is then scored on
the same 20,000 fresh runs. `tune` runs with its defaults. A sampler has no end, so it gets a
budget of time, and its best trial so far is also scored on the way.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optuna
import xarray  # noqa: F401 (no method is charged for imports)

import dfpd_jax as dfpd

CASES = {
    "2": {"weight": (), "forgetting": ()},
    "56": {"weight": (50,), "forgetting": (3, 2)},
    "206": {"weight": (200,), "forgetting": (3, 2)},
}
SECONDS = {"2": (7.5, 15, 30), "56": (15, 50, 150), "206": (15, 50, 150)}


def objective(key, weight, forgetting, runs=64):
    """Minus the share. An array of weights holds each for an equal part of the run."""
    problem = dfpd.examples.switching()
    if jnp.ndim(weight):
        weight = dfpd.varying(jnp.repeat(weight, problem.steps // len(weight)))
    learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
    agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
    return -dfpd.evaluate(key, problem, agent, runs=runs).state_share[2]


def by_gradient(case, seed):
    """Yields the parameters that `tune` finds."""
    start = {name: np.full(shape, 0.5) for name, shape in CASES[case].items()}
    yield dfpd.tune(
        jax.random.key(seed), objective, start, bounds=(0, 1), progress=False
    ).parameters


def by_sampler(sampler, case, seed):
    """Yields the parameters of a sampler's best trial, at each of the case's times."""
    began, shapes = time.perf_counter(), CASES[case]
    compiled = jax.jit(
        lambda number, x: objective(jax.random.fold_in(jax.random.key(seed), number), **x)
    )

    def parameters(trial):
        return {
            name: np.reshape(
                [trial.suggest_float(f"{name}{i}", 0, 1) for i in np.ndindex(shape)], shape
            )
            for name, shape in shapes.items()
        }

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=seed))
    for seconds in SECONDS[case]:
        study.optimize(
            lambda trial: float(compiled(trial.number, parameters(trial))),
            timeout=seconds - (time.perf_counter() - began),
        )
        yield parameters(study.best_trial)


def measure(method, case, seed):
    """The seconds at which a method gives each of its results, and the share that each gets."""
    jax.config.update("jax_enable_x64", True)
    began = time.perf_counter()
    results = by_gradient(case, seed) if method == "tune" else by_sampler(method, case, seed)
    found = [(time.perf_counter() - began, x) for x in results]
    return [(t, -float(objective(jax.random.key(12345), **x, runs=20_000))) for t, x in found]


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["2", "56"], help=f"from {list(CASES)}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Parameters | Method | Share, by time |\n" + "|---" * 3 + "|")
    for case in options.cases:
        for method in ("tune", "TPESampler", "CmaEsSampler"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results = pool.submit(measure, method, case, options.seed).result()
            shares = ", ".join(f"{share:.3f} at {seconds:.1f} s" for seconds, share in results)
            print(f"| {case} | {method} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
