"""Running an agent in a problem."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core import display
from dfpd_jax.core.batching import batched_well
from dfpd_jax.core.caching import jit_objects
from dfpd_jax.core.checks import check_count, raise_unless, spoil
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.records import map_values, record
from dfpd_jax.core.sampling import as_key, derive
from dfpd_jax.core.timing import check_durations
from dfpd_jax.core.tracing import hoist, not_differentiable
from dfpd_jax.loop.protocols import Agent, Decision, Environment, require_methods
from dfpd_jax.loop.scores import free_of_nan
from dfpd_jax.loop.visits import is_visits

FAILED = (
    "The run is invalid. Either the agent could not plan on its model, or a decision was not "
    "lawful: its rule must be a distribution that gives its action some probability. Calling the "
    "agent's init and act yourself shows which. A continuous state may also have overflowed."
)


@record
class Transition:
    """All that happens in one step."""

    decision: Decision
    next_state: Any
    done: Any
    measures: dict[str, Array]


@record
class Run:
    """One trajectory of `T` steps.

    Attributes:
        states: `[T + 1]`, the state in which each action is taken, and the last one.
        actions: `[T]`.
        next_states: `[T]`, where each action led. This is `states[1:]`, except where an episode
            ended and the run started again.
        done: `[T]`, true where an episode ended.
        rules: `[T, A]`, the distribution of each action.
        info: The agent's `decision.info`, with a first axis for time.
        measures: The problem's scalar measures at each step, such as "cost".
        memory: The agent's memory at the end.
        converged: False if traced input was invalid or the agent failed. Then real numbers are
            NaN and whole numbers are -1.
    """

    states: Any
    actions: Any
    next_states: Any
    done: Array
    rules: Any
    info: dict[str, Any]
    measures: dict[str, Array]
    memory: Any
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


def admit(problem: Any, agent: Any) -> Any:
    """Checks that `agent` can run in `problem`, and returns the agent to run."""
    require_methods("A problem", problem, "steps", "reset", "step", "measure")
    steps = check_count("problem.steps", problem.steps)
    if hasattr(problem, "admit"):
        agent = problem.admit(agent)
    require_methods("An agent", agent, "init", "act", "update")
    check_durations(steps, "problem's number of steps", agent=agent)
    return agent


def prepared(problem: Any) -> Any:
    """What runs in a problem's place."""
    return problem.prepare() if hasattr(problem, "prepare") else problem


def closed_loop(
    key: Array, world: Any, agent: Agent, *, restarts: bool = True
) -> tuple[Callable[..., Any], Any]:
    """The loop's `step((state, memory), t) -> ((state, memory), transition)`, and its first state.

    The agent and the world draw from separate keys, so different agents meet the same luck.
    """
    act_key, step_key, reset_key = (derive(key, stream) for stream in range(3))

    def step(carry: Any, t: Array) -> tuple[Any, Transition]:
        state, memory = carry
        decision, memory = agent.act(derive(act_key, t), memory, t, state)
        require_methods("The decision that act returns", decision, "action", "rule")
        decision = Decision(
            action=decision.action,
            rule=decision.rule,
            info=getattr(decision, "info", {}),
            converged=getattr(decision, "converged", True),
        )
        next_state, done = world.step(derive(step_key, t), t, state, decision.action)
        measures = world.measure(t, state, decision, next_state)
        memory = agent.update(memory, state, decision.action, next_state, done)
        state = next_state
        if restarts and done is not False:
            fresh = world.reset(derive(reset_key, t + 1))
            state = jax.tree.map(lambda a, b: jnp.where(done, a, b), fresh, next_state)
        happened = Transition(
            decision=decision, next_state=next_state, done=done, measures=measures
        )
        return (state, memory), happened

    return step, world.reset(derive(reset_key, 0))


def probe(key: Array, problem: Any, agent: Agent) -> tuple[Any, Hashable]:
    """One step at a time that is not known, which calls every method, and what is static."""
    step, state = closed_loop(key, prepared(problem), agent)
    t = jax.random.key_data(key)[0].astype(jnp.int32)
    return step((state, agent.init()), t), (problem.steps, getattr(problem, "axes", ()))


def state_width(problem: Any, agent: Agent) -> int:
    """About how many numbers a run keeps at work."""
    shapes = jax.eval_shape(lambda key: probe(key, problem, agent)[0], jax.random.key(0))
    # A step touches only one entry of a table of visits, so a large one counts for little more.
    leaves = jax.tree.leaves(shapes, is_visits)
    return sum(min(x.size, 1000) if is_visits(x) else x.size for x in leaves)


def simulate(key: Array, problem: Environment, agent: Agent | Any) -> Run:
    """Runs an agent in a problem once.

    A trajectory cannot be differentiated, since it is sampled. Differentiate `evaluate`.

    Args:
        key: A random key.
        problem: A problem from `problem`, or your own.
        agent: A plan, an adaptive agent, a bare rule or your own agent.

    Raises:
        ValueError: If the agent does not fit the problem, or fails in a concrete call.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> run = dfpd.simulate(jax.random.key(0), problem, plan)
        >>> run.states.shape, run.actions.shape, run.info["pointer"].shape
        ((201,), (200,), (200,))
    """
    run = _simulate(as_key(key), problem, admit(problem, agent))
    raise_unless(run.converged, FAILED)
    return run


@jit_objects(probe)
def _simulate(key: Array, problem: Any, agent: Agent) -> Run:
    run, numbers, jaxpr = hoist(lambda key: _trajectory(key, problem, agent), key)
    refusal = (
        "simulate cannot be differentiated: a sampled trajectory jumps as parameters move. "
        "Differentiate dfpd.evaluate, which gives the derivative of the expected score, or pass "
        "the agent and the problem through jax.lax.stop_gradient."
    )
    require_memory(
        bytes_of([x.aval for x in jaxpr.outvars]),
        f"A run of {problem.steps:,} steps",
        "Score it with dfpd.evaluate, which keeps only means.",
    )
    return not_differentiable(batched_well(run, state_width(problem, agent)), refusal)(numbers, key)


def _trajectory(key: Array, problem: Any, agent: Agent) -> Run:
    step, state = closed_loop(key, prepared(problem), agent)
    first = state, agent.init()

    def record_step(carry: Any, t: Array) -> tuple[Any, Any]:
        carry, happened = step(carry, t)
        valid = happened.decision.converged & free_of_nan(happened.measures)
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
            "converged": valid,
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
        return spoil(x, converged) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return Run(**map_values(mark, fields), converged=converged)
