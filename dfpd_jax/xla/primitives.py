"""Defining primitives, and reading the types of the values that they work on."""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Literal, Primitive, Var
from jax.interpreters import batching, mlir

type Atom = Var | Literal
"""An operand in a trace."""

type Axes = Sequence[int | None]
"""For each array, the axis of a batch, or None if all members share the array."""


def define(
    name: str, run: Callable[..., list[Array]], batch: Callable[..., tuple[list[Array], Axes]]
) -> Primitive:
    """A primitive with a list of results, which compiles to `run`, and has `batch` for `vmap`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    # Newer releases of JAX would ask for a rule to simplify a jaxpr among the parameters, which
    # lowering it does anyway.
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    primitive.def_impl(run)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    batching.primitive_batchers[primitive] = batch
    return primitive


def type_of(atom: Atom) -> ShapedArray:
    """The shape and the dtype of an operand. Those of a ref are its array's."""
    kind = atom.aval.inner_aval if isinstance(atom.aval, jax.ref.AbstractRef) else atom.aval
    assert isinstance(kind, ShapedArray), kind
    return kind


def instance_of(x: Array, batched: bool = True) -> jax.ShapeDtypeStruct:
    """The type of one member's part of `x`, whose first axis is the batch if it is `batched`."""
    kind = jax.typeof(x)
    return jax.ShapeDtypeStruct(kind.shape[batched:], kind.dtype, weak_type=kind.weak_type)
