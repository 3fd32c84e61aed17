"""Times the simulation of FrozenLake 8x8 under a given rule, beside gymnax and Gymnasium.

Run it with `python -m experiments.benchmarks.stepping`, after `pip install ".[benchmark]"`. Every
program draws each action from the same random rule, and gives the mean reward per step.
"""

import argparse

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.misc import FrozenLake

import dfpd_jax as dfpd
from experiments.benchmarks.clock import in_turns

KEY = jax.random.key(0)
RULE = np.random.default_rng(0).dirichlet([1, 4, 4, 1], 64)


def by_gymnax(runs, steps):
    """A compiled scan over gymnax's steps, batched over the runs."""
    env, sums = FrozenLake(map_name="8x8"), jnp.asarray(RULE.cumsum(1))
    params = env.default_params.replace(max_steps_in_episode=10**9)

    def step(carry, key):
        position, state, total = carry
        act_key, step_key = jax.random.split(key)
        action = (sums[position] < jax.random.uniform(act_key)).sum()
        position, state, reward, *_ = env.step(step_key, state, action, params)
        return (position, state, total + reward), None

    def run(key):
        start = *env.reset(key, params), 0.0
        return jax.lax.scan(step, start, jax.random.split(key, steps))[0][2] / steps

    mean = jax.jit(lambda key: jax.vmap(run)(jax.random.split(key, runs)).mean())
    return lambda: mean(KEY)


def by_gymnasium(steps):
    """A Python loop over Gymnasium's steps."""
    env, sums = gymnasium.make("FrozenLake8x8-v1").unwrapped, RULE.cumsum(1)

    def run():
        (state, _), total = env.reset(seed=0), 0
        for chance in np.random.default_rng(0).random(steps):
            state, reward, done, *_ = env.step(int(sums[state].searchsorted(chance)))
            state, total = env.reset()[0] if done else state, total + reward
        return total / steps

    return run


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--sparse", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    runs, count = options.runs, options.runs * options.steps
    problem = dfpd.from_gymnasium("FrozenLake8x8-v1", steps=options.steps, sparse=options.sparse)

    @jax.jit
    def paths(problem, rule):
        keys = jax.random.split(KEY, runs)
        return (
            jax.vmap(dfpd.simulate, (0, None, None))(keys, problem, rule).next_states == 63
        ).mean()

    @jax.jit
    def cost(problem, rule):
        return -dfpd.evaluate(KEY, problem, rule, runs=runs).stage_cost

    def swept():
        def experiment(key):
            return dfpd.evaluate(key, problem, RULE, runs=1).stage_cost

        return -dfpd.sweep(KEY, experiment, {}, seeds=runs, progress=False).value.values.mean()

    calls = {
        "gymnax": (by_gymnax(runs, options.steps), count),
        "Gymnasium": (by_gymnasium(50_000), 50_000),
        "evaluate, all measures": (
            lambda: -dfpd.evaluate(KEY, problem, RULE, runs=runs).stage_cost,
            count,
        ),
        "evaluate under jit, the cost": (lambda: cost(problem, RULE), count),
        "simulate under jit and vmap": (lambda: paths(problem, RULE), count),
        "sweep over seeds": (swept, count),
    }
    times = in_turns([call for call, _ in calls.values()])
    rates = {name: calls[name][1] / time for name, time in zip(calls, times, strict=True)}
    print("| Program | Million steps per second | Ratio | Mean reward |\n" + "|---" * 4 + "|")
    for name, rate in rates.items():
        ratio, reward = rate / rates["gymnax"], calls[name][0]()
        print(f"| {name} | {rate / 1e6:.3g} | {ratio:.2f}× | {reward:.5f} |")
    print(f"The exact mean reward is {-dfpd.evaluate_exact(problem, RULE).stage_cost:.5f}.")


if __name__ == "__main__":
    main()
