"""Running a program with a change at some of its marked choices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn, Var

from dfpd_jax.aliases import Shape
from dfpd_jax.xla.choices import DRAW
from dfpd_jax.xla.jumps import Cause
from dfpd_jax.xla.primitives import Atom, type_of
from dfpd_jax.xla.programs import Program, bind

# From a mark's number and an array, the array to go on with.
type Change = Callable[[int, Array], Array]


class Mark(NamedTuple):
    """A marked choice.

    Attributes:
        operation: The one that stands for it in its program.
        shape: That of its table of options.
        drawn: Whether it is a draw, and not a contest.
        soft: Whether it is a contest whose rule is a softmax.
        whole: Whether it is a draw that accounts for every choice on the way to it.
    """

    operation: JaxprEqn
    shape: Shape
    drawn: bool
    soft: bool = False
    whole: bool = False


def marks_of(program: Program, causes: frozenset[Cause]) -> list[Mark]:
    """Those that are among the `causes` of a `jumps.Flow`, in order."""
    chosen = (x for x in program.operations if x.outvars and x.outvars[0] in causes)
    return [Mark(x, type_of(x.invars[1]).shape, x.primitive is DRAW, **x.params) for x in chosen]


def steer(
    program: Program,
    marks: Sequence[Mark],
    arrays: Sequence[Array],
    *,
    at_mark: Callable[[int, list[Array]], Array],
    at_choice: Change,
    at_rule: Change,
) -> list[Array]:
    """The program's outputs.

    Args:
        program: The program.
        marks: Some of its marks.
        arrays: Its inputs.
        at_mark: From a mark's number and its operands, its result.
        at_choice: Changes what was chosen. A draw is changed already where it is made, since an
            agent may also keep it in its memory.
        at_rule: Changes the probabilities of a whole draw.
    """
    places: dict[Atom, int] = {x.operation.outvars[0]: i for i, x in enumerate(marks)}
    draws = {x.operation.invars[0]: i for i, x in enumerate(marks) if x.drawn}
    rules = {x.operation.invars[1]: i for i, x in enumerate(marks) if x.whole}
    changes = (places | draws, at_choice), (rules, at_rule)

    def changed(var: Var, x: Array) -> Array:
        for table, change in changes:
            x = change(table[var], x) if var in table else x
        return x

    def apply(operation: JaxprEqn, given: list[Array]) -> list[Array]:
        place = places.get(operation.outvars[0]) if operation.outvars else None
        results = bind(operation, given) if place is None else [at_mark(place, given)]
        return list(map(changed, operation.outvars, results, strict=True))

    return program(arrays, apply)
