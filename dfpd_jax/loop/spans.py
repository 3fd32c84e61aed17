"""What a score's numbers span: the whole run, each step, or each episode."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import check_count
from dfpd_jax.loop.protocols import Agent, Environment

type Layout = tuple[tuple[str, Sequence[Hashable]], ...]
"""The name and the labels of each of a measure's axes."""

type Axes = tuple[tuple[str, Layout], ...]
"""The name and the layout of each measure that is not a scalar."""


class Span(NamedTuple):
    """The first axis of every measure.

    Attributes:
        axis: "step", "episode", or None for means over the run.
        episodes: The number of episodes, if that is the axis.
    """

    axis: str | None = None
    episodes: int = 1

    def expectation(self, problem: Environment, agent: Agent) -> dict[str, Array] | None:
        """The exact measures, or None where the problem does not know them."""
        if self.axis is None:
            return problem.expectation(agent) if hasattr(problem, "expectation") else None
        if not hasattr(problem, "expectation_by"):
            return None
        exact = problem.expectation_by(self.axis, agent)
        if exact is None or self.axis == "step":
            return exact
        return {
            name: jnp.broadcast_to(x, (self.episodes, *jnp.shape(x))) for name, x in exact.items()
        }

    def axes(self, problem: Environment, measures: dict[str, Array]) -> Axes:
        """The problem's labels for the `measures`, after those of the first axis."""
        own = dict(getattr(problem, "axes", ()))
        if self.axis is None:
            return tuple((name, layout) for name, layout in own.items() if name in measures)

        def layout(name: str, length: int, *shape: int) -> Layout:
            numbered = ((f"{name}_axis_{i}", range(n)) for i, n in enumerate(shape))
            return (str(self.axis), range(length)), *own.get(name, numbered)

        return tuple((name, layout(name, *x.shape)) for name, x in measures.items())


def as_span(per_step: object, episodes: object) -> Span:
    """The span that a caller's two options ask for."""
    if not isinstance(per_step, bool | np.bool_):
        raise ValueError(f"per_step must be True or False, but got {per_step!r:.80}.")
    if episodes is None:
        return Span("step" if per_step else None)
    if per_step:
        raise ValueError("A score is by step or by episode. Give per_step or episodes, not both.")
    return Span("episode", check_count("episodes", episodes))
