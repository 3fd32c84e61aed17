import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium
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
from dfpd_jax.cli import app, factors, plants, report, searching
from dfpd_jax.cli.problems import subject
from dfpd_jax.cli.request import Request
from tests.compilations import persistent_cache

EXAMPLES = Path(__file__).parents[2] / "examples"


def study(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)])


def request(source, **given):
    return Request(source=str(source), out=Path(), overwrite=False, key=0, given=given)


def row(result, name):
    return next(line for line in result.stdout.splitlines() if line.startswith(name))


def least_total(models, losses, start=0):
    """The least expected sum of `losses` `[T, S, A]`, by backward induction."""
    value = np.zeros(np.shape(losses)[1])
    for model, loss in zip(models[::-1], losses[::-1], strict=True):
        value = (loss + model @ value).min(1)
    return value[start]


@pytest.mark.slow
def test_on_switching_a_low_temperature_leaves_nothing_for_discounting(tmp_path):
    """At temperature 1, weight 1 gets 0.614 and a low weight 0.68."""
    options = "--weights 0.1,0.4 --forgettings 0.5:1:6 --seeds 100 --fresh-seeds 800 --out"
    result = study("switching", *options.split(), tmp_path)
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(report.PROBLEM_FILES)
    swept, fresh = (xarray.load_dataset(tmp_path / name) for name in ("sweep.nc", "comparison.nc"))
    assert dict(swept.cost.sizes) == {"weight": 3, "forgetting": 6, "seed": 100}
    share = fresh.state_share.sel(state="s3")
    assert share.sel(setting="no discounting").mean() > 0.78
    assert fresh.weight.sel(setting="tuned") == 1
    assert 0.3 < fresh.forgetting.sel(setting="tuned") < 0.9
    assert "better" not in result.stdout
    models = dfpd.examples.switching().true_model.values
    assert_allclose(share[3], -least_total(models, -models[..., 2]) / 200)

    cell = {name: fresh[name].values[1] for name in ("weight", "forgetting")}
    assert not np.array_equal(share[1, :100], swept.state_share.sel(**cell, state="s3"))
    gain = (share[1] - share[0]).values
    printed = f"{gain.mean():+.4f} +- {gain.std(ddof=1) / np.sqrt(800):.4f}"
    assert printed in row(result, "best grid cell")
    for name in ("sweep.png", "histograms.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.1


@pytest.mark.slow
def test_a_study_of_the_paper_at_a_fixed_temperature_and_overwriting(tmp_path):
    (tmp_path / "sweep.nc").write_text("earlier")
    (tmp_path / "notes.txt").write_text("mine")
    arguments = "paper", "--out", tmp_path, "--weights", "0.4", "--score", "Cost"
    refused = study(*arguments)
    assert refused.exit_code == 1
    assert "--overwrite" in refused.stderr
    assert (tmp_path / "sweep.nc").read_text() == "earlier"

    result = study(*arguments, "--overwrite", "--reading", "rows", "--temperature", 1, "--seeds", 9)
    assert result.exit_code == 0, result.output
    assert "no seeds are used" in result.stderr
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert_allclose(xarray.load_dataset(tmp_path / "comparison.nc").weight[2], 0.873811, atol=1e-6)
    swept = xarray.load_dataset(tmp_path / "sweep.nc")
    assert_allclose(swept.cost.squeeze("seed"), [1.730841, 1.308082], atol=1e-6)
    assert row(result, "best grid cell").endswith("yes, worse")
    assert row(result, "tuned").endswith("yes, better")
    assert "helped at the settings that you fixed" in result.stdout


@pytest.mark.slow
def test_a_study_of_a_file_plans_on_its_design_model_and_keeps_its_labels(tmp_path, monkeypatch):
    """It is the paper's problem, on which discounting beats weight 1 at every temperature."""
    paper, names = dfpd.examples.paper(), ["$x^$", "01", "cost"]
    models = {"model": paper.true_model, "design_model": paper.design_model}
    tables = {name: np.transpose(x) for name, x in (models | {"mi": paper.ideal.model}).items()}
    np.savez(tmp_path / "p.npz", **tables, ri=paper.ideal.rule.T, state_names=names)
    monkeypatch.setenv("HOME", str(tmp_path))
    result = study("~/p.npz", "--axes", "next_state,action,state", "--weights", 1, "--out=~/out")
    assert result.exit_code == 0, result.output
    assert "plans on the design model" in result.stdout
    fresh = xarray.load_dataset(tmp_path / "out" / "comparison.nc").squeeze("seed")
    assert fresh.state.values.tolist() == names

    def cost(temperature):
        plan = dfpd.solve(paper.design_model, paper.ideal, temperature=temperature)
        return dfpd.evaluate_exact(paper, plan).cost

    scanned = jax.vmap(cost)(np.geomspace(1e-3, 1e3, 1000))
    plain, cell, tuned, best = fresh.cost.values
    assert best < tuned < plain == cell <= scanned.min() < plain + 1e-5
    assert "Discounting helped." in result.stdout


@pytest.mark.slow
def test_frozen_lake_is_scored_by_episode_and_gets_the_best_rule(tmp_path):
    result = study("FrozenLake-v1", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    lake = dfpd.from_gymnasium("FrozenLake-v1", sparse=False)
    model = np.array(lake.true_model) * ~lake.ideal.terminal(16)[:, None, None]
    best = -least_total([model] * 100, [-model[..., 15]] * 100)
    assert best == pytest.approx(0.744, abs=5e-4)
    fresh = xarray.load_dataset(tmp_path / "comparison.nc").squeeze(["seed", "episode"])
    rows = ["no discounting", "tuned", "best on the true model"]
    assert_allclose(-fresh.stage_cost.sel(setting=rows), best, rtol=1e-6)
    assert "better" not in result.stdout
    *_, heading, plain, _, _, _, _ = result.stdout.splitlines()
    assert heading.endswith("ends in 15  cut off")
    shares = np.array(plain.split()[3:], float)
    assert (shares[-2], shares.sum()) == pytest.approx((best, 1), abs=3e-4)


def corridor(path, unit=1.0):
    """Three steps to a goal. Running is quicker than walking, but may end in a pit."""
    model = np.zeros((5, 2, 5))
    for state in range(3):
        model[state, 0, [state, state + 1]] = 0.4, 0.6
        model[state, 1, [state + 1, 4]] = 0.9, 0.1
    loss = np.ones((5, 2, 5))
    loss[..., 4] = 7
    names = {"state_names": [*"abc", "goal", "pit"], "terminal_states": [3, 4]}
    np.savez(path, model=model, loss=unit * loss, ideal_rule=np.full((5, 2), 0.5), steps=8, **names)
    return [model] * 8, [(model * loss).sum(2)] * 8


@pytest.mark.slow
def test_a_learners_study_by_episode_does_not_depend_on_the_unit_of_the_loss(tmp_path):
    found = []
    for unit in (1.0, 2.0**-40):
        models, losses = corridor(tmp_path / "p.npz", unit)
        given = {"score": "stage_cost", "episodes": 2, "weights": "0.5", "forgettings": "0.5,1"}
        chosen = subject(request(tmp_path / "p.npz", **given, seeds=12, fresh_seeds=16))
        with mock.patch.object(
            searching, "schedule", return_value=[searching.Round(8, 3, 0.1)] * 3
        ):
            found.append(factors.run(0, chosen).comparison)
    large, small = found
    assert large.stage_cost.dims == ("setting", "seed", "episode")
    assert_allclose(large.stage_cost[3], least_total(models, losses))
    for name in ("weight", "forgetting", "prior", "ending_share"):
        assert_allclose(small[name], large[name], atol=1e-9)
    for name in ("temperature", "stage_cost"):
        assert_allclose(small[name] / unit, large[name])


def test_the_best_rule_for_an_ending_is_the_one_that_reaches_it_most_often(tmp_path):
    models, _ = corridor(tmp_path / "p.npz")
    chosen = subject(request(tmp_path / "p.npz", score="goal"))
    best = -least_total(models, [-models[0][..., 3]] * 8)
    assert chosen.target.title == "share ending in goal"
    assert_allclose(-chosen.best_plan().value[0, 0], best)
    assert subject(request(tmp_path / "p.npz", score="b")).best_plan is None


@pytest.mark.slow
def test_a_study_of_a_plant_maps_its_stability(tmp_path):
    result = study("unmodelled_lag", "--weights", "0.5", "--temperature", 1, "--out", tmp_path)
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
    # Weight 1 must not lose for acting more randomly, so its rule is the certain one.
    costs = xarray.load_dataset(tmp_path / "comparison.nc").cost
    assert_allclose(costs[0], dfpd.evaluate_exact(problem, plan.feedback).cost)
    assert "best on the true model" not in costs.setting
    for name in ("stability.png", "trajectories.png"):
        assert matplotlib.image.imread(tmp_path / name).std() > 0.1


def test_the_best_rule_for_a_plant_is_the_regulator_of_its_varying_truth():
    plan = plants._subject(request("drifting_gain")).best_plan()
    curvature = 0.0
    for gain in np.linspace(3, 1, 200):
        future = curvature + 1 / 0.1**2
        feedback = -0.9 * gain * future / (1 / 0.3**2 + gain**2 * future)
        curvature = 0.9 * future * (0.9 + gain * feedback)
    assert_allclose(plan.feedback[0], feedback)
    assert plan.covariance.max() < 1e-12


def test_a_setting_with_a_failed_run_is_passed_over():
    chosen, settings = subject(request("thesis")), np.array([[0.1, 1], [0.5, 1], [1, 1], [1, 0.5]])
    losses = np.array([[np.nan, 0.0], [1.0, 1.0], [2.0, 2.0], [0.0, np.nan]])
    assert factors._choice(chosen, settings, losses) == [2, 1]
    with pytest.warns(UserWarning, match=r"2 of the 4 cells .*: \(0.1, 1.0\), \(1.0, 0.5\)"):
        assert factors._best_cell(chosen, settings, losses, None).tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("loss", "cause"),
    [(np.inf, "the agent does what the ideal forbids"), (np.nan, "the runs fail. temperature")],
)
def test_a_study_without_a_finite_baseline_names_the_one_cause(loss, cause):
    settings, losses = np.array([[0.5, 1], [1, -1]]), np.array([[0.0], [loss]])
    with pytest.raises(ValueError, match=f"any setting with weight 1, since {cause}"):
        factors._choice(subject(request("paper")), settings, losses)


@pytest.mark.slow
def test_a_final_loss_counts_so_that_ignoring_it_is_no_gain(tmp_path):
    """Paying 1 to leave the first state saves 10 at the end, which a low weight undervalues."""
    model, loss = np.eye(2)[[[0, 1, 1], [1, 1, 1]]], [[0, 1, 2], [0.1, 0.1, 0.1]]
    np.savez(tmp_path / "p.npz", model=model, loss=loss, final_loss=[10, 0], start=[1.0, 0])
    options = "--agent plan --steps 4 --weights 0.01 --out"
    result = study(tmp_path / "p.npz", *options.split(), tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert "Discounting was not found to help" in result.stdout
    assert row(result, "no discounting").split()[-1] == "1"
    assert row(result, "best on the true model").split()[-2:] == ["1", "0"]
    assert row(result, "best grid cell").endswith("yes, worse")


@pytest.mark.parametrize(("gain", "chosen"), [(1e-15, 0), (1e-8, 0), (1e-4, 1)])
def test_an_exact_gain_must_be_more_than_rounding(gain, chosen):
    settings, losses = np.array([[1.0], [0.5]]), np.array([[1.0], [1 - gain]])
    assert factors._choice(subject(request("paper")), settings, losses) == [0, chosen]


@pytest.mark.parametrize(("offset", "penalty"), [(0, 1e15), (1e6, 0), (0, np.inf)])
def test_the_temperatures_cover_the_small_differences_between_costs(tmp_path, offset, penalty):
    loss = offset + np.array([[0, 0.01], [0.02, 0.01], [penalty, 0.03]])
    np.savez(tmp_path / "p.npz", model=np.full((3, 2, 3), 1 / 3), loss=loss)
    assert subject(request(tmp_path / "p.npz")).ranges["temperature"].usual == pytest.approx(0.01)


def test_a_best_setting_at_the_edge_is_named():
    chosen, settings = subject(request("paper")), ["no discounting", "tuned"]
    highest = chosen.ranges["temperature"].limits[1]
    values = {"weight": ("setting", [1, 0.5]), "temperature": ("setting", [1, highest])}
    rows = xarray.Dataset({"cost": (("setting", "seed"), [[2.0], [1.0]])}, values)
    summary = factors._summary(chosen, rows.assign_coords(setting=settings))
    assert summary.count("at the edge") == 1
    assert "For 'tuned', the temperature is at the edge" in summary


def test_a_gymnasium_id_is_studied_for_its_reward():
    taxi = max(name for name in gymnasium.registry if name.startswith("Taxi"))
    chosen = subject(request(taxi, steps=7))
    assert (chosen.problem.size, chosen.problem.steps) == ((500, 6), 7)
    assert (chosen.seeds, chosen.target.title) == (None, "stage cost per episode")


def test_a_study_of_a_log_writes_its_rule_and_no_formulas(tmp_path):
    text = (EXAMPLES / "pump.csv").read_text(encoding="utf-8").replace(",", ";")
    for old, new in {"good": "=1+1", "worn": "-1", "failing": "NA, 01", "run": "@běh"}.items():
        text = text.replace(old, new)
    path = tmp_path / "visits.csv"
    path.write_text(text.replace("next_state", "Then"), encoding="utf-8-sig")
    options = path, "--prefer", "=1+1", "--avoid", "NA, 01", "--column", "next_state=then"
    assert "would replace" in study(*options, "--out", tmp_path, "--overwrite").stderr
    out = tmp_path / "out"
    forbidden = "--forbid-action", "-1=replace", "--forbid-action", "=1+1=service"
    result = study(*options, *forbidden, "--weights", "0.3", "--temperature", 1, "--out", out)
    assert result.exit_code == 0, result.output
    assert sorted(path.name for path in out.iterdir()) == sorted(report.LOG_FILES)
    assert "without --untried (2): replace in =1+1; @běh in broken." in result.stdout
    assert row(result, "the logged rule").endswith("not finite")

    stored = xarray.load_dataset(out / "advice.nc")
    rule = pandas.read_csv(out / "rule.csv", index_col=0)
    assert stored.state.values.tolist() == ["-1", "=1+1", "NA, 01", "broken"]
    assert list(rule.index) == ["-1", "'=1+1", "NA, 01", "broken"]
    assert list(rule) == ["'@běh", "service", "replace"]
    fit = dfpd.fit_log(dfpd.read_log(EXAMPLES / "pump.csv"))
    allowed = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1]])
    # An action that was never tried keeps its part of the ideal rule, but a forbidden one has none.
    ideal = dfpd.ideal(
        arrival_loss=[0.0, 1.0, 2.0, 1.0],
        loss=np.where(allowed, 0, np.inf),
        rule=[[1 / 2, 0, 1 / 2], [1 / 2, 1 / 2, 0], [1 / 3] * 3, [1 / 3] * 3],
    )
    plan = dfpd.solve(fit.model(), ideal, weight=stored.attrs["weight"])
    assert_allclose(rule.iloc[[1, 0, 2, 3]], plan.rule)
    assert stored.attrs["forgetting"] == pytest.approx(fit.forgetting, rel=1e-9)
    assert "another kind of study" in study("paper", "--out", out, "--overwrite").stderr


