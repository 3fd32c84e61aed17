"""Which attempts are worth going on with, whether any is gaining, and whether one has strayed."""

import collections

import numpy as np

from dfpd_jax.tuning.converging import exceeds
from dfpd_jax.tuning.objectives import Point
from dfpd_jax.xla.executables import rows_of

_WINDOW = 10
_LAG = 5
_MOST_PATIENCE = 8
# Tuning has faded once a third of its steps bring less than this share of its whole gain.
_FADED = 0.15
# How many times the usual change between two steps a loss must be, to be worth checking.
_STRAYED = 3


class Race:
    """The recent record of the `N` attempts that are still running."""

    def __init__(self, entries: int) -> None:
        """Each attempt has so many numbers to tune."""
        self._points: collections.deque[Point] = collections.deque(maxlen=_LAG + 1)
        self._values: collections.deque[np.ndarray] = collections.deque(maxlen=_WINDOW)
        self._gains: collections.deque[np.ndarray] = collections.deque(maxlen=_WINDOW)
        self._lowest: list[float] = []
        self._quiet = 0
        # The more numbers share the runs, the longer a gain takes to show through the noise.
        self._patience = min(entries**0.5, _MOST_PATIENCE)

    def record(self, points: Point, values: np.ndarray, slopes: Point) -> None:
        """Notes the points of one step, and the objective and its gradient there.

        Each fresh gradient is multiplied by the last few moves. That estimates what they gained
        with far less noise than a difference of the values has.
        """
        self._lowest.append(float(values.min()))
        self._points.append(points)
        self._values.append(values)
        if len(self._points) > _LAG:
            moves = zip(slopes, self._points[0], points, strict=True)
            products = (x.astype(float) * (before - now) for x, before, now in moves)
            self._gains.append(np.sum([x.reshape(len(x), -1).sum(1) for x in products], 0))

    def keep(self, rows: np.ndarray) -> None:
        """Forgets all attempts but those in some `rows`."""
        for recent in self._points, self._values, self._gains:
            for _ in range(len(recent)):
                recent.append(rows_of(recent.popleft(), rows))

    def at_rest(self) -> bool:
        """Whether the last step changed no objective without noise by more than rounding."""
        if len(self._values) < 2:
            return False
        before, after = self._values[-2], self._values[-1]
        return bool(np.all(abs(after - before) <= 4 * np.spacing(abs(after))))

    def review(self, safe: int) -> tuple[np.ndarray, bool]:
        """`[N]`, which attempts are gaining or among the best `safe`, and whether all have stalled.

        A gain counts if it stands out from its own noise, and is not negligible beside that of the
        objective.
        """
        if len(self._lowest) % _LAG or len(self._gains) < _WINDOW:
            return np.ones(len(self._values[-1]), bool), False
        gains, values = np.array(self._gains), np.array(self._values, float)
        noise = 2 * gains.std(0, ddof=1) / np.sqrt(_WINDOW)
        going = gains.mean(0) > np.maximum(noise, 0.1 * values.std(0))
        self._quiet = 0 if going.any() else self._quiet + 1
        stalled = self._quiet >= self._patience and not exceeds(self._late_gains(), 0, 2)
        return going | self.leading(safe), stalled

    def has_faded(self) -> bool:
        """Whether there is a fair record, and the gains have become small beside the whole."""
        if len(self._lowest) < _WINDOW + _LAG * (1 + self._patience):
            return False
        whole = self._lowest[0] - np.mean(self._lowest[-_WINDOW:])
        return exceeds(_FADED * whole - self._late_gains(), 0, 1)

    def _late_gains(self) -> np.ndarray:
        """How much better each of the last third of the steps did than one of the third before."""
        third = len(self._lowest) // 3
        return np.subtract(self._lowest[-2 * third : -third], self._lowest[-third:])

    def leading(self, count: int) -> np.ndarray:
        """`[N]`, which attempts are among the best `count`. All are, without a record to go by."""
        ranks = np.mean(self._values, 0).argsort().argsort()
        return (ranks < count) | (len(self._values) < _WINDOW)


class Lifeline[T]:
    """The way back to a lone attempt's best stretch of steps.

    Noise can carry a parameter onto level ground, such as a temperature at which an agent is
    greedy. No gradient leads back from there, and only the values show what was lost.
    """

    def __init__(self) -> None:
        """Has no record yet."""
        self._values: collections.deque[float] = collections.deque(maxlen=2 * _WINDOW)
        self._places: collections.deque[T] = collections.deque(maxlen=_LAG)
        self._best: tuple[float, T] | None = None

    def suspect(self, value: float, place: T) -> T | None:
        """Notes a step. If the last few seem worse than the best few, gives a place among those."""
        self._values.append(float(value))
        self._places.append(place)
        recent = np.array(self._values)[-len(self._places) :]
        if self._best is None or recent.mean() < self._best[0]:
            self._best = recent.mean(), self._places[recent.argmin()]
        if len(recent) < _LAG:
            return None
        if recent.mean() - self._best[0] <= _STRAYED * np.median(abs(np.diff(self._values))):
            return None
        # Whether the loss is real or the best was lucky, the record starts again.
        (_, back), self._best = self._best, None
        self._places.clear()
        return back
