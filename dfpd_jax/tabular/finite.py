"""The backward recursion over a finite horizon."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, PyTree
from dfpd_jax.core.options import Options
from dfpd_jax.core.varying import at_time, durations, over_time
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.backup import Backup, backup, reported
from dfpd_jax.tabular.plans import Rules
from dfpd_jax.tabular.prices import cooled, price
from dfpd_jax.tabular.stages import Stage, build_stage
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.ties import rules
from dfpd_jax.tabular.transitions import Transitions
from dfpd_jax.xla.operations import SMALL, add_compensated
from dfpd_jax.xla.reductions import computed_once, row_min

# Centring may make no value larger than this many times its own size.
_MOST_MAGNIFIED = 16

type _Carry = tuple[Array, Array, tuple[Array, Array], tuple[Array, Array]]
type _Kept = tuple[Array, PyTree, Array]


def _centre(value: Array, offset: Array, dead: Array, pinned: Array) -> tuple[Array, Array]:
    """Moves part of `value` into the `offset` that it stands on. Gives the rest, and that part.

    Rules depend on differences between values, which a growing offset would round away. So the
    lowest value becomes 0, which also keeps one huge cost from spoiling the other states. But where
    that would round away a value near 0, such as that of a far reward, the offset becomes 0.
    """
    value = computed_once(value)
    lowest = jnp.where(pinned, np.inf, value).min()
    nearest = jnp.where(pinned, np.inf, abs(value + offset)).min()
    harmless = (_MOST_MAGNIFIED * nearest >= abs(lowest + offset)) & (lowest < np.inf)
    shift = jnp.where(harmless, lowest, -offset)
    return jnp.where(dead, 0, value - shift), shift


def rounded_size(following: Array, result: Backup) -> Array:
    """The size of those of the `following` values whose rounding is in a backup's future."""
    return jnp.minimum(abs(following).max(), abs(result.value) + abs(row_min(result.free_costs)))


def step_rules(stage: Stage, following: Array, result: Backup, ties: str) -> Rules:
    """The rules of the backup of the `following` values, with their ties settled."""
    size, unit = rounded_size(following, result), float(jnp.finfo(following.dtype).eps)
    return Rules.of(result, *rules(stage, result, ties, size, unit))


def with_stage(model: Transitions, ideal: Aims, options: Options) -> Callable[..., PyTree]:
    """A function `(use, t, dead) -> use(stage)`, given the time and the next step's dead states."""
    prices_at = over_time(price, model, ideal, options.temperature, options.gamma, options.risk)
    states, _ = model_size("model", model)

    def stage_at(t: Index, dead: Flag) -> Stage:
        return build_stage(prices_at(t), ideal, at_time(options, t), dead)

    if states <= SMALL:
        return lambda use, t, dead: use(stage_at(t, dead))
    # Building a large stage costs as much as its backup, and without dead states it stays the same.
    constant = None if durations(inputs=(model, ideal, options)) else stage_at(0, False)

    def apply[R](use: Callable[[Stage], R], t: Index, dead: Array) -> R:
        return jax.lax.cond(
            dead.any(), lambda: use(stage_at(t, dead)), lambda: use(constant or stage_at(t, False))
        )

    return apply


def recomputed[R](step: Callable[..., R], states: int) -> Callable[..., R]:
    """Makes a gradient repeat each large step, and not keep tables for every action and slot."""
    return jax.checkpoint(step, prevent_cse=False) if states > SMALL else step


def recurse(
    model: Transitions, ideal: Aims, options: Options, times: Array, with_rules: bool = False
) -> tuple[Array, Array, _Kept]:
    """Backs up from the final loss through `times`, `[T]`, last first.

    Returns:
        The centred value before the first step and its dead states. Then for every step, its
        absolute value, and its rules or else the centred value of the step after it. In those two
        values, dead states are infinite. Last, whether the step's value holds a NaN.
    """
    states, _ = model_size("model", model)
    staged, terminal = with_stage(model, ideal, options), ideal.terminal(states)
    leak = options.complement("gamma")

    def step(carry: _Carry, t: Array) -> tuple[_Carry, _Kept]:
        following, dead, (offset, lost), (levels, levels_lost) = carry

        def back_up(stage: Stage) -> tuple[Array, Array, Array, Rules | Array]:
            result = backup(stage, stage.future(following))
            kept: Rules | Array = jnp.where(dead, np.inf, following)
            if with_rules:
                kept = step_rules(stage, following, result, options.ties)
            return result.value, stage.level, stage.dead, kept

        value, level, dead, kept = staged(back_up, t, dead)
        levels, levels_lost = add_compensated(levels, levels_lost, level - leak * levels)
        offset, lost = add_compensated(offset, lost, -leak * offset)
        value, shift = _centre(value, offset, dead, dead | terminal)
        offset, lost = add_compensated(offset, lost, shift)
        value = jnp.where(terminal, -offset, value)
        absolute = reported((value + offset + levels) * options.temperature, dead)
        carry = value, dead, (offset, lost), (levels, levels_lost)
        return carry, (absolute, kept, jnp.isnan(absolute).any())

    zero = jnp.zeros_like(options.gamma)
    final = jnp.zeros(states, zero.dtype) if ideal.final_loss is None else ideal.final_loss
    dead = jnp.isposinf(final) & ~terminal
    final = cooled(jnp.where(dead | terminal, 0, final), options.temperature)
    value, offset = _centre(final, zero, dead, dead | terminal)
    start = value, dead, (offset, zero), (zero, zero)
    carry, kept = jax.lax.scan(recomputed(step, states), start, times, reverse=True)
    return *carry[:2], kept
