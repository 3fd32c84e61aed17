"""Logs of transitions with text labels, from a data frame or a CSV file."""

import dataclasses
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dfpd_jax.readers.delimited import locate, read_columns

if TYPE_CHECKING:
    import pandas

# Invisible characters, a closing stop, and the zeros after a whole number.
_STRAY_MARKS = re.compile(r"[\x00\u200b\ufeff]|(?<=\w)[.,;]$|(?<=\d)[.,]0+$")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Log:
    """Transitions in the order in which they happened. Build it with `read_log`.

    Attributes:
        states: The `S` names of the states.
        actions: The `A` names of the actions.
        transitions: `[N, 3]`, the numbers of each state, action and next state.
        opens: `[N]`, true for the first transition of each episode.
    """

    states: tuple[str, ...]
    actions: tuple[str, ...]
    transitions: np.ndarray = dataclasses.field(repr=False)
    opens: np.ndarray = dataclasses.field(repr=False)

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of states and actions."""
        return len(self.states), len(self.actions)

    @property
    def pairs(self) -> np.ndarray:
        """`[N]`, each transition's position in a flattened table `[S, A]`."""
        return self.transitions[:, 0] * len(self.actions) + self.transitions[:, 1]

    @property
    def start(self) -> np.ndarray:
        """`[S]`, the share of the episodes that start in each state."""
        counts = np.bincount(self.transitions[self.opens, 0], minlength=len(self.states))
        return counts / counts.sum()

    @property
    def visits(self) -> "pandas.DataFrame":
        """How often each action was taken in each state."""
        counts = np.bincount(self.pairs, minlength=len(self.states) * len(self.actions))
        return self.labelled(counts.reshape(self.size))

    @property
    def unseen(self) -> list[tuple[str, str]]:
        """The pairs of a state and an action that never occur."""
        return [(self.states[s], self.actions[a]) for s, a in np.argwhere(self.visits.values == 0)]

    @property
    def never_left(self) -> tuple[str, ...]:
        """The states that are reached but never acted in, as terminal states would be."""
        numbers = np.setdiff1d(self.transitions[:, 2], self.transitions[:, 0])
        return tuple(self.states[i] for i in numbers)

    def labelled(self, table: Any) -> "pandas.DataFrame":
        """A table `[S, A]` with the names of the states and the actions."""
        import pandas

        states = pandas.Index(self.states, name="state")
        actions = pandas.Index(self.actions, name="action")
        return pandas.DataFrame(np.asarray(table), states, actions)


def read_log(
    source: "pandas.DataFrame | str | os.PathLike[str]",
    *,
    state: str = "state",
    action: str = "action",
    next_state: str | None = "next_state",
    episode: str | None = None,
    states: Iterable[Any] | None = None,
    actions: Iterable[Any] | None = None,
    encoding: str = "utf-8-sig",
) -> Log:
    """Reads a log whose rows are in the order of time, the oldest first.

    Labels are text, without the spaces around them, so "01" and "NA" are names like any other.

    Args:
        source: A data frame, or the path of a file separated by commas, semicolons, tabs or bars.
        state: The name of the column of states. Names match in any letter case, and whatever
            their spaces, hyphens and underscores.
        action: The name of the column of actions.
        next_state: The name of the column of next states. None takes them from the following row
            of the same episode, so an episode's last row needs no action.
        episode: The name of a column that labels episodes. By default "episode", if there is one.
            Without one, an episode starts wherever a row does not continue the row before.
        states: Every state's name, in order. By default, the categories of a categorical column,
            or else the order of first appearance.
        actions: Likewise for the actions.
        encoding: The file's encoding. The default is UTF-8, with or without a byte-order mark.

    Raises:
        ValueError: If a column or a cell is missing, or the table is ambiguous.

    Example:
        >>> import pandas
        >>> rows = {"State": ["dry", "wet", "wet"], "Action": ["water", "wait", "water"]}
        >>> log = dfpd.read_log(pandas.DataFrame(rows), next_state=None)
        >>> log.transitions.tolist(), log.unseen
        ([[0, 0, 1], [1, 1, 1]], [('dry', 'wait'), ('wet', 'water')])
    """
    wanted = {"state": state, "action": action, "next_state": next_state}
    wanted = {role: name for role, name in wanted.items() if name is not None}
    wanted["episode"] = "episode" if episode is None else episode
    table, place = _table(source, wanted, ["episode"] if episode is None else [], encoding)
    text = {role: _texts(table[role]) for role in table}
    for role, cells in text.items():
        if role != "action":
            _require(cells != "", place, f"has no {role}.")
    episodes = text.get("episode", np.zeros(len(table)))
    continues = episodes[1:] == episodes[:-1]
    opens = ~table.assign(episode=episodes).duplicated("episode").to_numpy()

    visited = [role for role in ("state", "next_state") if role in table]
    states, numbers = _number("state", states, table[visited], text, place)
    actions, taken = _number("action", actions, table[["action"]], text, place)
    if next_state is None:
        resumed = (
            "resumes an earlier episode. Keep each episode's rows together, with its own name."
        )
        _require(opens | np.r_[True, continues][: len(opens)], place, resumed)
        kept, reached = np.r_[continues, False][: len(opens)], np.roll(numbers[:, 0], -1)
    else:
        kept, reached = np.ones(len(table), bool), numbers[:, 1]
    _require((text["action"] != "") | ~kept, place, "has no action.")
    if not kept.any():
        raise ValueError("The log holds no transition.")
    if "episode" not in table:
        opens[1:] = numbers[1:, 0] != reached[:-1]
    transitions = np.stack([numbers[:, 0], taken[:, 0], reached], 1)
    return Log(states=states, actions=actions, transitions=transitions[kept], opens=opens[kept])


