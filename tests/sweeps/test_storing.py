import errno
import json
import shutil
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from dfpd_jax.sweeps import experiments, storing
from tests.sweeps import subjects

KEY = jax.random.key(0)
KEEP = pytest.mark.parametrize("keep", ["all", "means"])

pytestmark = pytest.mark.usefixtures("small_chunks")


def chunks(folder):
    return sorted(folder.glob("runs/*.npz"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def after_chunks(monkeypatch, count, action):
    """Calls `action` once, when the sweep has taken `count` chunks."""
    add, taken = storing.Writer.add, []

    def watched(writer, chunk):
        add(writer, chunk)
        taken.append(chunk)
        if len(taken) == count:
            action()

    monkeypatch.setattr(storing.Writer, "add", watched)


@KEEP
def test_more_seeds_extend_a_store_and_fewer_reuse_it(tmp_path, computed, keep):
    first = subjects.sweep(5, store=tmp_path, keep=keep)
    xarray.testing.assert_identical(first, subjects.sweep(5, keep=keep))
    for seeds, runs in [(5, 0), (11, 36), (5, 0), (11, 0)]:
        computed.clear()
        results = subjects.sweep(seeds, store=str(tmp_path), keep=keep)
        subjects.check(results, seeds)
        assert sum(computed) == runs
    subjects.check(subjects.sweep(7, store=tmp_path, keep=keep), 7)
    opened = dfpd.open_sweep(tmp_path)
    xarray.testing.assert_allclose(opened.drop_vars("finished", errors="ignore"), results, 1e-14)
    assert (opened.key, opened.precision) == ([0, 0], "float64")
    assert (opened.dfpd_version, opened.jax_version) == (dfpd.__version__, jax.__version__)
    opened.to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "results.nc"), opened)


@KEEP
def test_ctrl_c_saves_what_is_finished(tmp_path, monkeypatch, computed, keep):
    monkeypatch.setattr(storing, "_SAVE_SECONDS", 1e6)
    after_chunks(monkeypatch, 3, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        subjects.sweep(7, store=tmp_path, keep=keep)
    assert len(chunks(tmp_path)) == 2
    computed.clear()
    subjects.check(subjects.sweep(7, store=tmp_path, keep=keep), 7)
    assert sum(computed) == 42 - 12


def test_a_finished_chunk_is_saved_without_waiting_for_the_next(tmp_path, monkeypatch):
    put, saves = storing.Writer._put, threading.Semaphore(0)
    monkeypatch.setattr(storing, "_SAVE_SECONDS", 0.1)
    monkeypatch.setattr(storing, "time", types.SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(storing.Writer, "_put", lambda *args: (put(*args), saves.release()))

    def slow_chunk():
        assert all(saves.acquire(timeout=60) for _ in range(2))
        assert dfpd.open_sweep(tmp_path).finished.sum() == 8

    after_chunks(monkeypatch, 2, slow_chunk)
    subjects.check(subjects.sweep(7, store=tmp_path), 7)
    subjects.check(dfpd.open_sweep(tmp_path), 7)


@KEEP
def test_a_running_sweep_can_be_opened(tmp_path, monkeypatch, keep):
    def experiment(key, x):
        return {"bits": jax.random.bits(key, (), np.uint8), "converged": x > 0}

    def sweep(**options):
        return dfpd.sweep(KEY, experiment, {"x": [1.0, 2.0, 3.0]}, seeds=5, **options)

    seen = []
    after_chunks(monkeypatch, 2, lambda: seen.append(dfpd.open_sweep(tmp_path)))
    sweep(store=tmp_path, keep=keep)
    (partial,), bits = seen, sweep().bits.values
    if keep == "all":
        finished = np.arange(15).reshape(3, 5) < 8
        assert_array_equal(partial.finished, finished)
        assert_array_equal(partial.converged, finished)
        assert_array_equal(partial.bits, np.where(finished, bits, np.nan))
    else:
        assert partial.seeds.values.tolist() == [5, 3, 0]
        assert partial.converged.values.tolist() == [True, True, False]
        assert_allclose(partial.bits, [bits[0].mean(), bits[1, :3].mean(), np.nan])
        assert np.isnan(partial.bits_error[2])


@KEEP
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: x[:200] + bytes([x[200] ^ 1]) + x[201:]],
    ids=["truncated", "empty", "one bit"],
)
def test_only_a_damaged_chunk_is_computed_again(tmp_path, computed, keep, damage):
    subjects.sweep(8, store=tmp_path, keep=keep)
    path = chunks(tmp_path)[4]
    path.write_bytes(damage(path.read_bytes()))
    before = contents(tmp_path)
    with pytest.warns(RuntimeWarning, match="is damaged"):
        partial = dfpd.open_sweep(tmp_path)
    assert partial["finished" if keep == "all" else "seeds"].sum() == 44
    assert contents(tmp_path) == before
    computed.clear()
    with pytest.warns(RuntimeWarning, match="is damaged"):
        subjects.check(subjects.sweep(8, store=tmp_path, keep=keep), 8)
    assert computed == [4]
    subjects.check(dfpd.open_sweep(tmp_path), 8)


