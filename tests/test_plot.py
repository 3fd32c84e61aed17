import jax
import matplotlib.pyplot as plt
import numpy as np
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
