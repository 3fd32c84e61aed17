"""The one cache of compiled code, and the keys that keep it from serving a stale trace.

`jax.jit` knows a function by its identity, and so misses a global that a notebook has changed.
Here a user's code is traced at every call, which is cheap, and compiled code is `remembered` under
what that trace computes. `bind_objects` keeps jitted functions there, and `executables.Batched`
keeps executables.
"""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.devices import unplaced
from dfpd_jax.xla.primitives import Atom
from dfpd_jax.xla.tracing import (
    CALLS,
    Trace,
    bodies,
    is_key,
    is_numeric,
    is_partitionable,
    is_ref,
    is_traced,
    moment,
    select_leaves,
    trace_of,
)

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# The calls that are told apart by their bodies alone, since their rules are Python functions.
_BODIES = CALLS | {"custom_vmap_call": "call"}
# The functions in these folders read nothing that changes.
_LIBRARIES = Path(__file__).parents[1], Path(jax.__file__).parent, Path(optax.__file__).parent
# JAX keeps about a megabyte of traces for each moment, until its caches are cleared.
_MOMENTS_KEPT = 512
_moments = itertools.count(1)
_ENTRIES_KEPT = 256


def remembered[T](key: Hashable, make: Callable[[], T]) -> T:
    """What was made for an equal `key`, or else `make()`. The longest unused entry is let go."""
    entry = _entry(key)
    if not entry:
        entry.append(make())
    return entry[0]


@functools.lru_cache(_ENTRIES_KEPT)
def _entry(key: Hashable) -> list[Any]:
    return []


type Probe = Callable[..., tuple[PyTree, Hashable]]


def trace_afresh(function: Callable[..., PyTree], *args: PyTree) -> Trace:
    """A trace with every value that `function` reads as it is now.

    JAX remembers the trace of a function that is jitted, or is the body of a loop or a branch, and
    misses a change to a global that it reads. If a user's function is in such a place, everything
    is traced again at a new moment, for which JAX remembers nothing.
    """
    with moment(None):
        trace = trace_of(function, *args)
    # What `_jitted` holds has been checked already.
    inner = bodies(trace.jaxpr.eqns, skip=lambda body: body.debug_info.func_filename == __file__)
    if all(_is_library(body.debug_info.func_filename) for body in inner):
        return trace
    now = next(_moments)
    if now % _MOMENTS_KEPT == 0:
        jax.clear_caches()
    with moment(now):
        return trace_of(function, *args)


@functools.cache
def _is_library(file: str | None) -> bool:
    return any(map(Path(file or "").is_relative_to, _LIBRARIES))


def fingerprint(jaxpr: Jaxpr, *, deep: bool = False) -> Hashable:
    """Equal for two traces that compute the same thing from the same constants and arguments.

    Unless `deep`, a jitted function is compared by the identity of its trace, which is cheap.
    """
    numbers: dict[Var, int] = {}

    def name(var: Atom) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, _contents(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    def operation(equation: JaxprEqn) -> Hashable:
        params, call = equation.params, equation.primitive.name
        if deep or call != "jit":
            chosen = [_BODIES[call]] if call in _BODIES else params
            params = {key: _setting(params[key], deep) for key in chosen}
        return (
            equation.primitive,
            *params.items(),
            *["older stream"] * (not is_partitionable(equation.ctx)),
            *map(name, (*equation.invars, *equation.outvars)),
        )

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(operation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _setting(x: object, deep: bool = False) -> Hashable:
    if isinstance(x, Jaxpr | ClosedJaxpr):
        constants = map(_contents, getattr(x, "consts", ()))
        return fingerprint(getattr(x, "jaxpr", x), deep=deep), *constants
    return tuple(_setting(part, deep) for part in x) if isinstance(x, tuple) else x


def identify(trace: Trace) -> Hashable:
    """The `fingerprint`, and what the NumPy arrays that jitted functions capture hold now.

    A trace holds such an array itself and not a copy, so it changes when its owner writes to it.
    """
    captured: dict[int, Sequence[ArrayLike]] = {}

    def visit(x: object) -> None:
        if isinstance(x, tuple):
            for part in x:
                visit(part)
        elif isinstance(x, Jaxpr | ClosedJaxpr) and id(x) not in captured:
            captured[id(x)] = getattr(x, "consts", ())
            for equation in x.eqns:
                visit(tuple(equation.params.values()))

    visit(tuple(tuple(equation.params.values()) for equation in trace.jaxpr.eqns))
    arrays = (x for found in captured.values() for x in found if not isinstance(x, jax.Array))
    return fingerprint(trace.jaxpr, deep=trace.moment is not None), *map(_contents, arrays)


def digest(tree: object) -> tuple[str, set[str]]:
    """A fingerprint of nested traces and arrays that is the same in every process.

    Unlike `fingerprint` it looks inside jitted functions, and at all constants there. It cannot see
    into a Python function, so it also gives the names of all operations, which show a callback.
    """
    operations: set[str] = set()

    @functools.cache
    def trace(jaxpr: Jaxpr) -> str:
        return hashlib.sha256(spell(_setting(jaxpr)).encode()).hexdigest()

    def spell(x: object) -> str:
        if isinstance(x, tuple | list):
            return f"({','.join(map(spell, x))})"
        if isinstance(x, set | frozenset):
            return spell(sorted(map(spell, x)))
        if isinstance(x, jax.Array | np.ndarray):
            return spell((jax.typeof(x), _contents(x)))
        if isinstance(x, Primitive):
            operations.add(x.name)
        if isinstance(x, Jaxpr | ClosedJaxpr):
            return trace(x)
        return (
            type(x).__name__
            if callable(x) and not isinstance(x, type)
            else _ADDRESS.sub("", repr(x))
        )

    return hashlib.sha256(spell(tree).encode()).hexdigest(), operations


def _contents(x: ArrayLike) -> bytes:
    return hashlib.sha256(np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()).digest()


@dataclasses.dataclass(frozen=True)
class KeyedCall:
    """A function of arrays, which `jax.jit` takes to be the same as any with the same `key`."""

    key: Hashable
    function: Callable[..., PyTree] = dataclasses.field(compare=False)


class _Snapshot:
    """A trace with its constants. It equals no other once one of those has been written to.

    What `jax.jit` remembers under it holds the same arrays, and so has changed as well.
    """

    def __init__(self, trace: Trace) -> None:
        self._read = lambda: (identify(trace), *map(_contents, trace.constants))
        self._first = self._read()

    def __hash__(self) -> int:
        return hash(self._first)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Snapshot)
            and self._first == other._first == self._read() == other._read()
        )


