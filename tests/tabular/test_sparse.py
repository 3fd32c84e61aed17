"""Sparse models: the same answers as dense ones in every verb, and nothing made dense."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from dfpd_jax.loop.visits import Visits
from tests import oracles

KEY = jax.random.key(0)
SUCCESSORS, CHANCES = oracles.random_slots(0, 5, 2, 3)
DENSE = oracles.densify(SUCCESSORS, CHANCES)
SPARSE = dfpd.sparse_model(SUCCESSORS, CHANCES)
RNG = np.random.default_rng(1)
RULE, LOSS = RNG.dirichlet(np.ones(2), 5), RNG.random((5, 2, 5))


@pytest.mark.slow
def test_repeats_are_merged_and_scipys_layouts_are_read():
    assert (np.diff(np.sort(SUCCESSORS)) == 0).any()
    layouts = [
        scipy.sparse.csr_matrix(DENSE.reshape(10, 5)),
        [scipy.sparse.csc_array(DENSE[:, action]) for action in range(2)],
        scipy.sparse.coo_array(DENSE),
    ]
    for model in (SPARSE, *map(dfpd.sparse_model, layouts)):
        assert_allclose(oracles.densify(model.successors, model.probabilities), DENSE)
        assert (model.probabilities > 0).sum() == (DENSE > 0).sum()
    ideal = dfpd.ideal(loss=LOSS[..., 0])
    assert_allclose(dfpd.solve(layouts[1], ideal).value, dfpd.solve(DENSE, ideal).value)


@pytest.mark.parametrize("horizon", [None, 30])
@pytest.mark.slowest
def test_plans_scores_and_gradients_are_those_of_the_dense_table(horizon):
    wider = np.concatenate([SUCCESSORS[..., ::-1], (SUCCESSORS[..., :1] + 1) % 5], -1)
    numbers = {
        "chances": CHANCES,
        "wanted": RNG.dirichlet(np.ones(4), (5, 2)),
        "arrival": RNG.random(5),
        "weight": 0.6,
    }

    def results(x, sparse):
        def table(successors, chances):
            if sparse:
                return dfpd.sparse_model(successors, chances)
            return (chances[..., None] * np.eye(5)[successors]).sum(2)

        model = table(SUCCESSORS, x["chances"])
        arrival = x["arrival"]
        losses = {"loss": LOSS, "arrival_loss": arrival}
        losses = losses if sparse else {"loss": LOSS + arrival[None, None]}
        ideal = dfpd.ideal(model=table(wider, x["wanted"]), rule=RULE, **losses)
        plan = dfpd.solve(model, ideal, weight=x["weight"], horizon=horizon)
        score = dfpd.evaluate_exact(dfpd.problem(true_model=model, ideal=ideal, steps=30), plan)
        return score.cost + plan.value.sum(), (plan.rule, score.measures)

    sparse, dense = (
        jax.jit(jax.value_and_grad(results, has_aux=True), static_argnums=1)(numbers, flag)
        for flag in (True, False)
    )
    for a, b in zip(jax.tree.leaves(sparse), jax.tree.leaves(dense), strict=True):
        assert np.isfinite(b).all()
        assert_allclose(a, b, atol=1e-10)


@pytest.mark.slow
def test_rules_that_are_worked_out_on_demand_are_the_stored_ones():
    """Only the longer plan's rules are large. One state dies, and NumPy input changes."""
    successors, chances = oracles.random_slots(4, 30, 3, 2)
    loss, weight = RNG.random((30, 3)), np.full(30, 0.7)
    final = np.where(np.arange(30) == 3, np.inf, 0)
    ideal = dfpd.ideal(loss=loss, rule=np.full((30, 3), 1 / 3), final_loss=final)
    model = dfpd.sparse_model(successors, chances)
    stored, derived = (dfpd.solve(model, ideal, weight=weight, horizon=x) for x in (20, 800))
    loss += 5 * RNG.random((30, 3))
    weight[:] = 0.1
    assert sum(map(np.size, jax.tree.leaves(derived))) < derived.rule.size
    assert_allclose(derived.rule[-20:], stored.rule, atol=1e-14)
    assert_allclose(derived.rule_at(790), stored.rule[10], atol=1e-14)
    batch = jax.tree.map(lambda x: jnp.stack([x, x]), derived)
    assert_allclose(batch.optimal_weight[1, -20:], stored.optimal_weight, atol=1e-14)
    with pytest.raises(ValueError, match="batch of plans"):
        batch.rule_at(0)


def test_many_visits_to_one_place_keep_their_precision_in_float32():
    places = np.where(RNG.random((18_000, 1000)) < 0.99, 0, 1).astype(np.int32)
    visits = Visits(places=places, amount=np.full(18_000, 1e-3, np.float32), shape=(5,))
    assert_allclose(visits.mean()[0], (places == 0).mean(), rtol=1e-6)
    few = Visits(places=places[:300], amount=visits.amount[:300], shape=(5,))
    assert_allclose(few.variance()[0], (places[:300] == 0).mean(1).var(ddof=1), rtol=1e-3)


