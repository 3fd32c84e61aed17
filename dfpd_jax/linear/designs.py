"""What the solver and the adaptive agent share: their checks, and the finite recursion."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.checks import Checks, check_choice, check_shape
from dfpd_jax.core.options import Options
from dfpd_jax.core.timing import at_time, over_time
from dfpd_jax.linear.backup import backup, corner
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Quadratic, Rule, rule_of
from dfpd_jax.linear.rounding import stepped
from dfpd_jax.linear.stages import build_stage, choose_frame

if TYPE_CHECKING:
    from dfpd_jax.linear.aims import Ideal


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
    frame = choose_frame(*at_time((model, ideal), times[0]))
    stage_at = over_time(functools.partial(build_stage, frame=frame), model, ideal, options)

    def step(carry: Any, t: Array) -> Any:
        (following, lost), stage = carry, stage_at(t)
        result = backup(stage, following)
        # A backup leaves out the level, which discounting alone carries back.
        level = jnp.where(corner(following), following, 0)
        change, new = result.change - stage.leak * level, result.form + stage.gamma * level
        form, lost = stepped(following, lost, change, new)
        rule = rule_of(result, stage.weight, frame, options.pointer)
        return (form, lost), (rule, Quadratic.of(form, frame))

    zero = jnp.zeros_like(frame.into)
    return jax.lax.scan(step, (zero, zero), times, reverse=True)[1]
