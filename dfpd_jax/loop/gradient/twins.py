"""The twins of a block of runs, which find out what other choices would have earned.

A twin forks from a run: it takes one other option, and goes on with the same luck. What it earns
beyond the run is that option's credit. Some runs need many twins and others none, so each run
hosts a few, of whichever runs have won its slots.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.records import either
from dfpd_jax.loop.gradient.lifetimes import Watch, watched
from dfpd_jax.loop.gradient.lottery import Slots
from dfpd_jax.xla.totals import Lane
from dfpd_jax.xla.tracing import chosen

# Comparing whole carries takes time, so it is done once in so many ticks.
_REVIEW = 4

type Play = Callable[[Array, list[Array], Array], tuple[list[Array], Array]]
"""From a key, a carry and the option to force, the next carry and a reward."""

type Credits = tuple[Array, Array]
"""Each twin's place in a flat table by tick and run, and what it adds there."""


class Twins(NamedTuple):
    """A block's twins, as one run sees them.

    Attributes:
        slots: Those of the whole block.
        carries: For the twins in this run's slots, the leaves that differ between runs.
        watch: What decides their lifetime.
    """

    slots: Slots
    carries: list[Array]
    watch: Watch


class Lead(NamedTuple):
    """What a run did in one tick, for its twins to follow.

    Attributes:
        key: Its luck.
        carry: Those leaves of the carry that it began with, which differ between runs.
        option: The one that a new twin takes instead.
        reward: What it earned.
    """

    key: Array
    carry: list[Array]
    option: Array
    reward: Array


def follow(
    slots: Slots, carries: list[Array], lane: Lane, play: Play, lead: Lead, now: Array
) -> tuple[list[Array], Credits]:
    """The twins' `carries` after one more tick, and their credits."""

    def twin(carry: list[Array], owner: Array, new: Array) -> tuple[list[Array], Array]:
        run = lane.borrow(lead, owner)
        carry = run.carry and either(new, run.carry, carry)
        carry, reward = play(run.key, carry, jnp.where(new, run.option, -1))
        return carry, reward - run.reward

    owners, new = lane.share(slots.owner), lane.share(slots.birth == now)
    carries, extra = jax.vmap(twin)(carries, owners, new)
    credits = jnp.where(slots.worth > 0, slots.weight * lane.pool(extra), 0)
    return carries, (slots.birth * lane.size + slots.owner, credits)


def review(twins: Twins, lane: Lane, carry: list[Array], places: list[bool], now: Array) -> Twins:
    """Ends a twin once it has its run's `carry`, or once it is old and has the run's `places`."""
    owners = lane.share(twins.slots.owner)
    theirs = jax.vmap(lane.borrow, (None, 0))

    def differ(own: list[Array], runs: list[Array]) -> Array:
        leaves = ((x != y).reshape(len(owners), -1).any(1) for x, y in zip(own, runs, strict=True))
        return lane.pool(functools.reduce(jnp.logical_or, leaves, jnp.zeros(len(owners), bool)))

    strays = differ(chosen(twins.carries, places), theirs(chosen(carry, places), owners))
    slots = twins.slots._replace(idle=jnp.where(strays, 0, twins.slots.idle + 1))

    def compared() -> tuple[Array, Watch]:
        runs, births = theirs(carry, owners), jnp.where(slots.worth > 0, slots.birth, now)
        watch = watched(twins.watch, twins.carries, runs, lane.share(births), now)
        lives = differ(twins.carries, runs) & (strays | (now - slots.birth < watch.lifetime))
        return jnp.where(lives, slots.worth, 0), watch

    worth, watch = jax.lax.cond(now % _REVIEW == 0, compared, lambda: (slots.worth, twins.watch))
    return Twins(slots._replace(worth=worth), twins.carries, watch)
