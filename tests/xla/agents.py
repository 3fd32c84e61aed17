"""A user's agent, and a problem for it."""

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd

TWO = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.1, 0.9]]])


def two_states(steps=20):
    return dfpd.problem(true_model=TWO, ideal=dfpd.preferences(2, 2, prefer=1), steps=steps)


class Forgetful:
    """An agent that remembers nothing, and acts by a function."""

    def __init__(self, choose):
        self.choose = choose

    def init(self):
        return None

    def update(self, memory, state, action, next_state, done):
        return memory


class Chooser(Forgetful):
    """Takes the action `choose(key)`."""

    def act(self, key, memory, t, state):
        action = self.choose(key).astype(jnp.int32)
        return dfpd.Decision(action=action, rule=jax.nn.one_hot(action, 2)), memory


class Drawer(Forgetful):
    """Draws from the rule `choose(key, t, state)`."""

    def act(self, key, memory, t, state):
        own, key = jax.random.split(key)
        rule = self.choose(own, t, state)
        return dfpd.Decision(action=jax.random.choice(key, len(rule), p=rule), rule=rule), memory
