"""The second moments of a loop that jumps at random between two matrices.

A step maps them by L(X) = sum_b share_b M_b X M_b'. The loop is mean-square stable if the spectral
radius of L is below 1, and then X = L(X) + Q has one solution.

A plant that is sampled fast has M near I, and forming M would round away what matters. So M - I is
what is held, and L(X) - X is worked out from it without subtracting X.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.aliases import Numeric
from dfpd_jax.core.records import record
from dfpd_jax.xla.batching import MAX_WIDTH
from dfpd_jax.xla.elimination import is_definite, one_at_a_time, solve_linear
from dfpd_jax.xla.matrices import diagonal, product, symmetric
from dfpd_jax.xla.tracing import not_differentiable

# Up to this many states, L is written out as a matrix.
_MOST_DIRECT = 12
_MOST_TERMS = 2.0**48
_MOST_SEARCHES = 200
_REMEMBERED = 8
# The share of its series that the preconditioner may leave out.
_NEGLECTED = 1e-4
_INVERSE_ITERATIONS = 3
# A loop counts as stable if its moments fall by this many roundings at each step.
_MARGIN_ULPS = 4


@record
class Jumps:
    """The map L.

    Attributes:
        weight: The probability of the first matrix.
        changes: Two closed-loop matrices less the identity, `[X, X]`.
        leak: The share of the moments that discounting removes at each step.
    """

    weight: Array
    changes: tuple[Array, ...]
    leak: Array | float = 0.0

    @classmethod
    def of(cls, weight: Array, soft: Array, free: Array, A: Array | float = 0.0) -> Jumps:
        """The loop that follows `A + soft` with probability `weight`, and otherwise `A + free`."""
        own = A - jnp.eye(len(soft), dtype=soft.dtype)
        return cls(weight=weight, changes=(own + soft, own + free))

    def change(self, moments: Array) -> Array:
        """`L(moments) - moments`."""
        moved = self._average(lambda x: moment_change(x, moments))
        return (1 - self.leak) * moved - self.leak * moments

    @property
    def mean_change(self) -> Array:
        """`[X, X]`, the matrix that moves the mean, less the identity and without discounting."""
        return self._average(lambda x: x)

    @property
    def mean(self) -> Array:
        """`[X, X]`, that matrix itself, with its part of the discount on second moments."""
        change = self.mean_change
        return (jnp.eye(len(change), dtype=change.dtype) + change) * (1 - self.leak) ** 0.5

    def adjoint(self) -> Jumps:
        """The map that takes a quadratic value one step back."""
        return dataclasses.replace(self, changes=tuple(x.T for x in self.changes))

    def discounted(self, leak: Array | float) -> Jumps:
        """This map times `1 - leak`."""
        return dataclasses.replace(self, leak=self.leak + (1 - self.leak) * leak)

    def in_units(self, units: Array) -> Jumps:
        """The same map, for moments that are divided by `outer(units, units)`."""
        ratios = units[None] / units[:, None]
        return dataclasses.replace(self, changes=tuple(x * ratios for x in self.changes))

    def matrix(self) -> Array:
        """`change` as a matrix that acts on the upper triangle of the moments."""
        identity = np.eye(len(self.changes[0]), dtype=self.changes[0].dtype)
        i, j = np.triu_indices(len(identity))

        def pair(x: Array | np.ndarray, y: Array) -> Array:
            left, right = x[i], y[j]
            return left[:, i] * right[:, j] + jnp.where((i != j)[None], left[:, j] * right[:, i], 0)

        moved = self._average(lambda x: pair(x, x + identity) + pair(identity, x))
        return (1 - self.leak) * moved - self.leak * jnp.eye(len(i), dtype=moved.dtype)

    def _average(self, function: Callable[[Array], Array]) -> Array:
        soft, free = map(function, self.changes)
        return self.weight * soft + (1 - self.weight) * free


class _Series(NamedTuple):
    """The `total` of the first `steps` terms of `M^k source M'^k`, and the next `power` of M."""

    total: Array
    power: Array
    steps: Array

    def doubled(self) -> _Series:
        """The series with twice the terms."""
        total, power, steps = self
        return _Series(total + product(power, total, power.T), product(power, power), 2 * steps)


class _Search(NamedTuple):
    """Where conjugate residuals stand, with the last few `steps` and their `images` under I - L."""

    solution: Array
    residual: Array
    steps: Array
    images: Array
    rounds: Array | int


def moment_change(change: Array, moments: Array) -> Array:
    """`M moments M' - moments` for `M = I + change` and symmetric moments."""
    moved = product(change, moments)
    return moved + moved.T + product(moved, change.T)


def settle(loop: Jumps, source: Array) -> Array:
    """Solves `X = loop(X) + source` for symmetric matrices, or gives NaN.

    A large loop is solved only if its mean is stable.
    """
    solution = lax.custom_linear_solve(
        lambda x: -loop.change(symmetric(x)),
        symmetric(source),
        lambda _, source: settle_within(loop, source, 0.0),
        lambda _, source: settle_within(loop.adjoint(), source, 0.0),
    )
    return symmetric(solution)


def settle_within(loop: Jumps, source: Array, tolerance: Numeric) -> Array:
    """`settle` without derivatives. A large loop may leave a residual of norm `tolerance`."""
    size, source = len(source), symmetric(source)
    if size > _MOST_DIRECT:
        return symmetric(_search(loop, source, tolerance))
    upper = np.triu_indices(size)
    places = np.zeros((size, size), np.int32)
    places[upper] = places.T[upper] = np.arange(len(upper[0]))
    return solve_linear(-loop.matrix(), source[upper], pivoting=True)[0][places]


def is_stable(loop: Jumps) -> Array:
    """Whether the loop is mean-square stable, by a margin that rounding cannot hide."""
    loop = lax.stop_gradient(loop)
    identity = jnp.eye(len(loop.mean), dtype=loop.mean.dtype)
    margin = _MARGIN_ULPS * jnp.finfo(identity.dtype).eps
    loop = loop.discounted(-margin)
    # Any residual of norm below 1 leaves the solution a Lyapunov function.
    found = settle_within(loop, identity, 0.5)
    # A marginal mode makes it so large that the sign of every other mode is only rounding.
    return is_definite(found - 2 * margin * identity * found)


def spread(matrix: Array, source: Array, most_steps: float | Array) -> tuple[Array, Array, Array]:
    """The variances that shocks of covariance `source` build up, until a mode has clearly grown.

    Returns:
        The variances `[X]`, the number of steps, and whether a mode has grown.
    """
    size, eps = len(matrix), jnp.finfo(matrix.dtype).eps

    def going(series: _Series) -> Array:
        total, power, steps = series
        growth = abs(diagonal(power).sum()) / (2 * size)
        undecided = (growth <= 1) & ((power**2).sum() > _NEGLECTED) & (steps < most_steps)
        return undecided | (steps < size) & (diagonal(total) == 0).any() & (growth * eps < 1)

    first = _Series(source, matrix, jnp.float32(1))
    total, power, steps = lax.while_loop(going, _Series.doubled, first)
    return diagonal(total), steps, abs(diagonal(power).sum()) > 2 * size


def _settle_one(matrix: Array, source: Array) -> Array:
    """Roughly solves `X = matrix X matrix' + source`, doubling its series' terms at each step."""

    def going(series: _Series) -> Array:
        size = (series.power**2).sum()
        return (size > _NEGLECTED) & (size < np.inf) & (series.steps < _MOST_TERMS)

    return lax.while_loop(going, _Series.doubled, _Series(source, matrix, jnp.float32(1))).total