def test_a_transition_that_a_sparse_ideal_leaves_out_is_forbidden():
    stay, move = [[[0], [0]], [[1], [1]]], [[[0], [1]], [[1], [0]]]
    ideal = dfpd.ideal(model=dfpd.sparse_model(stay, np.ones((2, 2, 1))))
    for model in (dfpd.sparse_model(move, np.ones((2, 2, 1))), np.eye(2)[move][:, :, 0]):
        assert_array_equal(dfpd.solve(model, ideal, gamma=0.5).rule, [[1, 0], [1, 0]])


@pytest.mark.slowest
def test_varying_probabilities_episodes_and_empty_rows_in_a_run():
    chances = np.stack([oracles.random_slots(seed, 5, 2, 3)[1] for seed in range(6)])
    chances[:, 1, 0] = 0
    loss = np.where(chances[0].sum(-1) == 0, np.inf, LOSS[..., 0])
    ideal = dfpd.ideal(loss=loss, terminal_states=[4])
    sparse, dense = (
        dfpd.problem(true_model=model, ideal=ideal, steps=6)
        for model in (
            dfpd.sparse_model(SUCCESSORS, dfpd.varying(chances)),
            dfpd.varying([oracles.densify(SUCCESSORS, x) for x in chances]),
        )
    )
    truth, score = dfpd.evaluate_exact(dense, RULE), dfpd.evaluate(KEY, sparse, RULE, runs=4000)
    assert truth.cost == score.cost == np.inf
    assert_allclose(dfpd.evaluate_exact(sparse, RULE).occupancy, truth.occupancy)
    oracles.assert_within_noise(score.occupancy, truth.occupancy, score.error.occupancy)


@pytest.mark.slow
def test_learning_on_listed_transitions_is_learning_with_zeros_in_the_prior():
    ideal = dfpd.ideal(loss=LOSS, rule=RULE)
    problem = dfpd.problem(true_model=SPARSE, ideal=ideal, steps=40)
    listed = dfpd.dirichlet(prior=0.5, forgetting=0.9, successors=SUCCESSORS)
    zeros = dfpd.dirichlet(prior=0.5 * (DENSE > 0), forgetting=0.9)
    a, b = (
        dfpd.simulate(KEY, problem, dfpd.adaptive_agent(ideal, learner, weight=0.7))
        for learner in (listed, zeros)
    )
    assert_allclose(a.rules, b.rules, atol=1e-6)
    belief = a.memory.belief
    assert_allclose(oracles.densify(SUCCESSORS, belief.counts), b.memory.belief.counts)
    draw = listed.sample(KEY, belief)
    assert_array_equal(oracles.densify(draw.successors, draw.probabilities) > 0, DENSE > 0)
    for seen in (int(SUCCESSORS[0, 1, 2]), int(DENSE[0, 1].argmin())):
        assert_allclose(
            listed.log_predictive(belief, 0, 1, seen),
            zeros.log_predictive(b.memory.belief, 0, 1, seen),
        )


def test_a_learner_takes_its_transitions_from_a_sparse_model_and_mixes():
    padded = dfpd.sparse_model([[[0, 1]], [[0, 1]]], [[[0.0, 1.0]], [[0.5, 0.5]]])
    mixed = dfpd.mixture(dfpd.dirichlet(forgetting=x, successors=padded) for x in (0.5, 1.0))
    from_ideal = dfpd.dirichlet()
    by_slot = dfpd.dirichlet(prior=np.ones((2, 1, 2)), successors=padded)
    assert by_slot.init().counts.sum() == 3
    for learner, ideal in ((mixed, None), (from_ideal, dfpd.ideal(model=padded))):
        model = learner.model(learner.update(learner.init(ideal), 0, 0, 0))
        table = oracles.densify(model.successors, model.probabilities)
        assert_allclose(table[:, 0], [[0, 1], [0.5, 0.5]])
    unlike = dfpd.mixture(dfpd.dirichlet(successors=[[[i]], [[0]]]) for i in (0, 1))
    with pytest.raises(ValueError, match="same successors"):
        unlike.model(unlike.init())


