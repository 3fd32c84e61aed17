"""Linear-Gaussian systems: x' = A x + B u + offset + N(0, noise)."""

import numbers
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.records import record, static
from dfpd_jax.core.varying import common_duration, step_shape
from dfpd_jax.linear.arrays import (
    Size,
    as_array,
    as_covariance,
    check_array,
    check_covariance,
    check_rank,
    side,
)
from dfpd_jax.xla.operations import dot


class _StateSpace(Protocol):
    """A system from SciPy or python-control."""

    A: Table
    B: Table
    dt: float | None


@record
class Model:
    """How a linear system moves. Build it with `model`, which describes the fields."""

    A: Table
    B: Table
    offset: Table
    noise: Table
    hidden: int = static(default=0)

    @property
    def order(self) -> int:
        """The number of states, the hidden ones included."""
        return side("A", self.A)

    @property
    def size(self) -> Size:
        """The numbers of states that are seen, and of inputs."""
        return Size(self.order - self.hidden, step_shape(self.B)[-1])

    def check(self, checks: Checks, size: Size, name: str = "the model") -> None:
        """Checks the values and the shapes, and that the model has the ideal's `size`."""
        order = self.order
        common_duration(model=self)
        check_array(checks, "A", self.A, (order, order), "[state, state]")
        check_array(checks, "B", self.B, (order, max(self.size.inputs, 1)), "[state, input]")
        check_array(checks, "offset", self.offset, (order,), "[state]")
        check_covariance(checks, "noise", self.noise, order, "state")
        check_rank(checks, "noise", self.noise)
        if self.size != size:
            raise ValueError(f"The ideal is for {size}, but {name} has {self.size}.")

    def mean(self, state: Array, action: Array) -> Array:
        """`[X]`, the next state's mean after `state`, `[X]`, and `action`, `[U]`, at one step."""
        moved = dot(self.A, state) + dot(self.B, action)
        return moved if self.offset is None else moved + self.offset

    def drift(self, state: Array) -> Array:
        """`[X]`, the mean change of `state` without an action, exact even if it hardly moves."""
        moved = dot(self.A - jnp.eye(self.order, dtype=self.A.dtype), state)
        return moved if self.offset is None else moved + self.offset


def model(
    A: Table | _StateSpace, B: Table = None, *, noise: Table, offset: Table = None, hidden: int = 0
) -> Model:
    """Builds the system `x' = A @ x + B @ u + offset + N(0, noise)`. Any array may be `varying`.

    Args:
        A: `[X, X]`. Or, without `B`, a discrete-time state-space object from SciPy or
            python-control, whose outputs are ignored since the rule sees the state.
        B: `[X, U]`, or `[X]` for one input.
        noise: `[X, X]`, a covariance, which may be singular, or `[X]`, its diagonal.
        offset: `[X]`. By default 0.
        hidden: How many of the last states no agent sees and no ideal judges. Only a true model
            can have them.

    Returns:
        A model with `X` states and `U` inputs.

    Raises:
        ValueError: If a shape or a concrete value is wrong, or the system is in continuous time.

    Example:
        >>> print(dfpd.linear.model([[1.0, 0.1], [0.0, 1.0]], [0.0, 0.1], noise=[0.01, 0.02]).size)
        2 states and 1 input
    """
    if B is None:
        A, B = _matrices(A)
    A = as_array("A", A, 2)
    order = side("A", A)
    if not isinstance(hidden, numbers.Integral) or not 0 <= hidden < order:
        raise ValueError(
            f"hidden must be a whole number from 0 to {order - 1}, but got {hidden!r}."
        )
    noise = as_covariance("noise", noise)
    side("noise", noise)
    result = Model(
        A=A,
        B=as_array("B", B, 2),
        offset=as_array("offset", offset, 1),
        noise=noise,
        hidden=int(hidden),
    )
    result.check(Checks(), result.size)
    return result


def _matrices(system: _StateSpace) -> tuple[Table, Table]:
    if not all(hasattr(system, name) for name in ("A", "B", "dt")):
        raise ValueError(
            "model needs A and B, or one state-space object with the attributes A, B and dt, but "
            f"got only a {type(system).__name__}. Convert a transfer function to state space first."
        )
    if not system.dt:  # SciPy marks continuous time by None, and python-control by 0.
        raise ValueError(
            f"The system has dt={system.dt}, so it is not in discrete time. Discretise it first, "
            "with system.to_discrete(dt) in SciPy or system.sample(dt) in python-control."
        )
    return system.A, system.B


def require_model(name: str, x: object, *, may_hide: bool = False) -> None:
    """Refuses anything but a linear model."""
    if not isinstance(x, Model):
        raise ValueError(
            f"{name} must come from dfpd.linear.model(), but got a {type(x).__name__}."
        )
    if x.hidden and not may_hide:
        raise ValueError(f"{name} has hidden states, which only a true model can have.")
