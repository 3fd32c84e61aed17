"""An adaptive agent that tunes its own weight as it runs, from its own data alone.

At each step it draws models from its posterior, and asks how the plan for its posterior mean would
fare on them. It then moves the weight's logit down the exact gradient of that cost.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dfpd_jax.aliases import Flag, Index, Numeric, Table
from dfpd_jax.core.checks import Checks, check_constant, check_count, check_shape, nan_unless
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import as_numbers, cast, record, static
from dfpd_jax.core.sampling import as_key, derive
from dfpd_jax.core.varying import at_time
from dfpd_jax.loop.adaptive import AdaptiveAgent, Memory
from dfpd_jax.loop.mixing import sample_of
from dfpd_jax.loop.protocols import Decision, ProblemSize, require_methods
from dfpd_jax.tabular.dynamics import build_world
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.risk import with_measure
from dfpd_jax.tabular.solving import design
from dfpd_jax.tabular.transitions import Transitions
from dfpd_jax.xla.operations import one_hot

# The weight keeps about 0.001 away from its bounds, from where its logit could not come back.
_REACH = 7.0
# Without `eps_root`, a slope of exactly 0 would give the step a NaN derivative.
_SCALING = optax.scale_by_adam(b1=0.9, b2=0.99, eps_root=1e-24)


@record
class TuningMemory:
    """What a self-tuning agent carries from step to step.

    Attributes:
        adaptive: The adaptive agent's memory.
        logit: The logit of the present weight.
        moments: Adam's averages of the gradient.
    """

    adaptive: Memory
    logit: Array
    moments: optax.OptState

    @property
    def weight(self) -> Array:
        """The present weight."""
        return jax.nn.sigmoid(self.logit)


@record
class SelfTuningAgent:
    """Build it with `self_tuning`, which describes the fields."""

    agent: AdaptiveAgent
    rate: Table
    draws: int = static()
    lookahead: int = static()

    @property
    def size(self) -> ProblemSize | None:
        """The numbers of states and actions, or None if they are not known."""
        return self.agent.size

    @property
    def state_names(self) -> tuple[str, ...] | None:
        """The agent's names for the states, or None."""
        return self.agent.state_names

    @property
    def action_names(self) -> tuple[str, ...] | None:
        """The agent's names for the actions, or None."""
        return self.agent.action_names

    @property
    def takes_loss(self) -> bool:
        """Whether `update` needs the realised loss."""
        return self.agent.takes_loss

    def init(self) -> TuningMemory:
        """The memory before any data."""
        checks, memory = Checks(traced=True), self.agent.init()
        checks.non_negative("rate", self.rate)
        weight = jnp.asarray(self.agent.weight, memory.value.dtype)
        logit = nan_unless(
            jnp.clip(jax.scipy.special.logit(weight), -_REACH, _REACH), checks.passed
        )
        return TuningMemory(adaptive=memory, logit=logit, moments=_SCALING.init(logit))

    def act(
        self, key: Array, memory: TuningMemory, t: Index, state: Index
    ) -> tuple[Decision, TuningMemory]:
        """Acts with the present weight, given in `decision.info["weight"]`, and then tunes it."""
        key, learner = as_key(key), self.agent.learner
        agent = dataclasses.replace(self.agent, weight=memory.weight)
        options, given, adaptive = agent.read_settings(memory.adaptive, t, state)
        if "weight" in given:
            raise ValueError("A self-tuning agent sets its own weight, so settings cannot.")
        _require_a_weight(options)
        decision, adaptive = agent.decide(key, options, given, adaptive, t, state)
        belief = adaptive.belief
        keys = jax.random.split(derive(key, 2), self.draws)
        draws = jax.vmap(lambda key: sample_of(learner, key, belief))(keys)
        ideal = at_time(agent.ideal_with(agent.mean_loss(adaptive.losses)), t)
        model = learner.model(belief)
        options = with_measure(options, model, memory.logit.dtype)
        slope = _slope(memory.logit, model, draws, ideal, options, state, self.lookahead)
        change, moments = _SCALING.update(slope, memory.moments)
        logit = jnp.clip(memory.logit - self.rate * change, -_REACH, _REACH).astype(slope.dtype)
        decision = dataclasses.replace(decision, info=decision.info | {"weight": memory.weight})
        return decision, TuningMemory(adaptive=adaptive, logit=logit, moments=moments)

    def update(
        self,
        memory: TuningMemory,
        state: Index,
        action: Index,
        next_state: Index,
        done: Flag,
        loss: Numeric | None = None,
    ) -> TuningMemory:
        """Learns from one transition."""
        adaptive = self.agent.update(memory.adaptive, state, action, next_state, done, loss)
        return dataclasses.replace(memory, adaptive=adaptive)

    def end_episode(self, memory: TuningMemory) -> TuningMemory:
        """The memory after an episode has been cut short."""
        return dataclasses.replace(memory, adaptive=self.agent.end_episode(memory.adaptive))


