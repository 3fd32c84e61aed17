"""Working out why a concrete design failed, in NumPy's float64."""

import numpy as np

from dfpd_jax.core.options import Options
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Plan

# A repeated eigenvalue is known to about this, even in float64.
_FINEST = 1e-7
_ALLOW = " Pass allow_unstable=True to get the rule all the same."


def why_unsolved(model: Model, options: Options, dtype: np.dtype) -> str:
    """Why there is no plan for a valid model in which nothing varies."""
    gamma, limits = float(options.gamma), np.finfo(dtype)
    if cause := _out_of_reach(model, dtype, gamma**0.5):
        overflow = f" Over {options.horizon} steps its cost exceeds the range of {limits.dtype}."
        return cause + overflow * bool(options.horizon)
    if options.horizon:
        return overflowed(dtype)
    return (
        "No mode is plainly out of reach, but the design depends so much on the last digits of "
        f"A and B that {limits.dtype} cannot hold it."
    )


def overflowed(dtype: np.dtype) -> str:
    """Why a finite horizon has no plan."""
    return f"The values exceed the range of {np.dtype(dtype)}."


def why_unstable(model: Model, options: Options, plan: Plan) -> str:
    """Why a stationary plan does not stabilise its model."""
    dtype = plan.feedback.dtype
    if cause := _out_of_reach(model, dtype, 1.0):
        return cause + _ALLOW * (float(options.gamma) < 1)
    assert plan.value is not None  # Only a bare feedback has none.
    A, B, curvature = (np.asarray(x, float) for x in (model.A, model.B, plan.value.curvature))
    weight, gamma = float(options.weight), float(options.gamma)
    feedback = weight * np.asarray(plan.feedback) + (1 - weight) * np.asarray(plan.free_feedback)
    modes, vectors = np.linalg.eig(A + B @ feedback)
    mode, vector = modes[np.argmax(abs(modes))], vectors[:, np.argmax(abs(modes))]
    rounding = np.finfo(dtype).eps ** 0.5
    terms = (abs(vector) @ abs(curvature.diagonal()) ** 0.5) ** 2
    unminded = abs(vector.conj() @ curvature @ vector) <= rounding * terms or (
        abs(vector)[curvature.diagonal() != 0].max(initial=0) <= _FINEST
    )
    if weight == 0:
        cause = "with weight 0 no step counts, so nothing is gained by steering"
    elif unminded and abs(abs(mode) - 1) <= rounding:
        cause = f"the ideal does not mind {_name(mode, vector)}, so the best rule lets it drift"
    elif gamma < 1:
        cause = f"with gamma={gamma:g} the future counts too little to pay for that"
    elif unminded and abs(mode) > 1:
        cause = f"actions that hold {_name(mode, vector)} tie with some that let it grow"
    else:
        cause = f"its loop is so near to unstable that rounding in {dtype} may tip it over"
    return f"The stationary rule does not stabilise the design model: {cause}.{_ALLOW}"


def _out_of_reach(model: Model, dtype: np.dtype, discount: float) -> str:
    """Names a mode that no input moves and that `discount` does not tame, or else is empty."""
    rounding = max(_FINEST, 16 * float(np.finfo(dtype).eps))
    own, B = np.asarray(model.A, float) - np.eye(model.order), np.asarray(model.B, float)
    # In these units of time, state and input, every link from an input to a state is about 1.
    rates = np.linalg.eigvals(own)
    pace = abs(np.linalg.eigvals(abs(own))).max() or 1.0
    B, units = B / np.where(B.any(0), abs(B).max(0), 1), np.zeros(len(B))
    for _ in own:
        units = np.maximum(abs(B).max(1), abs(own) @ units / pace)
    reached = units > 0
    scaled = (own / pace * units)[reached][:, reached] / units[reached, None]
    pushes = B[reached] / units[reached, None]
    pushes /= np.where(pushes.any(0), abs(pushes).max(0, initial=0), 1)
    cut_off = np.linalg.eigvals(own[~reached][:, ~reached])
    for rate in sorted(rates, key=lambda x: -abs(1 + x)):
        if abs(1 + rate) * discount < 1 - rounding * min(pace, 1):
            break
        vector = np.zeros(len(own), complex)
        if (abs(cut_off - rate) <= rounding * pace).any():
            shifted = own[~reached][:, ~reached] - rate * np.eye(len(cut_off))
            vector[~reached] = np.linalg.svd(shifted)[0][:, -1]
        elif reached.any():
            left, sizes, _ = np.linalg.svd(
                np.c_[scaled - rate / pace * np.eye(len(scaled)), pushes]
            )
            vector[reached] = left[:, -1] * (sizes[-1] <= rounding * max(1, 1 / pace))
        if vector.any():
            return f"The model cannot be stabilised: no input reaches {_name(1 + rate, vector)}."
    return ""


def _name(mode: complex, vector: np.ndarray) -> str:
    states = np.flatnonzero(abs(vector) > 1e-4 * abs(vector).max()).tolist()
    listed = ", ".join(map(str, states[:8])) + ", ..." * (len(states) > 8)
    number = np.real_if_close(mode).item()
    return f"the mode of state{'s' * (len(states) > 1)} {listed} with the eigenvalue {number:.4g}"
