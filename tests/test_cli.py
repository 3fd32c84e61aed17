from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import dfpd_jax as dfpd
from dfpd_jax.cli import app
from dfpd_jax.studies import report
from tests import oracles

pytestmark = pytest.mark.heavy


def study(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)])


def test_a_study_of_switching_finds_that_discounting_helps(tmp_path):
    result = study(
        "switching", "--out", tmp_path, "--weights", "0.1,0.4", "--forgettings", "0.7:1:3"
    )
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(report.PROBLEM_FILES)
    swept, fresh = (xarray.load_dataset(tmp_path / name) for name in ("sweep.nc", "comparison.nc"))
    assert dict(swept.cost.sizes) == {"weight": 3, "forgetting": 3, "seed": 200}
    assert fresh.weight.values[:2].tolist() == [1, 0.1]
    share = fresh.state_share.sel(state="s3")
    assert not np.array_equal(
        share[0, :200], swept.state_share.sel(weight=1, forgetting=0.85, state="s3")
    )
    oracles.assert_within_noise(share[0].mean(), 0.614, 0.0014)
    assert share.sel(setting="tuned").mean() > 0.655

    gain = (share[2] - share[0]).values
    (row,) = (line for line in result.stdout.splitlines() if line.startswith("tuned"))
    assert f"{gain.mean():+.4f} +- {gain.std(ddof=1) / np.sqrt(2000):.4f}  yes, better" in row
    for name in ("sweep.png", "histograms.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.1


def test_a_study_of_the_paper_and_overwriting(tmp_path):
    (tmp_path / "sweep.nc").write_text("earlier")
    (tmp_path / "notes.txt").write_text("mine")
    arguments = "paper", "--out", tmp_path, "--weights", "1", "--seeds", "1", "--score", "Cost"
    refused = study(*arguments)
    assert refused.exit_code == 1
    assert "--overwrite" in refused.stderr
    assert (tmp_path / "sweep.nc").read_text() == "earlier"

    result = study(*arguments, "--overwrite")
    assert result.exit_code == 0, result.output
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_allclose(xarray.load_dataset(tmp_path / "comparison.nc").weight[2], 0.873811, atol=1e-6)
    (row,) = (line for line in result.stdout.splitlines() if line.startswith("best grid cell"))
    assert row.endswith(" no")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("thesis --weights 0.5,1.5", "--weights must be numbers from 0 to 1"),
        ("thesis --weights nan", "--weights must be numbers from 0 to 1"),
        ("thesis --forgettings 0:1", "FIRST:LAST:COUNT"),
        ("thesis --weights 0:1:99999999999", "at most 10,000"),
        ("thesis --score 3", "cost or one of the states s1, s2, s3"),
        ("thesis --reading literal", "only to the problem 'paper'"),
        ("paper --forgettings 0.5", "does not learn"),
        ("paper --seeds 0", "--seeds"),
        ("theses", "'paper', 'thesis', 'switching'"),
    ],
)
def test_bad_options_get_a_message_and_write_nothing(tmp_path, arguments, message):
    result = study(*arguments.split(), "--out", tmp_path / "new")
    assert result.exit_code in (1, 2)
    assert message in result.stderr
    assert not (tmp_path / "new").exists()


def test_the_folder_must_not_be_a_file(tmp_path):
    (tmp_path / "file").touch()
    assert "must be a folder" in study("paper", "--out", tmp_path / "file").stderr


def test_results_of_format_1_still_open():
    stored = xarray.load_dataset(Path(__file__).parent / "data" / "sweep_format_1.nc")
    problem = dfpd.examples.paper()

    def experiment(key, weight):
        return dfpd.evaluate_exact(
            problem, dfpd.solve(problem.design_model, problem.ideal, weight=weight)
        )

    current = dfpd.sweep(jax.random.key(0), experiment, {"weight": [0.4, 1.0]}, seeds=2)
    xarray.testing.assert_allclose(stored, current)
    assert stored.dfpd_format_version == current.dfpd_format_version == 1
