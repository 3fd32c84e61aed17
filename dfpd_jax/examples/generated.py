"""Families of random problems. Each is a pure function of a key, so `vmap` makes a batch.

In all of them the ideal gives the last state a probability of 0.9 and has a uniform rule. Runs
start in state 0, and each row of a model is drawn from a symmetric Dirichlet distribution.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Numeric
from dfpd_jax.core.checks import Checks, check_count
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.varying import Varying, varying
from dfpd_jax.tabular.ideals import ideal
from dfpd_jax.tabular.problems import Problem, problem


def random_problem(
    key: Array, *, states: int = 3, actions: int = 2, steps: int = 200, concentration: Numeric = 1.0
) -> Problem:
    """A problem whose model stays the same.

    Args:
        key: A random key.
        states: The number of states, at least 2.
        actions: The number of actions.
        steps: The length of a run.
        concentration: The Dirichlet parameter. Small values make transitions nearly certain.

    Returns:
        A problem whose true model is `[states, actions, states]`.

    Example:
        >>> keys = jax.random.split(jax.random.key(0), 5)
        >>> jax.vmap(dfpd.examples.random_problem)(keys).true_model.shape
        (5, 3, 2, 3)
    """
    model = _models(key, 1, states, actions, concentration)[0]
    return _problem(model, model, steps)


def drifting_problem(
    key: Array,
    *,
    period: int = 50,
    states: int = 3,
    actions: int = 2,
    steps: int = 200,
    concentration: Numeric = 1.0,
) -> Problem:
    """A problem whose model moves in a straight line to a new random one every `period` steps.

    The design model is that of the first step.

    Args:
        key: A random key.
        period: The number of steps from one random model to the next.
        states: The number of states, at least 2.
        actions: The number of actions.
        steps: The length of a run.
        concentration: The Dirichlet parameter. Small values make transitions nearly certain.

    Returns:
        A problem whose true model, `[steps, states, actions, states]`, is `varying`.

    Example:
        >>> dfpd.examples.drifting_problem(jax.random.key(0), states=4).true_model.values.shape
        (200, 4, 2, 4)
    """
    leg, age = _legs(steps, period)
    models = _models(key, leg[-1] + 2, states, actions, concentration)
    share = jnp.asarray(age / period, models.dtype)[:, None, None, None]
    return _problem(varying((1 - share) * models[leg] + share * models[leg + 1]), models[0], steps)


def switching_problem(
    key: Array,
    *,
    period: int = 50,
    states: int = 3,
    actions: int = 2,
    steps: int = 200,
    concentration: Numeric = 1.0,
) -> Problem:
    """A problem whose model is drawn afresh every `period` steps.

    The design model is that of the first step.

    Args:
        key: A random key.
        period: The number of steps for which a model holds.
        states: The number of states, at least 2.
        actions: The number of actions.
        steps: The length of a run.
        concentration: The Dirichlet parameter. Small values make transitions nearly certain.

    Returns:
        A problem whose true model, `[steps, states, actions, states]`, is `varying`.

    Example:
        >>> model = dfpd.examples.switching_problem(jax.random.key(0), period=10).true_model.values
        >>> bool((model[0] == model[9]).all()), bool((model[9] == model[10]).all())
        (True, False)
    """
    leg, _ = _legs(steps, period)
    models = _models(key, leg[-1] + 1, states, actions, concentration)
    return _problem(varying(models[leg]), models[0], steps)


def _legs(steps: int, period: int) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(np.arange(check_count("steps", steps)), check_count("period", period))


def _models(key: Array, count: int, states: int, actions: int, concentration: Numeric) -> Array:
    if check_count("states", states) < 2:
        raise ValueError("states must be at least 2, so that there is one to prefer.")
    Checks().positive("concentration", concentration)
    shape = int(count), states, check_count("actions", actions)
    return jax.random.dirichlet(
        as_key(key), jnp.full((1, 1, 1, states), concentration, float), shape
    )


def _problem(true_model: Array | Varying, first: Array, steps: int) -> Problem:
    states, actions, _ = first.shape
    target = np.append(np.full(states - 1, 0.1 / (states - 1)), 0.9)
    aims = ideal(
        model=np.broadcast_to(target, first.shape), rule=np.full((states, actions), 1 / actions)
    )
    return problem(true_model=true_model, design_model=first, ideal=aims, steps=steps)