def _table(
    source: Any, wanted: dict[str, Any], optional: list[str], encoding: str
) -> tuple["pandas.DataFrame", Callable[[int], str]]:
    """The wanted columns by role, and a function that names a row for a message."""
    import pandas

    if isinstance(source, str | os.PathLike):
        table = read_columns(Path(source), wanted, optional, encoding)
        return table, lambda row: f"Line {table.index[row]} of {source}"
    if not isinstance(source, pandas.DataFrame):
        raise ValueError(
            f"A log must be a pandas DataFrame or a path, but got a {type(source).__name__}."
        )
    frame = source.dropna(how="all")
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    whole = frame.reset_index(levels) if levels else frame
    positions = locate(list(whole.columns), wanted, optional, "The data frame")
    table = whole.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)
    return table, lambda row: f"Row {frame.index[row]} of the data frame"


def _text(label: Any) -> str:
    """A cell as text. One missing value makes pandas turn a column of whole numbers to floats."""
    whole = isinstance(label, float | np.floating) and label.is_integer()
    return str(int(label) if whole else label).strip()


def _texts(column: "pandas.Series") -> np.ndarray:
    """`[N]`, each cell as text, which is empty where the cell is missing."""
    codes, labels = column.factorize()
    return np.array([*map(_text, labels), ""], object)[codes]


def _require(good: np.ndarray, place: Callable[[int], str], complaint: str) -> None:
    if not good.all():
        raise ValueError(f"{place(int(good.argmin()))} {complaint}")


def _number(
    kind: str,
    given: Any,
    columns: "pandas.DataFrame",
    text: dict[str, np.ndarray],
    place: Callable[[int], str],
) -> tuple[tuple[str, ...], np.ndarray]:
    """The names that some columns share, and the number of each cell, `[N, columns]`."""
    import pandas

    cells = np.stack([text[role] for role in columns], 1)
    if given is None:
        declared = [x for dtype in columns.dtypes for x in getattr(dtype, "categories", ())]
        found = dict.fromkeys([*map(_text, declared), *pandas.unique(cells.ravel())])
        names = tuple(name for name in found if name)
        _warn_of_lookalikes(kind, names)
    else:
        ordered = isinstance(given, Iterable) and not isinstance(given, str | set)
        names = tuple(map(_text, given)) if ordered else ()
        if not names or "" in names or len(set(names)) < len(names):
            raise ValueError(f"{kind}s must list different names in order, but got {given!r:.200}.")
    numbers = pandas.Index(names, dtype=object).get_indexer(cells.ravel()).reshape(cells.shape)
    for row, column in np.argwhere((numbers < 0) & (cells != ""))[:1]:
        raise ValueError(
            f"{place(row)} has the {kind} {cells[row, column]!r}, which is not among the {kind}s "
            f"given, {names!s:.200}."
        )
    return names, numbers


def _warn_of_lookalikes(kind: str, names: tuple[str, ...]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        other = seen.setdefault(_STRAY_MARKS.sub("", plain), name)
        if other != name:
            warnings.warn(
                f"The log has both {other!r} and {name!r}, which count as different {kind}s. If "
                "they are the same, spell them alike.",
                stacklevel=4,
            )
            return
