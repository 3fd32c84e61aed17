"""Compiling a user's function over a batch, and running batches on all cores."""

import collections
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import CompilerOptions, Lowered
from jax.typing import ArrayLike

from dfpd_jax.aliases import Index, PyTree
from dfpd_jax.xla.caching import digest, identify, remembered, trace_afresh
from dfpd_jax.xla.devices import runs_mesh, vmap_over
from dfpd_jax.xla.tracing import depends, everywhere, is_key

type Executable = Callable[..., PyTree]
"""Compiled code, from arguments with a first axis for the batch to results with one."""

_BATCHED_LAPACK = re.compile(r'@lapack.*num_batch_dims = "[1-9]')


class Batched:
    """A function of one instance, traced now, that can be compiled for batches of any size.

    Attributes:
        constants: The arrays that it closes over.
        results: The shapes of one instance's results.
    """

    def __init__(self, function: Callable[..., PyTree], *example: PyTree) -> None:
        """Traces `function` on one instance's arguments."""
        trace = trace_afresh(function, *example)
        self._replay, self.constants, self.results, self._jaxpr, _ = trace
        self._example = example
        self._identity = identify(trace), jax.tree.structure((example, self.results))

    def __call__(self, *args: PyTree) -> PyTree:
        """The function for one instance, which may be traced."""
        return self._replay(self.constants, *args)

    def reached(self) -> list[bool]:
        """Which results depend on the first argument, which is one array."""
        calls = (x for x in everywhere(self._jaxpr.eqns) if x.primitive.name == "io_callback")
        if any(x.outvars for x in calls):  # Python may hand back anything that it has seen.
            return [True] * len(self._jaxpr.outvars)
        return depends(self._jaxpr, [i == 0 for i in range(len(self._jaxpr.invars))])

    def simulates(self) -> bool:
        """Whether the function has a loop that is given a random key."""
        loops = (x for x in everywhere(self._jaxpr.eqns) if x.primitive.name in ("scan", "while"))
        return any(is_key(var.aval) for loop in loops for var in loop.invars)

    def digest(self) -> tuple[str, set[str]]:
        """A fingerprint that is the same in every process, and the names of all operations."""
        return digest((self._jaxpr, self.constants, jax.threefry_partitionable.value))

    def compile(
        self, size: int, mesh: Mesh | None = None, *, busy: bool = False
    ) -> tuple[Executable, int]:
        """The function over a first axis of `size`, and the bytes that a call needs on a device.

        The devices of a `mesh` each take an equal part of the batch. `busy` says that the cores
        will each have a batch, even if it is a batch of one.
        """
        busy = busy or size > (mesh.size if mesh else 1)
        place = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        constants = jax.device_put(self.constants, place)

        def batch(x: ArrayLike) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *np.shape(x)), jax.typeof(x).dtype)

        def by_text() -> tuple[Executable, int]:
            batched = vmap_over(mesh, self._replay, (None, *(0 for _ in self._example)))
            batched = self._alone if size == 1 and mesh is None else batched
            traced = jax.jit(batched).trace(constants, *jax.tree.map(batch, self._example))
            lowered = traced.lower()
            text = lowered.as_text()
            build = functools.partial(_build, lowered, text, _compiler_options(busy=busy))
            if "callback" in text:  # The text does not show which Python function is called.
                return build()
            # Nor does it show which arguments are read, since the others are left out of it.
            _, read = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
            short = hashlib.sha256(text.encode()).digest()
            return remembered((short, tuple(read), self._identity[1], device, busy), build)

        # Lowering a simulator takes as long as a small sweep, so the identity is tried first. It
        # can differ between equal traces, since it compares inner functions as objects.
        device = mesh or jax.config.values["jax_default_device"]
        executable, needed = remembered((self._identity, size, device, busy), by_text)
        return functools.partial(executable, constants), needed

    def _alone(self, constants: list[Array], *batch: PyTree) -> PyTree:
        """A batch of one. Under `vmap` every branch would be taken, and every loop masked."""
        results = self._replay(constants, *rows_of(batch, 0))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], results)


def _compiler_options(*, busy: bool) -> CompilerOptions:
    """Asks a CPU for its widest vectors, and for no second thread where the batches fill the cores.

    Handing half of a small kernel to a core that is busy takes many times as long as the kernel.
    """
    if jax.default_backend() != "cpu":
        return {}
    busy = busy and runs_mesh.value is None
    single = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if busy else {}
    return {"xla_cpu_prefer_vector_width": 512} | single


def _build(lowered: Lowered, text: str, options: CompilerOptions) -> tuple[Executable, int]:
    """The executable, and the bytes that a call needs on a device."""
    executable = lowered.compile(options)
    memory = executable.memory_analysis()
    assert memory is not None
    needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return _in_turn(executable) if _BATCHED_LAPACK.search(text) else executable, needed


def _in_turn(executable: Executable) -> Executable:
    """Batched LAPACK calls wait for XLA's threads, so several at once can wait for ever."""
    turn = threading.Lock()

    def call(*args: PyTree) -> PyTree:
        with turn:
            return jax.block_until_ready(executable(*args))

    return call


def worker_count(mesh: Mesh | None = None) -> int:
    """How many batches to run at once. One call on a CPU device makes little use of a second core.

    Devices that wait for each other, as under `all_devices`, must get one batch at a time.
    """
    if jax.default_backend() != "cpu" or runs_mesh.value is not None:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return -(-(cores or 1) // (mesh.size if mesh else 1))


def run_all(
    executable: Executable, batches: Iterable[Sequence[PyTree]], mesh: Mesh | None = None
) -> Iterator[PyTree]:
    """Runs `executable(*batch)` on all cores, and yields NumPy results in order.

    Only a few batches are in flight, so memory stays bounded and an interruption is prompt.
    """
    workers, x64 = worker_count(mesh), jax.config.values["jax_enable_x64"]

    def run(batch: Sequence[PyTree]) -> PyTree:
        with jax.enable_x64(x64):  # A caller's `with jax.enable_x64()` holds for its thread alone.
            return jax.device_get(executable(*batch))

    with ThreadPoolExecutor(workers) as pool:
        pending: collections.deque[Future[PyTree]] = collections.deque()
        try:
            for batch in batches:
                pending.append(pool.submit(run, batch))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def run_rows(executable: Executable, size: int, *args: PyTree) -> PyTree:
    """Maps a function that was compiled for batches of `size` over any number of rows."""
    count = len(jax.tree.leaves(args)[0])
    rows = np.resize(np.arange(count), (-(-count // size), size))
    parts = run_all(executable, (rows_of(args, part) for part in rows))
    return jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)


def rows_of(tree: PyTree, rows: Index | slice | list[int] | np.integer) -> PyTree:
    """Indexes the first axis of each leaf."""
    return jax.tree.map(lambda x: x[rows], tree)
