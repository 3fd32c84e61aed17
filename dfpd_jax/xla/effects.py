"""Carrying a user's effects, such as printing or the use of a ref, through our transformations."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Effects, Jaxpr, jaxpr_as_fun

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.primitives import Axes, define
from dfpd_jax.xla.tracing import everywhere


def is_pure(jaxpr: Jaxpr) -> bool:
    """Whether a trace only computes arrays from arrays."""
    return not jaxpr.effects and not any(x.effects for x in everywhere(jaxpr.eqns))


def call_sealed[R](function: Callable[..., R], *args: PyTree) -> R:
    """`function(*args)`, fit to stand in a `custom_jvp`, where JAX cannot compile a ref."""
    call, results = jax.make_jaxpr(function, return_shape=True)(*args)
    arrays = _sealed.bind(*jax.tree.leaves(args), call=call)
    return jax.tree.unflatten(jax.tree.structure(results), arrays)


@functools.cache
def _effects_of_own_refs() -> Effects:
    return jax.make_jaxpr(lambda: jax.new_ref(0)[...])().effects


def _run(*args: Array, call: ClosedJaxpr) -> list[Array]:
    return jaxpr_as_fun(call)(*args)


def _map(args: Sequence[Array], axes: Axes, *, call: ClosedJaxpr) -> tuple[list[Array], Axes]:
    results = call_sealed(jax.vmap(jaxpr_as_fun(call), tuple(axes)), *args)
    return results, [0] * len(results)


# Calls the jaxpr `call`, and does not show the refs that it makes for its own use.
_sealed = define("dfpd_sealed", _run, _map)
_sealed.def_effectful_abstract_eval(
    lambda *_, call: (call.out_avals, call.effects - _effects_of_own_refs())
)
