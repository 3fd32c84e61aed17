"""A run as a start and a fixed number of ticks, each of which earns one number, its reward.

The rewards add up to the run's measures times their weights. In reverse mode the weights are the
cotangents, so a run and its twins have only one number to keep count of.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import PyTree, State
from dfpd_jax.core.records import either
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.spans import Span
from dfpd_jax.loop.stepping import closed_loop, ending, episode_key, prepared
from dfpd_jax.loop.summaries import Measures
from dfpd_jax.loop.visits import is_visits
from dfpd_jax.xla.operations import pick
from dfpd_jax.xla.tracing import Hoisted

type Carry = tuple[State, PyTree, Array]
"""The problem's state, the agent's memory, and whether the episode has ended."""

type Purse = tuple[Carry, Array]
"""A carry, and what its episode has earned so far, to be divided by the episode's length."""

type Given = tuple[list[Array], Measures]
"""The numbers, and the weights of the measures."""

type Earning = Callable[..., tuple[Purse, Array]]


class Ticks(NamedTuple):
    """A traced run. Both functions close over no tracer, and take the numbers first.

    Attributes:
        begin: From the numbers and a key, the first carry.
        tick: From the numbers, a key, the tick's number and a carry, the next carry and the terms.
        length: The number of ticks. An episode that ends early is idle for the rest of its own.
        steps: The number in an episode.
        span: What the measures span.
        averaged: The measures that an episode averages.
    """

    begin: Callable[[list[Array], Array], Carry]
    tick: Callable[[list[Array], Array, Array, Carry], tuple[Carry, PyTree]]
    length: int
    steps: int
    span: Span
    averaged: tuple[str, ...]


def trace_ticks(
    key: Array, problem: Environment, agent: Agent, span: Span, numbers: Hoisted
) -> Ticks:
    """A run in ticks. What it closes over is added to `numbers`."""
    steps, episodic = problem.steps, span.axis == "episode"

    def begin(key: Array) -> Carry:
        _, state = closed_loop(key, prepared(problem), agent)
        return state, agent.init(), jnp.bool_(False)

    def plain(key: Array, n: Array, carry: Carry) -> tuple[Carry, PyTree]:
        pair, happened = closed_loop(key, prepared(problem), agent)[0](carry[:2], n)
        return (*pair, carry[2]), happened.measures

    def by_episode(key: Array, n: Array, carry: Carry) -> tuple[Carry, PyTree]:
        world, t = prepared(problem), n % steps
        step, first = closed_loop(episode_key(key, n // steps), world, agent, restarts=False)
        state, live = either(t == 0, first, carry[0]), (t == 0) | ~carry[2]
        (following, memory), happened = step((state, carry[1]), t)
        done = ~live | happened.done
        # An idle tick repeats the last step, since a step from a terminal state may be invalid.
        carry = either(done, state, following), either(live, memory, carry[1]), done
        last = live & (done | (t == steps - 1))
        return carry, (happened.measures, live, ending(world, following, happened.done), last)

    tick, n = by_episode if episodic else plain, jnp.int32(0)
    # A Python number in the first carry takes on the type that a step gives it.
    carry = jax.eval_shape(lambda: tick(key, n, jax.tree.map(jnp.asarray, begin(key)))[0])

    def typed(key: Array) -> Carry:
        return jax.tree.map(lambda x, kind: jnp.asarray(x, kind.dtype), begin(key), carry)

    return Ticks(
        begin=numbers.hoist(typed, key),
        tick=numbers.hoist(tick, key, n, carry),
        length=steps * span.episodes,
        steps=steps,
        span=span,
        averaged=tuple(getattr(problem, "averaged", ())),
    )


def rewarded(ticks: Ticks, dtype: DTypeLike) -> tuple[Earning, Earning]:
    """`begin` and `tick` of what is `Given`. Each gives a `Purse` and a reward."""
    zero = jnp.zeros((), dtype)

    def begin(given: Given, key: Array) -> tuple[Purse, Array]:
        return (ticks.begin(given[0], key), zero), zero

    def tick(given: Given, key: Array, n: Array, carry: Purse) -> tuple[Purse, Array]:
        (numbers, weights), (inner, owed) = given, carry
        inner, terms = ticks.tick(numbers, key, n, inner)
        if ticks.span.axis is None:
            return (inner, owed), zero + _weighed(weights, terms, dtype) / ticks.length
        number = n if ticks.span.axis == "step" else n // ticks.steps
        weights = {name: pick(x, number) for name, x in weights.items()}
        if ticks.span.axis == "step":
            return (inner, owed), zero + _weighed(weights, terms, dtype)
        measures, live, final, last = terms
        shares = {name: x for name, x in measures.items() if name in ticks.averaged}
        sums = {name: x for name, x in measures.items() if name not in shares} | {"length": 1}
        owed += jnp.where(live, _weighed(weights, shares, dtype), 0)
        paid = owed / (n % ticks.steps + 1) + _weighed(weights, final, dtype)
        reward = jnp.where(live, _weighed(weights, sums, dtype), 0) + jnp.where(last, paid, 0)
        return (inner, jnp.where(last, 0, owed)), reward.astype(dtype)

    return begin, tick


def places(carry: Purse) -> PyTree:
    """For a carry of `rewarded`, true at the whole numbers that say where the world is."""
    (state, memory, _), _ = carry
    whole = jax.tree.map(lambda x: not jnp.issubdtype(x.dtype, jnp.inexact), state)
    return (whole, jax.tree.map(lambda _: False, memory), True), False


def _weighed(weights: Measures, measures: dict[str, PyTree], dtype: DTypeLike) -> Array:
    """An infinite measure counts as 0, as it does in a plan's exact gradient."""
    total = jnp.zeros((), dtype)
    for name, x in measures.items():
        if name not in weights:
            continue
        if is_visits(x):
            term = pick(weights[name].ravel(), x.places) * x.amount
        else:
            term = jax.tree.map(lambda w, x: w * jnp.where(jnp.isinf(x), 0, x), weights[name], x)
        total += sum(x.sum(dtype=dtype) for x in jax.tree.leaves(term))
    return total
