"""A user's risk measure in the backup, against a plain NumPy recursion."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import dfpd_jax as dfpd
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast
from dfpd_jax.tabular.prices import price
from dfpd_jax.tabular.risk import with_measure
from dfpd_jax.tabular.stages import build_stage
from dfpd_jax.tabular.stationary.residuals import Values, survey
from tests import oracles

MODEL, WANTED, RULE = oracles.random_tables(3, states=4, actions=3)
LOSS = np.random.default_rng(4).normal(size=(4, 3, 4))
IDEAL = dfpd.ideal(model=WANTED, rule=RULE, loss=LOSS)
COSTS = np.log(MODEL / WANTED) + LOSS
POINTERS = pytest.mark.parametrize("pointer", ["optimal", "fixed"])


def mean(chances, costs):
    return chances @ costs


@dfpd.record
class Entropic:
    aversion: float

    def __call__(self, chances, costs):
        return jax.nn.logsumexp(self.aversion * costs, b=chances) / self.aversion


def worst_third(chances, costs):
    beyond = jnp.maximum(costs[None] - costs[:, None], 0) @ chances
    return (costs + 3 * beyond).min()


def entropic_truth(aversion):
    return lambda chances, costs: logsumexp(aversion * costs, -1, b=chances) / aversion


def worst_third_truth(chances, costs):
    chances, costs = np.broadcast_arrays(chances, costs)
    order = np.argsort(-costs, -1)
    taken = np.minimum(np.take_along_axis(chances, order, -1).cumsum(-1), 1 / 3)
    return 3 * (np.diff(taken, prepend=0) * np.take_along_axis(costs, order, -1)).sum(-1)


def back_up(rho, value, *, weight=0.6, pointer="optimal", gamma=0.9, temperature=1.0):
    later = np.broadcast_to(gamma * value / temperature, MODEL.shape)
    logits = np.log(RULE) - rho(MODEL, COSTS / temperature + later)
    soft, free = -logsumexp(logits, -1), rho(MODEL, later).min(-1)
    odds, cases = np.array([weight, 1 - weight]), np.stack([soft, free], -1)
    new = rho(odds, cases) if pointer == "fixed" else -logsumexp(-cases, -1, b=odds)
    return temperature * new, np.exp(logits + soft[:, None])


MEASURES = {
    "averse": (Entropic(aversion=1.5), entropic_truth(1.5)),
    "seeking": (Entropic(aversion=-0.7), entropic_truth(-0.7)),
    "worst third": (worst_third, worst_third_truth),
}


@POINTERS
@pytest.mark.parametrize("name", MEASURES)
@pytest.mark.slow
def test_a_finite_plan_follows_the_recursion(name, pointer):
    risk, rho = MEASURES[name]
    options = {"weight": 0.6, "pointer": pointer, "gamma": 0.9, "temperature": 0.7}
    plan, value = dfpd.solve(MODEL, IDEAL, horizon=5, risk=risk, **options), np.zeros(4)
    for t in reversed(range(5)):
        value, rule = back_up(rho, value, **options)
        assert_allclose(plan.value[t], value, rtol=1e-11)
        assert_allclose(plan.soft_rule[t], rule, rtol=1e-10)


@POINTERS
@pytest.mark.parametrize("gamma", [0.999, 1.0])
@pytest.mark.parametrize("name", ["averse", "seeking"])
@pytest.mark.slow
def test_a_stationary_plan_is_the_fixed_point(name, gamma, pointer):
    risk, rho = MEASURES[name]
    options = {"weight": 0.6, "pointer": pointer, "gamma": gamma}
    plan = dfpd.solve(MODEL, IDEAL, risk=risk, **options)
    value, rule = back_up(rho, np.asarray(plan.value), **options)
    assert_allclose(value, plan.value + plan.gain, rtol=1e-13, atol=1e-12)
    assert_allclose(plan.soft_rule, rule, rtol=1e-10)


@pytest.mark.parametrize("name", ["averse", "worst third"])
@pytest.mark.parametrize("states", [12, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_sparse_games_against_chance_converge(name, states):
    """Plain Newton steps can go round in a circle here, since chance plays against the rule."""
    risk, rho = MEASURES[name]
    for seed in range(2400 // states):
        successors, chances = oracles.random_slots(seed, states, 2, 3)
        loss = np.random.default_rng(seed).normal(size=(states, 2)) * 10.0 ** (seed % 4 - 1)
        model = dfpd.sparse_model(successors, chances)
        value = np.asarray(dfpd.solve(model, dfpd.ideal(loss=loss), gamma=0.99, risk=risk).value)
        best = (loss + rho(chances, 0.99 * value[successors])).min(-1)
        assert_allclose(best, value, rtol=0, atol=1e-12 * abs(value).max())


@POINTERS
def test_the_written_jacobian_is_the_one_taken_from_the_backup(pointer):
    value = np.random.default_rng(0).normal(size=4)

    @jax.jit
    def jacobian(risk):
        numbers = {"weight": 0.6, "gamma": 0.9, "temperature": 1.0, "tolerance": 0.0}
        options = Options(**numbers, pointer=pointer, ties="soft", horizon=None, risk=risk)
        options = cast(with_measure(options, MODEL, float), float)
        prices = price(jnp.asarray(MODEL), IDEAL, 1.0, options.gamma, options.risk)
        stage = build_stage(prices, IDEAL, options)
        return survey(stage, Values(value, 0 * value, jnp.zeros(()))).chain(stage).matrix

    def new(x):
        return back_up(lambda p, c: (p * c).sum(-1), x, pointer=pointer)[0]

    truth = np.transpose([oracles.central_difference(new, value, x) for x in np.eye(4)])
    assert_allclose(jacobian(None), jacobian(jax.tree_util.Partial(mean)), atol=1e-14)
    assert_allclose(jacobian(None), truth, atol=1e-8)


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.slow
def test_gradients_reach_what_a_measure_closes_over(horizon):
    def total(x):
        def risk(chances, costs):
            return jax.nn.logsumexp(x[0] * costs, b=chances) / x[0]

        options = {"weight": x[1], "temperature": x[2], "gamma": x[3], "pointer": "fixed"}
        plan = dfpd.solve(MODEL, IDEAL, horizon=horizon, risk=risk, **options)
        return plan.value.sum() + (plan.rule**2).sum()

    point = np.array([1.5, 0.6, 0.7, 0.9])
    truth = [oracles.central_difference(total, point, x) for x in np.eye(4)]
    assert_allclose(jax.grad(total)(point), truth, rtol=1e-6)


def test_new_numbers_compile_nothing_and_changed_ones_are_seen():
    held = {"aversion": 0.5}

    def risk(chances, costs):
        return Entropic(**held)(chances, costs)

    @jax.jit
    @chex.assert_max_traces(1)
    def value(aversion):
        return dfpd.solve(MODEL, IDEAL, horizon=1, risk=Entropic(aversion=aversion)).value

    for held["aversion"] in (0.5, 2.0):
        plan = dfpd.solve(MODEL, IDEAL, horizon=1, risk=risk)
        truth, _ = back_up(entropic_truth(held["aversion"]), np.zeros(4), weight=1)
        assert_allclose([plan.value[0], value(held["aversion"])[0]], [truth, truth], rtol=1e-12)


@pytest.mark.parametrize(("aversion", "scale"), [(1.0, 1e30), (1e-2, 1.0), (1.0, 1e-30)])
@pytest.mark.slowest
def test_units_and_precision_do_not_matter(aversion, scale):
    def plan(scale):
        ideal = dfpd.ideal(rule=RULE, loss=LOSS * scale)
        risk = Entropic(aversion=aversion)
        return dfpd.solve(MODEL, ideal, weight=0.6, gamma=0.9, temperature=scale, risk=risk)

    truth = plan(1.0)
    with jax.enable_x64(False):
        single = jax.device_get(plan(scale))
    assert single.value.dtype == np.float32
    assert_allclose(single.value / scale, truth.value, rtol=1e-5 / aversion)
    assert_allclose(single.rule, truth.rule, atol=1e-5 / aversion)


@pytest.mark.slowest
def test_an_episode_takes_the_sure_way_when_it_is_averse_enough():
    """The gamble costs 1 a step and ends with probability 1/2. The third action is forbidden."""
    model = np.array([[[0, 1], [0.5, 0.5], [0, 0]], [[0, 0]] * 3])
    ideal = dfpd.ideal(loss=[[2.5, 1, np.inf]] * 2, terminal_states=[1])
    for aversion in (0.1, 0.3, 2.0):
        plan = dfpd.solve(model, ideal, risk=Entropic(aversion=aversion))
        growth = np.exp(aversion) / 2
        gamble = np.log(growth / (1 - growth)) / aversion if growth < 1 else np.inf
        assert_allclose(plan.value, [min(gamble, 2.5), 0], rtol=1e-12)
        assert plan.rule[0].argmax() == (gamble < 2.5)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.slow
def test_an_adaptive_agent_acts_on_the_plan_for_its_model(horizon):
    options = {"weight": 0.6, "gamma": 0.9, "risk": Entropic(aversion=1.5), "horizon": horizon}
    agent = dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(prior=MODEL), tolerance=0, **options)
    decision, _ = agent.act(jax.random.key(0), agent.init(), 0, 2)
    assert_allclose(decision.rule, dfpd.solve(MODEL, IDEAL, **options).rule_at(0)[2], rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": 0.5}, "must be a function"),
        ({"risk": lambda p, c: p * c}, "one number"),
        ({"risk": lambda p, c: p @ c + 1}, "give 0 if all costs are 0"),
        ({"risk": lambda p, c: 2 * p @ c}, "rise by 1"),
        ({"risk": lambda p, c: c.max()}, "whose chance is 0"),
        ({"risk": mean, "model_weight": 0.5}, "Separate weights"),
    ],
)
def test_what_the_solvers_cannot_use_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.solve(MODEL, IDEAL, horizon=1, **options)


def test_a_linear_agent_refuses_a_measure():
    ideal = dfpd.linear.ideal(state_covariance=1.0, action_covariance=1.0)
    model = dfpd.linear.model(1.0, 1.0, noise=1.0)
    with pytest.raises(ValueError, match="risk"):
        dfpd.adaptive_agent(ideal, dfpd.linear.regression(model), risk=mean)
