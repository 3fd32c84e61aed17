"""The stationary solvers against plain iteration, on random problems of every awkward kind."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfpd_jax as dfpd
from tests.tabular import awkward

KINDS = pytest.mark.parametrize("kind", awkward.KINDS)
ERRORS = {np.float32: 1e-5, np.float64: 1e-11}


@functools.partial(jax.jit, static_argnames=("soft", "terminal"))
def values(successors, chances, loss, gamma, weight, *, soft, terminal=()):
    def value(successors, chances, loss):
        rule = np.full(loss.shape, 1 / 3, loss.dtype) if soft else None
        ideal = dfpd.ideal(loss=loss, rule=rule, terminal_states=terminal)
        model = dfpd.sparse_model(successors, chances)
        return dfpd.solve(model, ideal, gamma=gamma, weight=weight).value

    return jax.vmap(value)(successors, chances, loss)


def check(tables, truth, gamma, weight, **options):
    """A problem that is infinite everywhere must fail, and every other must be right."""
    ended = np.isin(np.arange(truth.shape[1]), options.get("terminal", ()))
    hopeless = np.isinf(truth[:, ~ended]).all(1)
    size = np.where(np.isinf(truth), 0, abs(truth)).max(1, keepdims=True) + 1e-3
    for dtype, error in ERRORS.items():
        numbers = (np.asarray(x, dtype) for x in (*tables[1:], gamma, weight))
        found = np.asarray(values(tables[0], *numbers, **options))
        assert_array_equal(np.isnan(found).any(1), hopeless)
        assert_allclose((found / size)[~hopeless], (truth / size)[~hopeless], rtol=0, atol=error)


@KINDS
@pytest.mark.parametrize(("soft", "weight"), [(False, 1.0), (True, 0.5)])
@pytest.mark.slow
def test_a_thousand_discounted_problems_converge_to_the_right_values(kind, soft, weight):
    tables = awkward.problems(kind, 1000, 10)
    truth = awkward.iterate(*tables, gamma=0.875, weight=weight, soft=soft, steps=350)
    check(tables, truth, 0.875, weight, soft=soft)


@KINDS
def test_a_thousand_problems_with_hardly_any_discount_do_too(kind):
    tables, gamma = awkward.problems(kind, 1000, 10, seed=1), 1 - 2.0**-12
    truth = awkward.iterate_policies(*tables, gamma=gamma)
    check(tables, truth, gamma, 1.0, soft=False)


@KINDS
@pytest.mark.slowest
def test_the_matrix_free_solver_does_too(kind):
    tables = awkward.problems(kind, 4, 600)
    for gamma, weight in ((0.875, 0.5), (0.984375, 1.0)):
        steps = int(45 / (1 - gamma))
        truth = awkward.iterate(*tables, gamma=gamma, weight=weight, soft=False, steps=steps)
        check(tables, truth, gamma, weight, soft=False)


@pytest.mark.parametrize("kind", ["absorbing", "traps", "cycles", "ties", "zeros"])
@pytest.mark.slowest
def test_undiscounted_episodes_are_infinite_just_where_they_cannot_end(kind):
    tables, options = awkward.problems(kind, 300, 6), {"soft": False, "terminal": (0,)}
    early, late = (
        awkward.iterate(*tables, gamma=1, weight=1, steps=steps, **options)
        for steps in (4000, 5000)
    )
    check(tables, np.where(late > early + 1e-3, np.inf, late), 1.0, 1.0, **options)


def test_discounted_problem_with_a_free_absorbing_state():
    model = [
        [[1, 0, 0], [1, 0, 0]],
        [[0.25, 0.5, 0.25], [0.25, 0.25, 0.5]],
        [[0.75, 0.25, 0], [0.5, 0.25, 0.25]],
    ]
    plan = dfpd.solve(model, dfpd.ideal(loss=[[0, 0], [3, 1], [1, 3]]), gamma=0.9)
    assert np.asarray(plan.value) == pytest.approx([0, 2.15213358, 1.48423006])


def test_a_trap_that_no_good_rule_reaches():
    model = np.eye(4)[[[1, 3], [2, 3], [2, 2], [3, 3]]]
    plan = dfpd.solve(model, dfpd.ideal(loss=np.ones((4, 2)), terminal_states=[2]))
    assert np.asarray(plan.value) == pytest.approx([2, 1, 0, np.inf])


def test_a_trap_with_a_free_step_on_its_cycle_is_infinite_too():
    model = np.eye(4)[[[1, 2], [1, 1], [3, 3], [2, 2]]]
    ideal = dfpd.ideal(loss=[[5, 0], [0, 0], [0, 0], [1, 1]], terminal_states=[1])
    assert dfpd.solve(model, ideal).value.tolist() == [5, 0, np.inf, np.inf]


def test_a_state_that_can_wait_for_nothing_is_worth_nothing_and_has_a_derivative():
    model = np.eye(4)[[[0, 1], [3, 3], [0, 3], [3, 3]]]

    def value(scale):
        loss = scale * np.array([[0, 0], [1, 1], [1, 2], [0, 0]])
        return dfpd.solve(model, dfpd.ideal(loss=loss, terminal_states=[3])).value

    assert_allclose(jax.jvp(value, [1.0], [1.0]), [[0, 1, 1, 0]] * 2)
