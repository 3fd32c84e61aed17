"""Times reading a log of a million rows from a CSV file and fitting it, in a fresh process.

Run it with `python -m experiments.benchmarks.logs`. The total includes imports and compilation.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS = 1_000_000
ACTIONS = 4
SUCCESSORS = 5
# The states, the number of different systems that take turns, and the possible next states.
CASES = (5, 1, "all"), (5, 200, "all"), (3000, 1, "seen"), (3000, 4, "seen"), (3000, 4, "all")


def write_log(path, states, regimes):
    """Simulates random actions on a ring whose probabilities are drawn anew for each regime."""
    rng, state = np.random.default_rng(0), 0
    with path.open("w", encoding="utf-8") as file:
        file.write("state,action,next_state\n")
        jumps = rng.permutation(states)[:SUCCESSORS].tolist()
        for _ in range(regimes):
            sums = rng.dirichlet(np.ones(SUCCESSORS), (states, ACTIONS)).cumsum(-1)[..., :-1]
            actions = rng.integers(ACTIONS, size=ROWS // regimes).tolist()
            for action, chance in zip(actions, rng.random(len(actions)), strict=True):
                reached = (state + jumps[sums[state, action].searchsorted(chance)]) % states
                file.write(f"level {state},move {action},level {reached}\n")
                state = reached


def measure(path, successors):
    """Prints the cells that a fresh process can measure."""
    import dfpd_jax as dfpd

    start = time.perf_counter()
    log = dfpd.read_log(path)
    read = time.perf_counter()
    fit = dfpd.fit_log(log, successors=successors)
    fitted = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{fit.forgetting:.7f} | {fit.prior:.3g} | {peak:.1f} GiB | {read - start:.1f} s |",
        f"{fitted - read:.1f} s",
    )


def main():
    """Prints a Markdown table."""
    print("| States | Regimes | Successors | Forgetting | Prior | Memory | Read | Fit | Total |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for states, regimes, successors in CASES:
            path = Path(folder, f"{states}-{regimes}.csv")
            if not path.exists():
                write_log(path, states, regimes)
            start = time.perf_counter()
            command = sys.executable, "-m", __spec__.name, path, successors
            cells = subprocess.check_output(command, text=True).strip()
            total = time.perf_counter() - start
            print(f"| {states} | {regimes} | {successors} | {cells} | {total:.1f} s |", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
