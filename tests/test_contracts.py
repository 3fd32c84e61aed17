"""Every implementation of a protocol keeps the protocol's contract, under every transform.

To cover a new one, add a line to its contract's `cases`: a name, the family of problems that it
is for, and how to build it from one number between 0 and 1. The tests vary that number, batch over
it and differentiate by it. With `--quick`, every class is checked under `jit`, and only the first
case of each contract under the other transforms.
"""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import types
import typing

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from numpy.testing import assert_allclose

import dfpd_jax as dfpd
from dfpd_jax.loop import protocols
from dfpd_jax.loop.visits import as_tables
from dfpd_jax.tabular.transitions import dense
from tests.compilations import count_compilations

STATES, ACTIONS, SLOTS, STEPS = 4, 2, 3, 5
NUMBERS = 0.6, 0.8

rng = np.random.default_rng(0)
SUCCESSORS = (np.arange(STATES)[:, None, None] + np.array([[0, 1, 2], [1, 2, 3]])[None]) % STATES
TABLE = rng.dirichlet(np.full(STATES, 3.0), (STATES, ACTIONS))
CHANCES = rng.dirichlet(np.full(SLOTS, 3.0), (STATES, ACTIONS))
RULE = rng.dirichlet(np.full(ACTIONS, 3.0), STATES)
LOSS = rng.uniform(size=(STATES, ACTIONS))
A = np.array([[0.9, 0.2, 0.1], [-0.1, 0.7, 0.0], [0.0, 0.3, 0.5]])
B = np.array([[0.3], [1.0], [0.2]])


@dfpd.record
class Given:
    """What a protocol's methods are called with."""

    ideal: object
    model: object
    seed: np.ndarray
    t: np.ndarray
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray

    @property
    def key(self):
        return jax.random.key(self.seed)

    @property
    def transition(self):
        return self.state, self.action, self.next_state


@dataclasses.dataclass(frozen=True)
class Tabular:
    sparse: bool = False
    size = STATES, ACTIONS

    def model(self):
        return dfpd.sparse_model(SUCCESSORS, CHANCES) if self.sparse else jnp.asarray(TABLE)

    def ideal(self, x, **options):
        model = dfpd.sparse_model(SUCCESSORS, CHANCES[::-1]) if self.sparse else TABLE[::-1]
        return dfpd.ideal(model=model, rule=RULE, loss=x * LOSS, **options)

    def learner(self, forgetting):
        return dfpd.dirichlet(prior=0.5, forgetting=forgetting)

    def plan(self, x, **options):
        return dfpd.solve(self.model(), self.ideal(0.5), weight=x, **options)

    def problem(self, x, **options):
        ideal, start = self.ideal(x, **options), [0.5, 0.2, 0.3, 0.0]
        return dfpd.problem(true_model=self.model(), ideal=ideal, start=start, steps=STEPS)

    def transition(self, i):
        return map(np.int32, (2, i, 3 - 2 * i))

    def check_state(self, state):
        assert 0 <= state < STATES

    def check_rule(self, decision):
        chex.assert_shape(decision.rule, (ACTIONS,))
        assert (decision.rule >= 0).all()
        assert_allclose(decision.rule.sum(), 1, rtol=1e-12)
        assert 0 <= decision.action < ACTIONS
        assert decision.rule[decision.action] > 0

    def check_prediction(self, log_predictive, model, state, action):
        """The predictive distribution is the model's row."""
        chances = np.exp([log_predictive(np.int32(x)) for x in range(STATES)])
        assert_allclose(np.asarray(dense(model)).sum(-1), 1, rtol=1e-12)
        assert_allclose(chances, np.asarray(dense(model))[state, action], rtol=1e-12)


