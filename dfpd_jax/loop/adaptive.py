"""The adaptive agent: plan on the learner's model, act, learn."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Action, Belief, Flag, Index, Numeric, Shape, State, Table
from dfpd_jax.core.checks import Checks, nan_unless
from dfpd_jax.core.options import NUMBERS, Options, Risk, option_fields
from dfpd_jax.core.records import axis_labels, cast, detached, record, static
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.varying import at_time, common_duration, durations
from dfpd_jax.loop.exploring import Explorer, Guess, LossLearner, exploring_fields
from dfpd_jax.loop.mixing import departure_of, with_forgetting
from dfpd_jax.loop.protocols import Decision, Ideal, Learner, ProblemSize, require_methods
from dfpd_jax.loop.settings import Lesson, Settings, checked, held, read


@record
class Memory:
    """What an adaptive agent carries from step to step.

    Attributes:
        belief: The learner's belief.
        value: The last plan's values, `[S]`, or their curvature, `[X, X]`. The next starts there.
        t: The present step if the learner varies with time, and otherwise None.
        last: The last transition if the agent has `settings`, and otherwise None. If they give a
            forgetting factor, `act` works out `belief` again from this.
        losses: The loss learner's belief, or None.
        guess: The present draw from the posterior, or None if the agent draws none.
    """

    belief: Belief
    value: Array
    t: Array | None = None
    last: Lesson | None = None
    losses: Belief = None
    guess: Guess | None = None


@record
class AdaptiveAgent(Options, Explorer):
    """An ideal joined to a learner. Build it with `adaptive_agent`.

    The ideal supplies the planner for its family of models, so this one agent serves them all.
    `reordered` says that the ideal's tables were put in the learner's order.
    """

    settings: Settings | None = None
    reordered: bool = static(default=False)

    @property
    def size(self) -> ProblemSize | None:
        """The size of the problems that the agent fits, or None if that is not known."""
        return self.ideal.size or getattr(self.learner, "size", None)

    @property
    def state_names(self) -> tuple[str, ...] | None:
        """The ideal's names for the states, or None."""
        return getattr(self.ideal, "state_names", None)

    @property
    def action_names(self) -> tuple[str, ...] | None:
        """The ideal's names for the actions, or None."""
        return getattr(self.ideal, "action_names", None)

    def init(self) -> Memory:
        """The memory before any data."""
        belief = self.learner.init(self.ideal)
        options = self.with_numbers({"weight": 1.0} if callable(self.weight) else {})
        model = self.learner.model(belief)
        losses, guess, valid = self.first_guess(model)
        value = self.ideal.planner(options).init(model)
        value = value if valid is True else nan_unless(value, valid)
        clock, last = jnp.int32(0) if durations(learner=self.learner) else None, None
        if self.settings is not None:
            state, action = self.ideal.blank_step(value.dtype)
            blank = state, action, state
            last = Lesson(belief=belief, transition=blank, t=clock, happened=jnp.array(False))
        return Memory(belief=belief, value=value, t=clock, last=last, losses=losses, guess=guess)

    def act(self, key: Array, memory: Memory, t: Index, state: State) -> tuple[Decision, Memory]:
        """Plans on the learner's model, and draws the action for step `t`."""
        return self.decide(key, *self.read_settings(memory, t, state), t, state)

    def read_settings(
        self, memory: Memory, t: Index, state: State
    ) -> tuple[Options, dict[str, Table], Memory]:
        """This step's options, what `settings` gave, and the memory to plan from.

        Its values are NaN if a traced setting is invalid.
        """
        checks, given, belief = Checks(traced=True), {}, memory.belief
        if (last := memory.last) is not None and self.settings is not None:
            learner = self._learner_at(last.t)
            given = read(self.settings, last.view(learner, t, state, memory.value.dtype))
            given = self._checked(checks, given, belief, "settings(view)[{!r}]")
            if "forgetting" in given:
                belief = last.learnt_by(with_forgetting(learner, given["forgetting"]))
        numbers = {name: x for name, x in given.items() if name in NUMBERS}
        if callable(self.weight) and "weight" not in given:
            numbers |= self._checked(checks, {"weight": self.weight(belief)}, belief, "{}(belief)")
        options = self.with_numbers(numbers)
        if numbers:
            self.ideal.planner(options).check(Checks(), self.size)
        value = memory.value if checks.passed is True else nan_unless(memory.value, checks.passed)
        return options, given, dataclasses.replace(memory, belief=belief, value=value)

    def decide(
        self,
        key: Array,
        options: Options,
        given: dict[str, Table],
        memory: Memory,
        t: Index,
        state: State,
    ) -> tuple[Decision, Memory]:
        """The rest of `act`, from what `read_settings` returns."""
        key, belief, losses, guess = as_key(key), memory.belief, memory.losses, memory.guess
        if guess is None:
            model, loss = self.learner.model(belief), self.mean_loss(losses)
            departure = departure_of(self.learner, belief, state)
        else:
            guess = self.next_guess(key, guess, belief, losses, t)
            model, loss, departure = guess.model, guess.loss, None
        if (curiosity := given.get("curiosity", self.curiosity)) is not None:
            bonus = options.temperature * curiosity * self.information_gain(belief, losses)
            loss = -bonus if loss is None else loss - bonus
        extras = {} if departure is None else {"departure": departure}
        planner = self.ideal_with(loss).planner(options)
        decision, value = planner.decide(key, memory.value, model, t, state, **extras)
        decision = dataclasses.replace(decision, info=decision.info | cast(given, value.dtype))
        clock = None if memory.t is None else jnp.asarray(t, jnp.int32)
        # No plan depends on where its search starts, and the derivative of a start can overflow.
        value = jax.lax.stop_gradient(value)
        return decision, dataclasses.replace(memory, value=value, t=clock, guess=guess)

    def update(
        self,
        memory: Memory,
        state: State,
        action: Action,
        next_state: State,
        done: Flag,
        loss: Numeric | None = None,
    ) -> Memory:
        """Learns from one transition, whether or not it ended an episode."""
        belief = self._learner_at(memory.t).update(memory.belief, state, action, next_state)
        losses = self.learn_loss(memory.losses, state, action, loss)
        if (last := memory.last) is not None:
            pairs = zip((state, action, next_state), last.transition, strict=True)
            state, action, next_state = (jnp.array(x, blank.dtype) for x, blank in pairs)
            kept = state, action, next_state
            last = Lesson(
                belief=memory.belief, transition=kept, t=memory.t, happened=jnp.array(True)
            )
        clock = None if memory.t is None else memory.t + 1
        guess = self.aged(memory.guess, done)
        return dataclasses.replace(
            memory, belief=belief, t=clock, last=last, losses=losses, guess=guess
        )

    def end_episode(self, memory: Memory) -> Memory:
        """The memory after an episode has been cut short."""
        return dataclasses.replace(memory, guess=self.aged(memory.guess, True))

    def _learner_at(self, t: Array | None) -> Learner:
        return self.learner if t is None else at_time(self.learner, t)

    def _checked(
        self, checks: Checks, given: dict[str, Table], belief: Belief, label: str
    ) -> dict[str, Table]:
        """What a user's function gave, as numbers in the order of the agent's names."""
        size: Shape = ()
        labelled = {name: x for name, x in given.items() if axis_labels(x)}
        if hasattr(self.ideal, "matched"):
            size = self.size or self.learner.model(belief).shape[:2]
            given = given | self.ideal.matched(self.learner, labelled)[1]
        numbers = {k: checked(checks, k, x, size, label.format(k)) for k, x in given.items()}
        for name in numbers.keys() - labelled.keys():
            if self.reordered and jnp.ndim(numbers[name]):
                raise ValueError(
                    "The ideal and the learner list their names in different orders, so it is not "
                    f"clear which order {label.format(name)} has. Use ideal.in_order()."
                )
        return numbers


