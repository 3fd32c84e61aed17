import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import rel_entr

import dfpd_jax as dfpd
from dfpd_jax.sweeps import experiments
from dfpd_jax.xla import executables
from dfpd_jax.xla.caching import jit_objects
from tests import oracles
from tests.compilations import count_compilations

KEY = jax.random.key(0)
MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)
PROBLEM = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=9, state_names=["low", "mid", "high"])


def adaptive(key, weight, forgetting):
    agent = dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(forgetting=forgetting), weight=weight)
    return dfpd.evaluate(key, PROBLEM, agent, runs=1)


def test_each_entry_is_the_experiment_and_labels_survive_a_file(tmp_path):
    results = dfpd.sweep(
        KEY, adaptive, {"weight": [0.9, 0.2], "forgetting": np.linspace(0, 1, 4)}, seeds=5
    )
    assert results.state_share.dims == ("weight", "forgetting", "seed", "state")
    assert results.occupancy.dims[3:] == ("state", "action")
    assert "cost_error" not in results
    for i, j, seed in np.ndindex(2, 4, 5):
        score = adaptive(jax.random.fold_in(KEY, seed), [0.9, 0.2][i], j / 3)
        assert_allclose(results.state_share[i, j, seed], score.state_share)
        assert_allclose(results.cost[i, j, seed], score.cost)
    results.to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    loaded = xarray.load_dataset(tmp_path / "results.nc")
    assert loaded.state.values.tolist() == ["low", "mid", "high"]
    xarray.testing.assert_identical(loaded, results)


def test_failed_cells_are_named():
    with pytest.warns(RuntimeWarning, match=r"4 of 8 cells.*\(weight=1.5, forgetting=0.0\)"):
        results = dfpd.sweep(
            KEY, adaptive, {"weight": [0.9, 1.5], "forgetting": np.linspace(0, 1, 4)}, seeds=5
        )
    assert results.converged.all(("forgetting", "seed")).values.tolist() == [True, False]
    assert results.cost.sel(weight=1.5).isnull().all()
    with pytest.warns(RuntimeWarning, match=r"\(x=-1.0\)"):
        dfpd.sweep(KEY, lambda key, x: jnp.sqrt(x), {"x": [1.0, -1.0]})


@pytest.mark.slow
def test_untraceable_axes_are_looped_over_in_the_grids_order():
    def experiment(key, pointer, weight, horizon):
        plan = dfpd.solve(MODEL, IDEAL, weight=weight, pointer=pointer, horizon=horizon)
        return {"first": plan.value.ravel()[2], "exact": {"rule": plan.rule.reshape(-1, 3, 2)[0]}}

    def truth(pointer, weight, horizon):
        cost, value = rel_entr(MODEL, IDEAL_MODEL).sum(-1), np.zeros(3)
        for _ in range(horizon or 50):
            with np.errstate(divide="ignore"):
                value, rule = oracles.backup(MODEL, cost, IDEAL_RULE, weight, value, pointer)
        return value[2] - (0 if horizon else value[0]), rule

    grid = {
        "pointer": ["optimal", "fixed"],
        "weight": np.array([[0.1, 0.5, 1], [0.3] * 3]),
        "horizon": [None, 2],
    }
    results = dfpd.sweep(KEY, experiment, grid)
    assert results.first.dims == ("pointer", "weight", "horizon", "seed")
    assert results.horizon.values.tolist() == ["None", "2"]
    for index in np.ndindex(2, 2, 2):
        first, rule = truth(*(values[i] for values, i in zip(grid.values(), index, strict=True)))
        assert_allclose(results.first[index], first)
        assert_allclose(results.exact_rule[index][0], rule)


