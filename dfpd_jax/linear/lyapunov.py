"""The second moments of a loop that jumps at random between two matrices.

A step maps them by L(X) = sum_b share_b M_b X M_b'. The loop is mean-square stable if the spectral
radius of L is below 1, and then X = L(X) + Q has one solution.
"""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.core.batching import MAX_WIDTH
from dfpd_jax.core.records import record
from dfpd_jax.core.systems import one_at_a_time
from dfpd_jax.core.tracing import not_differentiable
from dfpd_jax.linear.algebra import is_definite, product, solve_square, symmetric

# Up to this many states, L is written out as a matrix.
_MOST_DIRECT = 12
_MOST_DOUBLINGS = 48
_MOST_SEARCHES = 200
_REMEMBERED = 8
# The share of its series that the preconditioner may leave out.
_NEGLECTED = 1e-4
_INVERSE_ITERATIONS = 3


@record
class Jumps:
    """The map L.

    Attributes:
        shares: Two numbers. They are the pointer's probabilities, or a multiple of them.
        matrices: Two closed-loop matrices, `[X, X]`.
    """

    shares: tuple[Array, ...]
    matrices: tuple[Array, ...]

    @classmethod
    def of(cls, weight: Array, soft: Array, free: Array) -> "Jumps":
        """The loop that follows `soft` with probability `weight`, and otherwise `free`."""
        return cls(shares=(weight, 1 - weight), matrices=(soft, free))

    def __call__(self, moments: Array) -> Array:
        """`L(moments)`."""
        (p, q), (a, b) = self.shares, self.matrices
        return p * product(a, moments, a.T) + q * product(b, moments, b.T)

    @property
    def mean(self) -> Array:
        """`[X, X]`, the matrix that moves the mean."""
        (p, q), (a, b) = self.shares, self.matrices
        return p * a + q * b

    def adjoint(self, discount: Any = 1) -> "Jumps":
        """The map that takes a quadratic value one step back, and discounts it."""
        return Jumps(
            shares=tuple(discount * x for x in self.shares),
            matrices=tuple(x.T for x in self.matrices),
        )

    def in_units(self, units: Array) -> "Jumps":
        """The same map, for moments that are divided by `outer(units, units)`."""
        ratios = units[None] / units[:, None]
        return Jumps(shares=self.shares, matrices=tuple(x * ratios for x in self.matrices))

    def matrix(self) -> Array:
        """L as a matrix that acts on the upper triangle of the moments."""
        i, j = np.triu_indices(len(self.matrices[0]))
        (p, q), (a, b) = self.shares, self.matrices

        def square(x: Array) -> Array:
            left, right = x[i], x[j]
            return left[:, i] * right[:, j] + jnp.where((i != j)[None], left[:, j] * right[:, i], 0)

        return p * square(a) + q * square(b)


def settle(loop: Jumps, source: Array) -> Array:
    """Solves `X = loop(X) + source` for symmetric matrices, or gives NaN.

    A large loop is solved only if its mean is stable.
    """
    solution = lax.custom_linear_solve(
        lambda x: x - loop(x),
        symmetric(source),
        lambda _, source: settle_within(loop, source, 0.0),
        lambda _, source: settle_within(loop.adjoint(), source, 0.0),
    )
    return symmetric(solution)


def settle_within(loop: Jumps, source: Array, tolerance: Any) -> Array:
    """`settle` without derivatives. A large loop may leave a residual of norm `tolerance`."""
    size, source = len(source), symmetric(source)
    if size > _MOST_DIRECT:
        return symmetric(_search(loop, source, tolerance))
    upper = np.triu_indices(size)
    places = np.zeros((size, size), np.int32)
    places[upper] = places.T[upper] = np.arange(len(upper[0]))
    identity = jnp.eye(len(upper[0]), dtype=source.dtype)
    return solve_square(identity - loop.matrix(), source[upper])[places]


def is_stable(loop: Jumps) -> Array:
    """Whether the loop is mean-square stable, by a margin that rounding cannot hide."""
    loop = lax.stop_gradient(loop)
    identity = jnp.eye(len(loop.mean), dtype=loop.mean.dtype)
    # Any residual of norm below 1 leaves the solution a Lyapunov function.
    moments = settle_within(loop, identity, 0.5)
    return is_definite(moments) & (moments.max() * jnp.finfo(moments.dtype).eps < 0.25)


def _settle_one(matrix: Array, source: Array) -> Array:
    """Roughly solves `X = matrix X matrix' + source`, doubling its series' terms at each step."""

    def going(carry: Any) -> Array:
        size = (carry[1] ** 2).sum()
        return (size > _NEGLECTED) & (size < np.inf) & (carry[2] < _MOST_DOUBLINGS)

    def double(carry: Any) -> Any:
        total, power, count = carry
        return total + product(power, total, power.T), product(power, power), count + 1

    return lax.while_loop(going, double, (source, matrix, 0))[0]


def _search(loop: Jumps, source: Array, tolerance: Any) -> Array:
    """Conjugate residuals, preconditioned by the mean loop, which is the loop at weight 1."""
    total = sum(loop.shares)
    mean = loop.mean * lax.rsqrt(jnp.where(total > 0, total, 1))
    goal = jnp.maximum(tolerance, 4 * jnp.finfo(source.dtype).eps * jnp.linalg.norm(source))

    def search(carry: Any) -> Any:
        solution, residual, steps, images, count = carry
        step = _settle_one(mean, residual)
        image = step - loop(step)
        overlaps = (images * image[None]).sum((1, 2), keepdims=True)
        step, image = step - (overlaps * steps).sum(0), image - (overlaps * images).sum(0)
        length = jnp.linalg.norm(image)
        step, image, slot = step / length, image / length, count % _REMEMBERED
        along = (residual * image).sum()
        memory = steps.at[slot].set(step), images.at[slot].set(image)
        return solution + along * step, residual - along * image, *memory, count + 1

    def going(carry: Any) -> Array:
        return (jnp.linalg.norm(carry[1]) > goal) & (carry[4] < _MOST_SEARCHES)

    empty = jnp.zeros((_REMEMBERED, *source.shape), source.dtype)
    solution, residual, *_ = lax.while_loop(going, search, (empty[0], source, empty, empty, 0))
    return jnp.where(jnp.linalg.norm(residual) <= goal, solution, np.nan)


@jax.custom_jvp
def spectral_radius(matrix: Array) -> Array:
    """The spectral radius of a `Jumps.matrix`, which is itself an eigenvalue."""
    finite = jnp.isfinite(matrix).all()
    radius = one_at_a_time(lambda x: abs(jnp.linalg.eigvals(x)).max())(jnp.where(finite, matrix, 0))
    return jnp.where(finite, radius, np.nan)


@spectral_radius.defjvp
def _spectral_radius_jvp(primals: Any, tangents: Any) -> Any:
    radius = spectral_radius(*primals)
    refusal = "The mean-square radius has only a first derivative."
    slope = not_differentiable(one_at_a_time(_radius_slope), refusal)(*primals, radius)
    return radius, (slope * tangents[0]).sum()


def _radius_slope(matrix: Array, radius: Array) -> Array:
    """From that eigenvalue's own two vectors, since the others are often defective."""
    eps = jnp.finfo(matrix.dtype).eps
    shift = radius + eps ** (2 / 3) * jnp.maximum(radius, eps)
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
