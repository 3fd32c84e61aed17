"""The experiments of the paper and the thesis, and one where both factors matter.

The paper is Kárný and Molnárová, "Discounted fully probabilistic design of decision rules",
Information Sciences, doi:10.1016/j.ins.2024.121578. The thesis is Molnárová, "Applicable Adaptive
Discounted Fully Probabilistic Design of Decision Strategy", Czech Technical University, 2024. Both
number states and actions from 1, which the labels here keep.
"""

import functools

import numpy as np

from dfpd_jax.core.checks import check_choice
from dfpd_jax.core.varying import varying
from dfpd_jax.tabular.ideals import ideal
from dfpd_jax.tabular.problems import Problem, problem
from dfpd_jax.tabular.tables import normalise

_STEPS = 200
_problem = functools.partial(
    problem, steps=_STEPS, state_names=("s1", "s2", "s3"), action_names=("a1", "a2")
)


def paper(reading: str = "rows") -> Problem:
    """Section 4 of the paper: a fixed rule, designed on a model that is wrong in two rows.

    The paper says that two entries of the model were swapped, which would leave rows that sum to
    0.5 and 1.5. Only the first of these two readings gives the paper's result, that a weight of 0.4
    reaches the third state more often than a weight of 1.

    Args:
        reading: "rows" exchanges the last two next states within each of the two rows. "literal"
            swaps the two entries, and renormalises.

    Returns:
        A problem with 3 states, 2 actions and 200 steps.

    Example:
        >>> dfpd.examples.paper().size
        (3, 2)
    """
    check_choice("reading", reading, ("rows", "literal"))
    table = np.array(
        [
            [[0.316, 0.263, 0.421], [0.043, 0.053, 0.904]],
            [[0.307, 0.373, 0.320], [0.080, 0.069, 0.851]],
            [[0.377, 0.330, 0.292], [0.016, 0.027, 0.957]],
        ]
    )
    aims = ideal(model=table, rule=[[0.067, 0.933], [0.070, 0.930], [0.043, 0.957]])
    design = normalise(np.sqrt(table))
    true = design.copy()
    if reading == "rows":
        true[1:, 1, 1:] = design[1:, 1, :0:-1]
    else:
        true[1, 1, 2], true[2, 1, 1] = design[2, 1, 1], design[1, 1, 2]
    return _problem(true_model=normalise(true), design_model=design, ideal=aims)


def thesis() -> Problem:
    """Section 3.5 of the thesis: a system that drifts slightly, to be learnt while acting.

    The thesis's figures come out with `dirichlet(prior=1.0)` and `ties="last"`. The design model
    is the system before it drifts.

    Returns:
        A problem with 3 states, 2 actions and 200 steps.

    Example:
        >>> dfpd.examples.thesis().true_model.values.shape
        (200, 3, 2, 3)
    """
    aims = ideal(
        model=[
            [[0.3158, 0.2632, 0.4211], [0.2286, 0.2857, 0.4857]],
            [[0.3070, 0.3728, 0.3202], [0.3409, 0.2955, 0.3636]],
            [[0.3774, 0.3302, 0.2925], [0.1154, 0.1923, 0.6923]],
        ],
        rule=[[0.4167, 0.5833], [0.4286, 0.5714], [0.3077, 0.6923]],
    )
    system = np.array(
        [
            [[0.1951, 0.3171, 0.4878], [0.2381, 0.3571, 0.4048]],
            [[0.3333, 0.2857, 0.3810], [0.3256, 0.2093, 0.4651]],
            [[0.3409, 0.4091, 0.2500], [0.3542, 0.3958, 0.2500]],
        ]
    )
    age = np.arange(1, _STEPS + 1).reshape(-1, 1, 1, 1) / _STEPS
    true = normalise(age * system**0.85 + (1 - age) * system)
    return _problem(true_model=varying(true), design_model=system, ideal=aims)


def switching() -> Problem:
    """A good action and a bad one that change places every 50 steps. The aim is the third state.

    The documented figures use `dirichlet(prior=0.3)`. The design model is that of the first step.

    Returns:
        A problem with 3 states, 2 actions and 200 steps.

    Example:
        >>> dfpd.examples.switching().steps
        200
    """
    good = [[0.1, 0.2, 0.7], [0.1, 0.1, 0.8], [0.05, 0.05, 0.9]]
    bad = [[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.5, 0.3, 0.2]]
    phases = np.array([np.stack([good, bad], 1), np.stack([bad, good], 1)])
    true = phases[np.arange(_STEPS) // 50 % 2]
    aims = ideal(model=np.tile([0.05, 0.05, 0.9], (3, 2, 1)), rule=np.full((3, 2), 0.5))
    return _problem(true_model=varying(true), design_model=true[0], ideal=aims)
