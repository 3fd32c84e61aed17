"""Unbounded coordinates for bounded parameters: logits for two bounds, logarithms for one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import PyTree
from dfpd_jax.core import display
from dfpd_jax.core.checks import Checks
from dfpd_jax.tuning.objectives import Leaf, Point
from dfpd_jax.tuning.parameters import Parameters, Path, dotted, spell
from dfpd_jax.xla.tracing import is_numeric

# A distance that is too small to matter, as a share of a leaf's size or of its range. A start on a
# bound has no coordinate, so it moves this far inside.
NEAR = 1e-3

type Bounds = Sequence[float | None] | Mapping[str, PyTree] | None
"""A pair (low, high), or a tree of them by name. None means no bound."""


@dataclasses.dataclass(frozen=True)
class Range:
    """The open interval in which a parameter lives. Either end may be infinite."""

    low: float
    high: float

    @property
    def ends(self) -> int:
        """The number of finite bounds."""
        return math.isfinite(self.low) + math.isfinite(self.high)

    def check(self, name: str, value: np.ndarray) -> None:
        """Requires finite entries within the bounds, or on them."""
        largest = float(np.finfo(value.dtype).max)
        low, high = max(self.low, -largest), min(self.high, largest)
        must = f"be finite and lie between {self.low:g} and {self.high:g}"
        Checks().entries(name, value, lambda a: (a >= low) & (a <= high), must)

    def value(self, coordinate: Leaf, xp: ModuleType = jnp) -> Leaf:
        """The parameter at a coordinate. With NumPy for `xp`, nothing is compiled."""
        if self.ends == 2:
            x = self.low + (self.high - self.low) * xp.exp(-xp.logaddexp(0, -coordinate))
        elif self.ends == 1:
            side = 1 if math.isfinite(self.low) else -1
            x = (self.low if side > 0 else self.high) + side * xp.exp(coordinate)
        else:
            return coordinate
        # Rounding must not put the value on a bound, where a score may jump.
        low, high = np.array([self.low, self.high], x.dtype)
        tiny = np.finfo(x.dtype).tiny
        low, high = (
            max(np.nextafter(low, high), low + tiny),
            min(np.nextafter(high, low), high - tiny),
        )
        if xp is np:
            return np.clip(x, low, high)
        # The slope must outlive the rounding, or a parameter could not leave the bound again.
        fixed = jax.lax.stop_gradient(x)
        return jnp.clip(fixed, low, high) + (x - fixed)

    def coordinate(self, value: np.ndarray) -> np.ndarray:
        """The coordinate of a value within the bounds."""
        if self.ends == 2:
            share = (value - self.low) / (self.high - self.low)
            share = np.where(share <= 0, NEAR, np.where(share >= 1, 1 - NEAR, share))
            return np.log(share) - np.log1p(-share)
        if self.ends == 1:
            distance = np.minimum(value - self.low, self.high - value)
            return np.log(np.where(distance > 0, distance, NEAR))
        return value

    def confine(self, coordinate: Array) -> Array:
        """Stops a coordinate before its slope rounds to 0, from where it could not come back."""
        kind, reach = jnp.finfo(coordinate.dtype), _reach(coordinate)
        if self.ends == 1:
            return jnp.maximum(coordinate, math.log(kind.tiny / kind.eps))
        return jnp.clip(coordinate, -reach, reach) if self.ends else coordinate

    def unit(self, coordinate: np.ndarray) -> float:
        """A large move: 1 in a logit or a logarithm, and otherwise the largest entry, if any."""
        return 1.0 if self.ends else float(abs(coordinate).max(initial=0)) or 1.0

    def holds(self, coordinate: np.ndarray, first: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """Which entries have come all but `NEAR` of the way to a bound, and are pushed on to it."""
        if not self.ends:
            return np.zeros(coordinate.shape, bool)
        side = np.sign(coordinate) if self.ends == 2 else -1
        enough = side * first - math.log(NEAR)
        enough = enough.clip(-math.log(NEAR), _reach(coordinate)) if self.ends == 2 else enough
        return (side * coordinate >= enough.astype(coordinate.dtype)) & (side * slope < 0)

    def elsewhere(self, rng: np.random.Generator, first: np.ndarray, count: int) -> np.ndarray:
        """`count` other starts: anywhere between two bounds, and otherwise around the `first`.

        Unbounded entries move independently, since one shift of all would saturate a network.
        """
        shape = (1,) * first.ndim if self.ends else first.shape
        quantiles = (rng.random((count, *shape)).argsort(0) + 0.5) / max(count, 1)
        first = first[None]
        if self.ends == 2:
            return np.zeros_like(first) + np.log(quantiles / (1 - quantiles))
        reach = 4 if self.ends == 1 else np.where(first == 0, self.unit(first), abs(first))
        return first + reach * (quantiles - 0.5)


def _reach(logit: Array | np.ndarray) -> float:
    return -math.log(jnp.finfo(logit.dtype).eps) - 2


class Space:
    """The coordinates in which some parameters move.

    Attributes:
        paths: Where each leaf is.
        ranges: Its bounds.
        first: The given start.
        entries: The count of numbers that move.
        whole: Puts leaves in their places among the parameters.
        moving: The same, with None for the leaves that stay.
    """

    def __init__(self, start: Parameters, bounds: Bounds) -> None:
        """Checks a start against its bounds."""
        self.paths, self.whole, self.moving = start.paths, start.whole, start.moving
        self.ranges, self.first = _read_bounds(bounds, start.paths), []
        for path, limits, x in zip(self.paths, self.ranges, start.leaves, strict=True):
            limits.check(dotted(path), x)
            self.first.append(np.asarray(limits.coordinate(x.astype(float)), x.dtype))
        self.entries = sum(x.size for x in self.first)

    def values(self, point: Point, xp: ModuleType = jnp) -> Point:
        """The leaves at a point's coordinates."""
        return [limits.value(x, xp) for limits, x in zip(self.ranges, point, strict=True)]

    def confine(self, point: Point) -> Point:
        """`Range.confine` for each leaf."""
        return list(map(Range.confine, self.ranges, point, strict=True))

    def free_units(self, point: Point, slope: Point) -> list[np.ndarray]:
        """For each entry, its leaf's unit here or at the start, or 0 if it is held at a bound."""
        return [
            np.where(limits.holds(x, first, y), 0, limits.unit(np.append(first, x)))
            for limits, first, x, y in zip(self.ranges, self.first, point, slope, strict=True)
        ]

    def starts(self, key: Array, count: int) -> Point:
        """`count` starts along a first axis: the given one, and a Latin hypercube of others."""
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return [
            np.concatenate([x[None], limits.elsewhere(rng, x, count - 1)], dtype=x.dtype)
            for limits, x in zip(self.ranges, self.first, strict=True)
        ]


