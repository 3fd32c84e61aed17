"""Float64 inside a float32 program, under every transform."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from dfpd_jax.xla.widening import in_float64


@in_float64
def growth(rate, count):
    """Float32 would round `1 + 1e-9 * rate` to 1."""
    total, _ = jax.lax.scan(lambda x, _: (x * (1 + 1e-9 * rate), None), jnp.ones(()), length=10)
    return {"gain": 1e8 * (total - 1) * rate * count, "grows": total > 1}


def test_values_and_derivatives_keep_float64s_digits_and_come_back_as_float32():
    def gain(rate):
        return growth(rate, 3)["gain"]

    rates = np.array([1.0, 2.0], np.float32)
    with jax.enable_x64(False):
        assert growth(rates[0], 3)["grows"]
        for function, truth in [
            (gain, 3 * rates**2),
            (jax.grad(gain), 6 * rates),
            (jax.jacfwd(jax.jit(gain)), 6 * rates),
            (jax.grad(jax.grad(gain)), [6, 6]),
        ]:
            found = jax.jit(jax.vmap(function))(rates)
            assert found.dtype == np.float32
            assert_allclose(found, truth, rtol=1e-6)
