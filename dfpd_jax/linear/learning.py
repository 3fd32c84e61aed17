"""Bayesian regression of the next state on [x, u, 1], with forgetting toward the prior.

The posterior of the coefficients and the noise is normal-inverse-Wishart. It is held as a
triangular root R of its extended information matrix, the weighted sum of the squares of the data
rows [x, u, 1, x' - the prior's prediction]. After a row is added, that matrix moves to
`forgetting * R'R + (1 - forgetting) * R0'R0`. So it never falls below the prior's, and the
estimate cannot blow up while nothing excites the system.

The prior's noise may be singular. Its states are then ordered so that those with noise of their own
come first, and a density is that of those states alone.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from dfpd_jax.aliases import Flag, Numeric, Table
from dfpd_jax.core.checks import Checks, check_constant, check_shape, nan_unless
from dfpd_jax.core.records import as_numbers, cast, record
from dfpd_jax.core.sampling import as_key, derive, log_gamma, normal
from dfpd_jax.core.varying import at_time, durations
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.arrays import Size, as_state
from dfpd_jax.linear.models import Model, require_model
from dfpd_jax.linear.rounding import independent, square_root, stepped
from dfpd_jax.xla.elimination import solve_upper
from dfpd_jax.xla.matrices import Mark, by_columns, diagonal, entry_at, outer, product, row_at
from dfpd_jax.xla.operations import dot
from dfpd_jax.xla.tracing import float_dtype

# From here on, a series for a ratio of gamma functions is good to 1e-14.
_SERIES_FROM = 40


@record
class Belief:
    """What a regression learner knows.

    Attributes:
        root: `[D + X, D + X]`, the upper-triangular R, where `D = X + U + 1`.
        prior_root: R0, which forgetting returns to.
        count: The observations that the estimate of the noise is worth. The posterior has
            `count + X + 1` degrees of freedom.
        step: The number of transitions seen.
        lost: What rounding has dropped from `root` and from `count`.
        order: `[X, X]`, the permutation that puts the states with noise of their own first.
    """

    root: Array
    prior_root: Array
    count: Array
    step: Array
    lost: tuple[Array, Array]
    order: Array


@record
class Regression:
    """A learner of linear models. Build it with `regression`, which describes the fields."""

    prior: Model
    precision: Table
    noise_count: Table
    forgetting: Table

    @property
    def size(self) -> Size:
        """The numbers of states and inputs."""
        return self.prior.size

    def check(self, checks: Checks, size: object) -> None:
        """Checks the values, and the shapes against the ideal's `size`."""
        if not isinstance(size, Size):
            raise ValueError("A regression learner needs an ideal from dfpd.linear.ideal().")
        if durations(prior=self.prior):
            raise ValueError("prior cannot vary with time.")
        self.prior.check(checks, size, "the prior")
        meaning = "a scalar, or one number for each state, each input and the offset"
        check_shape("precision", self.precision, (), (sum(size) + 1,), meaning=meaning)
        for name in ("noise_count", "forgetting"):
            check_shape(name, getattr(self, name), (), meaning="a scalar")
        for name in ("precision", "noise_count"):
            check_constant(name, getattr(self, name))
            checks.positive(name, getattr(self, name))
        checks.unit("forgetting", self.forgetting)

    def init(self, ideal: Aims | None = None) -> Belief:
        """The belief before any data."""
        checks = Checks(traced=True)
        self.check(checks, self.size if ideal is None else ideal.size)
        return _first_belief(cast(self, float_dtype((self, ideal))), checks.passed)

    def update(self, belief: Belief, state: Table, action: Table, next_state: Table) -> Belief:
        """Learns from one transition, `[X]`, `[U]` and `[X]`, and then forgets."""
        return _update(self, belief, *self._transition(state, action, next_state))

    def with_forgetting(self, forgetting: Table) -> Regression:
        """The same learner with another forgetting factor."""
        return dataclasses.replace(self, forgetting=forgetting)

    def model(self, belief: Belief) -> Model:
        """The posterior means of the coefficients and of the noise's covariance."""
        return _model(self.prior, belief)

    def sample(self, key: Array, belief: Belief) -> Model:
        """A model drawn from the posterior."""
        return _model(self.prior, belief, as_key(key))

    def log_predictive(
        self, belief: Belief, state: Table, action: Table, next_state: Table
    ) -> Array:
        """The log density, a Student's t, that the belief gives to a transition not yet learnt."""
        return _log_predictive(self.prior, belief, *self._transition(state, action, next_state))

    def _transition(self, state: Table, action: Table, next_state: Table) -> tuple[Array, ...]:
        states, inputs = self.size
        return (
            as_state("state", state, states),
            as_state("action", action, inputs),
            as_state("next_state", next_state, states),
        )


