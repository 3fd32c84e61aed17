"""A `vmap` that keeps the batch on the last axis of every intermediate array.

`jax.vmap` moves the batch to the front. XLA's CPU back end vectorises along the last axis, which
for small tables then has two or three entries, and the code runs several times too slowly. Here a
function is traced once and replayed with the batch last, so that the mathematics is written for
one instance and stays readable. An operation without a rule below goes through `jax.vmap`.
"""

import collections
import functools
import math
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ParamDict
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from dfpd_jax.xla import programs
from dfpd_jax.xla.choices import MARKS
from dfpd_jax.xla.primitives import Atom, instance_of, type_of
from dfpd_jax.xla.reductions import Pair, once, plus, stored
from dfpd_jax.xla.totals import Value, across, dealt, gathered, lazy_totals, total_of
from dfpd_jax.xla.tracing import CALLS, called, carried, depends, settled

# The replay relies on the inner form of JAX's traces. Without it, results can be checked.
_REPLAY = os.environ.get("DFPD_REPLAY") != "0"

_ELEMENTWISE = frozenset(
    {"add", "add_any", "sub", "mul", "div", "rem", "pow", "atan2", "max", "min", "clamp"}
    | {"and", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"}
    | {"eq", "ne", "ge", "gt", "le", "lt", "select_n"}
)
_VIEWS = frozenset({"slice", "squeeze", "reshape", "broadcast_in_dim", "stop_gradient"})
_COSTLY = frozenset({"exp", "log", "div"})

# For a reduction and a kind of dtype: its identity, and how it joins two terms. XLA would send a
# plain sum, minimum or maximum to a library.
_REDUCTIONS: dict[tuple[str, str], tuple[float, Pair]] = {
    ("reduce_sum", "f"): (0, plus),
    ("reduce_min", "f"): (math.inf, lambda a, b: -lax.max(-a, -b)),
    ("reduce_max", "f"): (-math.inf, lambda a, b: -lax.min(-a, -b)),
    ("reduce_or", "b"): (False, lax.bitwise_or),
    ("reduce_and", "b"): (True, lax.bitwise_and),
}
# Other dtypes may lack an order or an infinity, or lose their digits in a running sum.
_KINDS = {np.dtype(name): np.dtype(name).kind for name in ("bool", "float32", "float64")}
_STORABLE = {*_KINDS, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))}
# The longest axis to unroll in a reduction of cheap terms, and in one of costly terms.
_UNROLLED_LENGTH = 8, 32
_WORTH_SHARING = 4
# With so many uses XLA would keep even a cheap result, and in a slower kernel than `stored` makes.
_MANY_USES = 4


def vmap_last[R](function: Callable[..., R], xs: Sequence[Array]) -> R:
    """Gives `jax.vmap(function)(*xs)` for a pure function. Its custom derivatives are dropped."""
    if not _REPLAY:
        return jax.vmap(function)(*xs)
    size = len(xs[0])
    shapes = map(instance_of, xs)
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    outputs = _replay(jaxpr, [Value(jnp.moveaxis(x, 0, -1), True) for x in xs], size)
    arrays = [jnp.moveaxis(_spread(x, size), -1, 0) for x in outputs]
    return jax.tree.unflatten(jax.tree.structure(results), arrays)


def _spread(value: Value, size: int) -> Array:
    """The value's array with a last axis for the batch."""
    if value.batched:
        return value.array
    shape = jnp.shape(value.array)
    return lax.broadcast_in_dim(value.array, (*shape, size), range(len(shape)))


