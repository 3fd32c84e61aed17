"""A trace as one flat list of operations, which can be run in parts and with changes."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Literal, Var

from dfpd_jax.xla.choices import MARKS
from dfpd_jax.xla.tracing import called, is_partitionable

JAX = Path(jax.__file__).parent

# From an operation and its operands, its results.
Apply = Callable[[Any, list[Any]], list[Any]]


def bind(operation: Any, operands: list[Any]) -> list[Any]:
    """What an operation usually does."""
    primitive = operation.primitive
    if primitive in MARKS:
        return operands[:1]
    with jax.threefry_partitionable(is_partitionable(operation.ctx)):
        results = primitive.bind(*operands, **primitive.get_bind_params(operation.params))
    return list(results) if primitive.multiple_results else [results]


def variables(atoms: Iterable[Any]) -> list[Any]:
    """Those that are not literal numbers."""
    return [x for x in atoms if not isinstance(x, Literal)]


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations that lead from `inputs`, and the arrays in `fixed`, to `outputs`."""

    inputs: list[Any]
    operations: list[Any]
    outputs: list[Any]
    fixed: dict[Any, Any]

    def __call__(self, arrays: Sequence[Any], apply: Apply = bind) -> list[Any]:
        """The outputs."""
        known = self.fixed | dict(zip(self.inputs, arrays, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else known[x] for x in atoms]

        for operation in self.operations:
            results = apply(operation, read(operation.invars))
            known.update(zip(operation.outvars, results, strict=True))
        return read(self.outputs)

    @property
    def shapes(self) -> list[Any]:
        """The shape and the dtype of each output."""
        return [x.aval for x in self.outputs]

    def split(self, count: int) -> tuple[Program, Program]:
        """The work that needs only the first `count` inputs, and the rest.

        The second program takes the outputs of the first, and then the other inputs.
        """
        early = dict.fromkeys([*self.inputs[:count], *self.fixed])
        first: list[Any] = []
        second: list[Any] = []
        for operation in self.operations:
            ready = all(x in early for x in variables(operation.invars)) and not operation.effects
            (first if ready else second).append(operation)
            early |= dict.fromkeys(operation.outvars if ready else ())
        used = {*variables(self.outputs), *(x for y in second for x in variables(y.invars))}
        between = [x for x in early if x in used and x not in self.fixed]
        return (
            Program(self.inputs[:count], first, between, self.fixed),
            Program(between + self.inputs[count:], second, self.outputs, self.fixed),
        )


def _flattened(closed: Any) -> Program:
    """A closed jaxpr without its dead code, and with all jitted calls but JAX's own written out."""
    operations, fixed = [], {}

    def copy(closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = Var(var.aval)
            fixed[names[var]] = array

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, Literal) else names[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = renamed(equation.invars)
            if equation.primitive.name == "jit" and not home(equation).is_relative_to(JAX):
                results = copy(called(equation), operands)
            else:
                results = [Var(x.aval) for x in equation.outvars]
                operations.append(equation.replace(invars=operands, outvars=results))
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    inputs = [Var(x.aval) for x in closed.jaxpr.invars]
    outputs = copy(closed, inputs)
    wanted, needed = set(variables(outputs)), []
    for operation in reversed(operations):
        if operation.effects or wanted.intersection(operation.outvars):
            needed.append(operation)
            wanted.update(variables(operation.invars))
    return Program(inputs, needed[::-1], outputs, fixed)


def home(call: Any) -> Path:
    """The file that holds the function of a call."""
    return Path(called(call).jaxpr.debug_info.func_filename or "")


def traced(function: Callable[..., Any], *args: Any) -> tuple[Program, Any]:
    """The program from the leaves of `args` to those of the results, and the results' shapes."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return _flattened(closed), shapes