def _search(loop: Jumps, source: Array, tolerance: Numeric) -> Array:
    """Conjugate residuals, preconditioned by the mean loop, which is the loop at weight 1."""
    mean = loop.mean
    goal = jnp.maximum(tolerance, 4 * jnp.finfo(source.dtype).eps * jnp.linalg.norm(source))

    def search(last: _Search) -> _Search:
        solution, residual, steps, images, rounds = last
        step = symmetric(_settle_one(mean, residual))
        image = -symmetric(loop.change(step))
        overlaps = (images * image[None]).sum((1, 2), keepdims=True)
        step, image = step - (overlaps * steps).sum(0), image - (overlaps * images).sum(0)
        length = jnp.linalg.norm(image)
        step, image, slot = step / length, image / length, rounds % _REMEMBERED
        along = (residual * image).sum()
        memory = steps.at[slot].set(step), images.at[slot].set(image)
        return _Search(solution + along * step, residual - along * image, *memory, rounds + 1)

    def going(last: _Search) -> Array:
        return (jnp.linalg.norm(last.residual) > goal) & (last.rounds < _MOST_SEARCHES)

    empty = jnp.zeros((_REMEMBERED, *source.shape), source.dtype)
    last = lax.while_loop(going, search, _Search(empty[0], source, empty, empty, 0))
    return jnp.where(jnp.linalg.norm(last.residual) <= goal, last.solution, np.nan)


@jax.custom_jvp
def spectral_radius(matrix: Array) -> Array:
    """The spectral radius of L, which is itself an eigenvalue, from its `Jumps.matrix`."""
    finite = jnp.isfinite(matrix).all()
    rate = one_at_a_time(lambda x: jnp.linalg.eigvals(x).real.max())(jnp.where(finite, matrix, 0))
    return jnp.where(finite, jnp.maximum(1 + rate, 0), np.nan)


@spectral_radius.defjvp
def _spectral_radius_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    radius = spectral_radius(*primals)
    refusal = "The mean-square radius has only a first derivative."
    slope = not_differentiable(one_at_a_time(_radius_slope), refusal)(*primals, radius)
    return radius, (slope * tangents[0]).sum()


def _radius_slope(matrix: Array, radius: Array) -> Array:
    """From that eigenvalue's own two vectors, since the others are often defective."""
    eps = jnp.finfo(matrix.dtype).eps
    shift = radius - 1 + 4 * eps + eps ** (2 / 3) * jnp.minimum(radius, abs(radius - 1))
    factors = jax.scipy.linalg.lu_factor(shift * jnp.eye(len(matrix), dtype=radius.dtype) - matrix)
    i, j = np.triu_indices(int((2 * len(matrix)) ** 0.5))
    left = right = jnp.asarray(i == j, matrix.dtype)
    for _ in range(_INVERSE_ITERATIONS):
        right = jax.scipy.linalg.lu_solve(factors, right)
        left = jax.scipy.linalg.lu_solve(factors, left, trans=1)
        left, right = left / abs(left).max(), right / abs(right).max()
    return jnp.outer(left, right) / (left * right).sum()


def working_size(states: int, inputs: int) -> int:
    """About how many numbers a design or an exact score keeps at work."""
    matrices = (1 + states + inputs) ** 2
    if states > _MOST_DIRECT:
        return max(2 * _REMEMBERED * matrices, MAX_WIDTH + 1)
    return (states * (states + 1) // 2) ** 2 + matrices