def test_a_logs_flags_reach_the_library(tmp_path, monkeypatch):
    def advise(key, fit, ideal, *, untried, **_):
        assert untried
        assert_allclose(fit.log.visits.sum().sum(), 800)
        assert np.isinf(ideal.arrival_loss).tolist() == [x == "broken" for x in fit.log.states]
        assert (ideal.rule == 0).all(0).tolist() == [x == "run" for x in fit.log.actions]
        raise ValueError("Seen.")

    monkeypatch.setattr(dfpd, "advise", advise)
    monkeypatch.setattr(dfpd, "fit_log", lambda log, **_: mock.Mock(log=log, successors=None))
    pandas.read_csv(EXAMPLES / "pump.csv")[::-1].to_csv(tmp_path / "log.csv", index=False)
    options = "--prefer good --forbid broken --forbid-action run --untried --out"
    arguments = tmp_path / "log.csv", *options.split(), tmp_path / "out"
    refused = study(*arguments).stderr
    assert "--newest-first" in refused
    assert "--oldest-first" in refused
    assert study(*arguments, "--newest-first").stderr == "Error: Seen.\n"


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
        ("thesis --weights 0:1:9999 --forgettings 0:1:9999", "Ask for a smaller grid"),
        ("thesis --score 3", "cost or one of the states s1, s2, s3"),
        ("thesis --reading literal", "only to the problem 'paper'"),
        ("paper --forgettings 0.5", "does not learn"),
        ("cart_pole --score angle", "stage_cost or cost"),
        ("cart_pole --prior 2", "does not learn"),
        ("drifting_gain --prior 0", "--prior must be above 0"),
        ("unmodelled_lag --steps 9", "--steps does not apply"),
        ("paper --seeds 0", "--seeds"),
        ("theses", "'paper', 'thesis', 'switching'"),
        ("thesis --temperature -1", "--temperature must be above 0"),
        ("thesis --episodes 5", "only to a problem with terminal states"),
        ("thesis --untried", "--untried applies only to a log"),
        ("FrozenLake-v1 --episodes 5", "does not learn"),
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
        (
            "pump.csv --prefer good --forbid-action wron=run",
            "names 'wron', but there is no such st",
        ),
        ("pump.csv --prefer good --forbid-action worn=rn", "names 'rn', but there is no such act"),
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


