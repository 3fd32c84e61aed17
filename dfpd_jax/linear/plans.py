"""Linear rules that are fixed in advance, as agents."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import check_index, nan_unless, raise_unless
from dfpd_jax.core.records import record, static
from dfpd_jax.core.sampling import as_key, derive, normal, uniform
from dfpd_jax.core.varying import Varying, at_time, in_time
from dfpd_jax.linear.arrays import Size, as_state
from dfpd_jax.linear.backup import Backup
from dfpd_jax.linear.frames import Frame
from dfpd_jax.linear.rounding import square_root
from dfpd_jax.loop.protocols import Decision
from dfpd_jax.loop.scores import free_of_nan
from dfpd_jax.xla.choices import drawn
from dfpd_jax.xla.matrices import product
from dfpd_jax.xla.operations import dot


@record
class Quadratic:
    """The function `level + slope @ d + d @ curvature @ d / 2` of `d = x - origin`.

    Attributes:
        curvature: `[X, X]`.
        slope: `[X]`.
        level: The value at the origin.
        origin: `[X]`.
    """

    curvature: Array
    slope: Array
    level: Array
    origin: Array

    @classmethod
    def of(cls, form: Array, frame: Frame, origin: Array) -> Quadratic:
        """The function `z @ form @ z / 2` of the frame's coordinates z."""
        form = frame.unframed(form)
        return cls(curvature=form[1:, 1:], slope=form[1:, 0], level=form[0, 0] / 2, origin=origin)

    def __call__(self, state: Table) -> Array:
        """The value in one `state`, `[X]`, after any leading axes of the fields."""
        state = as_state("state", state, self.origin.shape[-1])
        distance = jnp.broadcast_to(state, self.origin.shape) - self.origin
        bent = (self.curvature * distance[..., None, :]).sum(-1)
        return self.level + ((self.slope + bent / 2) * distance).sum(-1)


@record
class Law:
    """The distribution of one action: Gaussian under pointer 1, and certain under pointer 0.

    Attributes:
        weight: The probability of pointer 1.
        mean: `[U]`, under pointer 1.
        covariance: `[U, U]`, under pointer 1.
        free_action: `[U]`, the action under pointer 0.
    """

    weight: Array
    mean: Array
    covariance: Array
    free_action: Array


@record
class Rule:
    """A rule at one step, or with a first axis for time.

    Attributes:
        feedback: `[U, X]`. Under pointer 1 the mean action is `feedback @ x + offset`.
        offset: `[U]`.
        covariance: `[U, U]`, the action's covariance under pointer 1.
        free_feedback: `[U, X]`. Under pointer 0 the action is `free_feedback @ x + free_offset`.
        free_offset: `[U]`.
        weight: The ideal probability of pointer 1.
        excess: For the approximate pointer, the value under pointer 1 minus that under pointer 0,
            which lowers the logit of the weight. None for the fixed pointer.
    """

    feedback: Array
    offset: Array
    covariance: Array
    free_feedback: Array
    free_offset: Array
    weight: Array
    excess: Quadratic | None

    def optimal_weight(self, state: Table) -> Array:
        """The probability of pointer 1 in one `state`, `[X]`."""
        if self.excess is None:
            return self.weight
        # The cap keeps weight 1, and its derivative, finite far from the target.
        cap = -np.log(jnp.finfo(self.weight.dtype).tiny) / 3
        excess = self.excess(state)
        kept = self.weight * jnp.exp(-jnp.clip(excess, -cap, cap))
        return kept / (kept + (1 - self.weight))

    def law(self, state: Array) -> Law:
        """The distribution of the action in one `state`, for a rule without a time axis."""
        return Law(
            weight=self.optimal_weight(state),
            mean=dot(self.feedback, state) + self.offset,
            covariance=self.covariance,
            free_action=dot(self.free_feedback, state) + self.free_offset,
        )

    def decide(self, key: Array, state: Array, valid: Flag) -> Decision:
        """Draws a pointer and an action."""
        law = self.law(state)
        valid = free_of_nan(law) & valid
        law, dtype = nan_unless(law, valid), law.mean.dtype
        chances = jnp.stack([1 - law.weight, law.weight])
        counts = drawn(uniform(derive(key, 1), dtype) < law.weight, chances)
        soft = law.mean + dot(square_root(law.covariance), normal(key, len(law.mean), dtype))
        pointer = jnp.where(valid, counts.astype(jnp.int32), -1)
        return Decision(
            action=jnp.where(counts, soft, law.free_action),
            rule=law,
            info={"pointer": pointer, "optimal_weight": law.weight},
            converged=valid,
        )


