"""From a model and an ideal to what one backup needs: costs, and the actions that are allowed.

Values stay finite throughout. A state of infinite value is marked dead and held at 0, and the
actions that can lead to it are ruled out. That keeps NaN out of the products and the gradients.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record, static
from dfpd_jax.core.reductions import computed_once, row_sum
from dfpd_jax.tabular.chains import Chain, chain_of
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.tabular.transitions import entries, expect

if TYPE_CHECKING:
    from dfpd_jax.tabular.aims import Ideal


@record
class Prices:
    """What each action costs at one instant, whatever the weight and the future.

    Attributes:
        model: The model as it was given. A normalised copy of a large one would be slow to make.
        scale: `[S, A]`, gamma over the sum of each of its rows.
        cost: `[S, A]`, the finite part of c / temperature - ln ri.
        stage_cost: `[S, A]`, its first term.
        ideal_rule: `[S, A]`, ri, or None.
        exists: `[S, A]`, false where the model's row is empty.
        usable: `[S, A]`, true where the action exists and the ideal does not name it as forbidden.
        allowed: `[S, A]`, true where it is usable and leads nowhere forbidden either.
        gamma: The discount.
    """

    model: Any
    scale: Array
    cost: Array
    stage_cost: Array
    ideal_rule: Array | None
    exists: Array
    usable: Array
    allowed: Array
    gamma: Array


@record
class Ending:
    """What a stage needs if there are terminal states.

    Attributes:
        state: A terminal state. Its absolute value is 0, so its centred value is minus the offset.
        largest_cost: `[S]`, the size of the largest finite cost.
    """

    state: int = static()
    largest_cost: Array


@record
class Apart:
    """What a stage needs for the two cases in which only one of the two pointers is 1.

    Attributes:
        stage_cost: `[S, A]`, c.
        ideal_rule: `[S, A]`, ri.
        model_only: `[S]`, the ideal probability that the stage cost counts and the rule does not.
        rule_only: `[S]`, that of the opposite.
    """

    stage_cost: Array
    ideal_rule: Array
    model_only: Array
    rule_only: Array


@record
class Stage:
    """What one backup needs to know of each state. Every array's first axis is the state.

    Attributes:
        model: The model as it was given.
        scale: `[S, A]`, gamma over the sum of each of its rows.
        cost: `[S, A]`, c - ln ri, and infinite for an action that pointer 1 cannot take.
        barrier: `[S, A]`, infinite for an action that pointer 0 cannot take, otherwise 0.
        soft_weight: `[S]`, w, or 0 where pointer 1 has no action to take.
        free_weight: `[S]`, 1 - w.
        dead: `[S]`, true where the value is infinite.
        pinned: `[S]`, true in dead and terminal states, whose values are not backed up.
        leak: `[S]`, 1 - gamma.
        ending: What terminal states add, or None if there are none.
        apart: What separate weights add, or None. The two weights above are then the ideal
            probabilities that both pointers are 1, and that both are 0.
        randomised: Whether there is an ideal rule.
        pointer: "optimal" or "fixed".
    """

    model: Any
    scale: Array
    cost: Array
    barrier: Array
    soft_weight: Array
    free_weight: Array
    dead: Array
    pinned: Array
    leak: Array
    ending: Ending | None
    apart: Apart | None
    randomised: bool = static()
    pointer: str = static()

    def future(self, value: Array) -> Array:
        """`[S, A]`, gamma times the expected `value` of the next state."""
        return expect(self.model, value, self.scale)

    def chain(self, rule: Array) -> Chain:
        """Gamma times the transitions under `rule`, with none out of a pinned state."""
        return chain_of(self.model, jnp.where(self.pinned[:, None], 0, rule * self.scale))


def price(model: Any, ideal: "Ideal", temperature: Any, gamma: Any) -> Prices:
    """Prices the actions of `model` by the ideal of the same instant."""
    sums = row_sum(entries(model))
    exists = sums > 0
    cost, infinite = ideal.stage_cost(model)
    stage_cost, rule = cost * (1 / temperature), normalise(ideal.rule)
    cost = stage_cost if rule is None else stage_cost + ideal.rule_surprise()
    usable = exists & ~ideal.forbidden_actions((model.shape[0], model.shape[1]))
    return Prices(
        model=model,
        scale=gamma * (1 / (sums + (sums == 0))),
        cost=computed_once(cost),
        stage_cost=stage_cost,
        ideal_rule=rule,
        exists=exists,
        usable=usable,
        allowed=usable & ~infinite,
        gamma=gamma,
    )


def _couple(prices: Prices, options: Options) -> tuple[Array, Array, Apart | None]:
    """The pointers' joint ideal distribution, in which they agree as often as they can."""
    model, *others = (jnp.broadcast_to(x, prices.cost.shape[:1]) for x in options.weights.values())
    if not others or prices.ideal_rule is None:
        return model, 1 - model, None
    (rule,) = others
    # At the corners, these forms give each weight its one-sided derivative.
    top, bottom = (model == 1) & (rule == 1), (model == 0) & (rule == 0)
    both = jnp.where(top, model + rule - 1, jnp.where(bottom, 0, jnp.minimum(model, rule)))
    either = jnp.where(top, 1, jnp.where(bottom, model + rule, jnp.maximum(model, rule)))
    apart = Apart(
        stage_cost=computed_once(prices.stage_cost),
        ideal_rule=prices.ideal_rule,
        model_only=model - both,
        rule_only=rule - both,
    )
    return both, 1 - either, apart


