"""Two ways for an adaptive agent to explore: a bonus for information, and posterior draws."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Action, Belief, Flag, Index, Model, Numeric, PyTree, State, Table
from dfpd_jax.core.checks import Checks, check_constant, check_shape
from dfpd_jax.core.records import as_numbers, record, when
from dfpd_jax.core.sampling import derive
from dfpd_jax.loop.mixing import information_of, sample_of
from dfpd_jax.loop.protocols import FamilyIdeal, Ideal, Learner, ProblemSize, require_methods

# A step's key has other streams for the pointer and for a self-tuning agent.
_DRAWING = 3
_LONGEST = 2**30


class LossLearner(Protocol):
    """Estimates each action's mean loss, `[S, A]`, from the losses that are met.

    For an agent that explores it also has `information_gain(belief)`, or `sample(key, belief)`.
    """

    def init(self, ideal: FamilyIdeal, model: Model) -> Belief:
        """The belief before any data. The learner's first model shows the sizes."""

    def update(self, belief: Belief, state: State, action: Action, loss: Numeric) -> Belief:
        """The belief after one loss."""

    def mean(self, belief: Belief) -> Array:
        """The loss to plan on."""


@record
class Guess:
    """What an agent plans on.

    Attributes:
        model: The posterior mean, or a draw.
        loss: `[S, A]`, likewise, or None if the loss is not learnt.
        stale: Whether a new draw is due at the next step, whatever the time.
    """

    model: Model
    loss: Array | None
    stale: Flag


@record
class Explorer:
    """The part of an adaptive agent that explores. `adaptive_agent` describes the fields.

    `curiosity` is None if it is known to be 0. A draw for each episode has an infinite `period`.
    """

    ideal: Ideal
    learner: Learner
    curiosity: Numeric | None = None
    period: Numeric | None = None
    loss_learner: LossLearner | None = None

    @property
    def takes_loss(self) -> bool:
        """Whether `update` needs the realised loss."""
        return self.loss_learner is not None

    def check_exploring(self, checks: Checks, size: ProblemSize | None) -> None:
        """Checks the options, and that the learners can do what those ask of them."""
        for name, x, method in (
            ("curiosity", self.curiosity, "information_gain"),
            ("sample_every", self.period, "sample"),
        ):
            check_constant(name, x)
            check_shape(name, x, (), meaning="a scalar")
            for learner in () if x is None else (self.learner, self.loss_learner):
                if learner is not None and not hasattr(learner, method):
                    raise ValueError(
                        f"{name} needs a learner with the method {method}, such as "
                        f"dfpd.dirichlet(), but a {type(learner).__name__} has none."
                    )
        checks.non_negative("curiosity", self.curiosity)
        must = "be a positive whole number"
        checks.entries("sample_every", self.period, lambda x: (x >= 1) & (x == x.round()), must)
        if self.loss_learner is not None and hasattr(self.loss_learner, "check"):
            self.loss_learner.check(checks, size)

    def first_guess(self, model: Model) -> tuple[Belief, Guess | None, Flag]:
        """The loss learner's first belief, a draw's place, and whether the options are valid."""
        checks, losses = Checks(traced=True), None
        self.check_exploring(checks, None)
        if self.loss_learner is not None:
            losses = self.loss_learner.init(self.ideal, model)
        if self.period is None:
            return losses, None, checks.passed
        guess = Guess(model=model, loss=self.mean_loss(losses), stale=jnp.array(True))
        return losses, guess, checks.passed

    def next_guess(
        self, key: Array, last: Guess, belief: Belief, losses: Belief, t: Index
    ) -> Guess:
        """A new draw if one is due. An episode that is cut short shows in `t` starting again."""

        def draw() -> Guess:
            own, learner = derive(key, _DRAWING), self.loss_learner
            model = sample_of(self.learner, derive(own, 0), belief)
            loss = None if learner is None else sample_of(learner, derive(own, 1), losses)
            return Guess(model=model, loss=loss, stale=jnp.array(False))

        assert self.period is not None
        steps = jnp.minimum(jax.lax.stop_gradient(self.period), _LONGEST).astype(jnp.int32)
        return when(last.stale | (jnp.asarray(t, jnp.int32) % steps == 0), draw, last)

    def aged(self, guess: Guess | None, done: Flag) -> Guess | None:
        """A draw after a transition, which may have ended the episode that it was for."""
        if guess is None:
            return None
        return dataclasses.replace(guess, stale=guess.stale | (done & (self.period == np.inf)))

    def mean_loss(self, losses: Belief) -> Array | None:
        """`[S, A]`, the learnt loss, or None."""
        return None if self.loss_learner is None else self.loss_learner.mean(losses)

    def learn_loss(
        self, losses: Belief, state: State, action: Action, loss: Numeric | None
    ) -> Belief:
        """The loss learner's belief after one step."""
        if self.loss_learner is None:
            return None
        if loss is None:
            raise ValueError("This agent learns the loss, so update needs the step's loss=.")
        return self.loss_learner.update(losses, state, action, loss)

    def information_gain(self, belief: Belief, losses: Belief) -> Array:
        """`[S, A]`, in nats, what each action is expected to teach the two learners."""
        gain = information_of(self.learner, belief)
        return (
            gain if self.loss_learner is None else gain + information_of(self.loss_learner, losses)
        )

    def ideal_with(self, loss: Array | None) -> FamilyIdeal:
        """The ideal, with a further `loss` if there is one."""
        ideal: FamilyIdeal = self.ideal
        return ideal if loss is None else ideal.with_extra_loss(loss)


def exploring_fields(
    curiosity: Numeric, sample_every: Index | str | None, loss_learner: LossLearner | None
) -> dict[str, PyTree]:
    """Turns a caller's arguments into the fields of an `Explorer`."""
    if loss_learner is not None:
        require_methods("A loss learner", loss_learner, "init", "update", "mean")
    period: Table = sample_every
    if isinstance(period, str | bool) and period != "episode":
        raise ValueError(f'sample_every must be a number of steps or "episode", but is {period!r}.')
    if period is not None:
        period = np.inf if isinstance(period, str) else as_numbers("sample_every", period)
    curiosity = as_numbers("curiosity", curiosity)
    idle = isinstance(curiosity, float) and curiosity == 0
    return {
        "curiosity": None if idle else curiosity,
        "period": period,
        "loss_learner": loss_learner,
    }
