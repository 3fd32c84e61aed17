"""What one run adds to a score: its means, its steps or its episodes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.checks import spoil
from dfpd_jax.core.records import float_dtype
from dfpd_jax.loop.protocols import Agent
from dfpd_jax.loop.scores import check_names, free_of_nan
from dfpd_jax.loop.spans import Span
from dfpd_jax.loop.stepping import closed_loop, ending, episode_key, prepared
from dfpd_jax.loop.sums import add_up_until, alone, each_step, time_average


def measure_run(key: Array, problem: Any, agent: Agent, span: Span) -> tuple[dict[str, Any], Any]:
    """One run's measures, which are all NaN if it fails, and the agent's last memory."""
    if span.axis == "episode":
        memory, (measures, failures) = _episodes(key, problem, agent, span.episodes)
    else:
        step, state = closed_loop(key, prepared(problem), agent)

        def measure(carry: Any, t: Array) -> tuple[Any, Any]:
            carry, happened = step(carry, t)
            check_names(happened.measures)
            return carry, (happened.measures, ~jnp.asarray(happened.decision.converged))

        collect = each_step if span.axis else time_average
        (_, memory), (measures, failures) = collect(measure, (state, agent.init()), problem.steps)
    return spoil(measures, (failures == 0).all() & free_of_nan(measures)), memory


def _episodes(key: Array, problem: Any, agent: Agent, episodes: int) -> tuple[Any, Any]:
    world, averaged = prepared(problem), getattr(problem, "averaged", ())

    def episode(memory: Any, number: Array) -> tuple[Any, Any]:
        step, state = closed_loop(episode_key(key, number), world, agent, restarts=False)

        def measure(carry: Any, t: Array) -> tuple[Any, Any]:
            pair, happened = step(carry[0], t)
            failed = carry[2] | ~jnp.asarray(happened.decision.converged, bool)
            return (pair, jnp.asarray(happened.done, bool), failed), happened.measures

        start = (state, memory), jnp.bool_(False), jnp.bool_(False)
        ((state, memory), done, failed), sums, length = add_up_until(
            lambda carry: carry[1], measure, start, problem.steps, averaged
        )
        last = alone(ending(world, state, done))
        check_names(last, ["length"])
        check_names(sums, ["length", *last])
        return memory, (sums | last | {"length": length.astype(float_dtype(sums))}, failed)

    return jax.lax.scan(episode, agent.init(), jnp.arange(episodes, dtype=jnp.int32))
