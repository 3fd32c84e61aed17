"""What one run adds to a score: its means, its steps or its episodes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import nan_unless
from dfpd_jax.loop.protocols import Agent
from dfpd_jax.loop.scores import check_names, free_of_nan
from dfpd_jax.loop.spans import Span
from dfpd_jax.loop.stepping import Transition, closed_loop, ending, episode_key, prepared
from dfpd_jax.loop.sums import add_up_until, alone, each_step, time_average
from dfpd_jax.xla.tracing import float_dtype

_START = np.uint32(1)


class Sample(NamedTuple):
    """What one run leaves.

    Attributes:
        measures: They are all NaN if it failed.
        memory: The agent's at the end.
        path: A number that two runs are likely to share only if they made the same choices.
    """

    measures: dict[str, Any]
    memory: Any
    path: Array


def measure_run(key: Array, problem: Any, agent: Agent, span: Span) -> Sample:
    """Runs an agent in a problem once."""
    if span.axis == "episode":
        (memory, path), (measures, failures) = _episodes(key, problem, agent, span.episodes)
    else:
        step, state = closed_loop(key, prepared(problem), agent)

        def measure(carry: Any, t: Array) -> tuple[Any, Any]:
            pair, happened = step(carry[0], t)
            check_names(happened.measures)
            terms = happened.measures, ~jnp.asarray(happened.decision.converged)
            return (pair, _followed(carry[1], happened)), terms

        collect, start = each_step if span.axis else time_average, (state, agent.init())
        ((_, memory), path), (measures, failures) = collect(measure, (start, _START), problem.steps)
    return Sample(nan_unless(measures, (failures == 0).all() & free_of_nan(measures)), memory, path)


def _followed(path: Array, happened: Transition) -> Array:
    """A hash of the whole numbers in the steps so far."""
    parts = happened.decision.action, happened.decision.info, happened.next_state, happened.done
    for x in jax.tree.leaves(parts):
        if jnp.isdtype(jnp.result_type(x), ("integral", "bool")):
            path = path * np.uint32(16_777_619) + jnp.sum(x, dtype=jnp.uint32)
    return path


def _episodes(key: Array, problem: Any, agent: Agent, episodes: int) -> tuple[Any, Any]:
    world, averaged = prepared(problem), getattr(problem, "averaged", ())

    def episode(carry: Any, number: Array) -> tuple[Any, Any]:
        step, state = closed_loop(episode_key(key, number), world, agent, restarts=False)

        def measure(carry: Any, t: Array) -> tuple[Any, Any]:
            pair, happened = step(carry[0], t)
            failed = carry[2] | ~jnp.asarray(happened.decision.converged, bool)
            done, path = jnp.asarray(happened.done, bool), _followed(carry[3], happened)
            return (pair, done, failed, path), happened.measures

        start = (state, carry[0]), jnp.bool_(False), jnp.bool_(False), carry[1]
        ((state, memory), done, failed, path), sums, length = add_up_until(
            lambda carry: carry[1], measure, start, problem.steps, averaged
        )
        last = alone(ending(world, state, done))
        check_names(last, ["length"])
        check_names(sums, ["length", *last])
        return (memory, path), (sums | last | {"length": length.astype(float_dtype(sums))}, failed)

    return jax.lax.scan(episode, (agent.init(), _START), jnp.arange(episodes, dtype=jnp.int32))
