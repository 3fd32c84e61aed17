import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import xarray

import dfpd_jax as dfpd
from dfpd_jax.core import display
from tests.compilations import count_compilations

KEY = jax.random.key(0)
MODEL = np.tile([0.2, 0.3, 0.5], (3, 2, 1))
IDEAL = dfpd.ideal(loss=np.tile([0.0, np.log(3)], (3, 1)), rule=np.full((3, 2), 0.5))
RULE = np.tile([0.75, 0.25], (3, 1))
PLANT = dfpd.linear.model(1.2, 1.0, noise=1.0)
AIMS = dfpd.linear.ideal(state_covariance=1.0, action_covariance=0.1)
PROBLEM = dfpd.problem(
    true_model=MODEL,
    ideal=IDEAL,
    steps=20,
    start="01",
    state_names=["NA", "01", "<b>$x$"],
    action_names=["wait", "go"],
)
RECORDS = "plan", "score", "run", "problem", "linear plan", "linear problem"


def rows(result):
    return [line.split() for line in repr(result).splitlines()]


# A fixture with a wider scope would be built before conftest.py asks for quick compilation.
@pytest.fixture
@functools.cache
def results():
    return {
        "plan": dfpd.solve(MODEL, IDEAL, horizon=20),
        "score": dfpd.evaluate(KEY, PROBLEM, RULE, runs=50),
        "run": dfpd.simulate(KEY, PROBLEM, RULE),
        "problem": PROBLEM,
        "linear plan": dfpd.linear.solve(PLANT, AIMS, weight=0.7, horizon=20),
        "linear problem": dfpd.examples.unmodelled_lag(),
    }


@pytest.mark.slow
def test_a_plan_shows_its_first_step(results):
    # Each step costs -ln((1 + 1/3) / 2), and the odds of the actions are 3 to 1.
    assert repr(results["plan"]).splitlines()[:4] == [
        "Plan: 3 states, 2 actions, horizon 20",
        "",
        "state at step 0  value  optimal_weight  action 0  action 1",
        f"0                {20 * np.log(1.5):.3f}               1      0.75      0.25",
    ]


def test_a_stationary_plan_shows_its_gain():
    shown = rows(dfpd.solve(MODEL, IDEAL))
    assert shown[1] == ["gain", f"{np.log(1.5):.4f}"]
    assert shown[-1] == ["2", "0", "1", "0.75", "0.25"]


def test_a_large_plan_is_short_and_derives_no_rules():
    states, actions = 300, 20
    model = dfpd.sparse_model(np.zeros((states, actions, 1), int), np.ones((states, actions, 1)))
    plan = dfpd.solve(model, dfpd.ideal(loss=np.ones((states, actions))), horizon=50)
    assert count_compilations(repr, plan) == 0
    assert "rule_at(t)" in repr(plan)
    assert ["0", "50"] in rows(plan)
    assert ["...", "and", "292", "more"] in rows(plan)


def test_a_linear_plan_shows_both_feedbacks(results):
    plan = results["linear plan"]
    assert ["weight", "0.7"] in rows(plan)
    assert ["input", "0", "0", f"{plan.feedback[0, 0, 0]:.4g}"] in rows(plan)
    assert rows(plan)[-1] == ["input", "0", "0", "-1.2"]


def test_a_score_shows_each_mean_and_error_by_its_label(results):
    score = results["score"]
    shown = {row[0]: row[1:] for row in reversed(rows(score)) if row}
    for i, label in enumerate(PROBLEM.state_names):
        mean, sign, error = shown[label]
        assert sign == "+-"
        assert float(mean) == pytest.approx(float(score.state_share[i]), abs=1e-3)
        assert float(error) == pytest.approx(float(score.error.state_share[i]), rel=0.05)
    assert shown["occupancy"] == ["wait", "go"]
    assert repr(score.error).startswith("Score: standard errors, from 50 runs")


