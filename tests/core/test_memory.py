"""A container's limit counts, on mock copies of Linux's files."""

import jax
import numpy as np
import psutil
import pytest

import dfpd_jax as dfpd
from dfpd_jax.core import memory
from dfpd_jax.sweeps import keeping

UNLIMITED = str(2**63 - 4096)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/\n", {"memory.max": "1000\n"}, 1000),
        ("0::/job/step\n", {"job/step/memory.max": "max\n", "job/memory.max": "2000\n"}, 2000),
        ("0::/job\n", {"job/memory.max": "max\n", "other/memory.max": "5\n"}, None),
        ("4:memory:/docker/a:b\n0::/\n", {"memory/memory.limit_in_bytes": "3000\n"}, 3000),
        ("5:cpu:/\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "4000\n"}, 4000),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": UNLIMITED}, None),
        (None, {}, None),
    ],
)
def test_the_lowest_limit_above_the_process_is_seen(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.host_memory(tmp_path) == (limit or psutil.virtual_memory().total)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator has its own memory.")
def test_work_beyond_the_limit_is_refused(monkeypatch):
    for module in (memory, keeping):
        monkeypatch.setattr(module, "host_memory", lambda: 1 << 29)
    monkeypatch.setattr(memory, "capacity", memory.capacity.__wrapped__)
    with pytest.raises(ValueError, match=r"there are 0\.5 GiB"):
        dfpd.solve(np.full((2, 2, 2), 0.5), dfpd.ideal(loss=np.ones((2, 2))), horizon=10**8)
    with pytest.raises(ValueError, match=r"the limit is 0\.5"):
        dfpd.sweep(jax.random.key(0), lambda key: 1.0, {}, seeds=10**8)
