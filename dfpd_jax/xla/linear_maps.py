"""A linear map whose transpose is a function of its own.

JAX finds reverse mode by transposing forward mode. A score's two modes need different estimators.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# From a point and a list of arrays, a list of arrays that is linear in those. The transpose is
# given None for a cotangent that is known to be 0.
Map = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

_map = Primitive("dfpd_linear_map")
_map.multiple_results = True


def linear_map(
    forward: Map, transpose: Map, point: Sequence[Any], tangents: Sequence[Any], like: Sequence[Any]
) -> list[Any]:
    """`forward(point, tangents)`, with results shaped `like` these. Neither may hold a tracer."""
    kinds = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in like)
    return _map.bind(*point, *tangents, ways=(forward, transpose), count=len(point), kinds=kinds)


def _forward(*args: Any, ways: tuple[Map, Map], count: int, **_: Any) -> list[Any]:
    return ways[0](args[:count], args[count:])


def _transpose(cotangents: Any, *args: Any, ways: tuple[Map, Map], count: int, **_: Any) -> Any:
    found = ways[1](args[:count], [None if type(x) is ad.Zero else x for x in cotangents])
    pairs = zip(found, args[count:], strict=True)
    return [None] * count + [x if ad.is_undefined_primal(y) else None for x, y in pairs]


def _batch(args: Any, axes: Any, *, ways: tuple[Map, Map], count: int, kinds: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    tangents = [
        batching.bdim_at_front(*x, size) for x in zip(args[count:], axes[count:], strict=True)
    ]
    forward, transpose = (jax.vmap(way, (tuple(axes[:count]), 0)) for way in ways)
    like = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in kinds]
    return linear_map(forward, transpose, args[:count], tangents, like), [0] * len(kinds)


_map.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_map.def_impl(_forward)
_map.def_abstract_eval(lambda *_, kinds, **__: kinds)
mlir.register_lowering(_map, mlir.lower_fun(_forward))
ad.primitive_transposes[_map], batching.primitive_batchers[_map] = _transpose, _batch
