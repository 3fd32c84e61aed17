"""Slopes of a simulated objective in a few numbers, from its values with shared keys.

The gradient of a simulation takes longer to compile than tuning a few numbers takes to run. It must
also be right at the very point, and pays for that in noise. An optimiser only needs the slope over
the length of its next step.
"""

from collections.abc import Callable

import jax
import numpy as np

from dfpd_jax.tuning.objectives import Point, Sample

MOST_ENTRIES = 10


def by_differences(sample: Callable[[Point], Sample], points: Point, paces: Point) -> Sample:
    """A sample with central differences for its slopes, or one-sided ones where an end fails.

    Args:
        sample: Gives values along `[M, K]`, for `M` points and `K` keys.
        points: `N` points with `P` entries each, along a first axis.
        paces: `[N]` for each leaf, how far to go to either side.
    """
    count, sizes = len(points[0]), [x[0].size for x in points]
    entries, cuts = sum(sizes), np.cumsum(sizes)[:-1]
    lengths = np.repeat(np.stack(paces, 1), sizes, 1)
    signs = np.vstack([np.zeros(entries), np.eye(entries), -np.eye(entries)])
    shifts = np.split(signs[:, None] * lengths[None], cuts, 2)
    moved = [
        (x[None] + y.reshape(len(signs), *x.shape))
        .reshape(len(signs) * count, *x.shape[1:])
        .astype(x.dtype)
        for x, y in zip(points, shifts, strict=True)
    ]
    found = jax.tree.map(lambda x: x.reshape(len(signs), count, *x.shape[1:]), sample(moved))
    with np.errstate(invalid="ignore"):
        rises = (found.value[1:] - found.value[0]).reshape(2, entries, count, -1)
        rises[1] *= -1
        valid = np.isfinite(rises)
        slopes = (rises.sum(0, where=valid) / valid.sum(0)).transpose(1, 2, 0) / lengths[:, None]
    parts = zip(points, np.split(slopes, cuts, 2), strict=True)
    slope = [y.reshape(*y.shape[:2], *x.shape[1:]).astype(x.dtype) for x, y in parts]
    return jax.tree.map(lambda x: x[0], found)._replace(slope=slope)
