"""Times each verb through each interface, cold and warm, at a small size and a large one.

Run it with `python -m experiments.benchmarks.interfaces`. It is for finding the worst gap.
"""

import time

import jax
import numpy as np

import dfpd_jax as dfpd

BATCH = 64


def verbs(states, actions):
    """Functions of a weight that each return a scalar."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    model, target = rng.dirichlet(np.ones(states), (2, states, actions))
    ideal = dfpd.ideal(model=target, rule=rng.dirichlet(np.ones(actions), states))
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=100)

    def plan(weight, horizon=None):
        return dfpd.solve(problem.true_model, ideal, weight=weight, horizon=horizon)

    def agent(weight):
        return dfpd.adaptive_agent(ideal, dfpd.dirichlet(forgetting=0.9), weight=weight)

    functions = {
        "solve": lambda w: plan(w).gain,
        "solve, horizon 100": lambda w: plan(w, 100).value[0, 0],
        "evaluate_exact": lambda w: dfpd.evaluate_exact(problem, plan(w)).cost,
        "evaluate a plan, 64 runs": lambda w: dfpd.evaluate(key, problem, plan(w), runs=64).cost,
    }
    if states <= 50:
        functions["simulate adaptive"] = lambda w: dfpd.simulate(key, problem, agent(w)).states[-1]
        functions["evaluate adaptive, 8 runs"] = lambda w: (
            dfpd.evaluate(key, problem, agent(w), runs=8).cost
        )
    return functions


def times(function, x):
    """The first call's time in seconds, and the best later call's in milliseconds."""
    jax.clear_caches()
    seconds = []
    while len(seconds) < 2 or (len(seconds) < 30 and sum(seconds[1:]) < 0.3):
        start = time.perf_counter()
        jax.block_until_ready(function(x))
        seconds.append(time.perf_counter() - start)
    return f"{seconds[0]:.1f} s, {1000 * min(seconds[1:]):.2f} ms"


def main():
    """Prints a Markdown table."""
    jax.config.update("jax_enable_x64", True)
    print(f"| Cold, warm | Size | Plain | jit | jit of vmap over {BATCH} | jit of grad |")
    print("|---" * 6 + "|")
    for states, actions in ((4, 3), (30, 4), (300, 6)):
        for name, function in verbs(states, actions).items():
            row = [times(function, 0.7), times(jax.jit(function), 0.7)]
            row.append(times(jax.jit(jax.vmap(function)), np.linspace(0.1, 1, BATCH)))
            row.append("" if "simulate" in name else times(jax.jit(jax.grad(function)), 0.7))
            print("|", " | ".join([name, f"{states} × {actions}", *row]), "|", flush=True)


if __name__ == "__main__":
    main()