@pytest.mark.parametrize(("runs", "basis"), [(None, "exact"), (1, "from 1 run")])
def test_a_score_without_errors_shows_none(results, runs, basis):
    shown = repr(dataclasses.replace(results["score"], runs=runs))
    assert shown.startswith(f"Score: means per step, {basis}\n")
    assert "+-" not in shown


def test_a_large_score_is_short_with_or_without_labels():
    measures = {"vector": np.ones(10**5), "table": np.ones((500, 400)), "cube": np.ones((2, 3, 4))}
    axes = (("vector", (("state", ("long " * 50,) * 10**5),)),)
    score = dfpd.Score(measures=measures, error=None, converged=True, axes=axes, runs=9)
    lines = repr(dataclasses.replace(score, error=score)).splitlines()
    assert len(lines) < 30
    assert max(map(len, lines)) <= 100
    assert "cube  array of shape (2, 3, 4)" in lines
    assert "... and 99,992 more" in lines


def test_a_run_shows_its_first_steps(results):
    run = results["run"]
    heading, _, columns, *steps, rest = rows(run)
    assert heading == ["Run:", "20", "steps"]
    assert columns[:4] == ["step", "state", "action", "cost"]
    assert [int(row[1]) for row in steps] == run.states[:8].tolist()
    assert rest == ["...", "and", "12", "more"]


def test_a_short_run_with_episodes_and_structured_states_is_shown(results):
    run = jax.tree.map(lambda x: np.asarray(x)[:2] if x.ndim else x, results["run"])
    run = dataclasses.replace(run, states={"x": np.eye(3, 9)}, done=np.array([False, True]))
    assert repr(run).startswith("Run: 2 steps, in which 1 episode ended")
    assert rows(run)[-1][:6] == ["1", "[0,", "1,", "0,", "0,", "...]"]


def test_problems_show_their_labels_and_kinds(results):
    assert repr(PROBLEM).splitlines() == [
        "Problem: 3 states, 2 actions, 20 steps",
        "states        NA, 01, <b>$x$",
        "actions       wait, go",
        "start         01",
        "true_model    dense",
        "design_model  the true model",
        "ideal         rule, loss",
    ]
    assert ["true_model", "dense", "(varying)"] in rows(dfpd.examples.switching())
    assert "constant, with 1 hidden state" in repr(results["linear problem"])
    assert ["true_model", "varying"] in rows(dfpd.examples.drifting_gain())


def test_tuning_shows_parameters_of_any_shape():
    paths = xarray.Dataset({"objective": (("attempt", "step"), np.zeros((3, 11)))})
    parameters = {"x": jnp.asarray(0.25), "y": np.ones(9)}
    tuned = dfpd.Tuned(parameters=parameters, value=2.0, error=0.0, paths=paths, winner=1)
    assert repr(tuned).splitlines() == [
        "Tuned: the best of 3 starts, after 10 steps",
        "NOT CONVERGED: the parameters were not probed.",
        "x          0.25",
        "y          [1, 1, 1, 1, ...]",
        "objective  2",
    ]
    assert repr(dataclasses.replace(tuned, error=0.0123)).endswith("2.000 +- 0.012")


def test_a_fit_and_its_advice_are_shown():
    moves = {"state": ["01", "01", "NA"], "action": ["go", "stay", "go"]}
    log = dfpd.read_log(pandas.DataFrame(moves | {"next_state": ["01", "NA", "01"]}))
    fit = dfpd.Fit(log=log, forgetting=0.99999, prior=1.0, log_predictive=-0.7, successors=None)
    assert repr(fit).startswith("Fit: 3 transitions, 2 states, 2 actions\nforgetting      0.99999")
    assert "1 of 4 pairs" in repr(fit)

    scores = xarray.DataArray(
        [[0.5] * 4, [1] * 4], {"weight": [0.5, 1], "seed": range(4)}, name="cost"
    )
    table = dfpd.compare_best(scores, {"weight": 1})
    advice = dfpd.Advice(
        weight=0.5,
        temperature=0.1,
        rule=log.labelled([[0.75, 0.25], [0.0, 1.0]]),
        unadvised=("end",),
        comparison=pandas.concat([table, -table[1:].iloc[:, :5].set_axis(["logged"])]),
        by_episode=False,
        scores=scores,
        logged_scores=scores[0],
        agent=None,
    )
    assert repr(advice).splitlines() == [
        "Advice: weight 0.5, since it beat weight 1 by more than noise",
        "temperature           0.1",
        "scores                cost per step",
        "at weight 1           1 +- 0",
        "change at weight 0.5  -0.5 +- 0",
        "change as logged      0.5 +- 0",
        "no advice in          end",
        "",
        "rule    go  stay",
        "01    0.75  0.25",
        "NA       0     1",
    ]
    assert "no other beat it" in repr(dataclasses.replace(advice, weight=1.0))


