"""Minimising an objective by its gradient, from several starts at once."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from dfpd_jax.aliases import PyTree
from dfpd_jax.core import display
from dfpd_jax.core.checks import check_count
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.sampling import as_key
from dfpd_jax.tuning.converging import Verdict, standard_error
from dfpd_jax.tuning.coordinates import Bounds, Space
from dfpd_jax.tuning.differences import MOST_ENTRIES
from dfpd_jax.tuning.history import History
from dfpd_jax.tuning.objectives import Objective, ObjectiveFunction
from dfpd_jax.tuning.optimisers import Optimizer
from dfpd_jax.tuning.parameters import Parameters
from dfpd_jax.tuning.training import Training, default_starts
from dfpd_jax.xla.tracing import is_numeric, is_traced

if TYPE_CHECKING:
    import xarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        parameters: The best parameters found, by name, each in the form of its start.
        value: The objective there, averaged over keys that had no part in finding or choosing it.
        error: The standard error of `value`, which is 0 for an objective without noise.
        aux: The extra values, averaged over the same keys, or None.
        converged: Whether probes around `parameters` showed a local minimum. It does not depend on
            why tuning stopped.
        verdict: What the probes showed, in words.
        paths: The parameters, the "objective" and the extra values along ("attempt", "step"), one
            attempt for each start. Attempt 0 is from the given start. One that was retired keeps
            its last parameters, and the rest is NaN from there on. A parameter of more than 1,000
            numbers is kept only at some steps, along "snapshot".
        winner: The attempt that gave `parameters`.
    """

    parameters: dict[str, PyTree]
    value: float
    error: float
    aux: PyTree = None
    converged: bool = False
    verdict: str = "the parameters were not probed"
    paths: "xarray.Dataset"
    winner: int

    def __repr__(self) -> str:
        """The parameters, the objective there, and whether that is a minimum."""
        starts, steps = self.paths.sizes["attempt"], self.paths.sizes["step"] - 1
        effort = f"{display.count(starts, 'start')}, after {display.count(steps, 'step')}"
        values = {name: _describe(x) for name, x in self.parameters.items()}
        values["objective"] = display.number(self.value, self.error or None)
        ending = "Converged" if self.converged else "NOT CONVERGED"
        lines = f"Tuned: the best of {effort}", f"{ending}: {self.verdict}.", *display.facts(values)
        return "\n".join(lines)

    @property
    def history(self) -> "xarray.Dataset":
        """The winner's part of `paths`."""
        return self.paths.isel(attempt=self.winner, drop=True)


def tune(
    key: Array,
    objective: ObjectiveFunction,
    start: Mapping[str, PyTree],
    *,
    bounds: Bounds = None,
    steps: int | None = None,
    optimizer: Optimizer | None = None,
    starts: int | None = None,
    has_aux: bool = False,
    progress: bool = True,
) -> Tuned:
    """Minimises `objective(key, **parameters)`, a scalar, which gets a fresh key at each step.

    Bounded parameters move in logit or log coordinates, so they never land on a bound. Scores of
    the closed loop have local optima, so several starts run side by side, and those that fall
    behind retire. The winner is chosen on fresh keys, and probed to see whether it is a minimum.

    Args:
        key: A random key.
        objective: A differentiable function. Negate a score to maximise it.
        start: The first value of each parameter: a number, an array or any pytree. A pytree's
            floating-point leaves are tuned, and its others stay as they are.
        bounds: A pair (low, high) for everything, or a dict by name. A name takes one pair for all
            of its leaves, or a tree of pairs for its parts. None means no bound.
        steps: The number of steps, though the default L-BFGS stops once it is at rest. By default
            tuning goes on until it has converged or stopped gaining, for at most 500.
        optimizer: Any optax optimiser. It sees the parameters as a dict by name, with None for the
            leaves that stay. By default, L-BFGS if the objective ignores its key, and otherwise
            Adam with steps that find their own size.
        starts: The number of starts, of which the first is `start`. By default 8 for one or two
            numbers, falling to 1 for more than 32.
        has_aux: Whether the objective returns a pair: the scalar, and a pytree of extra values.
        progress: Whether to show a progress bar once tuning has taken a second.

    Returns:
        The best parameters, shaped like `start`, the objective there, whether they are a
        minimum, and the history.

    Raises:
        ValueError: If an argument is malformed, or the objective or its gradient is not finite.

    Example:
        >>> def objective(key, weight):
        ...     return (weight - 0.3) ** 2
        >>> tuned = dfpd.tune(jax.random.key(0), objective, {"weight": 0.9}, bounds=(0, 1))
        >>> print(f"{tuned.parameters['weight']:.3f}", tuned.converged)
        0.300 True
    """
    key, steps = as_key(key), None if steps is None else check_count("steps", steps)
    _require_concrete((jax.random.fold_in(key, 0), start))
    space = Space(Parameters("start", start), bounds)
    starts = default_starts(space) if starts is None else check_count("starts", starts)
    require_memory(starts * bytes_of(space.first), f"{starts:,} starts", "Use fewer.")
    traced = Objective(
        key,
        objective,
        lambda x: space.whole(space.values(x)),
        space.first,
        has_aux=has_aux,
        differences=optimizer is None and space.entries <= MOST_ENTRIES,
    )
    _require_concrete(traced.sample.constants)
    history = History(space, starts, traced.sample.results.aux)
    with tqdm(desc="tune", total=steps, unit="step", delay=1, disable=not progress) as bar:
        training = Training(
            traced, space, space.starts(key, starts), optimizer, history, bar.update
        )
        result = training.run(steps)

    values = result.sample.value.astype(float)
    if training.exhausted:
        message = f"tune stopped after {training.steps} steps, and {result.verdict.value}."
        warnings.warn(f"{message} Pass more as steps=.", RuntimeWarning, stacklevel=2)
    return Tuned(
        parameters=space.whole(jax.device_put(space.values(result.point, np))),
        value=float(values.mean()),
        error=standard_error(values),
        aux=jax.device_put(result.aux),
        converged=result.verdict is Verdict.CONVERGED,
        verdict=result.verdict.value,
        paths=history.dataset(),
        winner=result.attempt,
    )


def _describe(parameter: PyTree) -> str:
    if is_numeric(parameter):
        return display.entries(parameter)
    count = sum(np.size(x) for x in jax.tree.leaves(parameter) if is_numeric(x))
    return f"{type(parameter).__name__} of {display.count(count, 'number')}"


def _require_concrete(tree: PyTree) -> None:
    if is_traced(tree):
        raise ValueError("tune cannot run inside jit, vmap or grad. Put the vmap in the objective.")
