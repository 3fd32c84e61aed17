"""Three linear plants whose design model is wrong, each in its own way."""

import numpy as np
import scipy.linalg

from dfpd_jax import linear
from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks
from dfpd_jax.core.varying import varying

_STEPS = 200
_GRAVITY = 9.81


def _sampled(A: Table, B: list[float], period: float) -> tuple[np.ndarray, np.ndarray]:
    """The discrete-time matrices of `dx/dt = A x + B u`, with the input held over each period."""
    whole = scipy.linalg.expm(period * np.pad(np.c_[A, B], ((0, 1), (0, 0))))
    return whole[:-1, :-1], whole[:-1, -1]


def cart_pole(mass: float = 2.0) -> linear.Problem:
    """A pole on a cart, linearised about upright, whose design model has the wrong mass.

    The pole is a mass of 0.1 kg on a light rod of 0.5 m. The force is held for 0.05 s at a time,
    and the pole starts 0.1 rad from upright.

    Args:
        mass: The cart's true mass in kg. The design model has 1.

    Returns:
        A linear problem with 4 states, 1 input and 200 steps.

    Example:
        >>> dfpd.examples.cart_pole().state_names
        ('position', 'velocity', 'angle', 'angular velocity')
    """
    Checks().positive("mass", mass)
    bob, rod = 0.1, 0.5

    def plant(cart: float) -> linear.Model:
        recoil, fall = -bob * _GRAVITY / cart, (cart + bob) * _GRAVITY / (cart * rod)
        A = [[0, 1, 0, 0], [0, 0, recoil, 0], [0, 0, 0, 1], [0, 0, fall, 0]]
        matrices = _sampled(A, [0, 1 / cart, 0, -1 / (cart * rod)], 0.05)
        return linear.model(*matrices, noise=np.array([0.002, 0.02, 0.002, 0.02]) ** 2)

    spreads = np.array([0.2, 0.5, 0.1, 0.5])
    return linear.problem(
        true_model=plant(mass),
        design_model=plant(1.0),
        ideal=linear.ideal(state_covariance=spreads**2, action_covariance=2.0**2),
        steps=_STEPS,
        start=[0.0, 0.0, 0.1, 0.0],
        state_names=("position", "velocity", "angle", "angular velocity"),
        action_names=("force",),
    )


def drifting_gain(final_gain: float = 3.0) -> linear.Problem:
    """The plant `x' = 0.9 x + gain * u + noise`, to be held at 1 while its gain drifts from 1.

    Args:
        final_gain: The gain at the last step, which it approaches steadily.

    Returns:
        A linear problem with 1 state, 1 input and 200 steps.

    Example:
        >>> dfpd.examples.drifting_gain().true_model.B.values.shape
        (200, 1, 1)
    """
    gains = varying(np.linspace(1.0, final_gain, _STEPS))
    return linear.problem(
        true_model=linear.model(0.9, gains, noise=0.1**2),
        design_model=linear.model(0.9, 1.0, noise=0.1**2),
        ideal=linear.ideal(state_covariance=0.1**2, action_covariance=0.3**2, state_target=1.0),
        steps=_STEPS,
        state_names=("output",),
        action_names=("input",),
    )


def unmodelled_lag(lag: float = 0.1) -> linear.Problem:
    """A mass of 1 kg to be brought to rest, by a force that lags behind its command.

    The design model takes the force to be the command, which is held for 0.1 s at a time. The
    force is a hidden state.

    Args:
        lag: The actuator's time constant in seconds.

    Returns:
        A linear problem with 3 states, of which the last is hidden, 1 input and 200 steps.

    Example:
        >>> problem = dfpd.examples.unmodelled_lag()
        >>> problem.true_model.order, problem.design_model.order
        (3, 2)
    """
    Checks().positive("lag", lag)
    lagging = _sampled([[0, 1, 0], [0, 0, 1], [0, 0, -1 / lag]], [0, 0, 1 / lag], 0.1)
    noise = np.array([0.005, 0.05, 0.01]) ** 2
    return linear.problem(
        true_model=linear.model(*lagging, noise=noise, hidden=1),
        design_model=linear.model(*_sampled([[0, 1], [0, 0]], [0, 1], 0.1), noise=noise[:2]),
        ideal=linear.ideal(state_covariance=[0.1**2, 0.5**2], action_covariance=2.0**2),
        steps=_STEPS,
        start=[1.0, 0.0, 0.0],
        state_names=("position", "velocity", "force"),
        action_names=("command",),
    )
