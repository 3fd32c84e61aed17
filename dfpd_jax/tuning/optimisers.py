"""The optimisers that `tune` uses by default, and one way to drive every optimiser of optax."""

import inspect
import logging
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dfpd_jax.aliases import PyTree

# The weight of the past in the averages that steer a step's size.
_MEMORY = 0.8
# The most by which the logarithm of a step's size changes at one step.
_GROWTH = 0.5


type Optimizer = optax.GradientTransformation | optax.MultiSteps
type _Paced = tuple[optax.OptState, _Pace]
# The objective's unit, and the inner optimiser's state.
type _Scaled = tuple[Array, optax.OptState]


class Held(NamedTuple):
    """An optimiser's parameters, of which it has two sets if it looks ahead, and its own state."""

    parameters: optax.Params
    inner: optax.OptState


class _Pace(NamedTuple):
    """For each leaf: where it has been heading, how well gradients agree, and its step's size."""

    heading: optax.Updates
    agreement: PyTree
    square: PyTree
    size: PyTree


def paced_adam(first: PyTree, most: PyTree) -> optax.GradientTransformation:
    """Adam, with a size of step for each leaf that starts at `first` and finds its own level.

    A fresh gradient that points the way the leaf has been heading shows that longer steps would
    have gained more, and one that points back shows that they overshot. The size follows the cube
    of that agreement, so that noise hardly moves it, and never passes `most`.
    """
    # Slopes in logits shrink fast toward a bound, so their scale must be forgotten quickly too.
    adam = optax.scale_by_adam(b1=0.7, b2=0.9, eps=1e-16)

    def blend(past: PyTree, new: PyTree) -> PyTree:
        return optax.incremental_update(past, new, _MEMORY)

    def resize(size: Array, agreement: Array, square: Array, most: Array) -> Array:
        share = agreement / jnp.sqrt(jnp.where(square > 0, square, 1))
        return jnp.minimum(size * jnp.exp(_GROWTH * share**3), most)

    def init(point: optax.Params) -> _Paced:
        zeros = optax.tree.zeros_like(first)
        return adam.init(point), _Pace(optax.tree.zeros_like(point), zeros, zeros, first)

    def update(
        slope: optax.Updates, state: _Paced, point: optax.Params = None
    ) -> tuple[optax.Updates, _Paced]:
        uphill, moments = adam.update(slope, state[0])
        pace = state[1]
        product = jax.tree.map(jnp.vdot, slope, pace.heading)
        agreement = blend(pace.agreement, product)
        square = blend(pace.square, jax.tree.map(jnp.square, product))
        size = jax.tree.map(resize, pace.size, agreement, square, most)
        change = jax.tree.map(lambda size, x: -size * x, size, uphill)
        return change, (moments, _Pace(blend(pace.heading, uphill), agreement, square, size))

    return optax.GradientTransformation(init, update)


