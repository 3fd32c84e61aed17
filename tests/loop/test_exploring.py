"""Curiosity, posterior draws, shared counts and a learnt loss."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import digamma, gammaln, polygamma

import dfpd_jax as dfpd
from dfpd_jax.core.sampling import log_gamma
from tests import oracles

KEY = jax.random.key(0)
MODEL, WANTED, RULE = oracles.random_tables(1)
LOSS = np.random.default_rng(2).normal(size=(3, 2, 3))
IDEAL, UNTOLD = dfpd.ideal(rule=RULE, loss=LOSS), dfpd.ideal(rule=RULE)
PLANT = dfpd.linear.model([[0.9, 0.2], [0.0, 0.5]], [[0.3], [1.0]], noise=[[0.5, 0.2], [0.2, 0.3]])
GOAL = dfpd.linear.ideal(state_covariance=np.ones(2), action_covariance=1.0)


def expected_divergence(counts):
    """By the closed form of the KL divergence between two Dirichlet distributions."""
    total = 0
    for k in range(counts.shape[-1]):
        after = counts + np.eye(counts.shape[-1])[k]
        logs = [gammaln(x.sum(-1)) - gammaln(x).sum(-1) for x in (after, counts)]
        divergence = logs[0] - logs[1] + digamma(after[..., k]) - digamma(after.sum(-1))
        total = total + counts[..., k] / counts.sum(-1) * divergence
    return total


def gain_of(learner):
    return learner.information_gain(learner.init())


@pytest.mark.parametrize("x64", [True, False])
def test_the_information_gain_keeps_its_digits_at_any_count(x64):
    with jax.enable_x64(x64):
        for scale in (1e-3, 1.0, 20.0, 300.0):
            gain = gain_of(dfpd.dirichlet(prior=scale * MODEL))
            assert_allclose(gain, expected_divergence(scale * MODEL), rtol=1e-9 if x64 else 2e-5)
        assert_allclose(gain_of(dfpd.dirichlet(prior=1e12 * MODEL)), 1e-12, rtol=1e-5)
        assert_array_equal(gain_of(dfpd.dirichlet(prior=np.eye(3)[:, None].repeat(2, 1))), 0)


def test_a_mixture_also_learns_which_learner_is_right():
    parts = 2 * MODEL, 5 * WANTED
    mean = (MODEL + WANTED) / 2
    apart = sum(scipy.stats.entropy(x, mean, axis=-1) for x in (MODEL, WANTED))
    truth = (sum(map(expected_divergence, parts)) + apart) / 2
    assert_allclose(gain_of(dfpd.mixture(dfpd.dirichlet(prior=x) for x in parts)), truth)


@pytest.mark.parametrize("horizon", [3, None])
@pytest.mark.slow
def test_a_curious_agent_plans_on_the_loss_less_its_bonus_in_any_units(horizon):
    options = {"weight": 0.6, "horizon": horizon, "gamma": 0.9}
    loss = LOSS - 2 * expected_divergence(3 * MODEL)[..., None]
    truth = dfpd.solve(MODEL, dfpd.ideal(rule=RULE, loss=loss), **options).rule_at(0)[1]
    for unit in (1.0, 1e-9):
        ideal, learner = dfpd.ideal(rule=RULE, loss=unit * LOSS), dfpd.dirichlet(prior=3 * MODEL)
        for curious in ({"curiosity": 2.0}, {"settings": lambda _: {"curiosity": 2.0}}):
            agent = dfpd.adaptive_agent(
                ideal, learner, temperature=unit, tolerance=0, **curious, **options
            )
            assert_allclose(agent.act(KEY, agent.init(), 0, 1)[0].rule, truth, rtol=1e-9)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.slow
def test_gamma_variates_have_the_right_law_and_derivative(x64):
    shapes = np.array([0.01, 0.7, 4.0, 300.0, 1e7])
    with jax.enable_x64(x64):
        table = jnp.asarray(shapes[:, None].repeat(20_000, 1))
        logs = np.asarray(jax.jit(log_gamma)(KEY, table), float)
        slopes = jax.jit(jax.grad(lambda x: log_gamma(KEY, x).sum()))(table[:3])
    for shape, row in zip(shapes, logs, strict=True):
        assert scipy.stats.kstest(row, scipy.stats.loggamma(shape).cdf).pvalue > 1e-3
    error = slopes.std(1) / 20_000**0.5
    oracles.assert_within_noise(slopes.mean(1), polygamma(1, shapes[:3]), error)


@pytest.mark.slow
def test_linear_draws_average_to_the_model_and_to_the_predictive_density():
    learner = dfpd.linear.regression(PLANT, precision=2.0, noise_count=6.0)
    step = np.array([1.0, -0.5]), np.array([0.7]), np.array([0.2, 1.1])
    belief = learner.update(learner.init(), *step)

    def draw(key):
        model = learner.sample(key, belief)
        density = jax.scipy.stats.multivariate_normal.pdf(
            step[2], model.mean(*step[:2]), model.noise
        )
        return model, density

    draws = jax.jit(jax.vmap(draw))(jax.random.split(KEY, 50_000))
    truths = learner.model(belief), np.exp(learner.log_predictive(belief, *step))
    for x, truth in zip(*map(jax.tree.leaves, (draws, truths)), strict=True):
        oracles.assert_within_noise(x.mean(0), truth, x.std(0) / 50_000**0.5)


def test_a_draw_is_kept_for_its_steps_or_its_episode():
    def changes(sample_every):
        agent = dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(), horizon=1, sample_every=sample_every)
        memory, found = agent.init(), []
        for t in range(1, 8):
            before, (_, memory) = memory, agent.act(jax.random.key(t), memory, t, 0)
            found += [t] * bool((memory.guess.model != before.guess.model).any())
            memory = agent.update(memory, 0, 0, 1, t == 3)
            memory = agent.end_episode(memory) if t == 6 else memory
        return found

    assert changes(3) == [1, 3, 6]
    assert changes("episode") == [1, 4, 7]


def test_rows_in_a_group_share_their_counts_and_their_draws():
    learner = dfpd.dirichlet(groups=[[7, -1], [-1, 2**40], [7, 3]])
    belief = learner.update(learner.update(learner.init(), 2, 0, 1), 1, 0, 2)
    assert np.argwhere(belief.evidence).tolist() == [[0, 0, 1], [0, 1, 2], [1, 0, 2], [2, 0, 1]]
    drawn = np.asarray(learner.sample(KEY, belief)).reshape(6, 3)
    assert_array_equal(drawn[[0, 1]], drawn[[4, 2]])
    assert len(np.unique(drawn, axis=0)) == 4


@dfpd.record
class Accountant:
    """Takes random actions, and adds up the losses that it is told."""

    actions: jax.Array

    def init(self):
        return jnp.zeros(())

    def act(self, key, total, t, state):
        action = jax.random.choice(key, len(self.actions))
        return dfpd.Decision(action=action, rule=self.actions), total

    def update(self, total, state, action, next_state, done, *, loss):
        return total + loss


def test_an_agent_that_asks_is_told_the_realised_loss():
    losses, arrival = np.arange(1, 6)[:, None, None, None] * LOSS[None], np.array([1.0, 2.0, 4.0])
    ideal = dfpd.ideal(model=WANTED, loss=dfpd.varying(losses), arrival_loss=arrival)
    problem = dfpd.problem(true_model=MODEL, ideal=ideal, steps=5)
    run = dfpd.simulate(KEY, problem, Accountant(actions=jnp.full(2, 0.5)))
    met = losses[np.arange(5), run.states[:-1], run.actions, run.next_states]
    assert_allclose(run.memory, (met + arrival[run.next_states]).sum())
    live = dfpd.run_gymnasium(
        KEY, "CliffWalking-v1", Accountant(actions=jnp.full(4, 0.25)), steps=50
    )
    assert live.memory == -live.history.rewards.sum() > 50


def test_a_learnt_loss_is_the_discounted_mean_with_its_prior():
    learner = dfpd.gaussian_loss(prior=-1.0, count=2.0, noise=3.0, forgetting=0.5)
    belief = learner.init(UNTOLD, MODEL)
    for state, loss in [(1, 4.0), (0, 9.0), (1, 2.0)]:
        belief = learner.update(belief, state, 1, loss)
    mean = (-2 + 4 / 8 + 2 / 2) / (2 + 1 / 8 + 1 / 2)
    assert_allclose(learner.mean(belief)[1], [-1, mean])
    draws = jax.vmap(lambda key: learner.sample(key, belief)[1, 1])(jax.random.split(KEY, 5000))
    assert scipy.stats.kstest(draws, scipy.stats.norm(mean, 3 / 2.625**0.5).cdf).pvalue > 1e-3


@pytest.mark.slowest
@pytest.mark.parametrize("options", [{"curiosity": 100.0}, {"sample_every": "episode"}])
def test_an_environment_is_learnt_with_no_table_and_no_loss(options):
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=20)
    ideal = dfpd.ideal(rule=np.full((17, 4), 0.25), terminal_states=[16])
    learners = {
        "learner": dfpd.dirichlet(prior=0.01),
        "loss_learner": dfpd.gaussian_loss(count=0.1, noise=0.1),
    }
    agent = dfpd.adaptive_agent(ideal, gamma=0.9, temperature=1e-3, **learners, **options)
    assert dfpd.run_gymnasium(KEY, lake, agent, episodes=300).returns[-50:].mean() > 0.9


@pytest.mark.slow
def test_the_gradient_sees_what_exploring_teaches():
    problem = dfpd.examples.bandit(steps=15)

    def cost(key, x, runs):
        learner = dfpd.dirichlet(prior=x[1], groups=[[0, 1], [0, 1]])
        options = {"curiosity": x[0], "temperature": 0.1, "sample_every": 4, "horizon": 1}
        agent = dfpd.adaptive_agent(problem.ideal, learner, **options)
        return dfpd.evaluate(key, problem, agent, runs=runs).stage_cost

    point = np.array([8.0, 0.5])
    found = dfpd.gradient(KEY, lambda key, x: cost(key, x, 20_000), {"x": point}, repeats=8)
    scored, keys = jax.jit(lambda key, x: cost(key, x, 20_000)), jax.random.split(KEY, 16)
    for i, step in enumerate(0.2 * np.diag(point)):
        slopes = [(scored(k, point + step) - scored(k, point - step)) / (2 * step[i]) for k in keys]
        error = np.hypot(found.error["x"][i], scipy.stats.sem(slopes))
        assert abs(np.mean(slopes)) > 5 * error
        oracles.assert_within_noise(found.gradient["x"][i], np.mean(slopes), error)


@pytest.mark.slow
def test_a_linear_agent_that_samples_learns_to_control_its_plant():
    problem = dfpd.linear.problem(true_model=PLANT, ideal=GOAL, steps=300)
    wrong = dfpd.linear.model(np.zeros((2, 2)), [[0.0], [-1.0]], noise=np.ones(2))
    agent = dfpd.adaptive_agent(GOAL, dfpd.linear.regression(wrong), sample_every=5)
    late = dfpd.evaluate(KEY, problem, agent, runs=64, per_step=True).cost[200:].mean()
    best = dfpd.evaluate_exact(problem, dfpd.linear.solve(PLANT, GOAL), per_step=True).cost[-1]
    assert_allclose(late, best, rtol=0.08)


@pytest.mark.slowest
def test_all_the_options_work_together_in_a_sweep_by_episode_in_float32():
    """The best rule takes action 0, and is paid 1 for each of its 1.25 steps in state 1."""
    successors = np.array([[[1, 0], [2, 0]], [[2, 1], [2, 1]], [[2, 0], [2, 0]]])

    def experiment(key, sample_every):
        model = dfpd.sparse_model(successors, np.broadcast_to([0.8, 0.2], (3, 2, 2)))
        ideal = dfpd.ideal(loss=[[0, 1], [-1, 0], [0, 0]], terminal_states=[2])
        problem = dfpd.problem(true_model=model, ideal=ideal, steps=20)
        learners = (dfpd.dirichlet(successors=successors, forgetting=x) for x in (0.99, 1.0))
        agent = dfpd.adaptive_agent(
            dfpd.ideal(rule=np.full((3, 2), 0.5), terminal_states=[2]),
            dfpd.mixture(learners),
            loss_learner=dfpd.gaussian_loss(noise=0.3),
            sample_every=sample_every,
            settings=lambda view: {"curiosity": 20 / (1 + view.t)},
            horizon=4,
            temperature=0.01,
        )
        return dfpd.evaluate(key, problem, agent, runs=64, episodes=30).stage_cost[-10:].mean()

    with jax.enable_x64(False), pytest.warns(RuntimeWarning, match="1 of 3 cells"):
        results = dfpd.sweep(KEY, experiment, {"sample_every": [1.0, 3.0, 0.5]}, progress=False)
    (costs,) = (x.values.ravel() for x in results.data_vars.values())
    assert_allclose(costs[:2], -1.25, rtol=0.1)
    assert np.isnan(costs[2])


class Fixed:
    init = update = model = None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curiosity": -1.0}, "curiosity is -1"),
        ({"curiosity": [1.0, 2.0]}, "curiosity has shape"),
        ({"sample_every": 0}, "sample_every is 0"),
        ({"sample_every": 2.5}, "whole number"),
        ({"sample_every": "run"}, '"episode"'),
        ({"learner": Fixed(), "sample_every": 3}, "method sample.*Fixed has none"),
        ({"learner": dfpd.dirichlet(groups=[[0, 1]])}, r"groups has shape \(1, 2\)"),
        ({"learner": dfpd.dirichlet(prior=MODEL, groups=[[0, 1]] * 3)}, r"\[0, 0\] and \[1, 0\]"),
        ({"loss_learner": dfpd.gaussian_loss()}, "count twice"),
        ({"loss_learner": dfpd.gaussian_loss(prior=np.ones(3))}, "prior has shape"),
        ({"ideal": GOAL, "learner": dfpd.linear.regression(PLANT), "curiosity": 1}, "information"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dfpd.adaptive_agent(**{"ideal": IDEAL, "learner": dfpd.dirichlet()} | options).init()


@pytest.mark.parametrize(("groups", "message"), [([0, 1], "shape"), ([[0.5]], "whole numbers")])
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        dfpd.dirichlet(groups=groups)
