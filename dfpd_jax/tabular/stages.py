"""From the prices and the weights of one instant to what a backup needs.

Taking a constant k off every stage cost, and k off the optimal pointer's logit, leaves every rule
as it is, and takes a known `level` off every value. A stage is in that form. At a low temperature
the level is nearly all of a step's value, and what tells the states apart would drown in it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record, static
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.dead_ends import Counting, choices, lasting_choices, resting_states
from dfpd_jax.tabular.prices import Prices, nearest_zero
from dfpd_jax.tabular.risk import Gamble
from dfpd_jax.tabular.rounding import step_size_of
from dfpd_jax.tabular.separate_weights import Apart, separate
from dfpd_jax.tabular.softening import Odds, levelled, log_total, odds_of
from dfpd_jax.tabular.transitions import Transitions, at_slots, expect
from dfpd_jax.xla.reductions import computed_once


class Future(NamedTuple):
    """`[S, A]`, gamma times the value of the next state, with chance taken out.

    A mean is the same `alone` and `with_cost`. A risk measure is not, since a dear step may well
    be the one that leads to a bad state.
    """

    alone: Array
    with_cost: Array

    @classmethod
    def mean(cls, expected: Array) -> Future:
        """The future without a risk measure."""
        return cls(expected, expected)


@record
class Stage:
    """What one backup needs to know of each state. An array's first axis, if any, is the state.

    Attributes:
        model: The model as it was given.
        scale: `[S, A]`, gamma over the sum of each of its rows.
        cost: `[S, A]`, c, and infinite for an action that pointer 1 cannot take.
        barrier: `[S, A]`, infinite for an action that pointer 0 cannot take, otherwise 0.
        ideal_rule: `[S, A]`, ri, or None.
        weight: The ideal odds of pointer 1, or of the rule's if there are two. Scalars or `[S]`.
        apart: What separate weights add, or None.
        gamble: What a risk measure adds, or None.
        level: What the backup leaves out of every value.
        toll: `[S]`, what a state pays beyond that whatever is done, or None.
        cost_size: `[S]`, the size of the terms in the cheapest action's cost, but for the level.
        cost_error: `[S]`, one rounding unit of that whole cost.
        step_size: `[S]`, how much of a step's value would move if those terms doubled.
        future_size: `[S, A]`, the expectation of that at the next step.
        dead: `[S]`, true where the value is infinite.
        pinned: `[S]`, true in dead and terminal states, whose values are not backed up.
        resting: `[S]`, true where an undiscounted episode can go on for nothing, so that the value
            is at most 0. None unless the design is stationary and has terminal states.
        leak: 1 - gamma.
        episodic: Whether there are terminal states.
        pointer: "optimal" or "fixed".
    """

    model: Transitions
    scale: Array
    cost: Array
    barrier: Array
    ideal_rule: Array | None
    weight: Odds
    apart: Apart | None
    gamble: Gamble | None
    level: Array
    toll: Array | None
    cost_size: Array
    cost_error: Array
    step_size: Array
    future_size: Array
    dead: Array
    pinned: Array
    resting: Array | None
    leak: Array
    episodic: bool = static()
    pointer: str = static()

    @property
    def randomised(self) -> bool:
        """Whether there is an ideal rule."""
        return self.ideal_rule is not None

    @property
    def counted(self) -> Array:
        """The ideal probability that the stage cost counts."""
        return self.weight.on if self.apart is None else self.apart.counted(self.weight)

    def future(self, value: Array) -> Future:
        """What each action leads to, if the next step's values are `value`, `[S]`."""
        if self.gamble is not None:
            return Future(*self.gamble.futures(self.gamble.gamma * at_slots(self.model, value)))
        return Future.mean(expect(self.model, value, self.scale))


def build_stage(
    prices: Prices, ideal: Aims, options: Options, dead_next: Flag | None = None
) -> Stage:
    """Rules out what is forbidden now or leads to a dead state, and takes out the level.

    Args:
        prices: This instant's prices.
        ideal: The ideal, of which only what does not vary is used.
        options: This instant's options.
        dead_next: `[S]`, the states of infinite value at the next step, or False for none. In
            a stationary design they are those of this step, and are found here.
    """
    states, pointer, leak = len(prices.cost), options.pointer, options.complement("gamma")
    model, *others = (odds_of(x, options.complement(name)) for name, x in options.weights.items())
    rule = others[0] if others else model
    always = model.on > 0 if pointer == "fixed" else model.off == 0
    counting = Counting(cost=model.on > 0, rule=rule.on > 0, always=always)
    resting = None
    if dead_next is None:
        soft, free, dead = now = lasting_choices(prices, ideal, counting, leak)
        if ideal.terminal_states:
            resting = resting_states(prices, ideal.terminal(states), counting, now, leak)
    else:
        soft, free, dead = choices(prices, ideal, counting, dead_next)
    pinned = dead | ideal.terminal(states)

    def barrier(allowed: Array) -> Array:
        # A state with nothing allowed still needs some rule, since a wrong model can lead to it.
        fallback = prices.usable | ~prices.usable.any(-1, keepdims=True)
        allowed |= fallback & ~allowed.any(-1, keepdims=True)
        return jnp.where(allowed, 0, np.inf).astype(prices.cost.dtype)

    apart, nothing = None, jnp.zeros_like(prices.common)
    if others and prices.ideal_rule is not None:
        level, weight, apart = separate(prices, model, rule, pointer)
    else:
        level, weight = levelled(model, prices.common, nothing, pointer)

    toll = None
    if level.ndim:
        shared = jax.lax.stop_gradient(nearest_zero(level.min(), level.max()))
        level, toll = shared, level - shared
    if not ideal.forbid:
        # Where pointer 1 has no action, the optimal pointer is 0, and pays for departing from w.
        stuck = ~soft.any(-1) & ~pinned
        fine = log_total(jnp.where(weight.off == 0, 1, weight.off), -weight.on)
        toll = (0 if toll is None else toll) - jnp.where(stuck, fine, 0)
        certain = Odds(on=nothing, off=nothing + 1, logit=nothing - np.inf)
        weight = jax.tree.map(lambda x, y: jnp.where(stuck, x, y), certain, weight)

    closed = barrier(soft)
    counted = weight.on if apart is None else apart.counted(weight)
    step_size = step_size_of(prices, jax.lax.stop_gradient(counted), pinned, pointer)
    return Stage(
        model=prices.model,
        scale=prices.scale,
        cost=computed_once(prices.cost + prices.surcharge + closed),
        barrier=closed if ideal.forbid else barrier(free),
        ideal_rule=prices.ideal_rule,
        weight=weight,
        apart=apart,
        gamble=prices.gamble,
        level=level,
        toll=toll,
        cost_size=prices.size,
        cost_error=prices.error,
        step_size=step_size,
        future_size=jax.lax.stop_gradient(expect(prices.model, step_size, prices.scale)),
        dead=dead,
        pinned=pinned,
        resting=resting,
        leak=leak,
        episodic=bool(ideal.terminal_states),
        pointer=pointer,
    )
