"""What the solver and the adaptive agent share: their checks, and the finite recursion."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core.checks import Checks, check_choice, check_shape
from dfpd_jax.core.kernels import add_compensated
from dfpd_jax.core.options import Options
from dfpd_jax.core.timing import at_time, over_time
from dfpd_jax.linear.backup import backup, build_stage
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Quadratic, Rule, rule_of

if TYPE_CHECKING:
    from dfpd_jax.linear.aims import Ideal

# A mode counts as out of reach below this share of the system's largest singular value.
_UNREACHED = 1e-7


def check_options(checks: Checks, options: Options) -> None:
    """Checks the options, and refuses those that only a tabular design has."""
    if options.pointer == "optimal":
        raise ValueError(
            'The optimal pointer has no closed form for a linear model. Use pointer="fixed", or '
            '"approximate".'
        )
    if any(getattr(options, name, None) is not None for name in ("model_weight", "rule_weight")):
        raise ValueError("A linear design has one weight, and no model_weight or rule_weight.")
    check_choice("pointer", options.pointer, ("fixed", "approximate"))
    check_choice("ties, for a linear model,", options.ties, ("soft",))
    check_shape("weight", options.weight, (), meaning="a scalar for a linear model")
    dataclasses.replace(options, pointer="fixed").check_options(checks)


def recurse(model: Model, ideal: "Ideal", options: Options, times: Array) -> tuple[Rule, Quadratic]:
    """The rules and the values at `times`, which follow one another, from a final value of 0."""
    # Measured from a target, the state is small, and little is lost to rounding.
    origin, _ = at_time(ideal, times[0]).targets()
    stage_at = over_time(functools.partial(build_stage, origin=origin), model, ideal, options)

    def step(carry: Any, t: Array) -> Any:
        following, level, lost = carry
        stage = stage_at(t)
        result = backup(stage, following)
        value = Quadratic.of(result.form, origin)
        level, lost = add_compensated(stage.gamma * level, stage.gamma * lost, value.level)
        rule = rule_of(result, stage.weight, origin, options.pointer)
        return (result.form, level, lost), (rule, dataclasses.replace(value, level=level))

    zero = jnp.zeros((len(origin) + 1,) * 2, origin.dtype)
    return jax.lax.scan(step, (zero, zero[0, 0], zero[0, 0]), times, reverse=True)[1]


def why_unsolved(model: Model) -> str:
    """Names a mode that keeps a concrete model from being stabilised, or else is empty."""
    A, B = np.asarray(model.A, float), np.asarray(model.B, float)
    B = B / np.maximum(np.linalg.norm(B, axis=0), np.finfo(float).tiny)
    for mode in np.linalg.eigvals(A) if np.isfinite(np.c_[A, B]).all() else ():
        reach = np.linalg.svd(np.c_[A - mode * np.eye(len(A)), B], compute_uv=False)
        if abs(mode) >= 1 - _UNREACHED and reach[-1] <= _UNREACHED * reach[0]:
            return (
                "The model cannot be stabilised: no input reaches the mode of A with the "
                f"eigenvalue {np.real_if_close(mode).item():.4g}."
            )
    return ""


NOT_CONVERGED = (
    "The stationary solver did not converge. The model may be nearly impossible to stabilise, or "
    "too slow for this precision. Give a horizon, or use float64."
)
