"""Mapping an experiment over a grid of parameters and a set of seeds."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from dfpd_jax.core.checks import check_count
from dfpd_jax.core.records import is_traced
from dfpd_jax.core.sampling import as_key
from dfpd_jax.search.compiling import Batched, run_all, worker_count
from dfpd_jax.search.labelling import FORMAT, Layout, variables

if TYPE_CHECKING:
    import xarray

MAX_RESULT_BYTES = 8 << 30

_CPU_CHUNK_BYTES = 256 << 20
_ACCELERATOR_CHUNK_BYTES = 4 << 30


def sweep(
    key: Array,
    experiment: Callable[..., Any],
    grid: Mapping[str, Any],
    *,
    seeds: int = 1,
    progress: bool = True,
) -> "xarray.Dataset":
    """Runs `experiment(key, **parameters)` in every cell of a grid, for each seed, on all cores.

    Seed `i` gets `jax.random.fold_in(key, i)` in every cell, so the cells' results are paired.

    Args:
        key: A random key.
        experiment: Returns a score, a dict of arrays or scores, or one array.
        grid: The values of each parameter. Floats, or arrays of floats, are batched. Anything else,
            such as a horizon or a pointer, is looped over and compiled once for each value.
        seeds: The number of seeds.
        progress: Whether to show a progress bar once the sweep has taken a second.

    Returns:
        A dataset whose variables have the grid's dimensions, then "seed", then their own. A score
        gives its measures, "converged", and "<measure>_error" if it has more than one run.
        A single array is called "value". A warning names any cells that failed or hold NaN.

    Raises:
        ValueError: If the grid or the experiment's result is malformed, or the results would take
            more than 8 GiB.

    Example:
        >>> def experiment(key, slope):
        ...     return {"height": 2 * slope}
        >>> results = dfpd.sweep(jax.random.key(0), experiment, {"slope": [0.5, 1.0]}, seeds=3)
        >>> results.height.dims, results.height.mean("seed").values.tolist()
        (('slope', 'seed'), [1.0, 2.0])
    """
    key, seeds = as_key(key), check_count("seeds", seeds)
    if is_traced((key, grid)):
        raise ValueError("sweep cannot run inside jit, vmap or grad. Use jax.vmap there.")
    axes = _read_grid(grid)
    traced = {name: axis for name, axis in axes.items() if isinstance(axis, np.ndarray)}
    looped = {name: axis for name, axis in axes.items() if name not in traced}
    shape = (*map(len, looped.values()), *map(len, traced.values()), seeds)
    jobs = math.prod(shape[len(looped) :])
    layouts: dict[str, Layout] = {}
    arrays: dict[str, np.ndarray] = {}

    with tqdm(
        total=math.prod(shape), desc="sweep", unit="run", delay=1, disable=not progress
    ) as bar:
        for number, values in enumerate(itertools.product(*looped.values())):
            setting = dict(zip(looped, values, strict=True))
            function, found = _trace(key, experiment, traced, setting)
            if number == 0:
                layouts = found
                arrays = _allocate(function.results, math.prod(shape), layouts, axes)
            elif found != layouts:
                raise ValueError(
                    f"The experiment's results change their names or shapes at {setting}."
                )
            for first, chunk in _chunks(function, traced, seeds):
                count = min(len(next(iter(chunk.values()))), jobs - first)
                for name, x in chunk.items():
                    arrays[name] = arrays[name].astype(np.result_type(arrays[name], x), copy=False)
                    arrays[name][number * jobs + first :][:count] = x[:count]
                bar.update(count)

    dimensions = (*looped, *traced, "seed")
    results = _dataset(arrays, layouts, dimensions, shape, axes).transpose(*axes, "seed", ...)
    _warn_of_failures(results, tuple(axes))
    return results


def _read_grid(grid: Mapping[str, Any]) -> dict[str, Any]:
    """Each axis as an array of floats if it can be traced, and otherwise as a list."""
    if not isinstance(grid, Mapping):
        raise ValueError(f"grid must map names to values, but got a {type(grid).__name__}.")
    axes: dict[str, Any] = {}
    for name, values in grid.items():
        if name == "seed":
            raise ValueError("The grid cannot have an axis called 'seed'. Pass seeds=N instead.")
        listed = isinstance(values, list | tuple | range)
        if not (listed or getattr(values, "shape", None)) or len(values) == 0:
            raise ValueError(f"grid[{name!r}] must list one or more values, but got {values!r}.")
        if not listed or all(np.asarray(x).dtype.kind in "iuf" for x in values):
            array = np.asarray(values)
            axes[name] = array if array.dtype.kind == "f" else array.tolist()
        else:
            axes[name] = list(values)
    return axes


def _trace(
    key: Array, experiment: Callable[..., Any], traced: dict[str, np.ndarray], setting: Any
) -> tuple[Batched, dict[str, Layout]]:
    layouts: dict[str, Layout] = {}

    def job(seed: Array, parameters: dict[str, Array]) -> dict[str, Array]:
        found = variables(experiment(jax.random.fold_in(key, seed), **parameters, **setting))
        layouts.update({name: layout for name, (_, layout) in found.items()})
        return {name: x for name, (x, _) in found.items()}

    return Batched(job, np.int32(0), {name: axis[0] for name, axis in traced.items()}), layouts


def _allocate(
    shapes: dict[str, Any], jobs: int, layouts: dict[str, Layout], axes: dict[str, Any]
) -> dict[str, np.ndarray]:
    if not shapes:
        raise ValueError("The experiment returned nothing to record.")
    own = {dimension for layout in layouts.values() for dimension, _ in layout}
    if clash := ({*axes, "seed"} & (own | shapes.keys())) | (own & shapes.keys()):
        raise ValueError(f"{clash.pop()!r} names both an axis and a result. Rename one of them.")
    needed = jobs * sum(x.size * x.dtype.itemsize for x in shapes.values())
    if needed > MAX_RESULT_BYTES:
        raise ValueError(
            f"The results of {jobs:,} runs would take {needed / 2**30:.0f} GiB, and the limit is "
            f"{MAX_RESULT_BYTES >> 30}. Return fewer measures, or average inside the experiment "
            "with evaluate(runs=...) and use fewer seeds."
        )
    return {name: np.empty((jobs, *x.shape), x.dtype) for name, x in shapes.items()}


def _chunks(
    function: Batched, traced: dict[str, np.ndarray], seeds: int
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Runs every job, and yields each chunk's first job and results. The last chunk is padded."""
    shape = (*map(len, traced.values()), seeds)
    jobs, on_cpu = math.prod(shape), jax.default_backend() == "cpu"
    # Few sizes are used, so that sweeps of different lengths share their compiled code.
    size = min(-(-jobs // worker_count()), (768 if jobs < 1 << 17 else 3072) if on_cpu else 1 << 18)
    executable, needed = function.compile(size)
    budget = _CPU_CHUNK_BYTES if on_cpu else _ACCELERATOR_CHUNK_BYTES
    while needed > budget and size > 1:
        size = max(1, min(size // 2, size * budget // needed))
        executable, needed = function.compile(size)

    def batch(first: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        *cell, seed = np.unravel_index(np.minimum(np.arange(first, first + size), jobs - 1), shape)
        parameters = {name: axis[i] for (name, axis), i in zip(traced.items(), cell, strict=True)}
        return seed.astype(np.int32), parameters

    firsts = range(0, jobs, size)
    return zip(firsts, run_all(executable, map(batch, firsts)), strict=True)


def _coordinate(axis: Any) -> np.ndarray:
    """An axis's labels: its values if a file can hold them, and otherwise text or positions."""
    if isinstance(axis, np.ndarray):
        return axis if axis.ndim == 1 else np.arange(len(axis))
    if len(set(map(type, axis))) == 1 and isinstance(axis[0], int | str):
        return np.asarray(axis)
    if all(x is None or isinstance(x, int | float | str) for x in axis):
        return np.asarray([str(x) for x in axis])
    return np.arange(len(axis))


def _dataset(
    arrays: dict[str, np.ndarray],
    layouts: dict[str, Layout],
    dimensions: tuple[str, ...],
    shape: tuple[int, ...],
    axes: dict[str, Any],
) -> "xarray.Dataset":
    import xarray

    coordinates = {name: _coordinate(axis) for name, axis in axes.items()}
    coordinates["seed"] = np.arange(shape[-1])
    data = {}
    for name, layout in layouts.items():
        x = arrays[name]
        coordinates |= {dimension: np.asarray(labels) for dimension, labels in layout}
        data[name] = (*dimensions, *dict(layout)), x.reshape(*shape, *x.shape[1:])
    return xarray.Dataset(data, coordinates, dict(FORMAT))


def _warn_of_failures(results: "xarray.Dataset", axes: tuple[str, ...]) -> None:
    failed = np.zeros([results.sizes[axis] for axis in axes], bool)
    for name, x in results.data_vars.items():
        bad = x.values == 0 if str(name).endswith("converged") else np.isnan(x.values)
        failed |= bad.reshape(*failed.shape, -1).any(-1)
    if not failed.any():
        return
    cells = [
        "("
        + ", ".join(f"{a}={results[a].values[i]}" for a, i in zip(axes, cell, strict=True))
        + ")"
        for cell in np.argwhere(failed)[:10]
    ]
    more = " and more" if failed.sum() > len(cells) else ""
    warnings.warn(
        f"{failed.sum()} of {failed.size} cells hold NaN or did not converge: {', '.join(cells)}"
        f"{more}. Call the experiment directly with those values to see why.",
        RuntimeWarning,
        stacklevel=3,
    )
