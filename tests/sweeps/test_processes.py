"""Stores pass between real processes with different numbers of devices and hosts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests.sweeps import subjects


@contextlib.contextmanager
def running(*commands, status=0):
    """Runs processes beside a block and to their ends, each with a hash seed of its own."""
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("proxy")}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sweeps.processes", *map(str, command)],
            cwd=Path(__file__).parents[2],
            env=environment | {"PYTHONHASHSEED": "random", "OPENBLAS_NUM_THREADS": "1"},
        )
        for command in commands
    ]
    try:
        yield
        assert [process.wait(timeout=400) for process in processes] == [status] * len(commands)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run(command, status):
    with running(command, status=status):
        pass


def test_sigterm_saves_what_is_finished_and_stops(tmp_path, computed):
    run(("alone", tmp_path), status=-signal.SIGTERM)
    assert dfpd.open_sweep(tmp_path).finished.sum() == 12
    subjects.check(subjects.sweep(7, store=tmp_path), 7)
    assert sum(computed) == 42 - 12
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_stores_pass_from_three_devices_to_one_and_on_to_two_hosts(tmp_path, computed):
    """The second host comes to its first sweep late, and gets SIGTERM during its last."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with running(*(("host", tmp_path, port, number) for number in (0, 1))):
        expected = begin_on_three_devices_and_resume_on_one(tmp_path, computed)
        np.save(tmp_path / "cost.npy", expected)
        (tmp_path / "ready").touch()
    subjects.check(dfpd.open_sweep(tmp_path / "noise"), 2000)
    assert_allclose(dfpd.open_sweep(tmp_path / "store").value, expected, 1e-12)
    assert not (tmp_path / "unseen").exists()
    assert 0 < dfpd.open_sweep(tmp_path / "stopped").finished.mean() < 1
    subjects.check(subjects.sweep(20_000, store=tmp_path / "stopped"), 20_000)


def begin_on_three_devices_and_resume_on_one(tmp_path, computed):
    run(("devices", tmp_path), status=-signal.SIGKILL)
    assert len(list(tmp_path.glob("noise/runs/*.partial"))) == 1
    partial = dfpd.open_sweep(tmp_path / "noise")
    assert 0 < partial.finished.sum() < partial.finished.size

    expected = subjects.simulated(15)
    computed.clear()
    assert_allclose(subjects.simulated(13, store=tmp_path / "store"), expected[:, :13], 1e-12)
    assert computed == []
    slope = jax.jit(jax.value_and_grad(subjects.cost, 1), static_argnums=2)
    alone = slope(jax.random.key(0), 0.4, 13)
    assert_allclose(np.load(tmp_path / "slope.npy"), alone, 1e-10)
    return expected
