"""A trace as one flat list of operations, which can be run in parts and with changes."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.choices import MARKS
from dfpd_jax.xla.primitives import Atom, type_of
from dfpd_jax.xla.tracing import called, is_partitionable

JAX = Path(jax.__file__).parent

# From an operation and its operands, its results.
type Apply = Callable[[JaxprEqn, list[Array]], list[Array]]


def bind(operation: JaxprEqn, operands: list[Array]) -> list[Array]:
    """What an operation usually does."""
    primitive = operation.primitive
    if primitive in MARKS:
        return operands[:1]
    with jax.threefry_partitionable(is_partitionable(operation.ctx)):
        results = primitive.bind(*operands, **primitive.get_bind_params(operation.params))
    return list(results) if primitive.multiple_results else [results]


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Those that are not literal numbers."""
    return [x for x in atoms if not isinstance(x, Literal)]


def live(
    operations: Sequence[JaxprEqn],
    outputs: Iterable[Atom],
    operands: Callable[[JaxprEqn], Iterable[Atom]] = lambda x: x.invars,
) -> list[JaxprEqn]:
    """The operations that have an effect, or lead to one or to an output by their `operands`."""
    wanted, needed = set(variables(outputs)), []
    for operation in reversed(operations):
        if operation.effects or wanted.intersection(operation.outvars):
            needed.append(operation)
            wanted.update(variables(operands(operation)))
    return needed[::-1]


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations that lead from `inputs`, and the arrays in `fixed`, to `outputs`."""

    inputs: list[Var]
    operations: list[JaxprEqn]
    outputs: Sequence[Atom]
    fixed: dict[Var, Array]

    def __call__(self, arrays: Sequence[Array], apply: Apply = bind) -> list[Array]:
        """The outputs."""
        known = self.fixed | dict(zip(self.inputs, arrays, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Array]:
            return [x.val if isinstance(x, Literal) else known[x] for x in atoms]

        for operation in self.operations:
            results = apply(operation, read(operation.invars))
            known.update(zip(operation.outvars, results, strict=True))
        return read(self.outputs)

    @property
    def shapes(self) -> list[ShapedArray]:
        """The shape and the dtype of each output."""
        return list(map(type_of, self.outputs))

    def split(self, count: int) -> tuple[Program, Program]:
        """The work that needs only the first `count` inputs, and the rest.

        The second program takes the outputs of the first, and then the other inputs.
        """
        early = dict.fromkeys([*self.inputs[:count], *self.fixed])
        first: list[JaxprEqn] = []
        second: list[JaxprEqn] = []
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


def _flattened(closed: ClosedJaxpr) -> Program:
    """A closed jaxpr without its dead code, and with all jitted calls but JAX's own written out."""
    operations, fixed = [], {}

    def copy(closed: ClosedJaxpr, inputs: Sequence[Atom]) -> Sequence[Atom]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = own = Var(var.aval)
            fixed[own] = array

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [x if isinstance(x, Literal) else names[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = renamed(equation.invars)
            if equation.primitive.name == "jit" and not home(equation).is_relative_to(JAX):
                results = copy(called(equation), operands)
            else:
                results = fresh = [Var(x.aval) for x in equation.outvars]
                operations.append(equation.replace(invars=operands, outvars=fresh))
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    inputs = [Var(x.aval) for x in closed.jaxpr.invars]
    outputs = copy(closed, inputs)
    return Program(inputs, live(operations, outputs), outputs, fixed)


def home(call: JaxprEqn) -> Path:
    """The file that holds the function of a call."""
    return Path(called(call).jaxpr.debug_info.func_filename or "")


def traced[R](function: Callable[..., R], *args: PyTree) -> tuple[Program, R]:
    """The program from the leaves of `args` to those of the results, and the results' shapes."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return _flattened(closed), shapes
