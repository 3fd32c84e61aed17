"""Random problems of the kinds that trip solvers up, and their values by plain iteration."""

import numpy as np

KINDS = "absorbing", "traps", "ties", "zeros", "rewards", "cycles", "scales"


def problems(kind, count, states, actions=3, slots=2, seed=0):
    """`count` problems: successors and probabilities `[N, S, A, K]`, and losses `[N, S, A]`.

    Float32 holds every number exactly, so both precisions are given the same problem.
    """
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    shape = count, states, actions
    successors = rng.integers(states, size=(*shape, slots))
    chances = rng.multinomial(16, np.full(slots, 1 / slots), shape) / 16
    loss = rng.integers(1, 256, shape) / 64
    own = np.broadcast_to(np.arange(states)[:, None, None], successors.shape)
    absorbing = np.zeros((count, states), bool)
    if kind in ("absorbing", "rewards"):
        absorbing = (rng.random((count, states)) < 0.1) | (np.arange(states) == 1)[None]
        loss = np.where(absorbing[..., None], 0, loss if kind == "absorbing" else 2 - loss)
    elif kind == "traps":
        absorbing = rng.random((count, states)) < 0.25
    elif kind == "ties":
        loss, chances = rng.integers(2, size=shape) * 1.0, np.full(chances.shape, 1 / slots)
    elif kind == "zeros":
        loss = np.where(rng.random(shape) < 0.2, np.inf, loss * (rng.random(shape) < 0.5))
    elif kind == "cycles":
        successors[..., 1:] = successors[..., :1]
    elif kind == "scales":
        loss *= 2.0 ** rng.choice([-20, 0, 0, 20], shape)
    return np.where(absorbing[..., None, None], own, successors), chances, loss


def dense(successors, chances):
    states = successors.shape[1]
    return (np.eye(states)[successors] * chances[..., None]).sum(-2)


def iterate(successors, chances, loss, *, gamma, weight, soft, steps, terminal=()):
    """The textbook recursion with the optimal pointer, from zero."""
    value, rows = np.zeros(loss.shape[:2]), np.arange(len(loss))[:, None, None, None]
    for _ in range(steps):
        future = gamma * (chances * np.where(chances > 0, value[rows, successors], 0)).sum(-1)
        future = np.where(np.isinf(loss), np.inf, future)
        value = (loss + future).min(-1)
        if soft:
            value = np.log(loss.shape[-1]) - np.logaddexp.reduce(-loss - future, -1)
        if weight < 1:
            value = -np.logaddexp(np.log(weight) - value, np.log1p(-weight) - future.min(-1))
        value[:, list(terminal)] = 0
    return value


def iterate_policies(successors, chances, loss, *, gamma):
    """Howard's method for the plain MDP, where sweeps would take too long."""
    count, states, _ = loss.shape
    dead = np.isinf(iterate(successors, chances, loss, gamma=1, weight=1, soft=False, steps=states))
    model, rows = dense(successors, chances), np.indices((count, states))
    loss = np.where((model * dead[:, None, None]).sum(-1) > 0, np.inf, loss)
    loss, value = np.where(dead[..., None], 0, loss), np.zeros((count, states))
    for _ in range(30):
        actions = (loss + gamma * np.einsum("nsat,nt->nsa", model, value)).argmin(-1)
        matrix = np.eye(states)[None] - gamma * model[*rows, actions]
        value = np.linalg.solve(matrix, loss[*rows, actions][..., None])[..., 0]
    return np.where(dead, np.inf, value)
