"""Logs of transitions with text labels, from a data frame or a CSV file."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dfpd_jax.aliases import Table
from dfpd_jax.readers.chronology import is_clock, require_order
from dfpd_jax.readers.delimited import locate, other_columns, read_columns
from dfpd_jax.readers.labels import as_texts, is_gap, looks_missing, number_cells
from dfpd_jax.tabular.ideals import Ideal, require_ideal

if TYPE_CHECKING:
    import pandas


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
        """`[S, A]`, how often each action was taken in each state."""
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

    def labelled(self, table: Table) -> "pandas.DataFrame":
        """A table `[S, A]` with the names of the states and the actions."""
        import pandas

        states = pandas.Index(self.states, name="state")
        actions = pandas.Index(self.actions, name="action")
        return pandas.DataFrame(np.asarray(table), states, actions)

    def match(self, ideal: Ideal) -> Ideal:
        """`ideal` in the log's order. One that was built from names is matched by them.

        A log that is coded 0, 1, 2 and so on counts the places of an ideal whose names are words.
        """
        require_ideal(ideal)
        if ideal.size not in (None, self.size):
            raise ValueError(
                f"The ideal has (states, actions) = {ideal.size}, but the log has {self.size}. "
                "Build it from log.states and log.actions, or give read_log all the states and "
                "actions, also those that never occur."
            )
        return ideal.in_order(self.states, self.actions)


def read_log(
    source: "pandas.DataFrame | str | os.PathLike[str]",
    *,
    state: str = "state",
    action: str = "action",
    next_state: str | None = "next_state",
    episode: str | None = None,
    states: Iterable[object] | None = None,
    actions: Iterable[object] | None = None,
    newest_first: bool | None = None,
    encoding: str = "utf-8-sig",
) -> Log:
    """Reads a log whose rows are in the order of time.

    Labels are text, without the spaces around them, so "01" and "NA" are names like any other.

    Args:
        source: A data frame, or the path of a file separated by commas, semicolons, tabs or bars.
        state: The name of the column of states. Names match in any letter case, and whatever
            their spaces, hyphens and underscores.
        action: The name of the column of actions.
        next_state: The name of the column of next states. None takes them from the following row
            of the same episode, and ignores the action in an episode's last row.
        episode: The name of a column that labels episodes. By default "episode", if there is one.
            Without one, an episode starts wherever a row does not continue the row before.
        states: Every state's name, in order. By default, the categories of a categorical column,
            or else numbers by size and words by first appearance.
        actions: Likewise for the actions.
        newest_first: Whether to read the rows from the last to the first. By default they are
            read from the first, and refused if they seem to be out of order.
        encoding: The file's encoding. The default is UTF-8, with or without a byte-order mark.

    Returns:
        The transitions, the oldest first.

    Raises:
        ValueError: If a column or a cell is missing, or the table is ambiguous or out of order.

    Example:
        >>> import pandas
        >>> rows = {"State": ["dry", "wet", "wet"], "Action": ["water", "wait", "water"]}
        >>> log = dfpd.read_log(pandas.DataFrame(rows), next_state=None)
        >>> log.transitions.tolist(), log.unseen
        ([[0, 0, 1], [1, 1, 1]], [('dry', 'wait'), ('wet', 'water')])
    """
    named = {"state": state, "action": action, "next_state": next_state}
    wanted = {role: name for role, name in named.items() if name is not None}
    wanted["episode"] = "episode" if episode is None else episode
    table, describe = _table(source, wanted, ["episode"] if episode is None else [], encoding)
    table = table[::-1] if newest_first else table
    table = table[~_closing_rows(table)]
    if table.empty:
        raise ValueError("The log holds no transition.")

    def place(row: int) -> str:
        return describe(table.index[row])

    text = {role: as_texts(table[role]) for role in wanted if role in table}
    listed = {"state": states, "next_state": states, "action": actions}
    filled = {x: ~is_gap(text[x]) if listed.get(x) is None else text[x] != "" for x in text}
    if states is None and next_state is not None:
        filled["next_state"] &= ~_leads_nowhere(text)
    for role in filled:
        if role != "action":
            _require_cells(filled[role], text[role], role, place)
    visited = table[[role for role in ("state", "next_state") if role in table]]
    states, numbers = number_cells("state", states, visited, np.ones(visited.shape, bool), place)

    episodes = text.get("episode", np.zeros(len(table)))
    clocks = {name: table[name] for name in table if name not in wanted}
    if newest_first is None:
        require_order(numbers, text["action"], episodes, clocks)
    continues = episodes[1:] == episodes[:-1]
    opens = ~table.assign(episode=episodes).duplicated("episode").to_numpy()
    if next_state is None:
        resumed = (
            "resumes an earlier episode. Keep each episode's rows together, with its own name."
        )
        _require(opens | np.r_[True, continues], place, resumed)
        kept, reached = np.r_[continues, False], np.roll(numbers[:, 0], -1)
    else:
        kept, reached = np.ones(len(table), bool), numbers[:, 1]
    _require_cells(filled["action"] | ~kept, text["action"], "action", place)
    if not kept.any():
        raise ValueError("The log holds no transition.")
    actions, taken = number_cells("action", actions, table[["action"]], kept[:, None], place)
    if "episode" not in table:
        opens[1:] = numbers[1:, 0] != reached[:-1]
    transitions = np.stack([numbers[:, 0], taken[:, 0], reached], 1)
    return Log(states=states, actions=actions, transitions=transitions[kept], opens=opens[kept])


def _table(
    source: "pandas.DataFrame | str | os.PathLike[str]",
    wanted: dict[str, str],
    optional: list[str],
    encoding: str,
) -> tuple["pandas.DataFrame", Callable[[int], str]]:
    """The wanted columns by role and any clocks by name, and a function that words an index."""
    import pandas

    if isinstance(source, str | os.PathLike):
        table = read_columns(Path(source).expanduser(), wanted, optional, is_clock, encoding)
        return table, lambda line: f"Line {line} of {source}"
    if not isinstance(source, pandas.DataFrame):
        raise ValueError(
            f"A log must be a pandas DataFrame or a path, but got a {type(source).__name__}."
        )
    whole = frame = source.dropna(how="all")
    if isinstance(frame.index, pandas.DatetimeIndex) and frame.index.name is None:
        whole = frame.rename_axis("time")
    levels = [name for name in whole.index.names if name is not None and name not in frame]
    whole = whole.reset_index(levels).reset_index(drop=True)
    header = list(whole.columns)
    positions = locate(header, wanted, optional, "The data frame")
    positions |= other_columns(header, positions, is_clock)
    table = whole.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)
    return table, lambda row: f"Row {frame.index[row]} of the data frame"


def _closing_rows(table: "pandas.DataFrame") -> np.ndarray:
    """`[N]`, true in rows that only repeat where an episode ended, with no action or next state."""
    import pandas

    if "next_state" not in table:
        return np.zeros(len(table), bool)
    closing = looks_missing(as_texts(table["action"]))
    if closing.any():
        here, there = (pandas.Index(as_texts(table[role])) for role in ("state", "next_state"))
        closing &= looks_missing(there) & ~there.isin(here) & here.isin(there)
    return closing


def _leads_nowhere(text: dict[str, np.ndarray]) -> np.ndarray:
    """`[N]`, true where the next state is a word such as NA, from which no row starts."""
    import pandas

    cells = pandas.Index(text["next_state"])
    return looks_missing(cells) & ~cells.isin(text["state"])


def _require_cells(
    filled: np.ndarray, cells: np.ndarray, role: str, place: Callable[[int], str]
) -> None:
    word, names = cells[filled.argmin()], "actions" if role == "action" else "states"
    remedy = f" If that is a name, list all the {names} in {names}=." * (role != "episode")
    found = f", only {word!r}. Leave such rows out.{remedy}" if word else "."
    _require(filled, place, f"has no {role}{found}")


def _require(good: np.ndarray, place: Callable[[int], str], complaint: str) -> None:
    if not good.all():
        raise ValueError(f"{place(int(good.argmin()))} {complaint}")
