"""A user's function as a pytree, so that `jit` and `grad` reach whatever it closes over."""

import dataclasses
from collections.abc import Callable

import jax
from jax import Array

from dfpd_jax.xla.caching import KeyedCall, identify, trace_afresh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A traced function. Two that compute the same from their `arrays` share compiled code."""

    arrays: list[Array]
    code: KeyedCall = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Array) -> Array:
        """The function's result, for arguments of the shapes that it was traced for."""
        return self.code.function(self.arrays, *args)


def closure(function: Callable[..., Array], *args: jax.ShapeDtypeStruct) -> Closure:
    """Traces `function` with the values that it reads now."""
    trace = trace_afresh(function, *args)
    return Closure(trace.constants, KeyedCall(identify(trace), trace.replay))
