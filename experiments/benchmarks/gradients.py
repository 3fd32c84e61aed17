"""What a learning agent's gradient costs, and its error for the time, in float32 on `switching`.

    python -m experiments.benchmarks.gradients [scalars] [array] [cost] [memory]

Noise is a standard deviation, for one second of one core.
"""

import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd
from experiments.benchmarks.clock import in_turns

KEY, PROBLEM = jax.random.key(0), dfpd.examples.switching()
POINT, RUNS, REPEATS = np.array([0.4, 0.93], np.float32), 2048, 32


def share(key, weight, forgetting, runs=RUNS, problem=PROBLEM):
    """The score."""
    learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
    agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
    return dfpd.evaluate(key, problem, agent, runs=runs).state_share[-1]


def by_step(x, runs=RUNS, problem=PROBLEM, key=KEY):
    """The score of a weight and a forgetting factor for each step, `[2, T]`."""
    return share(key, *map(dfpd.varying, x), runs, problem)


def errors(name, slope):
    """Prints the mean of a gradient in w and λ, and its noise after one second."""
    jax.block_until_ready(slope(KEY))
    start = time.process_time()
    found = np.array([slope(key) for key in jax.random.split(KEY, REPEATS)])
    seconds, noise = (time.process_time() - start) / REPEATS, found.std(0, ddof=1)
    for i, label in enumerate("wλ"):
        mean = f"{found[:, i].mean():.4f} ± {noise[i] / REPEATS**0.5:.4f}"
        print(f"{name}, {label}: {mean}, noise in a second {noise[i] * seconds**0.5:.4f}")


def scalars():
    """Two plain numbers, which get differences."""
    errors("Differences", jax.jit(lambda key: jax.grad(lambda x: share(key, *x))(POINT)))


def array():
    """The same, as one number for each step, which get twins."""

    def score(x, key):
        return by_step(jnp.tile(x[:, None], PROBLEM.steps), RUNS // 2, key=key)

    errors("Twins", jax.jit(lambda key: jax.grad(score)(POINT, key)))


def cost():
    """A gradient in 400 numbers, in evaluations."""
    x, calls = np.tile(POINT[:, None], PROBLEM.steps), []
    for function in by_step, jax.grad(by_step):
        start, compiled = time.perf_counter(), jax.jit(function)
        jax.block_until_ready(compiled(x))
        print(f"First call: {time.perf_counter() - start:.0f} s")
        calls.append(lambda compiled=compiled: compiled(x))
    value, slope = in_turns(calls, 4)
    print(f"Warm: {value:.3f} s and {slope:.3f} s, or {slope / value:.1f} evaluations")


def memory():
    """The process's peak for a gradient in 20,000 numbers, from 256 runs of 10,000 steps."""
    problem = dfpd.examples.switching_problem(KEY, steps=10_000)
    slope = jax.jit(jax.grad(by_step), static_argnums=1)
    found = slope(np.tile(POINT[:, None], problem.steps), 256, problem)
    found = np.asarray(found)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Slopes in w and λ {np.round(found.sum(1), 3)}, with {peak:.2f} GiB at the peak")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, cost, scalars, array)}
    for name in sys.argv[1:] or parts:
        parts[name]()