@dataclasses.dataclass(frozen=True)
class Linear:
    hidden: int = 0
    size = 2, 1

    def model(self, scale=1.0, hidden=0):
        n = self.size[0] + hidden
        return dfpd.linear.model(scale * A[:n, :n], B[:n], noise=np.full(n, 0.3), hidden=hidden)

    def ideal(self, x):
        covariances = {"state_covariance": x * np.array([1.0, 2.0]), "action_covariance": 0.5}
        return dfpd.linear.ideal(**covariances, state_target=[0.2, -0.1])

    def learner(self, forgetting):
        return dfpd.linear.regression(self.model(), noise_count=40.0, forgetting=forgetting)

    def plan(self, x, **options):
        return dfpd.linear.solve(self.model(), self.ideal(0.5), weight=x, **options)

    def problem(self, x):
        model, ones = self.model(x, self.hidden), np.ones(self.size[0] + self.hidden)
        start = {"start": ones, "start_covariance": ones}
        return dfpd.linear.problem(true_model=model, ideal=self.ideal(x), steps=STEPS, **start)

    def transition(self, i):
        state = np.array([0.5 - i, -0.3, 0.8])[: self.size[0] + self.hidden]
        return state, np.array([0.4 + i]), 1 - state

    def check_state(self, state):
        chex.assert_shape(state, (self.size[0] + self.hidden,))

    def check_rule(self, decision):
        law, inputs = decision.rule, self.size[1]
        chex.assert_shape([decision.action, law.mean, law.free_action], (inputs,))
        chex.assert_shape(law.covariance, (inputs, inputs))
        assert 0 <= law.weight <= 1
        assert (np.linalg.eigvalsh(law.covariance) >= 0).all()
        assert decision.info["pointer"] == 1 or (decision.action == law.free_action).all()

    def check_prediction(self, log_predictive, model, state, action):
        """By quadrature, the predictive density has a mass of 1 and the model's mean."""
        line, spacing = np.linspace(-10, 10, 101, retstep=True)
        points = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
        masses = np.exp(jax.jit(jax.vmap(log_predictive))(points)) * spacing**2
        assert_allclose(masses.sum(), 1, rtol=1e-9)
        assert_allclose(masses @ points, model.mean(state, action), atol=1e-9)


DENSE, SPARSE, LINEAR, HIDDEN = Tabular(), Tabular(sparse=True), Linear(), Linear(hidden=1)


@dfpd.record
class Settings:
    scale: float

    def __call__(self, view):
        return {"forgetting": self.scale, "temperature": 1 + self.scale * view.surprise}


def mixture(family, x):
    return dfpd.mixture([family.learner(x), family.learner(0.95)], exchange=x / 10)


def adaptive(family, x, learner=None, **options):
    learner = learner or family.learner(x)
    return dfpd.adaptive_agent(family.ideal(x), learner, weight=x, tolerance=1e-13, **options)


def planner(family, x, **options):
    agent = adaptive(family, x, **options)
    return agent.ideal.planner(agent.with_numbers({}))


def prepared(family, x):
    problem = family.problem(x)
    return jax.jit(type(problem).prepare)(problem)


def self_tuning(family, x):
    # A draw from the posterior jumps as the counts move, so they do not depend on `x`.
    return dfpd.self_tuning(adaptive(family, x, family.learner(0.9), horizon=2), lookahead=3)


def dual_plan(family, x):
    return dfpd.dual_plan(family.ideal(x), dfpd.dirichlet(prior=x), start=2, horizon=3, weight=x)


class Outcome(typing.NamedTuple):
    """What the methods gave: each version of what is carried, and the other results."""

    carried: list
    results: object


class Contract:
    """`call` uses a protocol's methods, and `check` judges the results.

    A class with all the `methods` implements the `protocol`, and must be among the `cases`.
    `slow_cases` are further uses of those classes, which `--quick` leaves out.
    """

    slow_cases = ()


class IdealContract(Contract):
    protocol, methods = protocols.Ideal, ("planner", "blank_step")
    cases = (
        ("dense", DENSE, Tabular.ideal),
        ("sparse", SPARSE, Tabular.ideal),
        ("linear", LINEAR, Linear.ideal),
    )

    def call(self, ideal, given):
        state, action = ideal.blank_step(jax.tree.leaves(ideal)[0].dtype)
        return Outcome([(given.state, given.action), (state, action)], None)

    def check(self, family, ideal, given, _):
        assert ideal.size == family.size
        options = adaptive(family, 0.5).with_numbers({})
        assert implements(type(ideal.planner(options)), PlannerContract)


