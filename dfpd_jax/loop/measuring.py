"""What one run adds to a score: its means, its steps or its episodes."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import PyTree
from dfpd_jax.core.checks import nan_unless
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.scores import check_names, free_of_nan
from dfpd_jax.loop.spans import Span
from dfpd_jax.loop.stepping import Carry, Transition, closed_loop, ending, episode_key, prepared
from dfpd_jax.loop.sums import add_up_until, alone, each_step, time_average
from dfpd_jax.loop.visits import Term
from dfpd_jax.xla.tracing import float_dtype

_START = np.uint32(1)

type _Path = Array | np.uint32
type _Outcome = tuple[Mapping[str, Term], Array]
"""Measures, and how often the agent failed."""


class Sample(NamedTuple):
    """What one run leaves.

    Attributes:
        measures: They are all NaN if it failed.
        memory: The agent's at the end.
        path: A number that two runs are likely to share only if they made the same choices.
    """

    measures: Mapping[str, Term]
    memory: PyTree
    path: _Path


class _Episode(NamedTuple):
    carry: Carry
    done: Array
    failed: Array
    path: _Path


def measure_run(key: Array, problem: Environment, agent: Agent, span: Span) -> Sample:
    """Runs an agent in a problem once."""
    if span.axis == "episode":
        (memory, path), (measures, failures) = _episodes(key, problem, agent, span.episodes)
    else:
        step, state = closed_loop(key, prepared(problem), agent)

        def measure(now: tuple[Carry, _Path], t: Array) -> tuple[tuple[Carry, _Path], _Outcome]:
            carry, happened = step(now[0], t)
            check_names(happened.measures)
            terms = happened.measures, ~jnp.asarray(happened.decision.converged)
            return (carry, _followed(now[1], happened)), terms

        collect = each_step if span.axis else time_average
        start: tuple[Carry, _Path] = (state, agent.init()), _START
        ((_, memory), path), (measures, failures) = collect(measure, start, problem.steps)
    return Sample(nan_unless(measures, (failures == 0).all() & free_of_nan(measures)), memory, path)


def _followed(path: _Path, happened: Transition) -> _Path:
    """A hash of the whole numbers in the steps so far."""
    parts = happened.decision.action, happened.decision.info, happened.next_state, happened.done
    for x in jax.tree.leaves(parts):
        if jnp.isdtype(jnp.result_type(x), ("integral", "bool")):
            path = path * np.uint32(16_777_619) + jnp.sum(x, dtype=jnp.uint32)
    return path


def _episodes(
    key: Array, problem: Environment, agent: Agent, episodes: int
) -> tuple[tuple[PyTree, _Path], _Outcome]:
    world, averaged = prepared(problem), getattr(problem, "averaged", ())

    def episode(kept: tuple[PyTree, _Path], number: Array) -> tuple[tuple[PyTree, _Path], _Outcome]:
        memory, path = kept
        step, state = closed_loop(episode_key(key, number), world, agent, restarts=False)

        def measure(now: _Episode, t: Array) -> tuple[_Episode, Mapping[str, Term]]:
            carry, happened = step(now.carry, t)
            failed = now.failed | ~jnp.asarray(happened.decision.converged, bool)
            done, path = jnp.asarray(happened.done, bool), _followed(now.path, happened)
            return _Episode(carry, done, failed, path), happened.measures

        start = _Episode((state, memory), done=jnp.bool_(False), failed=jnp.bool_(False), path=path)
        ((state, memory), done, failed, path), sums, length = add_up_until(
            lambda now: now.done, measure, start, problem.steps, averaged
        )
        last = alone(ending(world, state, done))
        check_names(last, ["length"])
        check_names(sums, ["length", *last])
        return (memory, path), (sums | last | {"length": length.astype(float_dtype(sums))}, failed)

    return jax.lax.scan(episode, (agent.init(), _START), jnp.arange(episodes, dtype=jnp.int32))
