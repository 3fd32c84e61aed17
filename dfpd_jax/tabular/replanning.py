"""Planning afresh at each step, for the adaptive agent."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.checks import Checks, check_shape, raise_unless, spoil
from dfpd_jax.core.kernels import pick
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast, float_dtype, record
from dfpd_jax.core.timing import at_time, common_duration
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.tabular.backup import backup
from dfpd_jax.tabular.finite import recurse
from dfpd_jax.tabular.plans import check_instant, decide, in_range
from dfpd_jax.tabular.stages import build_stage, price
from dfpd_jax.tabular.stationary import NO_FIXED_POINT, fixed_point
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.ties import rules

if TYPE_CHECKING:
    from dfpd_jax.tabular.aims import Ideal


@record
class Replanner:
    """Designs a rule for whatever model it is given, starting from its last values."""

    ideal: "Ideal"
    options: Options

    def check(self, checks: Checks, size: tuple[int, int] | None) -> None:
        """Checks the ideal and the options, for `size` = (S, A) if that is known."""
        self.ideal.check(checks, size)
        self.options.check_options(checks)
        weights = self.options.weights
        if len(weights) > 1 and not self.ideal.forbid:
            raise ValueError("Separate weights need an ideal with forbid=True.")
        for name, weight in weights.items() if size else ():
            check_shape(name, weight, (), (size or ())[:1], meaning="a scalar or [state]")

    def init(self, model: Array) -> Array:
        """`[S]`, the values to start from. They are NaN if a traced setting is invalid."""
        size = model_size("the learner's model", model)
        checks = Checks(traced=True)
        self.check(checks, size)
        self.ideal.check_model(checks, "the learner's first model", model)
        return spoil(jnp.zeros(size[0], float_dtype((self, model))), checks.passed)

    def decide(
        self, key: Array, start: Array, model: Array, t: Any, state: Any
    ) -> tuple[Decision, Array]:
        """Plans on `model` and draws an action. Also returns the values to start from next time."""
        check_instant(t, state, len(start), common_duration(agent=self))
        decision, value = _replan(key, self, start, model, t, state)
        raise_unless(decision.converged, f"Planning on the learnt model failed. {NO_FIXED_POINT}")
        return decision, value


@jax.jit
def _replan(
    key: Array, planner: Replanner, start: Array, model: Array, t: Array, state: Array
) -> tuple[Decision, Array]:
    planner, model = cast((planner, model), start.dtype)
    ideal, options = at_time((planner.ideal, planner.options), t)
    checks = Checks(traced=True)
    ideal.check_model(checks, "the learner's model", model)
    prices = price(model, ideal, options.temperature, options.gamma)

    if options.horizon is None:
        stage = build_stage(prices, ideal, options)
        tolerance = options.tolerance / jnp.maximum(options.temperature, 1)
        # With no weight on the costs all actions tie exactly, which earlier values would blur.
        warm = start * (next(iter(options.weights.values())) > 0).any()
        value, valid = fixed_point(stage, warm, tolerance)
    else:
        ahead = t + jnp.arange(1, options.horizon)
        value, dead, _ = recurse(model, planner.ideal, planner.options, ahead)
        stage = build_stage(prices, ideal, options, dead)
        valid = ~stage.dead.all()

    here = jax.tree.map(lambda table: pick(table, state), stage)
    result = backup(here, value)
    valid &= checks.passed & jnp.isfinite((value + start).sum())
    valid &= in_range(t, state, len(start), common_duration(agent=planner))
    decision = decide(key, result.optimal_weight, *rules(here, value, result, options.ties), valid)
    return decision, spoil(value, valid)
