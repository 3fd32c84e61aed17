"""Times `solve` beside quantecon, in float64 and warm.

Run it with `python -m experiments.benchmarks.solvers`. quantecon solves the plain MDP. We solve
that too, and check the values against theirs, and then discounted FPD on the same model, which is
more work. Both get their tables ready-made. `--scale` multiplies the sizes.
"""

import argparse
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from quantecon.markov import DiscreteDP, backward_induction

import dfpd_jax as dfpd
from experiments.benchmarks.clock import in_turns

RNG = np.random.default_rng(0)


def dense(*shape):
    """Random models `[..., S, A, S]` and losses `[..., S, A]`."""
    model = RNG.random((*shape, shape[-2]))
    return model / model.sum(-1, keepdims=True), RNG.random(shape)


def scattered(states, actions=8, slots=8):
    """A sparse model with random successors, and its losses."""
    shape = states, actions
    successors = RNG.integers(states, size=(*shape, slots))
    return dfpd.sparse_model(successors, RNG.dirichlet(np.ones(slots), shape)), RNG.random(shape)


def grid(side):
    """A move goes as meant with probability 0.8, or else to one side. Only one corner is free."""
    row, column = np.divmod(np.arange(side**2), side)
    moves = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])[(np.arange(4)[:, None] + [0, 1, 3]) % 4]
    row, column = (
        np.clip(x[:, None, None] + moves[..., i], 0, side - 1) for i, x in enumerate((row, column))
    )
    successors, loss = row * side + column, np.ones((side**2, 4))
    successors[-1], loss[-1] = side**2 - 1, 0
    return dfpd.sparse_model(successors, np.broadcast_to([0.8, 0.1, 0.1], row.shape)), loss


def peer_of(model, loss, gamma):
    """The same problem as quantecon takes it."""
    if not isinstance(model, dfpd.SparseModel):
        return DiscreteDP(-loss, model, gamma)
    rows = np.repeat(np.arange(loss.size), model.successors.shape[-1])
    entries = np.ravel(model.probabilities), (rows, np.ravel(model.successors))
    matrix = scipy.sparse.csr_matrix(entries, (loss.size, len(loss)))
    matrix.eliminate_zeros()
    return DiscreteDP(-loss.ravel(), matrix, gamma, *np.divmod(np.arange(loss.size), loss.shape[1]))


def designs(loss):
    """The ideal and the weight of the plain MDP, and of discounted FPD."""
    uniform = np.full(loss.shape, 1 / loss.shape[1])
    return [(dfpd.ideal(loss=loss), 1.0), (dfpd.ideal(loss=loss, rule=uniform), 0.9)]


def finite(model, loss, horizon, *, through=lambda f: f, result=lambda plan: plan):
    """One solve over a finite horizon."""
    peer, model = peer_of(model, loss, 1.0), jax.device_put(model)

    @through
    def solve(model, ideal, weight):
        plan = dfpd.solve(model, ideal, weight=weight, horizon=horizon)
        return plan.value, result(plan)

    ours = [functools.partial(solve, model, *design) for design in designs(loss)]
    return lambda: -backward_induction(peer, horizon)[0][:-1], ours


def stationary(model, loss):
    """One stationary solve, to an error of 1e-6."""
    peer = peer_of(model, loss, 0.99)

    def solve(ideal, weight):
        plan = dfpd.solve(model, ideal, weight=weight, gamma=0.99, tolerance=1e-8)
        return plan.value, plan

    ours = [functools.partial(solve, *design) for design in designs(loss)]
    return lambda: -peer.solve("mpi", epsilon=1e-6, max_iter=10_000).v, ours


def weights(states, *, result=lambda plans: None):
    """32 discounts: gamma for the MDP, and the weight for FPD."""
    (model, loss), values = dense(states, 10), np.linspace(0.5, 1, 32)
    peers = [peer_of(model, loss, gamma) for gamma in values]

    @jax.jit(static_argnums=2)
    def solve(model, ideal, name):
        plans = jax.vmap(lambda x: dfpd.solve(model, ideal, horizon=100, **{name: x}))(values)
        return plans.value, result(plans)

    pairs = zip(designs(loss), ("gamma", "weight"), strict=True)
    ours = [functools.partial(solve, jnp.asarray(model), ideal, name) for (ideal, _), name in pairs]
    return lambda: -np.array([backward_induction(x, 100)[0][:-1] for x in peers]), ours


def many(count):
    """Many problems of 3 states and 2 actions."""
    models, losses = dense(count, 3, 2)
    peers = [peer_of(*tables, 1.0) for tables in zip(models, losses, strict=True)]

    @jax.jit
    def solve(models, losses, rule, weight):
        def one(model, loss):
            return dfpd.solve(model, dfpd.ideal(loss=loss, rule=rule), weight=weight, horizon=200)

        plans = jax.vmap(one)(models, losses)
        return plans.value, plans.converged

    tables = jax.device_put((models, losses))
    ours = [functools.partial(solve, *tables, ideal.rule, w) for ideal, w in designs(losses[0])]
    return lambda: -np.array([backward_induction(x, 200)[0][:-1] for x in peers]), ours


# Each case takes the scale, and gives the peer's call and our two.
CASES = {
    "weights": lambda x: weights(round(1000 * x)),
    "weights-rules": lambda x: weights(round(1000 * x), result=lambda plans: plans.rule),
    "many": lambda x: many(round(10_000 * x)),
    "small-jit": lambda x: finite(*dense(round(3 * x), 2), 200, through=jax.jit),
    "small": lambda x: finite(*dense(round(3 * x), 2), 200),
    "sparse": lambda x: finite(*scattered(round(100_000 * x)), 100),
    "sparse-rules": lambda x: finite(
        *scattered(round(100_000 * x)), 100, result=lambda plan: plan.rule
    ),
    "sparse-stationary": lambda x: stationary(*scattered(round(100_000 * x))),
    "dense": lambda x: finite(*dense(round(1000 * x), 10), 100),
    "grid": lambda x: stationary(*grid(round(300 * x**0.5))),
}


def main():
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"from {list(CASES)}")
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "infinite horizon solution methods are disabled")
    print("| Case | quantecon, ms | MDP, ms | Ratio | FPD, ms | Ratio |\n" + "|---" * 6 + "|")
    for name in options.cases:
        peer, ours = CASES[name](options.scale)
        np.testing.assert_allclose(ours[0]()[0], peer(), rtol=0, atol=2e-6)
        theirs, *times = in_turns([peer, *ours])
        cells = " | ".join(f"{1000 * time:.4g} | {theirs / time:.2f}×" for time in times)
        print(f"| {name} | {1000 * theirs:.4g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
