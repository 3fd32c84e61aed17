"""Inputs that trip up similar tools."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles
from tests.compilations import count_compilations

MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)


def changed(table, index, value):
    table = table.copy()
    table[index] = value
    return table


@pytest.mark.parametrize("row", [np.full(3, 1 / 3, np.float32), [0.33] * 3, [0.377, 0.330, 0.292]])
def test_rounded_rows_are_renormalised(row):
    rounded = dfpd.solve(changed(MODEL, (2, 0), row), IDEAL)
    exact = dfpd.solve(changed(MODEL, (2, 0), np.divide(row, np.sum(row, dtype=float))), IDEAL)
    assert_allclose(rounded.value, exact.value, atol=1e-14)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": changed(MODEL, (2, 1), [0.45, 0.9, 0.45])}, "state 2, action 1 sums to 1.8"),
        ({"model": changed(MODEL, (1, 0), 0)}, "state 1, action 0 sums to 0.*may be empty only"),
        ({"model": changed(MODEL, (1, 0), [1.2, -0.2, 0])}, r"model\[1, 0, 1\] is -0.2"),
        ({"model": changed(MODEL, (0, 1, 2), np.nan)}, r"model\[0, 1, 2\] is nan"),
        ({"model": MODEL.transpose(1, 0, 2)}, r"axis order.*\[action, state, next_state\]"),
        ({"model": MODEL.transpose(2, 1, 0)}, r"axis order.*\[next_state, action, state\]"),
        ({"model": MODEL.transpose(0, 2, 1)}, r"axis order.*\[state, next_state, action\]"),
        ({"model": np.stack([MODEL] * 4), "horizon": 4}, "dfpd.varying"),
        ({"model": [[[1], [0.5, 0.5]]]}, "not a rectangular array"),
        ({"model": "model.csv"}, "must hold real numbers"),
        ({"model": oracles.random_tables(0, 4)[0]}, r"ideal model has shape \(3, 2, 3\)"),
        ({"model": dfpd.varying([MODEL] * 4), "horizon": 5}, "model varies over 4 steps.*is 5"),
        ({"model": dfpd.varying([MODEL, 2 * MODEL]), "horizon": 2}, "step 1, state 0, action 0"),
        ({"weight": dfpd.varying([0.5] * 4)}, "no horizon was given"),
        ({"weight": [0.5] * 4, "horizon": 4}, "weight has shape.*dfpd.varying"),
        ({"weight": 1.5}, "weight is 1.5, but must lie between 0 and 1"),
        ({"weight": [0.5, -0.1, 1]}, r"weight\[1\] is -0.1"),
        ({"weight": None}, "weight must hold real numbers"),
        ({"temperature": 0}, "temperature is 0"),
        ({"gamma": 1.01}, "gamma is 1.01"),
        ({"gamma": [0.9] * 3}, "gamma has shape"),
        ({"tolerance": -1}, "tolerance is -1"),
        ({"horizon": 0}, "horizon must be a positive whole number"),
        ({"horizon": 2.5}, "horizon must be a positive whole number"),
        ({"pointer": "optimised"}, "pointer must be one of 'optimal', 'fixed'"),
        ({"ties": "random"}, "ties must be one of"),
        ({"ideal": IDEAL_MODEL}, r"dfpd.ideal\(\)"),
    ],
)
def test_solve_names_the_cause_of_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dfpd.solve(**{"model": MODEL, "ideal": IDEAL} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": changed(IDEAL_RULE, 1, [0.7, 0.7])}, "ideal rule at state 1 sums to 1.4"),
        ({"rule": IDEAL_RULE.T}, r"axis order may be \[action, state\]"),
        ({"rule": [0.5, 0.5]}, r"must start with \[state, action\]"),
        ({"model": IDEAL_MODEL, "loss": np.ones((2, 3))}, "loss has shape"),
        ({"loss": [[0, -np.inf]]}, r"loss\[0, 1\] is -inf"),
        ({"loss": [[0, np.nan]]}, r"loss\[0, 1\] is nan"),
        ({"rule": IDEAL_RULE, "final_loss": [0, 1]}, "final_loss has shape"),
        ({"rule": IDEAL_RULE, "terminal_states": [3]}, "terminal state is 3.*starts at 0"),
        ({"rule": IDEAL_RULE, "terminal_states": [-1]}, "terminal state is -1"),
        ({"rule": IDEAL_RULE, "terminal_states": [False, True, False]}, "must be indices"),
        (
            {"rule": dfpd.varying([IDEAL_RULE] * 2), "loss": dfpd.varying([IDEAL_RULE] * 3)},
            "varies over",
        ),
    ],
)
def test_ideal_names_the_cause_of_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dfpd.ideal(**arguments)


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.slow
def test_bad_traced_values_give_nan_and_a_false_flag(horizon):
    good = {"model": MODEL, "ideal_model": IDEAL_MODEL, "rule": IDEAL_RULE, "loss": 0 * IDEAL_RULE}
    good |= {"weight": 0.5, "temperature": 1.0, "gamma": 1.0}

    @jax.jit
    @lambda f: jax.value_and_grad(f, has_aux=True)
    def run(x):
        ideal = dfpd.ideal(model=x["ideal_model"], rule=x["rule"], loss=x["loss"])
        options = {name: x[name] for name in ("weight", "temperature", "gamma")}
        plan = dfpd.solve(x["model"], ideal, horizon=horizon, **options)
        score = dfpd.evaluate_exact(dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=4), plan)
        return score.state_share[0], (plan, score)

    assert run(good)[0][1][1].converged
    for name, value in [
        ("model", changed(MODEL, (2, 1), [0.45, 0.9, 0.45])),
        ("model", changed(MODEL, (2, 1), 0)),
        ("ideal_model", changed(IDEAL_MODEL, (0, 0), [1.2, -0.2, 0])),
        ("rule", 2 * IDEAL_RULE),
        ("loss", changed(IDEAL_RULE, (0, 0), -np.inf)),
        ("weight", 1.001),
        ("weight", np.nan),
        ("temperature", -1.0),
        ("gamma", 1.1),
    ]:
        (_, (plan, score)), slopes = run(good | {name: value})
        assert not plan.converged
        assert not score.converged
        numbers = plan.value, plan.rule, plan.optimal_weight, score.measures, slopes["weight"]
        assert all(np.isnan(x).all() for x in jax.tree.leaves(numbers)), name


def test_one_bad_member_does_not_spoil_a_batch():
    weights = np.array([0.5] * 8 + [2.0])
    plans = jax.vmap(lambda w: dfpd.solve(MODEL, IDEAL, weight=w))(weights)
    assert plans.converged.tolist() == [True] * 8 + [False]
    assert_allclose(plans.gain[:8], dfpd.solve(MODEL, IDEAL, weight=0.5).gain)


@pytest.mark.parametrize("weight", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("forbid", [True, False])
def test_an_unavailable_action_is_never_chosen(weight, forbid):
    ideal = dfpd.ideal(model=IDEAL_MODEL, rule=changed(IDEAL_RULE, 1, [0, 1]), forbid=forbid)
    assert dfpd.solve(changed(MODEL, (1, 0), 0), ideal, weight=weight, ties="first").rule[1, 0] == 0


@pytest.mark.parametrize("horizon", [None, 6])
@pytest.mark.slow
def test_a_state_with_every_action_forbidden_is_avoided(horizon):
    # State 0 is the dead end, and state 1 cannot help reaching it.
    model = np.array(
        [
            [[0, 0, 0, 0], [0, 0, 0, 0]],
            [[0.1, 0, 0.9, 0], [1, 0, 0, 0]],
            [[0, 0.01, 0, 0.99], [0, 0, 0.5, 0.5]],
            [[0, 0, 0.3, 0.7], [0, 0, 0.8, 0.2]],
        ]
    )
    loss = np.array([[np.inf, np.inf], [0, 0], [0, 2], [1, 0.5]])

    def design(model, loss, weight):
        ideal = dfpd.ideal(loss=loss, rule=np.full((4, 2), 0.5))
        plan = dfpd.solve(model, ideal, weight=weight, horizon=horizon)
        return plan.value.reshape(-1, 4)[0], plan.rule.reshape(-1, 4, 2)[0]

    value, rule = design(model, loss, 0.6)
    assert np.isposinf(value).tolist() == [True, True, False, False]
    assert horizon or value[2] == 0
    assert rule[2].tolist() == [0, 1]
    assert_allclose(rule.sum(-1), 1)
    slopes = jax.grad(lambda *x: design(*x)[0][3], (0, 1, 2))(model, loss, 0.6)
    assert all(np.isfinite(slope).all() for slope in slopes)
    expected = oracles.central_difference(lambda w: design(model, loss, w)[0][3], 0.6, 1)
    assert_allclose(slopes[2], expected, rtol=1e-6)


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.slowest
def test_a_model_with_zeros_that_is_its_own_ideal(horizon):
    chain = 0.8 * np.eye(4) + 0.2 * np.roll(np.eye(4), 1, 1)
    model = np.stack([chain, chain.T], 1)

    def total(model, ideal_model, weight):
        ideal = dfpd.ideal(model=ideal_model, rule=np.full((4, 2), 0.5))
        return dfpd.solve(model, ideal, weight=weight, horizon=horizon).value.sum()

    value, slopes = jax.value_and_grad(total, (0, 1, 2))(model, model, 1.0)
    assert_allclose(value, 0, atol=1e-14)
    for slope in slopes:
        assert np.isfinite(slope).all()
    assert_allclose(slopes[0][model > 0], 0, atol=1e-13)


@pytest.mark.parametrize(
    ("dtype", "rate", "rtol"), [(np.float64, 1e-9, 1e-6), (np.float32, 1e-3, 1e-3)]
)
def test_a_slowly_mixing_chain(dtype, rate, rtol):
    model = np.array([[[1 - rate, rate]], [[3 * rate, 1 - 3 * rate]]], dtype)
    plan = dfpd.solve(model, dfpd.ideal(loss=np.array([[0], [1]], dtype)))
    assert_allclose([plan.gain, plan.value[1]], [0.25, 0.25 / rate], rtol=rtol)


def test_a_two_step_cycle():
    plan = dfpd.solve([[[0, 1]], [[1, 0]]], dfpd.ideal(loss=[[1], [3]]))
    assert_allclose([plan.gain, *plan.value], [2, 0, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        ([[[1, 0], [1, 0]], [[0, 1], [0, 1]]], [[1, 1], [2, 2]]),
        ([[[1, 0], [1, 0]], [[0, 1], [0, 1]]], [[1, 1], [1.001, 1.001]]),
        ([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[0, 0], [2, 2]]),
    ],
)
def test_a_model_with_no_single_gain_is_an_error_that_says_what_to_do(model, loss, dtype):
    model = np.array(model, dtype)
    ideal = dfpd.ideal(loss=np.array(loss, dtype), rule=np.full((2, 2), 0.5, dtype))
    with pytest.raises(ValueError, match=r"terminal_states.*gamma.*horizon"):
        dfpd.solve(model, ideal)
    plan = jax.jit(dfpd.solve)(model, ideal)
    assert not plan.converged
    assert np.isnan(plan.value).all()


def test_absorbing_states_of_equal_cost_have_the_values_of_a_long_horizon():
    model = np.array([[[0.4, 0.3, 0.3], [0.1, 0.1, 0.8]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    ideal = dfpd.ideal(loss=[[1, 2], [0.3, 0.3], [0.3, 0.3]], rule=np.full((3, 2), 0.5))
    limit = dfpd.solve(model, ideal, horizon=200).value[0]
    assert_allclose(dfpd.solve(model, ideal).value, limit - limit[0], atol=1e-7)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.parametrize("rule", [None, np.full((3, 3), 1 / 3)])
@pytest.mark.slow
def test_identical_actions_get_equal_probability(horizon, rule):
    ideal = dfpd.ideal(model=IDEAL_MODEL[:, [0, 1, 0]], rule=rule)
    plan = dfpd.solve(MODEL[:, [0, 1, 0]], ideal, weight=0.5, horizon=horizon)
    assert_allclose(plan.rule[..., 0], plan.rule[..., 2])
    assert plan.rule[..., 0].max() > 0.25


@pytest.mark.slow
def test_new_numbers_of_the_same_shape_compile_nothing():
    def work(seed):
        model, ideal_model, rule = oracles.random_tables(seed)
        rule[0] = [seed % 2, 1 - seed % 2] if seed else rule[0]
        ideal = dfpd.ideal(model=ideal_model, rule=rule)
        problem = dfpd.problem(true_model=model, ideal=ideal, steps=7, start=seed)
        plan = dfpd.solve(model, ideal, weight=1 / (1 + seed), tolerance=1e-9 * seed)
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(forgetting=1 / (1 + seed)))
        dfpd.evaluate_exact(problem, plan)
        dfpd.simulate(jax.random.key(seed), problem, plan)
        dfpd.evaluate(jax.random.key(seed), problem, agent, runs=2)

    assert count_compilations(work, 0) > 0
    assert count_compilations(work, 1) == 0


def test_results_follow_the_inputs_dtype():
    for dtype in (jnp.float32, jnp.float64):
        ideal = dfpd.ideal(model=IDEAL_MODEL.astype(dtype), rule=IDEAL_RULE.astype(dtype))
        problem = dfpd.problem(true_model=MODEL.astype(dtype), ideal=ideal, steps=3)
        plan = dfpd.solve(problem.true_model, ideal, weight=0.5)
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(forgetting=0.9), weight=0.5)
        results = jax.eval_shape(
            lambda key, problem=problem, plan=plan, agent=agent: (
                plan,
                dfpd.evaluate_exact(problem, plan),
                dfpd.evaluate(key, problem, agent, runs=2),
                dfpd.simulate(key, problem, agent),
            ),
            jax.random.key(0),
        )
        assert {x.dtype for x in jax.tree.leaves(results) if x.dtype.kind == "f"} == {
            np.dtype(dtype)
        }
