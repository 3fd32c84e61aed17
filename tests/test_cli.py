from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pandas
import platformdirs
import pytest
import xarray
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import dfpd_jax as dfpd
from dfpd_jax.cli import app
from dfpd_jax.studies import factors, report
from dfpd_jax.studies.request import Request, Target
from dfpd_jax.studies.subjects import subject
from tests import oracles

EXAMPLES = Path(__file__).parents[1] / "examples"


def study(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)])


@pytest.mark.heavy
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

    result = study(*arguments, "--overwrite", "--reading", "rows", "--fresh-seeds", "2")
    assert result.exit_code == 0, result.output
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_allclose(xarray.load_dataset(tmp_path / "comparison.nc").weight[2], 0.873811, atol=1e-6)
    (row,) = (line for line in result.stdout.splitlines() if line.startswith("best grid cell"))
    assert row.endswith(" no")


def test_a_study_of_a_file_plans_on_its_design_model_and_keeps_its_labels(tmp_path):
    """The paper's problem from a file has the paper's best weight."""
    paper, names = dfpd.examples.paper(), ["$x^$", "01", "cost"]
    models = {"model": paper.true_model, "design_model": paper.design_model}
    tables = {name: np.transpose(x) for name, x in (models | {"mi": paper.ideal.model}).items()}
    np.savez(tmp_path / "p.npz", **tables, ri=paper.ideal.rule.T, state_names=names)
    options = "--axes next_state,action,state --weights 0.4 --seeds 1500 --out"
    result = study(tmp_path / "p.npz", *options.split(), tmp_path)
    assert result.exit_code == 0, result.output
    assert "plans on the design model" in result.stdout
    swept, fresh = (xarray.load_dataset(tmp_path / name) for name in ("sweep.nc", "comparison.nc"))
    assert fresh.state.values.tolist() == names
    assert_allclose(fresh.weight[2], 0.873811, atol=1e-6)
    for weight, expected in ((0.4, 1.730841), (1, 1.308082)):
        costs = swept.cost.sel(weight=weight)
        oracles.assert_within_noise(costs.mean(), expected, costs.std() / np.sqrt(1500))