def _new_jit() -> Callable[..., PyTree]:
    """A jitted function of its own, whose traces and code JAX frees along with it."""

    def _jitted(call: KeyedCall, numbers: list[Array], *arrays: PyTree) -> PyTree:
        return call.function(list(map(unplaced, numbers)), *arrays)

    return jax.jit(_jitted, static_argnums=0)


def bind_objects[R](
    probe: Probe, function: Callable[..., R], /, *objects: object, **static: Hashable
) -> Callable[..., R]:
    """Compiles `function(*objects, *arrays, **static)` as a function of the arrays.

    The objects may be a user's. They need not be pytrees, and their methods may read attributes or
    globals that have changed. So `probe(*objects)`, a cheap function that calls the same methods,
    is traced now, and compiled code is reused only if that trace is the same. It returns arrays,
    and a hashable summary of whatever else matters.
    """
    numbers, rebuild = select_leaves(objects, is_numeric)
    structure = jax.tree.structure(objects)
    key: dict[str, Hashable] = {"call": (function, structure, *static.items())}
    now = None

    def probed(numbers: list[Array]) -> PyTree:
        results, summary = probe(*rebuild(numbers))
        key["summary"] = jax.tree.structure(results), summary
        return results

    def run(numbers: list[Array], *arrays: PyTree) -> R:
        with moment(now):
            return function(*rebuild(numbers), *arrays, **static)

    if len(numbers) < len(jax.tree.leaves(objects)) or _has_foreign_class(structure):
        trace = trace_afresh(probed, numbers)
        now = trace.moment
        # Compiled code would keep a ref itself, and so could not serve an equal one.
        if is_traced(trace.constants) or any(map(is_ref, trace.jaxpr.constvars)):
            return functools.partial(jax.jit(run), numbers)
        key["trace"] = _Snapshot(trace)
    # Each call brings its own function to trace, since an earlier call's objects may have changed.
    jitted, call = remembered(tuple(key.values()), _new_jit), KeyedCall(None, run)

    def compiled(*arrays: PyTree) -> R:
        with moment(None):
            return jitted(call, numbers, *arrays)

    return compiled


def jit_objects[R](probe: Probe) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Like `jax.jit` for a `function(*objects, **static)`, through `bind_objects` at each call."""

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        @functools.wraps(function)
        def call(*objects: object, **static: Hashable) -> R:
            return bind_objects(probe, function, *objects, **static)()

        return call

    return decorate


@functools.lru_cache(256)
def _has_foreign_class(structure: PyTreeDef) -> bool:
    kind, _ = structure.node_data() or (tuple, None)
    foreign = kind.__module__.partition(".")[0] not in ("builtins", "dfpd_jax")
    return foreign or any(map(_has_foreign_class, structure.children()))