def adaptive_agent(
    ideal: Ideal,
    learner: Learner,
    *,
    weight: Table | Callable[[Belief], Numeric] = 1.0,
    model_weight: Table = None,
    rule_weight: Table = None,
    horizon: int | None = None,
    pointer: str | None = None,
    temperature: Table = 1.0,
    gamma: Table = 1.0,
    ties: str = "soft",
    tolerance: Table = 1e-6,
    risk: Risk | None = None,
    curiosity: Numeric = 0.0,
    sample_every: Index | str | None = None,
    loss_learner: LossLearner | None = None,
    settings: Settings | None = None,
) -> AdaptiveAgent:
    """Builds an agent that replans at every step, as if its learner's model were true.

    The options are those of `solve`, or of `linear.solve` with a linear ideal. The weights may be
    `varying`, and keep their last values beyond the end of the run.

    Args:
        ideal: The aims, from `ideal` or `linear.ideal`.
        learner: What estimates the model, such as `dirichlet`, `linear.regression` or a `mixture`.
        weight: w, a scalar or `[S]`. It may also be a function of the belief that is planned on,
            such as `lambda belief: belief.forgetting` for a `mixture`.
        model_weight: A separate weight for the stage cost, a scalar or `[S]`. By default, `weight`.
        rule_weight: A separate weight for the rule's cost, a scalar or `[S]`. By default, `weight`.
        horizon: How many steps to look ahead. Without it the agent finds the stationary rule for
            the present weight and ideal.
        pointer: "optimal" by default, or "fixed" with a linear ideal.
        temperature: A scalar, which the stage cost is divided by.
        gamma: A scalar, the discount on the future.
        ties: "soft", "first" or "last".
        tolerance: A stationary solver stops once a backup would change each value by less than
            this share of a step's costs.
        risk: What to use in place of the mean wherever chance decides, as in `solve`.
        curiosity: A scalar. The agent plans on the stage cost, divided by the temperature, less
            this many times the nats that each action is expected to teach it.
        sample_every: Plans on a draw from the posterior, in place of its mean, and keeps each draw
            for this many steps, or for an "episode".
        loss_learner: What estimates a loss that the ideal does not state, such as `gaussian_loss`.
        settings: A function from a `View` to a dict, with any of "weight", "model_weight",
            "rule_weight", "temperature", "gamma", "tolerance", "curiosity" and "forgetting". It is
            read once per step: after the last transition is counted, and before forgetting and
            planning. What it leaves out keeps the agent's or the learner's own value, and what it
            gives is recorded in `decision.info`. It may close over traced numbers, or be a pytree
            that holds them.

    Returns:
        An agent for `simulate` and `evaluate`, or for your own loop.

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
        >>> cooling = lambda view: {"temperature": 0.99**view.t}
        >>> agent = dfpd.adaptive_agent(problem.ideal, dfpd.dirichlet(), settings=cooling)
        >>> print(f"{dfpd.simulate(jax.random.key(0), problem, agent).info['temperature'][-1]:.2f}")
        0.14
    """
    if not hasattr(ideal, "planner"):
        raise ValueError(f"ideal must come from dfpd.ideal(), but got a {type(ideal).__name__}.")
    require_methods("A learner", learner, "init", "update", "model")
    if settings is not None and not callable(settings):
        raise ValueError(
            f"settings must be a function of a view, but is a {type(settings).__name__}. Give "
            "constants by keyword."
        )
    numbers = {
        "weight": 1.0 if callable(weight) else weight,
        "model_weight": model_weight,
        "rule_weight": rule_weight,
        "temperature": temperature,
        "gamma": gamma,
        "tolerance": tolerance,
    }
    reordered = False
    if hasattr(ideal, "matched"):
        stated, (ideal, numbers) = ideal, ideal.matched(learner, numbers)
        reordered = any(
            getattr(stated, kind) not in (None, getattr(ideal, kind))
            for kind in ("state_names", "action_names")
        )
    if pointer is None:
        pointer = getattr(ideal, "default_pointer", "optimal")
    options = option_fields(pointer=pointer, ties=ties, horizon=horizon, **numbers)
    options |= {"risk": risk} | exploring_fields(curiosity, sample_every, loss_learner)
    agent = AdaptiveAgent(ideal=ideal, learner=learner, reordered=reordered, **detached(options))
    common_duration(agent=agent)
    ideal.planner(agent.with_numbers({})).check(Checks(), agent.size)
    agent.check_exploring(Checks(), agent.size)
    if hasattr(learner, "check"):
        learner.check(Checks(), agent.size)
    agent = dataclasses.replace(agent, settings=detached(held(settings)))
    return dataclasses.replace(agent, weight=weight) if callable(weight) else agent
