"""Dense linear systems: spelt out if they are small, and by LAPACK, never in a batch, if not."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax

from dfpd_jax.xla.operations import SMALL, dot


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` loop over `function` on a CPU. The result cannot be differentiated.

    A batched LAPACK routine waits for helpers from XLA's threads. If as many run at once as there
    are threads, they wait for ever. And a batched solver takes every branch, however rarely needed.
    """
    if jax.default_backend() != "cpu":
        return function
    return jax.jit(jax.custom_batching.sequential_vmap(lambda *args: function(*args)))


def factorise(matrix: Array) -> tuple[Callable[[Array], Array], Array]:
    """A function that solves systems with `matrix`, and the size of its smallest pivot."""
    factors = one_at_a_time(jax.scipy.linalg.lu_factor)(lax.stop_gradient(matrix))

    def substitute(_: Any, vector: Array, transposed: int) -> Array:
        return one_at_a_time(lambda *x: jax.scipy.linalg.lu_solve(*x, transposed))(factors, vector)

    def solve(vector: Array) -> Array:
        ways = (functools.partial(substitute, transposed=flag) for flag in (0, 1))
        return lax.custom_linear_solve(functools.partial(dot, matrix), vector, *ways)

    return solve, jnp.abs(jnp.diag(factors[0])).min()


def solve_linear(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """Solves a system whose leading minors are positive, and gives its smallest pivot's size."""
    size = len(vector)
    if size > SMALL:
        solve, pivot = factorise(matrix)
        return solve(vector), pivot
    pivots = []
    for k, unit in enumerate(np.eye(size, dtype=vector.dtype)):
        column, matrix = matrix[:, 0], matrix[:, 1:]
        pivots.append(column[k])
        factor = (column - unit) * (1 / column[k])
        matrix = matrix - factor[:, None] * matrix[k][None]
        vector = vector - factor * vector[k]
    return vector, functools.reduce(lax.min, pivots)
