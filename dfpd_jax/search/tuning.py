"""Minimising an objective by its gradient, from several starts at once."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm

from dfpd_jax.core.checks import check_count
from dfpd_jax.core.records import is_traced
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.tracing import depends, hoist, is_numeric
from dfpd_jax.search.compiling import Batched, run_all, worker_count
from dfpd_jax.search.coordinates import Range, read_parameters, spread_starts
from dfpd_jax.search.labelling import FORMAT

if TYPE_CHECKING:
    import xarray

_STEPS = 100
_SCORING_KEYS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        parameters: The best parameters found, by name.
        value: The objective there, averaged over keys that had no part in finding or choosing it.
        error: The standard error of `value`, which is 0 for an objective without noise.
        paths: The parameters and the "objective" along ("attempt", "step"), one attempt for each
            start. Attempt 0 is from the given start.
        winner: The attempt that gave `parameters`.
    """

    parameters: dict[str, Any]
    value: float
    error: float
    paths: "xarray.Dataset" = dataclasses.field(repr=False)
    winner: int

    @property
    def history(self) -> "xarray.Dataset":
        """The winner's parameters and "objective" along "step"."""
        return self.paths.isel(attempt=self.winner, drop=True)


def tune(
    key: Array,
    objective: Callable[..., Any],
    start: Mapping[str, Any],
    *,
    bounds: Any = None,
    steps: int = _STEPS,
    optimizer: optax.GradientTransformation | None = None,
    starts: int = 8,
    progress: bool = True,
) -> Tuned:
    """Minimises `objective(key, **parameters)`, a scalar, which gets a fresh key at each step.

    Bounded parameters move in logit or log coordinates, so they never land on a bound. Scores of
    the closed loop have local optima, so several starts run side by side, and the winner is chosen
    on fresh keys.

    Args:
        key: A random key.
        objective: A differentiable function. Negate a score to maximise it.
        start: The first value of each parameter, a scalar or an array.
        bounds: A pair (low, high) for all parameters, or a dict of pairs. None means no bound.
        steps: The number of steps. The default optimiser stops sooner if there is no noise.
        optimizer: Any optax optimiser. By default, L-BFGS if the objective ignores its key, and
            otherwise Adam with a decaying rate.
        starts: The number of starts, of which the first is `start`.
        progress: Whether to show a progress bar once tuning has taken a second.

    Raises:
        ValueError: If an argument is malformed, or the objective or its gradient is not finite.

    Example:
        >>> def objective(key, weight):
        ...     return (weight - 0.3) ** 2
        >>> tuned = dfpd.tune(jax.random.key(0), objective, {"weight": 0.9}, bounds=(0, 1))
        >>> print(f"{tuned.parameters['weight']:.3f}")
        0.300
    """
    key, steps, starts = as_key(key), check_count("steps", steps), check_count("starts", starts)
    if is_traced((key, start)):
        raise ValueError("tune cannot run inside jit, vmap or grad. Put the vmap in the objective.")
    ranges, first = read_parameters(start, bounds)
    if clash := first.keys() & {"attempt", "step", "objective"}:
        raise ValueError(f"A parameter cannot be called {clash.pop()!r}, which the history uses.")

    def at(key: Array, point: dict[str, Array]) -> Array:
        value = objective(key, **_values(ranges, point))
        if (
            not is_numeric(value)
            or np.shape(value)
            or not jnp.issubdtype(jnp.result_type(value), jnp.floating)
        ):
            raise ValueError(
                f"The objective must return one real number, but returned {value!r:.200}."
            )
        return value

    _, _, jaxpr = hoist(at, key, first)
    (noisy,) = depends(jaxpr, [True] + [False] * len(first))
    settles = optimizer is None and not noisy
    descent = _Descent(key, at, ranges, first, starts, optimizer or _default(noisy, steps))

    points = spread_starts(key, ranges, first, starts)
    states, path, values = descent.init(points), [], []
    for step in tqdm(range(steps), desc="tune", unit="step", delay=1, disable=not progress):
        path.append(points)
        points, states, value = descent.step(points, states, np.full(starts, step), f"step {step}")
        values.append(value)
        if settles and step and _at_rest(*values[-2:]):
            break

    def score(points: Any, numbers: Any) -> np.ndarray:
        return descent.step(points, states, np.broadcast_to(numbers, starts), "the end")[2]

    finals = np.mean([score(points, steps + i) for i in range(_SCORING_KEYS if noisy else 1)], 0)
    winner = int(np.argmin(finals))
    value, error = finals[winner], 0.0
    if noisy:
        # The winner's own average is the lowest of several, and so flatters it.
        copies = jax.tree.map(lambda x: np.broadcast_to(x[winner], x.shape), points)
        numbers = range(steps + _SCORING_KEYS, steps + 3 * _SCORING_KEYS, starts)
        fresh = np.concatenate([score(copies, number + np.arange(starts)) for number in numbers])
        value, error = fresh.mean(), fresh.std(ddof=1) / np.sqrt(len(fresh))

    paths = _paths(ranges, [*path, points], [*values, finals])
    parameters = {name: jnp.asarray(paths[name].values[winner, -1]) for name in first}
    return Tuned(
        parameters=parameters, value=float(value), error=float(error), paths=paths, winner=winner
    )


