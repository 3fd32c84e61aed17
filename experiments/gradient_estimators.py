"""Compares estimators of an adaptive agent's gradient by their error per second.

Run it with `python -m experiments.gradient_estimators`. The score is the third state's share on
`switching`. Each estimator is repeated on fresh keys. Its noise is the root mean square length of
its error after one second's work. Bias shows in the sum of the gradient's entries, which a central
difference with many runs gives closely.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd

PROBLEM = dfpd.examples.switching()
DEFAULTS = {"weight": 0.4, "forgetting": 0.93, "temperature": 1.0}
# What is moved, its shape, and any settings that differ from the defaults.
CASES = {
    "forgetting": ("forgetting", (), {}),
    "forgetting per pair": ("forgetting", (3, 2), {}),
    "weight per state": ("weight", (3,), {}),
    "weight per step": ("weight", (PROBLEM.steps,), {}),
    "the same near 1": ("weight", (PROBLEM.steps,), {"temperature": 0.1, "weight": 0.98}),
    "the same, greedy": ("weight", (PROBLEM.steps,), {"temperature": 0.01}),
    "the same, greedy with a fixed pointer": (
        "weight",
        (PROBLEM.steps,),
        {"temperature": 0.01, "pointer": "fixed", "forgetting": 0.6},
    ),
}


def build(case, x):
    """A case's agent, with `x` for the setting that is moved."""
    name, shape, changes = CASES[case]
    settings = DEFAULTS | changes | {name: dfpd.varying(x) if shape == (PROBLEM.steps,) else x}
    learner = dfpd.dirichlet(prior=0.3, forgetting=settings.pop("forgetting"))
    return dfpd.adaptive_agent(PROBLEM.ideal, learner, **settings)


def share(key, case, x, runs):
    """The score."""
    return dfpd.evaluate(key, PROBLEM, build(case, x), runs=runs).state_share[2]


def difference(key, case, x, runs, direction):
    """A central difference with shared random numbers."""
    ends = jax.vmap(lambda step: share(key, case, x + step * direction, runs))(
        jnp.array([-0.02, 0.02])
    )
    return (ends[1] - ends[0]) / 0.04


def library(key, case, x, runs):
    """What `jax.grad` gives."""
    return jax.grad(share, 2)(key, case, x, runs)


def coordinates(key, case, x, runs):
    """Differences in one entry at a time, with the runs shared out over the entries."""
    directions = jnp.eye(x.size).reshape(-1, *x.shape)
    each = functools.partial(difference, key, case, x, max(runs // x.size, 1))
    return jax.vmap(each)(directions).reshape(x.shape)


def score_function(key, case, x, runs, *, memory_of_rewards, bandwidth=0.1):
    """REINFORCE with a baseline, plus a smoothed term for the argmin's jumps.

    The real agent acts. Its gap between the two actions is measured against the largest that the
    model and the values allow, so that the smoothing shrinks with the weight as the gaps do.
    """
    world, still = PROBLEM.prepare(), jax.lax.stop_gradient

    def run(agent, key):
        def step(carry, t):
            (state, memory), (act_key, step_key) = (
                carry,
                jax.random.split(jax.random.fold_in(key, t)),
            )
            decision, memory = agent.act(act_key, memory, t, state)
            contrast = jnp.subtract(*agent.learner.model(memory.belief)[state])
            value = memory.value - memory.value.mean()
            gap = contrast @ value / jnp.sqrt((contrast @ contrast) * (value @ value) + 1e-20)
            second = jax.nn.sigmoid(gap / bandwidth) * (abs(contrast).max() > 1e-6)
            jump = (1 - decision.info["optimal_weight"]) * (second - still(second))
            chance = decision.rule[decision.action] + jump * (2 * decision.action - 1)
            following, _ = world.step(step_key, t, state, decision.action)
            memory = agent.update(memory, state, decision.action, following, False)
            return (following, memory), (chance / still(chance), following == 2)

        return jax.lax.scan(step, (jnp.int32(0), agent.init()), jnp.arange(PROBLEM.steps))[1]

    def surrogate(x):
        ratios, rewards = jax.vmap(run, (None, 0))(build(case, x), jax.random.split(key, runs))
        lag = np.arange(PROBLEM.steps)[:, None] - np.arange(PROBLEM.steps)[None]
        to_go = rewards @ np.where(lag >= 0, memory_of_rewards ** abs(lag), 0)
        advantage = (to_go - to_go.mean(0, keepdims=True)) * runs / (runs - 1)
        return (ratios * advantage).mean()

    return jax.grad(surrogate)(x)


ESTIMATORS = {
    "jax.grad (the default)": library,
    "one entry at a time": coordinates,
    "score function and jumps": functools.partial(score_function, memory_of_rewards=1.0),
    "the same, rewards cut at 20 steps": functools.partial(score_function, memory_of_rewards=0.95),
}


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"from {list(CASES)}")
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    keys = jax.random.split(jax.random.key(0), options.repeats)
    print(
        "| Parameters | Estimator | ms | Noise after 1 s | Sum of the gradient |\n"
        + "|---" * 5
        + "|"
    )
    for case in options.cases:
        name, shape, changes = CASES[case]
        x = jnp.full(shape, (DEFAULTS | changes)[name])
        reference = functools.partial(
            difference, case=case, x=x, runs=5 * options.runs, direction=1
        )
        sums = [jax.jit(reference)(key) for key in keys]
        print(f"| {case} ({x.size}) | reference | | | {summary(sums)} |")
        for label, estimator in ESTIMATORS.items():
            estimate = jax.jit(functools.partial(estimator, case=case, x=x, runs=options.runs))
            estimate(keys[0]).block_until_ready()
            start = time.perf_counter()
            samples = np.array([np.ravel(estimate(key)) for key in keys])
            seconds = (time.perf_counter() - start) / len(keys)
            noise = np.sqrt(samples.var(0, ddof=1).sum() * seconds)
            print(
                f"| | {label} | {1000 * seconds:.0f} | {noise:.3f} | {summary(samples.sum(1))} |",
                flush=True,
            )


def summary(samples):
    """A mean and its standard error."""
    return f"{np.mean(samples):.3f} ± {np.std(samples, ddof=1) / np.sqrt(len(samples)):.3f}"


if __name__ == "__main__":
    main()
