"""Unbounded coordinates for bounded parameters: logits for two bounds, logarithms for one."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import Checks
from dfpd_jax.core.precision import require_held
from dfpd_jax.core.records import as_numbers, float_dtype
from dfpd_jax.search.labelling import check_name

# A start on a bound has no coordinate, so it moves this far inside, as a share of the range.
_MARGIN = 1e-3


@dataclasses.dataclass(frozen=True)
class Range:
    """The open interval in which a parameter lives. Either end may be infinite."""

    low: float
    high: float

    @property
    def ends(self) -> int:
        """The number of finite bounds."""
        return math.isfinite(self.low) + math.isfinite(self.high)

    def value(self, coordinate: Array) -> Array:
        """The parameter at a coordinate."""
        if self.ends == 2:
            x = self.low + (self.high - self.low) * jax.nn.sigmoid(coordinate)
        elif self.ends == 1:
            side = 1 if math.isfinite(self.low) else -1
            x = (self.low if side > 0 else self.high) + side * jnp.exp(coordinate)
        else:
            return coordinate
        # Rounding must not put the value on a bound, where a score may jump.
        low, high = np.array([self.low, self.high], x.dtype)
        tiny = np.finfo(x.dtype).tiny
        low, high = (
            max(np.nextafter(low, high), low + tiny),
            min(np.nextafter(high, low), high - tiny),
        )
        return jnp.where(x < low, low, jnp.where(x > high, high, x))

    def coordinate(self, value: np.ndarray) -> np.ndarray:
        """The coordinate of a value within the bounds."""
        if self.ends == 2:
            share = (value - self.low) / (self.high - self.low)
            share = np.where(share <= 0, _MARGIN, np.where(share >= 1, 1 - _MARGIN, share))
            return np.log(share) - np.log1p(-share)
        if self.ends == 1:
            distance = np.minimum(value - self.low, self.high - value)
            return np.log(np.where(distance > 0, distance, _MARGIN))
        return value

    def confine(self, coordinate: Array) -> Array:
        """Stops a logit before its slope rounds to 0, from where it could not come back."""
        reach = -math.log(jnp.finfo(coordinate.dtype).eps) - 2
        return jnp.clip(coordinate, -reach, reach) if self.ends == 2 else coordinate

    def elsewhere(self, coordinate: np.ndarray, quantile: float) -> np.ndarray:
        """Another start: anywhere between two bounds, and otherwise around the given one."""
        if self.ends == 2:
            return np.full_like(coordinate, math.log(quantile / (1 - quantile)))
        reach = 4 if self.ends == 1 else np.where(coordinate == 0, 1, abs(coordinate))
        return coordinate + reach * (quantile - 0.5)


def read_parameters(start: Any, bounds: Any) -> tuple[dict[str, Range], dict[str, np.ndarray]]:
    """Checks a starting point against its bounds, and returns their ranges and its coordinates."""
    if not isinstance(start, Mapping) or not start:
        raise ValueError(f"start must map each parameter's name to its value, but got {start!r}.")
    pairs = bounds if isinstance(bounds, Mapping) else dict.fromkeys(start, bounds)
    if unknown := pairs.keys() - start.keys():
        raise ValueError(f"bounds names {unknown.pop()!r}, which is not among {list(start)}.")
    ranges, coordinates = {}, {}
    for name, given in start.items():
        check_name("A parameter", name)
        ranges[name] = limits = _read_range(name, pairs.get(name))
        value = as_numbers(name, given)
        Checks().entries(
            name,
            value,
            lambda a, r=limits: np.isfinite(a) & (a >= r.low) & (a <= r.high),  # type: ignore[misc]
            f"be finite and lie between {limits.low:g} and {limits.high:g}",
        )
        require_held(name, value, float_dtype(value))
        coordinates[name] = np.asarray(
            limits.coordinate(np.asarray(value, float)), float_dtype(value)
        )
    return ranges, coordinates


def _read_range(name: str, pair: Any) -> Range:
    try:
        low, high = (None, None) if pair is None else pair
        limits = Range(
            -math.inf if low is None else float(low), math.inf if high is None else float(high)
        )
    except (TypeError, ValueError):
        limits = Range(math.nan, math.nan)
    if not limits.low < limits.high:
        raise ValueError(
            f"The bounds of {name} must be a pair (low, high) with low < high, where None means no "
            f"bound, but got {pair!r}."
        )
    return limits


def spread_starts(
    key: Array, ranges: dict[str, Range], first: dict[str, np.ndarray], count: int
) -> dict[str, np.ndarray]:
    """`count` starts along a first axis: the given one, and a Latin hypercube of others."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    starts = {}
    for name, coordinate in first.items():
        quantiles = (rng.permutation(count - 1) + 0.5) / max(count - 1, 1)
        others = [ranges[name].elsewhere(coordinate, quantile) for quantile in quantiles]
        starts[name] = np.array([coordinate, *others], coordinate.dtype)
    return starts


def values_at(ranges: dict[str, Range], point: dict[str, Any]) -> dict[str, Array]:
    """The parameters at a point's coordinates."""
    return {name: limits.value(point[name]) for name, limits in ranges.items()}
