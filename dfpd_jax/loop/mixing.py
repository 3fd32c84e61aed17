"""Bayesian averaging over learners, which estimates the forgetting factor on a grid."""

import dataclasses
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Action, Belief, Model, Numeric, PyTree, State, Table
from dfpd_jax.core.checks import Checks, check_constant, check_shape, nan_unless
from dfpd_jax.core.precision import least_probability
from dfpd_jax.core.records import are_indices, as_numbers, detached, map_values, record
from dfpd_jax.core.sampling import as_key, derive, draw
from dfpd_jax.loop.protocols import FamilyIdeal, Learner, ProblemSize, require_methods
from dfpd_jax.xla.choices import drawn
from dfpd_jax.xla.operations import log_or_zero
from dfpd_jax.xla.reductions import row_sum
from dfpd_jax.xla.tracing import float_dtype

_DIFFERENT_SLOTS = "The learners in a mixture must list the same successors."


@record
class MixedBelief:
    """What a mixture knows.

    Attributes:
        beliefs: Each learner's belief.
        probabilities: `[J]`, the probability of each learner.
        factors: `[J]`, their forgetting factors, or None unless each has one constant scalar.
        excess: `[J]`, by how many nats a probability is too small to be held. Without exchange, a
            learner that has fallen so far behind can then still come back.
    """

    beliefs: tuple[Belief, ...]
    probabilities: Array
    factors: Array | None
    excess: Array

    @property
    def forgetting(self) -> Array:
        """The posterior mean of the forgetting factor."""
        if self.factors is None:
            raise ValueError(
                "The learners do not each have one constant, scalar forgetting factor."
            )
        return jnp.minimum((self.probabilities * self.factors).sum(-1), self.factors.max(-1))


