"""Confining a design to the actions of which a log has something to say.

What the prior predicts for an untried action is a guess, and a planner seeks out lucky guesses.
So such actions get an infinite loss. Unlike a zero in the ideal rule, that leaves the costs of the
other actions as they were.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.core.varying import step_shape
from dfpd_jax.offline.fitting import Fit
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.transitions import entries


def confine(fit: Fit, ideal: Ideal, *, untried: bool) -> tuple[Ideal, np.ndarray, np.ndarray]:
    """Rules out the untried actions, unless they are asked for, and the dead ends that remain.

    Args:
        fit: The fitted log.
        ideal: The aims, in the log's order.
        untried: Whether an action may be taken where it was never tried.

    Returns:
        The ideal to plan with, and two masks `[S]`. In the unknown states no allowed action was
        tried. They keep all their actions, since a log can stop anywhere. In the dead states every
        action that is left risks something forbidden, so arriving there is forbidden too.
    """
    size = fit.log.size
    going_on = ~ideal.terminal(size[0])
    forbidden = np.asarray(ideal.forbidden_actions(size)).reshape(-1, *size).any(0)
    known = ((fit.log.visits.to_numpy() > 0) | untried) & ~forbidden
    unknown = going_on & ~known.any(1)
    barred = ~known & ~forbidden & (going_on & ~unknown)[:, None]
    dead = np.zeros(size[0], bool)
    if not ideal.forbid:
        if barred.any():
            raise ValueError(
                "An ideal with forbid=False lets the rule take any action, also one that was "
                "never tried. Pass untried=True to accept that, or build it with forbid=True."
            )
        return ideal, unknown, dead
    # The prior avoids what is forbidden, so only the log's own transitions can lead there.
    while True:
        aims = _forbidding(_forbidding(ideal, "loss", barred), "arrival_loss", dead)
        model = fit.model(aims)
        risky = ((entries(model) > 0) & ~aims.allowed_transitions(model)).any(-1)
        cornered = going_on & ~dead & (np.asarray(risky) | barred | forbidden).all(1)
        if not cornered.any():
            return aims, unknown, dead
        dead |= cornered


def _forbidding(ideal: Ideal, name: str, marks: np.ndarray) -> Ideal:
    """`ideal` with one of its losses infinite at `marks`, which span that loss's first axes."""
    if not marks.any():
        return ideal
    loss = getattr(ideal, name)
    loss = np.zeros(marks.shape, np.float32) if loss is None else loss
    marks = marks.reshape(marks.shape + (1,) * (len(step_shape(loss)) - marks.ndim))
    loss = jax.tree.map(lambda x: jnp.where(np.broadcast_to(marks, x.shape), np.inf, x), loss)
    return dataclasses.replace(ideal, **{name: loss})
