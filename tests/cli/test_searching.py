"""The command's search, on losses whose minima are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dfpd_jax.cli.searching import WEIGHT, Range, schedule, search

SCALE = Range(usual=1.0, likely=(0.01, 3.0), limits=(1e-8, 1e4))


def found(seed, loss, ranges, seeds=None, start=None):
    """The last settings of both groups. Sampled losses have a noise of 0.05 in each run."""
    generator = np.random.default_rng(seed)

    def losses(settings, runs):
        noise = generator.normal(size=(len(settings), runs)) * (0.05 if seeds else 0)
        return loss(*settings.T)[:, None] + noise

    return search(generator, losses, ranges, schedule(seeds), start)[0][:, -1]


@pytest.mark.parametrize("seed", range(20))
def test_both_minima_are_found_even_far_beyond_the_first_round(seed):
    weight, power = np.random.default_rng(seed).uniform([0.05, -6], [0.95, 3])

    def loss(w, x):
        return (w - weight) ** 2 + (np.log10(x) - power - w) ** 2 / 10

    plain, free = found(seed, loss, [WEIGHT, SCALE])
    assert plain[0] == 1
    assert_allclose(np.log10(plain[1]), power + 1, atol=1e-3)
    assert loss(*free) < 1e-3


@pytest.mark.parametrize("seed", range(20))
def test_weight_1_is_tuned_as_well_as_a_weight_that_only_stands_in_for_another_setting(seed):
    """The margin is what 2000 runs can tell from noise."""

    def loss(w, forgetting, x, y):
        return (forgetting - 0.7) ** 2 + (np.log10(w * x) + 3) ** 2 / 100 + np.log(y) ** 2 / 100

    others = [WEIGHT, SCALE, SCALE]
    first = found(seed, loss, [WEIGHT, *others], 200)
    again = found(seed + 100, loss, [Range.fixed(1.0), *others], 200, first)
    assert again[:, 0].tolist() == [1, 1]
    assert min(loss(*first[0]), *loss(*again.T)) < loss(*first[1]) + 2 * 0.05 * np.sqrt(2 / 2000)


def test_a_setting_that_makes_no_difference_is_the_usual_one_and_a_fixed_one_is_kept():
    ranges = [WEIGHT, WEIGHT, SCALE, Range.fixed(0.3)]
    for settings in found(0, lambda w, *_: 1 + (w - 0.5) ** 2, ranges):
        assert settings[1:].tolist() == [1, 1, 0.3]
        assert [x.edge(value) for x, value in zip(ranges, settings, strict=True)] == [None] * 4


def test_a_loss_that_falls_without_end_is_followed_to_the_edge():
    plain, _ = found(0, lambda w, x: np.log(x), [WEIGHT, SCALE])
    assert SCALE.edge(plain[1]) == 1e-8


def test_settings_that_fail_are_passed_over():
    plain, _ = found(0, lambda w, x: np.where(x < 0.1, np.nan, x), [WEIGHT, SCALE])
    assert_allclose(plain, [1, 0.1], rtol=1e-3)
