"""The studies' problems. Their parameters may be traced, so that one compilation serves all."""

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd

STATES, ACTIONS, LONGEST_LOG = 6, 3, 300


def random_rows(key, shape, sharpness=1.0):
    """Rows from the flat Dirichlet distribution, raised to a power and renormalised.

    A sweep draws its problem again in every cell, and this is much cheaper than a gamma sampler.
    """
    rows = jax.random.exponential(key, shape) ** sharpness
    return rows / rows.sum(-1, keepdims=True)


def last_state_ideal(states, actions):
    """The ideal of `dfpd.examples.random_problem`."""
    wanted = np.append(np.full(states - 1, 0.1 / (states - 1)), 0.9)
    rule = np.full((states, actions), 1 / actions)
    return dfpd.ideal(model=np.tile(wanted, (states, actions, 1)), rule=rule)


def random(key, sharpness):
    """A model without structure, whose last state is wanted."""
    model = random_rows(key, (STATES, ACTIONS, STATES), sharpness)
    return dfpd.problem(true_model=model, ideal=last_state_ideal(STATES, ACTIONS), steps=100)


def machine(key):
    """A machine that wears as it runs. A service undoes some wear, unless it has broken down."""
    wear, repair, damage, price = jax.random.uniform(key, (4,))
    wear, repair, level = 0.1 + 0.4 * wear, 0.4 + 0.5 * repair, np.arange(STATES)

    def to(levels):
        return np.eye(STATES)[np.clip(levels, 0, STATES - 1)]

    running = (1 - wear) * to(level) + wear * (0.8 * to(level + 1) + 0.2 * to(level + 2))
    serviced = (1 - repair) * to(level) + repair * to(level - (level < STATES - 1))
    model = jnp.stack([running, serviced, to(0 * level)], 1)
    loss = (2 + 4 * damage) * (level[:, None] / (STATES - 1)) ** 2
    loss += (0.5 + price) * np.array([[0, 0.5, 3]])
    ideal = dfpd.ideal(loss=loss, rule=np.full((STATES, ACTIONS), 1 / ACTIONS))
    return dfpd.problem(true_model=model, ideal=ideal, steps=100)


def logged(key, family, *, unseen, changed=0.0, **shape):
    """A problem, and the states, actions and next states of a log of it, each `[LONGEST_LOG]`.

    Each record tries a random pair. A pair is never tried with the probability `unseen`. The share
    `changed` of the log, at its start, comes from another problem of the family.
    """
    keys = jax.random.split(key, 5)
    problem, earlier = family(keys[0], **shape), family(keys[1], **shape)
    tried = jax.random.uniform(keys[2], (STATES * ACTIONS,)) >= unseen
    pairs = jax.random.choice(keys[3], len(tried), (LONGEST_LOG,), p=tried / tried.sum())
    states, actions = jnp.divmod(pairs, ACTIONS)
    borders = jnp.stack([problem.true_model, earlier.true_model]).cumsum(-1)[..., :-1]
    old = (np.arange(LONGEST_LOG) < changed * LONGEST_LOG).astype(int)
    luck = jax.random.uniform(keys[4], (LONGEST_LOG, 1))
    return problem, (states, actions, (luck >= borders[old, states, actions]).sum(-1))


def changing(key, *, period, drift, steps=200):
    """Three states and two actions, with a new model every `period` steps, at least 25.

    With `drift` 0 the model jumps, and with 1 it moves there steadily.
    """
    models = random_rows(key, (steps // 25 + 1, 3, 2, 3), 2.0)
    leg, age = jnp.divmod(np.arange(steps) / period, 1)
    leg, share = leg.astype(int), drift * age[:, None, None, None]
    model = dfpd.varying((1 - share) * models[leg] + share * models[leg + 1])
    return dfpd.problem(true_model=model, ideal=last_state_ideal(3, 2), steps=steps)


def learn(key, problem, *, prior, forgetting, runs=1, **options):
    """The score of an adaptive agent that starts with no data."""
    learner = dfpd.dirichlet(prior=prior, forgetting=forgetting)
    agent = dfpd.adaptive_agent(problem.ideal, learner, **options)
    return dfpd.evaluate(key, problem, agent, runs=runs)


def learn_changing(key, *, period, drift, **setting):
    """The same on a changing problem that is drawn from the key."""
    problem_key, run_key = jax.random.split(key)
    return learn(run_key, changing(problem_key, period=period, drift=drift), **setting)
