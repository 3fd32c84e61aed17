"""A user's objective, checked, differentiated, and compiled once for all the points to come."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.tracing import depends, is_numeric
from dfpd_jax.search.compiling import Batched

# One array for each leaf of the parameters that can move.
Point = list[Any]


class Sample(NamedTuple):
    """What an objective gives at one point with one key.

    Attributes:
        value: `[]`.
        slope: Its gradient, shaped like the point.
        aux: The extra values, or None.
    """

    value: Any
    slope: Point
    aux: Any


class Objective:
    """`function(fold_in(key, number), **parameters(point))` and its gradient in the point.

    Attributes:
        sample: The trace of a function from a number and a point to a `Sample`.
        noisy: Whether the value or the gradient depends on the key.
        noisy_aux: Whether the extra values do.
    """

    def __init__(
        self,
        key: Array,
        function: Callable[..., Any],
        parameters: Callable[[Point], dict[str, Any]],
        example: Point,
        *,
        has_aux: bool,
    ) -> None:
        """Traces the function at points shaped like `example`."""
        self._key, self._function, self._parameters = key, function, parameters
        self._has_aux = has_aux

        def sample(number: Array, point: Point) -> Sample:
            (value, aux), slope = jax.value_and_grad(self, 1, has_aux=True)(number, point)
            return Sample(value, slope, aux)

        self.sample = Batched(sample, np.int32(0), example)
        keyed = depends(self.sample.jaxpr, [True] + [False] * len(example))
        self.noisy, self.noisy_aux = any(keyed[: 1 + len(example)]), any(keyed[1 + len(example) :])

    def __call__(self, number: Array, point: Point) -> tuple[Array, Any]:
        """The value and the extra values."""
        result = self._function(jax.random.fold_in(self._key, number), **self._parameters(point))
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self._has_aux and not is_pair:
            raise ValueError(
                "With has_aux=True the objective must return a pair (value, aux), but it returned "
                f"{_sketch(result)}."
            )
        value, aux = result if self._has_aux else (result, None)
        if not _is_array(value) or np.shape(value) or not _is_real(value):
            hint = " To return extra values, pass has_aux=True." * (is_pair and not self._has_aux)
            raise ValueError(
                f"The objective must return one real number, but returned {_sketch(value)}.{hint}"
            )
        for x in jax.tree.leaves(aux):
            if not _is_array(x):
                raise ValueError(f"The extra values must be numbers, but one is {_sketch(x)}.")
        return value, aux


def _is_array(x: Any) -> bool:
    return is_numeric(x) and not jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


def _is_real(x: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def _sketch(x: Any) -> str:
    if is_numeric(x):
        return f"an array of {jax.typeof(x).dtype} with shape {np.shape(x)}"
    return f"a {type(x).__name__}"