def _read_bounds(bounds: Bounds, paths: list[Path]) -> list[Range]:
    """Each leaf takes the pair that `bounds` has at its own place, or on the way there."""

    def is_pair(x: PyTree) -> bool:
        return x is None or (type(x) in (list, tuple) and any(map(_is_end, x)))

    found = (
        jax.tree.leaves_with_path(dict(bounds), is_pair) if isinstance(bounds, Mapping) else None
    )
    pairs = {(): bounds} if found is None else {spell(path): pair for path, pair in found}
    ranges = dict.fromkeys(range(len(paths)), Range(-math.inf, math.inf))
    for place, pair in pairs.items():
        under = [i for i, path in enumerate(paths) if path[: len(place)] == place]
        if not under and (pair is not None or len(place) == 1):
            raise ValueError(
                f"bounds names {dotted(place)!r}, which is not among "
                f"{display.names(list(map(dotted, paths)))}."
            )
        ranges |= dict.fromkeys(under, _read_range(dotted(place) or "the parameters", pair))
    return list(ranges.values())


def _is_end(x: PyTree) -> bool:
    return is_numeric(x) and np.ndim(x) == 0


def _read_range(name: str, pair: PyTree) -> Range:
    try:
        low, high = (None, None) if pair is None else pair
        limits = Range(
            -math.inf if low is None else float(low), math.inf if high is None else float(high)
        )
    except TypeError, ValueError:
        limits = Range(math.nan, math.nan)
    if not limits.low < limits.high:
        raise ValueError(
            f"The bounds of {name} must be a pair (low, high) with low < high, where None means no "
            f"bound, but got {pair!r}."
        )
    return limits
