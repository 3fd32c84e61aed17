"""Numbering the elements of Gymnasium's finite spaces from 0, in C order."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dfpd_jax.core.memory import require_memory

if TYPE_CHECKING:
    import gymnasium

_BYTES_PER_LABEL = 100

type Element = Any
"""A member of a space: a number or an array, or a tuple or a dict of members."""

type Key = int | tuple[int, ...]
"""An element as a table `P` names it."""


class Numbering:
    """A `Discrete`, `MultiDiscrete` or `MultiBinary` space, or a `Tuple` or `Dict` of those.

    An element's digits are the whole numbers that it holds. The last of them runs fastest.

    Example:
        >>> from gymnasium.spaces import Discrete, Tuple
        >>> cells = Numbering("space", Tuple([Discrete(2, start=5), Discrete(3)]))
        >>> len(cells), cells.number((6, 1)), cells.element(2)
        (6, 4, (5, 2))
    """

    def __init__(self, name: str, space: "gymnasium.Space") -> None:
        """Takes the space, and what to call it in a message."""
        self._space = space
        try:
            self._axes = list(_axes(space))
        except TypeError:
            raise ValueError(
                f"The environment's {name} must be Discrete, MultiDiscrete or MultiBinary, or a "
                f"Tuple or Dict of those, but is {space!r:.80}."
            ) from None
        self.shape = tuple(map(len, self._axes))
        size = math.prod(self.shape)
        what = f"Numbering the {size:,} elements of the {name}"
        require_memory(size * _BYTES_PER_LABEL, what, "Wrap the environment to merge some.")

    def __len__(self) -> int:
        """How many elements there are."""
        return math.prod(self.shape)

    def number(self, element: Element) -> int:
        """The number of an element that the environment gave."""
        number = 0
        try:
            for axis, digit in zip(self._axes, _digits(self._space, element), strict=True):
                number = number * len(axis) + axis.index(digit)
        except LookupError, TypeError, ValueError:
            raise ValueError(
                f"The environment returned {element!r:.80}, which is outside its space."
            ) from None
        return number

    def element(self, number: int) -> Element:
        """The element with this number, as `step` takes it."""
        digits = []
        for axis in reversed(self._axes):
            number, place = divmod(number, len(axis))
            digits.append(axis[place])
        return _element(self._space, reversed(digits))

    @property
    def keys(self) -> list[Key]:
        """Each element's digits in a tuple, or the element itself if the space is `Discrete`."""
        import gymnasium

        plain = isinstance(self._space, gymnasium.spaces.Discrete)
        return list(self._axes[0] if plain else itertools.product(*self._axes))

    @property
    def labels(self) -> list[int | str]:
        """The keys as a coordinate holds them: numbers as they are, and tuples as text."""
        return [str(key) if isinstance(key, tuple) else key for key in self.keys]

    @property
    def names(self) -> tuple[str, ...] | None:
        """The keys as text, or None if each element is its own number."""
        keys = self.keys
        return None if keys[0] == 0 else tuple(map(str, keys))


def numberings(env: "gymnasium.Env") -> tuple[Numbering, Numbering]:
    """The numberings of an environment's states and of its actions."""
    states = Numbering("observation_space", env.observation_space)
    return states, Numbering("action_space", env.action_space)


def _axes(space: "gymnasium.Space") -> Iterator[range]:
    from gymnasium import spaces

    match space:
        case spaces.Discrete():
            yield range(int(space.start), int(space.start) + int(space.n))
        case spaces.MultiDiscrete():
            starts, sizes = space.start.ravel().tolist(), space.nvec.ravel().tolist()
            yield from (range(x, x + n) for x, n in zip(starts, sizes, strict=True))
        case spaces.MultiBinary():
            yield from [range(2)] * math.prod(space.shape)
        case spaces.Tuple() | spaces.Dict():
            for part in space.values() if isinstance(space, spaces.Dict) else space:
                yield from _axes(part)
        case _:
            raise TypeError


def _digits(space: "gymnasium.Space", element: Element) -> list[int]:
    parts = getattr(space, "spaces", None)
    if parts is None:
        return [element] if type(element) is int else np.ravel(element).tolist()
    if isinstance(parts, dict):
        parts, element = parts.values(), [element[name] for name in parts]
    return [digit for pair in zip(parts, element, strict=True) for digit in _digits(*pair)]


def _element(space: "gymnasium.Space", digits: Iterator[int]) -> Element:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        return {name: _element(part, digits) for name, part in parts.items()}
    if parts is not None:
        return tuple(_element(part, digits) for part in parts)
    if not space.shape:
        return next(digits)
    return np.fromiter(digits, space.dtype, math.prod(space.shape)).reshape(space.shape)