class PlannerContract(Contract):
    protocol, methods = protocols.Planner, ("check", "init", "decide")
    cases = (
        ("dense_finite", DENSE, lambda f, x: planner(f, x, horizon=2)),
        ("dense_stationary", DENSE, planner),
        ("linear_finite", LINEAR, lambda f, x: planner(f, x, horizon=2)),
        ("linear_stationary", LINEAR, planner),
    )
    slow_cases = (("sparse_stationary", SPARSE, planner),)

    def call(self, planner, given):
        start = planner.init(given.model)
        decision, following = planner.decide(given.key, start, given.model, given.t, given.state)
        return Outcome([start, following], decision)

    def check(self, family, planner, given, decision):
        check_decision(family, given, decision)


class LearnerContract(Contract):
    protocol, methods = protocols.Learner, ("init", "update", "model")
    cases = (
        ("dirichlet_dense", DENSE, Tabular.learner),
        ("dirichlet_sparse", SPARSE, Tabular.learner),
        ("regression", LINEAR, Linear.learner),
        ("mixture_dense", DENSE, mixture),
        ("mixture_sparse", SPARSE, mixture),
        ("mixture_linear", LINEAR, mixture),
    )

    def call(self, learner, given):
        beliefs = [learner.init(given.ideal)]
        for _ in range(2):  # Only after a first update do a mixture's learners disagree.
            beliefs.append(learner.update(beliefs[-1], *given.transition))
        log_predictive = learner.log_predictive(beliefs[-1], *given.transition)
        return Outcome(beliefs, (beliefs[-1], learner.model(beliefs[-1]), log_predictive))

    def check(self, family, learner, given, results):
        belief, model, log_predictive = results
        chex.assert_shape(log_predictive, ())
        predict = functools.partial(learner.log_predictive, belief, given.state, given.action)
        family.check_prediction(predict, model, given.state, given.action)


class AgentContract(Contract):
    protocol, methods = protocols.Agent, ("init", "act", "update")
    cases = (
        ("settings", DENSE, lambda f, x: adaptive(f, x, horizon=2, settings=Settings(scale=x))),
        ("plan_dense_finite", DENSE, lambda f, x: f.plan(x, horizon=STEPS)),
        ("plan_sparse_finite", SPARSE, lambda f, x: f.plan(x, horizon=STEPS)),
        ("plan_linear_finite", LINEAR, lambda f, x: f.plan(x, horizon=STEPS)),
        ("hidden_states", HIDDEN, lambda f, x: f.problem(x).admit(f.plan(x, horizon=STEPS))),
        ("adaptive_sparse", SPARSE, lambda f, x: adaptive(f, x, mixture(f, x), horizon=2)),
        ("self_tuning", DENSE, self_tuning),
        ("dual_plan", DENSE, dual_plan),
    )
    slow_cases = (
        ("plan_dense_stationary", DENSE, Tabular.plan),
        ("plan_linear_stationary", LINEAR, Linear.plan),
        ("adaptive_dense", DENSE, adaptive),
        ("curious", SPARSE, lambda f, x: adaptive(f, x, horizon=2, curiosity=x)),
        ("sampling", DENSE, lambda f, x: adaptive(f, x, f.learner(0.9), sample_every=2)),
        ("adaptive_linear", LINEAR, lambda f, x: adaptive(f, x, horizon=2)),
    )

    def call(self, agent, given):
        first = agent.init()
        learnt = agent.update(first, *given.transition, False)
        decision, last = agent.act(given.key, learnt, given.t, given.next_state)
        return Outcome([first, learnt, last], decision)

    def check(self, family, agent, given, decision):
        check_decision(family, given, decision)