def _require_a_weight(options: Options) -> None:
    if options.model_weight is not None and options.rule_weight is not None:
        raise ValueError(
            "With both model_weight and rule_weight given, there is no weight to tune."
        )


@jax.jit(static_argnums=6)
def _slope(
    logit: Array,
    model: Transitions,
    draws: Transitions,
    ideal: Ideal,
    options: Options,
    state: Array,
    steps: int,
) -> Array:
    """The derivative of the mean cost, over `draws`, of the rule that is designed on `model`."""
    model, draws, ideal, options = cast((model, draws, ideal, options), logit.dtype)
    start = one_hot(state, model.shape[0]).astype(logit.dtype)

    def cost(logit: Array) -> Array:
        plan = design(model, ideal, dataclasses.replace(options, weight=jax.nn.sigmoid(logit)))
        rule = plan.rule_at(0)

        def score(truth: Transitions) -> Array:
            world = build_world(truth, ideal, start, steps, True)
            return world.expectation(lambda _: rule, varies=False)["cost"]

        return jax.vmap(score)(draws).mean() / options.temperature  # Adam's epsilon has no units.

    return (jax.jacfwd if logit.ndim == 0 else jax.grad)(cost)(logit)


def self_tuning(
    agent: AdaptiveAgent, *, rate: Table = 0.05, draws: int = 2, lookahead: int = 10
) -> SelfTuningAgent:
    """Makes an adaptive agent tune its own weight while it acts, starting from the one it has.

    Args:
        agent: A tabular adaptive agent, whose learner can `sample` and whose weight is a scalar or
            `[S]`. Its `settings` may give anything but the weight.
        rate: A scalar, about how far the weight's logit may move in one step.
        draws: The number of models drawn from the posterior at each step.
        lookahead: The number of steps, from the present state, over which a plan is scored.

    Returns:
        An agent, whose runs record the weight at each step in `run.info["weight"]`.

    Raises:
        ValueError: If the agent is not of that kind, or a setting is wrong.

    Example:
        >>> problem = dfpd.examples.switching()
        >>> agent = dfpd.adaptive_agent(problem.ideal, dfpd.dirichlet(forgetting=0.9), weight=0.2)
        >>> run = dfpd.simulate(jax.random.key(0), problem, dfpd.self_tuning(agent))
        >>> weights = run.info["weight"]
        >>> print(f"{weights[0]:.1f}", bool(weights[-1] > 0.5))
        0.2 True
    """
    if not isinstance(agent, AdaptiveAgent) or not isinstance(agent.ideal, Ideal):
        raise ValueError(
            f"agent must come from dfpd.adaptive_agent(), but got a {type(agent).__name__}."
        )
    require_methods("A self-tuning agent's learner", agent.learner, "sample")
    check_constant("A self-tuning agent's weight", agent.weight)
    if callable(agent.weight):
        raise ValueError("A self-tuning agent's weight must start from a number, not a function.")
    _require_a_weight(agent)
    rate = as_numbers("rate", rate)
    check_shape("rate", rate, (), meaning="a scalar")
    Checks().non_negative("rate", rate)
    draws, lookahead = check_count("draws", draws), check_count("lookahead", lookahead)
    return SelfTuningAgent(agent=agent, rate=rate, draws=draws, lookahead=lookahead)