@jax.jit
def _first_belief(learner: Regression, valid: Flag) -> Belief:
    precision = jnp.broadcast_to(learner.precision, sum(learner.size) + 1)
    noise, noisy = learner.prior.noise, independent(learner.prior.noise)
    places = jnp.where(noisy, jnp.cumsum(noisy), noisy.sum() + jnp.cumsum(~noisy)) - 1
    order = (jnp.arange(len(noise))[:, None] == places[None]).astype(noise.dtype)
    scatter = product(order, square_root(noise), order.T).T * jnp.sqrt(learner.noise_count)
    root = nan_unless(
        jax.scipy.linalg.block_diag(jnp.diag(jnp.sqrt(precision)), jnp.triu(scatter)), valid
    )
    return Belief(
        root=root,
        prior_root=root,
        count=learner.noise_count,
        step=jnp.int32(0),
        lost=(jnp.zeros_like(root), jnp.zeros_like(learner.noise_count)),
        order=order,
    )


def _row(prior: Model, belief: Belief, *transition: Array) -> Array:
    prior, (state, action, next_state) = cast((prior, transition), belief.root.dtype)
    surprise = dot(belief.order, next_state - prior.mean(state, action))
    return jnp.concatenate([state, action, jnp.ones(1, state.dtype), surprise])


@jax.jit
def _update(learner: Regression, belief: Belief, *transition: Array) -> Belief:
    forgetting, noise_count = cast(
        (at_time(learner.forgetting, belief.step), learner.noise_count), belief.root.dtype
    )
    old, row, leak = belief.root, _row(learner.prior, belief, *transition), 1 - forgetting
    rows = jnp.concatenate([old, row[None], belief.prior_root])
    shares = jnp.where(np.arange(len(rows)) <= len(old), forgetting, leak)

    # Weighted Gram-Schmidt needs no root of a share, which would have no derivative at 0 or 1.
    def orthogonalise(
        carry: tuple[Array, Array, Array], marked: Mark
    ) -> tuple[Array, Array, Array]:
        rows, new, change = carry
        column, own = row_at(rows.T, marked), row_at(old, marked)
        pivot = entry_at(own, marked)
        others = dot(rows.T, jnp.where(jnp.pad(marked, (0, len(old) + 1)), 0, shares * column))
        overlaps = forgetting * pivot * own + others
        square = entry_at(overlaps, marked)
        length = jnp.sqrt(jnp.where(square == 0, 1, square))
        rise = (entry_at(others, marked) - leak * pivot**2) / (pivot + length)
        found, moved = overlaps / length, (others - (leak * pivot + rise) * own) / length
        return (
            jnp.where(marked[None], 0, rows - outer(column / length, found)),
            jnp.where(marked[:, None], found[None], new),
            jnp.where(marked[:, None], moved[None], change),
        )

    _, new, change = by_columns(orthogonalise, (rows, old, old), len(old))
    root, lost = stepped(old, belief.lost[0], change, new)
    gained = forgetting + leak * (noise_count - belief.count)
    total = forgetting * (belief.count + 1) + leak * noise_count
    count, uncounted = stepped(belief.count, belief.lost[1], gained, total)
    return dataclasses.replace(
        belief, root=root, count=count, step=belief.step + 1, lost=(lost, uncounted)
    )


