"""What the processes of test_processes.py do: `python -m tests.sweeps.processes ROLE ...`."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.sweeps import experiments, hosts, storing
from dfpd_jax.xla import executables
from dfpd_jax.xla.devices import local_mesh
from tests.sweeps import subjects

# Collectives on CPUs give up on a missing host after 30 seconds.
_LATE_SECONDS = 35


def devices(folder):
    """Works on three devices, and is killed if all goes well."""
    jax.config.update("jax_num_cpu_devices", 3)
    simulate(folder)
    die_while_saving(folder / "noise")


def die_while_saving(folder):
    """Begins a store, and dies half way through writing its second chunk."""
    write = storing._write

    def fatal(path, data):
        if any(path.parent.glob("*.npz")):
            write(path, data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, data)

    storing._write = fatal
    subjects.sweep(2000, store=folder)


def simulate(folder):
    """Simulates on all devices, and saves what it found."""
    key, built, build = jax.random.key(0), [], executables._build
    executables._build = lambda *args: built.append(build(*args)) or built[-1]
    with dfpd.all_devices():
        subjects.simulated(13, store=folder / "store")
        # The weight is on all devices, as it is after one step of a user's own descent.
        weight = jax.device_put(0.4, jax.NamedSharding(local_mesh(), jax.P()))
        slope = jax.jit(jax.value_and_grad(subjects.cost, 1), static_argnums=2)
        compiled = slope.lower(key, weight, 13).compile()
        assert "all-gather" in compiled.as_text() or "all-reduce" in compiled.as_text()
        np.save(folder / "slope.npy", compiled(key, weight))
    executable, _ = built[-1]
    assert len(executable.output_shardings["value"].device_set) == 3


def host(folder, port, number):
    """One of two hosts with two devices each. Only the first is given the real folder."""
    jax.config.update("jax_num_cpu_devices", 2)
    address, number = f"127.0.0.1:{port}", int(number)
    jax.distributed.initialize(
        address,
        2,
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    own = folder if number == 0 else folder / "unseen"
    hosts._ROUND_SECONDS = number  # The hosts then need different numbers of rounds.
    subjects.expected(1)  # JAX has its own time limit for the first use of a device.
    late = time.monotonic() + _LATE_SECONDS
    while number and (time.monotonic() < late or not (folder / "ready").exists()):
        time.sleep(0.2)
    subjects.check(subjects.sweep(2000, store=own / "noise"), 2000)
    subjects.check(subjects.sweep(2501, keep="means"), 2501)
    assert_allclose(
        subjects.simulated(15, store=own / "store"), np.load(folder / "cost.npy"), 1e-12
    )
    with pytest.raises(ValueError, match="were given different sweeps"):
        subjects.sweep(3 + number)
    with pytest.raises((ValueError, RuntimeError)[number], match="different value of keep"):
        subjects.sweep(3, store=own / "noise", keep="means")
    assert dfpd.sweep(jax.random.key(0), lambda key: 7, {}).value.item() == 7
    hosts._ROUND_SECONDS = 0
    if number:
        terminate_after(2)
    with pytest.raises((RuntimeError, SystemExit)[number], match="143"):
        subjects.sweep(20_000, store=own / "stopped")


def terminate_after(count):
    """Has this process sent SIGTERM after some chunks of a sweep, which saves none by the clock."""
    run = experiments.Experiment.run

    def interrupted(*args):
        for number, chunk in enumerate(run(*args)):
            if number == count:
                signal.raise_signal(signal.SIGTERM)
            yield chunk

    experiments.Experiment.run, storing._SAVE_SECONDS = interrupted, 1e6


def alone(folder):
    """Is told to stop after three chunks of four runs."""
    experiments._compile_to_fit = lambda trace, *_: (trace.compile(4)[0], 4)
    terminate_after(3)
    subjects.sweep(7, store=folder)


if __name__ == "__main__":
    gc.disable()  # Tracing makes many objects, and little garbage.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