class EnvironmentContract(Contract):
    protocol, methods = protocols.Environment, ("reset", "step", "measure")
    cases = (
        ("dense_prepared", DENSE, prepared),
        ("dense", DENSE, Tabular.problem),
        ("sparse_episodic", SPARSE, lambda f, x: f.problem(x, terminal_states=[3])),
        ("linear", LINEAR, Linear.problem),
        ("linear_prepared", LINEAR, prepared),
        ("linear_with_hidden_states", HIDDEN, Linear.problem),
    )

    def call(self, problem, given):
        first = problem.reset(given.key)
        following, done = problem.step(given.key, given.t, given.state, given.action)
        rule = None if given.action.ndim else jnp.array([0.25, 0.75], jnp.float32)
        decision = dfpd.Decision(action=given.action, rule=rule)
        measures = as_tables(problem.measure(given.t, given.state, decision, following))
        return Outcome([given.state, first, following], (first, following, done, measures))

    def check(self, family, problem, given, results):
        first, following, done, measures = results
        assert problem.steps == STEPS
        family.check_state(first)
        family.check_state(following)
        assert_one_form(jnp.asarray(done), np.False_)
        chex.assert_shape(measures["cost"], ())
        assert set(getattr(problem, "averaged", ())) <= set(measures)
        axes = dict(getattr(problem, "axes", ()))
        for name in measures if axes else ():
            assert measures[name].shape == tuple(len(labels) for _, labels in axes.get(name, ()))


def check_decision(family, given, decision):
    assert decision.converged
    assert_one_form(decision.action, given.action)
    family.check_rule(decision)


CONTRACTS = IdealContract, PlannerContract, LearnerContract, AgentContract, EnvironmentContract


class Case(typing.NamedTuple):
    contract: Contract
    name: str
    family: Tabular | Linear
    build: typing.Callable

    def __str__(self):
        return f"{self.contract.protocol.__name__}_{self.name}"


QUICK = [Case(contract(), *case) for contract in CONTRACTS for case in contract.cases]
SLOW = [Case(contract(), *case) for contract in CONTRACTS for case in contract.slow_cases]
CASES = QUICK + SLOW
FIRST = [case for case in QUICK if case.name == case.contract.cases[0][0]]
LATER = [case for case in CASES if case not in FIRST]


def each_of(cases, slow=LATER):
    marked = [pytest.param(x, marks=[pytest.mark.slow] * (x in slow), id=str(x)) for x in cases]
    return pytest.mark.parametrize("case", marked)


def each_variant_of(cases, **variants):
    named = parameterized.named_parameters([{"testcase_name": str(x), "case": x} for x in cases])
    return lambda test: chex.variants(named(test), **variants)


@functools.cache
def arguments(case, i):
    """The implementation and what it is given. All their numbers differ between `i` of 0 and 1."""
    family, x = case.family, NUMBERS[i]
    state, action, next_state = family.transition(i)
    return case.build(family, x), Given(
        ideal=family.ideal(x),
        model=family.model(),
        seed=np.uint32(i),
        t=np.int32(1 + i),
        state=state,
        action=action,
        next_state=next_state,
    )


@functools.cache
def counted(case):
    """The contract's calls, as one function whose compiled code the tests share."""
    return chex.assert_max_traces(lambda *x: case.contract.call(*x), n=1)


def compiled(case, implementation, given):
    chex.clear_trace_counter()
    return jax.jit(counted(case))(implementation, given)


def reference(case, i):
    return jax.tree.map(np.array, compiled(case, *arguments(case, i)))


def assert_one_form(first, *others):
    """The trees have the same structure, shapes and types."""

    def form(tree):
        return jax.tree.flatten(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree))

    for other in others:
        assert form(other) == form(first)