def test_a_failed_write_loses_nothing(tmp_path, monkeypatch, computed):
    def full_disk(path, data):
        path.write_bytes(data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        after_chunks(patch, 2, lambda: patch.setattr(storing, "_write", full_disk))
        with pytest.raises(OSError, match="No space left"):
            subjects.sweep(7, store=tmp_path)
        with pytest.raises(OSError, match="No space left"):
            subjects.sweep(7, store=tmp_path / "new")
    assert sorted(path.suffix for path in contents(tmp_path)) == [".json", ".npz", ".npz"]
    computed.clear()
    subjects.check(subjects.sweep(7, store=tmp_path), 7)
    assert sum(computed) == 42 - 8


@KEEP
def test_two_sweeps_on_one_folder_count_each_run_once(tmp_path, monkeypatch, keep):
    meeting, run = threading.Barrier(2, timeout=60), experiments.Experiment.run

    def together(*args):
        meeting.wait()
        return run(*args)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(experiments.Experiment, "run", together)
        results = list(pool.map(lambda n: subjects.sweep(n, store=tmp_path, keep=keep), (7, 9)))
    for found, seeds in zip(results, (7, 9), strict=True):
        subjects.check(found, seeds)
    subjects.check(subjects.sweep(9, store=tmp_path, keep=keep), 9)
    subjects.check(dfpd.open_sweep(tmp_path), 9)


def test_of_two_experiments_that_begin_a_folder_at_once_one_is_refused(tmp_path, monkeypatch):
    begin = storing._begin

    def overtaken(*args):
        monkeypatch.setattr(storing, "_begin", begin)
        subjects.sweep(3, store=tmp_path)
        begin(*args)

    monkeypatch.setattr(storing, "_begin", overtaken)
    with pytest.raises(ValueError, match="different grid"):
        dfpd.sweep(KEY, lambda key: 1.0, {}, store=tmp_path)
    subjects.check(dfpd.open_sweep(tmp_path), 3)


def captures(*, table=0.0, number=1.0, inner=0.0, scanned=1.0, looped=1.0, function=jnp.sin):
    """An experiment with a constant in each place where one can hide."""
    outside, inside = np.zeros(5000), jnp.zeros(5000).at[2500].set(inner)
    outside[2500] = table

    @jax.jit
    def nested(x):
        return jax.lax.map(lambda y: scanned * y, x + inside).sum()

    def experiment(key, x, mode):
        return function(number * x) + (x * outside).sum() + nested(x) + (mode == "b" and looped)

    return experiment


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            ({"experiment": {name: 1 + 1e-15}}, "a constant that it captures")
            for name in ("table", "number", "inner", "scanned", "looped")
        ),
        ({"experiment": {"function": jnp.cos}}, "its code"),
        ({"key": jax.random.key(1)}, "different key"),
        ({"grid": {"x": [0.5, 0.7], "mode": ["a", "b"]}}, "different grid"),
        ({"grid": {"x": [0.5, 0.6], "mode": ["c", "b"]}}, "different grid"),
        ({"keep": "means"}, "different value of keep"),
        ({"x64": False}, "different precision"),
    ],
)
def test_a_different_sweep_is_refused(tmp_path, change, message):
    def sweep(key=KEY, experiment=(), x64=True, **options):
        options = {"grid": {"x": [0.5, 0.6], "mode": ["a", "b"]}} | options
        with jax.enable_x64(x64):
            return dfpd.sweep(key, captures(**dict(experiment)), store=tmp_path, **options)

    first, before = sweep(), contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        sweep(**change)
    xarray.testing.assert_identical(sweep(), first)
    assert contents(tmp_path) == before


