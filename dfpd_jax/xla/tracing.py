"""Helpers for taking traced functions apart."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.choices import MARKS
from dfpd_jax.xla.primitives import Atom, type_of
from dfpd_jax.xla.totals import across, gathered

# Primitives that only call another jaxpr, also under `vmap`, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}

# JAX reuses a trace only under the value that this had when the trace was made.
moment = jax.make_user_context(None)


def called(equation: JaxprEqn) -> ClosedJaxpr:
    """The closed jaxpr that one of the `CALLS` calls."""
    jaxpr = equation.params[CALLS[equation.primitive.name]]
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, ())


class _Context(Protocol):
    """The settings under which an equation was traced."""

    @property
    def manager(self) -> AbstractContextManager[None]: ...


@functools.lru_cache(64)
def is_partitionable(context: _Context) -> bool:
    """The setting in an equation's context that changes its random numbers."""
    with context.manager:
        return jax.threefry_partitionable.value


def bodies(
    operations: Iterable[JaxprEqn], skip: Callable[[Jaxpr], bool] = lambda _: False
) -> Iterator[Jaxpr]:
    """Each jaxpr within `operations`, once, but for those to `skip` and all that is within them."""
    seen, waiting = set(), [operations]
    while waiting:
        for equation in waiting.pop():
            for body in jaxprs_in_params(equation.params):
                if body not in seen and not skip(body):
                    seen.add(body)
                    waiting.append(body.eqns)
                    yield body


def everywhere(operations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The `operations`, and all that are within them."""
    return itertools.chain(operations, *(body.eqns for body in bodies(operations)))


def writes(code: Jaxpr | JaxprEqn) -> bool:
    """Whether a trace or an operation may write to a ref that it is given."""
    return any(type(x).__name__ in ("WriteEffect", "AccumEffect") for x in code.effects)


def is_ref(var: Atom) -> bool:
    """Whether a variable stands for a ref."""
    return isinstance(var.aval, jax.ref.AbstractRef)


class Trace(NamedTuple):
    """A traced function, with every array that it closes over turned into an argument.

    Attributes:
        replay: The function, of `(constants, *args)`.
        constants: Those arrays. A ref gives the array that it holds now.
        shapes: Those of its results.
        jaxpr: Its operations.
        moment: The value of `moment` when it was traced.
    """

    replay: Callable[..., PyTree]
    constants: list[Array]
    shapes: PyTree
    jaxpr: Jaxpr
    moment: int | None


def trace_of(function: Callable[..., PyTree], *args: PyTree) -> Trace:
    """Traces `function(*args)`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)
    refs = [isinstance(x, jax.Ref) for x in closed.consts]
    if any(refs) and writes(jaxpr):
        raise ValueError(
            "Runs go side by side, so they cannot write to a ref that was made outside them. "
            "Return the value instead, or keep it in the agent's memory."
        )

    def replay(constants: Sequence[Array], *args: PyTree) -> PyTree:
        given = [jax.new_ref(x) if ref else x for x, ref in zip(constants, refs, strict=True)]
        return jax.tree.unflatten(
            structure, jax.core.eval_jaxpr(jaxpr, given, *jax.tree.leaves(args))
        )

    constants = [x[...] if isinstance(x, jax.Ref) else x for x in closed.consts]
    return Trace(replay, constants, shapes, jaxpr, moment.value)


def hoist[R](function: Callable[..., R], *args: PyTree) -> tuple[Callable[..., R], list[Array], R]:
    """The `replay`, the `constants` and the `shapes` of the `Trace` of `function(*args)`."""
    return trace_of(function, *args)[:3]


class Hoisted:
    """The `arrays` that several functions close over, each listed once."""

    def __init__(self) -> None:
        """Starts with none."""
        self.arrays: list[Array] = []

    def hoist[R](self, function: Callable[..., R], *args: PyTree) -> Callable[..., R]:
        """`function`, with a first argument that stands for the `arrays`, and any added later."""
        replay, constants, _ = hoist(function, *args)
        known = {id(x): i for i, x in enumerate(self.arrays)}
        self.arrays += [x for x in constants if id(x) not in known]
        places = {id(x): i for i, x in enumerate(self.arrays)}
        own = [places[id(x)] for x in constants]
        return lambda arrays, *args: replay([arrays[i] for i in own], *args)


