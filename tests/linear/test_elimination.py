import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dfpd_jax.xla.elimination import solve_linear


@pytest.mark.parametrize("size", [1, 5, 80])
def test_pivoting_solves_a_system_in_any_order_and_units_with_its_derivatives(size):
    rng = np.random.default_rng(size)
    matrix = np.roll(np.eye(size) + np.triu(rng.normal(size=(size, size)), 1) / size, 1, 0)
    matrix, vector = 1e20 * matrix, 1e20 * rng.normal(size=size)

    def derivatives(solve):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(solve(*x)).sum(), (0, 1)))

    ours = derivatives(lambda *x: solve_linear(*x, pivoting=True)[0])(matrix, vector)
    truth = derivatives(jnp.linalg.solve)(matrix, vector)
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-9), ours, truth)
    assert_allclose(solve_linear(matrix, vector, pivoting=True)[1], 1e20)
