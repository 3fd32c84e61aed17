"""Noticing that a log's rows run backwards in time, or are shuffled.

Each witness compares pairs of rows, and counts those that run forwards and backwards. The first
witness with a clear verdict decides.
"""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from dfpd_jax.readers.delimited import plain
from dfpd_jax.readers.labels import as_number, as_texts, looks_missing

if TYPE_CHECKING:
    import pandas

_UNITS = "t|time|stamp|date|utc|step|tick|period|round|turn|second|minute|hour|day|week|month|year"
_CLOCK = re.compile(f"({_UNITS})+(s|ms|id|index|number)?|(created|recorded|logged)at|ts")
_MOST_PAIRS = 1000
# Shuffled rows lean by this many standard deviations once in 30,000 logs.
_DEVIATIONS = 4
# Any short list of transitions may happen to link up backwards.
_FEWEST_LINKS = 4


def is_clock(name: object) -> bool:
    """Whether a column's name says that it holds the time."""
    return bool(_CLOCK.fullmatch(plain(name)))


def require_order(
    chain: np.ndarray,
    actions: np.ndarray,
    episodes: np.ndarray,
    clocks: Mapping[str, "pandas.Series"],
) -> None:
    """Refuses rows that do not seem to run from the oldest to the newest.

    Args:
        chain: `[N, 1]`, the number of each row's state, or `[N, 2]` with that of its next state.
        actions: `[N]`, each row's action as text.
        episodes: `[N]`, the label of each row's episode.
        clocks: The columns that hold the time, by name.
    """
    within, between = _signs_of_reversal(chain, actions, episodes, clocks)
    for name, clock in clocks.items():
        if not within and _is_shuffled(chain, episodes, clock):
            raise ValueError(
                f"The log's rows are not in the order of the column {name!r}. Sort each episode by "
                "it. If the order is right, pass newest_first=False."
            )
    if sign := within or between:
        raise ValueError(
            f"The log seems to have its newest rows first, since {sign}. Sort it with the oldest "
            "first, or pass newest_first=True to reverse it. If the order is right, pass False."
        )


def _is_shuffled(chain: np.ndarray, episodes: np.ndarray, clock: "pandas.Series") -> bool:
    """Whether the rows belong in the clock's order. It may only be a duration, or an hour."""
    import pandas

    times = pandas.to_numeric(clock, errors="coerce")
    if dated := clock.dtype.kind == "M" or times.isna().any():
        dates = pandas.to_datetime(clock.astype(str), errors="coerce", format="ISO8601", utc=True)
        times = dates.rank(method="dense")
    if times.isna().any():
        return False
    codes, times = pandas.factorize(episodes)[0], times.to_numpy(float)
    given, timed = np.argsort(codes, kind="stable"), np.lexsort((times, codes))
    same = np.diff(codes[given]) == 0
    if chain.shape[1] == 2:
        before, after = ((chain[x[:-1], 1] == chain[x[1:], 0])[same] for x in (given, timed))
        return _verdict(1 * after - before, _FEWEST_LINKS) > 0
    # A clock that never repeats itself can have wrapped around only once.
    falls = np.bincount(codes[given][1:][same & (np.diff(times[given]) < 0)], minlength=1)
    gaps = np.diff(times[timed])[same]
    if falls.max() < 2 or not gaps.all():
        return False
    return dated or (len(gaps) >= _FEWEST_LINKS and np.isclose(np.median(gaps), gaps.min(), atol=0))


def _signs_of_reversal(
    chain: np.ndarray,
    actions: np.ndarray,
    episodes: np.ndarray,
    clocks: Mapping[str, "pandas.Series"],
) -> tuple[str, ...]:
    """What shows it within episodes, and what between them. Each is empty if nothing does."""
    import pandas

    codes, labels = pandas.factorize(episodes)
    order = np.argsort(codes, kind="stable")
    same = np.diff(codes[order]) == 0
    steps = order[:-1][same], order[1:][same]
    firsts, lasts = order[np.r_[True, ~same]], order[np.r_[~same, True]]

    def within() -> Iterator[tuple[str, int]]:
        if chain.shape[1] == 2:
            ahead, behind = (chain[a, 1] == chain[b, 0] for a, b in (steps, steps[::-1]))
            fewest = max(_FEWEST_LINKS, (~ahead & ~behind).sum())
            yield "rows end in the state of the row above", _verdict(1 * ahead - behind, fewest)
        for name, clock in clocks.items():
            yield f"the column {name!r} runs backwards", _verdict(_ticks(clock, *steps), 1)
        if chain.shape[1] == 1:
            blank, long = looks_missing(actions), firsts != lasts
            only_first = blank[firsts[long]].all() and not blank[steps[1]].any()
            yield "episodes lack their first action, not their last", -int(only_first & long.any())

    def between() -> Iterator[tuple[str, int]]:
        for name, clock in clocks.items():
            ticks = _ticks(clock, firsts[:-1], firsts[1:])
            yield f"episodes start ever earlier in the column {name!r}", _verdict(ticks, 2)
        rows = np.arange(len(labels))
        ticks = _ticks(pandas.Series(labels), rows[:-1], rows[1:])
        yield "the episodes' numbers fall", _verdict(ticks, 2)

    return tuple(
        next((sign * (verdict < 0) for sign, verdict in witnesses if verdict), "")
        for witnesses in (within(), between())
    )


def _verdict(votes: np.ndarray, fewest: int) -> int:
    """1 for forwards, -1 for backwards, or 0 unless the votes lean far or `fewest` all agree."""
    lead, cast = votes.sum(), np.count_nonzero(votes)
    clear = abs(lead) > _DEVIATIONS * np.sqrt(cast) or abs(lead) == cast >= fewest
    return int(np.sign(lead) * clear)


def _ticks(clock: "pandas.Series", above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """For some of the pairs of rows, 1 if the clock moves on, -1 if it goes back, and else 0."""
    stride = 1 + len(above) // _MOST_PAIRS
    times = (map(_instant, as_texts(clock.iloc[rows[::stride]])) for rows in (above, below))
    return np.array([(a < b) - (a > b) if a and b else 0 for a, b in zip(*times, strict=True)], int)


def _instant(text: str) -> tuple[Decimal | int, ...]:
    """The numbers in a time. In any format, the one that differs between near times is in order."""
    number = as_number(text)
    return tuple(map(int, re.findall(r"\d{1,30}", text))) if number is None else (number,)
