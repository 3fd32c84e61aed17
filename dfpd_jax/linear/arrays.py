"""Reading and checking the vectors, matrices and covariances that users give."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.aliases import Numeric, Shape, Table
from dfpd_jax.core.checks import Checks, check_shape
from dfpd_jax.core.precision import require_held
from dfpd_jax.core.records import as_numbers
from dfpd_jax.core.varying import is_varying, step_shape, unwrap
from dfpd_jax.linear.rounding import RANK_ULPS
from dfpd_jax.xla.elimination import is_definite
from dfpd_jax.xla.tracing import float_dtype, is_traced

# How far from symmetric and semi-definite a covariance may be, as a correlation. Float32 rounding
# stays within it.
_SLACK = 1e-5


# A matrix, or one for each step. NumPy's are checked in NumPy, with all the digits that they have.
type _Stack = jax.Array | np.ndarray


class Size(NamedTuple):
    """The lengths of the state that an agent sees, and of its action."""

    states: int
    inputs: int

    def __str__(self) -> str:
        """The size in words."""
        counts = zip(self, ("state", "input"), strict=True)
        return " and ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)


def as_array(name: str, x: Table, rank: int) -> Table:
    """Adds last axes up to `rank`, so that a number has one entry and a vector is one column."""
    if x is None:
        return None
    x = as_numbers(name, x)
    if not is_varying(x) and not isinstance(x, jax.Array | np.ndarray | float):
        raise ValueError(f"{name} must hold real numbers, but got a {type(x).__name__}.")
    extra = (1,) * (rank - len(step_shape(x)))

    def extend(array: Numeric) -> _Stack:
        require_held(name, array, jnp.result_type(float))
        if isinstance(array, float):  # It stays weakly typed, and so takes the others' precision.
            with jax.ensure_compile_time_eval():
                return jnp.full(extra, array)
        # The copy is safe from later changes to the caller's array.
        return (array if is_traced(array) else np.array(array)).reshape((*array.shape, *extra))

    return jax.tree.map(extend, x)


def as_covariance(name: str, x: Table) -> Table:
    """A number is one variance, and a vector is a diagonal."""
    if x is None:
        return None
    x = as_numbers(name, x)
    matrix = as_array(name, x, 2)
    if not isinstance(unwrap(x), jax.Array):
        given = np.asarray(unwrap(x))
        variances = given.diagonal(0, -2, -1) if len(step_shape(x)) == 2 else given
        least = np.min(variances.astype(float), initial=np.inf, where=variances > 0)
        require_held(f"A variance in {name}", least, jnp.result_type(float))
    if len(step_shape(x)) != 1:
        return matrix

    def spread(column: _Stack) -> _Stack:
        identity = np.eye(column.shape[-2], dtype=bool)
        identity = identity.reshape((1,) * (column.ndim - 2) + identity.shape)
        return _library(column).where(identity, column, 0)

    return jax.tree.map(spread, matrix)


def as_state(name: str, x: Table, length: int) -> jax.Array:
    """Checks one state or action, as far as it is concrete."""
    x = as_numbers(name, x)
    check_array(Checks(), name, x, (length,), "a vector")
    return jnp.asarray(x)


def side(name: str, x: Table) -> int:
    """The length of each side of a square matrix."""
    shape = () if x is None else step_shape(x)
    if len(shape) != 2 or shape[0] != shape[1] or 0 in shape:
        raise ValueError(
            f"{name} must be a square matrix, but has shape {shape}. If it changes with time, "
            "wrap it in dfpd.varying()."
        )
    return shape[0]


def check_array(checks: Checks, name: str, x: Table, shape: Shape, meaning: str) -> None:
    """Requires a shape and finite entries, unless `x` is None."""
    check_shape(name, x, shape, meaning=meaning)
    checks.entries(name, x, lambda a: abs(a) < np.inf, "be finite")


def check_covariance(checks: Checks, name: str, x: Table, size: int, axis: str) -> None:
    """Requires a symmetric, positive semi-definite matrix, unless `x` is None."""
    if x is None:
        return
    check_array(checks, name, x, (size, size), f"a covariance [{axis}, {axis}]")
    _require(checks, name, x, _is_symmetric, "is not symmetric{}.")
    fault = f"is not positive semi-definite{{}}: a direction of the {axis} has a negative variance."
    _require(checks, name, x, _is_semi_definite, fault)


def check_aim(checks: Checks, name: str, x: Table, size: int, axis: str) -> None:
    """Requires an ideal's covariance, whose variances may be infinite but never 0."""
    check_shape(name, x, (size, size), meaning=f"a covariance [{axis}, {axis}]")

    def is_allowed(a: _Stack) -> _Stack:
        return (a > -np.inf) & ((a < np.inf) | _identity(a))

    checks.entries(name, x, is_allowed, "be finite, or an infinite variance")
    _require(checks, name, x, lambda a: _is_symmetric(_minded(a)), "is not symmetric{}.")
    fault = f"is not positive definite{{}}. Every direction of the {axis} needs some variance."
    _require(checks, name, x, lambda a: _is_definite(_minded(a)), fault)
    check_rank(checks, name, x)


