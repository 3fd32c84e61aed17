"""Derivatives of a Monte Carlo score, by differences with shared random numbers.

An adaptive agent's action jumps when its argmin changes, and differentiating the simulator or the
rule's log probability misses those jumps. A difference of the real agent's scores includes them.

A few numbers are moved one at a time. With more, each run moves all the entries of an array at
once, with random signs, and credits the change to each by its sign (simultaneous perturbation).
The other entries' effects then average out over the runs, and an array costs two evaluations
whatever its size. Arrays are moved apart, since moving a table can break ties that others rely on.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.devices import runs_mesh, vmap_over
from dfpd_jax.core.records import Domain, float_dtype
from dfpd_jax.core.sampling import derive, signs
from dfpd_jax.core.systems import one_at_a_time
from dfpd_jax.core.tracing import is_moving, not_differentiable, select_leaves
from dfpd_jax.core.widening import in_float64
from dfpd_jax.loop.stepping import SIGNS
from dfpd_jax.loop.visits import Visits, for_each_time, is_visits

_MOST_SEPARATE = 8
_RELATIVE_STEP, _SENSITIVE_STEP = 0.05, 0.002
_LEAST_UNIT_STEP, _UNIT_STEP, _LONGEST_UNIT_STEP = 0.004, 0.02, 0.15


class _Group(NamedTuple):
    """Numbers that move together: one entry of an array, or all of them."""

    array: int
    entry: int | None


def by_differences(
    run: Callable[[list[Array], Array], Any], domains: Sequence[Domain], width: int
) -> Callable[[list[Array], Array], Any]:
    """Gives the mean of `run(numbers, key)` over keys, and the standard error of that mean.

    The mean has the expectation's derivative, and the error has none.

    Args:
        run: One run's measures. It closes over no tracer, and is not itself differentiable.
        domains: The domain of each array in `numbers`.
        width: About how many numbers one run keeps at work.
    """
    mesh = runs_mesh.value

    @jax.custom_jvp
    def estimate(numbers: list[Array], keys: Array) -> Any:
        return _summary(vmap_over(mesh, batched_well(run, width), (None, 0))(numbers, keys))

    def rule(primals: Any, tangents: Any) -> Any:
        numbers, keys = primals
        pairs = zip(tangents[0], domains, strict=True)
        flags = [is_moving(t) and t.size > 0 and d is not Domain.SETTING for t, d in pairs]
        if not any(flags):
            results = estimate(numbers, keys)
            return results, jax.custom_derivatives.zero_from_primal(results, symbolic_zeros=True)
        xs, kinds, directions = (
            select_leaves(x, flags)[0] for x in (numbers, domains, tangents[0])
        )
        groups = _groups([x.size for x in xs])

        def varied(numbers: list[Array], key: Array, variant: Array) -> Any:
            xs, rebuild = select_leaves(numbers, flags)
            return run(rebuild(_moved(xs, kinds, groups, key, variant)), key)

        # Variant 0 is the unmoved point. It rides along, so that the run is compiled only once.
        many = batched_well(varied, width + sum(x.size for x in xs) // 64)
        many = jax.vmap(vmap_over(mesh, many, (None, 0, None)), (None, None, 0))
        many = not_differentiable(many, "Only first derivatives of a learning agent's score exist.")
        everything = many(numbers, keys, jnp.arange(2 * len(groups) + 1))

        def tangent(values: Any) -> Array:
            total: Any = 0
            for i, group in enumerate(groups):
                parts = xs[group.array], kinds[group.array], directions[group.array], keys
                three = (_variant(values, j) for j in (0, 2 * i + 1, 2 * i + 2))
                total += _mean_tangent(functools.partial(_tangent, group, *parts), *three)
            return jnp.asarray(total, float_dtype(values))

        means, errors = _summary(_variant(everything, 0))
        slopes = jax.tree.map(tangent, everything, is_leaf=is_visits)
        return (means, errors), (slopes, jax.tree.map(jnp.zeros_like, errors))

    estimate.defjvp(rule, symbolic_zeros=True)
    return estimate


def _variant(tree: Any, number: int) -> Any:
    return jax.tree.map(lambda x: x[number], tree)


def _summary(samples: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Array]]:
    """The means and the standard errors of measures whose first axis is the run."""
    means, errors = {}, {}
    for name, x in samples.items():
        runs = len(x.amount if is_visits(x) else x)
        if is_visits(x):
            means[name] = for_each_time(Visits.mean, x)
            errors[name] = jnp.sqrt(for_each_time(Visits.variance, x) / runs)
        else:
            means[name], errors[name] = _mean_and_error(x)
    return means, errors


@in_float64
def _mean_and_error(x: Array) -> tuple[Array, Array]:
    """In float32 a sum over many runs drifts, and the square of a huge or tiny cost is lost."""
    # Measured from the first, equal runs have an error of exactly 0.
    first = jnp.where(jnp.isfinite(x[:1]), x[:1], 0)
    return first[0] + (x - first).mean(0), jnp.sqrt((x - first).var(0, ddof=1) / len(x))


def _mean_tangent(of_runs: Callable[..., Array], *values: Any) -> Array:
    """The mean of `of_runs(*values)` over the runs."""
    if not is_visits(values[0]):
        return of_runs(*values).mean(0)

    def mean(*values: Visits) -> Array:
        places = jnp.sort(jnp.concatenate([x.places for x in values], -1))
        return values[0].summed(places, of_runs(*(x.at(places) for x in values))) / len(places)

    return for_each_time(mean, *values)


def _groups(sizes: list[int]) -> list[_Group]:
    separate = sum(sizes) <= _MOST_SEPARATE
    return [
        _Group(array, entry)
        for array, size in enumerate(sizes)
        for entry in (range(size) if separate or size == 1 else [None])
    ]


def _offsets(x: Array, domain: Domain, alone: bool) -> tuple[Array, Array]:
    """Two moves of each entry of `x` that stay in its domain. Both are 0 where none is possible."""
    if domain is Domain.COVARIANCE:
        step = _covariance_step(jax.lax.stop_gradient(x)).ravel()
        return -step, step
    x = jax.lax.stop_gradient(x).ravel()
    if domain is Domain.UNIT:
        # An entry that moves with many others has a small effect, which must stand out from theirs.
        longest = min(_UNIT_STEP * (1 if alone else x.size) ** 0.5, _LONGEST_UNIT_STEP)
        # Scores curve ever more sharply toward 1, and jump at 0, where all actions tie.
        step = jnp.clip((1 - x) / 3, _LEAST_UNIT_STEP, longest)
        step = jnp.where(x > 0, jnp.minimum(step, x / 3), _LEAST_UNIT_STEP)
        beyond = -2 * step if alone else 1 - x
        return jnp.where(x > 0, -step, 2 * step), jnp.where(x + step <= 1, step, beyond)
    size = jnp.where(jnp.isfinite(x), abs(x), 0)
    if domain in (Domain.REAL, Domain.SENSITIVE):
        # The zero of a table such as a loss is arbitrary, so no step goes beyond a share of the
        # typical distance between its entries.
        finite = jnp.where(jnp.isfinite(x), x, np.nan)
        distance = abs(finite - jnp.nanmedian(finite))
        spread = jnp.nanmedian(jnp.where(distance > 0, distance, np.nan))
        size = jnp.where(x == 0, jnp.nan_to_num(spread, nan=1), jnp.fmin(size, spread))
    step = (_SENSITIVE_STEP if domain is Domain.SENSITIVE else _RELATIVE_STEP) * size
    return -step, step


def _covariance_step(x: Array) -> Array:
    """Steps for `[..., N, N]` that keep it a covariance. A variance of 0 or infinity stays."""
    variances = x.diagonal(0, -2, -1)
    free = (variances > 0) & (variances < np.inf)
    identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    x = jnp.where(free[..., None] & free[..., None, :], x, identity)
    # Each variable's deviation, given all the others. No step keeps a singular matrix valid.
    given = 1 / one_at_a_time(jnp.linalg.inv)(x).diagonal(0, -2, -1)
    regular = given > 16 * jnp.finfo(x.dtype).eps * x.diagonal(0, -2, -1)
    deviations = jnp.where(free, jnp.sqrt(jnp.where(regular, given, np.nan)), 0)
    share = min(_RELATIVE_STEP, 0.5 / x.shape[-1] ** 2)
    return share * deviations[..., None] * deviations[..., None, :]


def _signs(key: Array, group: _Group, size: int) -> Array:
    return signs(derive(derive(key, SIGNS), group.array), size)


def _moved(
    xs: list[Array], kinds: list[Domain], groups: list[_Group], key: Array, variant: Array
) -> list[Array]:
    """The arrays as one run sees them. Variants 2i + 1 and 2i + 2 move group i in opposite ways."""
    shifts = [jnp.zeros(x.size, x.dtype) for x in xs]
    for i, group in enumerate(groups):
        x, active, second = xs[group.array], (variant + 1) // 2 == i + 1, variant % 2 == 0
        a, b = _offsets(x, kinds[group.array], group.entry is not None)
        if group.entry is None:
            second = _signs(key, group, x.size) == second
        else:
            active &= np.arange(x.size) == group.entry
        shifts[group.array] += jnp.where(active, jnp.where(second, b, a), 0).astype(x.dtype)

    def shifted(x: Array, shift: Array, kind: Domain) -> Array:
        moved = x + shift.reshape(x.shape)
        if kind is Domain.COVARIANCE:
            return (moved + moved.mT) / 2
        if kind is not Domain.ROWS:
            return moved
        return moved * (x.sum(-1, keepdims=True) / jnp.maximum(moved.sum(-1, keepdims=True), 0.5))

    return list(map(shifted, xs, shifts, kinds))


def _tangent(
    group: _Group, x: Array, kind: Domain, direction: Array, keys: Array, *values: Array
) -> Array:
    """Each run's estimate of the change along `direction`, from its three values."""
    centre, first, second = values
    a, b = _offsets(x, kind, group.entry is not None)
    inverse = jnp.where(a == b, 0, 1 / jnp.where(a == b, 1, b - a))
    if group.entry is None:

        @jax.checkpoint  # The signs of all runs are never held at once.
        def credit(key: Array) -> Array:
            return (
                jnp.where(_signs(key, group, x.size), inverse, -inverse) * direction.ravel()
            ).sum()

        credits = jax.lax.map(credit, keys, batch_size=max(1, (1 << 22) // x.size))
        return (second - first) * credits.reshape(-1, *(1,) * (centre.ndim - 1))

    a, b = a[group.entry], b[group.entry]
    rise_a, rise_b = (
        (first - centre) / jnp.where(a == 0, 1, a),
        (second - centre) / jnp.where(b == 0, 1, b),
    )
    if kind is Domain.REAL:
        # A number with no declared domain may sit at the edge of one, with only one valid side.
        rise_a = jnp.where(jnp.isnan(rise_a), rise_b, rise_a)
        rise_b = jnp.where(jnp.isnan(rise_b), rise_a, rise_b)
    # The slope at 0 of the parabola through the three points.
    return (b * rise_a - a * rise_b) * inverse[group.entry] * direction.ravel()[group.entry]
