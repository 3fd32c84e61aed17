"""Named columns of text from a CSV file, as people and spreadsheets save it."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100


def locate(
    header: Sequence[object], wanted: Mapping[str, str], optional: Collection[str], where: str
) -> dict[str, int]:
    """The position in `header` of the column for each role.

    Args:
        header: The names of the columns.
        wanted: The name to look for, by role. Letter case, spaces, hyphens and underscores are
            ignored.
        optional: The roles that may be absent.
        where: What to call the header in a message.

    Example:
        >>> locate(["Time", " Next State"], {"to": "next_state"}, (), "The header")
        {'to': 1}
    """
    positions: dict[str, int] = {}
    for role, name in wanted.items():
        found = [i for i, cell in enumerate(header) if plain(cell) == plain(name)]
        if len(found) > 1:
            raise ValueError(
                f"{where} is ambiguous: columns {found[0] + 1} and {found[1] + 1} are both called "
                f"{name!r}. Rename one of them."
            )
        if not found and role not in optional:
            hint = ", or pass next_state=None if that is the state of the following row"
            raise ValueError(
                f"{where} has no column {name!r}, only {str(list(header))[1:-1]:.300}. "
                f"Name the column with {role}=...{hint if role == 'next_state' else ''}."
            )
        for place in found:
            if place in positions.values():
                raise ValueError(f"The column {name!r} is given twice, the second time as {role}.")
            positions[role] = place
    return positions


def other_columns(
    header: Sequence[object], positions: Mapping[str, int], chosen: Callable[[object], bool]
) -> dict[str, int]:
    """The positions of the columns that have no role but whose names are `chosen`, by name."""
    free = (i for i in range(len(header)) if i not in positions.values())
    return {str(header[i]).strip(): i for i in free if chosen(header[i])}


def read_columns(
    path: Path,
    wanted: Mapping[str, str],
    optional: Collection[str],
    also: Callable[[object], bool],
    encoding: str,
) -> "pandas.DataFrame":
    """The text in the columns that `locate` and `other_columns` find, indexed by line number."""
    import pandas

    try:
        text = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as text ({error}). Save it as CSV in UTF-8, or give its "
            "encoding."
        ) from None
    first, separator = _find_header(path, text, wanted)
    rows = _rows(path, text, first, separator)
    _, header = next(rows)
    while not header[-1].strip():
        header.pop()
    positions = locate(header, wanted, optional, f"Line {first} of {path}")
    columns = positions | other_columns(header, positions, also)
    pick, width = operator.itemgetter(*columns.values()), len(header)
    # If the last column is not read, a cell that was left out would shift the others unnoticed.
    fewest = 0 if width - 1 in positions.values() else width
    lines, cells = [], []
    for line, row in rows:
        if len(row) != width:
            if len(row) < fewest or "".join(row[width:]).strip():
                raise ValueError(
                    f"Line {line} of {path} has {len(row)} cells, but the header has {width}: "
                    f"{separator.join(row)!r:.100}. Give every cell, and put quotes around any "
                    f"that holds {separator!r}."
                )
            row += [""] * (width - len(row))
        lines.append(line)
        cells.append(pick(row))
    table = pandas.DataFrame(cells, lines, list(columns), dtype=object)
    # Files that were joined end to end repeat their header.
    repeats = table
    for role in positions:
        names = [cell for cell in repeats[role].unique() if plain(cell) == plain(wanted[role])]
        repeats = repeats[repeats[role].isin(names)]
    return table.drop(repeats.index)


def plain(name: object) -> str:
    """A column's name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).casefold()


def _find_header(path: Path, text: str, wanted: Mapping[str, str]) -> tuple[int, str]:
    """The number of the first line that has the most wanted names, and its separator."""
    names, fits = set(map(plain, wanted.values())), {}
    for number, line in enumerate(itertools.islice(io.StringIO(text), _MOST_TITLE_LINES), 1):
        for separator in _SEPARATORS if line.strip(_SEPARATORS + '" \n') else ():
            cells = [plain(cell).strip('"') for cell in line.split(separator)]
            fits[number, separator] = len(names.intersection(cells)), len(cells) > 1, -number
    if not fits:
        raise ValueError(f"{path} has no header in its first {_MOST_TITLE_LINES} lines.")
    return max(fits, key=fits.__getitem__)


def _rows(path: Path, text: str, first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, from line `first` on, each with the line on which it starts."""
    # Being strict reports a quote that is never closed, but would refuse spaces after one that is.
    text = re.sub(f'" +(?=[{separator}\n]|$)', '"', text)
    lines = itertools.islice(io.StringIO(text), first - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = first
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {line} of {path} cannot be split into cells ({error}). Check its quotes."
        ) from None
