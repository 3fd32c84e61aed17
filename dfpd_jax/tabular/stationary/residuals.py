"""The equation T(v) = v + g of a stationary design, as both of its solvers see it.

T(v) - v is not found by subtracting, which would leave the rounding error of v, to be magnified by
slow mixing. Adding a constant to v adds it to T(v), so each state backs up its successors' values
less its own. The values have twice the usual digits, which keeps those differences exact. A
residual is then as accurate as one step's terms, however large or small the values are.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.aliases import Flag, Numeric
from dfpd_jax.tabular.backup import Backup, backup, free_rule_of, greedy
from dfpd_jax.tabular.chains import Chain, chain_of, is_matrix_free
from dfpd_jax.tabular.prices import nearest_zero
from dfpd_jax.tabular.risk import Gamble
from dfpd_jax.tabular.softening import mix
from dfpd_jax.tabular.stages import Future, Stage
from dfpd_jax.tabular.transitions import Transitions, at_slots, entries, weighted, with_entries
from dfpd_jax.xla.operations import inverse
from dfpd_jax.xla.reductions import computed_once, row_min, row_sum

ROUNDING_ULPS = 8
SINGULAR_ULPS = 256

# With less discounting than this, the values' common part is found apart from their differences.
_LEAST_PLAIN_LEAK = 2.0**-10
_GOLDEN = (math.sqrt(5) - 1) / 2


class Values(NamedTuple):
    """Values `high + low`, `[S]`, and the gain g, which is 0 unless gamma is 1 or all but 1."""

    high: Array
    low: Array
    gain: Array

    def moved(
        self, stage: Stage, change: Array, common: Array | float, last: Array | bool = False
    ) -> Values:
        """The values after a `change`, and after taking `common` off every residual."""
        high, low = _added(self.high, self.low, computed_once(jnp.where(stage.pinned, 0, change)))
        gain = self.gain
        if not stage.episodic:
            shift, gained = self.shares(stage, common)
            (high, low), gain = _added(high, low, shift), gain + gained
        # A value that all but cancels is most likely 0, which no number of steps would reach.
        # If it is not, the next step mends it, so the `last` must leave it.
        kept = last | (abs(high) > jnp.finfo(high.dtype).eps ** 0.5 * abs(self.high))
        return Values(high * kept, low * kept, gain)

    @staticmethod
    def shares(stage: Stage, common: Array | float) -> tuple[Array, Array]:
        """A shift of the values `[S]` and a gain, which take `common` off every residual.

        Either would do, but a shift must leave the values enough digits for their differences.
        """
        plain = stage.leak >= jnp.finfo(stage.leak.dtype).eps
        shift = jnp.where(plain & ~stage.pinned, common / jnp.where(plain, stage.leak, 1), 0)
        return shift, jnp.where(plain, 0, common)


class Survey(NamedTuple):
    """How far some values are from the fixed point.

    Attributes:
        result: Their backup, less each state's own value.
        rule: `[S, A]`, its rule. It is 0 where a state rests.
        model: The model. With the rule it makes T's Jacobian, so a risk measure tilts them both.
        residual: `[S]`, T(v) - v - g.
        size: `[S]`, the size of the terms in that.
        floor: `[S]`, the residual that rounding may leave however small those are.
        blur: What the rounding of a risk measure adds to that.
    """

    result: Backup
    rule: Array
    model: Transitions
    residual: Array
    size: Array
    floor: Array
    blur: Numeric

    @property
    def noise(self) -> Array:
        """`[S]`, the residual that rounding may leave."""
        return ROUNDING_ULPS * jnp.finfo(self.size.dtype).eps * self.size + self.floor + self.blur

    def chain(self, stage: Stage) -> Chain:
        """T's Jacobian: gamma times the closed loop's moves, with none out of a pinned state."""
        return chain_of(self.model, jnp.where(stage.pinned[:, None], 0, self.rule * stage.scale))

    def beyond_noise(self, common: Array | float = 0) -> Array:
        """The residual less `common`. A slow chain would magnify mere rounding, so that is 0."""
        rest = self.residual - common
        return jnp.where(abs(rest) <= self.noise / 2, 0, rest)

    def common(self, stage: Stage) -> Array | float:
        """What every state's residual has in it, to be removed at one stroke."""
        if stage.episodic:
            return 0
        # A goal that is worth exactly 0 would take many steps to get back there from any shift.
        margin = jnp.where(self.size == 0, 0, self.noise / 4)
        low = jnp.where(stage.pinned, np.inf, self.residual + margin).min()
        high = jnp.where(stage.pinned, -np.inf, self.residual - margin).max()
        return jnp.where(stage.pinned.all(), 0, nearest_zero(low, high))

    def wanted(self, stage: Stage, tolerance: Numeric) -> Array:
        """`[S]`, the residual that a `tolerance` allows."""
        return (self.size + stage.step_size) * tolerance

    def excuses(self, stage: Stage, error: Array, tolerance: Numeric, moved: Numeric = 0) -> Array:
        """Whether a residual of `error` is small enough to stop at, after the values `moved`."""
        after = self._replace(size=jnp.maximum(self.size - 2 * moved, 0))
        allowed = jnp.maximum(after.wanted(stage, tolerance), after.noise)
        return (stage.pinned | (abs(error) <= allowed)).all()