def _values(ranges: dict[str, Range], point: dict[str, Any]) -> dict[str, Array]:
    return {name: limits.value(point[name]) for name, limits in ranges.items()}


def _default(noisy: bool, steps: int) -> optax.GradientTransformation:
    if not noisy:
        return optax.lbfgs()
    # Slopes in logits shrink fast toward a bound, so the scale must be forgotten quickly too.
    return optax.adam(
        optax.cosine_decay_schedule(0.4, steps, alpha=0.01), b1=0.7, b2=0.9, eps=1e-20
    )


def _at_rest(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(np.all(abs(after - before) <= 4 * np.finfo(after.dtype).eps * abs(after)))


class _Descent:
    """One compiled step of an optimiser, for a batch of points shared out over the cores."""

    def __init__(
        self,
        key: Array,
        objective: Callable[..., Array],
        ranges: dict[str, Range],
        example: dict[str, np.ndarray],
        count: int,
        optimizer: optax.GradientTransformation,
    ) -> None:
        self._ranges, self._count = ranges, count
        self._optimizer = optax.with_extra_args_support(optimizer)

        def step(point: Any, state: Any, number: Array) -> Any:
            def function(point: Any) -> Array:
                return objective(jax.random.fold_in(key, number), point)

            value, slope = jax.value_and_grad(function)(point)
            extras = {"value": value, "grad": slope, "value_fn": function}
            change, state = self._optimizer.update(slope, state, point, **extras)
            point = optax.apply_updates(point, change)
            return {name: ranges[name].confine(x) for name, x in point.items()}, state, value, slope

        self._size = -(-count // worker_count())
        state = jax.device_get(self._optimizer.init(example))
        self._step, _ = Batched(step, example, state, np.int32(0)).compile(self._size)

    def init(self, points: Any) -> Any:
        return jax.device_get(jax.vmap(self._optimizer.init)(points))

    def step(self, points: Any, states: Any, numbers: np.ndarray, when: str) -> Any:
        """The moved points and states, and the objective before the move, for keys `numbers`."""
        inputs = points, states, numbers.astype(np.int32)
        rows = np.resize(np.arange(self._count), (-(-self._count // self._size), self._size))
        batches = (jax.tree.map(lambda x, rows=part: x[rows], inputs) for part in rows)
        parts = list(run_all(self._step, batches))
        moved, new, values, slopes = jax.tree.map(
            lambda *x: np.concatenate(x)[: self._count], *parts
        )
        checked = {"objective": values, "gradient": slopes, "optimiser's step": moved}
        for what, tree in checked.items():
            bad = sum(
                (~np.isfinite(x)).reshape(self._count, -1).any(1) for x in jax.tree.leaves(tree)
            )
            for attempt in np.flatnonzero(bad)[:1]:
                where = {
                    name: np.asarray(x[attempt])
                    for name, x in _values(self._ranges, points).items()
                }
                raise ValueError(
                    f"The {what} is not finite at {when} of attempt {attempt}, where "
                    f"{', '.join(f'{name}={x}' for name, x in where.items())}. Call the objective "
                    "directly with those values to see why. Narrower bounds may help."
                )
        return moved, jax.tree.map(lambda x, old: x.astype(old.dtype), new, states), values


def _paths(ranges: dict[str, Range], points: list[Any], values: list[Any]) -> "xarray.Dataset":
    import xarray

    data = {"objective": (("attempt", "step"), np.stack(values, 1))}
    stacked = jax.tree.map(lambda *x: np.stack(x, 1), *points)
    for name, x in _values(ranges, stacked).items():
        own = (f"{name}_axis_{i}" for i in range(x.ndim - 2))
        data[name] = ("attempt", "step", *own), np.asarray(x)  # type: ignore[assignment]
    return xarray.Dataset(data, {"step": np.arange(len(values))}, dict(FORMAT))
