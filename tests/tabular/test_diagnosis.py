"""A design that has no solution fails loudly, and the error names the one cause that applies."""

import jax
import numpy as np
import pytest

import dfpd_jax as dfpd

TWO = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.1, 0.9]]])
STAY, ONES = np.eye(2)[[[0, 0], [1, 1]]], np.ones((2, 2))
STAY_OR_END = np.eye(2)[[[0, 1], [1, 1]]]
ZERO = np.tile([0.0, 1.0], (2, 2, 1))
CAUSES = {
    r"ideal model\[0, 0, 0\] is 0, yet action 0 can lead there": (TWO, {"model": ZERO}, None),
    r"arrival_loss\[0\] is infinite": (TWO, {"loss": ONES, "arrival_loss": [np.inf, 0]}, None),
    r"rule\[1, 0\] is 0; loss\[1, 1\] is infinite": (
        TWO,
        {"rule": [[0.5, 0.5], [0, 1]], "loss": [[0, 0], [0, np.inf]]},
        5,
    ),
    "ending in state 1, where final_loss": (TWO, {"loss": ONES, "final_loss": [0, np.inf]}, 5),
    "state 1 at step 3": (TWO, {"loss": dfpd.varying([ONES] * 3 + [[[0, 0], [np.inf] * 2]])}, 4),
    "overflowed float64": (TWO, {"loss": 1e308 * ONES}, 5),
    "state dear cannot be sure to reach state cheap, and they differ in long-run cost": (
        STAY,
        {"loss": [[1, 1], [2, 2]], "state_names": ["cheap", "dear"]},
        None,
    ),
    "No rule is sure to reach state 1": (STAY, {"loss": ONES, "terminal_states": [1]}, None),
    "From state 0 .* gain without bound": (
        STAY_OR_END,
        {"loss": -ONES, "terminal_states": [1]},
        None,
    ),
    "mixes too slowly for float64": (
        np.array([[[1, 1e-25]] * 2, [[1e-25, 1]] * 2]),
        {"loss": [[1, 1], [2, 2]]},
        None,
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.slowest
def test_a_plain_call_names_the_cause_and_a_traced_one_gives_nan(cause):
    model, tables, horizon = CAUSES[cause]
    ideal = dfpd.ideal(**tables)
    with pytest.raises(ValueError, match=cause):
        dfpd.solve(model, ideal, horizon=horizon)
    plan = jax.jit(dfpd.solve, static_argnames="horizon")(model, ideal, horizon=horizon)
    assert not plan.converged
    assert np.isnan(plan.value).all()
    assert np.isnan(plan.rule).all()


def test_a_finite_plan_that_is_forbidden_everywhere():
    with pytest.raises(ValueError, match=r"infinite in every state.*ideal model\[0, 0, 0\] is 0"):
        dfpd.solve(TWO, dfpd.ideal(model=ZERO), horizon=5)


def test_an_adaptive_agent_names_the_cause_too():
    agent = dfpd.adaptive_agent(dfpd.ideal(loss=[[1, 1], [2, 2]]), dfpd.dirichlet(prior=STAY))
    with pytest.raises(ValueError, match=r"learnt model failed.*differ in long-run cost"):
        agent.act(jax.random.key(0), agent.init(), 0, 0)


@pytest.mark.parametrize(
    "model", [0.99 * TWO, 0.9999 * TWO, 0.9 * TWO, 0.99 * STAY, np.float32(0.999 * STAY)]
)
def test_rows_that_all_sum_to_a_discount(model):
    ideal = dfpd.ideal(loss=ONES)
    for call in (
        lambda: dfpd.solve(model, ideal),
        lambda: dfpd.problem(true_model=model, ideal=ideal, steps=1),
        lambda: dfpd.sparse_model(np.tile([0, 1], (2, 2, 1)), model),
    ):
        with pytest.raises(ValueError, match=f"gamma={model[0, 0].sum():g}"):
            call()
    assert not jax.jit(dfpd.solve)(model, ideal).converged


def test_a_whole_row_for_an_absorbing_state_hides_no_discount():
    model = 0.99 * np.eye(3)[[[1], [2], [2]]]
    model[2] /= 0.99
    with pytest.raises(ValueError, match=r"gamma=0\.99"):
        dfpd.solve(model, dfpd.ideal(loss=np.ones((3, 1))))


@pytest.mark.parametrize("row", [[0.933, 0.0667], np.float16([0.8, 0.2])])
def test_significant_figures_and_short_floats_are_no_discount(row):
    plan = dfpd.solve(np.tile(np.float64(row), (2, 2, 1)), dfpd.ideal(loss=[[0, 0], [1, 1]]))
    assert plan.gain == pytest.approx(row[1], rel=1e-3)


@pytest.mark.parametrize("row", [[0.33, 0.66], [0.333, 0.666], np.float32([1 / 3, 2 / 3])])
def test_rows_that_all_lose_their_last_digit_are_no_discount(row):
    plan = dfpd.solve(np.tile(np.float64(row), (2, 2, 1)), dfpd.ideal(loss=[[0, 0], [3, 3]]))
    assert plan.gain == pytest.approx(2)