def assert_same(actual, expected, tolerance=1e-10):
    actual, expected = jax.tree.map(np.array, (actual, expected))
    assert_one_form(actual, expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def reals(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]


@each_of(CASES, slow=SLOW)
def test_results_keep_the_contract(case):
    for i in range(len(NUMBERS)):
        carried, results = reference(case, i)
        assert_one_form(*carried)
        assert all(np.isfinite(x).all() for x in reals((carried, results)))
        case.contract.check(case.family, *arguments(case, i), results)


def check_variant(variant, case):
    call, first, second = variant(counted(case)), arguments(case, 0), arguments(case, 1)
    before = jax.tree.map(np.array, first)
    chex.clear_trace_counter()
    outcome = jax.tree.map(np.array, call(*first))
    assert count_compilations(call, *second) == 0
    assert_same(call(*second), reference(case, 1))
    assert_same(outcome, reference(case, 0))
    assert_same(call(*first), outcome, tolerance=0)
    assert_same(first, before, tolerance=0)


class TestCallsAgreeArePureAndCompileOnce(chex.TestCase):
    @each_variant_of(QUICK, with_jit=True)
    def test_traced(self, case):
        check_variant(self.variant, case)

    @each_variant_of(FIRST, without_jit=True, with_device=True, without_device=True)
    def test_concrete(self, case):
        check_variant(self.variant, case)


@pytest.mark.slow
class TestTheOtherCasesDoSoToo(chex.TestCase):
    @each_variant_of(SLOW, with_jit=True)
    def test_traced(self, case):
        check_variant(self.variant, case)

    @each_variant_of(LATER, without_jit=True, with_device=True, without_device=True)
    def test_concrete(self, case):
        check_variant(self.variant, case)


@each_of(CASES)
def test_a_batch_gives_what_each_member_does(case):
    def stacked(function):
        return jax.tree.map(lambda *x: np.stack(x), function(case, 0), function(case, 1))

    assert_same(jax.jit(jax.vmap(case.contract.call))(*stacked(arguments)), stacked(reference))


@each_of(x for x in CASES if x.contract.protocol is not protocols.Ideal)
def test_the_gradient_is_that_of_finite_differences(case):
    x, step, (_, given) = NUMBERS[0], 1e-5, arguments(case, 0)

    def summary(x):
        results = compiled(case, case.build(case.family, x), given).results
        numbers = jnp.concatenate([jnp.ravel(y) for y in reals(results)])
        return numbers @ np.sin(1.0 + np.arange(numbers.size))  # A plain sum would hide a rule.

    expected = (summary(x + step) - summary(x - step)) / (2 * step)
    assert abs(expected) > 1e-4
    assert_allclose(jax.jit(jax.grad(summary))(x), expected, rtol=1e-6)


@each_of(CASES)
def test_float32_stays_float32(case):
    def narrowed(x):
        return jax.ShapeDtypeStruct(np.shape(x), np.float32) if reals(x) else x

    outcome = jax.eval_shape(case.contract.call, *jax.tree.map(narrowed, arguments(case, 0)))
    assert all(x.dtype == np.float32 for x in reals(outcome))
    assert_one_form(*outcome.carried)


def test_a_mixture_names_the_method_that_a_learner_lacks_or_gets_wrong():
    learner = DENSE.learner(0.9)
    careless = types.SimpleNamespace(init=learner.init, update=learner.update, model=learner.model)
    careless.log_predictive = lambda *_: jnp.zeros(1)
    mixed = dfpd.mixture([careless, careless])
    belief, key = mixed.init(DENSE.ideal(0.5)), jax.random.key(0)
    with pytest.raises(ValueError, match=r"log_predictive has shape \(1,\)"):
        mixed.update(belief, 0, 0, 1)
    with pytest.raises(ValueError, match=r"sample.*SimpleNamespace has none"):
        jax.eval_shape(mixed.sample, key, belief)
    drawn = jax.eval_shape(dfpd.mixture([learner, learner]).sample, key, belief)
    assert drawn.shape == TABLE.shape


def implements(cls, contract):
    return all(callable(getattr(cls, name, None)) for name in contract.methods)


def classes_in(module):
    classes = inspect.getmembers(module, inspect.isclass)
    return {cls for _, cls in classes if cls.__module__ == module.__name__}


def test_every_protocol_has_a_contract():
    declared = set(filter(typing.is_protocol, classes_in(protocols)))
    assert declared == {contract.protocol for contract in CONTRACTS}
    for contract in CONTRACTS:
        assert set(contract.methods) <= typing.get_protocol_members(contract.protocol)


@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda x: x.protocol.__name__)
def test_every_class_with_a_protocols_methods_is_among_its_cases(contract):
    names = [module.name for module in pkgutil.walk_packages(dfpd.__path__, "dfpd_jax.")]
    classes = set().union(*(classes_in(importlib.import_module(name)) for name in names))
    found = {cls for cls in classes if implements(cls, contract) and not typing.is_protocol(cls)}
    cases = [case for case in QUICK if isinstance(case.contract, contract)]
    assert found == {type(arguments(case, 0)[0]) for case in cases}
