"""The course of a tuning: what to do by default, when to slow down, and when to stop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

from dfpd_jax.aliases import PyTree
from dfpd_jax.tuning.converging import Verdict, exceeds, judge
from dfpd_jax.tuning.coordinates import Space
from dfpd_jax.tuning.descending import Descent, Places
from dfpd_jax.tuning.history import History
from dfpd_jax.tuning.objectives import Objective, Point, Sample
from dfpd_jax.tuning.optimisers import Driver, Optimizer, paced_adam, without_units
from dfpd_jax.tuning.racing import Lifeline, Race
from dfpd_jax.xla.executables import rows_of, worker_count

_MOST_STEPS = 500
# For one or two numbers. Both fall with the root of the count, since a step of so much in each
# entry is that much longer, and a few more starts cover ever less of the space.
_STARTS, _FIRST_STEP = 8, 0.4
_COOLING_STEPS = 30
# The factor on the steps after going back, and its growth at each later step.
_BRAKE, _RELEASE = 0.25, 1.02
_LAST_KEY = 2**31 - 1
_COLDEST, _FINAL_RATE = 0.03, 0.2
_CHOOSING_KEYS, _SCORING_KEYS = 8, 32


def default_starts(space: Space) -> int:
    """The number of starts for a space."""
    return max(1, int(_STARTS * _shrinkage(space)))


def _shrinkage(space: Space) -> float:
    return (2 / max(space.entries, 2)) ** 0.5


def _default_optimizer(space: Space, *, noisy: bool) -> optax.GradientTransformation:
    if not noisy:
        return without_units(optax.lbfgs())
    first, most = [], []
    for limits, x in zip(space.ranges, space.first, strict=True):
        first.append(np.asarray(_FIRST_STEP * _shrinkage(space) * limits.unit(x), x.dtype))
        # A logit has no use for long steps, and an objective with no minimum must not overflow.
        most.append(np.asarray(2 * _FIRST_STEP if limits.ends else 1e12 * first[-1], x.dtype))
    return without_units(paced_adam(space.moving(first), space.moving(most)))


class Result(NamedTuple):
    """The best attempt at one time.

    Attributes:
        attempt: Its number.
        point: Its coordinates.
        sample: The objective there, along a first axis of keys that had no part in choosing it.
        aux: The mean of the extra values in `sample`.
        verdict: Whether it is a minimum.
        rivals: The means by which it was chosen, along a first axis of the running attempts.
    """

    attempt: int
    point: Point
    sample: Sample
    aux: PyTree
    verdict: Verdict
    rivals: Sample


class Training:
    """An optimiser at work on several starts.

    Attributes:
        steps: The number of steps so far.
        exhausted: Whether it would have gone on, but for the limit on their number.
    """

    def __init__(
        self,
        objective: Objective,
        space: Space,
        starts: Point,
        optimizer: Optimizer | None,
        history: History,
        on_step: Callable[[], object],
    ) -> None:
        """Compiles the objective and the `optimizer`, for which None means the default."""
        self._noisy, self._default, count = objective.noisy, optimizer is None, len(starts[0])
        self._space, self._history, self._on_step = space, history, on_step
        self._cools = self._noisy and self._default
        self._finalists = min(count, max(2, count // 4)) if self._cools else count
        size = -(-self._finalists // worker_count()) if jax.default_backend() == "cpu" else count
        driver = Driver(
            _default_optimizer(space, noisy=self._noisy) if self._default else optimizer
        )
        self._descent = Descent(objective, space, driver, starts, size)
        self._race, self._dear = Race(space.entries), objective.dear
        self._lifeline = Lifeline[Places]() if self._cools and count == 1 else None
        self._brake = 1.0
        self.steps = self._keys = 0
        self.exhausted = False

    def run(self, steps: int | None) -> Result:
        """Takes so many `steps`, or as many as are of use, and records the end."""
        result = self._run_to_the_end() if steps is None else self._run_for(steps)
        places, rivals = self._descent.places, result.rivals
        self._history.record(places.attempts, places.answers, rivals.value, rivals.aux, last=True)
        return result

    def _run_for(self, steps: int) -> Result:
        cooling = steps // 2 if self._cools else 0
        for _ in range(steps - cooling):
            if self._step() and self._default and not self._noisy:
                break
        self._cool(cooling)
        return self._result()

    def _run_to_the_end(self) -> Result:
        """A stall is only a reason to probe. A user's optimiser may yet wake, and so goes on."""
        # Cooling takes a quarter of all the steps.
        due, before, latest = 0.0, None, _MOST_STEPS * (0.75 if self._cools else 1)
        while True:
            stalled = self._step()
            if (stalled and self.steps >= due) or self.steps >= latest:
                self._cool(max(_COOLING_STEPS, self.steps // 3) if self._cools else 0)
                result = self._result()
                if self._is_final(result, before):
                    return result
                if self.steps >= latest:
                    self.exhausted = True
                    return result
                due, before = 1.5 * self.steps, result

    def _is_final(self, result: Result, before: Result | None) -> bool:
        if not self._default:
            return result.verdict is Verdict.CONVERGED
        if result.verdict is not Verdict.DESCENDING or self._has_faded():
            return True
        if not self._noisy:
            return self._race.at_rest()
        return before is not None and not exceeds(before.sample.value - result.sample.value)

    def _cool(self, steps: int) -> None:
        """Takes ever shorter steps, which average out the noise."""
        for rate in np.geomspace(1, _COLDEST, steps + 1)[1:]:
            if rate < _FINAL_RATE:
                # Only now do the starts jitter little enough for near rivals to be told apart.
                self._keep(self._race.leading(self._finalists))
            self._step(rate)

    def _step(self, rate: float = 1.0) -> bool:
        """Moves every running attempt, and says whether all have stalled."""
        places, when = self._descent.places, f"step {self.steps}"
        # A lone start takes two keys, for two cores. More would make the result depend on the host.
        numbers = self._fresh(2 if self._cools and len(places.attempts) == 1 else 1)
        value, slope, aux = _mean(self._descent.checked(places.trained, numbers, np.s_[:], when), 1)
        self._history.record(places.attempts, places.trained, value, aux)
        self._race.record(places.trained, value, slope)
        self._descent.step(value, slope, numbers[0], self._brake * rate, when)
        self._brake = min(1.0, _RELEASE * self._brake)
        if self._lifeline and (back := self._lifeline.suspect(value[0], places)):
            self._return_if_better(back, places, when)
        self.steps += 1
        self._on_step()
        if not self._noisy:
            return self._race.at_rest()
        worthy, stalled = self._race.review(2 * self._finalists)
        self._keep(worthy)
        return stalled or self._has_faded()

    def _return_if_better(self, back: Places, now: Places, when: str) -> None:
        both = jax.tree.map(lambda *x: np.concatenate(x), back.trained, now.trained)
        found = self._descent.checked(both, self._fresh(_CHOOSING_KEYS), [0, 0], when, sloped=False)
        if exceeds(found.value[1] - found.value[0]):
            self._descent.places, self._brake = back, _BRAKE * self._brake

    def _has_faded(self) -> bool:
        return self._dear and self._default and self._race.has_faded()

    def _result(self) -> Result:
        attempts, points = self._descent.places.attempts, self._descent.places.answers
        rivals = None
        if len(attempts) > 1:
            numbers = self._fresh(_CHOOSING_KEYS)
            found = self._descent.checked(points, numbers, np.s_[:], "the end", sloped=False)
            rivals = _mean(found, 1)
        # The winner's own average is the lowest of several, and so flatters it.
        row = [0 if rivals is None else rivals.value.argmin()]
        # Every result is scored on the same keys, which no step uses, so that two can be compared.
        count = _SCORING_KEYS // (2 if self._dear else 1) if self._noisy else 1
        numbers = _LAST_KEY - np.arange(count)
        best = rows_of(points, row)
        scored = self._descent.checked(best, numbers, row, "the end")
        point, sample = rows_of((best, scored), 0)
        numbers = numbers[::2] - _SCORING_KEYS

        def probe(point: Point, sloped: bool) -> Sample | None:
            found = self._descent.sample([x[None] for x in point], numbers, row, sloped=sloped)
            found = rows_of(found, 0)
            return found if all(np.isfinite(x).all() for x in [found.value, *found.slope]) else None

        verdict = judge(self._space, point, sample, probe)
        rivals = _mean(scored, 1) if rivals is None else rivals
        return Result(int(attempts[row[0]]), point, sample, _mean(sample.aux, 0), verdict, rivals)

    def _fresh(self, count: int) -> np.ndarray:
        """The numbers of `count` keys that have not been used, or of one if keys do not matter."""
        numbers = self._keys + np.arange(count if self._noisy else 1)
        self._keys += len(numbers)
        return numbers

    def _keep(self, rows: np.ndarray) -> None:
        if not rows.all():
            self._descent.keep(rows)
            self._race.keep(rows)


def _mean[T](tree: T, axis: int) -> T:
    """The mean over keys. A flag is true if it was true for all."""

    def mean(x: np.ndarray) -> np.ndarray | np.generic:
        return x.all(axis) if x.dtype == bool else x.mean(axis)

    return jax.tree.map(mean, tree)
