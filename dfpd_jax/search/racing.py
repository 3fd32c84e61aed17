"""Which of several attempts are worth going on with, and whether any is still gaining."""

import collections

import numpy as np

from dfpd_jax.search.compiling import rows_of
from dfpd_jax.search.converging import exceeds
from dfpd_jax.search.objectives import Point

_WINDOW = 10
_LAG = 5
_MOST_PATIENCE = 8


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
        return going | self.leading(safe), self._quiet >= self._patience and not self._creeps()

    def _creeps(self) -> bool:
        """Whether the last third of the steps did better than the third before, however slowly."""
        third = len(self._lowest) // 3
        return exceeds(np.subtract(self._lowest[-2 * third : -third], self._lowest[-third:]), 0, 2)

    def leading(self, count: int) -> np.ndarray:
        """`[N]`, which attempts are among the best `count`. All are, without a record to go by."""
        ranks = np.mean(self._values, 0).argsort().argsort()
        return (ranks < count) | (len(self._values) < _WINDOW)
