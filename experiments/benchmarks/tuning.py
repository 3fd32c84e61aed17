"""Times `tune` with its defaults, compilation included, each time in a new process.

Run it with `python -m experiments.benchmarks.tuning`.

On `switching`, `tune` and Optuna's samplers get the same noisy objective, the third state's share
from 64 runs. Every result is then scored on the same 20,000 fresh runs. A sampler has no end, so
its best trial is scored at multiples of the time that `tune` took.

On `chain`, `tune` trains a network that gives the temperature at w = 1. It is scored beside the
best of a grid of constant temperatures, on the same 10,000 fresh runs.
"""

import argparse
import itertools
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
MULTIPLES = {"2": (1, 2, 4), "56": (1, 10), "206": (1, 10)}
LAYERS = 8, 20, 16, 1
TEMPERATURES = 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0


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


def by_sampler(sampler, case, seed, times):
    """Yields the parameters of a sampler's best trial, at each of some times."""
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
    for seconds in times:
        study.optimize(
            lambda trial: float(compiled(trial.number, parameters(trial))),
            timeout=seconds - (time.perf_counter() - began),
        )
        yield parameters(study.best_trial)


def measure(method, case, seed, times=()):
    """The seconds at which a method gives each of its results, and the share that each gets."""
    jax.config.update("jax_enable_x64", True)
    began = time.perf_counter()
    results = by_gradient(case, seed) if method == "tune" else by_sampler(method, case, seed, times)
    found = [(time.perf_counter() - began, x) for x in results]
    return [(t, -float(objective(jax.random.key(12345), **x, runs=20_000))) for t, x in found]


def reward(key, temperature, runs):
    """The total reward on the chain, with a temperature that is a function of the agent's view."""
    problem = dfpd.examples.chain()
    agent = dfpd.adaptive_agent(
        problem.ideal,
        dfpd.dirichlet(prior=0.05),
        gamma=0.99,
        settings=lambda view: {"temperature": temperature(view)},
    )
    return -problem.steps * dfpd.evaluate(key, problem, agent, runs=runs).stage_cost


def from_network(layers):
    """A temperature from the time, the state, and how often each action has been tried there."""

    def temperature(view):
        tried = jnp.log1p(view.belief.evidence[view.state].sum(-1)) / 4
        x = jnp.concatenate([jnp.array([view.t / 500 - 1]), jax.nn.one_hot(view.state, 5), tried])
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return jnp.exp(x @ layers[-1][0] + layers[-1][1])[0]

    return temperature


def new_network(seed):
    """Random layers, as pairs of a matrix and a bias."""
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(m, n)) / m**0.5, np.zeros(n)) for m, n in itertools.pairwise(LAYERS)]


def train_on_chain(seed):
    """A row of the chain's table."""
    start, began = new_network(seed), time.perf_counter()
    tuned = dfpd.tune(
        jax.random.key(seed),
        lambda key, network: -reward(key, from_network(network), runs=256),
        {"network": start},
        progress=False,
    )
    seconds, keys = time.perf_counter() - began, jax.random.split(jax.random.key(12345), 20)
    constant = jax.jit(lambda key, x: reward(key, lambda view: x, runs=500))
    learnt = jax.jit(lambda key, network: reward(key, from_network(network), runs=500))
    best = max((np.array([constant(key, x) for key in keys]) for x in TEMPERATURES), key=np.mean)
    before, after = (
        np.array([learnt(key, x) for key in keys]) for x in (start, tuned.parameters["network"])
    )
    gain = f"{(after - best).mean():.0f} ± {(after - best).std(ddof=1) / len(keys) ** 0.5:.0f}"
    totals = " | ".join(f"{x.mean():.0f}" for x in (best, before, after))
    return f"| {seed} | {seconds:.0f} | {tuned.history.step.size - 1} | {totals} | {gain} |"


def in_new_process(function, *args):
    """Calls a function where nothing has been compiled."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    """Prints a Markdown table for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*CASES, "chain"]
    parser.add_argument("cases", nargs="*", default=["2", "56", "chain"], help=f"from {cases}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--samplers", nargs="*", default=["TPESampler", "CmaEsSampler"])
    options = parser.parse_args()
    for case in options.cases:
        if case == "chain":
            print("\n| Seed | Seconds | Steps | Best constant | Untrained | Trained | Gain |")
            print("|---" * 7 + "|")
            for seed in options.seeds:
                print(in_new_process(train_on_chain, seed), flush=True)
            continue
        print("\n| Parameters | Seed | Method | Share, by time |\n" + "|---" * 4 + "|")
        for seed in options.seeds:
            times = []
            for method in ("tune", *options.samplers):
                results = in_new_process(measure, method, case, seed, times)
                times = times or [results[0][0] * x for x in MULTIPLES[case]]
                shares = ", ".join(f"{share:.3f} at {t:.1f} s" for t, share in results)
                print(f"| {case} | {seed} | {method} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
