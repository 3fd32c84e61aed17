"""The fast `vmap` gives what `jax.vmap` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from dfpd_jax.xla import lanes, reductions, totals
from dfpd_jax.xla.batching import batched_well
from tests.xla import programs
from tests.xla.agents import Chooser, two_states

KEY = jax.random.key(0)
TABLE = np.arange(30.0).reshape(5, 6)


def loops(x, n):
    def step(carry, row):
        total, previous, count = carry
        return (total + previous, row * x[0, 0], count + 1), (count, total)

    start = jnp.zeros(6), jnp.zeros(6), 0
    scanned = lax.scan(step, start, TABLE, reverse=True), lax.scan(lambda c, r: (c + r, c), x[0], x)
    return scanned, lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, x))


def folds(x, n):
    holed = jnp.where(n == 2, x.at[1, 3].set(np.nan), x)
    shared = jnp.exp(holed) * holed + 1
    whole = (shared > 1).sum(1) * n + n * n
    results = [
        f(shared, axis)
        for f in (jnp.sum, jnp.min, jnp.max, jnp.any, jnp.all)
        for axis in (0, 1, None)
    ]
    return results, whole + whole.max(), x[:0].sum(0), x.argmin(1), jnp.cumsum(x, 1)


def shapes(x, n):
    joined = jnp.concatenate([x, np.ones((1, 11))]).T.reshape(2, -1)
    return (
        joined,
        jnp.stack([x, 2 * x])[:, ::-1, 1:9:2],
        jnp.asarray(TABLE)[n],
        x.at[n % 3].add(1),
        7.0,
    )


def others(x, n):
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), n), (3,))
    branch = lax.cond(n > 1, jnp.sin, jax.nn.relu, x)
    slope = jax.grad(lambda x: jax.nn.logsumexp(x) ** 2)(x)
    shared = lax.cond(TABLE.sum() > 0, lambda: (jax.checkpoint(jnp.cos)(x), 2.0), lambda: (x, 1.0))
    rows = reductions.row_min(jnp.tile(x, (50, 1))), reductions.computed_once(x)
    return (
        shared,
        rows,
        x.at[jnp.array([n, 1, 1])].add(x),
        noise,
        branch,
        slope,
        jnp.linalg.solve(x @ x.T, noise),
        jnp.sort(x),
        jnp.clip(x, -1, n),
    )


@pytest.mark.parametrize("function", [loops, folds, shapes, others])
@pytest.mark.parametrize(("size", "width"), [(3, 10), (11, 10), (203, 4000), (11, 10**7)])
@pytest.mark.slow
def test_matches_one_instance_at_a_time(function, size, width):
    rng = np.random.default_rng(0)
    x, n = rng.normal(size=(size, 3, 11)), rng.integers(5, size=size)
    results = jax.jit(jax.vmap(batched_well(function, width)))(x, n)
    expected = lax.map(lambda args: function(*args), (x, n))
    for a, b in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(a, b, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("length", [4, 5000])
def test_nested_vmaps_over_different_arguments(length):
    def nest(function):
        inner = jax.vmap(function, (None, 0, 0, None))
        return jax.vmap(jax.vmap(inner, (1, None, 0, None)), (None, None, None, 0))

    def function(table, a, b, c):
        return table[:3] * a + b * c

    rng = np.random.default_rng(1)
    args = rng.normal(size=(length, 6)), rng.normal(size=5), rng.normal(size=(6, 5)), np.arange(2.0)
    assert_allclose(nest(batched_well(function, 10))(*args), nest(function)(*args))


def assert_same(function, *args):
    """Requires of the fast `vmap` the types and the numbers of the plain one."""
    ours, plain = (jax.jit(jax.vmap(f))(*args) for f in (batched_well(function, 10), function))
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(plain), strict=True):
        assert (a.shape, a.dtype, a.weak_type) == (b.shape, b.dtype, b.weak_type), path
        a, b = (np.asarray(x).astype(complex) for x in (a, b))
        assert_allclose(a, b, rtol=1e-6, err_msg=str(path))


def check_random_program(seed, dtype):
    (function, shape), rng = programs.program(seed, dtype), np.random.default_rng(seed)
    x, y = (programs.draw(rng, (11, *shape), dtype) for _ in range(2))
    assert_same(function, x, y, rng.integers(5, size=11))


@pytest.mark.parametrize(
    ("seed", "dtype"), [*enumerate(programs.DTYPES), (3, "bool"), (5, "float32"), (6, "float64")]
)
@pytest.mark.slow
def test_random_programs_match_vmap(seed, dtype):
    check_random_program(seed, dtype)


def test_the_random_programs_reach_every_rewritten_operation():
    found = set()
    for dtype in ("bool", "int32", "float32"):
        function, shape = programs.program(4, dtype)
        x = np.zeros(shape, dtype)
        found |= {e.primitive.name for e in jax.make_jaxpr(function)(x, x, 1).eqns}
    rewritten = lanes._ELEMENTWISE | {name for name, _ in lanes._REDUCTIONS}
    assert rewritten - found == {"add_any"}  # `others` has it, in a gradient.


@pytest.mark.parametrize("length", [2, 40])
def test_zeros_are_ordered_by_their_signs(length):
    x = np.random.default_rng(0).choice([-0.0, 0.0], (16, length))
    least, most = jax.jit(jax.vmap(batched_well(lambda x: (x.min(), x.max()), 10)))(x)
    assert_array_equal(np.signbit(least), np.signbit(x).any(1))
    assert_array_equal(np.signbit(most), np.signbit(x).all(1))


def with_a_ref(x):
    total = jax.new_ref(jnp.zeros(2))
    lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(total, i % 2, x), None)
    return total[...]


def with_custom_rules(x):
    marked = jax.custom_batching.custom_vmap(lambda x: (x, jnp.ones(())))
    marked.def_vmap(lambda size, _, x: ((x + 100, jnp.ones(size)), (True, True)))
    clipped = jax.custom_vjp(jnp.sin)
    clipped.defvjp(lambda x: (jnp.sin(x), None), lambda _, slope: (slope / 2,))
    scanned = lax.scan(lambda carry, _: (marked(x)[1], carry), np.zeros(()), length=2)
    return marked(x), clipped(x), jax.grad(clipped)(x), scanned


def with_keys(x):
    keys = jax.random.split(jax.random.fold_in(KEY, x.astype(int)), 3)
    keys = jnp.concatenate([jnp.where(x > 3, keys, keys[::-1]), KEY[None]]).reshape(2, 2)
    _, key = lax.while_loop(
        lambda s: s[0] < x, lambda s: (s[0] + 1, jax.random.fold_in(s[1], 1)), (0, keys[0, 1])
    )
    with jax.threefry_partitionable(False):
        older = jax.random.bits(key, (3,), np.uint8)
    return older, jax.random.bits(key, (3,), np.uint8), keys == key


def with_code_for_one_instance_or_platform(x):
    def root(i):  # It has no rule for `vmap`, and needs none.
        return jax.pure_callback(np.sqrt, jax.typeof(i), i)

    def elsewhere(x):
        return jax.ffi.ffi_call("absent", jax.typeof(x), vmap_method="broadcast_all")(x)

    looped = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + root(s[0])), (0.0, x))
    return looped, lax.platform_dependent(x, tpu=elsewhere, default=jnp.cos)


@pytest.mark.parametrize(
    "function", [with_a_ref, with_custom_rules, with_keys, with_code_for_one_instance_or_platform]
)
def test_unusual_code_matches_vmap(function):
    assert_same(function, np.arange(11.0))


def test_an_empty_batch():
    assert_same(lambda x: x.sum(), np.zeros((0, 3)))


def test_an_effect_happens_once_for_each_member():
    seen = []
    noted = batched_well(lambda x: jax.debug.callback(lambda x: seen.append(int(x)), x), 4000)
    jax.vmap(noted)(np.arange(67))
    jax.effects_barrier()
    assert sorted(seen) == list(range(67))


def share_of_action_0(choose):
    return float(dfpd.evaluate(KEY, two_states(), Chooser(choose), runs=64).action_share[0])


def test_max_of_booleans():
    share = share_of_action_0(lambda key: (jax.random.uniform(key, (40,)) > 2).max())
    assert share == pytest.approx(1)


def test_a_function_with_the_name_of_one_of_ours():
    @jax.jit
    def computed_once(x):
        return x - 5

    share = share_of_action_0(lambda key: computed_once(jax.random.uniform(key)) > 0)
    assert share == pytest.approx(1)


def test_an_agent_may_use_a_ref():
    share = share_of_action_0(lambda key: with_a_ref(jax.random.uniform(key))[0] > 2)
    assert share == pytest.approx(1)


@pytest.mark.parametrize("shared", [False, True])
def test_a_loop_under_an_inner_vmap_stops_for_each_member_of_that(shared):
    """The arrays are square, so a test that was spread along the wrong axis would still fit."""

    def doubled(x, limit):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1]

    def function(table, n):
        return jax.vmap(doubled)(table, jnp.arange(4) + (0 if shared else n))

    xs = jax.random.normal(KEY, (9, 4, 4)), jnp.arange(9) % 3
    assert_array_equal(lanes.vmap_last(function, xs), jax.vmap(function)(*xs))


def test_a_sum_over_the_batch_is_that_of_each_members_gradient():
    def value(flat, x, i):
        table, matrix = flat[:30].reshape(5, 6), flat[30:].reshape(6, 3)
        rows = table[i] + lax.dynamic_index_in_dim(table, 4 - i, keepdims=False) * table[2]
        return jnp.tanh((rows * x) @ matrix).sum() + (2 * table.T).sum() * x[0]

    flat, xs = jax.random.normal(KEY, (48,)), (jax.random.normal(KEY, (11, 6)), jnp.arange(11) % 5)
    found = lanes.vmap_last(lambda *x: totals.across.bind(jax.grad(value)(flat, *x)), xs)
    assert_allclose(found[0], jax.vmap(jax.grad(value), (None, 0, 0))(flat, *xs).sum(0))
