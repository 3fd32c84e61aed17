"""The backward recursion over a finite horizon."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.options import Options
from dfpd_jax.core.varying import at_time, over_time
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.backup import backup, corner
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Quadratic, Rule, rule_of
from dfpd_jax.linear.rounding import stepped
from dfpd_jax.linear.stages import build_stage

# A frame, the value in it, and what rounding has dropped from that.
type _Carry = tuple[Frame, Array, Array]


def recurse(model: Model, ideal: Aims, options: Options, times: Array) -> tuple[Rule, Quadratic]:
    """The rules and the values at `times`, which follow one another, from a final value of 0."""
    # Measured from a target, the state is small, and little is lost to rounding.
    origin, _ = at_time(ideal, times[0]).targets()
    stage_at = over_time(functools.partial(build_stage, origin=origin), model, ideal, options)

    def step(carry: _Carry, t: Array) -> tuple[_Carry, tuple[Rule, Quadratic]]:
        frame, following, lost = carry
        frame, following, same = frame.follow(following)
        stage = stage_at(t).within(frame)
        result = backup(stage, following)
        # A backup leaves out the level, which discounting alone carries back.
        level = jnp.where(corner(following), following, 0)
        change, new = result.change - stage.leak * level, result.value + stage.gamma * level
        form, lost = stepped(following, jnp.where(same | corner(lost), lost, 0), change, new)
        rule = rule_of(result, stage.weight, frame, origin, options.pointer)
        return (frame, form, lost), (rule, Quadratic.of(form, frame, origin))

    zero = jnp.zeros((len(origin) + 1,) * 2, origin.dtype)
    return jax.lax.scan(step, (Frame.plain(zero), zero, zero), times, reverse=True)[1]
