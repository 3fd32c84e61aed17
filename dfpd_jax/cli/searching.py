"""A search for the best settings with and without discounting.

Each round scores two equally large groups of candidates on the same seeds: one with weight 1, and
one with a free weight. The next round is scattered around each group's best, about as far as that
has just moved. No gradient is used, since scores jump where the best action changes and are level
at low temperatures. So every round runs the code that was compiled for the first.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from tqdm.auto import tqdm

# The bounds on a round's scatter: a part of the last round's, and a part of the likely range.
_LEAST_SCATTER, _MOST_SCATTER = 0.25, 0.2
# Where the score is level, these fractions of its noise and its size draw a setting to the usual.
_NOISE_PULL, _ROUNDING_PULL = 0.05, 1e-13
_RETURNING = 3
_EDGE = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class Range:
    """Where to look for one setting, on a logarithmic scale.

    Attributes:
        usual: The value to take if the setting makes no difference.
        likely: The ends of the first round.
        limits: The ends of all later ones.
        fraction: Whether the setting is at most 1. Its odds then have the logarithmic scale, and
            the upper limit stands for 1.
    """

    usual: float
    likely: tuple[float, float]
    limits: tuple[float, float]
    fraction: bool = False

    @classmethod
    def fixed(cls, value: float) -> Range:
        """A setting that is not searched."""
        return cls(usual=value, likely=(value, value), limits=(value, value))

    def place(self, values: float | Sequence[float] | np.ndarray) -> np.ndarray:
        """The places of values on the scale."""
        return (scipy.special.logit if self.fraction else np.log)(np.clip(values, *self.limits))

    def value(self, places: np.ndarray) -> np.ndarray:
        """The values at places. The usual one comes back without rounding."""
        values = (scipy.special.expit if self.fraction else np.exp)(places)
        return np.where(places == self.place(self.usual), self.usual, values)

    def edge(self, value: float) -> float | None:
        """The limit that `value` is at or close to, unless it is the usual one."""
        ends = self.place(self.limits)
        near = abs(ends - self.place(value)) < _EDGE * np.ptp(ends)
        near &= ends != self.place(self.usual)
        return self.limits[near.argmax()] if near.any() else None


WEIGHT = Range(usual=1.0, likely=(0.01, 0.99), limits=(1e-6, 1 - 1e-6), fraction=True)


class Round(NamedTuple):
    """The effort of one round.

    Attributes:
        candidates: Their number in each group.
        seeds: The runs for each.
        finest: The least scatter that is worth trying, as a part of the width of `likely`.
    """

    candidates: int
    seeds: int
    finest: float


def schedule(seeds: int | None) -> list[Round]:
    """The rounds for exact scores, or for sampled ones whose noise falls as the field narrows."""
    if seeds is None:
        return [Round(16, 1, 0.0)] * 12
    counts = 64, 64, 32, 32, 16, 16, 16, 16, 16
    return [Round(n, -(-16 * seeds // n), 0.006 * n**0.5) for n in counts]


def search(
    generator: np.random.Generator,
    losses: Callable[[np.ndarray, int], np.ndarray],
    ranges: Sequence[Range],
    rounds: Sequence[Round],
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimises a loss over `P` settings, of which the first is the weight.

    Args:
        generator: Draws the candidates.
        losses: From settings `[N, P]` and a number of seeds, gives `[N, seeds]` on new seeds. A
            candidate with a loss that is not finite comes last.
        ranges: Where to look for each setting.
        rounds: The effort of each round.
        start: `[2, P]`, a candidate for each group's first round, in place of the usual settings.

    Returns:
        The best settings after each round, `[2, rounds, P]`, and their mean losses, `[2, rounds]`.
        The group with weight 1 is the first.
    """
    low, high = np.transpose([x.place(x.likely) for x in ranges])
    limits = np.transpose([x.place(x.limits) for x in ranges])
    width = np.where(high > low, high - low, 1)
    usual = best = np.tile([x.place(x.usual) for x in ranges], (2, 1, 1))
    usual[1, 0, 0] = (low[0] + high[0]) / 2  # The second group must not be drawn into the first.
    if start is not None:
        best = np.stack([x.place(start[:, None, i]) for i, x in enumerate(ranges)], -1)
    scatter, paths, reached = np.ones((2, 1, 1)), [], []
    for number, (count, seeds, finest) in enumerate(tqdm(rounds, "tune", delay=1, unit="round")):
        places = generator.uniform(low, high, (2, count, len(ranges)))
        any_weight = places[1, 1, 0]
        if number:
            # The long tails carry a search far beyond `likely`, and across level ground.
            steps = np.maximum(scatter, finest) * width * generator.standard_cauchy(places.shape)
            places = np.clip(best + steps, *limits)
            places[:, -_RETURNING:] = _returning(generator, best, usual)
        # Each group also tries the other's best, so that neither wins by luck in other settings.
        places[:, :1], places[:, 1:2] = best, best[::-1]
        places[0, :, 0], places[1, 1, 0] = usual[0, 0, 0], any_weight
        settings = np.stack([x.value(places[..., i]) for i, x in enumerate(ranges)], -1)
        found = losses(settings.reshape(2 * count, -1), seeds).reshape(2, count, seeds)
        distances = (abs(places - usual) / width).sum(-1)
        winners = [0, 1], list(map(_winner, found, distances, strict=True))
        previous, best = best, places[winners][:, None]
        moved = (abs(best - previous) / width).mean(-1, keepdims=True)
        scatter = np.clip(moved, _LEAST_SCATTER * scatter, _MOST_SCATTER)
        paths.append(settings[winners])
        reached.append(mean_losses(found[winners]))
    return np.stack(paths, 1), np.stack(reached, 1)


def mean_losses(losses: np.ndarray) -> np.ndarray:
    """`[N]`, the means of `[N, seeds]`, and infinity for a row with a run that failed."""
    finite = np.isfinite(losses).all(1)
    return np.where(finite, np.where(finite[:, None], losses, 0).mean(1), np.inf)


def _returning(generator: np.random.Generator, best: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """`[2, N, P]`, copies of `best` in which one setting has gone toward the usual, or to it."""
    size = best.shape[-1]
    one = generator.integers(size, size=(2, _RETURNING, 1)) == np.arange(size)
    left = generator.uniform(-0.3, 1, one.shape).clip(0)
    return np.where(one, usual + left * (best - usual), best)


def _winner(losses: np.ndarray, distances: np.ndarray) -> int:
    """The best candidate. Of those that do alike, it is the most usual."""
    means = mean_losses(losses)
    if np.isfinite(means.min()):
        best = losses[means.argmin()]
        noise = best.std() / np.sqrt(len(best))
        means += distances * (_NOISE_PULL * noise + _ROUNDING_PULL * abs(best.mean()))
    return int(np.lexsort((distances, means))[0])
