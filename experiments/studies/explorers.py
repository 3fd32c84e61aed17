"""The problems and the agents of the study of exploring, each as a function of a few numbers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd

GAMMA = 0.99


def chain(key, large=10.0, late=0.0):
    """Strens's chain. If `late` is 1, the small reward is paid on leaving the first state."""
    problem = dfpd.examples.chain(large=large)
    first = np.eye(5)[0]
    loss = problem.ideal.loss + 2 * late * (first[None, None] - first[:, None, None])
    ideal = dfpd.ideal(rule=problem.ideal.rule, loss=loss)
    return dfpd.problem(true_model=problem.true_model, ideal=ideal, steps=problem.steps)


def bandit(key):
    """Two arms, whose chances are uniform."""
    return dfpd.examples.bandit(chances=jax.random.uniform(key, (2,)))


def drawn(key, reward, concentration, steps):
    """A problem whose rows are drawn from a Dirichlet distribution."""
    states, actions = reward.shape
    model = jax.random.dirichlet(key, np.full(states, concentration), (states, actions))
    ideal = dfpd.ideal(rule=np.full(reward.shape, 1 / actions), loss=-reward)
    return dfpd.problem(true_model=model, ideal=ideal, steps=steps)


def tiny(key):
    """Two states. The second pays 1, and the first pays 0.3 for one action."""
    return drawn(key, np.array([[0.3, 0.0], [1.0, 1.0]]), 1.0, 20)


def scattered(key):
    """Five states with nearly certain moves, and rewards of which few are large."""
    first, second = jax.random.split(key)
    return drawn(first, jax.random.uniform(second, (5, 2)) ** 4, 0.2, 1000)


@dfpd.record
class Dithering:
    """An agent whose action is replaced by a random one with the probability `epsilon`."""

    agent: object
    epsilon: float

    def init(self):
        """The agent's first memory."""
        return self.agent.init()

    def act(self, key, memory, t, state):
        """Draws from the mixed rule."""
        decision, memory = self.agent.act(key, memory, t, state)
        rule = (1 - self.epsilon) * decision.rule + self.epsilon / len(decision.rule)
        action = (rule.cumsum()[:-1] < jax.random.uniform(key, dtype=rule.dtype)).sum(dtype="int32")
        return dataclasses.replace(decision, action=action, rule=rule, info={}), memory

    def update(self, memory, state, action, next_state, done):
        """Lets the agent learn."""
        return self.agent.update(memory, state, action, next_state, done)


@dfpd.record
class QLearning:
    """Watkins's Q-learning. It is not told the rewards, and starts by hoping for `hope` a step."""

    hope: jax.Array
    rate: float
    epsilon: float

    def init(self):
        """The first costs to go."""
        return -self.hope / (1 - GAMMA)

    def act(self, key, costs, t, state):
        """Takes the cheapest action, but for a share `epsilon` of random ones."""
        best = costs[state] == costs[state].min()
        rule = (1 - self.epsilon) * best / best.sum() + self.epsilon / len(best)
        return dfpd.Decision(action=jax.random.choice(key, len(rule), p=rule), rule=rule), costs

    def update(self, costs, state, action, next_state, done, loss):
        """Moves one entry toward its target."""
        target = loss + GAMMA * jnp.where(done, 0, costs[next_state].min())
        return costs.at[state, action].add(self.rate * (target - costs[state, action]))


def agent_for(problem, kind, setting, scale, groups=None):
    """The agent of a `kind`. Its temperature, bonus and hope are shares of the largest reward."""
    if kind == "Q":
        hope = jnp.full(problem.size, scale * setting["hope"])
        return QLearning(hope=hope, rate=setting["rate"], epsilon=setting["epsilon"])
    agent = dfpd.adaptive_agent(
        problem.ideal,
        dfpd.dirichlet(prior=setting["prior"], groups=groups),
        weight=setting["weight"],
        pointer="optimal" if kind == "optimal" else "fixed",
        temperature=scale * setting["temperature"],
        gamma=GAMMA,
        curiosity=setting["bonus"] / setting["temperature"],
        sample_every=setting["period"] if kind == "draws" else None,
    )
    return Dithering(agent=agent, epsilon=setting["epsilon"])
