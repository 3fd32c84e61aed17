"""A failed run names its one cause, or under tracing is NaN through and through."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dfpd_jax as dfpd
from dfpd_jax.loop.failures import decision_fault
from tests import oracles

KEY = jax.random.key(0)
MODEL, _, RULE = oracles.random_tables(0)
IDEAL = dfpd.ideal(loss=np.arange(6.0).reshape(3, 2), terminal_states=[2])
PROBLEM = dfpd.problem(true_model=MODEL, ideal=IDEAL, steps=4, state_names=["low", "mid", "end"])


@dfpd.record
class Walk:
    """Its state is multiplied by `rate`. It measures NaN where the state starts above `edge`."""

    rate: float = 1.0
    edge: float = np.inf
    steps = 5

    def reset(self, key):
        return jax.random.uniform(key)

    def step(self, key, t, state, action):
        return state * self.rate, False

    def measure(self, t, state, decision, next_state):
        return {"fine": state - next_state, "height": jnp.where(state > self.edge, np.nan, 0)}


@dfpd.record
class Tiring:
    """Fails after `stamina` steps."""

    stamina: int = 99

    def init(self):
        return 0

    def act(self, key, age, t, state):
        return dfpd.Decision(action=0, rule=jnp.eye(2)[0], converged=age < self.stamina), age

    def update(self, age, state, action, next_state, done):
        return age + 1


def test_a_failure_in_a_later_episode_or_in_a_rare_run_is_found():
    with pytest.raises(ValueError, match=r"Run 0 .* step 2 of episode 1, .* marked as not conv"):
        dfpd.evaluate(KEY, Walk(), Tiring(stamina=7), runs=2, episodes=3)
    starts = jax.vmap(lambda i: dfpd.simulate(jax.random.fold_in(KEY, i), Walk(), Tiring()))
    first = int((starts(np.arange(200)).states[:, 0] > 0.97).argmax())
    assert first > 0
    with pytest.raises(ValueError, match=rf"Run {first} .* step 0, in state 0\.9.*'height' is NaN"):
        dfpd.evaluate(KEY, Walk(edge=0.97), Tiring(), runs=200)


def test_an_overflow_is_named():
    with pytest.raises(ValueError, match="step 2, in state inf, the state is no longer finite"):
        dfpd.simulate(KEY, Walk(rate=1e200), Tiring())


def test_an_invalid_problem_or_plan_is_named():
    broken = dataclasses.replace(PROBLEM, true_model=2 * PROBLEM.true_model)
    plan = PROBLEM.admit(RULE)
    failed = dataclasses.replace(plan, converged=jnp.asarray(False))
    for score in (dfpd.evaluate_exact, lambda *pair: dfpd.simulate(KEY, *pair)):
        with pytest.raises(ValueError, match="true_model at state 0, action 0 sums to 2"):
            score(broken, plan)
        with pytest.raises(ValueError, match="did not converge"):
            score(PROBLEM, failed)


@pytest.mark.parametrize(
    ("action", "rule", "fault"),
    [
        (0.0, [1, 0], "one whole number"),
        (0, [1, 0, 0], "there are 2 actions"),
        (0, [2, -1], "entry -1"),
        (0, [np.nan, 1], "entry nan"),
        (0, [1, 1], "sums to 2"),
        (2, [1, 0], "action is 2"),
        (1, [1, 0], "no probability"),
    ],
)
def test_each_unlawful_decision_has_its_own_words(action, rule, fault):
    assert fault in decision_fault(action, rule, 2)
    assert decision_fault(0, [1, 0], 2) is None


@pytest.mark.parametrize("form", [{"per_step": True}, {"episodes": 2}, {"long_run": True}], ids=str)
def test_any_invalid_traced_entry_spoils_every_value_and_gradient(form):
    def total(model, rule):
        score = dfpd.evaluate_exact(dataclasses.replace(PROBLEM, true_model=model), rule, **form)
        return score.cost.sum(), score

    rng = np.random.default_rng(0)
    models, rules = np.tile(MODEL, (41, 1, 1, 1)), np.tile(RULE, (41, 1, 1))
    for table in (*models[1:21], *rules[21:]):
        table.flat[rng.integers(table.size)] = rng.choice([np.nan, np.inf, -0.1, 1.5])
    slopes, scores = jax.jit(jax.vmap(jax.grad(total, (0, 1), has_aux=True)))(models, rules)
    assert scores.converged.tolist() == [True] + [False] * 40
    for x in (*scores.measures.values(), slopes[1]):
        assert np.isfinite(x[0]).all()
        assert np.isnan(x[1:]).all()


@pytest.mark.parametrize("form", [{"per_step": True}, {"episodes": 3}], ids=str)
@pytest.mark.slow
def test_a_traced_failure_at_any_time_spoils_the_whole_sampled_score(form):
    def total(rate, stamina):
        score = dfpd.evaluate(KEY, Walk(rate=rate), Tiring(stamina=stamina), runs=2, **form)
        return score.fine[0], score

    staminas = np.arange(17)
    slopes, scores = jax.jit(jax.vmap(jax.grad(total, has_aux=True), (None, 0)))(0.5, staminas)
    failed = staminas < 5 * form.get("episodes", 1)
    assert scores.converged.tolist() == (~failed).tolist()
    for x in (slopes, *scores.measures.values(), *scores.error.measures.values()):
        assert np.isnan(x[failed]).all()
        assert np.isfinite(x[~failed]).all()


def test_an_ideal_that_replaces_a_problems_own_must_be_in_its_order():
    def ideal(*states):
        return dfpd.preferences(states, 3, prefer="a")

    problem = dfpd.problem(true_model=np.full((2, 3, 2), 0.5), ideal=ideal("a", "b"), steps=2)
    other, rule = dataclasses.replace(problem, ideal=ideal("b", "a")), np.full((2, 3), 1 / 3)
    with pytest.raises(ValueError, match="in_order"):
        dfpd.evaluate_exact(other, rule)
    with pytest.raises(ValueError, match="in_order"):
        dfpd.evaluate(jax.random.key(0), other, rule)
