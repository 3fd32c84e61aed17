"""Problems in which an agent has to explore."""

import numpy as np

from dfpd_jax.aliases import Numeric, Table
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
    model = (1 - slip) * meant + slip * meant[:, ::-1]
    return _rewarded(model, reward[:, None].repeat(2, 1), steps, ("forward", "back"))


def double_loop(*, steps: int = 1000) -> Problem:
    """Two loops of five steps from one start. The one that pays more is lost by any wrong move.

    From Dearden, Friedman and Russell, "Bayesian Q-learning", AAAI 1998. "easy" enters states 1 to
    4, which pay 1 on the way back to the start whatever is done. "hard" enters states 5 to 8, where
    "easy" leads straight back, and the last pays 2. The rewards are known, as in `chain`.

    Args:
        steps: The length of a run, whose best total reward is `2 * (steps // 5)`.

    Returns:
        A problem whose true model is `[9, 2, 9]`, and certain.

    Example:
        >>> score = dfpd.evaluate_exact(dfpd.examples.double_loop(), np.tile([0.0, 1.0], (9, 1)))
        >>> print(f"{-1000 * score.stage_cost:.0f}")
        400
    """
    following = np.array([[1, 2, 3, 4, 0, 0, 0, 0, 0], [5, 2, 3, 4, 0, 6, 7, 8, 0]]).T
    reward = np.array([0, 0, 0, 0, 1.0, 0, 0, 0, 2.0])[:, None].repeat(2, 1)
    return _rewarded(np.eye(9)[following], reward, steps, ("easy", "hard"))


def river_swim(*, states: int = 6, steps: int = 1000) -> Problem:
    """RiverSwim: a crumb lies at the bank, and the prize upstream, against the current.

    From Strehl and Littman, JCSS 2008, with the numbers of Osband, Russo and Van Roy, NeurIPS 2013.
    "left" is certain, and pays 0.005 in the first state. "right" moves left, stays or moves right
    with the chances 0.05, 0.6 and 0.35. In the first state those are 0, 0.4 and 0.6, and in the
    last 0.4, 0.6 and 0, where it pays 1. The rewards are known, as in `chain`.

    Args:
        states: The number of states, at least 2.
        steps: The length of a run.

    Returns:
        A problem whose true model is `[states, 2, states]`.

    Example:
        >>> river = dfpd.examples.river_swim()
        >>> print(f"{-dfpd.solve(river.true_model, dfpd.ideal(loss=river.ideal.loss)).gain:.8f}")
        0.42862243
    """
    if (states := check_count("states", states)) < 2:
        raise ValueError("states must be at least 2, so that the river has two ends.")
    left = np.eye(states)[np.maximum(np.arange(states) - 1, 0)]
    right = 0.05 * np.eye(states, k=-1) + 0.6 * np.eye(states) + 0.35 * np.eye(states, k=1)
    right[0, :2] = right[-1, -2:] = 0.4, 0.6
    reward = np.zeros((states, 2))
    reward[0, 0], reward[-1, 1] = 0.005, 1
    return _rewarded(np.stack([left, right], 1), reward, steps, ("left", "right"))


def bandit(*, arms: int = 2, chances: Table = None, steps: int = 60) -> Problem:
    """A bandit whose arms pay 1 or nothing. The state is the last outcome: 0 lost, and 1 won.

    An arm behaves alike in both states, which `dirichlet(groups=[range(arms)] * 2)` knows. The
    rewards are known, as in `chain`.

    Args:
        arms: The number of arms.
        chances: `[arms]`, the probability that each pays, which may be traced. By default they are
            evenly spaced between 0 and 1.
        steps: The number of pulls.

    Returns:
        A problem whose true model is `[2, arms, 2]`.

    Example:
        >>> dfpd.examples.bandit(arms=3).true_model[0, :, 1].tolist()
        [0.25, 0.5, 0.75]
    """
    arms = check_count("arms", arms)
    chances = np.arange(1, arms + 1) / (arms + 1) if chances is None else chances
    chances = as_numbers("chances", chances)
    check_constant("chances", chances)
    check_shape("chances", chances, (arms,), meaning="[arms]")
    Checks().unit("chances", chances)
    won = np.broadcast_to([0.0, 1.0], (2, arms, 2))
    return _rewarded(1 - won + chances[None, :, None] * (2 * won - 1), won, steps, None)


def _rewarded(model: Table, reward: Table, steps: int, actions: tuple[str, ...] | None) -> Problem:
    """A problem that starts in state 0, and whose ideal rule is uniform."""
    aims = ideal(rule=np.full(model.shape[:2], 1 / model.shape[1]), loss=-reward)
    return problem(true_model=model, ideal=aims, steps=steps, action_names=actions)


def _scalar(name: str, x: Numeric) -> Numeric:
    x = as_numbers(name, x)
    check_constant(name, x)
    check_shape(name, x, (), meaning="a scalar")
    Checks().entries(name, x, lambda a: abs(a) < np.inf, "be finite")
    return x
