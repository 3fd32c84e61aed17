"""One step of an agent in a problem, and the random numbers that it draws."""

from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Action, Flag, Index, PyTree, State, Table
from dfpd_jax.core.checks import check_count
from dfpd_jax.core.records import either, record
from dfpd_jax.core.sampling import derive
from dfpd_jax.core.varying import check_durations
from dfpd_jax.loop.protocols import Agent, Decision, Environment, require_methods, takes_loss
from dfpd_jax.loop.scores import free_of_nan
from dfpd_jax.loop.visits import Term, is_visits
from dfpd_jax.xla.choices import drawn

# The independent streams of a run's key.
ACTING, MOVING, STARTING, FORKING, EPISODES = range(5)

type Carry = tuple[State, PyTree]
"""The state to act in, and the agent's memory."""


@record
class Transition:
    """All that happens in one step."""

    decision: Decision
    next_state: State
    done: Flag
    measures: Mapping[str, Term]

    @property
    def valid(self) -> Array:
        """Whether the agent succeeded, and no measure is NaN."""
        return free_of_nan(self.measures) & self.decision.converged


def admit(problem: Environment, agent: Agent | Table) -> Agent:
    """Checks that `agent` can run in `problem`, and returns the agent to run."""
    require_methods("A problem", problem, "steps", "reset", "step", "measure")
    steps = check_count("problem.steps", problem.steps)
    if hasattr(problem, "admit"):
        agent = problem.admit(agent)
    require_methods("An agent", agent, "init", "act", "update")
    check_durations(steps, "problem's number of steps", agent=agent)
    return agent


def prepared(problem: Environment) -> Environment:
    """What runs in a problem's place."""
    return problem.prepare() if hasattr(problem, "prepare") else problem


def closed_loop(
    key: Array, world: Environment, agent: Agent, *, restarts: bool = True
) -> tuple[Callable[[Carry, Array], tuple[Carry, Transition]], State]:
    """The loop's `step(carry, t)`, and its first state.

    The agent and the world draw from separate keys, so different agents meet the same luck.
    """
    act_key, step_key, reset_key = (derive(key, stream) for stream in (ACTING, MOVING, STARTING))

    def step(carry: Carry, t: Array) -> tuple[Carry, Transition]:
        state, memory = carry
        decision, memory = agent.act(derive(act_key, t), memory, t, state)
        require_methods("The decision that act returns", decision, "action", "rule")
        decision = Decision(
            action=_marked(decision.action, decision.rule),
            rule=decision.rule,
            info=getattr(decision, "info", {}),
            converged=getattr(decision, "converged", True),
        )
        next_state, done = world.step(derive(step_key, t), t, state, decision.action)
        measures = world.measure(t, state, decision, next_state)
        transition = state, decision.action, next_state
        told = {"loss": _loss(world, measures, t, *transition)} if takes_loss(agent) else {}
        memory = agent.update(memory, *transition, done, **told)
        state = next_state
        if restarts and done is not False:
            fresh = world.reset(derive(reset_key, t + 1))
            state = either(done, fresh, next_state)
        happened = Transition(
            decision=decision, next_state=next_state, done=done, measures=measures
        )
        return (state, memory), happened

    return step, world.reset(derive(reset_key, 0))


def _loss(world: Environment, measures: Mapping[str, Term], t: Index, *transition: PyTree) -> Term:
    if hasattr(world, "loss"):
        return world.loss(t, *transition)
    if "cost" not in measures:
        raise ValueError(
            "The agent asks for the realised loss, so the problem needs a method loss(t, state, "
            'action, next_state) or a measure called "cost".'
        )
    return measures["cost"]


def _marked(action: Action, rule: PyTree) -> Action:
    """The action, marked as drawn from the rule if that is a list of probabilities."""
    if not isinstance(action, Array) or not isinstance(rule, Array):
        return action
    fits = action.ndim == 0 and action.dtype.kind in "biu" and rule.ndim == 1
    return drawn(action, rule, whole=True) if fits else action


def probe(
    key: Array, problem: Environment, agent: Agent
) -> tuple[tuple[Carry, Transition], Hashable]:
    """One step at a time that is not known, which calls every method, and what is static."""
    step, state = closed_loop(key, prepared(problem), agent)
    t = jax.random.key_data(key)[0].astype(jnp.int32)
    # Later steps meet other values, so the trace must not take the first ones for constants.
    carry = jax.lax.optimization_barrier((state, agent.init()))
    return step(carry, t), (problem.steps, getattr(problem, "axes", ()))


def state_width(problem: Environment, agent: Agent) -> int:
    """About how many numbers a run keeps at work."""
    shapes = jax.eval_shape(lambda key: probe(key, problem, agent)[0], jax.random.key(0))
    # A step touches only one entry of a table of visits, so a large one counts for little more.
    leaves = jax.tree.leaves(shapes, is_visits)
    return sum(min(x.size, 1000) if is_visits(x) else x.size for x in leaves)


def run_keys(key: Array, numbers: Array) -> Array:
    """The keys of the runs with these `numbers`, which a score and its gradient must share."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def episode_key(key: Array, episode: Index) -> Array:
    """The luck of one episode, whatever came before it. The first has that of a plain run."""
    own = derive(derive(key, EPISODES), episode)
    return jax.lax.select(jnp.asarray(episode == 0), key, own)


def ending(world: Environment, state: State, done: Flag) -> dict[str, Term]:
    """The measures of the state in which an episode ends."""
    return world.ending(state, done) if hasattr(world, "ending") else {}