def _added(high: Array, low: Array, term: Array) -> tuple[Array, Array]:
    """Knuth's sum of two floats and a third, as two floats."""
    total = high + term
    taken = total - high
    low += (high - (total - taken)) + (term - taken)
    high = total + low
    return high, low - (high - total)


def rises(stage: Stage, values: Values, own: Values) -> Array:
    """For each slot of the model, the value there less that of the row's `own` state."""
    high, low = (at_slots(stage.model, x) for x in values[:2])
    return (high - own.high[..., None, None]) + (low - own.low[..., None, None])


def _expected_rise(stage: Stage, values: Values, own: Values) -> tuple[Array, Array]:
    """`[S, A]`, gamma times the expectation of the `rises`, and of their size."""
    if not is_matrix_free(stage.model):
        steps = rises(stage, values, own)
        rise, spread = (stage.scale * weighted(stage.model, x) for x in (steps, abs(steps)))
        return rise, spread
    # As complex numbers, each pair takes one gather and one sum, and no table holds the rises.
    pairs = at_slots(stage.model, jax.lax.complex(values.high, values.low))
    pairs -= jax.lax.complex(own.high, own.low)[..., None, None]
    steps = (pairs.real + pairs.imag) * stage.model.probabilities
    both = row_sum(jax.lax.complex(steps, abs(steps)))
    return stage.scale * both.real, stage.scale * both.imag


def _rough_rise(stage: Stage, values: Values, own: Values) -> tuple[Array, Array]:
    rise = stage.future(values.high).alone - ((1 - stage.leak) * own.high)[..., None]
    return rise, jnp.zeros_like(rise)


def _on_average(
    stage: Stage, values: Values, own: Values, rough: Flag | None
) -> tuple[Backup, Array, Transitions, Array]:
    """The backup less the `own` values, the rule and model of its Jacobian, and the rises' size.

    That Jacobian is the closed loop, which takes no table of derivatives to write down.
    """
    ways = (functools.partial(way, stage, values, own) for way in (_rough_rise, _expected_rise))
    rise, spread = (
        _expected_rise(stage, values, own) if rough is None else jax.lax.cond(rough, *ways)
    )
    future = computed_once(rise - (stage.leak * (own.high + own.low))[..., None])
    result = backup(stage, Future.mean(future))
    free_rule = free_rule_of(result, lambda x, _: greedy(x))
    return result, mix(result.optimal_weight, result.soft_rule, free_rule), stage.model, spread


def _at_risk(
    stage: Stage, gamble: Gamble, values: Values, own: Values
) -> tuple[Backup, Array, Transitions, Array]:
    """The same under a risk measure, with the Jacobian taken from the backup."""
    leaked = (stage.leak * (own.high + own.low))[..., None]

    def total(later: Array) -> tuple[Array, Backup]:
        result = backup(stage, Future(*(computed_once(x - leaked) for x in gamble.futures(later))))
        return result.value.sum(), result

    later = jnp.broadcast_to(gamble.gamma * rises(stage, values, own), gamble.chances.shape)
    # Each state's value depends on its own slots alone, so one gradient holds all the rows.
    flows, result = jax.grad(total, has_aux=True)(later)
    rule = row_sum(flows)
    tilted = flows * inverse(jnp.where(rule == 0, 1, rule))[..., None]
    terms = abs(later) + result.optimal_weight[..., None, None] * abs(gamble.deviations)
    model = with_entries(stage.model, tilted * row_sum(entries(stage.model))[..., None])
    return result, rule, model, row_sum((tilted + gamble.chances) * terms)


