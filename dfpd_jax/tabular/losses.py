"""Learning a loss that the agent is not told, from the losses that it meets.

Each pair of a state and an action has a normal posterior for its mean loss, whose noise is taken
to be known.
"""

import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Index, Numeric, Table
from dfpd_jax.core.checks import Checks, check_constant, check_shape, nan_unless
from dfpd_jax.core.records import as_numbers, axis_labels, cast, detached, record
from dfpd_jax.core.sampling import as_key, normal
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.transitions import Transitions
from dfpd_jax.xla.operations import inverse, one_hot
from dfpd_jax.xla.tracing import float_dtype


@record
class LossBelief:
    """What is known of the loss.

    Attributes:
        count: `[S, A]`, the number of losses met, less what has been forgotten.
        average: `[S, A]`, their mean, or 0 if there were none.
    """

    count: Array
    average: Array


@record
class GaussianLoss:
    """A learner of the loss. Build it with `gaussian_loss`, which describes the fields."""

    prior: Table
    count: Table
    noise: Table
    forgetting: Table

    def check(self, checks: Checks, size: tuple[int, int] | None) -> None:
        """Checks the values, and the shapes against `size` = (S, A) if that is known."""
        for name, x in vars(self).items():
            check_constant(f"A loss learner's {name}", x)
            if size is not None:
                check_shape(name, x, (), size, meaning="a scalar or [state, action]")
        checks.entries("prior", self.prior, lambda x: abs(x) < jnp.inf, "be finite")
        checks.positive("count", self.count)
        checks.non_negative("noise", self.noise)
        checks.unit("forgetting", self.forgetting)

    def init(self, ideal: Ideal, model: Transitions) -> LossBelief:
        """The belief before any data, for an agent with this ideal and this first model."""
        if not isinstance(ideal, Ideal):
            raise ValueError("gaussian_loss needs an ideal from dfpd.ideal().")
        if ideal.loss is not None or ideal.arrival_loss is not None:
            raise ValueError(
                "The agent learns the loss, but its ideal has one too, which would count twice. "
                "Give it an ideal with no loss or arrival_loss."
            )
        checks, size = Checks(traced=True), model_size("the learner's model", model)
        self.check(checks, size)
        zeros = nan_unless(jnp.zeros(size, float_dtype((self, ideal, model))), checks.passed)
        return LossBelief(count=zeros, average=zeros)

    def update(self, belief: LossBelief, state: Index, action: Index, loss: Numeric) -> LossBelief:
        """Counts one loss, and then forgets."""
        (states, actions), dtype = belief.count.shape, belief.count.dtype
        seen = one_hot(state, states)[:, None] & one_hot(action, actions)[None]
        change = (jnp.asarray(loss, dtype) - belief.average) / (belief.count + 1)
        return LossBelief(
            count=jnp.asarray(self.forgetting, dtype) * (belief.count + seen),
            average=belief.average + jnp.where(seen, change, 0),
        )

    def mean(self, belief: LossBelief) -> Array:
        """`[S, A]`, the posterior mean of the loss."""
        own = cast(self, belief.count.dtype)
        share = inverse(own.count + belief.count)
        return own.count * share * own.prior + belief.count * share * belief.average

    def sample(self, key: Array, belief: LossBelief) -> Array:
        """`[S, A]`, a mean loss drawn from the posterior."""
        own, count = cast(self, belief.count.dtype), belief.count
        shocks = normal(as_key(key), count.size, count.dtype).reshape(count.shape)
        return self.mean(belief) + own.noise * shocks / jnp.sqrt(own.count + count)

    def information_gain(self, belief: LossBelief) -> Array:
        """`[S, A]`, in nats, what one more loss is expected to tell."""
        return jnp.log1p(inverse(jnp.asarray(self.count, belief.count.dtype) + belief.count)) / 2


def gaussian_loss(
    *, prior: Table = 0.0, count: Table = 1.0, noise: Table = 1.0, forgetting: Table = 1.0
) -> GaussianLoss:
    """Builds a learner of each action's mean loss, for an agent that is not told it.

    Args:
        prior: The loss to expect before any data. A low one draws the agent to what is untried.
        count: The number of observations that `prior` is worth.
        noise: The standard deviation of one loss, in its own units. Only posterior draws use it.
        forgetting: 1 keeps everything, and 0 only the prior. Like the others it is a scalar, or
            `[S, A]` in the agent's order.

    Returns:
        A `loss_learner` for `adaptive_agent`, whose memory then holds its belief as `losses`.

    Raises:
        ValueError: If a concrete value is wrong.

    Example:
        >>> ideal, losses = dfpd.ideal(rule=[[0.5, 0.5]]), dfpd.gaussian_loss()
        >>> agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(), loss_learner=losses)
        >>> memory = agent.update(agent.init(), 0, 1, 0, False, loss=3.0)
        >>> losses.mean(memory.losses).tolist()
        [[0.0, 1.5]]
    """
    given = {"prior": prior, "count": count, "noise": noise, "forgetting": forgetting}
    for name in (name for name, x in given.items() if axis_labels(x)):
        raise ValueError(f"{name} has labels, which would be lost. Pass it in the agent's order.")
    learner = GaussianLoss(**detached({name: as_numbers(name, x) for name, x in given.items()}))
    learner.check(Checks(), None)
    return learner