def rule_of(result: Backup, weight: Array, frame: Frame, origin: Array, pointer: str) -> Rule:
    """The rule that a backup found."""
    soft, free = (product(x, frame.into) for x in (result.soft_rule, result.free_rule))
    return Rule(
        feedback=soft[:, 1:],
        offset=soft[:, 0] - dot(soft[:, 1:], origin),
        covariance=result.covariance,
        free_feedback=free[:, 1:],
        free_offset=free[:, 0] - dot(free[:, 1:], origin),
        weight=weight,
        excess=None if pointer == "fixed" else Quadratic.of(result.excess, frame, origin),
    )


@record
class Plan(Rule):
    """An optimal design, which is also an agent. It has the fields of a `Rule`, and these.

    With a finite horizon, every array has a first axis for time.

    Attributes:
        value: -ln n before each step under the fixed pointer, as a function of the state. A
            stationary value is absolute if `gamma < 1`, and otherwise 0 at the state's target.
        gain: A stationary plan's cost per step: `backup(value) = value + gain`. It is None for a
            finite horizon.
        converged: False, with every number NaN, if traced input was invalid or the solver failed.
        horizon: `T`, or None.
    """

    value: Quadratic | None
    gain: Array | None
    converged: Array
    horizon: int | None = static()

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The mean action under each pointer, at the first step."""
        states, inputs = size = self.size
        length = "stationary" if self.horizon is None else f"horizon {self.horizon:,}, at step 0"
        yield f"Linear plan: {size}, {length}"
        step = () if self.horizon is None else (0,)
        known = {
            "weight": display.number(display.corner(self.weight, *step)),
            "pointer": "fixed" if self.excess is None else "approximate",
        }
        if self.gain is not None:
            known["gain"] = display.number(self.gain)
        yield from display.facts(known)
        rows = [f"input {i}" for i in range(inputs)]
        columns = ["offset", *(f"state {i}" for i in range(states))]
        for prefix in ("", "free_"):
            parts = getattr(self, f"{prefix}offset"), getattr(self, f"{prefix}feedback")
            values = np.column_stack([display.corner(x, *step) for x in parts])
            yield from display.matrix(f"{prefix}feedback", rows, columns, values)

    @property
    def size(self) -> Size:
        """The numbers of states and inputs."""
        if self.converged.ndim:
            raise ValueError("This is a batch of plans. Use it inside jax.vmap, one at a time.")
        return Size(self.feedback.shape[-1], self.feedback.shape[-2])

    def rule_at(self, t: Index) -> Rule:
        """The rule of step `t`."""
        rule = Rule(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Rule)})
        if self.horizon is None:
            return rule
        check_index("t", t, self.horizon)
        now = at_time(jax.tree.map(lambda x: Varying(values=x), rule), t)
        return nan_unless(now, in_time(t, self.horizon))

    def init(self) -> None:
        """A plan remembers nothing."""

    def act(self, key: Array, memory: None, t: Index, state: Table) -> tuple[Decision, None]:
        """Draws the action, `[U]`, for step `t` in a `state`, `[X]`.

        `decision.info` holds the pointer and its weight.
        """
        state = as_state("state", state, self.size.states)
        return _decide(self.rule_at(t), as_key(key), state, self.converged), memory

    def update(
        self, memory: None, state: Table, action: Table, next_state: Table, done: Flag
    ) -> None:
        """A plan learns nothing."""


_decide = jax.jit(Rule.decide)


def plan_of_feedback(feedback: Array) -> Plan:
    """A plan that always takes the action `feedback @ x`. Its value is unknown."""
    offset = jnp.zeros(len(feedback), feedback.dtype)
    return Plan(
        feedback=feedback,
        offset=offset,
        covariance=jnp.eye(len(feedback), dtype=feedback.dtype),
        free_feedback=feedback,
        free_offset=offset,
        weight=jnp.zeros((), feedback.dtype),
        excess=None,
        value=None,
        gain=None,
        converged=jnp.isfinite(feedback).all(),
        horizon=None,
    )


def require_sound(plan: Plan) -> None:
    """Refuses a concrete plan whose design failed."""
    raise_unless(plan.converged & free_of_nan(plan), "The plan holds NaN, since its design failed.")
