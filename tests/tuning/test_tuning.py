import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles

KEY = jax.random.key(0)


def test_every_kind_of_bound_and_array_parameters():
    best = {"unit": np.array([0.1, 0.6, 0.99]), "positive": 30.0, "capped": -2.0, "free": -5.0}
    start = {"unit": [1.0, 0.5, 0.0], "positive": 1, "capped": 0.0, "free": 0.0}
    bounds = {"unit": (0, 1), "positive": (0, None), "capped": (-np.inf, 1)}

    def objective(key, **x):
        return sum(jnp.sum((x[name] - best[name]) ** 2) for name in best)

    tuned = dfpd.tune(KEY, objective, start, bounds=bounds)
    for name, x in best.items():
        assert_allclose(tuned.parameters[name], x, atol=1e-5)
    assert tuned.error == 0
    assert tuned.history.unit.dims == ("step", "unit_axis_0")
    assert_allclose(tuned.paths.positive[0, 0], 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bound_is_approached_but_never_reached(dtype):
    start = {"up": dtype(0.5), "down": dtype(0.5)}
    tuned = dfpd.tune(KEY, lambda key, up, down: down - up, start, bounds=(0, 1))
    assert 0.9999 < tuned.parameters["up"] < 1
    assert 0 < tuned.parameters["down"] < 0.0001
    assert tuned.parameters["up"].dtype == dtype


def test_several_starts_escape_a_local_optimum():
    def objective(key, x):
        return -jnp.exp(-50 * (x - 0.2) ** 2) - 0.5 * jnp.exp(-50 * (x - 0.9) ** 2)

    alone = dfpd.tune(KEY, objective, {"x": 0.89}, bounds=(0, 1), starts=1)
    assert_allclose(alone.parameters["x"], 0.9, atol=1e-4)
    assert_allclose(
        dfpd.tune(KEY, objective, {"x": 0.89}, bounds=(0, 1)).parameters["x"], 0.2, atol=1e-4
    )


def test_starts_that_are_stuck_behind_retire_and_the_best_goes_on():
    def objective(key, x):
        x += 0.01 * jax.random.normal(key)
        return -jnp.exp(-50 * (x - 0.2) ** 2) - 0.5 * jnp.exp(-50 * (x - 0.9) ** 2)

    tuned = dfpd.tune(KEY, objective, {"x": 0.89}, bounds=(0, 1))
    assert_allclose(tuned.parameters["x"], 0.2, atol=0.01)
    last = tuned.paths.isel(step=-1)
    assert last.objective.notnull().sum() == 2
    assert np.isnan(last.objective[0])
    assert_allclose(last.x[0], 0.9, atol=0.05)
    assert tuned.history.objective.notnull().all()


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e6])
def test_a_noisy_objective_of_any_scale_and_an_honest_final_score(scale):
    def objective(key, x):
        return scale * (x - 0.3 + 0.05 * jax.random.normal(key)) ** 2

    tuned = dfpd.tune(KEY, objective, {"x": 0.95}, bounds=(0, 1))
    assert abs(tuned.parameters["x"] - 0.3) < 0.03
    oracles.assert_within_noise(
        tuned.value, scale * ((tuned.parameters["x"] - 0.3) ** 2 + 0.0025), tuned.error
    )


def test_any_optax_optimiser_with_a_fresh_key_at_each_step():
    def objective(key, x):
        return x * jax.random.uniform(key)

    tuned = dfpd.tune(KEY, objective, {"x": 0.0}, optimizer=optax.sgd(1.0), steps=5, starts=1)
    slopes = [jax.random.uniform(jax.random.fold_in(KEY, step)) for step in range(5)]
    assert_allclose(-np.diff(tuned.history.x), slopes)


def test_non_finite_numbers_name_the_step_and_the_parameters():
    with pytest.raises(ValueError, match=r"objective is not finite at step 2 of attempt 0.*x=-0.5"):
        dfpd.tune(
            KEY, lambda key, x: x + 0 * jnp.log(x), {"x": 1.5}, optimizer=optax.sgd(1.0), starts=1
        )
    with pytest.raises(ValueError, match=r"gradient is not finite at step 0.*x=0"):
        dfpd.tune(KEY, lambda key, x: jnp.sqrt(x), {"x": 0.0}, optimizer=optax.sgd(1.0), starts=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": {"x": 1.5}}, "x is 1.5, but must be finite and lie between 0 and 1"),
        ({"start": 0.5}, "start must map"),
        ({"bounds": (1, 0)}, "low < high"),
        ({"bounds": 1}, "must be a pair"),
        ({"bounds": {"y": (0, 1)}}, "bounds names 'y'"),
        ({"steps": 0}, "steps must be a positive"),
        ({"objective": lambda key, x: jnp.ones(2) * x}, "one real number"),
    ],
)
def test_bad_input(arguments, message):
    defaults = {"objective": lambda key, x: x, "start": {"x": 0.5}, "bounds": (0, 1)}
    with pytest.raises(ValueError, match=message):
        dfpd.tune(KEY, **defaults | arguments)


def test_tuning_goes_on_while_it_gains_and_stops_when_it_does_not():
    def objective(key, x):
        return (x - 300) ** 2 + x * jax.random.normal(key)

    near, far = (dfpd.tune(KEY, objective, {"x": x}, starts=1) for x in (100.0, 1e-6))
    assert_allclose([near.parameters["x"], far.parameters["x"]], 300, atol=1)
    assert near.history.step.size < 80 < far.history.step.size
    with pytest.warns(RuntimeWarning, match="still descending"):
        dfpd.tune(KEY, lambda key, x: x + jax.random.normal(key), {"x": 0.0}, starts=1)


@pytest.mark.slow
def test_tuning_over_a_family_of_problems():
    def objective(key, weight):
        def cost(problem):
            return dfpd.evaluate_exact(
                problem, dfpd.solve(problem.design_model, problem.ideal, weight=weight)
            ).cost

        return jax.vmap(lambda key: cost(dfpd.examples.random_problem(key)))(
            jax.random.split(key, 8)
        ).mean()

    # On its own model, the undiscounted design minimises the cost.
    assert (
        dfpd.tune(KEY, objective, {"weight": 0.5}, bounds=(0, 1), starts=1).parameters["weight"]
        > 0.99
    )
