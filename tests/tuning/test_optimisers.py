"""`tune` with optax's optimisers, against a plain loop over each."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import dfpd_jax as dfpd

KEY = jax.random.key(0)
START = {"net": {"w": np.array([[0.5, -1.0, 2.0], [1.5, 0.3, -0.7]]), "b": np.array([0.2, -0.4])}}
STEPS = 4


def loss(parameters):
    return sum(jnp.sum((x - 1) ** 2) for x in jax.tree.leaves(parameters))


def aliases():
    """Every optimiser that optax makes from a learning rate alone."""
    for module in optax, contrib:
        for name, make in inspect.getmembers(module, inspect.isfunction):
            arguments = inspect.signature(make).parameters
            needed = {x.name for x in arguments.values() if x.default is x.empty}
            rated = "learning_rate" in arguments and not name.startswith(("scale_by", "_"))
            if rated and needed <= {"learning_rate"}:
                key = {"key": 0} if "key" in arguments else {}
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    yield name, make(learning_rate=0.1, **key)


SGD, FREE = optax.sgd(0.1), contrib.schedule_free_sgd(0.1)
LABELS = {"net": {"w": "weights", "b": "biases"}}
OPTIMISERS = dict(aliases()) | {
    "polyak": optax.polyak_sgd(),
    "zoom": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(2.0), optax.scale_by_backtracking_linesearch(5)),
    "warm-up": optax.sgd(optax.linear_schedule(0, 0.1, 2)),
    "several steps": optax.MultiSteps(SGD, 2),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 9)),
    "plateau": optax.chain(SGD, contrib.reduce_on_plateau(patience=1, rtol=0.9)),
    "masked": optax.chain(optax.masked(optax.scale(2), {"net": {"w": True, "b": False}}), SGD),
    "partition": optax.partition({"weights": SGD, "biases": optax.set_to_zero()}, LABELS),
    "if finite": optax.apply_if_finite(SGD, 2),
    "flat": optax.flatten(SGD),
    "mechanic": contrib.mechanize(SGD),
    "sam": contrib.sam(SGD, optax.sgd(0.01)),
    "opaque sam": contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True),
}


def tuned(optimizer, **options):
    def objective(key, **x):
        return loss(x)

    return dfpd.tune(KEY, objective, START, optimizer=optimizer, starts=1, **options)


@pytest.fixture(autouse=True)
def _as_users_broadcast():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.slow
def test_every_optimiser_takes_the_steps_that_it_takes_alone(name):
    optimizer = OPTIMISERS[name]

    def step(carry, _):
        x, state = carry
        value, slope = jax.value_and_grad(loss)(x)
        extras = {"value": value, "grad": slope, "value_fn": loss} if "extra_args" in takes else {}
        extras |= {"obj_fn": loss} if name == "sophia" else {}
        extras |= {"grad_fn": lambda x, _: jax.grad(loss)(x)} if name == "opaque sam" else {}
        change, state = optimizer.update(slope, state, x, **extras)
        return (optax.apply_updates(x, change), state), x

    takes = inspect.signature(optimizer.update).parameters
    _, path = jax.jit(lambda x: jax.lax.scan(step, (x, optimizer.init(x)), length=STEPS))(START)
    history = tuned(optimizer, steps=STEPS).history
    assert_allclose(history.net_w[:-1], path["net"]["w"], atol=1e-9)
    assert_allclose(history.net_b[:-1], path["net"]["b"], atol=1e-9)
    assert history.objective[-1] < history.objective[0]


def test_looking_ahead_gives_the_slow_parameters(caplog):
    # Each fast step takes 0.2 of the way, and the slow ones follow half of two such steps.
    found = tuned(optax.lookahead(SGD, sync_period=2, slow_step_size=0.5), steps=3)
    assert_allclose(found.parameters["net"]["b"] - 1, (START["net"]["b"] - 1) * (1 + 0.64) / 2)
    assert not caplog.records


@pytest.mark.parametrize(
    "optimizer", [FREE, optax.partition({"weights": SGD, "biases": FREE}, LABELS)]
)
def test_without_a_schedule_the_result_is_the_average(optimizer):
    # The average of the first two steps, which leave 0.8 and 0.64 of the way.
    found = tuned(optimizer, steps=2)
    assert_allclose(found.parameters["net"]["b"] - 1, (START["net"]["b"] - 1) * 0.72)
    assert_allclose(found.value, loss(found.parameters))


def test_private_descent_gets_one_example():
    found = tuned(contrib.dpsgd(0.1, l2_norm_clip=100.0, noise_multiplier=0.0, key=0), steps=1)
    assert_allclose(found.parameters["net"]["w"] - 1, (START["net"]["w"] - 1) * 0.8)


def test_sm3_takes_a_scalar_as_a_vector_of_one():
    def path(x):
        options = {"optimizer": optax.sm3(0.1), "steps": STEPS, "starts": 1}
        return dfpd.tune(KEY, lambda key, x: loss(x), {"x": x}, **options).history.x.values.ravel()

    assert_allclose(path(0.4), path([0.4]))


def test_a_maker_of_optimisers_is_refused():
    with pytest.raises(ValueError, match="optimizer must be an optimiser"):
        tuned(optax.adam)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.warmup_cosine_decay_schedule(0, 0.3, 20, 200)),
        optax.MultiSteps(optax.adam(0.3), 4),
        optax.noisy_sgd(0.1, key=0),
    ],
    ids=["warm-up", "several steps", "noisy"],
)
def test_an_optimiser_from_optax(key, optimizer):
    tuned = dfpd.tune(key, lambda key, x: (x - 3) ** 2, {"x": 0.4}, optimizer=optimizer, starts=1)
    assert float(tuned.parameters["x"]) == pytest.approx(3, abs=0.1)
