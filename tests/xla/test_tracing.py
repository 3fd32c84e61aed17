"""What depends on what, where a number travels by a ref and not by a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import dfpd_jax as dfpd
from dfpd_jax.xla.executables import Batched
from tests.xla.agents import Drawer, two_states

KEY = jax.random.key(0)
WRITES = {
    "set": lambda ref, x: jax.ref.set(ref, ..., x),
    "add": lambda ref, x: jax.ref.addupdate(ref, ..., x),
    "jit": jax.jit(lambda ref, x: jax.ref.addupdate(ref, ..., x)),
    "scan": lambda ref, x: lax.fori_loop(0, 2, lambda *_: jax.ref.set(ref, ..., x), None),
    "cond": lambda ref, x: lax.cond(x > 0.5, lambda: jax.ref.set(ref, ..., 1.0), lambda: None),
    "while": lambda ref, x: lax.while_loop(lambda n: n < x, lambda n: count(ref, n), 0.0),
}


def count(ref, n):
    ref[...] += 1
    return n + 1


def by_ref(write, x):
    ref = jax.new_ref(jnp.zeros(()))
    WRITES[write](ref, x)
    return ref[...]


def from_the_step_before(x):
    ref = jax.new_ref(jnp.zeros(()))
    return lax.scan(lambda *_: (jax.ref.swap(ref, ..., x), None), 0.0, length=2)[0]


def coin(chance):
    return jnp.stack([1 - chance, chance])


def reached(function):
    return Batched(function, 1.0, 1.0).reached()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: lambda x: lax.map(f, x[None])],
    ids=["bare", "called", "scanned"],
)
def test_a_result_depends_on_what_was_written_to_a_ref(write, wrap):
    passed = wrap(lambda x: by_ref(write, x))
    assert reached(lambda x, y: (passed(x), passed(y))) == [True, False]


def test_a_loop_reads_what_an_earlier_step_wrote():
    assert reached(lambda *both: tuple(map(from_the_step_before, both))) == [True, False]


def test_python_may_hand_back_what_it_was_given_but_logging_changes_nothing():
    kept = []

    def logged(x, y):
        io_callback(kept.append, None, x)
        jax.debug.print("{}", x)
        return y

    assert reached(logged) == [False]
    assert reached(lambda x, y: logged(x, y) + io_callback(kept.pop, y)) == [True]


@pytest.mark.parametrize("write", sorted(WRITES.keys() - {"cond"}))  # `jax.vmap` refuses that one.
def test_many_numbers_that_pass_through_a_ref_get_no_gradient_of_zero(write):
    def score(x):
        agent = Drawer(lambda key, t, state: coin(by_ref(write, x.mean())))
        return dfpd.evaluate(KEY, two_states(), agent).cost

    with pytest.raises(ValueError, match=r"cannot be found.*a write to a ref at .*test_tracing"):
        jax.eval_shape(jax.grad(score), jnp.zeros(100))


@pytest.mark.slow
def test_a_few_numbers_that_pass_through_a_ref_get_their_gradient():
    problem = two_states(5)

    def score(x):
        def rule(key, t, state):
            return coin(by_ref("add", x[state] * jax.random.uniform(key)))

        return dfpd.evaluate(KEY, problem, Drawer(rule), runs=20_000).stage_cost

    x = jnp.array([0.5, 0.8])
    truth = jax.grad(lambda x: dfpd.evaluate_exact(problem, coin(x / 2).T).stage_cost)(x)
    np.testing.assert_allclose(jax.jit(jax.grad(score))(x), truth, rtol=0.1)