@pytest.mark.slow
def test_visits_to_a_large_table_have_the_means_errors_and_gradients_of_a_count():
    """Each state has two actions, which lead one or two states on round a ring."""
    states = np.arange(200)
    successors = np.stack([states + 1, states + 2], 1)[..., None] % 200
    model = dfpd.sparse_model(successors, np.ones((200, 2, 1)))
    ideal = dfpd.ideal(loss=np.ones((200, 2)), terminal_states=[3])

    @dfpd.record
    class Coin:
        heads: float

        def init(self):
            return ()

        def act(self, key, memory, t, state):
            action = (jax.random.uniform(key) < self.heads).astype(int)
            return dfpd.Decision(action=action, rule=jnp.array([1 - self.heads, self.heads])), ()

        def update(self, *_):
            return ()

    for steps in (8, 30):
        problem = dfpd.problem(true_model=model, ideal=ideal, steps=steps)
        score = dfpd.evaluate(KEY, problem, Coin(heads=0.4), runs=50)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(50))
        runs = jax.vmap(dfpd.simulate, (0, None, None))(keys, problem, Coin(heads=0.4))
        shares = np.eye(400)[2 * runs.states[:, :-1] + runs.actions].mean(1).reshape(50, 200, 2)
        assert_allclose(score.occupancy, shares.mean(0))
        assert_allclose(score.error.occupancy, shares.std(0, ddof=1) / np.sqrt(50), atol=1e-9)

    def exact(heads):
        return dfpd.evaluate_exact(short, np.tile([1 - heads, heads], (200, 1))).state_share

    short = dfpd.problem(true_model=model, ideal=ideal, steps=8)
    slope = jax.jacfwd(
        lambda x, key: dfpd.evaluate(key, short, Coin(heads=x), runs=5000).state_share
    )
    slopes = jax.vmap(slope, (None, 0))(0.4, jax.random.split(KEY, 25))
    truth = oracles.central_difference(exact, 0.4, 1, 0.02)
    oracles.assert_within_noise(slopes.mean(0), truth, slopes.std(0, ddof=1) / 5)
    assert abs(truth[1]) > 20 * slopes[:, 1].std(ddof=1) / 5


def test_no_verb_makes_a_large_model_dense():
    states = 50_000
    successors, chances = oracles.random_slots(2, states, 2, 3)
    model = dfpd.sparse_model(successors, chances)
    ideal = dfpd.ideal(model=model, rule=np.full((states, 2), 0.5), arrival_loss=RNG.random(states))
    problem = dfpd.problem(true_model=model, ideal=ideal, steps=10)

    def everything(weight, problem):
        plans = [
            dfpd.solve(problem.true_model, problem.ideal, weight=weight, horizon=horizon)
            for horizon in (None, 10)
        ]
        learner = dfpd.dirichlet(forgetting=0.9)
        agent = dfpd.adaptive_agent(problem.ideal, learner, weight=weight)
        scores = [
            dfpd.evaluate_exact(problem, plans[0], long_run=True),
            dfpd.evaluate(KEY, problem, plans[1], runs=1000),
            dfpd.evaluate(KEY, problem, agent, runs=2),
        ]
        return sum(score.cost + score.occupancy[0, 0] for score in scores)

    text = jax.jit(jax.grad(everything)).lower(0.5, problem).as_text()
    assert 300_000 <= max(oracles.array_sizes(text)) < 10_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SUCCESSORS + 1, CHANCES), r"successors\[.*\] is 5, but must lie between 0 and 4"),
        ((SUCCESSORS * 1.0, CHANCES), "successors must be whole numbers"),
        ((SUCCESSORS[0], CHANCES[0]), r"successors has shape \(2, 3\)"),
        ((SUCCESSORS, CHANCES[..., :2]), r"probabilities has shape \(5, 2, 2\)"),
        ((SUCCESSORS, 2 * CHANCES), "probabilities at state 0, action 0 sums to 2"),
        ((SUCCESSORS,), "Give successors and probabilities"),
        ((scipy.sparse.eye_array(7, 5),), r"shape \(7, 5\), but must be \[state \* action"),
        (([scipy.sparse.eye_array(5), scipy.sparse.eye_array(4)],), "Each action's matrix"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dfpd.sparse_model(*arguments)


def test_invalid_traced_slots_spoil_the_plan():
    @jax.jit
    def solve(*slots):
        return dfpd.solve(dfpd.sparse_model(*slots), dfpd.ideal(loss=LOSS), gamma=0.5)

    hidden = np.zeros_like(SUCCESSORS), np.broadcast_to([-0.5, 1.5, 0], CHANCES.shape)
    for plan in (solve(SUCCESSORS + 1, CHANCES), solve(*hidden)):
        assert not plan.converged
        assert np.isnan(plan.value).all()


def test_work_that_cannot_fit_is_refused_with_its_size_and_a_remedy():
    states = 1_000_000
    ring = dfpd.sparse_model(np.arange(states).reshape(-1, 1, 1), np.ones((states, 1, 1)))
    ideal = dfpd.ideal(loss=np.ones((states, 1)))
    problem = dfpd.problem(true_model=DENSE, ideal=dfpd.ideal(loss=LOSS), steps=2 * 10**9)
    hub = scipy.sparse.eye_array(states).tolil()
    hub[0] = np.full(states, 1 / states)
    requests = {
        "Shorten the horizon": lambda: dfpd.solve(ring, ideal, horizon=10**6),
        "List the possible transitions": lambda: dfpd.dirichlet().init(ideal),
        "Spread such a row": lambda: dfpd.sparse_model(hub),
        "several smaller calls": lambda: dfpd.evaluate(KEY, problem, RULE, runs=2 * 10**9),
    }
    for remedy, request in requests.items():
        with pytest.raises(ValueError, match=rf"would take [\d,.]+ GiB, but .*{remedy}"):
            request()
