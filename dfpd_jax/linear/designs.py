"""What the solver and the adaptive agent share: their checks, and the two kinds of design."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.checks import Checks, check_choice, check_shape
from dfpd_jax.core.options import Options
from dfpd_jax.core.varying import at_time, over_time
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.backup import backup, corner
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Quadratic, Rule, rule_of
from dfpd_jax.linear.rounding import stepped
from dfpd_jax.linear.stages import build_stage
from dfpd_jax.linear.stationary.fixed_point import Verdict, fixed_point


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


def recurse(model: Model, ideal: Aims, options: Options, times: Array) -> tuple[Rule, Quadratic]:
    """The rules and the values at `times`, which follow one another, from a final value of 0."""
    # Measured from a target, the state is small, and little is lost to rounding.
    origin, _ = at_time(ideal, times[0]).targets()
    stage_at = over_time(functools.partial(build_stage, origin=origin), model, ideal, options)

    def step(carry: Any, t: Array) -> Any:
        frame, following, lost = carry
        frame, following, same = frame.follow(following)
        stage = stage_at(t).within(frame)
        result = backup(stage, following)
        # A backup leaves out the level, which discounting alone carries back.
        level = jnp.where(corner(following), following, 0)
        change, new = result.change - stage.leak * level, result.form + stage.gamma * level
        form, lost = stepped(following, jnp.where(same | corner(lost), lost, 0), change, new)
        rule = rule_of(result, stage.weight, frame, origin, options.pointer)
        return (frame, form, lost), (rule, Quadratic.of(form, frame, origin))

    zero = jnp.zeros((len(origin) + 1,) * 2, origin.dtype)
    return jax.lax.scan(step, (Frame.plain(zero), zero, zero), times, reverse=True)[1]


def settle_on(
    model: Model, ideal: Aims, options: Options, start: Array
) -> tuple[Rule, Quadratic, Verdict]:
    """The stationary design, found from the curvature `start`.

    Returns:
        The rule; the value, whose level is the cost that one step adds; and the verdict on them.
    """
    origin, _ = ideal.targets()
    stage = build_stage(model, ideal, options, origin)
    frame, result, verdict = fixed_point(stage, start, options.tolerance)
    rule = rule_of(result, options.weight, frame, origin, options.pointer)
    return rule, Quadratic.of(result.form, frame, origin), verdict
