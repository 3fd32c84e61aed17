"""What tuning while acting gains on `switching`, against the best fixed forgetting factor.

Run it with `python -m experiments.online_tuning`. Every difference is paired, over fresh seeds.
"""

import jax
import numpy as np

import dfpd_jax as dfpd

FACTORS = 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 1.0


def main():
    """Prints a Markdown table."""
    jax.config.update("jax_enable_x64", True)
    problem, (sweep_key, fresh_key) = dfpd.examples.switching(), jax.random.split(jax.random.key(0))
    mixture = dfpd.mixture(dfpd.dirichlet(prior=0.3, forgetting=x) for x in FACTORS)

    def fixed(weight, forgetting):
        learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
        return dfpd.adaptive_agent(problem.ideal, learner, weight=weight)

    def experiment(key, **factors):
        return dfpd.evaluate(key, problem, fixed(**factors), runs=1).state_share[2]

    grid = {"weight": [0.01, 0.1, 0.4, 1.0], "forgetting": np.arange(30, 101, 2) / 100}
    shares = dfpd.sweep(sweep_key, experiment, grid, seeds=500, progress=False).value.mean("seed")
    print("| w | Agent | Share of s3 | Difference from the first |\n" + "|---" * 4 + "|")
    for weight in grid["weight"]:
        best = float(shares.sel(weight=weight).idxmax())
        agents = {
            f"the best fixed λ, {best}": fixed(weight, best),
            "estimated λ": dfpd.adaptive_agent(problem.ideal, mixture, weight=weight),
        }
        if weight in (0.4, 1.0):
            agents["the best fixed λ, self-tuning from w"] = dfpd.self_tuning(fixed(weight, best))
        if weight == 1:
            agents["estimated λ, and w = λ"] = dfpd.adaptive_agent(
                problem.ideal, mixture, weight=lambda belief: belief.forgetting
            )
        table = dfpd.compare(
            fresh_key,
            problem,
            agents,
            measure=lambda score: score.state_share[2],
            runs=2000,
            progress=False,
        )
        for name, row in table.iterrows():
            paired = f"{row.difference:+.3f} ± {row.difference_error:.3f}" if row.difference else ""
            print(
                f"| {weight} | {name} | {row['mean']:.3f} ± {row.error:.3f} | {paired} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
