"""From what an experiment returns to named variables with labelled axes."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from dfpd_jax.core.tracing import is_numeric
from dfpd_jax.loop.scores import Score

# The attributes of every dataset of results. A change to their layout needs a new version.
FORMAT = {"dfpd_format_version": 1}

# The name and the labels of each axis of one variable.
Layout = tuple[tuple[str, tuple[Any, ...]], ...]


def variables(result: Any, prefix: str = "", *, errors: bool) -> dict[str, tuple[Any, Layout]]:
    """Names each array in a score, a dict of scores and arrays, or one array, called "value".

    A score's standard errors are left out unless `errors`.
    """
    found: dict[str, tuple[Any, Layout]]
    if isinstance(result, Score):
        found = {prefix + "converged": (result.converged, ())}
        for name, x in result.measures.items():
            layout = _plain(dict(result.axes).get(name, ())) or _numbered(prefix + name, x)
            found[prefix + name] = x, layout
            if errors and result.error is not None and (result.runs or 1) > 1:
                found[f"{prefix}{name}_error"] = result.error.measures[name], layout
        return found
    if isinstance(result, Mapping):
        found = {}
        for name, x in result.items():
            more = variables(x, f"{prefix}{name}_", errors=errors)
            if clash := found.keys() & more.keys():
                raise ValueError(
                    f"Two of the experiment's results are both called {clash.pop()!r}."
                )
            found |= more
        return found
    if not is_numeric(result):
        raise ValueError(
            "An experiment must return a score, a dict of arrays or one array, but it returned a "
            f"{type(result).__name__}."
        )
    name = prefix[:-1] or "value"
    return {name: (result, _numbered(name, result))}


def distinguished(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """The layouts, with one set of labels for each name of an axis.

    The scores of two problems may each have their own "state". The second becomes "state_2".
    """
    seen: dict[str, list[Any]] = {}

    def named(axis: str, labels: Any) -> tuple[str, Any]:
        kinds = seen.setdefault(axis, [])
        if labels not in kinds:
            kinds.append(labels)
        return axis if labels == kinds[0] else f"{axis}_{kinds.index(labels) + 1}", labels

    return {name: tuple(named(*axis) for axis in layout) for name, layout in layouts.items()}


def _plain(layout: Layout) -> Layout:
    return tuple((axis, tuple(np.asarray(labels).tolist())) for axis, labels in layout)


def _numbered(name: str, x: Any) -> Layout:
    return tuple((f"{name}_axis_{i}", tuple(range(n))) for i, n in enumerate(jnp.shape(x)))
