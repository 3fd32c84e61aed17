"""Writes the example problems beside this script: `python examples/write_problems.py`."""

import shutil
from pathlib import Path

import numpy as np
import scipy.io

from dfpd_jax.examples.logged import PUMP


def write_forest(path: Path) -> None:
    """An MDP with rewards, laid out as Python's MDP toolbox does: P[action, state, next_state]."""
    wait = [[0.1, 0.9, 0.0], [0.1, 0.0, 0.9], [0.1, 0.0, 0.9]]
    cut = [[1.0, 0.0, 0.0]] * 3
    np.savez(
        path,
        P=[wait, cut],
        R=[[0.0, 0.0], [0.0, 1.0], [4.0, 2.0]],
        axes="action state next_state",
        state_names=["young", "grown", "old"],
        action_names=["wait", "cut"],
        steps=100,
    )


def write_machine(path: Path) -> None:
    """An FPD task, laid out as in the papers: m(next_state, action, state), ri(action, state)."""
    run = [[0.8, 0.15, 0.04, 0.01], [0, 0.7, 0.25, 0.05], [0, 0, 0.6, 0.4], [0, 0, 0, 1]]
    service = [[0.95, 0.05, 0, 0], [0.6, 0.35, 0.05, 0], [0.1, 0.5, 0.3, 0.1], [0, 0, 0.3, 0.7]]
    replace = [[0.95, 0.05, 0, 0]] * 4
    variables = {
        "m": np.transpose([run, service, replace], (2, 0, 1)),
        "mi": np.tile(np.reshape([0.8, 0.15, 0.04, 0.01], (4, 1, 1)), (1, 3, 4)),
        "ri": np.tile([[0.85], [0.13], [0.02]], (1, 4)),
        "axes": "next_state action state",
        "state_names": np.array(["good", "worn", "failing", "broken"], object),
        "action_names": np.array(["run", "service", "replace"], object),
        "start": 1.0,
        "steps": 100.0,
    }
    scipy.io.savemat(path, variables)


if __name__ == "__main__":
    write_forest(Path(__file__).with_name("forest.npz"))
    write_machine(Path(__file__).with_name("machine.mat"))
    shutil.copyfile(PUMP, Path(__file__).with_name(PUMP.name))