def without_units(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`inner` on the objective divided by the largest entry of its first gradient that is not 0."""
    inner = optax.with_extra_args_support(inner)

    def init(point: optax.Params) -> _Scaled:
        return jnp.zeros((), optax.tree.dtype(point, "highest")), inner.init(point)

    def update(
        slope: optax.Updates,
        state: _Scaled,
        point: optax.Params,
        *,
        value: Array,
        value_fn: Callable[[optax.Params], Array],
        **_: object,
    ) -> tuple[optax.Updates, _Scaled]:
        largest = jnp.stack([abs(x).max(initial=0) for x in jax.tree.leaves(slope)]).max()
        unit = jnp.where(state[0] > 0, state[0], largest)

        def scaled(x: Array) -> Array:
            return (x / jnp.where(unit > 0, unit, 1)).astype(x.dtype)

        slope = jax.tree.map(scaled, slope)
        extras = {"value": scaled(value), "grad": slope, "value_fn": lambda x: scaled(value_fn(x))}
        change, inside = inner.update(slope, state[1], point, **extras)
        return change, (unit, inside)

    return optax.GradientTransformationExtraArgs(init, update)


class Driver:
    """Gives an optimiser whatever it needs, and holds its parameters as part of the state."""

    def __init__(self, optimizer: Optimizer) -> None:
        """Takes anything with optax's `init` and `update`."""
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise ValueError(
                "optimizer must be an optimiser from optax, such as optax.adam(0.1), but got "
                f"{optimizer!r:.80}."
            )
        self._optimizer = optimizer

    def init(self, point: optax.Params) -> Held:
        """The first state."""
        # Only its state shows that an optimiser looks ahead, and making that logs a complaint.
        logger, quiet = logging.getLogger("absl"), lambda line: "`fast`" not in line.getMessage()
        logger.addFilter(quiet)
        try:
            inner = self._optimizer.init(point)
            if _within(inner, optax.ScaleBySM3State):
                inner = self._optimizer.init(_without_scalars(point))
        finally:
            logger.removeFilter(quiet)
        looks_ahead = _within(inner, optax.LookaheadState)
        return Held(optax.LookaheadParams.init_synced(point) if looks_ahead else point, inner)

    def step(
        self,
        state: Held,
        value: Array,
        slope: optax.Updates,
        function: Callable[[optax.Params], Array],
        move: Callable[[optax.Params, optax.Updates], optax.Params],
    ) -> Held:
        """The next state, given the objective `function`, with its value and slope at `trained`.

        `move(point, change)` applies an update.
        """
        held, inner = state
        extras = {"value": value, "grad": slope, "value_fn": function}
        # A line search refuses any others, so these go only to those who read them.
        if _within(inner, optax.contrib.SophiaState):
            extras["obj_fn"] = function
        if _within(inner, optax.contrib.SAMState):
            extras["grad_fn"] = lambda point, _: jax.grad(function)(point)
        takes = inspect.signature(self._optimizer.update).parameters
        if not any(x.kind is x.VAR_KEYWORD for x in takes.values()):
            extras = {name: x for name, x in extras.items() if name in takes}
        if _within(inner, optax.contrib.DifferentiallyPrivateAggregateState):
            slope = jax.tree.map(lambda x: x[None], slope)  # It wants one for each example.
        seen = held
        if _within(inner, optax.ScaleBySM3State):
            slope, seen = _without_scalars((slope, held))
        change, inner = self._optimizer.update(slope, inner, seen, **extras)
        change = jax.tree.map(lambda x, y: y.reshape(x.shape), held, change)
        if isinstance(held, optax.LookaheadParams):
            return Held(optax.LookaheadParams(*map(move, held, change, strict=True)), inner)
        return Held(move(held, change), inner)

    @staticmethod
    def trained(state: Held) -> optax.Params:
        """The point at which the optimiser wants its next gradient."""
        held, _ = state
        return held.fast if isinstance(held, optax.LookaheadParams) else held

    @staticmethod
    def paces(state: Held) -> list[PyTree]:
        """The size of step that `paced_adam` has found for each leaf. Others have none."""
        return [x.size for x in _within(state, _Pace)]

    @staticmethod
    def answer(state: Held) -> optax.Params:
        """The point that it offers as its result, which for some is an average of those."""
        held, inner = state
        point = held.slow if isinstance(held, optax.LookaheadParams) else held
        for free in _within(inner, optax.contrib.ScheduleFreeState):

            def averaged(
                x: Array, z: Array | optax.MaskedNode, free: optax.contrib.ScheduleFreeState = free
            ) -> Array:
                if isinstance(z, optax.MaskedNode):
                    return x
                return optax.contrib.schedule_free_eval_params(free._replace(z=z), x)

            point = jax.tree.map(averaged, point, free.z)
        return point


def _without_scalars[T](tree: T) -> T:
    """SM3 keeps a statistic for each axis, and fails on a leaf that has none."""
    return jax.tree.map(jnp.atleast_1d, tree)


def _within[T](state: PyTree, kind: type[T]) -> list[T]:
    parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in parts if isinstance(x, kind)]