def test_an_experiment_that_changes_between_calls_is_refused(tmp_path):
    table, rng = np.zeros(3), np.random.default_rng(0)

    def reusing(key, x, n):
        table[:] = n
        return x * table

    grid = {"x": [1.0], "n": [1, 2]}
    results = dfpd.sweep(KEY, reusing, grid, store=tmp_path / "reusing")
    assert results.value.values.ravel().tolist() == [1, 1, 1, 2, 2, 2]
    with pytest.raises(ValueError, match="changes between two calls"):
        dfpd.sweep(KEY, lambda key, x, n: x * rng.normal(), grid, store=tmp_path / "drawing")


def test_another_version_resumes_only_the_same_computation(tmp_path, monkeypatch, computed):
    subjects.sweep(3, store=tmp_path)
    began = dfpd.__version__
    monkeypatch.setattr(dfpd, "__version__", "99.0")
    subjects.check(subjects.sweep(4, store=tmp_path), 4)
    assert sum(computed) == 24
    noise = subjects.noise
    monkeypatch.setattr(subjects, "noise", lambda key, scale, shift: noise(key, 1 * scale, shift))
    with pytest.raises(ValueError, match=f"begun with dfpd_version {began}.*open_sweep"):
        subjects.sweep(5, store=tmp_path)
    subjects.check(dfpd.open_sweep(tmp_path), 4)


@KEEP
def test_a_store_of_format_1_still_opens(keep):
    opened = dfpd.open_sweep(Path(__file__).parents[1] / "data" / "store_format_1" / keep)
    subjects.check(opened, 5)
    assert opened.dfpd_format_version == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_random_stream_that_is_chosen_inside_the_experiment_is_seen(tmp_path, wrap):
    def drawing(partitionable):
        def experiment(key):
            with jax.threefry_partitionable(partitionable):
                return jax.random.bits(key, (3,), np.uint32)

        return wrap(experiment)

    for experiment in (drawing(True), drawing(False)):
        expected = experiment(jax.random.fold_in(KEY, 0))
        assert_array_equal(dfpd.sweep(KEY, experiment, {}).value[0], expected)
    dfpd.sweep(KEY, drawing(True), {}, store=tmp_path)
    with pytest.raises(ValueError, match="different experiment"):
        dfpd.sweep(KEY, drawing(False), {}, store=tmp_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    subjects.sweep(2, store="~/runs")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    subjects.check(dfpd.open_sweep(Path("~/runs")), 2)


def test_another_experiments_chunk_is_not_taken(tmp_path):
    for name, slope in ("ours", 1), ("theirs", 2):
        dfpd.sweep(KEY, lambda key, x, a=slope: a * x, {"x": [1.0]}, store=tmp_path / name)
    chunks(tmp_path / "ours")[0].unlink()
    shutil.copy(chunks(tmp_path / "theirs")[0], tmp_path / "ours" / "runs")
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert dfpd.open_sweep(tmp_path / "ours").value.isnull().all()


def test_bad_folders_and_experiments(tmp_path):
    def calling(key):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), float), 1.0)

    with pytest.raises(ValueError, match="calls back into Python"):
        dfpd.sweep(KEY, jax.jit(calling), {}, store=tmp_path)
    with pytest.raises(ValueError, match="the name 'finished'"):
        dfpd.sweep(KEY, lambda key: {"finished": 1.0}, {}, store=tmp_path)
    with pytest.raises(ValueError, match="must be the path of a folder"):
        subjects.sweep(1, store=True)
    with pytest.raises(ValueError, match="holds no sweep"):
        dfpd.open_sweep(tmp_path)
    subjects.sweep(1, store=tmp_path)
    path = tmp_path / "runs" / "experiment.json"
    with pytest.raises(ValueError, match="is a file"):
        subjects.sweep(1, store=path)
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2, which needs a newer"):
        dfpd.open_sweep(tmp_path)
    path.write_text("{")
    with pytest.raises(ValueError, match=r"experiment\.json is damaged"):
        subjects.sweep(1, store=tmp_path)
