"""Checks on values, each written once for concrete arrays and for traced ones."""

import numbers
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, Shape, Table
from dfpd_jax.core.records import map_values
from dfpd_jax.core.varying import is_varying, step_shape, unwrap
from dfpd_jax.xla.reductions import all_true
from dfpd_jax.xla.tracing import is_traced


class Checks:
    """Raises for a bad concrete value. Traced values cannot raise, so they lower a flag.

    Attributes:
        passed: Whether every traced value seen so far is valid.
    """

    def __init__(self, *, traced: bool = False) -> None:
        """With `traced` false, traced values are left for the compiled code to check."""
        self.traced = traced
        self.passed: Array | bool = True

    def require(
        self, test: Callable[..., Flag], complain: Callable[[tuple[int, ...]], str], *arrays: Table
    ) -> None:
        """Requires all of `test(*arrays)`. `complain` words the first index at which it fails."""
        if is_traced(arrays):
            if self.traced:
                self.passed &= all_true(jnp.asarray(test(*map(jnp.asarray, arrays))))
            return
        with np.errstate(invalid="ignore"):
            good = np.asarray(test(*map(np.asarray, arrays)))
        if not good.all():
            raise ValueError(complain(tuple(np.argwhere(~good)[0].tolist())))

    def entries(self, name: str, x: Table, test: Callable[..., Flag], must: str) -> None:
        """Requires `test` of every entry of `x`, which may be varying or None."""
        if x is None:
            return
        array = unwrap(x)

        def complain(index: tuple[int, ...]) -> str:
            place = f"{name}{list(index)}" if index else name
            return f"{place} is {float(np.asarray(array)[index]):g}, but must {must}."

        self.require(test, complain, array)

    def unit(self, name: str, x: Table) -> None:
        """Requires entries between 0 and 1."""
        self.entries(name, x, lambda a: (a >= 0) & (a <= 1), "lie between 0 and 1")

    def positive(self, name: str, x: Table) -> None:
        """Requires positive, finite entries."""
        self.entries(name, x, lambda a: (a > 0) & (a < np.inf), "be positive and finite")

    def non_negative(self, name: str, x: Table) -> None:
        """Requires finite entries that are not below zero."""
        self.entries(name, x, lambda a: (a >= 0) & (a < np.inf), "be finite and not negative")


def nan_unless[T](tree: T, valid: Flag) -> T:
    """Makes the leaves of `tree` NaN unless `valid`. A product spoils their gradients as well."""

    def scale(x: Array) -> Array:
        return x * jnp.where(valid, 1, np.nan).astype(jnp.result_type(x, float))

    return map_values(scale, tree)


def has_failed(converged: Flag) -> bool:
    """Whether a flag is known to be false, which a traced one never is."""
    return not is_traced(converged) and not np.asarray(converged).all()


def raise_unless(converged: Flag, message: str) -> None:
    """Turns a concrete false flag into an error."""
    if has_failed(converged):
        raise ValueError(message)


def check_shape(name: str, x: Table, *allowed: Shape, meaning: str) -> None:
    """Requires one of the `allowed` shapes at each instant, unless `x` is None."""
    if x is None or step_shape(x) in allowed:
        return
    shape = np.shape(unwrap(x))
    could_vary = not is_varying(x) and len(shape) > 0 and shape[1:] in allowed
    hint = " If its first axis is time, wrap it in dfpd.varying()." if could_vary else ""
    expected = " or ".join(map(str, allowed)) + (" after its time axis" if is_varying(x) else "")
    raise ValueError(f"{name} has shape {shape}, but must be {meaning}: {expected}.{hint}")


def check_constant(name: str, x: object) -> None:
    """Refuses a varying `x`."""
    if is_varying(x):
        raise ValueError(f"{name} cannot vary with time.")


def check_count(name: str, x: object) -> int:
    """Requires a positive whole number that is known before tracing."""
    if is_traced(x):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced. Make it static.")
    number = x.item() if getattr(x, "shape", None) == () and hasattr(x, "item") else x
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or number < 1:
        raise ValueError(f"{name} must be a positive whole number, but got {x!r}.")
    if int(number) >= 2**31:
        raise ValueError(f"{name} is {number:,}, but can be at most {2**31 - 1:,}.")
    return int(number)


def check_choice(name: str, x: object, choices: tuple[str, ...]) -> None:
    """Requires one of some strings."""
    if not isinstance(x, str) or x not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {x!r}.")


def check_index(name: str, x: Index, size: int) -> None:
    """Requires a whole number from 0 to `size - 1`, as far as that can be seen."""
    if not isinstance(x, jax.core.Tracer):  # A live loop comes here several times at each step.
        number = np.asarray(x)
        if number.shape == () and number.dtype.kind in "iu" and 0 <= number.item() < size:
            return
    if np.shape(x) != () or not jnp.issubdtype(jnp.result_type(x), jnp.integer):
        raise ValueError(f"{name} must be one whole number, but got {x!r}.")
    must = f"lie between 0 and {size - 1}, since numbering starts at 0"
    Checks().entries(name, x, lambda a: (a >= 0) & (a < size), must)


def as_labels(name: str, labels: object, count: int) -> tuple[str, ...] | None:
    """Requires `count` different labels in a definite order, unless there are none."""
    if labels is None:
        return None
    ordered = labels if isinstance(labels, Iterable) and not isinstance(labels, str | set) else ()
    texts = tuple(map(str, ordered))
    if len(texts) != count or len(set(texts)) != count:
        raise ValueError(f"{name} must list {count} different names in order, but got {labels!r}.")
    return texts
