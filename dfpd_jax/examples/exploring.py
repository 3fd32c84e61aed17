"""Problems in which an agent has to explore."""

import numpy as np

from dfpd_jax.aliases import Numeric
from dfpd_jax.core.checks import Checks, check_constant, check_count, check_shape
from dfpd_jax.core.records import as_numbers
from dfpd_jax.tabular.ideals import ideal
from dfpd_jax.tabular.problems import Problem, problem


def chain(
    *,
    slip: Numeric = 0.2,
    small: Numeric = 2.0,
    large: Numeric = 10.0,
    states: int = 5,
    steps: int = 1000,
) -> Problem:
    """Strens's chain: a small reward is always at hand, and a large one lies at the far end.

    From Strens, "A Bayesian framework for reinforcement learning", ICML 2000. A run starts in the
    first state. "forward" moves on by one state, or stays in the last, and "back" returns to the
    first. The rewards are known, and minus them is the ideal's loss, `[S, A, S]`. The ideal rule is
    uniform, so the temperature says how much an agent explores.

    A run's total reward is `-steps * score.stage_cost`.

    Args:
        slip: The probability that the other action happens instead.
        small: The reward for arriving in the first state.
        large: The reward for staying in the last.
        states: The number of states, at least 2.
        steps: The length of a run.

    Returns:
        A problem whose true model is `[states, 2, states]`. The first three arguments are scalars
        that may be traced, which gives a family of chains.

    Example:
        >>> problem = dfpd.examples.chain()
        >>> forward = np.tile([1.0, 0.0], (5, 1))
        >>> score = dfpd.evaluate_exact(problem, forward, long_run=True)
        >>> print(f"{-1000 * score.stage_cost:.0f}")
        3677
    """
    if (states := check_count("states", states)) < 2:
        raise ValueError("states must be at least 2, so that the chain has two ends.")
    slip, small, large = _scalar("slip", slip), _scalar("small", small), _scalar("large", large)
    Checks().unit("slip", slip)
    places = np.eye(states)
    forward, back = places[np.minimum(np.arange(states) + 1, states - 1)], places[[0] * states]
    meant = np.stack([forward, back], 1)
    reward = small * back + large * np.diag(places[-1])
    return problem(
        true_model=(1 - slip) * meant + slip * meant[:, ::-1],
        ideal=ideal(rule=np.full((states, 2), 0.5), loss=-reward[:, None].repeat(2, 1)),
        start=0,
        steps=steps,
        action_names=("forward", "back"),
    )


def _scalar(name: str, x: Numeric) -> Numeric:
    x = as_numbers(name, x)
    check_constant(name, x)
    check_shape(name, x, (), meaning="a scalar")
    Checks().entries(name, x, lambda a: abs(a) < np.inf, "be finite")
    return x
