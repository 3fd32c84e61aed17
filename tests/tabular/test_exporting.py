"""MDPs restated as FPD with a normalised ideal."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, rel_entr, softmax

import dfpd_jax as dfpd
from dfpd_jax.tabular.transitions import dense

RANDOM = np.random.default_rng(0)
SUCCESSORS = (np.arange(4)[:, None, None] + np.arange(3)[:, None] + [0, 1]) % 4
SPARSE = dfpd.sparse_model(SUCCESSORS, RANDOM.dirichlet(np.ones(2), (4, 3)))
MODEL = np.asarray(dense(SPARSE))
LOSS = RANDOM.normal(size=(4, 3, 4))
MEAN_LOSS = (MODEL * LOSS).sum(-1)

FORMATS = pytest.mark.parametrize("model", [MODEL, SPARSE], ids=["dense", "sparse"])


@FORMATS
def test_the_divergence_from_the_ideal_is_the_loss(model):
    task = dfpd.normalised_ideal(model, dfpd.ideal(loss=LOSS), temperature=0.5)
    assert hasattr(task.ideal.model, "successors") == (model is SPARSE)
    true, wanted = np.asarray(dense(task.model)), np.asarray(dense(task.ideal.model))
    assert_allclose(true[:4], np.pad(MODEL, ((0, 0), (0, 0), (0, 1))))
    assert_allclose(wanted.sum(-1), 1)
    assert_allclose(task.offset, MEAN_LOSS.min())
    assert_allclose(0.5 * rel_entr(true, wanted).sum(-1)[:4] + task.offset, MEAN_LOSS)
    assert task.ideal.loss is None


@FORMATS
def test_endings_forbidden_actions_and_a_final_loss_keep_their_meaning(model):
    loss, final_loss = MEAN_LOSS.copy(), np.array([1.0, -2, 3, 50])
    loss[1, 2] = np.inf
    prior = np.isfinite(loss) / np.isfinite(loss).sum(1, keepdims=True)
    value = final_loss * [1, 1, 1, 0]
    for _ in range(5):
        logits = -(loss + MODEL @ value) / 0.5
        value = -0.5 * logsumexp(logits, 1, prior) * [1, 1, 1, 0]

    ideal = dfpd.ideal(loss=loss, final_loss=final_loss, terminal_states=[3])
    task = dfpd.normalised_ideal(model, ideal, temperature=0.5)
    plan = dfpd.solve(task.model, task.ideal, horizon=5)
    assert_allclose(0.5 * plan.value[0, :4] + 5 * task.offset, value, atol=1e-12)
    assert_allclose(plan.rule[0, :3], softmax(logits, 1)[:3], atol=1e-12)


def test_the_extra_state_leaves_one_gain_and_it_tends_to_the_mdp_s():
    value = np.zeros(4)
    for _ in range(500):
        value, before = (MEAN_LOSS + MODEL @ value).min(1), value
    task = dfpd.normalised_ideal(MODEL, dfpd.ideal(loss=LOSS), temperature=0.01)
    gain = 0.01 * dfpd.solve(task.model, task.ideal).gain + task.offset
    assert 0 <= gain - (value - before)[0] <= 0.01 * np.log(3) + 1e-12


def test_an_empty_row_stays_empty_and_forbidden():
    model, rule = MODEL.copy(), np.tile([0.5, 0.5, 0], (4, 1))
    model[:, 2] = 0
    task = dfpd.normalised_ideal(model, dfpd.ideal(loss=LOSS, rule=rule))
    assert_array_equal([task.model[:, 2], task.ideal.model[:, 2]], 0)
    assert_array_equal(task.ideal.rule[:4], rule)


def test_underflow_is_refused_with_a_temperature_that_works():
    ideal = dfpd.ideal(loss=LOSS)
    with pytest.raises(ValueError, match="underflows in float64") as caught:
        dfpd.normalised_ideal(MODEL, ideal, temperature=1e-4)
    needed = float(re.search(r"temperature to (\S+),", str(caught.value))[1])
    assert_allclose(needed, np.ptp(MEAN_LOSS) / 708, rtol=0.03)
    wanted = dfpd.normalised_ideal(MODEL, ideal, temperature=needed).ideal.model
    assert_array_equal(wanted[:4, :, :4] > 0, MODEL > 0)


def test_it_is_differentiated_and_is_nan_where_it_would_raise():
    @jax.jit
    @jax.value_and_grad
    def kept(temperature):
        task = dfpd.normalised_ideal(MODEL, dfpd.ideal(loss=LOSS), temperature=temperature)
        return task.ideal.model[:4, :, :4].sum()

    excess = MEAN_LOSS - MEAN_LOSS.min()
    assert_allclose(kept(1.0), [np.exp(-excess).sum(), (excess * np.exp(-excess)).sum()])
    assert np.isnan([kept(1e-4), kept(-1.0)]).all()


@pytest.mark.parametrize(
    ("model", "ideal", "temperature", "message"),
    [
        (MODEL, LOSS, 1, "must come from dfpd.ideal"),
        (MODEL, dfpd.ideal(loss=LOSS), 0, "temperature is 0"),
        (2 * MODEL, dfpd.ideal(loss=LOSS), 1, "sums to 2"),
        (dfpd.varying([MODEL]), dfpd.ideal(loss=LOSS), 1, "model varies with time"),
    ],
)
def test_bad_input_is_refused(model, ideal, temperature, message):
    with pytest.raises(ValueError, match=message):
        dfpd.normalised_ideal(model, ideal, temperature=temperature)
