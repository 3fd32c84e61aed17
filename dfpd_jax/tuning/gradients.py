"""The gradient of a noisy objective, averaged over keys, with its standard error."""

from collections.abc import Iterator, Mapping
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, PyTree
from dfpd_jax.core import display
from dfpd_jax.core.checks import check_count, nan_unless
from dfpd_jax.core.records import record, static
from dfpd_jax.core.sampling import as_key
from dfpd_jax.tuning.objectives import Leaf, Objective, ObjectiveFunction, Point, Sample
from dfpd_jax.tuning.parameters import Parameters, dotted
from dfpd_jax.xla.executables import rows_of, run_all
from dfpd_jax.xla.tracing import is_traced

# The mean of some samples, and the root of the sum of squared deviations of the value and slope.
type _Moments = tuple[Sample, tuple[Leaf, Point]]


@record
class Gradient:
    """The result of `gradient`.

    Attributes:
        value: `[]`, the mean of the objective.
        value_error: `[]`, its standard error.
        gradient: The mean gradient in each parameter, by name, as a pytree like the parameter. It
            has None for each leaf that is not a floating-point number.
        error: The standard error of each entry of `gradient`, in the same form.
        aux: The mean of each extra value, or None. A flag is true if it was true every time.
        converged: `[]`, whether every value and gradient was finite. If not, they are all NaN.
        repeats: The number of keys.
    """

    value: Array
    value_error: Array
    gradient: dict[str, PyTree]
    error: dict[str, PyTree]
    aux: PyTree
    converged: Array
    repeats: int = static()

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The objective, and each parameter's slope or the lengths of its gradient and error."""
        yield f"Gradient: the mean of {display.count(self.repeats, 'repeat')}"
        slopes = {name: _describe(x, self.error[name]) for name, x in self.gradient.items()}
        yield f"objective  {display.number(self.value, self.value_error)}"
        yield ""
        yield from display.facts(slopes)


def _describe(slope: PyTree, error: PyTree) -> str:
    slopes, errors = (
        np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])
        for tree in (slope, error)
    )
    if slopes.size == 1:
        return display.number(slopes[0], errors[0])
    length, noise = (display.number(np.hypot.reduce(x)) for x in (slopes, errors))
    return f"{display.count(slopes.size, 'number')} of length {length}, with an error of {noise}"


def gradient(
    key: Array,
    objective: ObjectiveFunction,
    parameters: Mapping[str, PyTree],
    *,
    repeats: int = 8,
    has_aux: bool = False,
) -> Gradient:
    """The gradient of `objective(key, **parameters)`, averaged over keys, with standard errors.

    Repeat `i` gets `jax.random.fold_in(key, i)`. The repeats share the cores, or under `jit`,
    `vmap` and `grad` run one after another. More of them take no more memory. An objective that
    ignores its key is computed once, and its errors are 0.

    Args:
        key: A random key.
        objective: A differentiable function that returns a scalar.
        parameters: The value of each parameter: a number, an array or any pytree.
        repeats: The number of keys.
        has_aux: Whether the objective returns a pair: the scalar, and a pytree of extra values.

    Returns:
        The means of the objective, `[]`, of its gradient, shaped like `parameters`, and of the
        extra values, with standard errors.

    Raises:
        ValueError: If an argument is malformed, or a value or gradient is not finite.

    Example:
        >>> def objective(key, x):
        ...     return (x + jax.random.normal(key)) ** 2
        >>> slope = dfpd.gradient(jax.random.key(0), objective, {"x": 3.0}, repeats=400)
        >>> print(f"{slope.gradient['x']:.0f} +- {slope.error['x']:.1f}")
        6 +- 0.1
    """
    key, repeats = as_key(key), check_count("repeats", repeats)
    given = Parameters("parameters", parameters)
    traced = Objective(key, objective, given.whole, given.leaves, has_aux=has_aux)
    if traced.noisy and repeats < 2:
        raise ValueError("repeats must be 2 or more, to measure the error of a noisy objective.")
    count = repeats if traced.noisy or traced.noisy_aux else 1
    # Under `jit` the folded key is a tracer, even if nothing else is.
    concrete = not is_traced((jax.random.fold_in(key, 0), given.leaves, traced.sample.constants))
    mean, spread = (_on_all_cores if concrete else _in_turn)(traced, given, count)
    error = jax.tree.map(lambda x: x / max(count * (count - 1), 1) ** 0.5, spread)
    numbers = mean.value, mean.slope, *error
    finite: Flag = np.True_
    if not concrete:
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(numbers)]).all()
        numbers = nan_unless(numbers, finite)
    value, slope, value_error, slope_error, aux = jax.device_put((*numbers, mean.aux))
    return Gradient(
        value=value,
        value_error=value_error,
        gradient=given.moving(slope),
        error=given.moving(slope_error),
        aux=aux,
        converged=jax.device_put(finite),
        repeats=repeats,
    )


def _on_all_cores(objective: Objective, given: Parameters, count: int) -> _Moments:
    executable, _ = objective.sample.compile(1, busy=count > 1)
    point = [x[None] for x in given.leaves]
    batches = ((np.array([number], np.int32), point) for number in range(count))
    moments = _no_moments(objective)
    for number, batch in enumerate(run_all(executable, batches)):
        sample = rows_of(batch, 0)
        names = ["objective", *(f"gradient in {dotted(path)}" for path in given.paths)]
        for name, x in zip(names, [sample.value, *sample.slope], strict=True):
            if not np.isfinite(x).all():
                raise ValueError(
                    f"The {name} is not finite at repeat {number}. Call the objective directly "
                    f"with jax.random.fold_in(key, {number}) to see why."
                )
        moments = _include(np, moments, number, sample)
    return moments


def _in_turn(objective: Objective, given: Parameters, count: int) -> _Moments:
    def repeat(number: Array, moments: _Moments) -> _Moments:
        mean, spread = _include(jnp, moments, number, objective.sample(number, given.leaves))
        return mean, jax.lax.stop_gradient(spread)  # It starts at 0, where it has no derivative.

    return jax.lax.fori_loop(np.int32(0), np.int32(count), repeat, _no_moments(objective))


def _no_moments(objective: Objective) -> _Moments:
    def empty(x: jax.ShapeDtypeStruct) -> np.ndarray:
        if x.dtype == bool:
            return np.ones(x.shape, bool)
        return np.zeros(x.shape, jnp.promote_types(jnp.result_type(x.dtype, float), np.float32))

    mean = jax.tree.map(empty, objective.sample.results)
    return mean, (mean.value, mean.slope)


def _include(xp: ModuleType, moments: _Moments, before: Index, sample: Sample) -> _Moments:
    """Welford's update of the mean, and of the root of the sum of squared deviations from it.

    The squares themselves would overflow, or vanish, in some units.
    """

    def average(mean: Leaf, x: Leaf) -> Leaf:
        if mean.dtype == bool:
            return mean & x
        return (mean + (x - mean) / (before + 1)).astype(mean.dtype)

    def widen(spread: Leaf, mean: Leaf, x: Leaf) -> Leaf:
        return xp.hypot(spread, (x - mean) * (before / (before + 1)) ** 0.5).astype(spread.dtype)

    mean, spread = moments
    spread = jax.tree.map(widen, spread, (mean.value, mean.slope), (sample.value, sample.slope))
    return jax.tree.map(average, mean, sample), spread
