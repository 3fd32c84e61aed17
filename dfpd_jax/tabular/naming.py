"""Finding states and actions by their names or their numbers."""

import difflib
import functools
import numbers
from collections.abc import Iterable
from typing import TypeIs

import numpy as np

from dfpd_jax.aliases import Index
from dfpd_jax.core.checks import check_count
from dfpd_jax.xla.tracing import is_traced

type Selection = str | Index | Iterable[object]
"""Some states or actions: a name, a number, or a list of them."""


class Labels:
    """The states or the actions of a problem.

    Attributes:
        kind: "state" or "action".
        names: Their names in order, or their numbers if they have no names.
    """

    def __init__(self, kind: str, given: int | Iterable[object]) -> None:
        """Takes a count, or a list of names."""
        self.kind = kind
        self.names: range | tuple[str, ...]
        if not _is_collection(given):
            self.names = range(check_count(f"{kind}s, if not a list of names,", given))
            return
        self.names = tuple(map(str, given))
        if isinstance(given, set) or not 0 < len(self._places) == len(self.names):
            raise ValueError(f"{kind}s must list different names in order, but got {given!r:.200}.")

    def __len__(self) -> int:
        """How many there are."""
        return len(self.names)

    @property
    def listed(self) -> tuple[str, ...] | None:
        """The names, or None if there is only a count."""
        return None if isinstance(self.names, range) else self.names

    def describe(self, index: int) -> str:
        """Words one of them for a message."""
        return f"{self.kind} {self.names[index]!r}"

    def find(self, argument: str, items: object) -> list[int]:
        """The numbers of one or many `items`, which the caller gave as `argument`."""
        if is_traced([items]):
            raise ValueError(f"{argument} cannot be traced: give names or Python integers.")
        items = np.asarray(items).tolist() if hasattr(items, "dtype") else items
        many = items if _is_collection(items) else [items]
        return [self._find_one(argument, item) for item in many]

    def mask(self, argument: str, items: object) -> np.ndarray:
        """`[N]`, true at `items`."""
        chosen = np.zeros(len(self), bool)
        chosen[self.find(argument, items)] = True
        return chosen

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {str(name): index for index, name in enumerate(self.names)}

    def _find_one(self, argument: str, item: object) -> int:
        if isinstance(item, str):
            if item not in self._places:
                raise ValueError(
                    f"{argument} names {item!r}, but there is no such {self.kind}. "
                    + suggest(item, self._places)
                )
            return self._places[item]
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise ValueError(
                f"{argument} must hold names or numbers of {self.kind}s, but got {item!r:.80}."
            )
        index = int(item)
        if not isinstance(self.names, range) and self._places.get(str(index), index) != index:
            raise ValueError(
                f"{argument} holds {index}, which could be a position or the name '{index}'. "
                "Give the name, as text."
            )
        if not 0 <= index < len(self):
            raise ValueError(
                f"{argument} holds {index}, but the {self.kind}s are numbered from 0 to "
                f"{len(self) - 1}."
            )
        return index


def listed_names(kind: str, names: Iterable[object] | None) -> tuple[str, ...] | None:
    """The argument `state_names` or `action_names` as text, unless it is None."""
    if names is not None and not _is_collection(names):
        raise ValueError(f"{kind}_names must list different names in order, but got {names!r}.")
    return None if names is None else Labels(kind, names).listed


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the `choices` nearest to a misspelt `word`."""
    folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), folded, n=3, cutoff=0)
    return f"The nearest are {', '.join(repr(folded[name]) for name in nearest)}."


def _is_collection(x: object) -> TypeIs[Iterable[object]]:
    return isinstance(x, Iterable) and not isinstance(x, str) and getattr(x, "ndim", 1) > 0