def _replay(closed: ClosedJaxpr, inputs: Sequence[Value], size: int) -> list[Value]:
    jaxpr = closed.jaxpr
    known = {var: Value(x, False) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    needed = programs.live(jaxpr.eqns, jaxpr.outvars, _operands)
    uses = collections.Counter(programs.variables(jaxpr.outvars))
    for equation in needed:
        largest = max((type_of(var).size for var in equation.outvars), default=0)
        for var in set(programs.variables(_operands(equation))):
            uses[var] += 2 if largest > type_of(var).size else 1

    def read(var: Atom) -> Value:
        return Value(var.val, False) if isinstance(var, Literal) else known[var]

    def write(variables: Sequence[Var], values: Sequence[Value], name: str = "") -> None:
        for var, x in zip(variables, values, strict=True):
            shared = uses[var] > 1 and x.work >= _WORTH_SHARING
            if shared and name in _COSTLY:  # XLA keeps such a result by itself.
                known[var] = x._replace(work=0)
            else:
                known[var] = _stored(x) if shared or (x.work and uses[var] >= _MANY_USES) else x

    write(jaxpr.invars, inputs)
    for equation in needed:
        results = _apply(equation, list(map(read, _operands(equation))), size)
        write(equation.outvars, results, equation.primitive.name)
    return [read(var) for var in jaxpr.outvars]


def _operands(equation: JaxprEqn) -> list[Atom]:
    """A mark's other operands are only for the gradient."""
    return equation.invars[:1] if equation.primitive in MARKS else equation.invars


def _stored(value: Value) -> Value:
    wanted = jax.default_backend() == "cpu" and value.array.dtype in _STORABLE
    return Value(stored(value.array), True, total=value.total) if wanted else value


def _apply(equation: JaxprEqn, inputs: list[Value], size: int) -> list[Value]:
    primitive, params = equation.primitive, equation.params
    name = primitive.name

    def bind(*arrays: Array) -> list[Array]:
        return programs.bind(equation, list(arrays))

    if primitive in MARKS:
        return inputs
    if primitive is across:
        return [Value(total_of(inputs[0], size), False)]
    if primitive is gathered:
        return [Value(_spread(inputs[0], size), False)]
    if primitive is dealt:
        return [Value(inputs[0].array, True)]
    if not any(x.batched for x in inputs):
        return [Value(x, False) for x in bind(*(x.array for x in inputs))]
    if primitive is once:
        return [Value(once.bind(inputs[0].array), True)]
    if name in CALLS:
        return _replay(called(equation), inputs, size)
    if name == "scan":
        return _scan(equation, inputs, size)
    if name == "cond":
        return (_uneven_cond if inputs[0].batched else _cond)(params, inputs, size)
    if name == "while":
        return _while(params, inputs, size)

    first = inputs[0].array
    shape = (*type_of(equation.outvars[0]).shape, size) if equation.outvars else ()
    work = sum(x.work for x in inputs) + (name not in _VIEWS) + _WORTH_SHARING * (name in _COSTLY)
    if name in _ELEMENTWISE:
        results = bind(*(jnp.broadcast_to(_spread(x, size), shape) for x in inputs))
    elif name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], len(shape) - 1)
        results = [lax.broadcast_in_dim(first, shape, axes)]
    elif name == "squeeze" or (name == "reshape" and not params["dimensions"]):
        results = [lax.reshape(first, shape)]
    elif name == "reduce" and len(inputs) == 2 and not inputs[1].batched:
        results, work = bind(first, inputs[1].array), 0
    elif name == "scatter-add" and not params["dimension_numbers"].operand_batching_dims:
        results, work = [_scatter_add(params, *(_spread(x, size) for x in inputs))], 0
    elif name == "concatenate":
        results = bind(*(_spread(x, size) for x in inputs))
    elif reduction := _REDUCTIONS.get((name, _KINDS.get(jax.typeof(first).dtype, ""))):
        unrolled = _UNROLLED_LENGTH[inputs[0].work >= _WORTH_SHARING]
        results = [_reduce(first, params["axes"], unrolled, *reduction)]
        work *= math.prod(first.shape[axis] for axis in params["axes"])
    else:
        in_axes = tuple(-1 if x.batched else None for x in inputs)
        results = jax.vmap(bind, in_axes, -1)(*(x.array for x in inputs))
    totals = lazy_totals(equation, bind, inputs, size)
    return [Value(x, True, work, total) for x, total in zip(results, totals, strict=True)]


def _reduce(x: Array, axes: Sequence[int], unrolled: int, identity: float, pair: Pair) -> Array:
    """A short axis is unrolled, since a loop inside a large kernel stops it from vectorising."""
    for axis in sorted(axes, reverse=True):
        if 0 < x.shape[axis] <= unrolled:
            slices = (lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis]))
            x = functools.reduce(pair, slices)
        else:
            x = lax.reduce(x, x.dtype.type(identity), pair, (axis,))
    return x


def _scatter_add(params: ParamDict, operand: Array, indices: Array, updates: Array) -> Array:
    """Works in place, where `jax.vmap` would transpose all of `operand` twice."""
    axes = params["dimension_numbers"]
    axes = axes._replace(
        update_window_dims=tuple(axis + 1 for axis in axes.update_window_dims),
        operand_batching_dims=(operand.ndim - 1,),
        scatter_indices_batching_dims=(0,),
    )
    indices, updates = (jnp.moveaxis(x, -1, 0) for x in (indices, updates))
    return lax.scatter_add(operand, indices, updates, axes, mode=params["mode"])


