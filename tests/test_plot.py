import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas
import pytest
import xarray
from matplotlib.container import BarContainer
from numpy.testing import assert_allclose

import dfpd_jax as dfpd

KEY = jax.random.key(0)
TABLE = xarray.DataArray(
    np.arange(24.0).reshape(2, 3, 4),
    {"forgetting": [1.0, 0.5], "weight": [0.2, 0.6, 0.4], "seed": range(4)},
    name="cost",
)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_a_heat_map_puts_each_mean_in_its_place():
    ax = dfpd.plot.heat_map(TABLE)
    assert_allclose(ax.collections[0].get_array(), [[13.5, 1.5], [21.5, 9.5], [17.5, 5.5]])
    assert {text.get_position(): text.get_text() for text in ax.texts}[1.0, 0.6] == "5.50"
    assert "standard error 0.6" in ax.figure.axes[1].get_ylabel()


def test_a_failed_run_leaves_its_cell_blank():
    ax = dfpd.plot.heat_map(TABLE.where(TABLE != 0))
    assert ax.collections[0].get_array().mask.sum() == 1


def test_a_curve_is_sorted():
    ax = dfpd.plot.curve(TABLE.sel(forgetting=1.0))
    assert_allclose(ax.lines[0].get_xydata(), [[0.2, 1.5], [0.4, 9.5], [0.6, 5.5]])


def test_histograms_keep_labels_in_order_and_as_text():
    names = ["low", r"$\mid{$", "high"]
    ideal = dfpd.ideal(loss=np.zeros((3, 2)))
    model = np.tile([0.2, 0.3, 0.5], (3, 2, 1))
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=5, state_names=names)
    rule = np.tile([0.9, 0.1], (3, 1))
    swept = dfpd.sweep(KEY, lambda key: dfpd.evaluate(key, problem, rule, runs=1), {}, seeds=6)
    exact = dfpd.evaluate_exact(problem, rule)
    ax = dfpd.plot.state_histogram({"exact": exact, "swept": swept})
    ax.figure.canvas.draw()
    assert [label.get_text().replace(r"\$", "$") for label in ax.get_xticklabels()] == names
    first, second = (bars.datavalues for bars in ax.containers if isinstance(bars, BarContainer))
    assert_allclose(first, [0.2, 0.3, 0.5])
    assert_allclose(second, swept.state_share.mean("seed"))
    assert_allclose(
        [bar.get_height() for bar in dfpd.plot.action_histogram(exact).patches], [0.9, 0.1]
    )


def test_a_tuning_path_is_drawn_over_a_heat_map():
    def objective(key, weight, forgetting):
        return (weight - 0.3) ** 2 + (forgetting - 0.8) ** 2

    tuned = dfpd.tune(KEY, objective, {"weight": 0.5, "forgetting": 0.6}, bounds=(0, 1), starts=2)
    ax = dfpd.plot.heat_map(TABLE)
    assert dfpd.plot.tuning_path(tuned, ax=ax) is ax
    assert_allclose(ax.lines[-1].get_xydata(), [[0.8, 0.3]], atol=1e-6)
    with pytest.raises(ValueError, match="'gamma' is not one of the tuned"):
        dfpd.plot.tuning_path(tuned, x="gamma")


def test_a_variable_with_other_dimensions_is_refused():
    with pytest.raises(ValueError, match=r"sel\(state="):
        dfpd.plot.heat_map(TABLE.expand_dims(state=2))


def test_a_heat_map_of_one_column_has_a_width():
    corners = dfpd.plot.heat_map(TABLE.sel(forgetting=[0.5])).collections[0].get_coordinates()
    assert_allclose(corners[[0, -1], [0, -1]], [[0.45, 0.1], [0.55, 0.7]])