@record
class Mixture:
    """A learner that averages others. Build it with `mixture`, which describes the fields.

    `imposed` is the factor from `with_forgetting`, or None.
    """

    learners: tuple[Learner, ...]
    exchange: Numeric
    imposed: Numeric | None = None

    @property
    def size(self) -> ProblemSize | None:
        """The size of the problems that the learners fit, or None if that is not known."""
        return next(filter(None, (getattr(x, "size", None) for x in self.learners)), None)

    @property
    def state_names(self) -> tuple[str, ...] | None:
        """The learners' names for the states, or None."""
        return _shared_names(self.learners, "state_names")

    @property
    def action_names(self) -> tuple[str, ...] | None:
        """The learners' names for the actions, or None."""
        return _shared_names(self.learners, "action_names")

    def check(self, checks: Checks, size: ProblemSize | None) -> None:
        """Checks the values, and the learners' shapes against `size` if that is known."""
        check_constant("exchange", self.exchange)
        check_shape("exchange", self.exchange, (), meaning="a scalar")
        checks.unit("exchange", self.exchange)
        for learner in self.learners:
            if hasattr(learner, "check"):
                learner.check(checks, size)

    def init(self, ideal: FamilyIdeal = None) -> MixedBelief:
        """The belief before any data, in which all learners are equally likely."""
        checks = Checks(traced=True)
        self.check(checks, self.size)
        beliefs = tuple(learner.init(ideal) for learner in self.learners)
        dtype, count = float_dtype(beliefs), len(beliefs)
        factors: list[Table] = [getattr(x, "forgetting", None) for x in self.learners]
        scalars = all(jnp.isscalar(factor) for factor in factors)
        return MixedBelief(
            beliefs=beliefs,
            probabilities=nan_unless(jnp.full(count, 1 / count, dtype), checks.passed),
            factors=jnp.array(factors, dtype) if scalars else None,
            excess=jnp.zeros(count, dtype),
        )

    def update(
        self, belief: MixedBelief, state: State, action: Action, next_state: State
    ) -> MixedBelief:
        """Weighs each learner by its prediction of the transition, and then lets each learn it."""
        transition = state, action, next_state
        joint, logs, _ = self._weigh(belief, transition)
        # A transition that every learner rules out says nothing about which is best.
        joint = jnp.where(joint.sum() == 0, belief.probabilities, joint)
        # Dividing in two stages keeps the square of a tiny total out of the derivative.
        total = joint.sum()
        unit = jax.lax.stop_gradient(total)
        weighed = (1 - self.exchange) * joint / unit / (total / unit)
        probabilities = weighed + self.exchange / len(joint)
        least = least_probability(joint.dtype)
        below = jnp.log(total) - log_chance(belief.probabilities / least) - logs
        faint = (probabilities < least) & jnp.isfinite(below)
        pairs, factors = zip(self.learners, belief.beliefs, strict=True), belief.factors
        if self.imposed is not None and factors is not None:
            factors = jnp.full_like(factors, jnp.mean(self.imposed))
        return MixedBelief(
            beliefs=tuple(learner.update(own, *transition) for learner, own in pairs),
            probabilities=jnp.where(faint, least, probabilities).astype(joint.dtype),
            excess=jnp.where(faint, below, 0),
            factors=factors,
        )

    def with_forgetting(self, forgetting: Numeric) -> Mixture:
        """The same mixture, with this forgetting factor for all its learners."""
        learners = tuple(with_forgetting(learner, forgetting) for learner in self.learners)
        return dataclasses.replace(self, learners=learners, imposed=forgetting)

    def model(self, belief: MixedBelief) -> Model:
        """The learners' models, averaged by their probabilities."""
        models = [x.model(own) for x, own in zip(self.learners, belief.beliefs, strict=True)]
        return _average(belief.probabilities, models)

    def departure(self, belief: MixedBelief, state: State) -> Array | None:
        """The learners' departures from their priors, averaged, or None unless each has one."""
        pairs = zip(self.learners, belief.beliefs, strict=True)
        changes = [departure_of(learner, own, state) for learner, own in pairs]
        return None if any(x is None for x in changes) else _average(belief.probabilities, changes)

    def information_gain(self, belief: MixedBelief) -> Array:
        """`[S, A]`, what a transition is expected to tell each learner, and of which is right."""
        pairs = list(zip(self.learners, belief.beliefs, strict=True))
        gains = [information_of(learner, own) for learner, own in pairs]
        entropies = [_entropy(learner.model(own)) for learner, own in pairs]
        own = _average(belief.probabilities, list(map(operator.sub, gains, entropies, strict=True)))
        return own + _entropy(self.model(belief))

    def sample(self, key: Array, belief: MixedBelief) -> Model:
        """Draws a learner, and then a model from its posterior."""
        key = as_key(key)
        chosen = drawn(draw(key, jnp.cumsum(belief.probabilities)), belief.probabilities)
        pairs = zip(self.learners, belief.beliefs, strict=True)
        models = [sample_of(learner, derive(key, 1), own) for learner, own in pairs]
        return _average(
            nan_unless(np.arange(len(models)) == chosen, belief.probabilities.sum() > 0), models
        )

    def log_predictive(
        self, belief: MixedBelief, state: State, action: Action, next_state: State
    ) -> Array:
        """The log probability that the mixture gives to a transition, before it is learnt."""
        joint, _, shift = self._weigh(belief, (state, action, next_state))
        return log_chance(joint.sum()) + shift

    def _weigh(
        self, belief: MixedBelief, transition: tuple[State, Action, State]
    ) -> tuple[Array, Array, Array]:
        """Each probability times its prediction, the log of that factor, and a shift of both."""
        pairs = zip(self.learners, belief.beliefs, strict=True)
        predictions = [learner.log_predictive(own, *transition) for learner, own in pairs]
        for x in predictions:
            check_shape("A learner's log_predictive", x, (), meaning="a scalar")
        logs = jnp.stack(predictions).astype(belief.excess.dtype) - belief.excess
        shift = jax.lax.stop_gradient(jnp.where(logs.max() > -np.inf, logs.max(), 0))
        return belief.probabilities * jnp.exp(logs - shift), logs - shift, shift


def departure_of(learner: Learner, belief: Belief, state: State) -> Array | None:
    """What a learner's evidence has added to its prior's model in `state`, if it says."""
    return learner.departure(belief, state) if hasattr(learner, "departure") else None


