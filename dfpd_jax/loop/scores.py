"""Scores: the means of a problem's measures over a run, with their standard errors."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core import display
from dfpd_jax.core.checks import spoil
from dfpd_jax.core.kernels import add_compensated
from dfpd_jax.core.records import record, static
from dfpd_jax.loop.visits import Visits, is_visits

# For each measure that is not a scalar: its name, and the name and labels of each of its axes.
Axes = tuple[tuple[str, tuple[tuple[str, tuple[Any, ...]], ...]], ...]

# Up to here a plain float32 sum is good to four digits at worst, and typically six.
_PLAIN_SUM_STEPS = 1024
# Counting in a table is quicker than sorting a list, up to this many entries for each step.
_COUNTED = 16


@record
class Score:
    """Means per step of a problem's measures, each of which is also an attribute.

    A tabular problem measures `state_share` `[S]`, the share of the states reached, `action_share`
    `[A]`, `occupancy` `[S, A]`, and `cost`, which is `stage_cost` on the true model plus
    `rule_cost`, KL(rule || ideal rule).

    Attributes:
        measures: The means, by name.
        error: Their standard errors, with the same attributes. They are NaN after a single run,
            and differentiation treats them as constants.
        converged: False, with every number NaN, if traced input was invalid or the agent failed.
        axes: The names and labels of the measures' axes.
        runs: The number of runs, or None for an exact score.
    """

    measures: dict[str, Array]
    error: "Score | None"
    converged: Any
    axes: Axes = static(repr=False)
    runs: int | None = static()

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The means with their errors, by the labels of their axes."""
        basis = "exact" if self.runs is None else f"from {display.count(self.runs, 'run')}"
        errors = self.error.measures if self.error and (self.runs or 0) > 1 else {}
        kind = "standard errors" if self.error is None else "means per step"
        yield f"Score: {kind}{' +- standard errors' * bool(errors)}, {basis}"
        tables = {name: x for name, x in self.measures.items() if x.ndim in (1, 2)}
        yield from display.facts(
            {
                name: display.shaped(x) if x.ndim else display.number(x, errors.get(name))
                for name, x in self.measures.items()
                if name not in tables
            }
        )
        for name, x in sorted(tables.items(), key=lambda item: item[1].ndim):
            (axis, rows), *others = dict(self.axes).get(name) or [("", range(n)) for n in x.shape]
            if others:
                yield from display.matrix(name, rows, others[0][1], x, errors.get(name))
            else:
                yield from display.table(axis, rows, [(name, display.cells(x, errors.get(name)))])

    def __getattr__(self, name: str) -> Array:
        """A measure."""
        measures = self.__dict__.get("measures", {})
        if name not in measures:
            raise AttributeError(f"This score has no {name!r}. It measures {', '.join(measures)}.")
        return measures[name]

    def __dir__(self) -> list[str]:
        """Offers the measures for completion."""
        return [*object.__dir__(self), *self.measures]


def free_of_nan(measures: Any) -> Array:
    """Whether no leaf of `measures` holds a NaN."""
    return ~jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(measures)], bool).any()


def build_score(
    means: dict[str, Array], errors: dict[str, Array], valid: Any, axes: Axes, runs: int | None
) -> Score:
    """A score that is spoilt as a whole unless it is `valid` and free of NaN."""
    valid = valid & free_of_nan(means)
    error = Score(measures=spoil(errors, valid), error=None, converged=valid, axes=axes, runs=runs)
    return Score(measures=spoil(means, valid), error=error, converged=valid, axes=axes, runs=runs)


def time_average(step: Callable[[Any, Array], tuple[Any, Any]], start: Any, steps: int) -> Any:
    """The mean over time of what `step(carry, t) -> (carry, terms)` gives.

    Memory does not grow with `steps`, except that visits to a table which is much larger than the
    run stay a list.
    """
    step = jax.jit(step)  # It is called twice, and this traces it once.
    shapes, structure = jax.tree.flatten(jax.eval_shape(step, start, jnp.int32(0))[1], is_visits)

    def empty(x: Any) -> Any:
        if is_visits(x):
            return jnp.zeros(x.size, jnp.int32) if x.size <= _COUNTED * steps else None
        zero = jnp.zeros(x.shape, jnp.result_type(x.dtype, float))
        return zero, zero

    def add(total: Any, term: Any) -> Any:
        if is_visits(term):
            return None if total is None else total.at[term.places].add(1)
        if steps <= _PLAIN_SUM_STEPS:
            return total[0] + term, total[1]
        return add_compensated(total[0], total[1], term)

    def advance(state: Any, t: Array) -> tuple[Any, Any]:
        carry, terms = step(state[0], t)
        pairs = list(zip(state[1], jax.tree.leaves(terms, is_visits), strict=True))
        listed = [term.places if total is None else None for total, term in pairs]
        return (carry, [add(*pair) for pair in pairs]), listed

    def mean(x: Any, total: Any, places: Any) -> Any:
        if not is_visits(x):
            return total[0] / steps
        amount = jnp.asarray(1 / steps, x.amount.dtype)
        if total is None:
            return Visits(places=places, amount=amount, shape=x.shape)
        return (total * amount).reshape(x.shape)

    first = start, list(map(empty, shapes))
    (_, totals), listed = jax.lax.scan(advance, first, jnp.arange(steps, dtype=jnp.int32))
    return jax.tree.unflatten(structure, map(mean, shapes, totals, listed))
