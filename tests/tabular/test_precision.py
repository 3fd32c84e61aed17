"""Neither the units nor the precision change a design, or what an agent does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from tests import oracles
from tests.tabular import awkward

KEY = jax.random.key(0)
TWO = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.1, 0.9]]])
HORIZONS = pytest.mark.parametrize("horizon", [None, 30])


def in_both_precisions(call):
    with jax.enable_x64(False):
        single = jax.device_get(call())
    return single, jax.device_get(call())


@pytest.mark.slow
def test_the_adaptive_agent_does_not_depend_on_the_unit_of_the_loss():
    ring = np.stack([0.8 * np.roll(np.eye(12), k, 1) + 0.2 * np.eye(12) for k in (1, -1)], 1)
    loss = np.ones((12, 2))
    loss[6], loss[11] = 0, 0.6

    def share(unit):
        ideal = dfpd.ideal(loss=unit * loss)
        problem = dfpd.problem(true_model=ring, ideal=ideal, steps=30)
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(prior=0.1 + 100 * ring), gamma=0.95)
        return float(dfpd.evaluate(KEY, problem, agent, runs=256).state_share[6])

    assert share(1e-9) == pytest.approx(share(1), abs=0.01)


def test_float32_tiny_ideal_probability_is_no_prohibition():
    ideal_model = np.tile([1e-49, 1.0], (2, 2, 1))
    single, double = in_both_precisions(
        lambda: dfpd.solve(TWO, dfpd.ideal(model=ideal_model), horizon=3).value
    )
    assert single == pytest.approx(double, rel=1e-4)


@pytest.mark.slow
def test_float32_far_reward_on_a_chain():
    """Plain value iteration in float32 goes right in every state."""
    states = np.arange(50)
    model = np.stack([np.eye(50)[np.clip(states + k, 0, 49)] for k in (-1, 1)], 1)
    loss = np.zeros((50, 2))
    loss[-1] = -1
    single, _ = in_both_precisions(lambda: dfpd.solve(model, dfpd.ideal(loss=loss), gamma=0.7).rule)
    assert (single[:, 1] == 1).all()


@pytest.mark.slow
def test_float32_small_weight():
    def reward():
        lake = dfpd.from_gymnasium("FrozenLake8x8-v1")
        plan = dfpd.solve(lake.true_model, lake.ideal, weight=1e-5, gamma=0.99)
        return dfpd.evaluate_exact(lake, plan).stage_cost

    single, double = in_both_precisions(reward)
    assert single == pytest.approx(double, rel=0.02)


def test_float32_gamma_that_rounds_to_one():
    def ideal():
        return dfpd.ideal(loss=[[1.0, 2.0], [1.0, 1.5]])

    single, double = in_both_precisions(lambda: dfpd.solve(TWO, ideal(), gamma=1 - 1e-8).value)
    assert single == pytest.approx(double, rel=0.01)


@pytest.mark.slow
def test_float32_short_memory():
    def share():
        problem = dfpd.examples.switching()
        agent = dfpd.adaptive_agent(
            problem.ideal, dfpd.dirichlet(prior=0.3, forgetting=0.001), weight=1e-4
        )
        return dfpd.evaluate(KEY, problem, agent, runs=2000).state_share[2]

    single, double = in_both_precisions(share)
    assert single == pytest.approx(double, abs=0.01)
    assert double == pytest.approx(0.682, abs=0.01)


@HORIZONS
@pytest.mark.parametrize("pointer", ["optimal", "fixed"])
@pytest.mark.slow
def test_plans_and_their_slopes_are_the_same_in_any_units_and_precision(horizon, pointer):
    """Each of 192 random problems has its own unit, weight, temperature and gamma."""
    rng = np.random.default_rng(0)
    model, _, rule = oracles.random_tables(0, 4, 3, steps=192)
    loss = rng.integers(-16, 48, (192, 4, 3)) / 32 + rng.integers(2, size=(192, 1, 1))
    weight = rng.choice([1e-9, 1e-4, 0.3, 0.9, 1], 192)
    temperature, gamma = rng.choice([2**-6, 1, 2**20], 192), rng.choice([0.5, 1 - 2**-12, 1], 192)
    units = 2.0 ** rng.choice([-60, -20, 20, 60], 192)

    def design(unit, model, rule, loss, weight, temperature, gamma):
        def values(scale):
            ideal = dfpd.ideal(rule=rule, loss=scale * unit * loss)
            options = {"weight": weight, "gamma": gamma, "pointer": pointer, "horizon": horizon}
            plan = dfpd.solve(model, ideal, temperature=unit * temperature, **options)
            return jnp.append(plan.value.reshape(-1, 4)[0], 0 if horizon else plan.gain), plan.rule

        value, slope, rule = jax.jvp(values, [1.0], [1.0], has_aux=True)
        return value / unit, slope / unit, rule

    designs, inputs = jax.jit(jax.vmap(design)), (model, rule, loss, weight, temperature, gamma)
    truth = designs(np.ones(192), *inputs)
    size = abs(truth[0]).max(1, keepdims=True) + abs(truth[1]).max(1, keepdims=True)
    both = in_both_precisions(lambda: designs(units, *inputs))
    for found, error in zip(both, (1e-4, 1e-12), strict=True):
        assert_allclose(found[0] / size, truth[0] / size, rtol=0, atol=error)
        assert_allclose(found[1] / size, truth[1] / size, rtol=0, atol=error)
        assert_allclose(found[2], truth[2], rtol=0, atol=error)


@pytest.mark.parametrize(("rule", "horizon"), [(np.full((3, 2), 0.5), None), (None, 3)])
@pytest.mark.slow
def test_an_adaptive_agent_acts_alike_in_both_precisions(rule, horizon):
    """Short memories, small weights and low temperatures all make gaps far below rounding."""
    grid = {"temperature": [1, 0.01], "weight": [1e-8, 0.4, 1], "forgetting": [1e-3, 0.01, 0.5, 1]}

    def shares():
        problem = dfpd.examples.switching()
        ideal = dfpd.ideal(model=np.tile([0.05, 0.05, 0.9], (3, 2, 1)), rule=rule)

        def experiment(key, forgetting, **options):
            learner = dfpd.dirichlet(prior=0.3, forgetting=forgetting)
            agent = dfpd.adaptive_agent(ideal, learner, horizon=horizon, **options)
            return dfpd.evaluate(key, problem, agent, runs=1).state_share[2]

        return dfpd.sweep(KEY, experiment, grid, seeds=200).value.mean("seed").values

    assert_allclose(*in_both_precisions(shares), rtol=0, atol=0.003)


@pytest.mark.parametrize("sparse", [False, True])
def test_tiny_ideal_probabilities_cost_their_logarithms(sparse):
    ideal_model, rule = np.tile([1e-200, 1.0], (2, 2, 1)), np.array([[1e-60, 1], [1, 1e-45]])
    cost = (TWO * np.log(TWO / ideal_model)).sum(-1) - np.log(rule)
    with jax.enable_x64(False):
        table = (
            dfpd.sparse_model(np.tile([0, 1], (2, 2, 1)), ideal_model) if sparse else ideal_model
        )
        ideal = dfpd.ideal(model=table, rule=rule)
        value = dfpd.solve(TWO, ideal, horizon=1).value[0]
        problem = dfpd.problem(true_model=TWO, ideal=ideal, steps=1)
        paid = dfpd.evaluate_exact(problem, np.eye(2)).cost
    assert_allclose(value, -np.logaddexp.reduce(-cost, 1), rtol=1e-6)
    assert_allclose(paid, cost[0, 0], rtol=1e-6)


def test_a_strong_preference_for_an_action_is_no_prohibition():
    with jax.enable_x64(False):
        ideal = dfpd.preferences(2, 2, avoid_actions=1, strength=500.0)
        problem = dfpd.problem(true_model=TWO, ideal=ideal, steps=1)
        assert_allclose(dfpd.evaluate_exact(problem, np.eye(2)[[1, 1]]).cost, 500, rtol=1e-6)


def test_a_tiny_chance_of_what_is_forbidden_still_forbids():
    model = np.array([[[1, 1e-60], [1, 0]], [[1, 0], [1, 0]]])
    with jax.enable_x64(False):
        ideal = dfpd.ideal(loss=[[0, 1], [0, 0]], arrival_loss=[0, np.inf])
        assert dfpd.solve(model, ideal, horizon=1).rule[0, 0].tolist() == [0, 1]


def test_a_weight_that_rounds_to_one_still_caps_the_cost():
    with jax.enable_x64(False):
        plan = dfpd.solve([[[1.0]]], dfpd.ideal(loss=[[1000.0]]), weight=1 - 1e-9, horizon=1)
    assert_allclose(plan.value, -np.log(1e-9), rtol=1e-6)


@HORIZONS
def test_a_far_reward_steers_under_pointer_zero_too(horizon):
    model = np.stack([np.eye(30)[np.clip(np.arange(30) + k, 0, 29)] for k in (-1, 1)], 1)
    with jax.enable_x64(False):
        ideal = dfpd.ideal(arrival_loss=-np.eye(30)[-1], rule=np.full((30, 2), 0.5))
        plan = dfpd.solve(model, ideal, weight=0.5, gamma=0.3, horizon=horizon)
    assert (plan.free_rule.reshape(-1, 30, 2)[0, :, 1] == 1).all()


@pytest.mark.parametrize("states", [4, 600])
@pytest.mark.slow
def test_float32_solves_a_chain_that_all_but_splits(states):
    """Two halves, of costs 0 and 1, and one link each way of probability 2**-20."""
    half, own = states // 2, np.arange(states)[:, None, None]
    successors = np.random.default_rng(0).integers(half, size=(states, 1, 4)) + own // half * half
    successors[..., :1] = (own + 1) % half + own // half * half
    successors[[0, half], 0, 3] = half, 0
    chances = np.where(own % half == 0, [[[0.5, 0.25, 0.25 - 2**-20, 2**-20]]], 0.25)
    matrix, loss = np.eye(states) - oracles.densify(successors, chances)[:, 0], own[:, 0] // half
    matrix[:, 0] = 1
    gain, *value = np.linalg.solve(matrix, loss[:, 0])
    with jax.enable_x64(False):
        plan = dfpd.solve(dfpd.sparse_model(successors, chances), dfpd.ideal(loss=loss))
    assert plan.value.dtype == np.float32
    assert_allclose([plan.gain, *plan.value[half:]], [gain, *value[half - 1 :]], rtol=1e-5)


@pytest.mark.parametrize("forgetting", [1.0, 1 - 1e-8])
def test_float32_counts_go_on_growing(forgetting):
    def counts():
        start = np.array([[[2.0**25, 2.0**22]]] * 2) + 1
        learner = dfpd.dirichlet(counts=start, forgetting=forgetting)
        learn = lambda _, belief: learner.update(belief, 0, 0, 0)  # noqa: E731
        return jax.lax.fori_loop(0, 10_000, learn, learner.init()).evidence[0, 0]

    assert_allclose(*in_both_precisions(counts), rtol=0, atol=4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dfpd.ideal(loss=[[1e39, 0]]),
        lambda: dfpd.ideal(loss=[[1e-50, 0]]),
        lambda: dfpd.dirichlet(prior=1e-50),
        lambda: dfpd.solve(TWO, dfpd.ideal(loss=np.eye(2)), temperature=1e-50),
        lambda: dfpd.adaptive_agent(dfpd.ideal(loss=np.eye(2)), dfpd.dirichlet(), weight=1e-50),
    ],
)
def test_what_float32_cannot_hold_is_refused(call):
    with jax.enable_x64(False), pytest.raises(ValueError, match="float32 cannot hold"):
        call()


@pytest.mark.slow
def test_gradients_stay_right_at_huge_costs_and_tiny_ideal_probabilities():
    model, _, loss = oracles.random_tables(0)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, 0, 0))
    def slope(model, rule, loss, temperature):
        def total(temperature):
            ideal = dfpd.ideal(loss=loss, rule=rule)
            plan = dfpd.solve(model, ideal, gamma=0.95, temperature=temperature)
            return plan.value.sum() + temperature * plan.rule[0, 0]

        return jax.grad(total)(temperature)

    rules = np.tile(np.array([[0.5, 0.5], [1e-25, 1], [0.5, 0.5]])[:, None], (1, 3, 1))
    losses = np.array([1e5 * loss, loss + np.array([[0, 60]]), 1e-20 * loss])
    single, double = in_both_precisions(
        lambda: slope(model, rules, losses, np.array([100, 1, 1e-20]))
    )
    assert np.isfinite(double).all()
    assert_allclose(single, double, rtol=1e-3)


def test_a_constant_in_the_loss_leaves_the_fixed_pointers_rule_alone():
    model, _, loss = oracles.random_tables(0)
    rules = []
    for ideal in (dfpd.ideal(loss=loss), dfpd.ideal(loss=loss + 1e6)):
        options = {"weight": 0.5, "pointer": "fixed", "gamma": 0.9}
        agent = dfpd.adaptive_agent(ideal, dfpd.dirichlet(prior=model), **options)
        rules += [
            dfpd.solve(model, ideal, **options).rule[0],
            agent.act(KEY, agent.init(), 0, 0)[0].rule,
        ]
    assert_allclose(rules[1:], rules[:1] * 3)


def test_a_tiny_prior_and_a_learner_that_is_far_behind_both_come_back():
    flips = np.append(np.random.default_rng(0).integers(2, size=4000), np.ones(1500, int))

    def learn():
        prior = np.tile([1, 1e-49], (2, 1, 1))
        learners = [dfpd.dirichlet(prior=np.ones((2, 1, 2)), forgetting=x) for x in (0.7, 1.0)]
        learner = dfpd.mixture([*learners, dfpd.dirichlet(prior=prior)], exchange=0)
        belief, _ = jax.lax.scan(
            lambda x, y: (learner.update(x, 0, 0, y), None), learner.init(), flips
        )
        return np.append(belief.probabilities, belief.beliefs[2].counts[0, 0])

    single, double = in_both_precisions(learn)
    assert_allclose(single, double, atol=1e-6)
    assert_allclose(double, [1, 0, 0, 1 + (flips == 0).sum(), flips.sum()], atol=1e-6)


@pytest.mark.parametrize(
    ("following", "rare", "loss", "terminal", "gamma", "expected"),
    [
        ([[1, 1], [2, 2], [2, 2]], 1e-6, [[1, 2], [1, 1], [0, 0]], [2], 1.0, [2e6, 1e6, 0]),
        ([[0, 2], [2, 2], [2, 2]], 1, [[1e-5, 10], [1, 1], [0, 0]], [2], 1.0, [10, 1, 0]),
        ([[1, 2], [1, 1], [2, 2]], 1, [[3, 5], [1, 1], [0, 0]], [2], 1 - 1e-8, [5, 1e8, 0]),
        ([[1, 2], [1, 1], [2, 2]], 1, [[3, 5], [1, 1], [0, 0]], [], 1 - 1e-8, [5, 1e8, 0]),
    ],
)
def test_slow_problems_need_no_float64_under_jit(following, rare, loss, terminal, gamma, expected):
    model = rare * np.eye(3)[following] + (1 - rare) * np.eye(3)[:, None]

    def value(scale):
        ideal = dfpd.ideal(loss=scale * np.array(loss), terminal_states=terminal)
        return dfpd.solve(model, ideal, gamma=gamma).value

    with jax.enable_x64(False):
        found = jax.jit(lambda: jax.jvp(value, [1.0], [1.0]))()
    assert_allclose(found, [expected] * 2, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_float32_gives_pointer_zeros_toll_and_a_tiny_model_weight():
    ideal = {"loss": [[-200.0, -200.0], [np.inf, np.inf]], "forbid": False}
    model, _, loss = oracles.random_tables(0)

    def values():
        stuck = dfpd.solve(TWO, dfpd.ideal(**ideal), weight=1e-7, horizon=1).value[0, 1]
        aims = dfpd.ideal(loss=loss, rule=np.full((3, 2), 0.5))
        plan = dfpd.solve(model, aims, model_weight=1e-7, rule_weight=0.5, gamma=0.9)
        return np.concatenate([[stuck], plan.value, plan.rule[:, 0]])

    single, double = in_both_precisions(values)
    assert_allclose(single, double, rtol=1e-5)
    assert_allclose(double[0], -np.log1p(-1e-7))


@pytest.mark.slow
def test_float32_finds_a_far_reward_and_a_slow_walks_values_without_a_matrix():
    successors = np.clip(np.arange(600)[:, None, None] + np.array([[[-1, 1], [1, -1]]]), 0, 599)
    goal, rough = np.zeros((600, 2)), np.random.default_rng(0).random((600, 2))
    goal[598] = -1

    @jax.jit
    def design(chances, loss, gamma):
        model = dfpd.sparse_model(successors, jnp.broadcast_to(chances, successors.shape))
        return dfpd.solve(model, dfpd.ideal(loss=loss), gamma=gamma)

    for chances, loss, gamma in (([0.875, 0.125], goal, 0.953125), ([0.5, 0.5], rough, 1 - 2**-17)):
        tables = successors[None], np.broadcast_to(chances, (1, 600, 2, 2)), loss[None]
        truth = awkward.iterate_policies(*tables, gamma=gamma)[0]
        with jax.enable_x64(False):
            plan = design(np.float32(chances), np.float32(loss), gamma)
        assert_allclose(plan.value, truth, rtol=1e-4)
