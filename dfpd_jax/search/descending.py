"""Stepping an optimiser from several points at once, and telling when it has arrived."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from dfpd_jax.search.compiling import Batched, run_all
from dfpd_jax.search.coordinates import Range, values_at

_WINDOW = 10
_LAG = 5
_MOST_PATIENCE = 8


class Descent:
    """One compiled step of an optimiser, for batches of points shared out over the cores."""

    def __init__(
        self,
        key: Array,
        objective: Callable[..., Array],
        ranges: dict[str, Range],
        example: dict[str, np.ndarray],
        size: int,
        optimizer: optax.GradientTransformation,
    ) -> None:
        """Compiles the step for batches of `size` points that are shaped like `example`."""
        self._ranges, self._size = ranges, size
        self._optimizer = optax.with_extra_args_support(optimizer)

        def step(point: Any, state: Any, number: Array, rate: Array) -> Any:
            def function(point: Any) -> Array:
                return objective(jax.random.fold_in(key, number), point)

            value, slope = jax.value_and_grad(function)(point)
            extras = {"value": value, "grad": slope, "value_fn": function}
            change, state = self._optimizer.update(slope, state, point, **extras)
            point = optax.apply_updates(point, jax.tree.map(lambda x: rate * x, change))
            return {name: ranges[name].confine(x) for name, x in point.items()}, state, value, slope

        state = jax.device_get(self._optimizer.init(example))
        self._step, _ = Batched(step, example, state, np.int32(0), np.float32(1)).compile(size)

    def init(self, points: Any) -> Any:
        """The optimiser's first state for each point."""
        return jax.device_get(jax.vmap(self._optimizer.init)(points))

    def step(
        self, points: Any, states: Any, attempts: np.ndarray, numbers: Any, rate: float, when: str
    ) -> Any:
        """The moved points and states of `attempts`, and the objective and gradient before that.

        Each attempt uses the key of its entry in `numbers`, and the optimiser's move times `rate`.
        """
        count = len(attempts)
        points, states = rows_of((points, states), attempts)
        inputs = points, states, np.full(count, numbers, np.int32), np.full(count, rate, np.float32)
        rows = np.resize(np.arange(count), (-(-count // self._size), self._size))
        parts = list(run_all(self._step, (rows_of(inputs, part) for part in rows)))
        moved, new, values, slopes = jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)
        checked = {"objective": values, "gradient": slopes, "optimiser's step": moved}
        for what, tree in checked.items():
            bad = sum((~np.isfinite(x)).reshape(count, -1).any(1) for x in jax.tree.leaves(tree))
            for row in np.flatnonzero(bad)[:1]:
                where = values_at(self._ranges, rows_of(points, row))
                raise ValueError(
                    f"The {what} is not finite at {when} of attempt {attempts[row]}, where "
                    f"{', '.join(f'{name}={x}' for name, x in where.items())}. Call the objective "
                    "directly with those values to see why. Narrower bounds may help."
                )
        return moved, new, values, slopes


def rows_of(tree: Any, rows: Any) -> Any:
    """Indexes the first axis of each leaf."""
    return jax.tree.map(lambda x: x[rows], tree)


def with_rows(tree: Any, rows: np.ndarray, new: Any) -> Any:
    """A copy of `tree` in which the `rows` of each leaf are those of `new`."""

    def replace(x: np.ndarray, part: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[rows] = part
        return x

    return jax.tree.map(replace, tree, new)


class Race:
    """The attempts' records so far, and which of them are still running.

    Attributes:
        active: The numbers of the attempts that have not retired.
        points: At each step, every attempt's point.
        values: At each step, every attempt's objective, or NaN once it has retired.
    """

    def __init__(self, starts: int, finalists: int, parameters: int) -> None:
        """`finalists` of the `starts` take the last steps. Each has so many `parameters`."""
        self.active = np.arange(starts)
        self.points: list[Any] = []
        self.values: list[np.ndarray] = []
        self._slopes: list[Any] = []
        self._finalists, self._quiet = finalists, 0
        # The more parameters share the runs, the longer a gain takes to show through the noise.
        self._patience = min(parameters**0.5, _MOST_PATIENCE)

    def record(self, points: Any, values: np.ndarray, slopes: Any) -> None:
        """Notes every attempt's point, and the objective and its gradient for the active ones."""
        unknown = np.full(len(jax.tree.leaves(points)[0]), np.nan, values.dtype)
        self.points.append(points)
        self.values.append(with_rows(unknown, self.active, values))
        self._slopes.append(with_rows(jax.tree.map(np.zeros_like, points), self.active, slopes))

    def at_rest(self) -> bool:
        """Whether the last step changed no objective without noise by more than rounding."""
        if len(self.values) < 2:
            return False
        before, after = self.values[-2:]
        return bool(np.all(abs(after - before) <= 4 * np.finfo(after.dtype).eps * abs(after)))

    def review(self) -> bool:
        """Retires the attempts that are behind and not gaining. Says whether all have stalled."""
        if len(self.values) % _LAG or len(self.values) < _WINDOW + _LAG:
            return False
        going = self._gaining()[self.active]
        self.active = self.active[going | (self._ranks() < 2 * self._finalists)]
        self._quiet = 0 if going.any() else self._quiet + 1
        return self._quiet >= self._patience

    def keep_finalists(self) -> None:
        """Retires all but the best, if there is a record to judge them by."""
        if len(self.values) >= _WINDOW:
            self.active = self.active[self._ranks() < self._finalists]

    def _ranks(self) -> np.ndarray:
        return np.mean(self.values[-_WINDOW:], 0)[self.active].argsort().argsort()

    def _gaining(self) -> Any:
        """Which attempts have been lowering a noisy objective lately.

        Each fresh gradient is multiplied by the last few moves. That estimates what they gained
        with far less noise than a difference of the values has. A gain counts if it stands out from
        its own noise, and is not negligible beside that of the objective.
        """

        def gain(t: int) -> np.ndarray:
            before, now = self.points[t - _LAG], self.points[t]
            products = (x * (before[name] - now[name]) for name, x in self._slopes[t].items())
            return np.sum([x.reshape(len(x), -1).sum(1) for x in products], 0)

        gains = np.array([gain(t) for t in range(-_WINDOW, 0)], float)
        noise = 2 * gains.std(0, ddof=1) / np.sqrt(_WINDOW)
        return gains.mean(0) > np.maximum(noise, 0.1 * np.std(self.values[-_WINDOW:], 0))
