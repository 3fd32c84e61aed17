"""Reading and checking the vectors, matrices and covariances that users give."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.core.checks import Checks, check_shape
from dfpd_jax.core.records import as_numbers, float_dtype, is_traced
from dfpd_jax.core.timing import is_varying, step_shape, unwrap
from dfpd_jax.linear.algebra import is_definite

# How far from symmetric a covariance may be, as a correlation. Float32 rounding stays within it.
_ASYMMETRY = 1e-5


class Size(NamedTuple):
    """The lengths of the state that an agent sees, and of its action."""

    states: int
    inputs: int

    def __str__(self) -> str:
        """The size in words."""
        counts = zip(self, ("state", "input"), strict=True)
        return " and ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)


def as_array(name: str, x: Any, rank: int) -> Any:
    """Adds last axes up to `rank`, so that a number has one entry and a vector is one column."""
    if x is None:
        return None
    x = as_numbers(name, x)
    if not is_varying(x) and not isinstance(x, jax.Array | np.ndarray | float):
        raise ValueError(f"{name} must hold real numbers, but got a {type(x).__name__}.")
    extra = (1,) * (rank - len(step_shape(x)))

    def extend(array: Any) -> Any:
        if isinstance(array, float):  # It stays weakly typed, and so takes the others' precision.
            with jax.ensure_compile_time_eval():
                return jnp.full(extra, array)
        # The copy is safe from later changes to the caller's array.
        return (array if is_traced(array) else np.array(array)).reshape((*array.shape, *extra))

    return jax.tree.map(extend, x)


def as_covariance(name: str, x: Any) -> Any:
    """A number is one variance, and a vector is a diagonal."""
    if x is None or len(step_shape(as_numbers(name, x))) != 1:
        return as_array(name, x, 2)

    def spread(column: Any) -> Any:
        identity = np.eye(column.shape[-2], dtype=bool)
        return column * identity.reshape((1,) * (column.ndim - 2) + identity.shape)

    return jax.tree.map(spread, as_array(name, x, 2))


def side(name: str, x: Any) -> int:
    """The length of each side of a square matrix."""
    shape = () if x is None else step_shape(x)
    if len(shape) != 2 or shape[0] != shape[1] or 0 in shape:
        raise ValueError(
            f"{name} must be a square matrix, but has shape {shape}. If it changes with time, "
            "wrap it in dfpd.varying()."
        )
    return shape[0]


def check_array(checks: Checks, name: str, x: Any, shape: tuple[int, ...], meaning: str) -> None:
    """Requires a shape and finite entries, unless `x` is None."""
    check_shape(name, x, shape, meaning=meaning)
    checks.entries(name, x, lambda a: abs(a) < np.inf, "be finite")


def check_covariance(checks: Checks, name: str, x: Any, size: int, axis: str) -> None:
    """Requires a symmetric, positive definite matrix, unless `x` is None."""
    if x is None:
        return
    check_array(checks, name, x, (size, size), f"a covariance [{axis}, {axis}]")

    def when(index: tuple[int, ...]) -> str:
        return f" at step {index[0]}" if is_varying(x) else ""

    checks.require(_is_symmetric, lambda i: f"{name} is not symmetric{when(i)}.", unwrap(x))
    advice = f"It is a covariance, so every direction of the {axis} needs some variance."
    checks.require(
        _is_definite, lambda i: f"{name} is not positive definite{when(i)}. {advice}", unwrap(x)
    )


def _scales(x: Any) -> Any:
    deviations = abs(x.diagonal(0, -2, -1)) ** 0.5
    return deviations[..., None] * deviations[..., None, :]


def _is_symmetric(x: Any) -> Any:
    x = jax.lax.stop_gradient(x) if is_traced(x) else x
    return (abs(x - x.swapaxes(-2, -1)) <= _ASYMMETRY * _scales(x)).all((-2, -1))


def _is_definite(x: Any) -> Any:
    if isinstance(x, jax.Array):
        return (jax.vmap(is_definite) if x.ndim > 2 else is_definite)(x.astype(float_dtype(x)))
    scales = _scales(x)
    correlations = x / np.where(scales > 0, scales, 1)
    rounding = x.shape[-1] * np.finfo(correlations.dtype).eps
    return np.linalg.eigvalsh(correlations.astype(float))[..., 0] > rounding
