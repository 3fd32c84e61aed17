"""Adding up what each step measures: over a run, step by step, or over an episode."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Index, PyTree
from dfpd_jax.loop.visits import Term, Visits, is_visits
from dfpd_jax.xla.operations import add_compensated, one_hot

type Step[Carry] = Callable[[Carry, Array], tuple[Carry, PyTree]]
"""From a carry and the time, the next carry and a pytree of terms: arrays or `Visits`."""

# Up to this many entries, adding a whole table is quicker than finding one entry.
_SMALL_TABLE = 32
# Counting in a table is quicker than sorting a list, up to this many entries for each step.
_COUNTED = 16
# A plain sum, which is quicker than a compensated one, serves if its error is below this share.
_PLAIN_ERROR = 1e-12


class _Total(NamedTuple):
    """The terms so far, and what rounding has dropped from their sum if that can matter."""

    value: Array
    lost: Array | None = None


type _Tally[Carry] = tuple[Array, Carry, list[_Total | None]]
"""The time, the carry, and each term's total, or None for visits that stay a list."""

type _NamedTally[Carry] = tuple[Array, Carry, dict[str, _Total]]
"""The same by name. For visits that stay a list, the total holds their places."""


def _empty(term: jax.ShapeDtypeStruct | Visits, steps: int) -> _Total:
    """A sum of no terms, to which `steps` may be added. Visits are counted in whole numbers."""
    if is_visits(term):
        return _Total(jnp.zeros(term.size, jnp.int32))
    zero = jnp.zeros(term.shape, jnp.result_type(term.dtype, float))
    return _Total(zero, None if steps * jnp.finfo(zero.dtype).eps <= _PLAIN_ERROR else zero)


def _add(total: _Total, term: Term) -> _Total:
    if not is_visits(term):
        if total.lost is None:
            return _Total(total.value + term)
        return _Total(*add_compensated(total.value, total.lost, term))
    if term.size <= _SMALL_TABLE:
        return _Total(total.value + one_hot(term.places, term.size))
    return _Total(total.value.at[term.places].add(1))


def _divided(term: jax.ShapeDtypeStruct | Visits, total: Array, divisor: Index) -> Array:
    if is_visits(term):
        total = total.astype(term.amount.dtype).reshape(term.shape)
    return total / divisor


def _listed(term: Visits, places: Array, divisor: Index) -> Visits:
    return Visits(places=places, amount=jnp.ones((), term.amount.dtype) / divisor, shape=term.shape)


def time_average[Carry](step: Step[Carry], start: Carry, steps: int) -> tuple[Carry, PyTree]:
    """The last carry, and the mean of the terms over time.

    Memory does not grow with `steps`, except that visits to a table which is much larger than the
    run stay a list.
    """
    step = jax.jit(step)  # It is called twice, and this traces it once.
    shapes, structure = jax.tree.flatten(jax.eval_shape(step, start, jnp.int32(0))[1], is_visits)

    def advance(tally: _Tally[Carry], _: None) -> tuple[_Tally[Carry], PyTree]:
        t, carry, totals = tally
        carry, terms = step(carry, t)
        pairs = list(zip(totals, jax.tree.leaves(terms, is_visits), strict=True))
        totals = [None if total is None else _add(total, term) for total, term in pairs]
        return (t + 1, carry, totals), [x.places if total is None else None for total, x in pairs]

    most = max(_COUNTED * steps, _SMALL_TABLE)
    totals = [None if is_visits(x) and x.size > most else _empty(x, steps) for x in shapes]
    first = jnp.int32(0), start, totals
    (_, last, totals), listed = jax.lax.scan(advance, first, length=steps)
    means = [
        _divided(x, total.value, steps) if total is not None else _listed(x, places, steps)
        for x, total, places in zip(shapes, totals, listed, strict=True)
    ]
    return last, jax.tree.unflatten(structure, means)


def each_step[Carry](step: Step[Carry], start: Carry, steps: int) -> tuple[Carry, PyTree]:
    """The last carry, and the terms with a first axis for time."""

    def advance(carry: Carry, t: Array) -> tuple[Carry, PyTree]:
        carry, terms = step(carry, t)
        return carry, alone(terms)

    return jax.lax.scan(advance, start, jnp.arange(steps, dtype=jnp.int32))


def alone[Terms](terms: Terms) -> Terms:
    """One step's terms, in the form of a mean."""

    def mean(x: Term) -> Term:
        if is_visits(x):
            return _listed(x, x.places[None], 1)
        return jnp.asarray(x, jnp.result_type(x, float))

    return jax.tree.map(mean, terms, is_leaf=is_visits)


def add_up_until[Carry](
    ended: Callable[[Carry], Array],
    step: Step[Carry],
    start: Carry,
    steps: int,
    averaged: tuple[str, ...],
) -> tuple[Carry, dict[str, Term], Array]:
    """Takes steps until `ended(carry)`, and at most `steps`. Each gives a dict of terms.

    Returns:
        The last carry; the terms' sums, or for those that are `averaged` their means; and the
        number of steps taken.
    """
    step = jax.jit(step)
    shapes = jax.eval_shape(step, start, jnp.int32(0))[1]
    # A batch of these loops copies its totals at every step, so each takes its smaller form.
    lists = {name for name, x in shapes.items() if is_visits(x) and x.size > steps}

    def advance(tally: _NamedTally[Carry]) -> _NamedTally[Carry]:
        t, carry, totals = tally
        carry, terms = step(carry, t)
        now = jnp.arange(steps, dtype=jnp.int32) == t
        totals = {
            name: _Total(jnp.where(now, x.places, totals[name].value))
            if name in lists
            else _add(totals[name], x)
            for name, x in terms.items()
        }
        return t + 1, carry, totals

    totals = {
        name: _Total(jnp.full(steps, x.size, jnp.int32)) if name in lists else _empty(x, steps)
        for name, x in shapes.items()
    }
    length, last, totals = jax.lax.while_loop(
        lambda tally: (tally[0] < steps) & ~ended(tally[1]), advance, (jnp.int32(0), start, totals)
    )
    sums = {
        name: (_listed if name in lists else _divided)(
            x, totals[name].value, length if name in averaged else 1
        )
        for name, x in shapes.items()
    }
    return last, sums, length
