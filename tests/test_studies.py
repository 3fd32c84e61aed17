"""Each study's quick mode runs, and gives the results that are sure even with few problems."""

import jax
import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose

from experiments.studies import (
    adaptive,
    exploring,
    forgetting,
    headline,
    logs,
    offline,
    papers,
    plants,
    report,
    selection,
)

INDEX = ["case", "measure", "quantity"]


@pytest.fixture
def run(tmp_path):
    """Runs a study, checks its files, and returns its tables as it saved them."""

    def tables(module):
        names = report.main(module.study, ["--quick", "--out", str(tmp_path)])
        for name in names:
            assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
            table = pandas.read_csv(tmp_path / f"{name}.csv", index_col=INDEX).sort_index()
            assert np.isfinite(table.value).all()
            assert name == "paper" or (table.error >= 0).all()
            yield table

    return tables


def surely_positive(line):
    return line.value > 3 * line.error


def test_held_out_finds_a_real_gain_and_is_not_fooled_by_luck():
    def experiment(key, slope, real, lucky):
        shared, own = jax.random.normal(key, (2, 50))
        loss = 100 * shared[0] + own[lucky.astype(int)] - slope * real
        return {"cost": loss, "share": -loss}

    settings = selection.product(real=[0, 1, -1], lucky=range(50))
    defaults = selection.tuning(settings)
    contests = {name: (defaults, selection.tuning(settings, name)) for name in settings}
    cases = {"up": {"slope": 2}, "down": {"slope": -3}}
    lines, seen = selection.held_out(
        jax.random.key(0), experiment, cases, settings, contests, (2, 2000)
    )
    table = pandas.DataFrame(lines)
    real, lucky = (table[table.quantity == name] for name in settings)
    assert real.setting.tolist() == ["real=1", "real=1", "real=-1", "real=-1"]
    assert_allclose(real[["value", "error"]], [[2, 0], [2, 0], [3, 0], [3, 0]], atol=1e-12)
    means = seen["cost"][0, :50].mean(-1)
    assert means[0] - means.min() > 0.5
    assert (abs(lucky.value) < 3 * lucky.error).all()
    # Pairing removes the shared noise, and leaves two independent standard normal terms.
    assert_allclose(lucky.error, np.sqrt(2 / 2000), rtol=0.1)


@pytest.mark.slow
def test_papers(run):
    paper, thesis = run(papers)
    shares = paper.value.xs("share of s3", level="measure").unstack()[["w = 0.4", "w = 1"]]
    # These come from an independent NumPy program, as in test_examples.py.
    expected = [[0.324516, 0.260645], [0.383596, 0.453109]]
    assert_allclose(shares.loc[["rows", "literal"]], expected, atol=1e-6)
    assert paper.setting["rows", "cost", "best w"] == "w=0.874"
    assert (abs(thesis.value) < 0.01).all()


@pytest.mark.slow
def test_headline(run):
    (table,) = run(headline)
    gains = table.loc["switching", "share"]
    assert surely_positive(gains.loc["λ alone"])
    assert surely_positive(gains.loc["then w"])
    assert gains.value["then temperature"] > gains.value["then w"]


@pytest.mark.slow
def test_forgetting(run):
    (table,) = run(forgetting)
    assert surely_positive(table.loc["Period 50", "cost", "λ alone"])
    assert table.value["Steady", "cost", "λ alone"] == 0


@pytest.mark.slow
def test_adaptive(run):
    (table,) = run(adaptive)
    assert surely_positive(table.loc["Steady", "stage cost", "temperature alone"])
    assert table.value["Steady", "cost", "temperature alone"] == 0


@pytest.mark.slow
def test_exploring(run):
    (table,) = run(exploring)
    assert surely_positive(table.loc["tiny", "gain", "dual plan"])


def test_the_search_widens_its_grid_until_the_best_is_inside():
    def score(setting):
        return -abs(np.log2(setting["prior"]) + 9) - abs(np.log2(setting["period"]) - 7)

    assert exploring.search(score, ("prior", "period"), []) == {"prior": 2**-9, "period": 2**7}


@pytest.mark.slow
def test_offline(run):
    (table,) = run(offline)
    line = table.loc["Machine, 300 records", "cost", "prior alone"]
    assert surely_positive(line)
    assert line.setting == "prior=0.1"


@pytest.mark.slow
def test_logs(run):
    gains, coverage = run(logs)
    assert surely_positive(gains.loc["Machine, gaps", "stage cost", "then temperature 0.03"])
    assert gains.value["Machine, gaps", "cost", "then temperature 0.03"] < 0
    covered = coverage.value["Machine, gaps", "cost"]
    assert 0 <= covered["default"] < 0.5 < covered["fitted"] <= 1


@pytest.mark.slow
def test_plants(run):
    (table,) = run(plants)
    gains = table.droplevel("case").loc["ln cost"]
    assert gains.value["w alone"] == 0
    assert surely_positive(gains.loc["less noise on top"])
