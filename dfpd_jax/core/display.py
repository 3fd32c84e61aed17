"""Short summaries of results in plain text, for the prompt and for notebooks.

A summary reads only the entries that it shows, and does its arithmetic in NumPy, so that printing
compiles nothing. pandas lays out the tables, and is imported only when one is printed.
"""

import dataclasses
import functools
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dfpd_jax.aliases import Numeric, PyTree
from dfpd_jax.xla.tracing import is_numeric

if TYPE_CHECKING:
    import pandas

ROWS = 8
COLUMNS = 6
_LINE = 100
_LABEL = 24
_ENTRIES = 4
_MOST_FETCHED = 1 << 22
_MORE = "..."


def summary[R](describe: Callable[[R], Iterable[str]]) -> Callable[[R], str]:
    """Makes a `__repr__` from a method that yields the lines for one concrete result.

    A batch lists its fields instead. So does a record that holds tracers or anything else: JAX
    puts placeholders in records, and `jax.tree.map` may give their leaves any type and shape.
    A batch is known by the shape of `converged` or, in a record without it, by `_batch_shape`.
    """

    @functools.wraps(describe)
    def show(result: R) -> str:
        try:
            leaves = jax.tree.leaves(result)
            if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
                return outline(result)
            sound = np.ones(getattr(result, "_batch_shape", ()), bool)
            flags = np.asarray(getattr(result, "converged", sound))
            if flags.dtype != bool:
                return outline(result)
            if flags.ndim:
                return "\n".join(_batch(result, flags))
            lines = iter(describe(result))
            if not flags:
                return (
                    f"{next(lines)}\nNOT CONVERGED: make the call outside jit and vmap to see why."
                )
            return "\n".join(lines)
        except AttributeError, LookupError, RuntimeError, TypeError, ValueError:
            return outline(result)

    return show


def outline(result: object) -> str:
    """A record on one line, with the type and shape of each array in place of its entries."""

    def sketch(x: object) -> str:
        if hasattr(x, "dtype") and hasattr(x, "shape"):
            return f"{x.dtype}{list(x.shape)}"
        if dataclasses.is_dataclass(x):
            return f"{type(x).__name__}({_MORE})"
        if isinstance(x, dict):
            return "{" + _some([f"{text(name)}: {sketch(y)}" for name, y in x.items()]) + "}"
        return text(repr(x[:ROWS] if isinstance(x, tuple) else x), 2 * _LABEL)

    fields = (f"{name}={sketch(x)}" for name, x in _fields(result).items())
    return f"{type(result).__name__}({', '.join(fields)})"


def _fields(result: PyTree) -> dict[str, PyTree]:
    return {x.name: getattr(result, x.name) for x in dataclasses.fields(result) if x.repr}


def _batch(result: object, flags: np.ndarray) -> Iterable[str]:
    failed = f", {flags.size - flags.sum():,} NOT CONVERGED" * (not flags.all())
    yield f"{type(result).__name__}: a batch of {' x '.join(map(str, flags.shape))}{failed}"
    fields = _fields(result)
    fields |= fields.pop("measures", {})
    arrays = {name: x for name, x in fields.items() if is_numeric(x) and np.ndim(x)}
    yield from facts(
        {name: entries(x) if np.ndim(x) == 1 else shaped(x) for name, x in arrays.items()}
    )


def corner(x: Array | np.ndarray, *index: int | slice | np.ndarray) -> np.ndarray:
    """`x[index]` as a NumPy array. Slicing on a device compiles, so only a large one is."""
    if np.size(x) <= _MOST_FETCHED or jax.default_backend() == "cpu":
        return np.asarray(x)[index]
    with jax.ensure_compile_time_eval():
        return np.asarray(x[index])


def text(label: object, most: int = _LABEL) -> str:
    """A user's label on one line, with control characters spelt out and a long middle left out."""
    composed = unicodedata.normalize("NFC", str(label))  # pandas gives a lone accent a column.
    spelt = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in composed)
    side = (most - len(_MORE)) // 2
    return spelt if len(spelt) <= most else spelt[:side] + _MORE + spelt[-side:]


