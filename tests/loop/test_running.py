"""Simulation, and agents, learners and problems written by users."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests import oracles
from tests.compilations import count_compilations

KEY = jax.random.key(0)
MODEL, IDEAL_MODEL, IDEAL_RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(model=IDEAL_MODEL, rule=IDEAL_RULE)
PROBLEM = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=30)
AGENT = dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(forgetting=0.9), weight=0.6)


class Coin:
    """A plain class, which is no pytree."""

    def __init__(self, bias):
        self.bias = bias

    def init(self):
        return 0

    def act(self, key, memory, t, state):
        action = jax.random.bernoulli(key, self.bias).astype(int)
        rule = jnp.array([1 - self.bias, self.bias])
        return dfpd.Decision(action=action, rule=rule, info={"seen": memory}), memory

    def update(self, memory, state, action, next_state, done):
        return memory + 1


@dfpd.record
class Oracle:
    """A learner that knows the answer."""

    table: jax.Array

    def init(self, ideal):
        return ()

    def update(self, belief, state, action, next_state):
        return belief

    def model(self, belief):
        return self.table


@dfpd.record
class Queue:
    """A problem with Poisson arrivals, where action 1 empties the queue first."""

    rate: float
    steps = 10

    def reset(self, key):
        return 0

    def step(self, key, t, state, action):
        return state * (1 - action) + jax.random.poisson(key, self.rate), False

    def measure(self, t, state, decision, next_state):
        return {"length": next_state}


@pytest.mark.slow
def test_a_plans_actions_and_pointers_have_the_planned_joint_law():
    plan = dfpd.solve(MODEL, IDEAL, weight=0.5)
    run = dfpd.simulate(KEY, dataclasses.replace(PROBLEM, steps=60_000), plan)
    counts = np.zeros((3, 2, 2, 3))
    np.add.at(counts, (run.states[:-1], run.info["pointer"], run.actions, run.states[1:]), 1)
    weight = np.asarray(plan.optimal_weight)[:, None]
    law = (
        np.stack([(1 - weight) * plan.free_rule, weight * plan.soft_rule], 1)[..., None]
        * MODEL[:, None]
    )
    expected = counts.sum((1, 2, 3), keepdims=True) * law
    oracles.assert_within_noise(counts, expected, np.sqrt(expected))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"horizon": 1},
        {"horizon": 4, "pointer": "fixed"},
        {"gamma": 0.8, "temperature": 0.1, "ties": "last"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_decision_is_that_of_solving_the_learnt_model(options):
    learner = dfpd.dirichlet(prior=0.5, forgetting=0.9)
    run = dfpd.simulate(KEY, PROBLEM, dfpd.adaptive_agent(IDEAL, learner, weight=0.6, **options))
    counts = np.full((3, 2, 3), 0.5)
    for state, action, following, rule in zip(
        run.states, run.actions, run.next_states, run.rules, strict=False
    ):
        plan = dfpd.solve(counts / counts.sum(-1, keepdims=True), IDEAL, weight=0.6, **options)
        assert_allclose(rule, plan.rule.reshape(-1, 3, 2)[0, state], atol=1e-5)
        counts[state, action, following] += 1
        counts = 0.9 * counts + 0.05
    assert_allclose(run.memory.belief.counts, counts)


@pytest.mark.parametrize("horizon", [None, 3])
@pytest.mark.slowest
def test_a_varying_weight_and_ideal_are_followed_in_time(horizon):
    _, ideal_models, _ = oracles.random_tables(1, steps=6)
    weights = np.array([0.9, 0.3, 0.0, 1.0, 0.5, 0.7])
    ideal = dfpd.ideal(model=dfpd.varying(ideal_models), rule=IDEAL_RULE)
    agent = dfpd.adaptive_agent(
        ideal, Oracle(table=MODEL), weight=dfpd.varying(weights), horizon=horizon
    )
    run = dfpd.simulate(KEY, dataclasses.replace(PROBLEM, steps=6), agent)
    for t in range(6):
        window = np.minimum(np.arange(t, t + 3), 5) if horizon else t
        wrap = dfpd.varying if horizon else np.asarray
        now = dfpd.ideal(model=wrap(ideal_models[window]), rule=IDEAL_RULE)
        plan = dfpd.solve(MODEL, now, weight=wrap(weights[window]), horizon=horizon)
        assert_allclose(run.rules[t], plan.rule.reshape(-1, 3, 2)[0, run.states[t]], atol=1e-5)
    with pytest.raises(ValueError, match=r"varies over 6 steps.*is 30"):
        dfpd.simulate(KEY, PROBLEM, agent)


@pytest.mark.slow
def test_an_agent_runs_live_from_a_python_loop():
    run, memory = dfpd.simulate(KEY, PROBLEM, AGENT), AGENT.init()
    for t, (state, action, following) in enumerate(
        np.stack([run.states[:-1], run.actions, run.states[1:]], 1).tolist()
    ):
        decision, memory = AGENT.act(jax.random.PRNGKey(t), memory, t, state)
        assert_allclose(decision.rule, run.rules[t], atol=1e-12)
        memory = AGENT.update(memory, state, action, following, False)
    with pytest.raises(ValueError, match="state is 3"):
        AGENT.act(KEY, memory, 0, 3)
    decision, _ = jax.jit(AGENT.act)(KEY, memory, 0, 3)
    assert (decision.converged, decision.action) == (False, -1)


@pytest.mark.slow
def test_a_problem_steps_live_too():
    keys = jax.random.split(KEY, 4000)
    following, _ = jax.vmap(lambda key: PROBLEM.step(key, 0, PROBLEM.reset(key), 1))(keys)
    oracles.assert_within_noise(np.bincount(following) / 4000, MODEL[0, 1], 0.008)
    measures = PROBLEM.measure(0, 2, dfpd.Decision(action=1, rule=IDEAL_RULE[2]), 0)
    assert measures["occupancy"].tolist() == [[0, 0], [0, 0], [0, 1]]
    assert_allclose(measures["rule_cost"], 0, atol=1e-15)


def test_a_plain_class_is_an_agent_and_its_changes_are_seen():
    coin = Coin(0.0)
    run = dfpd.simulate(KEY, PROBLEM, coin)
    assert (run.actions == 0).all()
    assert run.info["seen"].tolist() == list(range(30))
    coin.bias = 1.0
    assert (dfpd.simulate(KEY, PROBLEM, coin).actions == 1).all()


@pytest.mark.slow
def test_a_plain_class_can_be_batched_and_differentiated():
    def share(bias):
        return dfpd.evaluate(KEY, PROBLEM, Coin(bias), runs=2000).action_share[1]

    assert_allclose(jax.vmap(share)(jnp.array([0.2, 0.7])), [0.2, 0.7], atol=0.01)
    # At 1 only the lower side is a valid rule.
    assert_allclose(jax.vmap(jax.grad(share))(jnp.array([0.7, 1.0])), 1, atol=0.07)


def test_a_users_problem_has_its_own_measures_and_gradient():
    score = dfpd.evaluate(KEY, Queue(rate=2.0), Coin(0.0), runs=4000)
    oracles.assert_within_noise(score.length, 11, score.error.length)
    slope = jax.grad(lambda queue: dfpd.evaluate(KEY, queue, Coin(0.0), runs=4000).length)(
        Queue(rate=2.0)
    )
    assert_allclose(slope.rate, 5.5, rtol=0.05)
    with pytest.raises(AttributeError, match="It measures length"):
        _ = score.cost


@pytest.mark.parametrize(
    ("action", "rule"), [(2, [0.5, 0.5]), (-1, [0.5, 0.5]), (0, [0.0, 1.0]), (0, [1.0, 1.0])]
)
@pytest.mark.slow
def test_an_unlawful_decision_is_caught(action, rule):
    class Rogue(Coin):
        def act(self, key, memory, t, state):
            return dfpd.Decision(action=jnp.where(t == 7, action, 1), rule=jnp.array(rule)), memory

    with pytest.raises(ValueError, match="not lawful"):
        dfpd.simulate(KEY, PROBLEM, Rogue(0))


@pytest.mark.slow
def test_invalid_traced_settings_spoil_runs_scores_and_gradients():
    def build(x):
        return dfpd.adaptive_agent(
            IDEAL, dfpd.dirichlet(prior=x[0], forgetting=x[1]), weight=x[2], temperature=x[3]
        )

    settings = np.vstack([np.full(4, 0.5), np.where(np.eye(4), [-1, 1.01, 1.01, -1], 0.5)])
    runs = jax.vmap(lambda x: dfpd.simulate(KEY, PROBLEM, build(x)))(settings)
    assert runs.converged.tolist() == [True] + [False] * 4
    assert (runs.states[1:] == -1).all()
    assert np.isnan(runs.rules[1:]).all()

    def share(x):
        score = dfpd.evaluate(KEY, PROBLEM, build(x), runs=2)
        return score.state_share[0], score.converged

    (values, flags), slopes = jax.vmap(jax.value_and_grad(share, has_aux=True))(settings)
    assert_array_equal(flags, runs.converged)
    assert_array_equal(np.isnan(values), ~flags)
    assert np.isfinite(slopes[0]).all()
    assert np.isnan(slopes[1:]).all()


@pytest.mark.slow
def test_an_agent_that_cannot_plan_raises():
    stuck = Oracle(table=np.stack([np.eye(3)] * 2, 1))
    with pytest.raises(ValueError, match="could not plan"):
        dfpd.evaluate(KEY, PROBLEM, dfpd.adaptive_agent(IDEAL, stuck), runs=2)


@pytest.mark.slow
def test_an_agent_keeps_clear_of_what_is_forbidden():
    model = np.array([[[0.5, 0.5, 0], [0, 0, 0]], [[0.2, 0.8, 0], [0.9, 0.1, 0]], [[1, 0, 0]] * 2])
    ideal = dfpd.ideal(
        model=np.tile([0.3, 0.7, 0], (3, 2, 1)), rule=[[1, 0], [0.5, 0.5], [0.5, 0.5]]
    )
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=50)
    score = dfpd.evaluate(
        KEY, problem, dfpd.adaptive_agent(ideal, dfpd.dirichlet(), weight=0.3), runs=50
    )
    assert score.occupancy[0, 1] == 0
    assert np.isfinite(score.cost)
    assert (score.occupancy[1] > 0).all()


def test_differentiating_a_trajectory_is_refused():
    def cost(weight):
        return (
            dfpd.simulate(KEY, PROBLEM, dataclasses.replace(AGENT, weight=weight))
            .measures["cost"]
            .sum()
        )

    for transform in (jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))):
        with pytest.raises(ValueError, match=r"Differentiate dfpd\.evaluate"):
            transform(cost)(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dfpd.simulate(0, PROBLEM, AGENT), r"jax.random.key\(0\)"),
        (lambda: dfpd.simulate(KEY, AGENT, PROBLEM), "right order"),
        (lambda: dfpd.evaluate(KEY, PROBLEM, IDEAL), "has no init, act, update"),
        (lambda: dfpd.evaluate(KEY, PROBLEM, AGENT, runs=0), "runs must be a positive"),
        (lambda: dfpd.adaptive_agent(dfpd.dirichlet(), IDEAL), r"dfpd.ideal\(\)"),
        (lambda: dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(), weight=2), "weight is 2"),
        (
            lambda: dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(prior=np.ones((4, 2, 4)))),
            "prior has shape",
        ),
        (lambda: dfpd.adaptive_agent(IDEAL, dfpd.dirichlet(counts=0 * MODEL)).init(), "sums to 0"),
        (
            lambda: dfpd.adaptive_agent(dfpd.ideal(final_loss=[0, 1]), dfpd.dirichlet()).init(),
            "numbers of states",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_a_changed_global_is_seen_and_nothing_else_is_compiled_twice():
    notebook = {"rule": np.array([0.9, 0.1])}

    @dfpd.record
    class Reader(Coin):
        unused: float

        def act(self, key, memory, t, state):
            rule = jax.lax.cond(t < 0, lambda: jnp.ones(2), lambda: jax.nn.relu(notebook["rule"]))
            return dfpd.Decision(action=jax.random.choice(key, 2, p=rule), rule=rule), memory

    def share(key, unused=0.0):
        return dfpd.evaluate(key, PROBLEM, Reader(unused=unused), runs=100).action_share[1]

    for chance in (0.1, 0.8):
        notebook["rule"][:] = 1 - chance, chance
        assert_allclose(share(KEY), chance, atol=0.03)
        assert_allclose(dfpd.sweep(KEY, share, {}).value, chance, atol=0.03)
    assert count_compilations(share, KEY, 1.0) == 0


def test_a_change_that_only_a_problems_expectation_reads_is_seen():
    exact = {"slope": 2.0}

    @dfpd.record
    class Flat:
        level: float
        steps = 1

        def reset(self, key):
            return 0

        def step(self, key, t, state, action):
            return state, False

        def measure(self, t, state, decision, next_state):
            return {"cost": self.level}

        def expectation(self, agent):
            return {"cost": exact["slope"] * self.level}

    plan = dfpd.solve([[[1.0]]], dfpd.ideal(loss=[[0.0]]), horizon=1)
    slope = jax.grad(lambda x: dfpd.evaluate(KEY, Flat(level=x), plan, runs=2).cost)
    assert slope(1.0) == 2
    exact["slope"] = 3.0
    assert slope(1.0) == 3


def test_a_subclass_of_the_tabular_problem_keeps_its_own_methods():
    class Stuck(dfpd.Problem):
        def step(self, key, t, state, action):
            return jnp.int32(0), False

        def measure(self, t, state, decision, next_state):
            return super().measure(t, state, decision, next_state) | {"one": 1.0}

    stuck = Stuck(**vars(PROBLEM))
    score = dfpd.evaluate(KEY, stuck, IDEAL_RULE, runs=2)
    assert (score.state_share.tolist(), score.one) == ([1, 0, 0], 1)
    with pytest.raises(ValueError, match="got a Stuck"):
        dfpd.evaluate_exact(stuck, IDEAL_RULE)


@pytest.mark.slow
def test_an_agent_that_holds_a_table_of_rules_has_its_gradient():
    @dfpd.record
    class Table(Coin):
        rule: jax.Array

        def act(self, key, memory, t, state):
            rule = self.rule[state]
            return dfpd.Decision(action=jax.random.choice(key, 2, p=rule), rule=rule), memory

    logits = np.array([[0.0, 1.5], [-1, 0], [0.5, 0]])
    exact = jax.grad(lambda x: dfpd.evaluate_exact(PROBLEM, jax.nn.softmax(x)).cost)(logits)
    sampled = jax.grad(
        lambda x: dfpd.evaluate(KEY, PROBLEM, Table(rule=jax.nn.softmax(x)), runs=4000).cost
    )(logits)
    assert_allclose(sampled, exact, atol=0.05 * abs(exact).max())
