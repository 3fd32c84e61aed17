import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dfpd_jax.loop.gradient import lottery
from tests import oracles

KEYS = jax.random.split(jax.random.key(0), 4000)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_claim_is_worth_one_on_average_and_the_prizes_suffice(dtype):
    draw = jax.jit(jax.vmap(lambda key, claims: lottery.winners(key, claims, 10), (0, None)))
    for seed, (unit, share) in enumerate([(1, 1), (1e-30, 0.7), (1e30, 0.4), (1, 0.1), (1, 0)]):
        rng = np.random.default_rng(seed)
        claims = (unit * rng.lognormal(size=40) * (rng.random(40) < share)).astype(dtype)
        factors = np.array(draw(KEYS, claims), float)
        assert set((factors > 0).sum(1)) <= {min(x, np.count_nonzero(claims)) for x in (9, 10)}
        oracles.assert_within_noise(factors.mean(0), claims > 0, factors.std(0) / 63 + 1e-9)


def test_slots_keep_each_forks_weight_on_average_however_long_it_waits():
    runs, ticks, rng = 4, 9, np.random.default_rng(0)
    weights, worths = rng.normal(size=(ticks, runs)), rng.uniform(0.2, 1, (ticks, runs))

    def last(key):
        def step(slots, x):
            return lottery.allot(jax.random.fold_in(key, x[0]), slots, *x), None

        rows = np.arange(ticks, dtype=np.int32), weights, worths
        slots, _ = jax.lax.scan(step, lottery.empty_slots(runs, float), rows)
        return jnp.zeros((ticks, runs)).at[slots.birth, slots.owner].add(slots.weight)

    found = np.array(jax.jit(jax.vmap(last))(KEYS))
    oracles.assert_within_noise(found.mean(0), weights, found.std(0) / 63 + 1e-9)