@pytest.mark.parametrize("name", RECORDS)
def test_printing_compiles_nothing(results, name):
    assert count_compilations(repr, results[name]) == 0


@pytest.mark.parametrize("name", ["plan", "score", "run", "linear plan"])
def test_a_failure_is_shown_in_place_of_its_numbers(results, name):
    result = results[name]
    heading, verdict = repr(dataclasses.replace(result, converged=np.array(False))).splitlines()
    assert heading == repr(result).splitlines()[0]
    assert verdict.startswith("NOT CONVERGED")


def test_a_batch_counts_its_failures():
    weights = jnp.array([0.5, 2.0, 1.0])
    plans = jax.vmap(lambda weight: dfpd.solve(MODEL, IDEAL, weight=weight, horizon=4))(weights)
    assert repr(plans).splitlines() == [
        "Plan: a batch of 3, 1 NOT CONVERGED",
        "value      array of shape (3, 4, 3)",
        "converged  [True, False, True]",
    ]


@pytest.mark.parametrize("name", RECORDS)
def test_a_batch_is_shown_as_one(results, name):
    batch = jax.tree.map(lambda x: np.broadcast_to(x, (5, 7, *np.shape(x))), results[name])
    assert repr(batch).splitlines()[0].endswith(": a batch of 5 x 7")


@pytest.mark.parametrize("name", RECORDS)
def test_tracers_are_shown_by_their_shapes(results, name):
    inside = []
    shapes = jax.eval_shape(lambda x: inside.append(repr(x)) or x, results[name])
    assert inside == [repr(shapes)]
    assert "float64[" in inside[0] or "int32[" in inside[0]


@pytest.mark.parametrize("name", RECORDS)
def test_a_concrete_result_is_shown_in_full_during_a_trace(results, name):
    inside = []
    jax.eval_shape(lambda: inside.append(repr(results[name])))
    assert inside == [repr(results[name])]


@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("placeholder", [object(), None, 0, True, "text", (2, 3), np.zeros(())])
def test_placeholders_are_shown_on_one_line(results, name, placeholder):
    shown = repr(jax.tree.map(lambda _: placeholder, results[name]))
    assert shown.startswith(f"{type(results[name]).__name__}(")
    assert "\n" not in shown


def test_labels_stay_text_and_stay_aligned():
    labels = ["a\nb", "\x1b[31m", "温度", "e\N{COMBINING ACUTE ACCENT}", "x" * 99 + "1"]
    assert list(display.table("", labels, [("n", list("12345"))]))[2:] == [
        "a\\nb                     1",
        "\\x1b[31m                 2",
        "温度                     3",
        "\N{LATIN SMALL LETTER E WITH ACUTE}                        4",
        "xxxxxxxxxx...xxxxxxxxx1  5",
    ]


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.123456, 0.00123, "0.1235 +- 0.0012"),
        (12345.6, 234.0, "12346 +- 234"),
        (1.5e30, 2e29, "1.5e+30 +- 2e+29"),
        (0.5, 1e-17, "0.5 +- 1e-17"),
        (np.inf, np.nan, "inf"),
        (-0.0, None, "0"),
        (np.int32(123456), None, "123456"),
    ],
)
def test_a_number_is_rounded_to_its_error(value, error, expected):
    assert display.number(value, error) == expected
