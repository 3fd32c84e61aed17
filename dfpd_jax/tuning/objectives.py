"""A user's objective, checked, differentiated, and compiled once for all the points to come."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric, PyTree
from dfpd_jax.xla.executables import Batched
from dfpd_jax.xla.tracing import is_key, is_numeric

type Leaf = Any
"""An array of JAX's while a function is traced, and of NumPy's between compiled calls."""

type Point = list[Leaf]
"""One array for each leaf of the parameters that can move."""

type ObjectiveFunction = Callable[..., Numeric | tuple[Numeric, PyTree]]
"""A user's function of a key and named parameters. It gives a scalar, and perhaps extra values."""


class Sample(NamedTuple):
    """What an objective gives at one point with one key.

    Attributes:
        value: `[]`.
        slope: Its gradient, shaped like the point, or an empty list if that was not computed.
        aux: The extra values, or None.
    """

    value: Leaf
    slope: Point
    aux: PyTree


class Objective:
    """`function(fold_in(key, number), **parameters(point))` and its gradient in the point.

    Attributes:
        sample: The trace of a function from a number and a point to a `Sample`.
        sloped: Whether that has the gradient.
        dear: Whether that is the gradient of a simulation.
        noisy: Whether the value or the gradient depends on the key.
        noisy_aux: Whether the extra values do.
    """

    def __init__(
        self,
        key: Array,
        function: Callable[..., PyTree],
        parameters: Callable[[Point], dict[str, PyTree]],
        example: Point,
        *,
        has_aux: bool,
        differences: bool = False,
    ) -> None:
        """Traces the function at points shaped like `example`.

        A caller that can take `differences` gets no gradient of a function that simulates.
        """
        self._key, self._function, self._parameters = key, function, parameters
        self._has_aux = has_aux

        def sample(number: Array, point: Point) -> Sample:
            (value, aux), slope = jax.value_and_grad(self, 1, has_aux=True)(number, point)
            return Sample(value, slope, aux)

        def unsloped(number: Array, point: Point) -> Sample:
            value, aux = self(number, point)
            return Sample(value, [], aux)

        plain = Batched(unsloped, np.int32(0), example) if differences else None
        if plain and plain.simulates() and plain.reached()[0]:
            self.sample, self.sloped = plain, False
        else:
            self.sample, self.sloped = Batched(sample, np.int32(0), example), True
        keyed, own = self.sample.reached(), 1 + len(self.sample.results.slope)
        self.noisy, self.noisy_aux = any(keyed[:own]), any(keyed[own:])
        self.dear = self.noisy and self.sloped and self.sample.simulates()

    def __call__(self, number: Array, point: Point) -> tuple[Array, PyTree]:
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


def _is_array(x: object) -> bool:
    return is_numeric(x) and not is_key(jax.typeof(x))


def _is_real(x: Numeric) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def _sketch(x: PyTree) -> str:
    if is_numeric(x):
        return f"an array of {jax.typeof(x).dtype} with shape {np.shape(x)}"
    return f"a {type(x).__name__}"
