"""Reusing compiled code without ever reusing a stale trace."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from dfpd_jax.core.devices import unplaced
from dfpd_jax.core.records import is_traced
from dfpd_jax.core.tracing import CALLS, hoist, is_numeric, select_leaves

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def fingerprint(jaxpr: Any) -> Hashable:
    """Equal for two traces that compute the same thing from the same constants and arguments.

    A call of a jitted function is compared by the identity of its trace, which keeps this cheap.
    """
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, _contents(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    def operation(equation: Any) -> Hashable:
        params, call = equation.params, equation.primitive.name
        if call != "jit":
            chosen = [CALLS[call]] if call in CALLS else params
            params = {key: _setting(params[key]) for key in chosen}
        return (
            equation.primitive,
            *params.items(),
            *map(name, (*equation.invars, *equation.outvars)),
        )

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(operation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _setting(x: Any) -> Hashable:
    if hasattr(x, "eqns"):
        return fingerprint(getattr(x, "jaxpr", x)), *map(_contents, getattr(x, "consts", ()))
    return tuple(map(_setting, x)) if type(x) is tuple else x


def identify(jaxpr: Any) -> Hashable:
    """The `fingerprint`, and what the NumPy arrays that jitted functions capture hold now.

    A trace holds such an array itself and not a copy, so it changes when its owner writes to it.
    """
    captured: dict[int, Any] = {}

    def visit(x: Any) -> None:
        if isinstance(x, tuple):
            for part in x:
                visit(part)
        elif hasattr(x, "eqns") and id(x) not in captured:
            captured[id(x)] = getattr(x, "consts", ())
            for equation in x.eqns:
                visit(tuple(equation.params.values()))

    visit(tuple(tuple(equation.params.values()) for equation in jaxpr.eqns))
    arrays = (x for found in captured.values() for x in found if not isinstance(x, jax.Array))
    return fingerprint(jaxpr), *map(_contents, arrays)


def digest(tree: Any) -> tuple[str, set[str]]:
    """A fingerprint of nested traces and arrays that is the same in every process.

    Unlike `fingerprint` it looks inside jitted functions, and at all constants there. It cannot see
    into a Python function, so it also gives the names of all operations, which show a callback.
    """
    operations: set[str] = set()

    @functools.cache
    def trace(jaxpr: Any) -> str:
        return hashlib.sha256(spell(_setting(jaxpr)).encode()).hexdigest()

    def spell(x: Any) -> str:
        if isinstance(x, tuple | list):
            return f"({','.join(map(spell, x))})"
        if isinstance(x, set | frozenset):
            return spell(sorted(map(spell, x)))
        if isinstance(x, jax.Array | np.ndarray):
            return spell((jax.typeof(x), _contents(x)))
        if isinstance(x, Primitive):
            operations.add(x.name)
        if hasattr(x, "eqns"):
            return trace(x)
        return (
            type(x).__name__
            if callable(x) and not isinstance(x, type)
            else _ADDRESS.sub("", repr(x))
        )

    return hashlib.sha256(spell(tree).encode()).hexdigest(), operations


def _contents(x: Any) -> bytes:
    typed_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return hashlib.sha256(np.asarray(jax.random.key_data(x) if typed_key else x).tobytes()).digest()


@dataclasses.dataclass(frozen=True)
class KeyedCall:
    """A function of arrays, which `jax.jit` takes to be the same as any with the same `key`."""

    key: Hashable
    function: Callable[[list[Any]], Any] = dataclasses.field(compare=False)


class _Snapshot:
    """A trace with its constants. It equals no other once one of those has been written to.

    What `jax.jit` remembers under it holds the same arrays, and so has changed as well.
    """

    def __init__(self, jaxpr: Any, constants: list[Any]) -> None:
        self._read = lambda: (identify(jaxpr), *map(_contents, constants))
        self._first = self._read()

    def __hash__(self) -> int:
        return hash(self._first)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Snapshot)
            and self._first == other._first == self._read() == other._read()
        )


@jax.jit(static_argnums=0)
def _jitted(call: KeyedCall, numbers: list[Any]) -> Any:
    return call.function(list(map(unplaced, numbers)))


def jit_objects(probe: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `jax.jit` for a `function(*args, **static)` whose arguments may be users' objects.

    Those need not be pytrees, and their methods may read attributes or globals that have changed.
    So `probe(*args)`, a cheap function that calls the same methods, is traced at every such call,
    and compiled code is reused only if that trace is the same. It returns arrays, and a hashable
    summary of whatever else matters.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **static: Any) -> Any:
            numbers, rebuild = select_leaves(args, is_numeric)
            structure = jax.tree.structure(args)
            key: list[Hashable] = [function, structure, *static.items()]

            def arrays(numbers: list[Any]) -> Any:
                results, summary = probe(*rebuild(numbers))
                key.extend([jax.tree.structure(results), summary])
                return results

            if len(numbers) < len(jax.tree.leaves(args)) or _has_foreign_class(structure):
                _, constants, jaxpr = hoist(arrays, numbers)
                if is_traced(constants):
                    return function(*args, **static)
                key.append(_Snapshot(jaxpr, constants))
            return _jitted(
                KeyedCall(tuple(key), lambda numbers: function(*rebuild(numbers), **static)),
                numbers,
            )

        return call

    return decorate


@functools.lru_cache(256)
def _has_foreign_class(structure: Any) -> bool:
    kind, _ = structure.node_data() or (tuple, None)
    foreign = kind.__module__.partition(".")[0] not in ("builtins", "dfpd_jax")
    return foreign or any(map(_has_foreign_class, structure.children()))
