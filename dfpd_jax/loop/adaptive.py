"""The certainty-equivalent adaptive agent: plan on the learner's model, act, learn."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.checks import Checks, spoil
from dfpd_jax.core.options import Options, option_fields
from dfpd_jax.core.records import as_numbers, detached, record
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.timing import at_time, common_duration, durations
from dfpd_jax.loop.mixing import departure_of
from dfpd_jax.loop.protocols import Decision, Learner, require_methods


@record
class Memory:
    """What an adaptive agent carries from step to step.

    Attributes:
        belief: The learner's belief.
        value: The last plan's values, from which the next plan starts.
        t: The present step if the learner varies with time, and otherwise None.
    """

    belief: Any
    value: Any
    t: Array | None = None


@record
class AdaptiveAgent(Options):
    """An ideal joined to a learner. Build it with `adaptive_agent`.

    The ideal supplies the planner for its family of models, so this one agent serves them all.
    """

    ideal: Any
    learner: Learner

    @property
    def size(self) -> Any:
        """The size of the problems that the agent fits, or None if that is not known."""
        return self.ideal.size or getattr(self.learner, "size", None)

    @property
    def state_names(self) -> Any:
        """The ideal's names for the states, or None."""
        return getattr(self.ideal, "state_names", None)

    @property
    def action_names(self) -> Any:
        """The ideal's names for the actions, or None."""
        return getattr(self.ideal, "action_names", None)

    def options(self, belief: Any) -> Options:
        """The options to plan with. A weight that is a function gets its value for `belief`."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        if callable(self.weight):
            checks, weight = Checks(traced=True), as_numbers("weight(belief)", self.weight(belief))
            checks.unit("weight(belief)", weight)
            fields["weight"] = spoil(weight, checks.passed)
        return Options(**fields)

    def init(self) -> Memory:
        """The memory before any data."""
        belief = self.learner.init(self.ideal)
        planner = self.ideal.planner(self.options(belief))
        clock = jnp.int32(0) if durations(learner=self.learner) else None
        return Memory(belief=belief, value=planner.init(self.learner.model(belief)), t=clock)

    def act(self, key: Array, memory: Memory, t: Any, state: Any) -> tuple[Decision, Memory]:
        """Plans on the learner's model, and draws the action for step `t`."""
        model = self.learner.model(memory.belief)
        planner = self.ideal.planner(self.options(memory.belief))
        departure = departure_of(self.learner, memory.belief, state)
        extras = {} if departure is None else {"departure": departure}
        decision, value = planner.decide(as_key(key), memory.value, model, t, state, **extras)
        clock = None if memory.t is None else jnp.asarray(t, jnp.int32)
        return decision, Memory(belief=memory.belief, value=value, t=clock)

    def update(self, memory: Memory, state: Any, action: Any, next_state: Any, done: Any) -> Memory:
        """Learns from one transition, whether or not it ended an episode."""
        learner = self.learner if memory.t is None else at_time(self.learner, memory.t)
        belief = learner.update(memory.belief, state, action, next_state)
        clock = None if memory.t is None else memory.t + 1
        return Memory(belief=belief, value=memory.value, t=clock)


def adaptive_agent(
    ideal: Any,
    learner: Learner,
    *,
    weight: Any = 1.0,
    model_weight: Any = None,
    rule_weight: Any = None,
    horizon: int | None = None,
    pointer: str | None = None,
    temperature: Any = 1.0,
    gamma: Any = 1.0,
    ties: str = "soft",
    tolerance: Any = 1e-6,
) -> AdaptiveAgent:
    """Builds an agent that replans at every step, as if its learner's model were true.

    The options are those of `solve`. Without a `horizon` the agent finds the stationary rule for
    the present weight and ideal. With one it looks that many steps ahead, and anything `varying`
    keeps its last value beyond the end of the run. `weight` may also be a function of the learner's
    belief, such as `lambda belief: belief.forgetting` for a `mixture`.

    Each plan is solved until its residual is `tolerance` times the size of a step's costs.

    With a linear ideal they are those of `linear.solve`, so the default `pointer` is "fixed".

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> problem = dfpd.examples.switching()
        >>> agent = dfpd.adaptive_agent(problem.ideal, dfpd.dirichlet(forgetting=0.9), weight=0.4)
        >>> memory = agent.init()
        >>> decision, memory = agent.act(jax.random.key(0), memory, 0, 0)
        >>> memory = agent.update(memory, 0, decision.action, 2, False)
        >>> print(f"{memory.belief.evidence.sum():.1f}")
        0.9
    """
    if not hasattr(ideal, "planner"):
        raise ValueError(f"ideal must come from dfpd.ideal(), but got a {type(ideal).__name__}.")
    require_methods("A learner", learner, "init", "update", "model")
    numbers = {
        "weight": 1.0 if callable(weight) else weight,
        "model_weight": model_weight,
        "rule_weight": rule_weight,
        "temperature": temperature,
        "gamma": gamma,
        "tolerance": tolerance,
    }
    if hasattr(ideal, "matched"):
        ideal, numbers = ideal.matched(learner, numbers)
    if pointer is None:
        pointer = getattr(ideal, "default_pointer", "optimal")
    options = option_fields(pointer=pointer, ties=ties, horizon=horizon, **numbers)
    agent = AdaptiveAgent(ideal=ideal, learner=learner, **detached(options))
    common_duration(agent=agent)
    ideal.planner(agent.options(None)).check(Checks(), agent.size)
    if hasattr(learner, "check"):
        learner.check(Checks(), agent.size)
    return dataclasses.replace(agent, weight=weight) if callable(weight) else agent