def _values(arrays: Sequence[Array], batched: Sequence[bool]) -> list[Value]:
    return [Value(*pair) for pair in zip(arrays, batched, strict=True)]


def _plain(values: Sequence[Value]) -> list[Value]:
    """Values as they enter a loop or a branch."""
    return [Value(x.array, x.batched) for x in values]


def _arrays(values: Sequence[Value], batched: Sequence[bool], size: int) -> list[Array]:
    return [_spread(x, size) if flag else x.array for x, flag in zip(values, batched, strict=True)]


def _scan(equation: JaxprEqn, inputs: list[Value], size: int) -> list[Value]:
    body, carry = equation.params["jaxpr"], carried(equation)
    constants, n_carry = _plain(inputs[: carry.start]), carry.stop - carry.start
    flags, out_flags = settled(body, [x.batched for x in inputs], carry)

    def step(state: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        values = constants + _values(state + xs, flags[carry.start :])
        results = _arrays(_replay(body, values, size), out_flags, size)
        return results[:n_carry], results[n_carry:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    start = _arrays(inputs[carry], flags[carry], size)
    state, ys = lax.scan(step, start, [x.array for x in inputs[carry.stop :]], **options)
    return _values(state + ys, out_flags)


def _cond(params: ParamDict, inputs: list[Value], size: int) -> list[Value]:
    branches = params["branches"]
    index, *operands = _plain(inputs)
    reached = (depends(branch.jaxpr, [x.batched for x in operands]) for branch in branches)
    flags = [any(marks) for marks in zip(*reached, strict=True)]

    def call(branch: ClosedJaxpr) -> Callable[[], list[Array]]:
        return lambda: _arrays(_replay(branch, operands, size), flags, size)

    calls = list(map(call, branches))
    if platforms := params.get("branches_platforms"):  # Only one of these may be compiled.
        pairs = zip(platforms, calls, strict=True)
        ways = {name: way for names, way in pairs for name in names or ["default"]}
        return _values(lax.platform_dependent(**ways), flags)
    return _values(lax.switch(index.array, calls), flags)


def _uneven_cond(params: ParamDict, inputs: list[Value], size: int) -> list[Value]:
    """Runs each branch that some member takes, where `jax.vmap` would run them all."""
    index, *operands = _plain(inputs)
    results = [jnp.zeros((*x.shape, size), x.dtype) for x in params["branches"][0].out_avals]
    for number, branch in enumerate(params["branches"]):
        taken = index.array == number

        def run(
            others: list[Array], branch: ClosedJaxpr = branch, taken: Array = taken
        ) -> list[Array]:
            found = (_spread(x, size) for x in _replay(branch, operands, size))
            pairs = zip(found, others, strict=True)
            return [lax.select(jnp.broadcast_to(taken, new.shape), new, old) for new, old in pairs]

        results = lax.cond(taken.any(), run, lambda others: others, results)
    return [Value(x, True) for x in results]


def _while(params: ParamDict, inputs: list[Value], size: int) -> list[Value]:
    """Loops until the slowest member ends, and holds the others still so none affects another."""
    n_cond, n_fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    constants, given = _plain(inputs[:n_fixed]), [x.batched for x in inputs]
    carry = slice(params["body_nconsts"], None)
    flags = settled(body, given[n_cond:], carry)[1]
    (uneven,) = depends(test.jaxpr, given[:n_cond] + flags)
    flags = [flag or uneven for flag in flags]
    # A loop that is under a `vmap` already has a test for each member.
    rank = test.out_avals[0].ndim

    def running(state: list[Array]) -> Array:
        return _replay(test, constants[:n_cond] + _values(state, flags), size)[0].array

    def step(state: list[Array]) -> list[Array]:
        moved = _replay(body, constants[n_cond:] + _values(state, flags), size)
        if not uneven and not rank:
            return _arrays(moved, flags, size)
        going, pairs = running(state), zip(_arrays(moved, flags, size), state, strict=True)

        def held(new: Array, old: Array) -> Array:
            axes = (*range(rank), *[new.ndim - 1] * uneven)
            return lax.select(lax.broadcast_in_dim(going, new.shape, axes), new, old)

        return [held(*pair) for pair in pairs]

    start = _arrays(inputs[n_fixed:], flags, size)
    return _values(lax.while_loop(lambda state: jnp.any(running(state)), step, start), flags)
