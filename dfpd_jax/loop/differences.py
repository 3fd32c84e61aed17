"""Derivatives of a Monte Carlo mean, by differences with shared random numbers.

An adaptive agent's action jumps when its argmin changes, and differentiating the simulator or the
rule's log probability misses those jumps. A difference of the real agent's scores includes them.
Its price is two evaluations for each number that is differentiated, and a resolution of one step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.batching import map_blocks
from dfpd_jax.core.records import Domain
from dfpd_jax.core.tracing import is_moving, select_leaves

_RELATIVE_STEP = 0.05
_UNIT_STEPS = 0.004, 0.02
_BLOCK_NUMBERS = 1 << 16


def _offsets(x: Array, domain: Domain) -> tuple[Array, Array]:
    """Two moves of each entry of `x` that stay in its domain. Both are 0 where none is possible."""
    if domain is Domain.UNIT:
        # Scores curve ever more sharply toward 1, and jump at 0, where all actions tie.
        step = jnp.clip((1 - x) / 3, *_UNIT_STEPS)
        step = jnp.where(x > 0, jnp.minimum(step, x / 2), step)
        return jnp.where(x > 0, -step, 2 * step), jnp.where(x + step <= 1, step, -2 * step)
    size = jnp.where(jnp.isfinite(x), abs(x), 0)
    if domain is Domain.REAL:
        size = jnp.where(x == 0, jnp.where(size.max() > 0, size.max(), 1), size)
    return -_RELATIVE_STEP * size, _RELATIVE_STEP * size


def _slope(centre: Array, first: Array, second: Array, a: Array, b: Array, real: Array) -> Array:
    """The slope at 0 of the parabola through (0, centre), (a, first) and (b, second)."""
    a, b, real = (x.reshape(-1, *(1,) * centre.ndim) for x in (a, b, real))
    rise_a = (first - centre[None]) / jnp.where(a == 0, 1, a)
    rise_b = (second - centre[None]) / jnp.where(b == 0, 1, b)
    # A number with no declared domain may sit at the edge of one, where only one side is valid.
    rise_a = jnp.where(real & jnp.isnan(rise_a), rise_b, rise_a)
    rise_b = jnp.where(real & jnp.isnan(rise_b), rise_a, rise_b)
    return jnp.where(a == b, 0 * rise_a, (b * rise_a - a * rise_b) / jnp.where(a == b, 1, b - a))


def by_differences(
    function: Callable[[list[Array]], Any], domains: Sequence[Domain]
) -> Callable[[list[Array]], Any]:
    """Gives `function(numbers) -> (means, extras)` a derivative rule for its means.

    Args:
        function: A function that closes over no tracer, and is not itself differentiable.
        domains: The domain of each array in `numbers`.
    """
    wrapped = jax.custom_jvp(function)

    def rule(primals: Any, tangents: Any) -> Any:
        pairs = zip(tangents[0], domains, strict=True)
        flags = [is_moving(t) and t.size > 0 and d is not Domain.SETTING for t, d in pairs]
        if not any(flags):
            results = wrapped(*primals)
            return results, _zero_tangents(results)
        xs, rebuild = select_leaves(primals[0], flags)
        kinds, _ = select_leaves(list(domains), flags)
        directions, _ = select_leaves(tangents[0], flags)
        sizes = [x.size for x in xs]
        count, firsts = sum(sizes), np.cumsum([0, *sizes])
        offsets = [
            _offsets(jax.lax.stop_gradient(x), kind) for x, kind in zip(xs, kinds, strict=True)
        ]
        a, b = (jnp.concatenate([pair[side].ravel() for pair in offsets]) for side in (0, 1))

        def moved(entry: Array, offset: Array) -> Any:
            points = []
            for x, kind, first in zip(xs, kinds, firsts, strict=False):
                here = (first + np.arange(x.size)).reshape(x.shape) == entry
                point = x + jnp.where(here, offset, 0).astype(x.dtype)
                if kind is Domain.ROWS:
                    point *= x.sum(-1, keepdims=True) / jnp.maximum(
                        point.sum(-1, keepdims=True), 0.5
                    )
                points.append(point)
            return wrapped(rebuild(points))

        # The unmoved point rides along, so that the simulator is compiled only once.
        entries = np.concatenate([[0], np.arange(count), np.arange(count)])
        moves = jnp.asarray(entries), jnp.concatenate([jnp.zeros(1, a.dtype), a, b])
        most = max(_BLOCK_NUMBERS // count, 8)
        everything = map_blocks(lambda moves: jax.vmap(moved)(*moves), moves, len(entries), most)
        results = jax.tree.map(lambda x: x[0], everything)
        real = jnp.asarray(np.repeat([kind is Domain.REAL for kind in kinds], sizes))
        direction = jnp.concatenate([x.ravel() for x in directions])

        def derivative(means: Array) -> Array:
            slopes = _slope(means[0], means[1 : count + 1], means[count + 1 :], a, b, real)
            product = jnp.tensordot(direction, slopes, 1, precision=jax.lax.Precision.HIGHEST)
            return product.astype(means.dtype)

        return results, (jax.tree.map(derivative, everything[0]), _zero_tangents(results[1]))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _zero_tangents(tree: Any) -> Any:
    return jax.custom_derivatives.zero_from_primal(tree, symbolic_zeros=True)
