"""Random linear problems, and a plain NumPy recursion to check the library against."""

import numpy as np
import scipy.linalg
import scipy.signal

from dfpd_jax import linear


def covariance(rng, size):
    root = rng.normal(size=(size, size))
    return root @ root.T / size + 0.3 * np.eye(size)


def random_arrays(seed, states=3, inputs=2):
    """The arguments of `model` and of `ideal`, with every optional one."""
    rng = np.random.default_rng(seed)
    model = {
        "A": 1.1 * rng.normal(size=(states, states)) / states**0.5,
        "B": rng.normal(size=(states, inputs)),
        "offset": rng.normal(size=states),
        "noise": covariance(rng, states),
    }
    ideal = {
        "state_covariance": covariance(rng, states),
        "action_covariance": covariance(rng, inputs),
        "state_target": rng.normal(size=states),
        "action_target": rng.normal(size=inputs),
        "A": 0.2 * rng.normal(size=(states, states)) / states**0.5,
        "B": 0.2 * rng.normal(size=(states, inputs)),
        "feedback": 0.2 * rng.normal(size=(inputs, states)),
    }
    return model, ideal


def build(model, ideal):
    return linear.model(**model), linear.ideal(**ideal)


def cart_pole(rate):
    a = np.array([[0, 1, 0, 0], [0, -0.18, 2.67, 0], [0, 0, 0, 1], [0, -0.45, 31.18, 0]])
    b = np.array([[0], [1.82], [0], [4.55]])
    return scipy.signal.cont2discrete((a, b, np.eye(4), np.zeros((4, 1))), 1 / rate)[:2]


def precision(covariance):
    """The inverse, with zeros for an infinite variance."""
    minded = np.ix_(*[np.isfinite(covariance.diagonal())] * 2)
    result = np.zeros_like(covariance)
    result[minded] = np.linalg.inv(covariance[minded])
    return result


def regulator(model, ideal, gamma=1.0):
    """SciPy's solution and feedback, for the quadratic cost that the ideal sets."""
    A, B, n = model["A"], model["B"], len(model["A"])
    D, E = np.c_[A - ideal["A"], B - ideal["B"]], np.c_[-ideal["feedback"], np.eye(B.shape[1])]
    cost = D.T @ precision(ideal["state_covariance"]) @ D
    cost += E.T @ precision(ideal["action_covariance"]) @ E
    cost, A, B = (cost + cost.T) / 2, gamma**0.5 * A, gamma**0.5 * B
    P = scipy.linalg.solve_discrete_are(A, B, cost[:n, :n], cost[n:, n:], s=cost[:n, n:])
    return P, -np.linalg.solve(cost[n:, n:] + B.T @ P @ B, B.T @ P @ A + cost[n:, :n])


def backup(model, ideal, value, weight, gamma=1.0, temperature=1.0):
    """One step on z = [x, 1]: the value z'Pz / 2, both rules, and the soft one's covariance."""
    (n, m), inverse = model["B"].shape, np.linalg.inv
    x, u, Si, Ri = (
        ideal[name]
        for name in ("state_target", "action_target", "state_covariance", "action_covariance")
    )
    motion = np.c_[model["A"], model["offset"], model["B"]]
    D = motion - np.c_[ideal["A"], x - ideal["A"] @ x - ideal["B"] @ u, ideal["B"]]
    E = np.c_[-ideal["feedback"], ideal["feedback"] @ x - u, np.eye(m)]
    F = np.r_[motion, np.eye(1, n + 1 + m, n)]
    G = gamma * F.T @ value @ F
    G[n, n] += gamma * np.trace(value[:n, :n] @ model["noise"])
    H = G + D.T @ inverse(Si) @ D / temperature + E.T @ inverse(Ri) @ E
    ratio, C = inverse(Si) @ model["noise"], inverse(H[-m:, -m:])
    H[n, n] += (np.trace(ratio) - n - np.linalg.slogdet(ratio)[1]) / temperature
    H[n, n] += np.linalg.slogdet(Ri @ H[-m:, -m:])[1]
    soft, root = -C @ H[-m:, :-m], np.linalg.cholesky(C)
    pseudo = root @ scipy.linalg.pinvh(root.T @ G[-m:, -m:] @ root, atol=1e-10) @ root.T
    free = soft - pseudo @ (G[-m:, :-m] + G[-m:, -m:] @ soft)
    one, zero = (np.r_[np.eye(n + 1), rule] for rule in (soft, free))
    value = weight * one.T @ H @ one + (1 - weight) * zero.T @ G @ zero
    return (value + value.T) / 2, soft, free, C
