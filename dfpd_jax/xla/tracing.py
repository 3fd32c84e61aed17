"""Helpers for taking traced functions apart."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from dfpd_jax.xla.choices import MARKS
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


def called(equation: Any) -> Any:
    """The closed jaxpr that one of the `CALLS` calls."""
    jaxpr = equation.params[CALLS[equation.primitive.name]]
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, ())


@functools.lru_cache(64)
def is_partitionable(context: Any) -> bool:
    """The setting in an equation's context that changes its random numbers."""
    with context.manager:
        return jax.threefry_partitionable.value


def bodies(jaxpr: Any, skip: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Each jaxpr within `jaxpr`, once, apart from those to `skip` and all that is within them."""
    seen, waiting = set(), [jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            for body in jaxprs_in_params(equation.params):
                if body not in seen and not skip(body):
                    seen.add(body)
                    waiting.append(body)
                    yield body


def everywhere(operations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The `operations`, and all that are within them."""
    seen, waiting = set(), list(operations)
    for operation in waiting:
        yield operation
        for body in jaxprs_in_params(operation.params):
            waiting += [] if body in seen else body.eqns
            seen.add(body)


def writes(code: Jaxpr | JaxprEqn) -> bool:
    """Whether a trace or an operation may write to a ref that it is given."""
    return any(type(x).__name__ in ("WriteEffect", "AccumEffect") for x in code.effects)


def is_ref(var: Var | Literal) -> bool:
    """Whether a variable stands for a ref."""
    return isinstance(var.aval, jax.ref.AbstractRef)


def hoist(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], list[Any], Any]:
    """Traces `function`, and turns every array that it closes over into an argument.

    A ref that it closes over becomes the array that the ref holds now.

    Returns:
        A function of `(constants, *args)`, the constants, and the trace, a jaxpr.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)
    refs = [isinstance(x, jax.Ref) for x in closed.consts]
    if any(refs) and writes(jaxpr):
        raise ValueError(
            "Runs go side by side, so they cannot write to a ref that was made outside them. "
            "Return the value instead, or keep it in the agent's memory."
        )

    def replay(constants: Sequence[Any], *args: Any) -> Any:
        constants = [jax.new_ref(x) if ref else x for x, ref in zip(constants, refs, strict=True)]
        return jax.tree.unflatten(
            structure, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        )

    return replay, [x[...] if isinstance(x, jax.Ref) else x for x in closed.consts], jaxpr


def result_shapes(jaxpr: Any) -> list[Any]:
    """The shape and the dtype of each result."""
    return [x.aval for x in jaxpr.outvars]


class Hoisted:
    """The `arrays` that several functions close over, each listed once."""

    def __init__(self) -> None:
        """Starts with none."""
        self.arrays: list[Any] = []

    def hoist(self, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        """`function`, with a first argument that stands for the `arrays`, and any added later."""
        replay, constants, _ = hoist(function, *args)
        known = {id(x): i for i, x in enumerate(self.arrays)}
        self.arrays += [x for x in constants if id(x) not in known]
        places = {id(x): i for i, x in enumerate(self.arrays)}
        own = [places[id(x)] for x in constants]
        return lambda arrays, *args: replay([arrays[i] for i in own], *args)


def depends(jaxpr: Any, marked: Sequence[bool]) -> list[bool]:
    """Which results of a jaxpr may depend on the inputs that are `marked`."""
    reached: set[Var | Literal] = {
        var for var, flag in zip(jaxpr.invars, marked, strict=True) if flag
    }

    def read(variables: Any) -> list[bool]:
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


def carried(scan: Any) -> slice:
    """Which of a scan's inputs are its carry."""
    body = scan.params["jaxpr"].jaxpr

    # Only scanned arrays gain an axis. The parameters that count them differ between JAX releases.
    def unscanned(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    end = unscanned(scan.invars, body.invars)
    return slice(end - unscanned(scan.outvars, body.outvars), end)


def settled(body: Any, marked: Sequence[bool], carry: slice) -> tuple[list[bool], list[bool]]:
    """Which inputs and results of a loop's body are marked, once that has spread by the `carry`."""
    flags = list(marked)
    while True:
        results = depends(body.jaxpr, flags)
        grown = [a or b for a, b in zip(flags[carry], results, strict=False)]
        if grown == flags[carry]:
            return flags, grown + results[len(grown) :]
        flags[carry] = grown


def unfolded(tree: Any) -> Any:
    """Hides constants from XLA, which would spend many seconds evaluating on a large table."""
    return jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if x.size > 4096 else x, tree)


def is_numeric(x: Any) -> bool:
    """Whether JAX can take `x` as an array."""
    return isinstance(x, jax.Array | np.ndarray | np.number | np.bool_ | int | float)


def select_leaves(tree: Any, wanted: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Some of a tree's leaves, and a function that puts others in their places.

    `wanted` is a test of a leaf, or one flag for each leaf.
    """
    leaves, structure = jax.tree.flatten(tree)
    flags = [wanted(x) for x in leaves] if callable(wanted) else list(wanted)
    others = [None if flag else x for x, flag in zip(leaves, flags, strict=True)]

    def rebuild(chosen: Sequence[Any]) -> Any:
        supply = iter(chosen)
        pairs = zip(others, flags, strict=True)
        return jax.tree.unflatten(structure, [next(supply) if flag else x for x, flag in pairs])

    return [x for x, flag in zip(leaves, flags, strict=True) if flag], rebuild


def is_moving(tangent: Any) -> bool:
    """Whether a tangent given to a `symbolic_zeros` rule can be other than zero."""
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def not_differentiable(function: Callable[..., Any], message: str) -> Callable[..., Any]:
    """Returns `function`, but differentiating it raises `ValueError(message)`."""
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(message)

    return wrapped


def differentiated_as(function: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with the values of `function` and the derivatives of `twin`.

    Under differentiation the values come from `twin` too.
    """
    wrapped, now = jax.custom_jvp(function), moment.value

    def rule(primals: Any, tangents: Any) -> Any:
        with moment(now):  # JAX calls this later, where a stale trace of `twin` could be found.
            return jvp_of_moving(twin, primals, tangents)

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def jvp_of_moving(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """`jax.jvp` for the tangents of a `symbolic_zeros` rule, with no work for those that are 0."""
    flags = [is_moving(tangent) for tangent in jax.tree.leaves(tangents)]
    moving, rebuild = select_leaves(primals, flags)
    directions, _ = select_leaves(tangents, flags)
    return jax.jvp(lambda moving: function(*rebuild(moving)), (moving,), (directions,))


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is a tracer, so that its value cannot be inspected."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def float_dtype(tree: Any) -> Any:
    """The floating-point type in which to work on `tree`: that of its arrays, or the default."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)


def is_key(kind: object) -> bool:
    """Whether an array, or the type of one, holds random keys."""
    return bool(jnp.issubdtype(getattr(kind, "dtype", bool), jax.dtypes.prng_key))
