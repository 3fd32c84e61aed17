"""Planning afresh at each step, for the adaptive agent."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Index, Table
from dfpd_jax.core.checks import Checks, check_choice, check_index, check_shape, nan_unless
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast, record
from dfpd_jax.core.varying import at_time, common_duration, in_time
from dfpd_jax.linear.aims import Aims
from dfpd_jax.linear.arrays import Size, as_state
from dfpd_jax.linear.diagnosis import why_unsolved
from dfpd_jax.linear.finite import recurse
from dfpd_jax.linear.models import Model, require_model
from dfpd_jax.linear.stationary.fixed_point import fixed_point
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.xla.tracing import float_dtype, is_traced


@record
class Replanner:
    """Designs a rule for whatever model it is given, starting from its last value's curvature."""

    ideal: Aims
    options: Options

    def check(self, checks: Checks, size: Size | None) -> None:
        """Checks the ideal, which always shows its own size, and the options."""
        self.ideal.check(checks)
        options = self.options
        if options.pointer == "optimal":
            raise ValueError(
                'The optimal pointer has no closed form for a linear model. Use pointer="fixed", '
                'or "approximate".'
            )
        if options.model_weight is not None or options.rule_weight is not None:
            raise ValueError("A linear design has one weight, and no model_weight or rule_weight.")
        if options.risk is not None:
            raise ValueError("risk needs a tabular model. A linear one has no list of outcomes.")
        check_choice("ties, for a linear model,", options.ties, ("soft",))
        check_shape("weight", options.weight, (), meaning="a scalar for a linear model")
        options.check_options(checks, pointers=("fixed", "approximate"))

    def init(self, model: Model) -> Array:
        """`[X, X]`, the curvature to start from. It is NaN if a traced setting is invalid."""
        require_model("the learner's model", model)
        checks, size = Checks(traced=True), self.ideal.size
        self.check(checks, size)
        model.check(checks, size, "the learner's model")
        return nan_unless(jnp.zeros((size.states,) * 2, float_dtype((self, model))), checks.passed)

    def decide(
        self, key: Array, start: Array, model: Model, t: Index, state: Table
    ) -> tuple[Decision, Array]:
        """Plans on `model` and draws an action. Also returns what to start from next time.

        Without a horizon, `decision.info["stabilising"]` says whether the rule stabilises `model`.
        """
        if steps := common_duration(agent=self):
            check_index("t", t, steps)
        state = as_state("state", state, len(start))
        decision, curvature = _replan(key, self, start, model, t, state)
        if not is_traced(decision.converged) and not decision.converged:
            model.check(Checks(), self.ideal.size)
            reason = why_unsolved(at_time(model, t), self.options, start.dtype)
            raise ValueError(f"Planning on the learnt model failed. {reason}")
        return decision, curvature


@jax.jit
def _replan(
    key: Array, planner: Replanner, start: Array, model: Model, t: Array, state: Array
) -> tuple[Decision, Array]:
    planner, model, state = cast((planner, model, state), start.dtype)
    valid = in_time(t, common_duration(agent=planner)) & jnp.isfinite(start).all()
    horizon, info = planner.options.horizon, {}
    if horizon is None:
        model, ideal, options = at_time((model, planner.ideal, planner.options), t)
        # With no weight every action ties exactly, which a value left from earlier would blur.
        warm = start * (options.weight > 0)
        rule, value, (solved, firm, stable) = fixed_point(model, ideal, options, warm)
        # An estimate may pass by a model with a mode out of reach, which need not end the run.
        info["stabilising"] = firm & stable
        curvature, valid = value.curvature, valid & solved
    else:
        rules, _ = recurse(model, planner.ideal, planner.options, t + jnp.arange(horizon))
        rule, curvature = jax.tree.map(lambda x: x[0], rules), start
    decision = rule.decide(key, state, valid)
    return dataclasses.replace(decision, info=decision.info | info), nan_unless(curvature, valid)
