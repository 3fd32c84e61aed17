"""Times `dual_plan` beside layered NumPy, and a curious sweep beside a plain one and Numba's.

Run it with `python -m experiments.benchmarks.exploring`. All is in float64.
"""

import time

import jax
import numpy as np

import dfpd_jax as dfpd
from experiments.benchmarks import numba_sweep
from experiments.benchmarks.clock import in_turns
from experiments.benchmarks.sweep import GRID, build


def layered(pulls):
    """The most wins to expect of two arms. A layer's axes are wins, losses and the other's wins."""
    later = np.zeros((pulls + 1,) * 3)
    for t in reversed(range(pulls)):
        won, lost, others = np.ogrid[: t + 1, : t + 1, : t + 1]
        first, second = (
            (won + 1) / (won + lost + 2),
            (others + 1) / np.maximum(t - won - lost + 2, 1),
        )
        later = np.maximum(
            first * (1 + later[1:, :-1, :-1]) + (1 - first) * later[:-1, 1:, :-1],
            second * (1 + later[:-1, :-1, 1:]) + (1 - second) * later[:-1, :-1, :-1],
        )
    return later.item()


def dual(pulls):
    """One row of the first table."""
    ideal = dfpd.ideal(loss=dfpd.examples.bandit().ideal.loss)
    learner = dfpd.dirichlet(groups=[[0, 1], [0, 1]])

    def ours():
        return -dfpd.dual_plan(ideal, learner, horizon=pulls).value

    began = time.perf_counter()
    found, cold = float(ours()), time.perf_counter() - began
    np.testing.assert_allclose(found, layered(pulls), rtol=1e-13)
    mine, peer = in_turns([ours, lambda: layered(pulls)])
    return f"| {pulls} | {cold:.1f} | {mine:.3f} | {peer:.3f} | {peer / mine:.1f}× |"


def curious(name, seeds):
    """One row of the second table."""
    problem = build(name)
    tables = problem.true_model.values, problem.ideal.model, problem.ideal.rule

    def ours(curiosity):
        def experiment(key, weight, forgetting):
            learner = dfpd.dirichlet(forgetting=forgetting)
            agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight, curiosity=curiosity)
            return dfpd.evaluate(key, problem, agent, runs=1)

        grid = {"weight": GRID, "forgetting": GRID}
        results = dfpd.sweep(jax.random.key(0), experiment, grid, seeds=seeds, progress=False)
        return results.state_share.values

    def theirs():
        return numba_sweep.sweep(*map(np.asarray, tables), GRID, GRID, seeds=seeds, curiosity=2.0)

    a, b = ours(2.0), theirs()
    gap = (abs(a.mean(2) - b.mean(2)) / np.sqrt((a.var(2) + b.var(2)) / seeds)).max()
    plain, mine, peer = in_turns([lambda: ours(0.0), lambda: ours(2.0), theirs])
    cells = f"{plain:.2f} | {mine:.2f} | {mine / plain:.2f}× | {peer:.2f} | {peer / mine:.1f}×"
    return f"| {name} | {cells} | {gap:.1f} |"


def main():
    """Prints two Markdown tables, in seconds."""
    jax.config.update("jax_enable_x64", True)
    print("| Pulls | First call | Warm | NumPy | Ratio |\n" + "|---" * 5 + "|")
    for pulls in (60, 100):
        print(dual(pulls), flush=True)
    print("\n| Problem | Plain | Curious | Cost | Numba | Ratio | Largest gap, in errors |")
    print("|---" * 7 + "|")
    for name, seeds in (("thesis", 100), ("random:8x3:0", 20)):
        print(curious(name, seeds), flush=True)


if __name__ == "__main__":
    main()