def depends(jaxpr: Jaxpr, marked: Sequence[bool]) -> list[bool]:
    """Which results of a jaxpr may depend on the inputs that are `marked`."""
    reached: set[Atom] = {var for var, flag in zip(jaxpr.invars, marked, strict=True) if flag}

    def read(variables: Iterable[Atom]) -> list[bool]:
        return [not isinstance(var, Literal) and var in reached for var in variables]

    for equation in jaxpr.eqns:
        flags = read(equation.invars)
        if writes(equation) and any(flags):  # What it is given may come out of its refs later.
            reached.update(filter(is_ref, equation.invars))
            flags = [True] * len(equation.outvars)
        elif equation.primitive in (across, gathered):  # All members of a batch share its result.
            flags = [False]
        elif equation.primitive in MARKS:
            flags = flags[:1]
        elif equation.primitive.name in CALLS:
            flags = depends(called(equation).jaxpr, flags)
        elif equation.primitive.name == "cond" and not flags[0]:
            ways = (depends(branch.jaxpr, flags[1:]) for branch in equation.params["branches"])
            flags = [any(marks) for marks in zip(*ways, strict=True)]
        elif equation.primitive.name == "scan" and any(flags):
            flags = settled(equation.params["jaxpr"], flags, carried(equation))[1]
        else:
            flags = [any(flags)] * len(equation.outvars)
        reached.update(var for var, flag in zip(equation.outvars, flags, strict=True) if flag)
    return read(jaxpr.outvars)


def carried(scan: JaxprEqn) -> slice:
    """Which of a scan's inputs are its carry."""
    body = scan.params["jaxpr"].jaxpr

    # Only scanned arrays gain an axis. The parameters that count them differ between JAX releases.
    def unscanned(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(outer, inner, strict=True))

    end = unscanned(scan.invars, body.invars)
    return slice(end - unscanned(scan.outvars, body.outvars), end)


def settled(
    body: ClosedJaxpr, marked: Sequence[bool], carry: slice
) -> tuple[list[bool], list[bool]]:
    """Which inputs and results of a loop's body are marked, once that has spread by the `carry`."""
    flags = list(marked)
    while True:
        results = depends(body.jaxpr, flags)
        grown = [a or b for a, b in zip(flags[carry], results, strict=False)]
        if grown == flags[carry]:
            return flags, grown + results[len(grown) :]
        flags[carry] = grown


def unfolded[T](tree: T) -> T:
    """Hides constants from XLA, which would spend many seconds evaluating on a large table."""
    return jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if x.size > 4096 else x, tree)


def is_numeric(x: object) -> bool:
    """Whether JAX can take `x` as an array."""
    return isinstance(x, jax.Array | np.ndarray | np.number | np.bool_ | int | float)


def chosen[T](items: Iterable[T], flags: Iterable[int]) -> list[T]:
    """Those that are flagged."""
    return list(itertools.compress(items, flags))


def merged[T](some: Iterable[T], items: Iterable[T], flags: Iterable[int]) -> list[T]:
    """`items`, with `some` in the flagged places."""
    supply = iter(some)
    return [next(supply) if flag else x for x, flag in zip(items, flags, strict=True)]


def select_leaves[T](
    tree: T, wanted: Callable[[object], bool] | Iterable[bool]
) -> tuple[list[Array], Callable[[Iterable[Array]], T]]:
    """Some of a tree's arrays, and a function that puts others in their places.

    `wanted` is a test of a leaf, or one flag for each leaf.
    """
    leaves, structure = jax.tree.flatten(tree)
    flags = list(map(wanted, leaves) if callable(wanted) else wanted)
    others = merged(itertools.repeat(None), leaves, flags)  # The function must keep no tracer.
    return chosen(leaves, flags), lambda some: jax.tree.unflatten(
        structure, merged(some, others, flags)
    )


def is_moving(tangent: Array | SymbolicZero) -> bool:
    """Whether a tangent given to a `symbolic_zeros` rule can be other than zero."""
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def not_differentiable[R](function: Callable[..., R], message: str) -> Callable[..., R]:
    """Returns `function`, but differentiating it raises `ValueError(message)`."""
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def refuse(*_: object) -> NoReturn:
        raise ValueError(message)

    return wrapped


def differentiated_as[R](function: Callable[..., R], twin: Callable[..., R]) -> Callable[..., R]:
    """Returns a function with the values of `function` and the derivatives of `twin`.

    Under differentiation the values come from `twin` too.
    """
    wrapped, now = jax.custom_jvp(function), moment.value

    def rule(primals: PyTree, tangents: PyTree) -> tuple[R, R]:
        with moment(now):  # JAX calls this later, where a stale trace of `twin` could be found.
            return jvp_of_moving(twin, primals, tangents)

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def jvp_of_moving[R](function: Callable[..., R], primals: PyTree, tangents: PyTree) -> tuple[R, R]:
    """`jax.jvp` for the tangents of a `symbolic_zeros` rule, with no work for those that are 0."""
    flags = [is_moving(tangent) for tangent in jax.tree.leaves(tangents)]
    moving, rebuild = select_leaves(primals, flags)
    directions, _ = select_leaves(tangents, flags)
    return jax.jvp(lambda moving: function(*rebuild(moving)), (moving,), (directions,))


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf of `tree` is a tracer, so that its value cannot be inspected."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def float_dtype(tree: PyTree) -> np.dtype:
    """The floating-point type in which to work on `tree`: that of its arrays, or the default."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)


def is_key(kind: object) -> bool:
    """Whether an array, or the type of one, holds random keys."""
    return bool(jnp.issubdtype(getattr(kind, "dtype", bool), jax.dtypes.prng_key))
