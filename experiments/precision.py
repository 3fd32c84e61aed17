"""How far float32 moves an adaptive agent's score, through actions that tie sooner.

Run it with `python -m experiments.precision`. Both precisions draw the same random numbers.
"""

import jax

import dfpd_jax as dfpd

GRID = {"weight": [0.0001, 0.4, 1.0], "forgetting": [0.001, 0.1, 0.5, 0.9]}
SEEDS = 2000


def shares(x64):
    """The share of the third state of `switching`, by cell and seed."""
    with jax.enable_x64(x64):
        problem = dfpd.examples.switching()

        def experiment(key, weight, forgetting):
            learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
            agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
            return dfpd.evaluate(key, problem, agent, runs=1).state_share[2]

        return dfpd.sweep(jax.random.key(0), experiment, GRID, seeds=SEEDS).value


def main():
    """Prints a Markdown table of float32 less float64, with paired errors."""
    double = shares(True)
    moved = shares(False).values - double
    means, errors = moved.mean("seed").values, moved.std("seed", ddof=1).values / SEEDS**0.5
    print("| w |", " | ".join(f"λ = {x}" for x in GRID["forgetting"]), "|\n" + "|---" * 5 + "|")
    for weight, *row in zip(GRID["weight"], means, errors, strict=True):
        cells = (f"{mean:+.3f} ± {error:.3f}" for mean, error in zip(*row, strict=True))
        print(f"| {weight} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