@jax.jit
def _model(prior: Model, belief: Belief, key: Array | None = None) -> Model:
    prior, root, (states, inputs) = cast(prior, belief.root.dtype), belief.root, prior.size
    known = states + inputs + 1
    columns = product(root[:, known:], belief.order)
    overlaps, scatter, count = columns[:known], columns[known:], belief.count
    if key is not None:
        shocks = normal(derive(key, 0), columns.size, root.dtype).reshape(columns.shape)
        # Bartlett's triangular root of a Wishart matrix turns the scatter into a root of the noise.
        halves = (count + 2 + jnp.arange(states, dtype=root.dtype)) / 2
        lengths = jnp.exp((log_gamma(derive(key, 1), halves) + math.log(2)) / 2)
        scatter = solve_upper(jnp.triu(shocks[known:], 1) + jnp.diag(lengths), scatter)
        count = jnp.ones_like(count)
        overlaps += product(shocks[:known], scatter)
    change = solve_upper(root[:known, :known], overlaps).T
    return Model(
        A=prior.A + change[:, :states],
        B=prior.B + change[:, states:-1],
        offset=change[:, -1] if prior.offset is None else prior.offset + change[:, -1],
        noise=product(scatter.T, scatter) / count,
    )


@jax.jit
def _log_predictive(prior: Model, belief: Belief, *transition: Array) -> Array:
    states, row = prior.size.states, _row(prior, belief, *transition)
    kept = diagonal(belief.prior_root) != 0
    root = jnp.where(kept[:, None] & kept[None], belief.root, jnp.diag(~kept))
    row, noisy = jnp.where(kept, row, 0), kept[-states:].sum(dtype=row.dtype)
    # Reversing both axes makes R' upper-triangular. The first entries of the solution measure how
    # new the regressor is, and the last ones how far the next state is from its prediction.
    whitened = solve_upper(root.T[::-1, ::-1], row[::-1, None])[::-1, 0]
    novelty, miss = (whitened[:-states] ** 2).sum(), (whitened[-states:] ** 2).sum()
    half_degrees = belief.count / 2 + 1
    halves = _log_gamma_ratio(half_degrees + jnp.arange(states, dtype=row.dtype) / 2)
    return (
        jnp.where(kept[-states:], halves, 0).sum()
        - noisy / 2 * (math.log(math.pi) + jnp.log1p(novelty))
        - jnp.log(diagonal(root)[-states:]).sum()
        - (half_degrees + noisy / 2) * jnp.log1p(miss / (1 + novelty))
    )


def _log_gamma_ratio(x: Array) -> Array:
    """The log of Gamma(x + 1 / 2) / Gamma(x), without subtracting two large numbers."""
    series = jnp.log(x) / 2 - (1 / x) / 8 + (1 / x) ** 3 / 192 - (1 / x) ** 5 / 640
    return jnp.where(x > _SERIES_FROM, series, gammaln(x + 0.5) - gammaln(x))


def regression(
    prior: Model, *, precision: Table = 1.0, noise_count: Numeric = 1.0, forgetting: Table = 1.0
) -> Regression:
    """Builds a learner of A, B, the offset and the noise, which forgets toward its prior.

    Args:
        prior: The model to expect before any data, from `linear.model`.
        precision: How firmly the coefficients are held. The column of `[A, B, offset]` for each
            state, input and the offset has the prior covariance `noise / precision`. A scalar, or
            `[X + U + 1]`.
        noise_count: The number of observations that `prior.noise` is worth.
        forgetting: A scalar, which may be `varying`. 1 keeps everything, and 0 only the prior.

    Returns:
        A learner for `adaptive_agent`, whose models have the size of `prior`.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> learner = dfpd.linear.regression(dfpd.linear.model(1.0, 1.0, noise=1.0))
        >>> belief = learner.update(learner.init(), [0.0], [1.0], [4.0])
        >>> print(f"{learner.model(belief).B[0, 0]:.1f}")
        2.0
    """
    require_model("prior", prior)
    learner = Regression(
        prior=prior,
        precision=as_numbers("precision", precision),
        noise_count=as_numbers("noise_count", noise_count),
        forgetting=as_numbers("forgetting", forgetting),
    )
    learner.check(Checks(), learner.size)
    return learner
