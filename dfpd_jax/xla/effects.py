"""Carrying a user's effects, such as printing or the use of a ref, through our transformations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from dfpd_jax.xla.tracing import everywhere

# Calls the jaxpr `call`, and does not show the refs that it makes for its own use.
_sealed = Primitive("dfpd_sealed")
_sealed.multiple_results = True


def is_pure(jaxpr: Any) -> bool:
    """Whether a trace only computes arrays from arrays."""
    return not jaxpr.effects and not any(x.effects for x in everywhere(jaxpr.eqns))


def call_sealed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, fit to stand in a `custom_jvp`, where JAX cannot compile a ref."""
    call, results = jax.make_jaxpr(function, return_shape=True)(*args)
    arrays = _sealed.bind(*jax.tree.leaves(args), call=call)
    return jax.tree.unflatten(jax.tree.structure(results), arrays)


@functools.cache
def _effects_of_own_refs() -> Any:
    return jax.make_jaxpr(lambda: jax.new_ref(0)[...])().effects


def _run(*args: Any, call: Any) -> list[Any]:
    return jaxpr_as_fun(call)(*args)


def _map(args: Sequence[Any], axes: Sequence[int | None], *, call: Any) -> tuple[Any, list[int]]:
    results = call_sealed(jax.vmap(jaxpr_as_fun(call), tuple(axes)), *args)
    return results, [0] * len(results)


_sealed.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_sealed.def_impl(_run)
_sealed.def_effectful_abstract_eval(
    lambda *_, call: (call.out_avals, call.effects - _effects_of_own_refs())
)
mlir.register_lowering(_sealed, mlir.lower_fun(_run))
batching.primitive_batchers[_sealed] = _map