@pytest.mark.slow
def test_scores_of_several_runs_keep_their_errors():
    results = dfpd.sweep(
        KEY, lambda key: dfpd.evaluate(key, PROBLEM, IDEAL_RULE, runs=10), {}, seeds=2
    )
    score = dfpd.evaluate(jax.random.fold_in(KEY, 1), PROBLEM, IDEAL_RULE, runs=10)
    assert_allclose(results.state_share_error[1], score.error.state_share)


def test_chunks_are_bounded_and_do_not_change_the_numbers(monkeypatch):
    def experiment(key, scale):
        return scale * jnp.sort(jax.random.normal(key, (1000,)))[500]

    whole = dfpd.sweep(KEY, experiment, {"scale": [1.0, 2.0]}, seeds=1001).value
    assert_array_equal(whole[1], 2 * whole[0])
    assert len(np.unique(whole[0])) == 1001
    needs, compile_ = [], executables.Batched.compile
    monkeypatch.setattr(experiments, "capacity", lambda: 8 << 20)
    monkeypatch.setattr(
        executables.Batched, "compile", lambda *a: needs.append(compile_(*a)) or needs[-1]
    )
    assert_array_equal(dfpd.sweep(KEY, experiment, {"scale": [1.0, 2.0]}, seeds=1001).value, whole)
    assert needs[0][1] > 1 << 20 >= needs[-1][1]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: jax.lax.map(f, x[None])[0]])
def test_changed_globals_are_seen_and_unchanged_code_is_not_recompiled(wrap):
    notebook = {"scale": 2.0, "table": np.ones(3), "function": jnp.sin}

    def run():
        def experiment(key, x):
            return wrap(lambda x: notebook["scale"] * notebook["function"](x) * notebook["table"])(
                x
            )

        return dfpd.sweep(KEY, experiment, {"x": [1.0]}).value.values.ravel()

    assert_allclose(run(), 2 * np.sin(1))
    notebook["table"] = np.arange(3.0)
    assert count_compilations(run) == 0
    assert_allclose(run(), 2 * np.sin(1) * np.arange(3))
    notebook["table"][0] = 7
    notebook["scale"] = 3.0
    assert_allclose(run(), 3 * np.sin(1) * np.array([7, 1, 2]))
    notebook["function"] = jnp.cos
    assert_allclose(run(), 3 * np.cos(1) * np.array([7, 1, 2]))


def test_experiments_that_differ_only_in_what_they_read_do_not_share_code():
    tables = np.array([1.0, 2.0]), np.array([10.0, 20.0])

    def experiment(key, x, y, table, factor):
        return [[(a * b).sum() for a in (x, y)] for b in tables][table][factor]

    grid = {"x": [1.0], "y": [2.0], "table": [0, 1], "factor": [0, 1]}
    assert dfpd.sweep(KEY, experiment, grid).value.values.ravel().tolist() == [3, 6, 30, 60]


def test_a_change_of_the_random_stream_is_seen():
    def experiment(key):
        return jax.random.bits(key, (3,), np.uint32)

    for setting in (True, False):
        with jax.threefry_partitionable(setting):
            expected = experiment(jax.random.fold_in(KEY, 0))
            assert_array_equal(dfpd.sweep(KEY, experiment, {}).value[0], expected)


def test_a_jitted_functions_table_is_read_as_it_is_now():
    table = np.ones(3)
    total = jax.jit(lambda x: (x * table).sum())
    for entry in (1, 2):
        table[:] = entry
        assert dfpd.sweep(KEY, lambda key, x: total(x), {"x": [1.0]}).value.item() == 3 * entry


def test_writing_to_one_objects_table_does_not_change_the_results_of_its_twin():
    class Holder:
        def __init__(self):
            self.table = np.ones(3)

    def total(holder, x):
        return (x * holder.table).sum()

    compiled, first = jit_objects(lambda *args: (total(*args), ()))(total), Holder()
    assert compiled(first, np.float64(1)) == 3
    assert count_compilations(compiled, Holder(), np.float64(1)) == 0
    first.table[:] = 2
    assert dfpd.sweep(KEY, lambda key, x: compiled(Holder(), x), {"x": [1.0]}).value.item() == 3


