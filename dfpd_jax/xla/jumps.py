"""Finding where a run jumps as its numbers move, which differentiating it would miss.

A jump is a step from a real number that moves to something discrete: a comparison, an argmax or a
draw. One that is marked can be allowed for. Any other, in a user's code, is hidden. This library's
own code marks its jumps, and its other comparisons only choose between equal formulas.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from dfpd_jax.xla.choices import MARKS
from dfpd_jax.xla.primitives import Atom, type_of
from dfpd_jax.xla.programs import JAX, Program, home
from dfpd_jax.xla.tracing import CALLS, everywhere, writes

_OURS = Path(__file__).parents[1]
# The functions of these parts of JAX are continuous, however they are worked out.
_SMOOTH = [JAX / "_src" / x for x in ("nn", "scipy", "ops/special.py", "numpy/linalg.py")]
_STAIRS = {"sign", "floor", "ceil", "round", "rem"}
# These have no derivative in one of JAX's two modes, and the estimator needs both.
_OPAQUE = {"while", "custom_vjp_call", "pure_callback", "io_callback", "new_ref"}

PAST, FRESH = 1, 2


type Cause = Var | Hidden
"""A jump: a mark, by the variable of its result, or a hidden one."""


class Flow(NamedTuple):
    """What reaches a variable.

    Attributes:
        moves: Whether it has a derivative in the numbers.
        lucky: `FRESH` if it depends on this step's key, `PAST` if only on earlier ones, or 0. A
            jump that all runs share lies at isolated values of the numbers, and has no slope.
        causes: The marks and the hidden jumps that it depends on.
    """

    moves: bool = False
    lucky: int = 0
    causes: frozenset[Cause] = frozenset()


class Hidden(NamedTuple):
    """A jump that cannot be allowed for, in words."""

    where: str


def joined(flows: Sequence[Flow]) -> Flow:
    """What reaches a function of several variables."""
    moves, lucky, causes = zip(Flow(), *flows, strict=True)
    return Flow(any(moves), max(lucky), frozenset().union(*causes))


def follow(program: Program, given: Sequence[Flow]) -> list[Flow]:
    """What reaches each output."""
    start = dict(zip(program.inputs, given, strict=True))
    known = _through(program.operations, start)
    wholes = {
        x.invars[0]: x
        for x in program.operations
        if x.params.get("whole")
        for index, rule in [_read(known, x.invars)]
        if index.lucky == FRESH and rule.moves
    }
    before: dict[Atom, Flow] = {}

    def drawn(var: Var, flow: Flow) -> Flow:
        if var not in wholes:
            return flow
        before[var] = flow
        return Flow(False, FRESH, frozenset(wholes[var].outvars))

    known = _through(program.operations, start, drawn)
    outputs = _read(known, program.outputs)
    # A rule's own jumps come to pass through the action that is drawn from it.
    for index, mark in wholes.items():
        own, rule = mark.outvars[0], _read(known, mark.invars)[1].causes
        others = joined(outputs).causes | rule
        if own in rule or (before[index].causes - rule) & others:
            rule |= {Hidden("a draw in act, whose outcome is used apart from the action")}
        outputs = [x._replace(causes=x.causes | rule) if own in x.causes else x for x in outputs]
    # Flows go from operands to results, so they would miss whatever travels by a ref.
    for operation in filter(writes, everywhere(program.operations)):
        unseen = Flow(causes=frozenset({Hidden(f"a write to a ref{_place(operation)}")}))
        outputs = [joined([x, unseen]) for x in outputs]
    return outputs


def _read(known: dict[Var, Flow], atoms: Sequence[Atom]) -> list[Flow]:
    return [Flow() if isinstance(x, Literal) else known.get(x, Flow()) for x in atoms]


def _through(
    operations: Sequence[JaxprEqn],
    start: dict[Var, Flow],
    change: Callable[[Var, Flow], Flow] = lambda _, flow: flow,
    caller: JaxprEqn | None = None,
) -> dict[Var, Flow]:
    """Adds what reaches the results of `operations`, which are inside `caller` if that is given."""
    known = dict(start)
    for operation in operations:
        given = _read(known, operation.invars)
        results = _results(operation, given, caller)
        if operation.primitive in MARKS and operation.params.get("whole") and caller is None:
            results = given[:1]
        for var, flow in zip(operation.outvars, results, strict=True):
            known[var] = change(var, flow._replace(moves=flow.moves and _is_real(var)))
    return known


def _is_real(var: Var) -> bool:
    return jnp.issubdtype(type_of(var).dtype, jnp.inexact)


def _results(operation: JaxprEqn, given: list[Flow], caller: JaxprEqn | None) -> list[Flow]:
    name, flow, count = operation.primitive.name, joined(given), len(operation.outvars)

    def caused(cause: Cause) -> Flow:
        return flow._replace(causes=flow.causes | {cause})

    if name == "stop_gradient":
        return [flow._replace(moves=False)]
    if not flow.moves:
        return [flow] * count
    if operation.primitive in MARKS:
        if not flow.lucky or not given[1].moves:
            return given[:1]
        inside = Hidden(f"a choice inside a loop or a branch{_place(caller or operation)}")
        return [caused(inside if caller else operation.outvars[0])._replace(moves=given[0].moves)]

    def hidden() -> Flow:
        if _author(operation, caller) is None:
            return flow
        return caused(Hidden(f"`{name}`{_place(operation, caller)}"))

    if inner := list(jaxprs_in_params(operation.params)):
        if name in _OPAQUE:
            flow = hidden()
        return _inside(operation, inner, given, flow, caller)
    if name in _OPAQUE or (name in _STAIRS and flow.lucky):
        return [hidden()] * count
    # A moving number is hardly ever equal to a fixed one.
    apart = len({id(x) for x, y in zip(operation.invars, given, strict=True) if y.moves}) < 2
    if not flow.lucky or name == "is_finite" or (name in ("eq", "ne") and apart):
        return [flow] * count
    return [flow if _is_real(var) else hidden() for var in operation.outvars]


def _inside(
    operation: JaxprEqn, inner: list[Jaxpr], given: list[Flow], flow: Flow, caller: JaxprEqn | None
) -> list[Flow]:
    """What reaches the results of a call, a loop or a branch."""
    name, count = operation.primitive.name, len(operation.outvars)
    trusted = name == "custom_jvp_call" or (name == "jit" and _is_smooth(home(operation)))
    if trusted and all(map(_is_real, operation.outvars)) and not _has_marks(inner[0]):
        return [flow] * count
    found, caller = [], caller if caller and _calls_jax(caller) else operation
    for body in inner:
        flows = given
        if name == "cond":
            flows = [joined([x, given[0]]) for x in given[1:]]
        elif name not in CALLS:
            flows = [flow._replace(moves=_is_real(x)) for x in body.invars]
        known = dict(zip(body.invars, flows, strict=True))
        found.append(_read(_through(body.eqns, known, caller=caller), body.outvars))
    if name in CALLS or name == "cond":
        causes = Flow(causes=flow.causes) if name in _OPAQUE else Flow()
        return [joined([*flows, causes]) for flows in zip(*found, strict=True)]
    return [joined([flow, *(x for flows in found for x in flows)])] * count


def _has_marks(jaxpr: Jaxpr) -> bool:
    return any(x.primitive in MARKS for x in everywhere(jaxpr.eqns))


def _is_smooth(file: Path) -> bool:
    return any(map(file.is_relative_to, _SMOOTH))


def _calls_jax(call: JaxprEqn) -> bool:
    return call.primitive.name == "jit" and home(call).is_relative_to(JAX)


def _author(operation: JaxprEqn, caller: JaxprEqn | None) -> str | None:
    """The line of the user's code that asked for an operation, or None if it can be trusted."""
    if caller and _calls_jax(caller):
        operation = caller  # The trace of JAX's function remembers only its first caller.
    traceback = operation.source_info.traceback
    assert traceback is not None
    for frame in traceback.frames:
        file = Path(frame.file_name)
        if _is_smooth(file) or file.is_relative_to(_OURS):
            return None
        if not file.is_relative_to(JAX):
            return f"{file}:{frame.line_num}"
    return None


def _place(operation: JaxprEqn, caller: JaxprEqn | None = None) -> str:
    line = _author(operation, caller)
    return "" if line is None else f" at {line}"
