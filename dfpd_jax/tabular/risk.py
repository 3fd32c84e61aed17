"""A backup with a user's own attitude to risk.

The backup averages over what chance decides: the next state, and the fixed pointer. A risk measure
rho(chances, costs) takes the place of each such mean. Adding a constant to the costs must add it
to the result. So with a stage cost c = rho(m, costs) and the deviations d = costs - c,

    rho(m, costs + gamma v) = c + rho(m, d + gamma v),

and all that the solvers do with c, and with constants common to all values, still holds.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dfpd_jax.core.checks import Checks
from dfpd_jax.core.options import Options, Risk
from dfpd_jax.core.records import record
from dfpd_jax.core.varying import step_shape
from dfpd_jax.tabular.softening import Odds
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.transitions import Transitions, entries
from dfpd_jax.xla.closures import Closure, closure
from dfpd_jax.xla.reductions import computed_once, row_sum


@record
class Measure:
    """A risk measure, traced for a row of a model and for the two cases of a pointer."""

    of_row: Closure
    of_pair: Closure

    def __call__(self, chances: Array, costs: Array) -> Array:
        """`[...]`, the measure of each row of `[..., K]`."""
        one = self.of_pair if chances.shape[-1] == 2 else self.of_row
        return jnp.vectorize(one.__call__, signature="(k),(k)->()")(chances, costs)


def with_measure(options: Options, model: Transitions, dtype: DTypeLike) -> Options:
    """The options with their `risk`, if any, traced for the rows of `model`."""
    if (risk := options.risk) is None:
        return options
    options.check_options(Checks())
    model_size("model", model)

    def one_number(chances: Array, costs: Array) -> Array:
        result = jnp.asarray(risk(chances, costs), dtype)
        if result.shape:
            raise ValueError(f"risk must return one number, but returned the shape {result.shape}.")
        return result

    rows = (jax.ShapeDtypeStruct((n,), dtype) for n in (step_shape(entries(model))[-1], 2))
    of_row, of_pair = (closure(one_number, x, x) for x in rows)
    return dataclasses.replace(options, risk=Measure(of_row=of_row, of_pair=of_pair))


def check_risk(checks: Checks, options: Options, dtype: DTypeLike) -> None:
    """Tries a risk measure on a few pairs of outcomes, for what the solvers assume of it."""
    if (risk := options.risk) is None:
        return

    def of(chances: list[float], costs: list[float]) -> Array:
        return jax.lax.stop_gradient(risk(jnp.array(chances, dtype), jnp.array(costs, dtype)))

    uneven = of([0.25, 0.75], [0, 0.125])
    errors = {
        "give 0 if all costs are 0": of([0.25, 0.75], [0, 0]),
        "rise by 1 if all costs do": of([0.25, 0.75], [1, 1.125]) - uneven - 1,
        "ignore an outcome whose chance is 0": abs(of([1, 0], [0, 0.125]))
        + abs(of([1, 0], [0, -0.125])),
    }
    checks.require(
        lambda x: abs(x) < 1e-3,
        lambda index: f"risk(chances, costs) must {list(errors)[index[0]]}, but does not.",
        jnp.stack(list(errors.values())),
    )


@record
class Gamble:
    """What chance decides at one step, in units of the temperature.

    Attributes:
        measure: rho.
        chances: `[S, A, K]`, the model's rows. An empty one is certain of its first slot.
        deviations: `[S, A, K]`, each outcome's cost less the action's stage cost.
        gamma: The discount.
        common: The part of the stage cost that all states and actions share.
        noise: The rounding error of rho where the costs are tiny. A plain logarithm of a sum has
            one, however small its result.
    """

    measure: Risk
    chances: Array
    deviations: Array
    gamma: Array | float
    common: Array
    noise: Array

    @property
    def size(self) -> Array:
        """`[S, A]`, the size of the deviations."""
        return jax.lax.stop_gradient(row_sum(self.chances * abs(self.deviations)))

    def futures(self, later: Array) -> tuple[Array, Array]:
        """`[S, A]`, the future alone and beside the stage cost, given gamma v in each slot."""
        later = jnp.broadcast_to(later, self.chances.shape)
        alone, with_cost = (self.measure(self.chances, x) for x in (later, later + self.deviations))
        return computed_once(alone), with_cost

    def on_pointer(self, odds: Odds, soft_value: Array, free_value: Array) -> Array:
        """The value of the fixed pointer, less the mean of the `common` cost."""
        cases = soft_value + odds.off * self.common, free_value - odds.on * self.common
        return self.measure(jnp.stack([odds.on, odds.off], -1), jnp.stack(cases, -1))


def gamble_on(
    measure: Risk, rows: Array, costs: Array, gamma: Array | float
) -> tuple[Gamble, Array]:
    """The gamble on a model's `rows` and their `costs`, `[S, A, K]`, and the stage cost."""
    sums = row_sum(rows)[..., None]
    first = np.eye(1, rows.shape[-1], dtype=rows.dtype)[None]
    chances = jnp.where(sums == 0, first, rows * (1 / (sums + (sums == 0))))
    least = costs.min(-1, where=chances > 0, initial=np.inf)
    most = costs.max(-1, where=chances > 0, initial=-np.inf)
    # A cost that is certain stays exact, since one of 0 lets an episode rest.
    cost = jnp.where(least == most, least, least + measure(chances, costs - least[..., None]))
    off = jnp.full(2, 0.5 + 2 * jnp.finfo(rows.dtype).eps, rows.dtype)
    gamble = Gamble(
        measure=measure,
        chances=chances,
        deviations=costs - cost[..., None],
        gamma=gamma,
        common=jnp.zeros((), rows.dtype),
        noise=jax.lax.stop_gradient(abs(measure(off, 0 * off))),
    )
    return gamble, cost
