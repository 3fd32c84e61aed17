import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dfpd_jax.core import sampling
from dfpd_jax.xla import elimination, operations
from dfpd_jax.xla.batching import batched_well


@pytest.mark.parametrize("size", [1, 2, 7, 30])
def test_linear_systems(size):
    rng = np.random.default_rng(size)
    matrix, vector = (
        np.eye(size) - rng.dirichlet(np.ones(size), size) + 1 / size,
        rng.normal(size=size),
    )
    solution, pivot = jax.jit(elimination.solve_linear)(matrix, vector)
    assert_allclose(solution, np.linalg.solve(matrix, vector))
    assert pivot > 0.01


@pytest.mark.parametrize("size", [5, 300])
def test_running_sums_give_no_mass_to_zeros(size):
    rng = np.random.default_rng(0)
    x = (rng.random((200, size)) * (rng.random((200, size)) < 0.5)).astype(np.float32)
    masses = np.diff(operations.cumulate(x), prepend=0)
    assert (masses[x == 0] == 0).all()
    assert_allclose(masses, x, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_derived_keys_give_independent_uniform_numbers(dtype):
    def numbers(seed):
        key = jax.random.key(seed)
        keys = [
            sampling.derive(sampling.derive(key, stream), t)
            for stream in range(3)
            for t in range(3)
        ]
        return [
            sampling.uniform(k, dtype) for k in [key, *keys, *(sampling.derive(k, 1) for k in keys)]
        ]

    samples = np.array(jax.jit(jax.vmap(numbers))(np.arange(40_000)))
    assert abs(samples.mean(1) - 0.5).max() < 4.5 * (12 * 40_000) ** -0.5
    assert abs(np.corrcoef(samples) - np.eye(len(samples))).max() < 4.5 / 200


def test_a_batch_of_large_systems_never_reaches_lapack_as_a_batch():
    """Two batched LAPACK calls at once can deadlock."""
    rng = np.random.default_rng(0)
    matrices, vector = rng.normal(size=(9, 30, 30)), rng.normal(size=30)

    def total(matrix):
        return elimination.solve_linear(matrix, vector)[0].sum()

    def truth(matrix):
        return jax.numpy.linalg.solve(matrix, vector).sum()

    for ours, theirs in ((batched_well(total, 900), truth), (jax.grad(total), jax.grad(truth))):
        batch = jax.jit(jax.vmap(ours))
        assert_allclose(batch(matrices), jax.lax.map(theirs, matrices), rtol=1e-8)
        calls = [line for line in batch.lower(matrices).as_text().splitlines() if "@lapack" in line]
        assert calls or jax.default_backend() != "cpu"
        assert not any("9x30" in line for line in calls)
