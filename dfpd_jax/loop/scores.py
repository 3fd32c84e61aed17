"""Scores: the means of a problem's measures over a run, with their standard errors."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, PyTree
from dfpd_jax.core import display
from dfpd_jax.core.checks import nan_unless
from dfpd_jax.core.records import record, static
from dfpd_jax.loop.spans import Axes

_KINDS = {None: "means per step", "step": "means at each step", "episode": "means per episode"}


@record
class Score:
    """The means of a problem's measures, each of which is also an attribute.

    A tabular problem measures `state_share` `[S]`, the share of the states reached, `action_share`
    `[A]`, `occupancy` `[S, A]`, and `cost`, which is `stage_cost` on the true model plus
    `rule_cost`, KL(rule || ideal rule). A linear problem has `state_mean` and `state_square` `[X]`,
    and `action_mean` and `action_square` `[U]`, in place of the shares. All are means per step,
    unless they have a first axis for the step or the episode. By episode, costs are sums, and there
    are also `length` `[episodes]` and, if the problem is tabular, `ending_share` `[episodes, S]`.

    Attributes:
        measures: The means, by name.
        error: Their standard errors, with the same attributes. They are NaN after a single run,
            and differentiation treats them as constants.
        converged: False, with every number NaN, if traced input was invalid or the agent failed.
        axes: The names and labels of the measures' axes.
        runs: The number of runs, or None for an exact score.
        first_axis: "step" or "episode" if every measure starts with that axis, and otherwise None.
    """

    measures: dict[str, Array]
    error: Score | None
    converged: Array
    axes: Axes = static(repr=False)
    runs: int | None = static()
    first_axis: str | None = static(default=None, repr=False)

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The means with their errors, by the labels of their axes."""
        basis = "exact" if self.runs is None else f"from {display.count(self.runs, 'run')}"
        errors = self.error.measures if self.error and (self.runs or 0) > 1 else {}
        kind = "standard errors" if self.error is None else _KINDS[self.first_axis]
        yield f"Score: {kind}{' +- standard errors' * bool(errors)}, {basis}"
        if self.first_axis:
            yield from self._over_time(errors)
            return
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

    def _over_time(self, errors: dict[str, Array]) -> Iterator[str]:
        """The scalar measures at evenly spaced times, from the first to the last."""
        series = {name: x for name, x in self.measures.items() if x.ndim == 1}
        yield from display.facts(
            {name: display.shaped(x) for name, x in self.measures.items() if name not in series}
        )
        length = max(map(len, series.values()), default=0)
        times = np.linspace(0, length - 1, min(length, display.ROWS)).round().astype(int)

        def cells(name: str) -> list[str]:
            error = display.corner(errors[name], times) if name in errors else None
            return display.cells(display.corner(series[name], times), error)

        columns = [(name, cells(name)) for name in series]
        yield from display.table(str(self.first_axis), times.tolist(), columns)

    def __getattr__(self, name: str) -> Array:
        """A measure."""
        measures = self.__dict__.get("measures", {})
        if name not in measures:
            raise AttributeError(f"This score has no {name!r}. It measures {', '.join(measures)}.")
        return measures[name]

    def __dir__(self) -> list[str]:
        """Offers the measures for completion."""
        return [*object.__dir__(self), *self.measures]


def free_of_nan(measures: PyTree) -> Array:
    """Whether no leaf of `measures` holds a NaN."""
    return ~jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(measures)], bool).any()


def check_names(measures: Iterable[object], taken: Iterable[str] = ()) -> None:
    """Refuses a measure that the score's own attributes, or the names `taken`, would hide."""
    ours = [*(field.name for field in dataclasses.fields(Score)), *taken]
    for name in measures:
        if not isinstance(name, str):
            raise ValueError(f"A measure's name must be a string, but one is {name!r:.80}.")
        if name in ours or hasattr(Score, name):
            raise ValueError(
                f"The problem has a measure called {name!r}, but score.{name} has a meaning of "
                "its own. Rename the measure."
            )


def build_score(
    means: dict[str, Array],
    errors: dict[str, Array],
    valid: Flag,
    axes: Axes,
    runs: int | None,
    first_axis: str | None = None,
) -> Score:
    """A score that is spoilt as a whole unless it is `valid` and free of NaN."""
    valid = free_of_nan(means) & valid
    error = Score(
        measures=nan_unless(errors, valid),
        error=None,
        converged=valid,
        axes=axes,
        runs=runs,
        first_axis=first_axis,
    )
    return dataclasses.replace(error, measures=nan_unless(means, valid), error=error)
