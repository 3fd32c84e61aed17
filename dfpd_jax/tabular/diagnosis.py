"""Working out why a design has no solution, once a concrete call has failed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Index
from dfpd_jax.core import display
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast
from dfpd_jax.core.varying import at_time, common_duration, tabulate, unwrap
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.chains import flood
from dfpd_jax.tabular.dead_ends import leading_to
from dfpd_jax.tabular.finite import recurse
from dfpd_jax.tabular.prices import price
from dfpd_jax.tabular.stages import build_stage
from dfpd_jax.tabular.stationary.fixed_point import earning_rules, fixed_point, is_hopeless
from dfpd_jax.tabular.stationary.residuals import survey
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.transitions import Transitions, aligned, entries, is_sparse

_OVERFLOW = "The values overflowed {}. Scale the losses down, or raise the temperature."


def explain(
    model: Transitions, ideal: Aims, options: Options, dtype: DTypeLike, first_step: Index = 0
) -> str:
    """Names the cause of a failed design, whose inputs are valid."""
    model, ideal, options = cast((model, ideal, options), dtype)
    states, _ = model_size("model", model)
    terminal = ideal.terminal(states)
    overflow = _OVERFLOW.format(dtype)
    if options.risk is not None:
        overflow += " Or else risk(chances, costs), or its derivative, was not finite."
    if options.horizon is not None:
        times = first_step + jnp.arange(options.horizon)
        dead = jax.jit(recurse)(model, ideal, options, times)[1]
        hopeless = is_hopeless(dead, dead | terminal)
        return _forbidden(model, ideal, options) if hopeless else overflow

    ideal, options = at_time((ideal, options), first_step)
    dead, settled, earned, values, residual, cut_off = jax.device_get(_look(model, ideal, options))
    if is_hopeless(dead, dead | terminal):
        return _forbidden(model, ideal, options)
    if not np.isfinite(values).all() or (settled and earned.all()):
        return overflow
    if settled and options.ties == "soft":
        return (
            f"From {_named(ideal, ~earned)} the best rule never ends an episode, and its total "
            "cost has no limit. Set gamma below 1, or give a horizon."
        )
    if settled:
        return (
            f"From {_named(ideal, ~earned)}, ties={options.ties!r} picks a rule that never ends an "
            'episode, and so does not earn the value. Use ties="soft", give each step a cost, or '
            "set gamma below 1."
        )
    if options.complement("gamma") == 0 and ideal.terminal_states:
        worst = abs(values) >= abs(values).max() / 2
        how = "gain" if values[worst][0] < 0 else "lose"
        return (
            f"From {_named(ideal, worst)} the best rule never ends an episode, and goes on to "
            f"{how} without bound. Set gamma below 1, or give a horizon."
        )
    if options.complement("gamma") == 0 and cut_off.any():
        return (
            f"There is no single gain, since {_named(ideal, cut_off)} cannot be sure to reach "
            f"{_named(ideal, np.arange(states) == np.where(dead, np.inf, values).argmin())}, and "
            "they differ in long-run cost. Mark absorbing states as terminal_states, set gamma "
            "below 1, or give a horizon."
        )
    if options.risk is not None:
        return (
            "No stationary value was found under this risk measure. It must not fall when a cost "
            "rises. If it does not, set gamma further below 1, or give a tolerance or a horizon."
        )
    slow = abs(residual) >= abs(residual).max() / 2
    return (
        f"The chain mixes too slowly for {dtype} to tell the value of {_named(ideal, slow)} from "
        "the others'. Set gamma further below 1, or give a horizon."
    )


@jax.jit
def _look(model: Transitions, ideal: Aims, options: Options) -> tuple[Array, ...]:
    """Solves again, and keeps what shows where that went wrong."""
    prices = price(model, ideal, options.temperature, options.gamma, options.risk)
    stage = build_stage(prices, ideal, options)
    values, settled = fixed_point(stage, jnp.zeros_like(stage.step_size), 0.0)
    seen = survey(stage, values)
    *_, earned = earning_rules(stage, values, seen, options.ties)
    cheapest = jnp.arange(len(earned)) == jnp.where(stage.dead, np.inf, values.high).argmin()
    reached = flood(lambda x: ((stage.barrier == 0) & leading_to(prices, x)).any(-1), cheapest)
    cut_off = ~reached & ~stage.dead
    return stage.dead, settled, earned, values.high, seen.residual, cut_off


def _named(ideal: Aims, marks: np.ndarray) -> str:
    found = [ideal.state_names[i] if ideal.state_names else i for i in np.flatnonzero(marks)]
    return f"state{'s' * (len(found) > 1)} {display.names(found)}"


def _forbidden(model: Transitions, ideal: Aims, options: Options) -> str:
    """Finds a state that has no action left, and the entry that rules out its first one."""
    opening, size = "The value is infinite in every state.", model_size("model", model)
    allowed = unwrap(tabulate(lambda x, y: price(x, y, 1.0, 1.0).allowed, model, ideal))
    stuck = ~np.asarray(allowed).reshape(-1, *size).any(-1) & ~ideal.terminal(size[0])[None]
    if not stuck.any() and options.horizon is None:
        return (
            f"{opening} No rule is sure to reach {_named(ideal, ideal.terminal(size[0]))} and end "
            "the episode, and going on costs without bound. Set gamma below 1, or give a horizon."
        )
    if not stuck.any():
        barred = _named(ideal, np.asarray(ideal.final_loss) == np.inf)
        return f"{opening} No rule can avoid ending in {barred}, where final_loss is infinite."
    step, state = np.argwhere(stuck)[-1] if len(stuck) > 1 else np.argwhere(stuck)[0]
    when = f" at step {step}" * bool(common_duration(inputs=(model, ideal)))
    model, ideal = at_time((model, ideal), step)
    blame = "; ".join(_blame(model, ideal, state, action) for action in range(min(size[1], 3)))
    here = _named(ideal, np.arange(size[0]) == state)
    return (
        f"{opening} No rule can keep clear of what is forbidden. Every action is ruled out in "
        f"{here}{when}: {blame}. Give such an entry a small probability or a finite loss."
    )


def _blame(model: Transitions, ideal: Aims, state: int, action: int) -> str:
    pair = f"{state}, {action}"
    if ideal.rule is not None and ideal.rule[state, action] == 0:
        return f"the ideal rule[{pair}] is 0"
    if np.ndim(ideal.loss) == 2 and np.isposinf(ideal.loss[state, action]):
        return f"loss[{pair}] is infinite"
    possible = np.asarray(entries(model)[state, action] > 0)
    for slot in np.flatnonzero(possible & ideal.forbidden_transitions(model)[state, action]):
        following = int(model.successors[state, action, slot] if is_sparse(model) else slot)
        if ideal.model is not None and aligned(ideal.model, model)[state, action, slot] == 0:
            entry = f"the ideal model[{pair}, {following}] is 0"
        elif ideal.arrival_loss is not None and np.isposinf(ideal.arrival_loss[following]):
            entry = f"arrival_loss[{following}] is infinite"
        else:
            entry = f"loss[{pair}, {following}] is infinite"
        return f"{entry}, yet action {action} can lead there"
    return f"model[{pair}] is empty"