def test_looped_values_arrive_as_they_were_given():
    rows, ragged, seen = np.array([[1, 2], [3, 4]]), [(1, (2, 3))], []

    def experiment(key, row, nest):
        seen.append(nest)
        return jnp.asarray(2 * row)

    results = dfpd.sweep(KEY, experiment, {"row": list(rows), "nest": ragged})
    assert_array_equal(results.value.squeeze(), 2 * rows)
    assert seen == 2 * ragged


@pytest.mark.parametrize(
    ("experiment", "grid", "seeds", "message"),
    [
        (lambda key, x: x, {"x": []}, 1, "one or more values"),
        (lambda key, x: x, {"x": 0.5}, 1, "one or more values"),
        (lambda key, x: x, {"x": "fixed"}, 1, "one or more values"),
        (lambda key, x: x, [0.5], 1, "must map names"),
        (lambda key, x: x, {"x": [0.5]}, 0, "seeds must be a positive"),
        (lambda key, seed: seed, {"seed": [0.5]}, 1, "seeds=N"),
        (lambda key, x: {"x": x}, {"x": [0.5]}, 1, "'x' names both"),
        (lambda key, x: None, {"x": [0.5]}, 1, "returned a NoneType"),
        (lambda key, n: jnp.ones(n), {"n": [1, 2]}, 1, "change their names or shapes"),
        (lambda key, x: jnp.ones(1000), {"x": [0.5]}, 10**9, "GiB, and the limit is"),
        (lambda key, a, b: a, {"a": range(10**5), "b": np.arange(10**5)}, 1, "GiB, and the limit"),
        (lambda key, a: a, {"a": range(10**20)}, 1, "GiB, and the limit"),
        (lambda key, a: a, {"a": range(10**12)}, 1, "1,000,000,000,000 cells"),
        (lambda key, a, b: a, {"a": range(10**4), "b": range(10**4)}, 1, "compiled 100,000,000"),
    ],
)
def test_bad_input(experiment, grid, seeds, message):
    with pytest.raises(ValueError, match=message):
        dfpd.sweep(KEY, experiment, grid, seeds=seeds)


def test_a_local_precision_setting_reaches_every_worker():
    with jax.enable_x64(False):
        results = dfpd.sweep(KEY, lambda key, x: 2 * x, {"x": np.array([0.1, 0.2])}, seeds=4)
    assert results.value.dtype == np.float32
    assert results.x.values.tolist() == [0.1, 0.2]


@pytest.mark.parametrize(
    ("axis", "batched"),
    [
        ([0.5, 1 - 1e-8], False),
        ([1e-40, 1.0], False),
        ([1.0, 1e39], False),
        ([2.0**24, 2.0**24 + 1], False),
        (np.array([[0.5, 0.5], [1e-49, 1.0]]), False),
        ([0.0, 1e-30, 0.1, 0.1, 0.9999, sum([0.1] * 10), np.inf], True),
    ],
)
def test_values_that_float32_would_spoil_arrive_as_they_were_given(axis, batched):
    seen = []
    with jax.enable_x64(False):
        dfpd.sweep(KEY, lambda key, x: seen.append(x) or 0.0, {"x": axis})
    if batched:
        assert [x.dtype for x in seen] == [np.float32]
    else:
        assert_array_equal(seen, axis)


def test_an_experiment_that_factorises_matrices_does_not_deadlock():
    """A chunk of these is large enough for XLA to share it out over its threads."""
    base = np.random.default_rng(0).normal(size=(16, 16)) + 16 * np.eye(16)

    def experiment(key):
        matrix = base + jax.random.uniform(key)
        return abs(jnp.linalg.inv(matrix) @ matrix - np.eye(16)).max()

    assert dfpd.sweep(KEY, experiment, {}, seeds=20_000).value.max() < 1e-6
