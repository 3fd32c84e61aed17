"""Checks the gradient of an adaptive agent's score, and measures what it costs.

Run it with `python -m experiments.gradient_accuracy`. The gradient is integrated along paths, and
compared with the change in the real agent's share of the last state. The two use different seeds.
"""

import resource
import time

import jax
import numpy as np
import scipy.integrate

import dfpd_jax as dfpd

PATHS = {"w from 0.1 to 1": ((0.1, 0.6), (1.0, 0.6)), "λ from 0.8 to 1": ((0.4, 0.8), (0.4, 1.0))}
POINTS, BATCHES = 17, 10


def share(key, problem, weight, forgetting, runs):
    """The score."""
    learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
    agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
    return dfpd.evaluate(key, problem, agent, runs=runs).state_share[-1]


@jax.jit
def along(key, problem, path):
    """The score and its gradient at each point of a path."""
    return jax.vmap(jax.value_and_grad(lambda x: share(key, problem, *x, 200)))(path)


@jax.jit
def change(key, problem, path):
    """The score at a path's end less that at its start."""
    ends = jax.vmap(lambda x: share(key, problem, *x, 1000))(path[:: POINTS - 1])
    return ends[1] - ends[0]


def summary(samples):
    """A mean and its standard error."""
    return f"{np.mean(samples):+.4f} ± {np.std(samples, ddof=1) / np.sqrt(len(samples)):.4f}"


def seconds(function, *args):
    """The time of a warm call."""
    jax.block_until_ready(function(*args))
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def main():
    """Prints the costs, and then a Markdown table."""
    jax.config.update("jax_enable_x64", True)
    key, examples = jax.random.key(0), dfpd.examples
    for steps, runs in ((10_000, 256), (200, 2000)):
        problem, weights = examples.switching_problem(key, steps=steps), np.full(steps, 0.4)

        def score(weights, problem=problem, runs=runs):
            return share(key, problem, dfpd.varying(weights), 0.9, runs)

        ratio = seconds(jax.jit(jax.grad(score)), weights) / seconds(jax.jit(score), weights)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{steps} weights, {runs} runs: {ratio:.1f} evaluations, {memory:.1f} GiB at the peak"
        )

    problems = {
        "switching": examples.switching(),
        "drifting_problem(key(1))": examples.drifting_problem(jax.random.key(1)),
        "switching_problem(key(2))": examples.switching_problem(jax.random.key(2)),
        "switching_problem(key(3), states=4)": examples.switching_problem(
            jax.random.key(3), states=4
        ),
    }
    keys = jax.random.split(key, (2, BATCHES))
    print("\n| Problem | Path | Integral | Change |\n" + "|---" * 4 + "|")
    for name, problem in problems.items():
        for label, (first, last) in PATHS.items():
            path = np.linspace(first, last, POINTS)
            slopes = np.array([along(key, problem, path)[1] for key in keys[0]])
            integrals = scipy.integrate.simpson(
                slopes @ np.subtract(last, first), dx=1 / (POINTS - 1)
            )
            changes = [change(key, problem, path) for key in keys[1]]
            print(f"| `{name}` | {label} | {summary(integrals)} | {summary(changes)} |", flush=True)


if __name__ == "__main__":
    main()