def test_a_study_of_a_plant_maps_its_stability(tmp_path):
    """The two cells have as many runs as one setting, so all sweeps share their compiled code."""
    options = ["--weights", "0.5", "--seeds", "3", "--fresh-seeds", "6"]
    result = study("unmodelled_lag", *options, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(report.PLANT_FILES)
    problem = dfpd.examples.unmodelled_lag()
    plan = dfpd.linear.solve(problem.design_model, problem.ideal, allow_unstable=True)
    true, feedback = problem.true_model, np.pad(plan.feedback, ((0, 0), (0, 1)))
    radii = xarray.load_dataset(tmp_path / "stability.nc").radius.sel(weight=1)
    for gain in (1, 8):
        modes = np.linalg.eigvals(true.A + gain * true.B @ feedback)
        assert_allclose(radii.sel(gain=gain), abs(modes).max() ** 2)
    assert f"{radii.sel(gain=1).item():.3f} on the true one" in result.stdout
    for name in ("stability.png", "trajectories.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.1


@pytest.mark.parametrize(("state", "weight"), [(None, 0.5), (0, 1.0)])
def test_a_cell_with_a_failed_run_is_passed_over(state, weight):
    runs = [[np.nan, 0.0], [1.0, 1.0], [2.0, 2.0], [np.nan, 9.0]]
    cost = xarray.DataArray(runs, {"weight": [0.1, 0.5, 1.0, 0.7]}, ("weight", "seed"))
    swept = xarray.Dataset({"cost": cost, "state_share": cost.expand_dims("state", -1)})
    target = Target(name="cost", state=state)
    assert factors._best(target, swept) == {"weight": weight}
    with pytest.raises(ValueError, match="not finite in any cell"):
        factors._best(target, swept.sel(weight=[0.1, 0.7]))


def test_tuning_that_meets_a_failure_starts_again_from_the_best_cell(monkeypatch):
    def tune(key, objective, start, *, starts, **_):
        if starts > 1:
            raise ValueError("The objective is not finite, where weight=0.5. Call it directly.")
        return start

    monkeypatch.setattr(dfpd, "tune", tune)
    chosen = subject(Request(source="paper", out=Path(), overwrite=False, key=0, given={}))
    with pytest.warns(UserWarning, match=r"weight=0\.5\. Tuning starts again"):
        assert factors._tune(None, chosen, None, {"weight": 0.9}) == {"weight": 0.9}


def test_a_gymnasium_id_is_studied_for_its_reward():
    request = Request(source="Taxi-v4", out=Path(), overwrite=False, key=0, given={"steps": 7})
    chosen = subject(request)
    assert (chosen.problem.size, chosen.problem.steps) == ((500, 6), 7)
    assert (chosen.learns, chosen.score) == (False, "stage_cost")


def test_a_study_of_a_log_writes_its_rule_and_no_formulas(tmp_path):
    text = (EXAMPLES / "pump.csv").read_text(encoding="utf-8").replace(",", ";")
    for old, new in {"good": "=1+1", "worn": "-1", "failing": "NA, 01", "run": "@běh"}.items():
        text = text.replace(old, new)
    path = tmp_path / "visits.csv"
    path.write_text(text.replace("next_state", "Then"), encoding="utf-8-sig")
    options = path, "--prefer", "=1+1", "--avoid", "NA, 01", "--column", "next_state=then"
    assert "would replace" in study(*options, "--out", tmp_path, "--overwrite").stderr
    out = tmp_path / "out"
    result = study(*options, "--weights", "0.3", "--out", out)
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in out.iterdir()) == sorted(report.LOG_FILES)
    assert "left to the prior (2): replace in =1+1; @běh in broken." in result.stdout

    stored = xarray.load_dataset(out / "advice.nc")
    rule = pandas.read_csv(out / "rule.csv", index_col=0)
    assert stored.state.values.tolist() == ["=1+1", "-1", "NA, 01", "broken"]
    assert list(rule.index) == ["'=1+1", "-1", "NA, 01", "broken"]
    assert list(rule) == ["'@běh", "service", "replace"]
    fit = dfpd.fit_log(dfpd.read_log(EXAMPLES / "pump.csv"))
    ideal = dfpd.ideal(arrival_loss=[0.0, 1.0, 2.0, 1.0], rule=np.full((4, 3), 1 / 3))
    assert_allclose(rule, dfpd.solve(fit.model(), ideal, weight=stored.attrs["weight"]).rule)
    assert stored.attrs["forgetting"] == fit.forgetting
    assert "another kind of study" in study("paper", "--out", out, "--overwrite").stderr


def test_an_exit_that_may_lure_the_rule_gets_a_warning(tmp_path):
    """The bad temperature ends the study before its slow part."""
    options = ["--prefer", "good", "--terminal", "broken", "--temperature", "-1", "--out"]
    result = study(EXAMPLES / "pump.csv", *options, tmp_path)
    assert result.stderr.startswith("Warning: Every step")
    assert "in 'broken'" in result.stderr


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
        ("cart_pole --score angle", "stage_cost or cost"),
        ("cart_pole --prior 2", "does not learn"),
        ("drifting_gain --prior 0", "precision is 0"),
        ("unmodelled_lag --steps 9", "--steps does not apply"),
        ("paper --seeds 0", "--seeds"),
        ("theses", "'paper', 'thesis', 'switching'"),
        ("thesis --temperature -1", "temperature is -1"),
        ("thesis --prefer s1", "--prefer applies only to a log"),
        ("FrozenLake-v1 --axes state,action,next_state", "--axes applies only"),
        ("FrozenLake-v1 --score 16", "The nearest are '"),
        ("FrozenLake-v1 --gamma 2", "gamma is 2"),
        ("CartPole-v1", "discrete"),
        ("missing.npz", "missing.npz"),
        ("missing.csv --prefer good", "missing.csv"),
        ("machine.mat --axes state,action,next_state", "machine.mat"),
        ("write_problems.py", "not a kind of file"),
        ("pump.csv", "--prefer or --avoid"),
        ("pump.csv --prefer good,wron", "--prefer names 'wron', but there is no such state."),
        ("pump.csv --avoid-action Run", "The nearest are 'run'"),
        ("pump.csv --prefer good --avoid good", "contradict"),
        ("pump.csv --prefer good --column action=move", "no column 'move'"),
        ("pump.csv --prefer good --column move", "ROLE=NAME"),
        ("pump.csv --prefer good --seeds 9", "--seeds does not apply to a log"),
    ],
)
def test_bad_options_get_a_message_and_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(EXAMPLES)
    result = study(*arguments.split(), "--out", tmp_path / "new")
    assert result.exit_code in (1, 2)
    assert message in result.stderr
    assert not (tmp_path / "new").exists()


def test_a_plant_is_not_written_among_a_problems_figures(tmp_path):
    for name in report.PROBLEM_FILES:
        (tmp_path / name).touch()
    refused = study("cart_pole", "--out", tmp_path, "--overwrite")
    assert "histograms.png from another kind of study" in refused.stderr


def test_the_folder_must_not_be_a_file(tmp_path):
    (tmp_path / "file").touch()
    assert "must be a folder" in study("paper", "--out", tmp_path / "file").stderr


@pytest.mark.parametrize(("enabled", "chosen"), [(True, None), (True, "mine"), (False, None)])
def test_compiled_code_is_cached_privately_unless_the_user_chooses(
    tmp_path, monkeypatch, enabled, chosen
):
    folder, seen = tmp_path / "cache", []
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: folder)
    monkeypatch.setattr(
        "dfpd_jax.cli._carry_out", lambda _: seen.append(jax.config.jax_compilation_cache_dir)
    )
    settings = {"jax_enable_compilation_cache": enabled, "jax_compilation_cache_dir": chosen}
    before = {name: jax.config.values[name] for name in settings}
    try:
        for setting in settings.items():
            jax.config.update(*setting)
        study("paper", "--out", tmp_path)
    finally:
        for setting in before.items():
            jax.config.update(*setting)
    if enabled and chosen is None:
        assert (seen, folder.stat().st_mode & 0o777) == ([str(folder)], 0o700)
    else:
        assert (seen, folder.exists()) == ([chosen], False)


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
