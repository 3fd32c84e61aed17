"""Named parameters, each of which is any pytree, taken apart into the arrays that can move."""

import numbers
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.aliases import Numeric, PyTree
from dfpd_jax.core.precision import require_held
from dfpd_jax.core.records import as_numbers
from dfpd_jax.tuning.objectives import Leaf, Point
from dfpd_jax.xla.tracing import float_dtype, is_numeric, is_traced, select_leaves

# A parameter's name, and then the keys, positions and fields that lead to one of its leaves.
Path = tuple[str, ...]


class Parameters:
    """The floating-point leaves of some parameters. All other leaves stay as they were given.

    Attributes:
        leaves: The arrays that can move.
        paths: Where each one is.
    """

    def __init__(self, argument: str, given: Mapping[str, PyTree]) -> None:
        """Reads the mapping that the caller knows as `argument`."""
        if not isinstance(given, Mapping) or not given:
            raise ValueError(
                f"{argument} must map each parameter's name to its value, but got {given!r:.200}."
            )
        for name in given:
            if not isinstance(name, str):
                raise ValueError(f"A parameter needs text for its name, but got {name!r}.")
        tree = {name: _read(name, x) for name, x in given.items()}
        found = [(spell(path), x) for path, x in jax.tree.leaves_with_path(tree) if _is_inexact(x)]
        self.paths = [path for path, _ in found]
        self.leaves = [_held(dotted(path), x) for path, x in found]
        if idle := tree.keys() - {path[0] for path in self.paths}:
            raise ValueError(f"{min(idle)} holds no floating-point number, so it cannot move.")
        self._names = list(tree)
        _, self._whole = select_leaves(tree, _is_inexact)
        self._moving = jax.tree.structure(
            jax.tree.map(lambda x: x if _is_inexact(x) else None, tree)
        )

    def whole(self, leaves: Point) -> dict[str, PyTree]:
        """The parameters as they were given, with other `leaves` for those that move."""
        tree = self._whole(leaves)
        return {name: tree[name] for name in self._names}

    def moving(self, leaves: Point) -> dict[str, PyTree]:
        """Like `whole`, with None for each leaf that stays. Gradients have this form."""
        tree = jax.tree.unflatten(self._moving, leaves)
        return {name: tree[name] for name in self._names}


def spell(path: Sequence[Hashable]) -> Path:
    """One of JAX's key paths as text."""
    return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)


def dotted(path: Path) -> str:
    """What a message calls a leaf."""
    return ".".join(path)


def _read(name: str, x: PyTree) -> PyTree:
    """A parameter that is only numbers, even whole ones or lists of them, is one array."""
    if not (jax.tree_util.all_leaves([x]) or (_is_listed(x) and _is_rectangular(x))):
        return x
    x = as_numbers(name, x)
    return x.astype(float) if is_numeric(x) and not _is_inexact(x) else x


def _is_listed(x: PyTree) -> bool:
    if type(x) in (list, tuple):
        return all(map(_is_listed, x))
    return isinstance(x, numbers.Real) or (is_numeric(x) and np.ndim(x) == 0)


def _is_rectangular(x: PyTree) -> bool:
    cells = np.array(jax.tree.map(lambda _: 0, x), object)
    return all(cell == 0 for cell in cells.flat)


def _is_inexact(x: object) -> bool:
    if isinstance(x, float | complex):
        return True
    return is_numeric(x) and hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)


def _held(name: str, x: Numeric) -> Leaf:
    if jnp.iscomplexobj(x):
        raise ValueError(f"{name} must hold real numbers, but is complex.")
    dtype = float_dtype(x)
    require_held(name, x, dtype)
    return jnp.asarray(x, dtype) if is_traced(x) else np.asarray(x, dtype)
