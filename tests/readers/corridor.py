"""A small environment with every awkward feature, and an oracle for any table `P`."""

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    """States 10 to 12 and actions -1 and 0. Episodes both pass through state 11 and end in it."""

    def __init__(self):
        self.observation_space = gymnasium.spaces.Discrete(3, start=10)
        self.action_space = gymnasium.spaces.Discrete(2, start=-1)
        self.initial_state_distrib = np.array([1.0, 0, 0])
        self.P = {
            10: {
                -1: [(0.5, 11, 1, False), (0.3, 11, 4, True), (0.2, 11, -2, False)],
                0: [(1.0, 10, -1, False), (0.0, 12, 9, False)],
            },
            11: {-1: [(1.0, 10, -1, False)], 0: [(0.6, 12, 3, True), (0.4, 11, 0, False)]},
            12: {-1: [], 0: []},
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 10
        return self.state, {}

    def step(self, action):
        outcomes = self.P[self.state][action]
        drawn = self.np_random.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])
        _, self.state, reward, terminated = outcomes[drawn]
        return self.state, reward, terminated, False, {}


class Board(gymnasium.Env):
    """Rows 1 and 2 and columns 0 to 2, which wrap round. An action moves along either or both."""

    def __init__(self):
        self.observation_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[1, 0])
        self.action_space = gymnasium.spaces.MultiBinary(2)
        self.initial_state_distrib = np.array([[0, 1, 0], [0, 0, 0]])
        self.P = {
            (1 + y, x): {
                (down, right): [(1, (1 + (y + down) % 2, (x + right) % 3), x, False)]
                for down, right in np.ndindex(2, 2)
            }
            for y, x in np.ndindex(2, 3)
        }

    def reset(self, *, seed=None, options=None):
        self.state = 1, 1
        return np.array(self.state), {}

    def step(self, action):
        ((_, self.state, reward, terminated),) = self.P[self.state][tuple(action)]
        return np.array(self.state), reward, terminated, False, {}


def best_returns(env, horizon):
    """`[S]`, the most reward that can be expected in `horizon` steps."""
    table = env.unwrapped.P
    value = dict.fromkeys(table, 0.0)
    for _ in range(horizon):
        value = {
            state: max(
                sum(p * (reward + (0 if end else value[to])) for p, to, reward, end in outcomes)
                for outcomes in row.values()
            )
            for state, row in table.items()
        }
    return np.array(list(value.values()))