def test_a_file_size_limit_gives_an_error_and_keeps_earlier_results(tmp_path):
    """A full disk fails in the same way. The limit must not reach the process of the tests."""
    program = """
import resource, sys, numpy, xarray
from dfpd_jax.cli import app
from dfpd_jax.cli import problems
from dfpd_jax.cli import report
results = xarray.Dataset({name: ("seed", numpy.arange(50_000.0)) for name in "abc"})
files = {report.SUMMARY: "later", "sweep.nc": results}
problems.study_problem = lambda _: report.Report(files=files, settings={})
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
app(["study", "paper", "--overwrite", "--out", sys.argv[1]])
"""
    for name in (report.SUMMARY, "sweep.nc"):
        (tmp_path / name).write_text("earlier")
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "later\n")
    assert done.stderr.startswith(f"Error: The results cannot be written to {tmp_path}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 2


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


def test_a_truncated_file_in_the_cache_is_replaced(tmp_path, monkeypatch):
    def carry_out(_):
        print(jax.jit(lambda x: 2 * x)(np.array(1.5)))

    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr("dfpd_jax.cli._carry_out", carry_out)
    with persistent_cache(None):
        study("paper", "--out", tmp_path)
        (path,) = tmp_path.iterdir()
        path.write_bytes(path.read_bytes()[:100])
        result = study("paper", "--out", tmp_path)
    assert (result.stdout.split()[0], result.stderr) == ("3.0", "")
    assert path.stat().st_size > 100


def test_results_of_format_1_still_open():
    stored = xarray.load_dataset(Path(__file__).parents[1] / "data" / "sweep_format_1.nc")
    problem = dfpd.examples.paper()

    def experiment(key, weight):
        return dfpd.evaluate_exact(
            problem, dfpd.solve(problem.design_model, problem.ideal, weight=weight)
        )

    current = dfpd.sweep(jax.random.key(0), experiment, {"weight": [0.4, 1.0]}, seeds=2)
    xarray.testing.assert_allclose(stored, current)
    assert stored.dfpd_format_version == current.dfpd_format_version == 1
