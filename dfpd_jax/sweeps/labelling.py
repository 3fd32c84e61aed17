"""Names and labels for an experiment's parameters and results, in forms that NetCDF can hold."""

import datetime
import enum
import itertools
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.aliases import Numeric, PyTree, Table
from dfpd_jax.loop.scores import Score
from dfpd_jax.xla.tracing import is_key, is_numeric

# The attributes of every dataset of results. A change to their layout needs a new version.
FORMAT = {"dfpd_format_version": 1}

type Label = Any
"""One entry of a coordinate, of whatever kind xarray can hold."""

type Layout = tuple[tuple[str, tuple[Label, ...]], ...]
"""The name and the labels of each axis of one variable."""

type Result = Score | Numeric | Mapping[str, Result]
"""What an experiment returns."""

type _Axes = Collection[tuple[str, Sequence[object]]]

_SELF_NAMING = str | bytes | numbers.Number | os.PathLike | datetime.date | np.generic | None
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_LONGEST_TUPLE = 16


def check_name(what: str, name: object) -> None:
    """Requires a name that NetCDF can hold, so that the results can be saved when they come."""
    if not isinstance(name, str):
        raise ValueError(f"{what} needs text for its name, but got {name!r}.")
    if name in ("", ".") or "/" in name or not name.isprintable():
        raise ValueError(
            f"{what} cannot be called {name!r}, since the results could not be saved. A name in "
            "NetCDF is not empty or '.', and has no slash and no control character."
        )


def labels_of(values: Sequence[object] | np.ndarray) -> np.ndarray:
    """Numbers or booleans as they are, other values as text, and positions if none has any."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "f":
        return values.astype(np.promote_types(values.dtype, np.float32))
    values = [np.asarray(x)[()] if _is_scalar_array(x) else x for x in values]
    plain = [x.item() if isinstance(x, np.number | np.bool_) else x for x in values]
    if (kinds := set(map(type, plain))) <= {int, float} or kinds == {bool}:
        array = np.asarray(plain)
        if array.dtype != object and array.tolist() == plain:
            return array
    texts, exact = [_text(x, str) for x in values], [_text(x, repr) for x in plain]
    if set(texts) == {None}:
        return np.arange(len(values))
    texts = exact if len(set(texts)) < len(set(exact)) else texts
    return np.asarray([f"#{i}" if x is None else x for i, x in enumerate(texts)])


def _is_scalar_array(x: object) -> bool:
    if not isinstance(x, np.ndarray | jax.Array):
        return False
    return x.ndim == 0 and not is_key(x)


def _text(x: object, spell: Callable[[object], str]) -> str | None:
    if isinstance(x, enum.Enum):
        return x.name if spell is str else repr(x)
    if isinstance(x, _SELF_NAMING):
        return ascii(x) if _UNWRITABLE.search(spell(x)) else spell(x)
    if isinstance(x, tuple | list) and len(x) <= _LONGEST_TUPLE:
        parts = [text for part in x if (text := _text(part, spell)) is not None]
        return f"({', '.join(parts)}{',' * (len(x) == 1)})" if len(parts) == len(x) else None
    return None


def variables(result: Result, *, errors: bool) -> dict[str, tuple[Table, Layout]]:
    """Names each array in a score, a dict of scores and arrays, or one array, called "value".

    A score's standard errors are left out unless `errors`.
    """
    found: dict[str, tuple[Table, Layout]] = {}
    for name, x, axes in _arrays(result, "", errors):
        check_name("A result", name)
        if name in found:
            raise ValueError(
                f"Two of the experiment's results are both called {name!r}. Rename one of them. "
                "A score adds 'converged', and '<measure>_error' for each measure."
            )
        found[name] = _storable(name, x), _layout(name, jnp.shape(x), axes)
    return found


def _arrays(result: Result, prefix: str, errors: bool) -> Iterator[tuple[str, PyTree, _Axes]]:
    """The name, the value and the labelled axes, if any, of each array."""
    if isinstance(result, Score):
        yield prefix + "converged", result.converged, ()
        for name, x in result.measures.items():
            axes = dict(result.axes).get(name) or numbered(prefix + name, jnp.shape(x)).items()
            yield prefix + name, x, axes
            if errors and result.error is not None and (result.runs or 1) > 1:
                yield f"{prefix}{name}_error", result.error.measures[name], axes
    elif isinstance(result, Mapping):
        for name, part in result.items():
            yield from _arrays(part, f"{prefix}{name}_", errors)
    elif is_numeric(result):
        yield prefix[:-1] if prefix else "value", result, ()
    else:
        raise ValueError(
            "An experiment must return a score, a dict of arrays or one array, but it returned a "
            f"{type(result).__name__}."
        )


def _storable(name: str, x: jax.Array) -> jax.Array:
    dtype = jax.typeof(x).dtype
    if is_key(x):
        raise ValueError(f"The result {name!r} is a random key. Return its jax.random.key_data.")
    # Files have no bfloat16 or the like, all of whose values float32 can hold.
    return x if np.issubdtype(dtype, np.number) or dtype == np.bool_ else x.astype(np.float32)


def numbered(name: str, shape: Sequence[int]) -> dict[str, range]:
    """The names and labels of an array's axes, if it has none of its own."""
    return {f"{name}_axis_{i}": range(n) for i, n in enumerate(shape)}


def _layout(name: str, shape: tuple[int, ...], axes: _Axes) -> Layout:
    """A score under `vmap` has more axes than labels, and those come first."""
    extra = max(len(shape) - len(axes), 0)
    axes = [*numbered(name, shape[:extra]).items(), *axes]
    if shape != (lengths := tuple(len(labels) for _, labels in axes)):
        raise ValueError(f"{name} has shape {shape}, but its axes have {lengths} labels.")
    for axis, _ in axes:
        check_name(f"An axis of {name}", axis)
    return tuple(
        (axis, tuple(labels if isinstance(labels, range) else labels_of(labels).tolist()))
        for axis, labels in axes
    )


def distinguished(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """The layouts, with one set of labels for each name of an axis, and no axis twice in one.

    The scores of two problems may each have their own "state". The second becomes "state_2".
    """
    seen: dict[str, tuple[Label, ...]] = {}

    def renamed(layout: Layout) -> Layout:
        own: dict[str, tuple[Label, ...]] = {}
        for axis, labels in layout:
            names = itertools.chain([axis], (f"{axis}_{i}" for i in itertools.count(2)))
            free = (x for x in names if x not in own and seen.setdefault(x, labels) == labels)
            own[next(free)] = labels
        return tuple(own.items())

    return {name: renamed(layout) for name, layout in layouts.items()}
