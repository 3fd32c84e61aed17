"""How well the gradient in a network's parameters points, and whether its length is right.

    python -m experiments.gradient_accuracy [REPEATS] [PROBLEM ...]

Four networks are added up to give w and the forgetting factor, so that one gradient serves all four
sizes. The truth is the mean of the other repeats. It is checked by a difference of the real score.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import dfpd_jax as dfpd

RUNS, STEP = 1024, 0.15
HIDDEN = (3,), (12, 10), (42, 42), (140, 140)
PROBLEMS = {
    "switching": (dfpd.examples.switching(), lambda score: score.state_share[2]),
    "drifting": (dfpd.examples.drifting_problem(jax.random.key(1)), lambda score: score.stage_cost),
    "random": (
        dfpd.examples.switching_problem(jax.random.key(3), states=4),
        lambda score: score.stage_cost,
    ),
}


def network(seed, sizes):
    """The flat parameters of a network, and the function of those and an input."""
    keys = jax.random.split(jax.random.key(seed), len(sizes) - 1)
    shapes = zip(keys, sizes, sizes[1:], strict=False)
    flat, unravel = ravel_pytree(
        [(jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n)) for k, m, n in shapes]
    )

    def apply(flat, x):
        *hidden, (w, b) = unravel(flat)
        for v, c in hidden:
            x = jnp.tanh(x @ v + c)
        return x @ w + b

    return flat, apply


def objective_for(problem, measure, pointer):
    """The score of a key, the networks and the conditions, and the networks to start from."""
    states = problem.size[0]
    start, networks = zip(
        *(network(i, (states + 2, *x, 2)) for i, x in enumerate(HIDDEN)), strict=True
    )

    def objective(key, parameters, conditions):
        temperature, typical = conditions

        def settings(view):
            def features(state, surprise):
                return jnp.append(
                    jax.nn.one_hot(state, states), jnp.array([view.t / problem.steps, surprise])
                )

            x = features(view.state, view.surprise / 2)
            out = sum(f(p, x) for f, p in zip(networks[:-1], parameters, strict=False))
            # The largest does not see the surprise, so that all runs share its arithmetic.
            table = jax.vmap(lambda state: networks[-1](parameters[-1], features(state, 0.0)))
            out = (out + table(jnp.arange(states))[view.state]) / 2
            forgetting = jax.nn.sigmoid(out[1] + jax.scipy.special.logit(typical))
            return {"weight": jax.nn.sigmoid(out[0]), "forgetting": forgetting}

        learner = dfpd.dirichlet(prior=0.3)
        agent = dfpd.adaptive_agent(
            problem.ideal, learner, pointer=pointer, temperature=temperature, settings=settings
        )
        return measure(dfpd.evaluate(key, problem, agent, runs=RUNS))

    return objective, list(start)


def with_error(x):
    """A mean and its standard error."""
    return f"{np.mean(x):.4f} ± {np.std(x, ddof=1) / len(x) ** 0.5:.4f}"


def rows(objective, start, conditions, repeats):
    """For each network: its size, the mean cosine, and the slope along one estimate in two ways."""
    score, slope = objective
    keys = jax.random.split(jax.random.key(0), (2, repeats))
    found = [slope(key, start, conditions) for key in keys[0]]
    for i, estimates in enumerate(map(np.array, zip(*found, strict=True))):
        truths = estimates.sum(0) - estimates
        lengths = np.linalg.norm(estimates, axis=1) * np.linalg.norm(truths, axis=1)
        cosine = np.mean((estimates * truths).sum(1) / lengths)
        along = estimates[0] / np.linalg.norm(estimates[0])
        step = STEP / (1 + i)  # A unit move of a larger network moves its output further.
        ends = [[*start[:i], start[i] + x * along, *start[i + 1 :]] for x in (step, -step)]
        pairs = np.array([[score(key, x, conditions) for x in ends] for key in keys[1, ::2]])
        changes = (pairs[:, 0] - pairs[:, 1]) / (2 * step)
        yield f"{len(along):,}", f"{cosine:.2f}", *map(with_error, (estimates[1:] @ along, changes))


def main(repeats, names):
    """Prints a row for each problem, pointer, temperature, forgetting factor and network."""
    print("| Problem | Pointer | Temperature | λ | Parameters | Cosine | Slope | By differences |")
    for name, pointer in itertools.product(names, ("optimal", "fixed")):
        objective, start = objective_for(*PROBLEMS[name], pointer)
        compiled = jax.jit(objective), jax.jit(jax.grad(objective, 1))
        for conditions in itertools.product((1.0, 0.01), (0.5, 0.92)[: 1 + (name == "switching")]):
            for row in rows(compiled, start, conditions, repeats):
                print(
                    "|", " | ".join(map(str, (name, pointer, *conditions, *row))), "|", flush=True
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 101, sys.argv[2:] or list(PROBLEMS))
