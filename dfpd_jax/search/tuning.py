"""Minimising an objective by its gradient, from several starts at once."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm

from dfpd_jax.core import display
from dfpd_jax.core.caching import trace_afresh
from dfpd_jax.core.checks import check_count
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.records import is_traced
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.tracing import depends, is_numeric
from dfpd_jax.search.compiling import worker_count
from dfpd_jax.search.coordinates import Range, read_parameters, spread_starts, values_at
from dfpd_jax.search.descending import Descent, Race, with_rows
from dfpd_jax.search.labelling import FORMAT, numbered

if TYPE_CHECKING:
    import xarray

_MOST_STEPS = 500
_COOLING_STEPS = 40
_SCORING_KEYS = 16
_FINAL_RATE = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        parameters: The best parameters found, by name.
        value: The objective there, averaged over keys that had no part in finding or choosing it.
        error: The standard error of `value`, which is 0 for an objective without noise.
        paths: The parameters and the "objective" along ("attempt", "step"), one attempt for each
            start. Attempt 0 is from the given start. One that was retired keeps its last
            parameters, and its objective is NaN from there on.
        winner: The attempt that gave `parameters`.
    """

    parameters: dict[str, Any]
    value: float
    error: float
    paths: "xarray.Dataset" = dataclasses.field(repr=False)
    winner: int

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The parameters, and the objective there."""
        starts, steps = self.paths.sizes["attempt"], self.paths.sizes["step"] - 1
        effort = f"{display.count(starts, 'start')}, after {display.count(steps, 'step')}"
        yield f"Tuned: the best of {effort}"
        values = {name: display.entries(x) for name, x in self.parameters.items()}
        objective = display.number(self.value, self.error or None)
        yield from display.facts(values | {"objective": objective})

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
    steps: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    starts: int = 8,
    progress: bool = True,
) -> Tuned:
    """Minimises `objective(key, **parameters)`, a scalar, which gets a fresh key at each step.

    Bounded parameters move in logit or log coordinates, so they never land on a bound. Scores of
    the closed loop have local optima, so several starts run side by side. Under Adam, those that
    fall behind retire. The winner is chosen on fresh keys.

    Args:
        key: A random key.
        objective: A differentiable function. Negate a score to maximise it.
        start: The first value of each parameter, a scalar or an array.
        bounds: A pair (low, high) for all parameters, or a dict of pairs. None means no bound.
        steps: The number of steps, though L-BFGS stops once it is at rest. By default tuning goes
            on until no start is making progress.
        optimizer: Any optax optimiser. By default, L-BFGS if the objective ignores its key, and
            otherwise Adam, whose rate falls at the end.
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
    key, starts = as_key(key), check_count("starts", starts)
    steps = None if steps is None else check_count("steps", steps)
    if is_traced((key, start)):
        raise ValueError("tune cannot run inside jit, vmap or grad. Put the vmap in the objective.")
    ranges, first = read_parameters(start, bounds)
    own = (axis for name, x in first.items() for axis in numbered(name, x.shape))
    if clash := first.keys() & {"attempt", "step", "objective", *own}:
        raise ValueError(f"A parameter cannot be called {clash.pop()!r}, which the history uses.")
    require_memory(starts * bytes_of(first), f"{starts:,} starts", "Use fewer.")

    def at(key: Array, point: dict[str, Array]) -> Array:
        value = objective(key, **values_at(ranges, point))
        if (
            not is_numeric(value)
            or np.shape(value)
            or not jnp.issubdtype(jnp.result_type(value), jnp.floating)
        ):
            raise ValueError(
                f"The objective must return one real number, but returned {value!r:.200}."
            )
        return value

    (noisy,) = depends(trace_afresh(at, key, first).jaxpr, [True] + [False] * len(first))
    default = _adam(ranges, first) if noisy else optax.lbfgs()
    cools = noisy and optimizer is None
    finalists = min(starts, max(2, starts // 4)) if cools else starts
    size = -(-finalists // worker_count()) if jax.default_backend() == "cpu" else starts
    descent = Descent(key, at, ranges, first, size, optimizer or default)
    points = spread_starts(key, ranges, first, starts)
    states, race = descent.init(points), Race(starts, finalists, sum(map(np.size, first.values())))

    def arrived() -> bool:
        if noisy:
            return race.review() and steps is None
        return (optimizer is None or steps is None) and race.at_rest()

    rates = _rates(steps, arrived, cools=cools)
    for step, rate in enumerate(
        tqdm(rates, "tune", steps, unit="step", delay=1, disable=not progress)
    ):
        if rate < _FINAL_RATE:
            # Only now do the starts jitter little enough for near rivals to be told apart.
            race.keep_finalists()
        moved = descent.step(points, states, race.active, step, rate, f"step {step}")
        race.record(points, *moved[2:])
        points, states = with_rows((points, states), race.active, moved[:2])
    steps, active = len(race.points), race.active

    def score(attempts: np.ndarray, numbers: Any) -> np.ndarray:
        return descent.step(points, states, attempts, numbers, 0, "the end")[2]

    scores = [score(active, steps + i) for i in range(_SCORING_KEYS if noisy else 1)]
    finals = with_rows(np.full_like(race.values[0], np.nan), active, np.mean(scores, 0))
    winner = int(np.nanargmin(finals))
    value, error = finals[winner], 0.0
    if noisy:
        # The winner's own average is the lowest of several, and so flatters it.
        numbers = steps + np.arange(_SCORING_KEYS, 3 * _SCORING_KEYS)
        fresh = score(np.full(len(numbers), winner), numbers)
        value, error = fresh.mean(), fresh.std(ddof=1) / np.sqrt(len(fresh))

    paths = _paths(ranges, [*race.points, points], [*race.values, finals])
    parameters = {name: jnp.asarray(paths[name].values[winner, -1]) for name in first}
    return Tuned(
        parameters=parameters, value=float(value), error=float(error), paths=paths, winner=winner
    )


def _adam(ranges: dict[str, Range], first: dict[str, np.ndarray]) -> optax.GradientTransformation:
    """Adam, whose steps in an unbounded parameter are in proportion to the size of its start."""
    units = {
        name: 1.0 if ranges[name].ends else max(float(abs(x).max()) / 4, 1.0)
        for name, x in first.items()
    }
    # Slopes in logits shrink fast toward a bound, so their scale must be forgotten quickly too.
    return optax.chain(
        optax.adam(0.4, b1=0.7, b2=0.9, eps=1e-20),
        optax.stateless(lambda changes, _: {name: units[name] * x for name, x in changes.items()}),
    )


def _rates(steps: int | None, arrived: Callable[[], bool], *, cools: bool) -> Iterator[float]:
    """A factor on each step: 1 until the starts have arrived, then falling to average out noise."""
    cooling = (steps or 2 * _COOLING_STEPS) // 2 if cools else 0
    for _ in range(steps - cooling if steps else _MOST_STEPS):
        yield 1.0
        if arrived():
            break
    else:
        if steps is None:
            message = f"tune was still descending after {_MOST_STEPS} steps. Pass more as steps=."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
    yield from np.geomspace(1, 0.02, cooling + 1)[1:]


def _paths(ranges: dict[str, Range], points: list[Any], values: list[Any]) -> "xarray.Dataset":
    import xarray

    data = {"objective": (("attempt", "step"), np.stack(values, 1))}
    stacked = jax.tree.map(lambda *x: np.stack(x, 1), *points)
    for name, x in values_at(ranges, stacked).items():
        own = numbered(name, x.shape[2:])
        data[name] = ("attempt", "step", *own), np.asarray(x)  # type: ignore[assignment]
    return xarray.Dataset(data, {"step": np.arange(len(values))}, dict(FORMAT))
