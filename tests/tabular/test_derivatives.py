"""`jit`, `vmap` and `grad` over the solvers and exact evaluation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles


def inputs(zeros):
    model, ideal_model, ideal_rule = oracles.random_tables(0, 4, 3)
    true_model = oracles.random_tables(1, 4, 3)[0]
    if zeros:
        for table in (model, true_model):
            table[:, 0, 1] = table[2, :, 3] = 0
        ideal_model[:, 0, 1] = ideal_model[1, 2, 0] = ideal_rule[3, 1] = 0
    tables = {
        "model": model,
        "true_model": true_model,
        "ideal_model": ideal_model,
        "ideal_rule": ideal_rule,
    }
    return {name: x / x.sum(-1, keepdims=True) for name, x in tables.items()} | {
        "loss": np.random.default_rng(2).random((4, 3)),
        "weight": np.array([0.3, 0.5, 0.7, 0.9]),
        "temperature": np.float64(0.7),
        "gamma": np.float64(0.9),
    }


def outputs(x, *, terminal_states=(), discounted=False, **options):
    ideal = dfpd.ideal(
        model=x["ideal_model"],
        rule=x["ideal_rule"],
        loss=x["loss"],
        terminal_states=terminal_states,
    )
    gamma = x["gamma"] if discounted else 1.0
    plan = dfpd.solve(
        x["model"], ideal, weight=x["weight"], temperature=x["temperature"], gamma=gamma, **options
    )
    score = dfpd.evaluate_exact(
        dfpd.problem(true_model=x["true_model"], ideal=ideal, steps=5), plan
    )
    parts = jax.tree.leaves((plan.value, plan.rule, plan.optimal_weight, plan.gain, score.measures))
    flat = jnp.concatenate([part.ravel() for part in parts])
    return flat @ jnp.cos(jnp.arange(flat.size))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pointer": "fixed", "discounted": True},
        {"terminal_states": (2,)},
        {"horizon": 5, "discounted": True},
        {"horizon": 5, "pointer": "fixed"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_gradients_match_finite_differences(options):
    function = jax.jit(functools.partial(outputs, **options))
    gradient, rng = jax.jit(jax.grad(function)), np.random.default_rng(3)
    for zeros in (False, True):
        for x in (inputs(zeros), inputs(zeros) | {"weight": np.ones(4)}):
            slopes = gradient(x)
            assert all(np.isfinite(slope).all() for slope in slopes.values())
            for name, value in x.items():
                # Every move is downward, so that weight 1 gets a one-sided difference.
                direction = -rng.random(np.shape(value)) * value
                near, far = (function(x | {name: value + h * direction}) for h in (1e-6, 2e-6))
                expected = (4 * near - far - 3 * function(x)) / 2e-6
                assert_allclose(
                    (slopes[name] * direction).sum(), expected, rtol=1e-6, atol=1e-6, err_msg=name
                )


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.slow
def test_transformations_compose(horizon):
    def function(weight):
        return outputs(inputs(False) | {"weight": weight}, horizon=horizon)

    weights = np.linspace(0.1, 0.9, 12)
    one_by_one = jax.jit(jax.value_and_grad(function))
    values, slopes = np.array([one_by_one(w) for w in weights]).T
    nested = jax.jit(jax.vmap(jax.vmap(function)))(weights.reshape(4, 3))
    assert_allclose(nested.ravel(), values, rtol=1e-12)
    assert_allclose(jax.jit(jax.vmap(jax.grad(function)))(weights), slopes, rtol=1e-10)
    assert_allclose(
        jax.jit(jax.grad(lambda w: jax.vmap(function)(w).sum()))(weights), slopes, rtol=1e-10
    )
    expected = oracles.central_difference(lambda w: one_by_one(w)[1], weights[3], 1)
    assert_allclose(jax.jit(jax.hessian(function))(weights[3]), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_batch_of_plans_over_models_is_the_plans_one_by_one():
    models, ideal_models, rules = oracles.random_tables(4, steps=20)

    def design(model, ideal_model, rule):
        return dfpd.solve(model, dfpd.ideal(model=ideal_model, rule=rule), weight=0.5)

    plans = jax.vmap(design)(models, ideal_models, rules)
    expected = [design(*tables).rule for tables in zip(models, ideal_models, rules, strict=True)]
    assert_allclose(plans.rule, expected, atol=1e-13)


@pytest.mark.slow
def test_the_mdp_gradient_in_the_loss_is_the_discounted_occupancy():
    model, _, loss = oracles.random_tables(5, 30, 2)

    def value(loss):
        return dfpd.solve(model, dfpd.ideal(loss=loss), gamma=0.8).value[0]

    rule = np.asarray(dfpd.solve(model, dfpd.ideal(loss=loss), gamma=0.8).rule)
    visits = np.linalg.inv(np.eye(30) - 0.8 * np.einsum("sa,sat->st", rule, model))[0]
    assert_allclose(jax.grad(value)(loss), visits[:, None] * rule, atol=1e-12)


def test_other_gradients_stay_finite_at_weight_one_and_a_very_low_temperature():
    model, _, rule = oracles.random_tables(6)

    def gain(loss):
        return dfpd.solve(model, dfpd.ideal(loss=loss, rule=rule), temperature=1e-6).gain

    assert_allclose(jax.grad(gain)(1 + rule).sum(), 1)
