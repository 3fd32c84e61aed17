"""Adding up what each step measures: over a run, step by step, or over an episode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.loop.visits import Visits, is_visits
from dfpd_jax.xla.operations import add_compensated, one_hot

# From a carry and the time, the next carry and a pytree of terms: arrays or `Visits`.
Step = Callable[[Any, Array], tuple[Any, Any]]

# Up to this many entries, adding a whole table is quicker than finding one entry.
_SMALL_TABLE = 32
# Counting in a table is quicker than sorting a list, up to this many entries for each step.
_COUNTED = 16
# A plain sum, which is quicker than a compensated one, serves if its error is below this share.
_PLAIN_ERROR = 1e-12


def _real(x: Any) -> Array:
    return jnp.asarray(x, jnp.result_type(x, float))


def _empty(term: Any) -> Any:
    """A sum of no terms: whole counts, or a number and what rounding has dropped from it."""
    if is_visits(term):
        return jnp.zeros(term.size, jnp.int32)
    return (jnp.zeros(term.shape, jnp.result_type(term.dtype, float)),) * 2


def _add(total: Any, term: Any, steps: int) -> Any:
    if not is_visits(term):
        if steps * jnp.finfo(total[0].dtype).eps <= _PLAIN_ERROR:
            return total[0] + term, total[1]
        return add_compensated(total[0], total[1], term)
    if term.size <= _SMALL_TABLE:
        return total + one_hot(term.places, term.size)
    return total.at[term.places].add(1)


def _divided(term: Any, total: Any, divisor: Any) -> Array:
    if is_visits(term):
        return total.astype(term.amount.dtype).reshape(term.shape) / divisor
    return total[0] / divisor


def _listed(term: Visits, places: Array, divisor: Any) -> Visits:
    return Visits(places=places, amount=jnp.ones((), term.amount.dtype) / divisor, shape=term.shape)


def time_average(step: Step, start: Any, steps: int) -> tuple[Any, Any]:
    """The last carry, and the mean of the terms over time.

    Memory does not grow with `steps`, except that visits to a table which is much larger than the
    run stay a list.
    """
    step = jax.jit(step)  # It is called twice, and this traces it once.
    shapes, structure = jax.tree.flatten(jax.eval_shape(step, start, jnp.int32(0))[1], is_visits)

    def advance(state: Any, _: None) -> tuple[Any, Any]:
        t, carry, totals = state
        carry, terms = step(carry, t)
        pairs = list(zip(totals, jax.tree.leaves(terms, is_visits), strict=True))
        totals = [None if total is None else _add(total, term, steps) for total, term in pairs]
        return (t + 1, carry, totals), [x.places if total is None else None for total, x in pairs]

    def mean(term: Any, total: Any, places: Any) -> Any:
        return _listed(term, places, steps) if total is None else _divided(term, total, steps)

    most = max(_COUNTED * steps, _SMALL_TABLE)
    totals = [None if is_visits(x) and x.size > most else _empty(x) for x in shapes]
    first: Any = jnp.int32(0), start, totals
    (_, last, totals), listed = jax.lax.scan(advance, first, length=steps)
    return last, jax.tree.unflatten(structure, map(mean, shapes, totals, listed, strict=True))


def each_step(step: Step, start: Any, steps: int) -> tuple[Any, Any]:
    """The last carry, and the terms with a first axis for time."""

    def advance(carry: Any, t: Array) -> tuple[Any, Any]:
        carry, terms = step(carry, t)
        return carry, alone(terms)

    return jax.lax.scan(advance, start, jnp.arange(steps, dtype=jnp.int32))


def alone(terms: Any) -> Any:
    """One step's terms, in the form of a mean."""

    def mean(x: Any) -> Any:
        return _listed(x, x.places[None], 1) if is_visits(x) else _real(x)

    return jax.tree.map(mean, terms, is_leaf=is_visits)


def add_up_until(
    ended: Callable[[Any], Array], step: Step, start: Any, steps: int, averaged: tuple[str, ...]
) -> tuple[Any, dict[str, Any], Array]:
    """Takes steps until `ended(carry)`, and at most `steps`. Each gives a dict of terms.

    Returns:
        The last carry; the terms' sums, or for those that are `averaged` their means; and the
        number of steps taken.
    """
    step = jax.jit(step)
    shapes = jax.eval_shape(step, start, jnp.int32(0))[1]
    # A batch of these loops copies its totals at every step, so each takes its smaller form.
    lists = {name for name, x in shapes.items() if is_visits(x) and x.size > steps}

    def advance(state: Any) -> Any:
        t, carry, totals = state
        carry, terms = step(carry, t)
        now = jnp.arange(steps, dtype=jnp.int32) == t
        totals = {
            name: jnp.where(now, x.places, totals[name])
            if name in lists
            else _add(totals[name], x, steps)
            for name, x in terms.items()
        }
        return t + 1, carry, totals

    totals = {
        name: jnp.full(steps, x.size, jnp.int32) if name in lists else _empty(x)
        for name, x in shapes.items()
    }
    length, last, totals = jax.lax.while_loop(
        lambda state: (state[0] < steps) & ~ended(state[1]), advance, (jnp.int32(0), start, totals)
    )
    sums = {
        name: (_listed if name in lists else _divided)(
            x, totals[name], length if name in averaged else 1
        )
        for name, x in shapes.items()
    }
    return last, sums, length
