"""A linear map whose transpose is a function of its own.

JAX finds reverse mode by transposing forward mode. A score's two modes need different estimators.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from dfpd_jax.xla.primitives import Axes, define

# From a point and a list of arrays, a list of arrays that is linear in those. The transpose is
# given None for a cotangent that is known to be 0.
type Forward = Callable[[Sequence[Array], Sequence[Array]], list[Array]]
type Transpose = Callable[[Sequence[Array], Sequence[Array | None]], list[Array]]


def linear_map(
    forward: Forward,
    transpose: Transpose,
    point: Sequence[Array],
    tangents: Sequence[Array],
    like: Sequence[Array | jax.ShapeDtypeStruct],
) -> list[Array]:
    """`forward(point, tangents)`, with results shaped `like` these. Neither may hold a tracer."""
    kinds = tuple(ShapedArray(x.shape, x.dtype) for x in like)
    return _map.bind(*point, *tangents, ways=(forward, transpose), count=len(point), kinds=kinds)


def _forward(*args: Array, ways: tuple[Forward, Transpose], count: int, **_: object) -> list[Array]:
    return ways[0](args[:count], args[count:])


def _transpose(
    cotangents: Sequence[Array | ad.Zero],
    *args: Array,
    ways: tuple[Forward, Transpose],
    count: int,
    **_: object,
) -> list[Array | None]:
    found = ways[1](args[:count], [None if isinstance(x, ad.Zero) else x for x in cotangents])
    pairs = zip(found, args[count:], strict=True)
    return [*[None] * count, *(x if ad.is_undefined_primal(y) else None for x, y in pairs)]


def _batch(
    args: Sequence[Array],
    axes: Axes,
    *,
    ways: tuple[Forward, Transpose],
    count: int,
    kinds: Sequence[ShapedArray],
) -> tuple[list[Array], Axes]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    tangents = [
        batching.bdim_at_front(*x, size) for x in zip(args[count:], axes[count:], strict=True)
    ]
    in_axes = tuple(axes[:count]), 0
    forward, transpose = jax.vmap(ways[0], in_axes), jax.vmap(ways[1], in_axes)
    like = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in kinds]
    return linear_map(forward, transpose, args[:count], tangents, like), [0] * len(kinds)


_map = define("dfpd_linear_map", _forward, _batch)
_map.def_abstract_eval(lambda *_, kinds, **__: kinds)
ad.primitive_transposes[_map] = _transpose
