"""Mapping an experiment over a grid of parameters and a set of seeds."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from dfpd_jax.core.checks import check_choice, check_count
from dfpd_jax.core.sampling import as_key
from dfpd_jax.sweeps import hosts
from dfpd_jax.sweeps.chunks import Gaps
from dfpd_jax.sweeps.experiments import Experiment
from dfpd_jax.sweeps.grids import Grid, Values
from dfpd_jax.sweeps.keeping import KEEPERS, Outline
from dfpd_jax.sweeps.labelling import Result
from dfpd_jax.sweeps.signals import saving_on_sigterm
from dfpd_jax.sweeps.storing import Writer, as_folder
from dfpd_jax.xla.devices import runs_mesh
from dfpd_jax.xla.tracing import is_traced

if TYPE_CHECKING:
    import xarray


def sweep(
    key: Array,
    experiment: Callable[..., Result],
    grid: Mapping[str, Values],
    *,
    seeds: int = 1,
    keep: str = "all",
    store: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> "xarray.Dataset":
    """Runs `experiment(key, **parameters)` in every cell of a grid, for each seed.

    Seed `i` gets `jax.random.fold_in(key, i)` in every cell, so the cells' results are paired. The
    work is shared by all cores and devices, and by all hosts after `jax.distributed.initialize`.
    Each host must then make the same call, and gets the whole result.

    Args:
        key: A random key.
        experiment: Returns a score, a dict of arrays or scores, or one array.
        grid: The values of each parameter. Floats, or arrays of floats, are batched. Anything else,
            such as a horizon or a pointer, is looped over and compiled once for each value. So are
            floats that JAX's precision would spoil, such as 1 - 1e-8 in float32.
        seeds: The number of seeds.
        keep: "all" for every run, or "means" for the means over seeds and their standard errors.
        store: A folder that gets the results as they arrive. Runs that it already has are not
            computed again. `open_sweep` reads it.
        progress: Whether to show a progress bar once the sweep has taken a second.

    Returns:
        A dataset whose variables have the grid's dimensions, then "seed", then their own. A score
        gives its measures, "converged", and "<measure>_error" if it has more than one run.
        A single array is called "value". A warning names any cells that failed or hold NaN.
        With `keep="means"` there is no "seed". Each variable is a mean in float64, with its
        standard error in "<name>_error", and "converged" says whether every seed did.

    Raises:
        ValueError: If the grid or the experiment's result is malformed or has a name that NetCDF
            cannot hold, the results would take more than 8 GiB, or `store` holds a different sweep.
        OSError: If `store` cannot be written. What it held is intact.

    Example:
        >>> def experiment(key, slope):
        ...     return {"height": 2 * slope}
        >>> results = dfpd.sweep(jax.random.key(0), experiment, {"slope": [0.5, 1.0]}, seeds=3)
        >>> results.height.dims, results.height.mean("seed").values.tolist()
        (('slope', 'seed'), [1.0, 2.0])
    """
    key, seeds = as_key(key), check_count("seeds", seeds)
    check_choice("keep", keep, tuple(KEEPERS))
    if is_traced((key, grid)):
        raise ValueError("sweep cannot run inside jit, vmap or grad. Use jax.vmap there.")

    # The sweep shares out its own runs, so an `evaluate` inside it must not.
    with runs_mesh(None), hosts.in_step():
        traced = Experiment(key, experiment, Grid(grid), keep)
        outline = traced.outline
        results, gaps = KEEPERS[keep](outline, seeds), Gaps(outline.cells, seeds)
        total, silent = outline.cells * seeds, not progress or jax.process_index() > 0
        with (
            _saving(traced, seeds, store) as writer,
            tqdm(total=total, desc="sweep", unit="run", delay=1, disable=silent) as bar,
        ):
            saved = writer.read(Gaps(outline.cells, seeds)) if writer else ()
            for chunk in hosts.from_all_hosts(saved):
                results.add(gaps.fill(chunk))
                bar.update(int(chunk.counts.sum()))
            for chunk in hosts.from_all_hosts(map(results.condense, traced.run(gaps, seeds))):
                if writer:
                    writer.add(chunk)
                results.add(chunk)
                bar.update(int(chunk.counts.sum()))

    dataset = results.dataset()
    _warn_of_failures(dataset, outline)
    return dataset


@contextlib.contextmanager
def _saving(
    traced: Experiment, seeds: int, store: str | os.PathLike[str] | None
) -> Iterator[Writer | None]:
    """Makes sure that the hosts and the store have the same sweep. Only the first host writes."""
    folder, writer = None if store is None else as_folder(store), None
    if folder:
        traced.outline.check_names("finished")
    if folder or jax.process_count() > 1:
        description = traced.describe(lasting=bool(folder))
        hosts.require_agreement(json.dumps([description, seeds]))
        if folder and jax.process_index() == 0:
            writer = Writer(folder, description, seeds)
    with saving_on_sigterm(writer.save if writer else lambda: None):
        try:
            yield writer
        finally:
            if writer:
                writer.save()


def _warn_of_failures(results: "xarray.Dataset", outline: Outline) -> None:
    axes = outline.axes
    failed = np.zeros([results.sizes[axis] for axis in axes], bool)
    for name in outline.layouts:
        x = results[name].values
        bad = x == 0 if outline.is_flag(name) else np.isnan(x)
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
