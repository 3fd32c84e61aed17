"""Markov chains: the transitions from state to state that a rule makes of a model."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.records import record
from dfpd_jax.tabular.transitions import SparseModel, Transitions, dense, expect, is_sparse
from dfpd_jax.xla.operations import dot, take
from dfpd_jax.xla.reductions import row_sum

# Up to this many states, a sparse chain's equations are better solved as a matrix, of 2 MiB.
_DIRECT_STATES = 512


@record
class DenseChain:
    """A chain as a matrix `[S, S]`."""

    matrix: Array

    def pull(self, vector: Array) -> Array:
        """`[S]`, the expectation of `vector` one step on."""
        return dot(self.matrix, vector)

    def push(self, distribution: Array) -> Array:
        """`[S]`, where one step takes `distribution`."""
        return dot(self.matrix.T, distribution)


@record
class SparseChain:
    """A chain as a sparse model and a weight for each of its rows, `[S, A]`."""

    model: SparseModel
    weights: Array

    @property
    def matrix(self) -> Array:
        """`[S, S]`, for a small chain."""
        rows = jax.tree.map(lambda x: x.reshape(len(x), 1, -1), self._weighted)
        return dense(rows)[:, 0]

    def pull(self, vector: Array) -> Array:
        """`[S]`, the expectation of `vector` one step on."""
        return row_sum(expect(self.model, vector, self.weights))

    def push(self, distribution: Array) -> Array:
        """`[S]`, where one step takes `distribution`."""
        flows = distribution[:, None, None] * self._weighted.probabilities
        return jnp.zeros(len(flows), flows.dtype).at[self.model.successors].add(flows)

    def highest(self, numbers: Array) -> Array:
        """`[S]`, the greatest of `numbers` one step on. It may count the state's own too."""
        possible = (self.weights > 0)[..., None] & (self.model.probabilities > 0)
        following = take(numbers, self.model.successors)
        return jnp.where(possible, following, numbers[:, None, None]).max((1, 2))

    @property
    def _weighted(self) -> SparseModel:
        probabilities = self.weights[..., None] * self.model.probabilities
        return SparseModel(successors=self.model.successors, probabilities=probabilities)


Chain = DenseChain | SparseChain


def chain_of(model: Transitions, weights: Array) -> Chain:
    """The chain that takes each of a model's rows with its weight, `[S, A]`."""
    if is_sparse(model):
        return SparseChain(model=model, weights=weights)
    return DenseChain(matrix=(weights[..., None] * model).sum(1))


def chain_of_actions(model: SparseModel, weights: Array, actions: Array) -> Chain:
    """The chain that takes only the row of each state's action, `[S]`, and so is quicker."""
    states, count = weights.shape
    rows = (np.arange(states, dtype=np.int32) * count + actions.astype(np.int32))[:, None]
    chosen = jax.tree.map(lambda x: take(x.reshape(-1, *x.shape[2:]), rows), (model, weights))
    return chain_of(*chosen)


def is_matrix_free(model: Transitions) -> bool:
    """Whether the equations of a model's chains are to be solved without forming a matrix."""
    return is_sparse(model) and model.shape[0] > _DIRECT_STATES


def flood(spread: Callable[[Array], Array], seeds: Array) -> Array:
    """`[S]`, marks or whole numbers raised from `seeds` to `spread(found)`, until none rises."""

    def widen(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        found, _ = pair
        return jnp.maximum(found, spread(found)), found

    start = seeds, jnp.zeros_like(seeds)
    return jax.lax.while_loop(lambda pair: (pair[0] != pair[1]).any(), widen, start)[0]
