"""Bayesian learning of a transition table, with forgetting toward the prior.

Each row has a Dirichlet posterior with counts nu. After a transition, its count grows by 1 and then
every count moves to `forgetting * nu + (1 - forgetting) * prior`. The model is the posterior mean.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import Checks, check_constant, check_index, check_shape, spoil
from dfpd_jax.core.kernels import one_hot, pick
from dfpd_jax.core.records import Domain, as_numbers, cast, float_dtype, leaf, record
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.timing import at_time
from dfpd_jax.tabular.aims import Ideal
from dfpd_jax.tabular.tables import check_model_shape, model_size, normalise


@record
class Belief:
    """What a Dirichlet learner knows.

    Attributes:
        prior: `[S, A, S]`, the counts that forgetting returns to.
        evidence: `[S, A, S]`, the counts beyond the prior. Kept apart, they fade to exactly 0, so
            rows that have been forgotten tie exactly.
        step: The number of transitions seen.
    """

    prior: Array
    evidence: Array
    step: Array

    @property
    def counts(self) -> Array:
        """`[S, A, S]`, the parameters of the posterior."""
        return self.prior + self.evidence


@record
class Dirichlet:
    """A learner of transition tables. Build it with `dirichlet`, which describes the fields."""

    prior: Any = leaf(Domain.POSITIVE)
    forgetting: Any = leaf(Domain.UNIT)
    counts: Any = leaf(Domain.POSITIVE)

    @property
    def size(self) -> tuple[int, int] | None:
        """The numbers of states and actions, or None if the learner has no table to show them."""
        if np.ndim(self.prior):
            return model_size("prior", self.prior)
        return None if self.counts is None else model_size("counts", self.counts)

    def check(self, checks: Checks, size: tuple[int, int] | None) -> None:
        """Checks the values, and the shapes against `size` = (S, A) if that is known."""
        check_constant("prior", self.prior)
        check_constant("counts", self.counts)
        if size is not None:
            check_shape(
                "forgetting", self.forgetting, (), size, meaning="a scalar or [state, action]"
            )
            if np.ndim(self.prior):
                check_model_shape("prior", self.prior, size)
            if self.counts is not None:
                check_model_shape("counts", self.counts, size)
        checks.unit("forgetting", self.forgetting)
        checks.non_negative("counts", self.counts)
        (checks.non_negative if np.ndim(self.prior) else checks.positive)("prior", self.prior)
        if self.counts is not None:
            checks.require(
                lambda counts, prior: (counts == 0) | (prior > 0),
                lambda index: (
                    f"counts{list(index)} is not 0, but a zero in the prior rules it out."
                ),
                self.counts,
                self.prior,
            )

    def init(self, ideal: Ideal | None = None) -> Belief:
        """The belief before any data. A scalar prior takes its shape and its zeros from `ideal`."""
        size = (None if ideal is None else ideal.size) or self.size
        if size is None:
            raise ValueError(
                "A scalar prior needs the numbers of states and actions. Give an ideal with a "
                "model, a rule or a loss, or make the prior an array [state, action, next_state]."
            )
        checks = Checks(traced=True)
        self.check(checks, size)
        learner = cast(self, float_dtype((self, ideal)))
        prior = jnp.broadcast_to(learner.prior, (*size, size[0]))
        if ideal is not None and not np.ndim(self.prior):
            # A row with nothing allowed is covered whole, which is what marks it as forbidden.
            allowed = ideal.allowed_transitions(size)
            prior = jnp.where(allowed | ~allowed.any(-1, keepdims=True), prior, 0)
        evidence = jnp.zeros_like(prior) if self.counts is None else learner.counts - prior
        return Belief(prior=prior, evidence=spoil(evidence, checks.passed), step=jnp.int32(0))

    def update(self, belief: Belief, state: Any, action: Any, next_state: Any) -> Belief:
        """Counts one transition, and then forgets."""
        _check_transition(belief, state, action, next_state)
        return _update(self, belief, state, action, next_state)

    def model(self, belief: Belief) -> Array:
        """`[S, A, S]`, the posterior mean."""
        return normalise(belief.counts)

    def sample(self, key: Array, belief: Belief) -> Array:
        """`[S, A, S]`, a model drawn from the posterior."""
        counts = belief.counts
        logs = jax.random.loggamma(
            as_key(key), jnp.where(counts == 0, 1, counts), dtype=counts.dtype
        )
        return jax.nn.softmax(logs, where=counts != 0)

    def log_predictive(self, belief: Belief, state: Any, action: Any, next_state: Any) -> Array:
        """The log probability that the belief gives to a transition, before it is counted."""
        _check_transition(belief, state, action, next_state)
        row = normalise(pick(pick(belief.counts, state), action))
        seen = _indicator(belief, state, action, next_state)
        return jnp.log(spoil(pick(row, next_state), seen.any()))


def _check_transition(belief: Belief, *transition: Any) -> None:
    names = ("state", "action", "next_state")
    for name, index, size in zip(names, transition, belief.prior.shape, strict=True):
        check_index(name, index, size)


def _indicator(belief: Belief, *transition: Any) -> Array:
    state, action, next_state = map(one_hot, transition, belief.prior.shape)
    return state[:, None, None] & action[None, :, None] & next_state[None, None]


@jax.jit
def _update(learner: Dirichlet, belief: Belief, *transition: Array) -> Belief:
    seen = _indicator(belief, *transition)
    if np.ndim(learner.prior):
        seen &= belief.prior > 0
    forgetting = jnp.asarray(at_time(learner.forgetting, belief.step), belief.evidence.dtype)
    for index, size in zip(transition, belief.prior.shape, strict=True):
        forgetting = spoil(forgetting, (index >= 0) & (index < size))
    evidence = (
        forgetting[..., None] * (belief.evidence + seen)
        if forgetting.ndim
        else forgetting * (belief.evidence + seen)
    )
    return Belief(prior=belief.prior, evidence=evidence, step=belief.step + 1)


def dirichlet(*, prior: Any = 1.0, forgetting: Any = 1.0, counts: Any = None) -> Dirichlet:
    """Builds a learner that counts transitions, and forgets toward its prior.

    Args:
        prior: A scalar count for each transition that the ideal allows, or counts `[S, A, S]`.
            Zeros in an array mark what is impossible, and stay zero whatever is observed. With a
            scalar, a forbidden transition that does occur is counted, and then avoided.
        forgetting: A scalar or `[S, A]`, which may be `varying`. 1 keeps everything, and 0 keeps
            only the prior.
        counts: `[S, A, S]`, the counts to start from, the prior included. By default, the prior.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> learner = dfpd.dirichlet(prior=np.ones((2, 1, 2)), forgetting=0.5)
        >>> belief = learner.update(learner.init(), 0, 0, 1)
        >>> belief.counts[0, 0].tolist()
        [1.0, 1.5]
    """
    learner = Dirichlet(
        prior=as_numbers("prior", prior),
        forgetting=as_numbers("forgetting", forgetting),
        counts=None if counts is None else as_numbers("counts", counts),
    )
    learner.check(Checks(), learner.size)
    return learner