def check_rank(checks: Checks, name: str, x: Table) -> None:
    """Refuses a covariance that only float32 makes singular, since costs depend on its rank."""
    fault = "is so nearly singular{} that float32 cannot hold its least variance. Use float64."
    _require(checks, name, x, lambda a: _keeps_its_rank(_minded(a)), fault)


def _require(
    checks: Checks, name: str, x: Table, test: Callable[[_Stack], _Stack], fault: str
) -> None:
    def complain(index: tuple[int, ...]) -> str:
        return f"{name} {fault.format(f' at step {index[0]}' if is_varying(x) else '')}"

    checks.require(
        lambda a: test(jax.lax.stop_gradient(a) if is_traced(a) else a), complain, unwrap(x)
    )


def _library(x: _Stack) -> ModuleType:
    return jnp if isinstance(x, jax.Array) else np


def _identity(x: _Stack) -> np.ndarray:
    return np.broadcast_to(np.eye(x.shape[-1], dtype=bool), x.shape)


def _minded(x: _Stack) -> _Stack:
    """An ideal's covariance, with the identity in the place of what is left to the fate."""
    kept = x.diagonal(0, -2, -1) != np.inf
    return _library(x).where(kept[..., None] & kept[..., None, :], x, _identity(x))


def _scales(x: _Stack) -> _Stack:
    deviations = _library(x).abs(x.diagonal(0, -2, -1)) ** 0.5
    return deviations[..., None] * deviations[..., None, :]


def _correlations(x: _Stack) -> _Stack:
    return x / _library(x).where(_scales(x) > 0, _scales(x), 1)


def _is_symmetric(x: _Stack) -> _Stack:
    return (_library(x).abs(x - x.swapaxes(-2, -1)) <= _SLACK * _scales(x)).all((-2, -1))


def _is_semi_definite(x: _Stack) -> _Stack:
    lifted = _library(x).where(_identity(x), _correlations(x) + _SLACK, _correlations(x))
    return _is_definite(lifted) & ((_scales(x) > 0) | (x == 0)).all((-2, -1))


def _is_definite(x: _Stack) -> _Stack:
    if isinstance(x, jax.Array):
        return (jax.vmap(is_definite) if x.ndim > 2 else is_definite)(x.astype(float_dtype(x)))
    correlations = _correlations(x)
    rounding = x.shape[-1] * np.finfo(correlations.dtype).eps
    return np.linalg.eigvalsh(correlations.astype(float))[..., 0] > rounding


def _keeps_its_rank(x: _Stack) -> _Stack:
    """Whether no direction's variance is clear in the numbers given, but rounding in JAX's."""
    if isinstance(x, jax.Array):
        return jnp.array(True)
    correlations = _correlations(x)
    given, used = (
        RANK_ULPS * np.finfo(a).eps for a in (correlations.dtype, jnp.result_type(float))
    )
    variances = np.linalg.eigvalsh(correlations.astype(float))
    return ~((variances > given) & (variances < used)).any(-1)
