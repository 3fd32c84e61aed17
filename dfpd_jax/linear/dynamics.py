"""A linear problem in motion: drawing its steps, measuring them, and their exact expectation."""

import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Flag, Index, Table
from dfpd_jax.core.checks import check_index, nan_unless
from dfpd_jax.core.records import record, static
from dfpd_jax.core.sampling import as_key, normal
from dfpd_jax.core.varying import at_time, in_time, tabulate
from dfpd_jax.linear.aims import Costs
from dfpd_jax.linear.arrays import as_state
from dfpd_jax.linear.ideals import Ideal
from dfpd_jax.linear.models import Model
from dfpd_jax.linear.plans import Plan, Rule
from dfpd_jax.linear.rounding import square_root
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.loop.sums import each_step, time_average
from dfpd_jax.xla.matrices import diagonal, outer, product, symmetric
from dfpd_jax.xla.operations import dot
from dfpd_jax.xla.widening import in_float64

type Measures = dict[str, Array]
# A state's mean `[N]` and covariance `[N, N]`.
type Moments = tuple[Array, Array]


def full_feedbacks(model: Model, rule: Rule) -> list[Array]:
    """The rule's two feedbacks, `[U, N]`, with zeros for the model's hidden states."""
    return [jnp.pad(x, ((0, 0), (0, model.hidden))) for x in (rule.feedback, rule.free_feedback)]


@record
class Instant:
    """A problem at one step. `N` counts the hidden states too.

    Attributes:
        model: The true model.
        noise_root: `[N, N]`, a square root of its noise.
        costs: The costs, with the state measured from `state_target`.
        state_target: `[N]`, which is 0 for the hidden states.
        action_target: `[U]`.
    """

    model: Model
    noise_root: Array
    costs: Costs
    state_target: Array
    action_target: Array

    def measures(self, state: Array, action: Array, next_state: Array) -> Measures:
        """The measures of one transition."""
        pair = jnp.concatenate([jnp.ones(1, state.dtype), state - self.state_target, action])
        stage_cost = self.costs.least + (dot(self.costs.model_error, pair) ** 2).sum() / 2
        action_cost = (dot(self.costs.rule_error, pair) ** 2).sum() / 2
        return {
            "cost": stage_cost + action_cost,
            "stage_cost": stage_cost,
            "action_cost": action_cost,
            "state_mean": next_state,
            "state_square": (next_state - self.state_target) ** 2,
            "action_mean": action,
            "action_square": (action - self.action_target) ** 2,
        }

    def advance(self, rule: Rule, mean: Array, covariance: Array) -> tuple[Moments, Measures]:
        """The next state's mean and covariance, and the step's expected measures."""
        model, weight = self.model, rule.weight
        law = rule.law(mean[: model.size.states])
        action, gap = weight * law.mean + (1 - weight) * law.free_action, law.mean - law.free_action
        own = weight * (law.covariance + (1 - weight) * outer(gap, gap))

        def varied(of_state: Array, of_action: Array) -> Array:
            """The covariance of `of_state @ x + of_action @ u`."""
            soft, free = (of_state + product(of_action, x) for x in full_feedbacks(model, rule))
            return (
                weight * product(soft, covariance, soft.T)
                + (1 - weight) * product(free, covariance, free.T)
                + product(of_action, own, of_action.T)
            )

        def raised(error: Array) -> Array:
            return (
                diagonal(varied(error[:, 1 : 1 + len(mean)], error[:, 1 + len(mean) :])).sum() / 2
            )

        following = symmetric(varied(model.A, model.B) + model.noise)
        stage_cost, action_cost = raised(self.costs.model_error), raised(self.costs.rule_error)
        inputs = jnp.eye(len(action), dtype=mean.dtype)
        spread = {
            "cost": stage_cost + action_cost,
            "stage_cost": stage_cost,
            "action_cost": action_cost,
            "state_square": diagonal(following),
            "action_square": diagonal(varied(jnp.zeros_like(model.B.T), inputs)),
        }
        next_mean = model.mean(mean, action)
        central = self.measures(mean, action, next_mean)
        measures = {name: x + spread.get(name, 0) for name, x in central.items()}
        return (next_mean, following), measures


@record
class World:
    """A problem that is checked and ready to run.

    Attributes:
        instant: The problem at each step, which may be varying.
        start: `[N]`, the first state's mean.
        start_covariance: `[N, N]`, or None if the first state is certain.
        valid: Whether the problem passed its checks.
        steps: The length of a run.
    """

    instant: Instant
    start: Array
    start_covariance: Array | None
    valid: Flag
    steps: int = static()

    def reset(self, key: Array) -> Array:
        """Draws a first state."""
        start = nan_unless(self.start, self.valid)
        if self.start_covariance is None:
            return start
        shock = normal(as_key(key), len(start), start.dtype)
        return start + dot(square_root(self.start_covariance), shock)

    def step(self, key: Array, t: Index, state: Table, action: Table) -> tuple[Array, bool]:
        """Draws the next state, which is NaN for invalid traced input. No episode ever ends."""
        check_index("t", t, self.steps)
        now, dtype = at_time(self.instant, t), self.start.dtype
        shock = dot(now.noise_root, normal(as_key(key), len(self.start), dtype))
        next_state = now.model.mean(*self._pair(state, action)) + shock
        return nan_unless(next_state, self.valid & in_time(t, self.steps)), False

    def measure(self, t: Index, state: Table, decision: Decision, next_state: Table) -> Measures:
        """One step's measures."""
        next_state = as_state("next_state", next_state, len(self.start))
        measures = at_time(self.instant, t).measures(
            *self._pair(state, decision.action), next_state
        )
        return nan_unless(measures, self.valid)

    def expectation(self, plan: Plan, *, per_step: bool) -> Measures:
        """The exact measures under a plan with a fixed pointer, at each step or on average."""
        return nan_unless(
            _expectation((self, plan), per_step=per_step), self.valid & plan.converged
        )

    def _pair(self, state: Table, action: Table) -> tuple[Array, Array]:
        inputs, dtype = self.instant.model.size.inputs, self.start.dtype
        return (
            as_state("state", state, len(self.start)).astype(dtype),
            as_state("action", action, inputs).astype(dtype),
        )


def _expectation(pair: tuple[World, Plan], *, per_step: bool) -> Measures:
    """A covariance squares the state's range, so float32 would lose its flat directions."""

    def carry_forward(pair: tuple[World, Plan]) -> Measures:
        world, plan = pair

        def step(moments: Moments, t: Array) -> tuple[Moments, Measures]:
            return at_time(world.instant, t).advance(plan.rule_at(t), *moments)

        mean = world.start.astype(jnp.result_type(world.start, plan.feedback))
        covariance = jnp.zeros((len(mean),) * 2, mean.dtype)
        if world.start_covariance is not None:
            covariance += world.start_covariance
        return (each_step if per_step else time_average)(step, (mean, covariance), world.steps)[1]

    return in_float64(carry_forward)(pair)


def build_instant(model: Model, ideal: Ideal) -> Instant:
    """Works out what the steps share, at every step if the model or the ideal varies."""

    def at(model: Model, ideal: Ideal) -> tuple[Array, Costs, Array, Array]:
        state_target, action_target = ideal.targets()
        origin = jnp.pad(state_target, (0, model.hidden))
        return square_root(model.noise), ideal.costs(model, origin), origin, action_target

    root, costs, origin, action_target = tabulate(at, model, ideal)
    return Instant(
        model=model, noise_root=root, costs=costs, state_target=origin, action_target=action_target
    )
