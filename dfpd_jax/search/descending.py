"""Stepping an optimiser from several points at once, and telling when it has arrived."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from dfpd_jax.search.compiling import Batched, run_all
from dfpd_jax.search.coordinates import Range, values_at

WINDOW = 10
LAG = 5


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


def at_rest(values: Sequence[np.ndarray]) -> bool:
    """Whether the last step changed no objective without noise by more than rounding."""
    if len(values) < 2:
        return False
    before, after = values[-2:]
    return bool(np.all(abs(after - before) <= 4 * np.finfo(after.dtype).eps * abs(after)))


def gaining(points: Sequence[Any], slopes: Sequence[Any], values: Sequence[np.ndarray]) -> Any:
    """Which attempts have been lowering a noisy objective over the last `WINDOW + LAG` steps.

    Each fresh gradient is multiplied by the last few moves. That estimates what they gained with
    far less noise than a difference of the values has. A gain counts if it stands out from its own
    noise, and is not negligible beside that of the objective.
    """

    def gain(t: int) -> np.ndarray:
        products = (
            slopes[t][name] * (points[t - LAG][name] - points[t][name]) for name in slopes[t]
        )
        return np.sum([x.reshape(len(x), -1).sum(1) for x in products], 0)

    gains = np.array([gain(t) for t in range(len(slopes) - WINDOW, len(slopes))], float)
    noise = 2 * gains.std(0, ddof=1) / np.sqrt(WINDOW)
    return gains.mean(0) > np.maximum(noise, 0.1 * np.std(values[-WINDOW:], 0))