def survey(
    stage: Stage,
    values: Values,
    own: Values | None = None,
    *,
    at_rest: bool = False,
    rough: Array | None = None,
    strict: bool = False,
) -> Survey:
    """Backs `values` up once. For one state's row of a stage, `own` is that state's value.

    With `at_rest`, a state that can rest and is worth 0 is taken to, which gives it a derivative.
    Where `rough` is true, the residual is quicker to find, and has the noise of the largest value.
    With `strict` its size leaves out rises that cancel, which is quicker and may never be met.
    """
    own = values if own is None else own
    if stage.gamble is None:
        result, rule, model, spread = _on_average(stage, values, own, rough)
    else:
        result, rule, model, spread = _at_risk(stage, stage.gamble, values, own)
    residual = jnp.where(stage.pinned, 0, result.value - values.gain)
    if stage.resting is not None:
        # A free cycle holds any value that it is given, so a positive one would be a fixed point.
        total = (own.high + residual) + own.low
        rests = stage.resting & ((total > 0) | (at_rest & (own.high == 0)))
        residual = jnp.where(rests, -(own.high + own.low), residual)
        rule = jnp.where(rests[..., None], 0, rule)

    counts = result.optimal_weight
    size = (1 - counts) * abs(row_min(result.free_costs)) if strict else row_sum(rule * spread)
    if (split := result.split) is not None:
        size += (1 - counts) * split.given_free * abs(row_min(split.model_costs))
        counts *= split.given_soft
    size += abs(result.value) + counts * abs(row_min(result.soft_costs))
    size += abs(values.gain) + stage.leak * abs(own.high)
    if stage.toll is not None:
        size += abs(stage.toll)
    limits = jnp.finfo(size.dtype)
    # A gain whose truth is 0 has no size to be judged by, and could shrink for ever.
    least = jnp.where(stage.step_size > 0, stage.step_size, np.inf).min()
    has_gain = (stage.leak < limits.eps) & (not stage.episodic)
    floor = jnp.where(has_gain & (least < np.inf), limits.eps**2 * least, 0)
    floor += 2 * limits.eps**2 * abs(own.high) + ROUNDING_ULPS * limits.tiny / limits.eps**0.5
    if rough is not None and stage.gamble is None:
        floor += rough * ROUNDING_ULPS * limits.eps * abs(values.high).max()
    blur = 0 if stage.gamble is None else 2 * stage.gamble.noise
    return Survey(result, rule, model, residual, *jax.lax.stop_gradient((size, floor)), blur)


def stride(stage: Stage, steps: Array, size: Array, best: Array) -> Array | int:
    """The share of a Newton step to take, given the residual's `size` and its `best` so far.

    Under a risk measure chance plays against the rule, and whole steps can go round in a circle.
    So steps that have stopped paying are cut short, each by another factor.
    """
    if stage.gamble is None:
        return 1
    return jnp.where(size < best / 2, 1, (steps.astype(size.dtype) * _GOLDEN % 1) ** 3)


def patience(stage: Stage, steps: int) -> int:
    """The number of steps to allow, where policy iteration gets `steps`."""
    return steps if stage.gamble is None else 16 * steps


def is_relative(stage: Stage) -> Array:
    """Whether Newton's matrix is singular, or nearly so, along a common shift of the values."""
    return (stage.leak < _LEAST_PLAIN_LEAK) & (not stage.episodic)


def shifts(dtype: DTypeLike) -> tuple[float, float]:
    """The first and the least discount with which to take a step for a rule that splits the chain.

    Such a step makes the parts' values drift apart by their difference in gain over the discount,
    until leaving the dearer part pays. While they drift the discount is halved. Below the least,
    it would be lost in the matrix.
    """
    eps = float(jnp.finfo(dtype).eps)
    return 4 * math.sqrt(eps), 64 * eps


def drifts(shift: Array, change: Array, residual: Array) -> Array:
    """Whether only the discount kept a step finite."""
    return shift * abs(change).max() > abs(residual).max() / 8
