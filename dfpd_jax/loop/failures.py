"""Why a run failed.

Compiled code can only mark a failure with NaN. So a failed run is taken again as far as its first
bad step, and that step is looked at with concrete numbers.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Action, PyTree, State, Table
from dfpd_jax.core import display
from dfpd_jax.core.sampling import derive
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.scores import free_of_nan
from dfpd_jax.loop.spans import Span
from dfpd_jax.loop.stepping import (
    ACTING,
    Carry,
    Transition,
    closed_loop,
    ending,
    episode_key,
    prepared,
)
from dfpd_jax.loop.visits import Term

# Wider than a table's slack, since a gradient moves the entries of a user's rule by up to 5%.
RULE_SLACK = 0.06


class _Step(NamedTuple):
    t: Array
    before: Carry
    after: Carry
    happened: Transition


def decision_fault(action: Action, rule: Table, actions: int) -> str | None:
    """What is unlawful in a concrete choice among a number of `actions`, or None."""
    action, rule = np.asarray(action), np.asarray(rule)
    if action.shape or action.dtype.kind not in "iu":
        return f"its action must be one whole number, but is {action}"
    if rule.shape != (actions,):
        return f"its rule has shape {rule.shape}, but there are {actions} actions"
    if not (rule >= 0).all():
        return f"its rule has the entry {rule[~(rule >= 0)][0]:g}, which is no probability"
    if abs(rule.sum() - 1) > RULE_SLACK:
        return f"its rule sums to {rule.sum():g}, not to 1"
    if not 0 <= action < actions:
        return f"its action is {action}, but must lie between 0 and {actions - 1}"
    return None if rule[action] > 0 else f"its rule gives its action, {action}, no probability"


def first_fault(key: Array, problem: Environment, agent: Agent, span: Span) -> str | None:
    """Where and why the run with this `key` fails, or None if none of its steps does.

    Raises:
        ValueError: If the problem or the agent finds that its own settings are invalid.
    """
    episodic = span.axis == "episode"

    @jax.jit
    def until_failure(key: Array, memory: PyTree) -> tuple[_Step, Mapping[str, Term]]:
        world = prepared(problem)
        step, state = closed_loop(key, world, agent, restarts=not episodic)

        def take(t: Array, before: Carry) -> _Step:
            return _Step(t, before, *step(before, t))

        def going(last: _Step) -> Array:
            t, _, _, happened = last
            return (t + 1 < problem.steps) & happened.valid & ~jnp.asarray(episodic & happened.done)

        first = take(jnp.int32(0), (state, memory))
        last = jax.lax.while_loop(going, lambda last: take(last.t + 1, last.after), first)
        return last, ending(world, last.after[0], last.happened.done) if episodic else {}

    memory = agent.init()
    for episode in range(span.episodes):
        own = episode_key(key, episode)
        last, final = until_failure(own, memory)
        if not (last.happened.valid and free_of_nan(final)):
            cause = _cause(derive(derive(own, ACTING), last.t), problem, agent, last, final)
            place = f"step {int(last.t):,}" + f" of episode {episode:,}" * episodic
            return f"At {place}, in state {_named(problem, last.before[0])}, {cause}"
        _, memory = last.after
    return None


def _cause(
    key: Array, problem: Environment, agent: Agent, last: _Step, final: Mapping[str, Term]
) -> str:
    t, (state, memory), _, happened = last
    decision = happened.decision
    unlawful = problem.diagnose(decision) if hasattr(problem, "diagnose") else None
    if not _is_finite(state):
        return "the state is no longer finite, as happens when a loop is unstable."
    if not decision.converged:
        if not np.all(getattr(agent, "converged", True)):
            return "the plan has no rule, since it did not converge."
        try:
            agent.act(key, memory, t, state)
        except ValueError as error:
            return f"the agent could not plan. {error}"
        return "the agent's decision is marked as not converged."
    if unlawful:
        return f"the decision was not lawful: {unlawful}."
    if not _is_finite(decision.action):
        return f"the action is {_shown(decision.action)}."
    if not _is_finite(happened.next_state):
        return f"the next state is {_shown(happened.next_state)}."
    name = next(name for name, x in {**happened.measures, **final}.items() if not free_of_nan(x))
    return f"the measure {name!r} is NaN."


def _is_finite(tree: PyTree) -> bool:
    numbers = (x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact))
    return all(np.isfinite(x).all() for x in numbers)


def _shown(tree: PyTree) -> str:
    return ", ".join(map(display.entries, jax.tree.leaves(tree)))


def _named(problem: Environment, state: State) -> str:
    names = getattr(problem, "state_names", None)
    numbered = isinstance(state, Array) and not state.shape and state.dtype.kind == "i"
    return repr(names[int(state)]) if names and numbered else _shown(state)
