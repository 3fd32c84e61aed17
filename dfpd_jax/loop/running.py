"""Running an agent in a problem."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Action, PyTree, State, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import has_failed, nan_unless
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.records import map_values, record
from dfpd_jax.core.sampling import as_key
from dfpd_jax.loop.failures import first_fault
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.spans import Span
from dfpd_jax.loop.stepping import Carry, admit, closed_loop, prepared, probe, state_width
from dfpd_jax.loop.visits import is_visits
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.caching import jit_objects
from dfpd_jax.xla.tracing import hoist, not_differentiable


@record
class Run:
    """One trajectory of `T` steps.

    In a linear problem, states have a last axis `[X]` and actions `[U]`, and `rules` holds each
    action's `weight` `[T]`, `mean` `[T, U]`, `covariance` `[T, U, U]` and `free_action` `[T, U]`.

    Attributes:
        states: `[T + 1]`, the state in which each action is taken, and the last one.
        actions: `[T]`.
        next_states: `[T]`, where each action led. This is `states[1:]`, except where an episode
            ended and the run started again.
        done: `[T]`, true where an episode ended.
        rules: `[T, A]`, the distribution of each action.
        info: The agent's `decision.info`, with a first axis for time.
        measures: `[T]` each, the problem's scalar measures, such as "cost".
        memory: The agent's memory at the end.
        converged: False if traced input was invalid or the agent failed. Then real numbers are
            NaN and whole numbers are -1.
    """

    states: State
    actions: Action
    next_states: State
    done: Array
    rules: PyTree
    info: dict[str, PyTree]
    measures: dict[str, Array]
    memory: PyTree
    converged: Array

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The first steps."""
        steps, ended = len(self.done), int(np.asarray(self.done, bool).sum())
        episodes = f", in which {display.count(ended, 'episode')} ended" * bool(ended)
        yield f"Run: {display.count(steps, 'step')}{episodes}"
        fields = {
            "state": self.states,
            "action": self.actions,
            "done": self.done if ended else None,
        }
        columns = [
            (name + jax.tree_util.keystr(path), display.cells(x)[:steps])
            for name, tree in (*fields.items(), *self.measures.items(), *self.info.items())
            for path, x in jax.tree.leaves_with_path(tree)
        ]
        yield from display.table("step", range(steps), columns)


def simulate(key: Array, problem: Environment, agent: Agent | Table) -> Run:
    """Runs an agent in a problem once.

    A trajectory cannot be differentiated, since it is sampled. Differentiate `evaluate`.

    Args:
        key: A random key.
        problem: A problem from `problem`, or your own.
        agent: A plan, an adaptive agent, your own agent, a bare rule `[S, A]` or a bare feedback
            `[U, X]`.

    Returns:
        The trajectory: `[T + 1]` states, `[T]` actions, and the rules that they were drawn from.

    Raises:
        ValueError: If the agent does not fit the problem, or fails in a concrete call.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> run = dfpd.simulate(jax.random.key(0), problem, plan)
        >>> run.states.shape, run.actions.shape, run.info["pointer"].shape
        ((201,), (200,), (200,))
    """
    key, agent = as_key(key), admit(problem, agent)
    run = _simulate(key, problem, agent)
    if has_failed(run.converged):
        raise ValueError(f"The run is invalid. {first_fault(key, problem, agent, Span())}")
    return run


@jit_objects(probe)
def _simulate(key: Array, problem: Environment, agent: Agent) -> Run:
    run, numbers, shapes = hoist(lambda key: _trajectory(key, problem, agent), key)
    refusal = (
        "simulate cannot be differentiated: a sampled trajectory jumps as parameters move. "
        "Differentiate dfpd.evaluate, which gives the derivative of the expected score, or pass "
        "the agent and the problem through jax.lax.stop_gradient."
    )
    require_memory(
        bytes_of(shapes),
        f"A run of {problem.steps:,} steps",
        "Score it with dfpd.evaluate, which keeps only means.",
    )
    return not_differentiable(batched_well(run, state_width(problem, agent)), refusal)(numbers, key)


def _trajectory(key: Array, problem: Environment, agent: Agent) -> Run:
    step, state = closed_loop(key, prepared(problem), agent)
    first = state, agent.init()

    def record_step(carry: Carry, t: Array) -> tuple[Carry, dict[str, PyTree]]:
        carry, happened = step(carry, t)
        return carry, {
            "states": carry[0],
            "actions": happened.decision.action,
            "next_states": happened.next_state,
            "done": happened.done,
            "rules": happened.decision.rule,
            "info": happened.decision.info,
            "measures": {
                name: x
                for name, x in happened.measures.items()
                if not is_visits(x) and np.shape(x) == ()
            },
            "converged": happened.valid,
        }

    last, fields = jax.lax.scan(record_step, first, jnp.arange(problem.steps, dtype=jnp.int32))
    converged = fields.pop("converged").all()
    fields["memory"] = last[1]
    fields["states"] = jax.tree.map(
        lambda a, b: jnp.concatenate([jnp.asarray(a)[None], b]), first[0], fields["states"]
    )

    def mark(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.signedinteger):
            return jnp.where(converged, x, -1)
        return nan_unless(x, converged) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return Run(**map_values(mark, fields), converged=converged)
