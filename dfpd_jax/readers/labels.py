"""The names in a log's columns, and the order in which they are numbered."""

import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas

# How R, pandas, Excel, Python and databases write a missing value. Each may also be a name.
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "None", "NULL", "null", "\\N")

# An exponent needs its sign, as programs write it, so that "2E3" stays the name of a room.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]\d{1,3})?", re.ASCII)
# No program pads a number with zeros, so "01" is a code.
_CODE = re.compile(r"0\d+")
_TRUTHS = {"false": 0, "true": 1}
# Invisible characters, a closing stop, and the zeros after a whole number.
_STRAY_MARKS = re.compile(r"[\x00\u200b\ufeff]|(?<=\w)[.,;]$|(?<=\d)[.,]0+$")


def as_text(label: object) -> str:
    """A cell as text. One missing value makes pandas turn a column of whole numbers to floats."""
    if isinstance(label, float | np.floating) and label.is_integer():
        label = int(label)
    return str(label).strip()


def as_texts(column: "pandas.Series") -> np.ndarray:
    """`[N]`, each cell as text, which is empty where the cell is missing."""
    codes, labels = column.factorize()
    return np.array([*map(as_text, labels), ""], object)[codes]


def looks_missing(cells: np.ndarray) -> np.ndarray:
    """`[N]`, true where a cell is empty, or is some program's word for a missing value."""
    import pandas

    return pandas.Index(cells, dtype=object).isin(_MISSING)


def is_gap(cells: np.ndarray) -> np.ndarray:
    """`[N]`, true where a cell is empty, or looks missing in a column of numbers."""
    missing = looks_missing(cells)
    others = set(cells[~missing]) if missing.any() else set()
    numeric = others and all(_NUMBER.fullmatch(x) and not _CODE.fullmatch(x) for x in others)
    return missing if numeric else cells == ""


def as_number(text: str) -> Decimal | int | None:
    """The number that a label spells, if any."""
    text = text.replace("\N{MINUS SIGN}", "-")
    return Decimal(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text.lower())


def number_cells(
    kind: str,
    given: Iterable[object] | None,
    columns: "pandas.DataFrame",
    counted: np.ndarray,
    place: Callable[[int], str],
) -> tuple[tuple[str, ...], np.ndarray]:
    """Numbers the names that some columns share.

    Args:
        kind: "state" or "action".
        given: The names in order, or None to find them.
        columns: The columns, with `N` rows.
        counted: `[N, columns]`, false for the cells to ignore.
        place: Names a row for a message.

    Returns:
        The names, and the number of each cell, `[N, columns]`, which is -1 if it is ignored.
    """
    import pandas

    cells = np.stack([as_texts(columns[name]) for name in columns], 1)
    codes, found = pandas.factorize(np.where(counted, cells, "").ravel())
    if given is None:
        names = _find_names(columns, list(found), set(cells[~counted]) - set(found))
        _warn_of_lookalikes(kind, names)
    else:
        ordered = isinstance(given, Iterable) and not isinstance(given, str | set)
        names = tuple(map(as_text, given)) if ordered else ()
        if not names or "" in names or len(set(names)) < len(names):
            raise ValueError(f"{kind}s must list different names in order, but got {given!r:.200}.")
    places = {spell(name): i for spell in (_whole, str) for i, name in enumerate(names)}
    numbers = np.array([places.get(x, places.get(_whole(x), -1)) for x in found], int)
    numbers = numbers[codes].reshape(cells.shape)
    for row, column in np.argwhere((numbers < 0) & counted)[:1]:
        raise ValueError(
            f"{place(row)} has the {kind} {cells[row, column]!r}, which is not among the {kind}s "
            f"given, {names!s:.200}."
        )
    return names, numbers


def _whole(text: str) -> str:
    """A whole number without its point or exponent. Any other text, such as "01", is kept."""
    if not _NUMBER.fullmatch(text) or text.lstrip("+-").isdigit():
        return text
    number = Decimal(text)
    return str(int(number)) if number == int(number) else text


def _find_names(
    columns: "pandas.DataFrame", found: list[str], ignored: set[str]
) -> tuple[str, ...]:
    """Categories in an order that someone chose, or else numbers by size, or else as they came."""
    kinds = [dtype for dtype in columns.dtypes if hasattr(dtype, "categories")]
    declared = [as_text(x) for dtype in kinds for x in dtype.categories]
    names = [x for x in declared if x not in ignored] + found
    names = list(dict.fromkeys(filter(None, _spelt_alike(names))))
    chosen = any(x.ordered or not x.categories.is_monotonic_increasing for x in kinds)
    sizes = {name: size for name in names if (size := as_number(name)) is not None}
    # Words among numbers, such as "end", go last, where they leave each number its own place.
    return tuple(names if chosen else sorted(names, key=lambda x: sizes.get(x, math.inf)))


def _spelt_alike(labels: list[str]) -> list[str]:
    """Numbers without the ".0" that a program adds to a whole column.

    A lone pair such as "1" and "1.0" is not a program's doing, and may be two names.
    """
    respelt = list(map(_whole, labels))
    numeric = all(_NUMBER.fullmatch(x) or x in _MISSING for x in labels)
    return respelt if numeric and len(set(labels)) - len(set(respelt)) != 1 else labels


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
