"""Whether a point is a minimum, judged by probing around it and not by how it was reached.

An optimiser that has stopped moving proves nothing: it may be warming up, or have a tiny rate, or
stand on level ground. A minimum shows itself by the objective rising where its gradient points
down. Distances are in units of each leaf's size, and the objective's own units cancel.
"""

import enum
import itertools
from collections.abc import Callable

import numpy as np

from dfpd_jax.tuning.coordinates import NEAR, Space
from dfpd_jax.tuning.objectives import Point, Sample

# Where noise or rounding hides the slope nearby, the objective must be higher this far away along
# every axis. A whole unit would put a parameter at 0, where many an objective is not defined.
_FAR = 0.9
# A narrow valley's floor shows only along a later line, once its walls are accounted for.
_LINES = 5
_MOST_AXES, _MOST_NOISY_AXES = 160, 10
# Standard errors. Noise should seldom pass for a slope, and hardly ever for a minimum.
_FALLS, _RISES = 2.5, 4.0

# The objective at a point, along a first axis of keys that are the same each time, and with its
# gradient if the flag is set. It gives None where they are not finite.
Probe = Callable[[Point, bool], Sample | None]


class Verdict(enum.Enum):
    """What the probes found, as the end of a sentence."""

    CONVERGED = "the objective rises around these parameters"
    DESCENDING = "the objective was still descending"
    LEVEL = "the objective is level in some direction, or its noise hides the slope"
    UNCLEAR = "no further descent shows, but there are too many directions to confirm a minimum"


def judge(space: Space, point: Point, here: Sample, probe: Probe) -> Verdict:
    """The verdict on a point.

    Args:
        space: The coordinates.
        point: The point.
        here: The objective there, along a first axis of keys.
        probe: The same anywhere, with other keys.
    """
    lines = _Lines(space, point, here, probe)
    slope = lines.slopes(here).mean(0)
    directions = [-slope] if slope.any() else []
    # A gradient of exactly 0 points nowhere, and may be at a minimum, at a maximum or on a terrace.
    rng = np.random.default_rng(0)
    for name in dict.fromkeys(lines.owners):
        own = (lines.owners == name) & (lines.units > 0)
        if own.any() and not slope[own].any():
            direction = own * rng.normal(size=len(own))
            directions += [direction, -direction]
    verdicts = (lines.follow(slope, direction) for direction in directions)
    return next((x for x in verdicts if x is not Verdict.CONVERGED), Verdict.CONVERGED)


class _Lines:
    """The objective along lines from a point, with all `P` entries in one vector.

    Attributes:
        units: `[P]`, the size of each entry's leaf, or 0 if the gradient holds it at a bound.
        owners: `[P]`, the parameter that each entry is part of.
    """

    def __init__(self, space: Space, point: Point, here: Sample, probe: Probe) -> None:
        self._point, self._probe = point, probe
        units = space.free_units(point, [x.mean(0) for x in here.slope])
        self.units = np.concatenate([x.ravel() for x in units])
        self.owners = np.repeat([path[0] for path in space.paths], [x.size for x in point])
        self._felt = abs(self.slopes(here)).max(0) > 0
        self._eps = max(float(np.finfo(x.dtype).eps) for x in point)
        self._rounding = 4 * float(np.spacing(abs(here.value).max()))

    def slopes(self, sample: Sample) -> np.ndarray:
        """`[K, P]`, a sample's gradients."""
        return np.hstack([x.reshape(len(x), -1) for x in sample.slope]) * self.units

    def at(self, shift: np.ndarray, *, sloped: bool = True) -> Sample | None:
        """The objective at a distance from the point."""
        parts = np.split(shift * self.units, np.cumsum([x.size for x in self._point])[:-1])
        pairs = zip(self._point, parts, strict=True)
        return self._probe([np.asarray(x + y.reshape(x.shape), x.dtype) for x, y in pairs], sloped)

    def follow(self, slope: np.ndarray, direction: np.ndarray) -> Verdict:
        """Looks for the minimum along `direction`, and then along conjugate ones."""
        shift, floor = np.zeros_like(slope), 0.0
        earlier: list[tuple[np.ndarray, np.ndarray]] = []
        while len(earlier) < min(_LINES, int(np.count_nonzero(self.units))) and direction.any():
            direction = direction / np.hypot.reduce(direction, initial=0)
            if (near := self.at(shift + NEAR * direction)) is None:
                return Verdict.DESCENDING
            slopes = self.slopes(near)
            ahead, bend = slopes @ direction, slopes.mean(0) - slope
            # A slope that could gain less than the objective's rounding does not count.
            hidden = (2 * self._rounding * abs(bend @ direction) / NEAR) ** 0.5
            floor = max(floor, min(hidden, self._rounding / NEAR))
            if exceeds(-ahead, floor):
                return Verdict.DESCENDING
            if earlier and abs(ahead).max() <= floor:
                break
            if not exceeds(ahead, floor, _RISES) or bend @ direction <= 0:
                return self._along_axes(near)
            floor = max(floor, self._eps**0.5 * abs(bend).max())
            share = -(slope @ direction) / (bend @ direction)
            shift, slope = shift + share * NEAR * direction, slope + share * bend
            earlier.append((direction, bend / (bend @ direction)))
            direction = -slope + sum((slope @ bend) * line for line, bend in earlier)
        return Verdict.CONVERGED

    def _along_axes(self, near: Sample) -> Verdict:
        """One line would not do here: noise lies along steep directions, and hides gentle ones."""
        axes = np.flatnonzero(self.units)
        felt = self._felt[axes] | self.slopes(near)[:, axes].any(0)
        if felt.any() and len(axes) > (_MOST_NOISY_AXES if len(near.value) > 1 else _MOST_AXES):
            return Verdict.UNCLEAR
        if not felt.all():
            return Verdict.LEVEL
        for axis, distance in itertools.product(axes, (_FAR, -_FAR)):
            far = self.at(distance * (np.arange(len(self.units)) == axis), sloped=False)
            rise = np.zeros(1) if far is None else far.value.astype(float) - near.value
            if not exceeds(rise, self._rounding, _RISES):
                return Verdict.DESCENDING if exceeds(-rise, self._rounding) else Verdict.LEVEL
        return Verdict.CONVERGED


def exceeds(samples: np.ndarray, floor: float = 0.0, errors: float = _FALLS) -> bool:
    """Whether the mean of `[K]` samples is above `floor` by so many standard errors."""
    samples = samples.astype(float)
    return bool(samples.mean() > floor + errors * standard_error(samples))


def standard_error(samples: np.ndarray) -> float:
    """That of the mean of `[K]` samples, or 0 if there is only one."""
    return float(samples.std() / max(len(samples) - 1, 1) ** 0.5)