def information_of(learner: object, belief: Belief) -> Array:
    """`[S, A]`, what a learner expects each action to tell it, in nats."""
    if not hasattr(learner, "information_gain"):
        raise ValueError(
            f"curiosity needs a learner with information_gain(belief), such as dfpd.dirichlet(), "
            f"but a {type(learner).__name__} has none. Try sample_every= instead."
        )
    return learner.information_gain(belief)


def _entropy(model: Model) -> Array:
    chances = model.probabilities if hasattr(model, "probabilities") else model
    return -row_sum(chances * log_or_zero(chances))


def sample_of(learner: object, key: Array, belief: Belief) -> Model:
    """A draw from a learner's posterior."""
    if not hasattr(learner, "sample"):
        raise ValueError(
            f"A draw from the posterior needs a learner with sample(key, belief), but a "
            f"{type(learner).__name__} has none."
        )
    return learner.sample(key, belief)


def with_forgetting(learner: Learner, forgetting: Numeric) -> Learner:
    """`learner` with another forgetting factor, which it must be able to take."""
    if not hasattr(learner, "with_forgetting"):
        raise ValueError(
            f"settings returned forgetting, but a {type(learner).__name__} has no method "
            "with_forgetting(factor), which would give the same learner with that factor."
        )
    return learner.with_forgetting(forgetting)


def without_forgetting(learner: Learner) -> Learner:
    """`learner`, made to forget nothing as far as it can be told to."""
    if isinstance(learner, Mixture):
        members = tuple(map(without_forgetting, learner.learners))
        return dataclasses.replace(learner, learners=members)
    return learner.with_forgetting(1.0) if hasattr(learner, "with_forgetting") else learner


def log_chance(chance: Array) -> Array:
    """The logarithm. Where it is infinite its derivative is 0, which spoils no other."""
    return jnp.where(chance == 0, -np.inf, jnp.log(jnp.where(chance == 0, 1, chance)))


def _shared_names(learners: tuple[Learner, ...], kind: str) -> tuple[str, ...] | None:
    found = {tuple(names) for x in learners if (names := getattr(x, kind, None)) is not None}
    if len(found) > 1:
        raise ValueError(f"The learners in a mixture must have the same {kind}, in the same order.")
    return next(iter(found), None)


def _average(shares: Array, models: list[PyTree]) -> PyTree:
    def average(*tables: Array) -> Array:
        return sum((shares[j].astype(x.dtype) * x for j, x in enumerate(tables)), 0 * tables[0])

    checks = Checks(traced=True)
    for index, first, *others in zip(
        are_indices(models[0]), *map(jax.tree.leaves, models), strict=True
    ):
        for other in others if index else ():
            checks.require(operator.eq, lambda _: _DIFFERENT_SLOTS, first, other)
    return nan_unless(map_values(average, *models), checks.passed)


def mixture(learners: Iterable[Learner], *, exchange: Numeric = 1e-3) -> Mixture:
    """Builds a learner that averages others by how well each has predicted.

    Over learners that differ in their forgetting factor, it estimates that factor, which is then
    `belief.forgetting`. Space `1 - forgetting` logarithmically.

    Args:
        learners: Learners with `log_predictive`.
        exchange: A scalar, the share of probability that is spread evenly after each step. At 0
            this is exact Bayes, which locks on to one learner for good.

    Returns:
        A learner for `adaptive_agent`. Its belief's `probabilities`, `[J]`, are those of the `J`
        learners.

    Raises:
        ValueError: If there is no learner, or one lacks a method.

    Example:
        >>> prior = np.ones((2, 1, 2))
        >>> learner = dfpd.mixture(dfpd.dirichlet(prior=prior, forgetting=x) for x in (0.5, 1.0))
        >>> belief = learner.init()
        >>> for _ in range(20):
        ...     belief = learner.update(belief, 0, 0, 1)
        >>> print(f"{belief.forgetting:.2f}")
        1.00
    """
    members = tuple(learners) if isinstance(learners, Iterable) else ()
    if not members:
        raise ValueError(f"mixture needs a list of one or more learners, but got {learners!r:.80}.")
    for learner in members:
        require_methods(
            "A learner in a mixture", learner, "init", "update", "model", "log_predictive"
        )
    result = Mixture(learners=members, exchange=detached(as_numbers("exchange", exchange)))
    result.check(Checks(), result.size)
    return result
