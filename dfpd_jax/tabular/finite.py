"""The backward recursion over a finite horizon."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.kernels import add_compensated
from dfpd_jax.core.options import Options
from dfpd_jax.core.timing import at_time, over_time
from dfpd_jax.tabular.backup import Backup, backup, centre
from dfpd_jax.tabular.stages import Stage, build_stage, price
from dfpd_jax.tabular.tables import model_size

if TYPE_CHECKING:
    from dfpd_jax.tabular.aims import Ideal


def recurse(
    model: Any,
    ideal: "Ideal",
    options: Options,
    times: Array,
    keep: Callable[[Stage, Array, Backup, Array], Any] = lambda *_: None,
) -> tuple[Array, Array, Any]:
    """Backs up from the final loss through `times`, last first.

    Args:
        model: `[S, A, S]`, possibly varying.
        ideal: The ideal.
        options: The options.
        times: `[T]`, the steps in forward order.
        keep: What to record at each step, given the stage, the next step's centred value, its
            backup, and this step's absolute value.

    Returns:
        The centred value before the first step, its dead states, and the stacked records.
    """
    states, _ = model_size("model", model)
    prices_at = over_time(price, model, ideal, options.temperature, options.gamma)
    terminal = ideal.terminal(states)

    def step(carry: Any, t: Array) -> tuple[Any, Any]:
        following, dead, offset, lost = carry
        weight = at_time(options.weight, t)
        stage = build_stage(prices_at(t), ideal, weight, options.pointer, dead)
        result = backup(stage, following)
        value, shift = centre(result.value, stage.dead, stage.pinned)
        offset, lost = add_compensated(options.gamma * offset, options.gamma * lost, shift)
        value = jnp.where(terminal, -offset, value)
        return (value, stage.dead, offset, lost), keep(stage, following, result, value + offset)

    final = jnp.zeros(states, options.gamma.dtype) if ideal.final_loss is None else ideal.final_loss
    dead = jnp.isposinf(final) & ~terminal
    final = jnp.where(dead | terminal, 0, final) / options.temperature
    value, offset = centre(final, dead, dead | terminal)
    carry, kept = jax.lax.scan(step, (value, dead, offset, 0 * offset), times, reverse=True)
    return carry[0], carry[1], kept
