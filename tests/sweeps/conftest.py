import pytest

from dfpd_jax.sweeps import experiments, storing


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of four runs, each saved in a file of its own."""
    monkeypatch.setattr(experiments, "_compile_to_fit", lambda trace, *_: (trace.compile(4)[0], 4))
    monkeypatch.setattr(storing, "_SAVE_SECONDS", 0)


@pytest.fixture
def computed(monkeypatch):
    """The number of runs in each chunk that this process has computed."""
    counts, run = [], experiments.Experiment.run

    def counted(*args):
        for chunk in run(*args):
            counts.append(len(chunk.cells))
            yield chunk

    monkeypatch.setattr(experiments.Experiment, "run", counted)
    return counts
