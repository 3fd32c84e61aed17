import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests.compilations import count_compilations

KEY = jax.random.key(0)
LAYER = {"w": np.array([1.0, -2.0, 0.5]), "b": (0.25,), "power": 2, "squash": jnp.tanh}


def objective(key, layer, gain):
    inputs = jax.random.normal(key, (3,))
    output = layer["squash"](inputs @ layer["w"] + layer["b"][0])
    return gain * output ** layer["power"], {"output": output, "small": abs(output) < 0.99}


def noisy(key, x):
    return jnp.sum((x + jax.random.normal(key, jnp.shape(x))) ** 2)


def test_means_and_errors_are_those_of_the_repeats():
    found = dfpd.gradient(KEY, objective, {"layer": LAYER, "gain": 3}, repeats=5, has_aux=True)
    x = np.array([jax.random.normal(jax.random.fold_in(KEY, i), (3,)) for i in range(5)])
    y = np.tanh(x @ LAYER["w"] + 0.25)
    inner = 6 * y * (1 - y**2)
    for mean, error, samples in [
        (found.value, found.value_error, 3 * y**2),
        (found.gradient["gain"], found.error["gain"], y**2),
        (found.gradient["layer"]["w"], found.error["layer"]["w"], inner[:, None] * x),
        (found.gradient["layer"]["b"][0], found.error["layer"]["b"][0], inner),
    ]:
        assert_allclose(mean, samples.mean(0))
        assert_allclose(error, samples.std(0, ddof=1) / np.sqrt(5))
    assert found.gradient["layer"]["power"] is found.error["layer"]["squash"] is None
    assert_allclose(found.aux["output"], y.mean())
    assert found.aux["small"] == all(abs(y) < 0.99)
    assert repr(found).splitlines()[0] == "Gradient: the mean of 5 repeats"
    assert "layer  4 numbers of length" in repr(found)


def test_an_objective_that_ignores_its_key_has_no_error():
    for repeats in (1, 8):
        found = dfpd.gradient(KEY, lambda key, x: x**3, {"x": 0.1}, repeats=repeats)
        assert_allclose(found.gradient["x"], 0.03)
        assert found.error["x"] == found.value_error == 0


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_errors_in_float32_hold_in_any_units(scale):
    with jax.enable_x64(False):
        plain = dfpd.gradient(KEY, noisy, {"x": 1.0})
        scaled = dfpd.gradient(KEY, lambda key, x: scale * noisy(key, x), {"x": 1.0})
        assert scaled.error["x"].dtype == np.float32
        assert_allclose(scaled.error["x"] / scale, plain.error["x"], rtol=1e-5)


def test_more_repeats_compile_nothing_and_take_no_more_memory():
    def peak(repeats):
        tracemalloc.start()
        dfpd.gradient(KEY, noisy, {"x": np.ones(10_000)}, repeats=repeats)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)
    assert count_compilations(peak, 20) == 0
    assert peak(400) < peak(40) + 40 * 80_000


def test_under_jit_vmap_and_grad():
    def at(x):
        return dfpd.gradient(KEY, noisy, {"x": x})

    def closed_over(scale):
        return dfpd.gradient(KEY, lambda key, x: scale * noisy(key, x), {"x": 1.0}).gradient["x"]

    plain = at(1.0)
    for other in jax.jit(at)(1.0), jax.jit(lambda: at(1.0))():
        jax.tree.map(assert_allclose, other, plain)
    assert_allclose(jax.grad(lambda x: at(x).value)(1.0), plain.gradient["x"])
    assert_allclose(jax.grad(closed_over)(5.0), plain.gradient["x"])
    batch = jax.vmap(at)(jnp.array([1.0, np.inf]))
    assert_allclose(batch.error["x"], [plain.error["x"], np.nan])
    assert batch.converged.tolist() == [True, False]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (noisy, {"repeats": 1}, "repeats must be 2 or more"),
        (noisy, {"repeats": 0}, "repeats must be a positive"),
        (noisy, {"has_aux": True}, r"must return a pair \(value, aux\)"),
        (noisy, {"parameters": [1.0]}, "parameters must map"),
        (noisy, {"parameters": {"x": {"size": 3}}}, "x holds no floating-point number"),
        (noisy, {"parameters": {"x": {"z": 1j}}}, "x.z must hold real numbers"),
        (noisy, {"parameters": {"x": "text"}}, "x must hold real numbers"),
        (lambda key, x: (x, x), {}, "pass has_aux=True"),
        (lambda key, x: (x, "text"), {"has_aux": True}, "extra values must be numbers"),
        (lambda key, x: x * jnp.ones(2), {}, r"one real number.*shape \(2,\)"),
        (lambda key, x: jnp.log(x), {}, "objective is not finite at repeat 0"),
        (lambda key, x: jnp.sqrt(x), {}, "gradient in x is not finite"),
    ],
)
def test_bad_input(function, options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.gradient(KEY, function, **{"parameters": {"x": 0.0}} | options)
