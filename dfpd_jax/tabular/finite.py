"""The backward recursion over a finite horizon, and the rules that follow from its values."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.kernels import SMALL, add_compensated
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast, record
from dfpd_jax.core.timing import at_time, durations, over_time
from dfpd_jax.tabular.backup import backup, centre, reported
from dfpd_jax.tabular.plans import Rules
from dfpd_jax.tabular.stages import Stage, build_stage, price
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.ties import rules

if TYPE_CHECKING:
    from dfpd_jax.tabular.aims import Ideal


def _staged(model: Any, ideal: "Ideal", options: Options) -> Callable[..., Any]:
    """A function `(use, t, dead) -> use(stage)`, given the time and the next step's dead states."""
    prices_at = over_time(price, model, ideal, options.temperature, options.gamma)
    states, _ = model_size("model", model)

    def stage_at(t: Any, dead: Any) -> Stage:
        return build_stage(prices_at(t), ideal, at_time(options, t), dead)

    if states <= SMALL:
        return lambda use, t, dead: use(stage_at(t, dead))
    # Building a large stage costs as much as its backup, and without dead states it stays the same.
    constant = None if durations(inputs=(model, ideal, options)) else stage_at(0, False)

    def apply(use: Callable[[Stage], Any], t: Any, dead: Array) -> Any:
        return jax.lax.cond(
            dead.any(), lambda: use(stage_at(t, dead)), lambda: use(constant or stage_at(t, False))
        )

    return apply


def _light(step: Callable[..., Any], states: int) -> Callable[..., Any]:
    """Makes a gradient repeat each large step, and not keep tables for every action and slot."""
    return jax.checkpoint(step, prevent_cse=False) if states > SMALL else step


def recurse(
    model: Any,
    ideal: "Ideal",
    options: Options,
    times: Array,
    *,
    with_rules: bool = False,
) -> tuple[Array, Array, tuple[Array, Any, Array]]:
    """Backs up from the final loss through `times`, `[T]`, last first.

    Returns:
        The centred value before the first step and its dead states. Then for every step, its
        absolute value, and its rules or else the centred value of the step after it. In those two
        values, dead states are infinite. Last, whether the step's value holds a NaN.
    """
    states, _ = model_size("model", model)
    staged, terminal = _staged(model, ideal, options), ideal.terminal(states)

    def step(carry: Any, t: Array) -> tuple[Any, Any]:
        following, dead, offset, lost = carry

        def back_up(stage: Stage) -> Any:
            result = backup(stage, following)
            kept: Any = jnp.where(dead, np.inf, following)
            if with_rules:
                kept = Rules.of(result, *rules(stage, following, result, options.ties))
            return *centre(result.value, stage.dead, stage.pinned), stage.dead, kept

        value, shift, dead, kept = staged(back_up, t, dead)
        offset, lost = add_compensated(options.gamma * offset, options.gamma * lost, shift)
        value = jnp.where(terminal, -offset, value)
        absolute = reported((value + offset) * options.temperature, dead)
        return (value, dead, offset, lost), (absolute, kept, jnp.isnan(absolute).any())

    final = jnp.zeros(states, options.gamma.dtype) if ideal.final_loss is None else ideal.final_loss
    dead = jnp.isposinf(final) & ~terminal
    final = jnp.where(dead | terminal, 0, final) / options.temperature
    value, offset = centre(final, dead, dead | terminal)
    start = value, dead, offset, 0 * offset
    carry, kept = jax.lax.scan(_light(step, states), start, times, reverse=True)
    return carry[0], carry[1], kept


@record
class Recipe:
    """What the rules of a finite-horizon plan follow from, by one backup for each step.

    Attributes:
        following: `[T, S]`, the centred value after each step, infinite in dead states.
    """

    model: Any
    ideal: "Ideal"
    options: Options
    following: Array

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of states and actions."""
        return model_size("model", self.model)

    @property
    def actions(self) -> int:
        """The number of actions, also in a batch of recipes."""
        return jax.tree.leaves(self.model)[0].shape[-2]

    def rules_at(self, t: Any) -> Rules:
        """The rules of step `t`."""
        return self._derivation()(t)

    def all_rules(self, keep: Callable[[Rules], Any]) -> Any:
        """What `keep` takes from the rules of each step."""
        steps, states = self.following.shape
        rules_at = self._derivation()
        return jax.lax.map(_light(lambda t: keep(rules_at(t)), states), jnp.arange(steps))

    def _derivation(self) -> Callable[[Any], Rules]:
        ready = cast(self, self.following.dtype)
        staged = _staged(ready.model, ready.ideal, ready.options)

        def rules_at(t: Any) -> Rules:
            following = jax.lax.dynamic_index_in_dim(ready.following, t, keepdims=False)
            dead = jnp.isposinf(following)
            following = jnp.where(dead, 0, following)

            def derive(stage: Stage) -> Rules:
                result = backup(stage, following)
                return Rules.of(result, *rules(stage, following, result, self.options.ties))

            return staged(derive, t, dead)

        return rules_at
