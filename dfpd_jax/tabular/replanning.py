"""Planning afresh at each step, for the adaptive agent."""

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Index
from dfpd_jax.core.checks import Checks, check_shape, nan_unless
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast, record
from dfpd_jax.core.varying import at_time, common_duration
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.tabular import finite
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.backup import Backup, backup
from dfpd_jax.tabular.diagnosis import explain
from dfpd_jax.tabular.plans import check_instant, decide, in_range
from dfpd_jax.tabular.prices import SINGLE_UNIT, price
from dfpd_jax.tabular.risk import Measure, check_risk, with_measure
from dfpd_jax.tabular.stages import build_stage
from dfpd_jax.tabular.stationary.fixed_point import (
    fixed_point,
    is_hopeless,
    lowest_value,
    rounded_size,
)
from dfpd_jax.tabular.stationary.residuals import rises, survey
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.ties import Faint, rules
from dfpd_jax.tabular.transitions import Transitions, at_slots, entries, weighted, with_entries
from dfpd_jax.xla.operations import pick
from dfpd_jax.xla.tracing import float_dtype, is_traced

_LIFT = 2.0**25


@record
class Replanner:
    """Designs a rule for whatever model it is given, starting from its last values."""

    ideal: Aims
    options: Options

    def check(self, checks: Checks, size: tuple[int, int] | None) -> None:
        """Checks the ideal and the options, for `size` = (S, A) if that is known."""
        self.ideal.check(checks, size)
        self.options.check_options(checks)
        weights = self.options.weights
        if len(weights) > 1 and not self.ideal.forbid:
            raise ValueError("Separate weights need an ideal with forbid=True.")
        if len(weights) > 1 and self.options.risk is not None:
            raise ValueError("Separate weights cannot be combined with risk.")
        for name, weight in weights.items() if size else ():
            check_shape(name, weight, (), (size or ())[:1], meaning="a scalar or [state]")

    def init(self, model: Transitions) -> Array:
        """`[S]`, the values to start from. They are NaN if a traced setting is invalid."""
        size = model_size("the learner's model", model)
        checks = Checks(traced=True)
        self.check(checks, size)
        self.ideal.check_model(checks, "the learner's first model", model)
        dtype = float_dtype((self.ideal, self.options.numbers, model))
        check_risk(checks, self.options, dtype)
        return nan_unless(jnp.zeros(size[0], dtype), checks.passed)

    def decide(
        self,
        key: Array,
        start: Array,
        model: Transitions,
        t: Index,
        state: Index,
        departure: Array | None = None,
    ) -> tuple[Decision, Array]:
        """Plans on `model` and draws an action. Also returns the values to start from next time.

        A learner's `departure` from its prior settles what would otherwise be ties.
        """
        check_instant(t, state, len(start), common_duration(agent=self))
        planner = Replanner(
            ideal=self.ideal, options=with_measure(self.options, model, start.dtype)
        )
        decision, value = _replan(key, planner, start, model, departure, t, state)
        if not is_traced(decision.converged) and not decision.converged:
            at_time(self.ideal, t).check_model(Checks(), "the learner's model", model)
            cause = explain(model, self.ideal, planner.options, start.dtype, t)
            raise ValueError(f"Planning on the learnt model failed. {cause}")
        return decision, value


@jax.jit
def _replan(
    key: Array,
    planner: Replanner,
    start: Array,
    model: Transitions,
    departure: Array | None,
    t: Array,
    state: Array,
) -> tuple[Decision, Array]:
    planner, model, departure = cast((planner, model, departure), start.dtype)
    ideal, options = at_time((planner.ideal, planner.options), t)
    checks = Checks(traced=True)
    if departure is None:  # A posterior mean is a model if its prior is, and that has been checked.
        ideal.check_model(checks, "the learner's model", model, learnt=True)
    prices = price(model, ideal, options.temperature, options.gamma, options.risk)

    def row[T](tree: T) -> T:
        def entry(x: Array | Measure) -> Array | Measure:
            return x if isinstance(x, Measure) or not x.ndim else pick(x, state)

        return jax.tree.map(entry, tree, is_leaf=lambda x: isinstance(x, Measure))

    result: Backup
    if options.horizon is None:
        stage = build_stage(prices, ideal, options)
        # Values scale with the weight on the costs, which can change by many orders in a step.
        unit = stage.counted.max()
        values, valid = fixed_point(stage, start * unit, options.tolerance)
        here, lowest = row(stage), lowest_value(stage, values)
        own = values._replace(high=row(values.high), low=row(values.low))
        seen, steps = survey(here, values, own), rises(here, values, own)
        result, size = seen.result, rounded_size(seen, own, lowest)
        value = values.high - jnp.where(stage.episodic | (here.leak > 0), 0, lowest)
        value *= 1 / jnp.where(unit > 0, unit, 1)
    else:
        ahead = t + jnp.arange(1, options.horizon)
        value, dead, _ = finite.recurse(model, planner.ideal, planner.options, ahead)
        stage = build_stage(prices, ideal, options, dead)
        valid, here = ~is_hopeless(stage.dead, stage.pinned), row(stage)
        result, steps = backup(here, here.future(value)), at_slots(here.model, value)
        size = finite.rounded_size(value, result)

    faint = None
    if departure is not None and options.risk is None:
        change = departure * _LIFT
        faint = Faint(
            cost=row(_cost_change(ideal, model, change)) / options.temperature,
            future=here.scale * weighted(with_entries(here.model, change), steps),
            size=abs(change).sum(-1),
            lift=_LIFT,
        )
    # Both precisions tie as float32 does, so that they act alike.
    soft_rule, free_rule = rules(here, result, options.ties, size, SINGLE_UNIT, faint, stage)
    valid &= checks.passed & jnp.isfinite((value + start).sum())
    valid &= in_range(t, state, len(start), common_duration(agent=planner))
    return decide(key, result.optimal_weight, soft_rule, free_rule, valid), nan_unless(value, valid)


def _cost_change(ideal: Aims, model: Transitions, change: Array) -> Array:
    """`[S, A]`, what a small `change`, `[A, K]`, to each state's rows does to its stage cost."""
    chances = entries(model)
    direction = jnp.broadcast_to(change, chances.shape)
    return jax.jvp(lambda x: ideal.stage_cost(with_entries(model, x))[0], [chances], [direction])[1]
