"""Finding the states of infinite value, and the actions that keep clear of them.

Values stay finite throughout. A state of infinite value is marked dead and held at 0, and the
actions that can lead to it are ruled out. That keeps NaN out of the products and the gradients.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.chains import flood
from dfpd_jax.tabular.prices import Prices
from dfpd_jax.tabular.transitions import expect


class Choices(NamedTuple):
    """The actions `[S, A]` that pointers 1 and 0 may take, and the dead states `[S]`."""

    soft: Array
    free: Array
    dead: Array


class Counting(NamedTuple):
    """Which of a step's terms count. Each is a scalar or `[S]`.

    Attributes:
        cost: Whether the stage cost may count.
        rule: Whether the ideal rule may.
        always: Whether the step's value is infinite if pointer 1 has no action to take.
    """

    cost: Array
    rule: Array
    always: Array


class _Search(NamedTuple):
    """The dead states `known`, the actions that can lead to them, and those `found` from that."""

    known: Array
    doomed: Array
    found: Array


def choices(prices: Prices, ideal: Aims, counting: Counting, dead_next: Flag) -> Choices:
    """What is open, given the next step's dead states, `[S]`, or False for none."""
    doomed = False if dead_next is False else leading_to(prices, dead_next)
    return _choices(prices, ideal, counting, jnp.asarray(doomed))


def lasting_choices(prices: Prices, ideal: Aims, counting: Counting, leak: Array) -> Choices:
    """What is open in a stationary design, whose next step has the same dead states."""
    states = len(prices.cost)

    def dead_of(known: Array, doomed: Array) -> Array:
        now = _choices(prices, ideal, counting, doomed)
        if not ideal.terminal_states:
            return now.dead
        return known | now.dead | _trapped(prices, ideal.terminal(states), counting, now, leak)

    def avoid(last: _Search) -> _Search:
        doomed = leading_to(prices, last.found)
        return _Search(last.found, doomed, dead_of(last.found, doomed))

    # Most problems have no dead state, and then this loop does not run at all.
    nothing = jnp.zeros(states, bool), jnp.zeros(prices.cost.shape, bool)
    first = _Search(*nothing, dead_of(*nothing))
    last = jax.lax.while_loop(lambda now: (now.found & ~now.known).any(), avoid, first)
    return _choices(prices, ideal, counting, last.doomed)


def leading_to(prices: Prices, marked: Flag) -> Array:
    """`[S, A]`, true for the actions that can lead to a `marked` state, `[S]`."""
    return expect(jax.lax.stop_gradient(prices.model), jnp.asarray(marked, prices.cost.dtype)) > 0


def _choices(prices: Prices, ideal: Aims, counting: Counting, doomed: Array) -> Choices:
    soft, going = prices.allowed & ~doomed, ~ideal.terminal(len(prices.cost))
    if ideal.forbid:
        return Choices(soft, soft, going & ~soft.any(-1))
    free = prices.exists & ~doomed
    return Choices(soft, free, going & (~free.any(-1) | (counting.always & ~soft.any(-1))))


def resting_states(
    prices: Prices, terminal: np.ndarray, counting: Counting, now: Choices, leak: Array
) -> Array:
    """`[S]`, the states from which an undiscounted episode can go on, or end, for nothing."""
    paying = jnp.broadcast_to(counting.cost, terminal.shape)[:, None]
    free = now.free & (~paying | (now.soft & (prices.cost == 0)))

    def paid(known: Array) -> Array:
        idle = free & ~leading_to(prices, known)
        found = ~idle.any(-1)
        if prices.ideal_rule is not None:  # Leaving out an action that it takes has a cost too.
            found |= counting.rule & ((prices.ideal_rule > 0) & ~idle).any(-1)
        return found & ~terminal

    return ~flood(paid, paid(jnp.zeros_like(now.dead)) | (leak > 0)) & ~terminal


def _trapped(
    prices: Prices, terminal: np.ndarray, counting: Counting, now: Choices, leak: Array
) -> Array:
    """`[S]`, the states from which an undiscounted episode never ends, and costs without end.

    One from which a reward can be reached is not among them, since only the solver can weigh that.
    """
    least = prices.cost
    if (gamble := prices.gamble) is not None:
        least += gamble.deviations.min(-1, where=gamble.chances > 0, initial=0)
    rewarded = counting.cost & (now.soft & (least < 0)).any(-1)
    goals = terminal | rewarded | resting_states(prices, terminal, counting, now, leak) | (leak > 0)
    return ~flood(lambda found: (now.free & leading_to(prices, found)).any(-1), goals)