def test_trajectories_show_the_median():
    ax = dfpd.plot.trajectories({"many": [[0, 1], [5, 2], [1, 9]], "one": [3, 4]})
    assert_allclose([line.get_ydata() for line in ax.lines], [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="of one variable"):
        dfpd.plot.trajectories({"states": np.zeros((2, 3, 4))})


def test_a_region_of_stability_has_its_border_at_1():
    radius = TABLE.weight + TABLE.forgetting / 2
    ax = dfpd.plot.stability_region(radius, y="forgetting")
    (border,) = ax.collections[1].get_paths()
    assert_allclose(border.vertices @ [1, 0.5], 1)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def overlap(texts):
    texts[0].figure.canvas.draw()
    boxes = [text.get_window_extent() for text in texts]
    return any(box.count_overlaps(boxes) > 1 for box in boxes)


def shares(labels, seeds=3):
    values = np.random.default_rng(0).dirichlet(np.ones(len(labels)), seeds)
    return xarray.Dataset({"state_share": (("seed", "state"), values)}, {"state": labels})


def test_a_heat_map_prints_its_numbers_only_where_they_fit():
    table = TABLE.interp(weight=np.linspace(0.2, 0.6, 11), forgetting=np.linspace(0.5, 1, 11))
    texts = dfpd.plot.heat_map(table).texts
    assert len(texts) == 121
    assert not overlap(texts)
    assert not dfpd.plot.heat_map(table, ax=plt.subplots(figsize=(3, 3))[1]).texts


def test_curves_on_one_axes_differ_without_colour_and_can_be_named():
    ax = dfpd.plot.curve(TABLE.sel(forgetting=1.0))
    assert ax.get_ylabel() == "cost, forgetting 1\n± standard error"
    first, second = dfpd.plot.curve(TABLE.sel(forgetting=0.5), ax=ax).lines
    assert first.get_linestyle() != second.get_linestyle()
    ax.legend()
    assert legend(ax) == ["cost, forgetting 1", "cost, forgetting 0.5"]
    assert ax.get_ylabel() == "cost\n± standard error"


def test_a_curve_over_names_keeps_them_as_text():
    table = TABLE.sel(forgetting=1.0, seed=0).assign_coords(weight=["b", r"$\mid{$", "a"])
    ax = dfpd.plot.curve(table)
    assert not overlap(ax.get_xticklabels())
    assert ticks(ax.xaxis) == ["b", r"\$\mid{\$", "a"]
    assert "error" not in ax.get_ylabel()


@pytest.mark.parametrize("labels", [list(range(64)), [f"a long name {i}" for i in range(12)]])
def test_a_histograms_labels_do_not_collide(labels):
    ax = dfpd.plot.state_histogram(shares(labels))
    assert len(ax.patches) == len(labels)
    assert not overlap(ax.get_xticklabels())


def test_a_histogram_names_its_errors_and_every_score():
    ax = dfpd.plot.state_histogram({"_first": shares([0, 1]), "second": shares([0, 1])})
    assert legend(ax) == ["_first", "second"]
    assert ax.patches[0].get_hatch() != ax.patches[-1].get_hatch()
    assert "standard error" in ax.get_ylabel()
    assert "error" not in dfpd.plot.state_histogram(shares([0, 1], seeds=1)).get_ylabel()


def test_a_score_without_shares_is_refused():
    fields = {"measures": {"cost": np.ones(())}, "converged": True, "axes": (), "runs": None}
    with pytest.raises(ValueError, match="with state_share, but this Score has none"):
        dfpd.plot.state_histogram(dfpd.Score(**fields, error=dfpd.Score(**fields, error=None)))


def test_the_objective_is_drawn_by_step_and_ends_at_its_fresh_value():
    paths = xarray.Dataset({"objective": (("attempt", "step"), [[9, 8, 7], [6, 5, 4]])})
    paths = paths.assign_coords(step=range(3))
    tuned = dfpd.Tuned(parameters={}, value=4.5, error=0.25, paths=paths, winner=1)
    ax = dfpd.plot.tuning_path(tuned, x="step", y="objective")
    assert_allclose(ax.lines[1].get_xydata(), [[0, 6], [1, 5], [2, 4]])
    assert_allclose(ax.lines[-1].get_xydata(), [[2, 4.5]])
    assert_allclose(ax.collections[0].get_segments(), [[[2, 4.25], [2, 4.75]]])


def test_a_band_of_runs_is_explained():
    assert legend(dfpd.plot.trajectories({"a": np.eye(3)})) == ["a", "80% of runs"]
    assert legend(dfpd.plot.trajectories({"a": np.ones(3)})) == ["a"]


def test_a_rule_is_drawn_with_its_labels_and_its_first_state_on_top():
    rule = pandas.DataFrame([[0.2, 0.8], [0.6, 0.4], [0.5, 0.5]], ["z", "01", "NA"], ["go", "$"])
    ax = dfpd.plot.rule_map(rule)
    assert (ticks(ax.yaxis), ticks(ax.xaxis)) == (["z", "01", "NA"], ["go", r"\$"])
    assert {text.get_position(): text.get_text() for text in ax.texts}[1, 0] == "0.80"
    assert ax.yaxis_inverted()
    assert ax.collections[0].get_clim() == (0, 1)
    ax = dfpd.plot.rule_map(rule.to_numpy(), actions=["a", "b"])
    assert (ticks(ax.yaxis), ticks(ax.xaxis)) == (["0", "1", "2"], ["a", "b"])


def test_a_rule_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"rule_at\(t\)"):
        dfpd.plot.rule_map(np.ones((5, 3, 2)))
    with pytest.raises(ValueError, match="states must list 3"):
        dfpd.plot.rule_map(np.ones((3, 2)), states=["a", "b"])


def test_a_learning_curve_draws_one_state_with_its_band():
    shares = np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]])
    axes = (("ending_share", (("episode", range(3)), ("state", ("hole", "goal")))),)
    fields = {"converged": True, "axes": axes, "runs": 9, "first_axis": "episode"}
    error = dfpd.Score(measures={"ending_share": shares / 10}, error=None, **fields)
    score = dfpd.Score(measures={"ending_share": shares}, error=error, **fields)
    ax = dfpd.plot.learning_curve({"_mine": score}, measure="ending_share", state="goal")
    assert_allclose(ax.lines[0].get_xydata(), [[0, 0.1], [1, 0.4], [2, 0.8]])
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1].max(), 0.88)
    assert (legend(ax), ax.get_ylabel().splitlines()[0]) == (["_mine"], "ending share, state goal")
    with pytest.raises(ValueError, match="choose one state"):
        dfpd.plot.learning_curve(score, measure="ending_share")
    with pytest.raises(ValueError, match="no state called 'lake'"):
        dfpd.plot.learning_curve(score, measure="ending_share", state="lake")


def test_regret_adds_up_each_seed_before_it_takes_their_error():
    costs = np.array([[3.0, 1.0, 1.0], [1.0, 3.0, 1.0]])
    results = xarray.Dataset({"stage_cost": (("seed", "step"), costs)}, {"step": range(3)})
    ax = dfpd.plot.regret({"mine": results}, best=1.0)
    assert ax.lines[0].get_ydata().tolist() == [1, 2, 2]
    band = ax.collections[0].get_paths()[0].vertices
    assert [np.ptp(band[band[:, 0] == t, 1]) for t in range(3)] == [2, 0, 0]
    with pytest.raises(ValueError, match="one finite number"):
        dfpd.plot.regret(results, best=np.nan)
