import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dfpd_jax.xla.philox import PHILOX


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("x64", [False, True])
def test_the_numbers_are_those_of_jax(x64, looped, request):
    before = jax.config.read("jax_disable_most_optimizations")
    request.addfinalizer(lambda: jax.config.update("jax_disable_most_optimizations", before))
    jax.config.update("jax_disable_most_optimizations", looped)

    def draw(impl):
        def one(data, number):
            key = jax.random.fold_in(jax.random.wrap_key_data(data, impl=impl), number)
            return jax.random.key_data(key), jax.random.bits(key, (3, 2), np.uint32)

        words = np.random.default_rng(0).integers(2**32, size=(50, 3), dtype=np.uint32)
        return jax.jit(jax.vmap(one))(words[:, :2], words[:, 2])

    with jax.enable_x64(x64):
        jax.tree.map(assert_array_equal, draw(PHILOX), draw("philox4x32"))
