"""Working in float64 on float32 arrays, for sums whose rounding errors would pile up.

`jax.enable_x64` holds only while its block runs, but JAX differentiates, batches and compiles a
trace later. So the work is a primitive, whose every rule enters that block again.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, mlir
from jax.typing import DTypeLike

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.primitives import Axes, define
from dfpd_jax.xla.tracing import chosen, float_dtype, select_leaves


def in_float64[R](function: Callable[..., R]) -> Callable[..., R]:
    """Returns `function`, with its first argument in float64 and its results rounded back.

    Args:
        function: A function of pytrees of arrays that closes over no tracer. Its results hold
            only real numbers and booleans.
    """

    @functools.wraps(function)
    def call(first: PyTree, *rest: PyTree) -> R:
        if float_dtype(first) == np.float64:
            return function(first, *rest)
        dtype = float_dtype((first, rest))
        return _bind(lambda x, *xs: _as(dtype, function(_as(np.float64, x), *xs)), first, *rest)

    return call


def _as[T](dtype: DTypeLike, tree: T) -> T:
    return jax.tree.map(lambda x: x.astype(dtype) if _is_real(x) else x, tree)


def _is_real(x: Array | ShapedArray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _bind[R](function: Callable[..., R], *args: PyTree) -> R:
    args = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), args)
    with jax.enable_x64(True):
        call, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    results = _wide.bind(*jax.tree.leaves(args), call=call)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*args: Array, call: ClosedJaxpr) -> list[Array]:
    with jax.enable_x64(True):
        return jaxpr_as_fun(call)(*args)


def _lower(
    context: mlir.LoweringRuleContext, *args: mlir.ir.Value, call: ClosedJaxpr
) -> Sequence[mlir.ir.Value]:
    with jax.enable_x64(True):
        return mlir.lower_fun(_run)(context, *args, call=call)


def _batch(args: Sequence[Array], axes: Axes, *, call: ClosedJaxpr) -> tuple[list[Array], Axes]:
    results = _bind(jax.vmap(jaxpr_as_fun(call), tuple(axes)), *args)
    return results, [0] * len(results)


def _jvp(
    args: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, call: ClosedJaxpr
) -> tuple[list[Array], list[Array | ad.Zero]]:
    flags = [not isinstance(x, ad.Zero) and _is_real(x) for x in tangents]

    def slopes(args: list[Array], directions: list[Array]) -> list[Array]:
        moving, rebuild = select_leaves(args, flags)
        _, found = jax.jvp(lambda xs: jaxpr_as_fun(call)(*rebuild(xs)), (moving,), (directions,))
        return list(filter(_is_real, found))

    found = iter(_bind(slopes, list(args), chosen(tangents, flags)))
    return _wide.bind(*args, call=call), [
        next(found) if _is_real(x) else ad.Zero(x.to_tangent_aval()) for x in call.out_avals
    ]


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *args: Array, call: ClosedJaxpr
) -> list[Array | None]:
    flags = [ad.is_undefined_primal(x) for x in args]
    zeros = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if y else x for x, y in zip(args, flags, strict=True)
    ]

    def pull(args: list[Array], cotangents: list[Array]) -> list[Array]:
        linear, rebuild = select_leaves(args, flags)
        return jax.vjp(lambda xs: jaxpr_as_fun(call)(*rebuild(xs)), linear)[1](cotangents)[0]

    found = iter(_bind(pull, zeros, list(map(ad.instantiate_zeros, cotangents))))
    return [next(found) if flag else None for flag in flags]


# Calls the jaxpr `call`, which has no 64-bit argument or result that its caller could not hold.
_wide = define("dfpd_in_float64", _run, _batch)
_wide.def_abstract_eval(lambda *_, call: call.out_avals)
mlir.register_lowering(_wide, _lower)
ad.primitive_jvps[_wide] = _jvp
ad.primitive_transposes[_wide] = _transpose
