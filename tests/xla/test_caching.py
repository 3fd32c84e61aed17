"""A user's code reads its values as they are now, whatever JAX and we remember."""

import functools
import gc
import itertools
import types
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.xla import caching
from tests.compilations import count_compilations, persistent_cache
from tests.xla.agents import Chooser, two_states

KEY = jax.random.key(0)


def readers(notebook):
    """Ways to add the notebook's number to `x`, through functions that outlive their calls."""

    def add(x):
        return x + notebook.number

    def scanned(x, _):
        return add(x), None

    def looped(state):
        return state[0] + 1, add(state[1])

    def counted(_, x):
        return add(x)

    class Adder:
        def __call__(self, x):
            return add(x)

    jitted, partial, instance = jax.jit(add), functools.partial(add), jax.jit(Adder())
    return {
        "scan": lambda x: lax.scan(scanned, x, length=1)[0],
        "cond": lambda x: lax.cond(x < 100, add, jnp.sin, x),
        "while": lambda x: lax.while_loop(lambda state: state[0] < 1, looped, (0, x))[1],
        "fori": lambda x: lax.fori_loop(0, 1, counted, x),
        "jit": jitted,
        "nested": lambda x: lax.map(jitted, x[None])[0],
        "partial": lambda x: lax.switch(x.astype(int), [partial, partial], x),
        "instance": instance,
        "checkpoint": jax.checkpoint(add),
    }


class Counter:
    """A problem whose one measure is `read(0)`."""

    steps = 2

    def __init__(self, read):
        self.read = read

    def reset(self, key):
        return 0.0

    def step(self, key, t, state, action):
        return state, False

    def measure(self, t, state, decision, next_state):
        return {"seen": self.read(jnp.asarray(state))}


IDLE = Chooser(lambda key: jnp.int32(0))
VERBS = {
    "evaluate": lambda read: dfpd.evaluate(KEY, Counter(read), IDLE, runs=8).seen,
    "simulate": lambda read: dfpd.simulate(KEY, Counter(read), IDLE).measures["seen"],
    "sweep": lambda read: dfpd.sweep(KEY, lambda key, x: read(x), {"x": [0.0]}).value,
    "swept score": lambda read: (
        dfpd.sweep(KEY, lambda key: dfpd.evaluate(key, Counter(read), IDLE, runs=1), {}).seen
    ),
    "tune": lambda read: dfpd.tune(
        KEY, lambda key, x: read(-x) ** 2, {"x": 0.5}, starts=1
    ).parameters["x"],
}


@pytest.mark.parametrize(
    ("verb", "way"),
    [
        *(("sweep", way) for way in readers(None)),
        *itertools.product(["evaluate", "simulate"], ["scan", "cond", "while", "jit"]),
        ("swept score", "scan"),
        ("tune", "jit"),
    ],
)
@pytest.mark.slow
def test_a_changed_global_is_seen_inside_a_body(verb, way):
    notebook = types.SimpleNamespace(number=1.0)
    call = functools.partial(VERBS[verb], readers(notebook)[way])
    assert_allclose(call(), 1)
    assert count_compilations(call) == 0
    notebook.number = np.array(2.0)
    assert_allclose(call(), 2)
    notebook.number[...] = 3
    assert_allclose(call(), 3)


def test_a_changed_global_is_seen_in_an_exact_gradient():
    notebook = types.SimpleNamespace(number=1.0)
    read = readers(notebook)["jit"]

    @dfpd.record
    class Known(Counter):
        scale: float

        def read(self, x):
            return self.scale * read(x)

        def expectation(self, agent):
            return {"seen": self.read(jnp.zeros(()))}

    @dfpd.record
    class Idle(Chooser):
        choose = staticmethod(IDLE.choose)

    slope = jax.grad(lambda x: dfpd.evaluate(KEY, Known(scale=x), Idle(), runs=8).seen)
    for notebook.number in (1.0, 2.0):
        assert slope(0.5) == notebook.number


def test_a_gradient_reaches_a_python_number_that_an_object_closes_over():
    def seen(scale):
        return VERBS["evaluate"](lambda x: scale * (x + 3))

    assert_allclose(jax.grad(seen)(1.0), 3)


def test_a_ref_from_outside_is_read_as_it_is_now_and_cannot_be_written():
    ref = jax.new_ref(jnp.ones(()))
    for number in (1.0, 2.0):
        ref[...] = number
        for verb in ("evaluate", "swept score"):
            assert_allclose(VERBS[verb](lambda x: x + ref[...]), number)
    with pytest.raises(ValueError, match="cannot write to a ref"):
        VERBS["evaluate"](lambda x: jax.ref.swap(ref, ..., x))
    assert ref[...] == 2


def test_the_librarys_own_code_needs_no_second_trace():
    problem = two_states()

    def experiment(key, weight):
        plan = dfpd.solve(problem.true_model, problem.ideal, weight=weight, gamma=0.9)
        learning = dfpd.adaptive_agent(problem.ideal, dfpd.dirichlet(), weight=weight)
        return dfpd.evaluate_exact(problem, plan), dfpd.evaluate(key, problem, learning, runs=1)

    assert caching.trace_afresh(experiment, KEY, 0.5).moment is None


def test_the_traces_of_past_moments_are_let_go(monkeypatch):
    cleared, read = [], readers(types.SimpleNamespace(number=1.0))["jit"]
    monkeypatch.setattr(caching, "_MOMENTS_KEPT", 3)
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for _ in range(6):
        caching.trace_afresh(read, 0.0)
    assert len(cleared) == 2


def scaled(holder, x):
    return holder.number * x


def bound(holder, function=scaled):
    return caching.bind_objects(lambda holder: (scaled(holder, 1.0), ()), function, holder)


class Holder:
    def __init__(self, number):
        self.number = number


def test_equal_objects_share_one_trace():
    chex.clear_trace_counter()
    once = chex.assert_max_traces(scaled, 1)
    assert [bound(Holder(2.0), once)(x) for x in (3.0, 4.0)] == [6, 8]


def test_a_new_shape_is_traced_from_the_objects_of_its_own_call():
    first = Holder(5.0)
    assert bound(first)(1.0) == 5
    first.number = 7.0
    assert_allclose(bound(Holder(5.0))(np.ones(2)), 5)


def test_code_that_leaves_the_cache_lets_go_of_its_objects():
    holder = Holder(11.0)
    assert bound(holder)(1.0) == 11
    held = weakref.ref(holder)
    del holder
    for number in range(caching._ENTRIES_KEPT):
        caching.remembered(number, object)
    gc.collect()
    assert held() is None


def test_a_truncated_file_in_the_compilation_cache_is_compiled_again(tmp_path):
    def sweep():
        jax.clear_caches()
        caching._entry.cache_clear()
        return dfpd.sweep(KEY, lambda key, x: 2 * x, {"x": [1.5]}).value.item()

    with persistent_cache(str(tmp_path)):
        sweep()
        for path in tmp_path.iterdir():
            path.write_bytes(path.read_bytes()[:100])
        with pytest.warns(UserWarning, match="Error reading persistent compilation cache"):
            assert sweep() == 3