def build_stage(prices: Prices, ideal: "Ideal", options: Options, dead_next: Any = None) -> Stage:
    """Rules out what is forbidden now or leads to a dead state.

    Args:
        prices: This instant's prices.
        ideal: The ideal, of which only what does not vary is used.
        options: This instant's options.
        dead_next: `[S]`, the states of infinite value at the next step, or False for none. In
            a stationary design they are those of this step, and are found here.
    """
    states = len(prices.cost)
    terminal = ideal.terminal(states)
    (weight, free_weight, apart), pointer = _couple(prices, options), options.pointer
    needs_soft = weight > 0 if pointer == "fixed" else weight == 1
    model, dtype = jax.lax.stop_gradient(prices.model), prices.cost.dtype

    def choices(doomed: Array) -> tuple[Array, Array, Array]:
        soft = prices.allowed & ~doomed
        if ideal.forbid:
            return soft, soft, ~terminal & ~soft.any(-1)
        free = prices.exists & ~doomed
        return soft, free, ~terminal & (~free.any(-1) | (needs_soft & ~soft.any(-1)))

    def leading_to(dead: Array) -> Array:
        return expect(model, dead.astype(dtype)) > 0

    def avoid(known: tuple[Array, Array]) -> tuple[Array, Array]:
        dead = choices(known[1])[2]
        return dead, leading_to(dead)

    doomed = jnp.zeros(prices.cost.shape, bool)
    if dead_next is None:
        # Most problems have no dead state, and then this loop does not run at all.
        nothing = jnp.zeros(states, bool), doomed
        _, doomed = jax.lax.while_loop(lambda s: (choices(s[1])[2] & ~s[0]).any(), avoid, nothing)
    elif dead_next is not False:
        doomed = leading_to(dead_next)
    soft, free, dead = choices(doomed)

    # A state with nothing allowed still needs some rule, since a wrong model can lead to it.
    fallback = prices.usable | ~prices.usable.any(-1, keepdims=True)

    def barrier(allowed: Array) -> Array:
        allowed |= fallback & ~allowed.any(-1, keepdims=True)
        return jnp.where(allowed, 0, np.inf).astype(dtype)

    pinned, ending = dead | terminal, None
    if ideal.terminal_states:
        largest = jnp.where(prices.allowed, abs(jax.lax.stop_gradient(prices.cost)), 0).max()
        ending = Ending(
            state=ideal.terminal_states[0],
            largest_cost=jnp.full(states, largest),
        )
    return Stage(
        model=prices.model,
        scale=prices.scale,
        cost=prices.cost + barrier(soft),
        barrier=barrier(free),
        soft_weight=weight if ideal.forbid else jnp.where(soft.any(-1) | pinned, weight, 0),
        free_weight=free_weight,
        apart=apart,
        dead=dead,
        pinned=pinned,
        randomised=ideal.rule is not None,
        leak=jnp.full(states, 1 - prices.gamma),
        ending=ending,
        pointer=pointer,
    )