def names(labels: Sequence[object] | np.ndarray) -> str:
    """As many of the `labels` as fit on a line."""
    shown = [text(label) for label in labels[: 2 * ROWS]]
    while len(", ".join(shown)) > _LINE - 2 * _LABEL + ROWS:
        shown.pop()
    rest = len(labels) - len(shown)
    return ", ".join(shown) + f" and {rest:,} more" * (rest > 0)


def count(amount: int, noun: str) -> str:
    """Such as "1 state" or "2,000 states"."""
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def number(value: ArrayLike, error: Numeric | None = None) -> str:
    """Four significant digits or, given a standard `error`, as many as show two of the error's."""
    if isinstance(item := np.asarray(value).item(), int):
        return str(item)
    value = item + 0.0  # This takes the sign off a negative zero.
    error = math.nan if error is None else float(error)
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.4g}" + (" +- 0" if error == 0 else "")
    decimals = max(0, 1 - math.floor(math.log10(error)))
    if decimals > 8 or max(abs(value), error) >= 1e7:
        return f"{value:.6g} +- {error:.2g}"
    return f"{value:.{decimals}f} +- {error:.{decimals}f}"


def entries(x: PyTree) -> str:
    """A number, the start of a vector, or the shape of anything larger."""
    if not is_numeric(x):
        return type(x).__name__
    if np.ndim(x) != 1:
        return shaped(x) if np.ndim(x) else number(x)
    return f"[{_some([number(y) for y in corner(x, slice(_ENTRIES + 1))], _ENTRIES)}]"


def shaped(x: ArrayLike) -> str:
    """An array's shape, in words."""
    return f"array of shape {np.shape(x)}"


def _some(items: Sequence[str], most: int = ROWS) -> str:
    return ", ".join([*items[:most], *[_MORE] * (len(items) > most)])


def facts(values: Mapping[str, str]) -> Iterable[str]:
    """A line for each name and its value."""
    width = max(map(len, map(text, values)), default=0)
    return (f"{text(name):{width}}  {value}" for name, value in values.items())


def aligned(frame: "pandas.DataFrame", title: str) -> list[str]:
    """The lines of a whole table, with a `title` over its labels."""
    import pandas

    # pandas would leave only one space between two headings, which may hold spaces themselves.
    widths = [len(heading) + 1 for heading in frame]
    with pandas.option_context("display.unicode.east_asian_width", True):
        whole = frame.rename_axis(index=None, columns=title).to_string(col_space=widths)
    return list(map(str.rstrip, whole.splitlines()))


def table(
    title: str,
    labels: Sequence[object],
    columns: Sequence[tuple[object, Sequence[str]]],
    *,
    more: bool = False,
) -> Iterable[str]:
    """A blank line, and as many rows and columns of a table as fit.

    Args:
        title: The heading of the labels.
        labels: One for each row, whether it is shown or not.
        columns: Each one's heading, and its cells in the first `ROWS` rows.
        more: Whether there are further columns.
    """
    import pandas

    headings, rows = [text(x) for x, _ in columns], list(map(text, labels[:ROWS]))
    frame = pandas.DataFrame([x for _, x in columns], headings, rows).T
    if frame.empty:
        return
    for shown in range(min(len(columns), 2 * COLUMNS), 0, -1):
        lines = aligned(frame.iloc[:, :shown], text(title, 2 * _LABEL))
        if len(f"{lines[0]}  {_MORE}") <= _LINE:
            break
    yield ""
    yield from (line + f"  {_MORE}" * (more or shown < len(columns)) for line in lines)
    if len(labels) > ROWS:
        yield f"{_MORE} and {len(labels) - ROWS:,} more"


def cells(
    values: Array | np.ndarray, errors: Array | np.ndarray | None = None, *index: int
) -> list[str]:
    """The first `ROWS` entries of `values[:, *index]`, each with its error if that is given."""
    shown = corner(values, slice(ROWS), *index)
    if errors is None:
        return list(map(entries, shown))
    return list(map(number, shown, corner(errors, slice(ROWS), *index), strict=True))


def matrix(
    title: str,
    rows: Sequence[object],
    columns: Sequence[object],
    values: Array | np.ndarray,
    errors: Array | np.ndarray | None = None,
) -> Iterable[str]:
    """The top left corner of a matrix, with the labels of its `rows` and `columns`."""
    shown = [(label, cells(values, errors, j)) for j, label in enumerate(columns[:COLUMNS])]
    return table(title, rows, shown, more=len(columns) > COLUMNS)
