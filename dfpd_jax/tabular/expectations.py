"""The exact measures of a plan, in each of the forms that a score can take."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Index, PyTree
from dfpd_jax.core.checks import nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.varying import at_time
from dfpd_jax.tabular.dynamics import Loop, World, empty_rows
from dfpd_jax.tabular.long_run import averages
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.tabular.transitions import expect
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.operations import SMALL
from dfpd_jax.xla.tracing import differentiated_as
from dfpd_jax.xla.widening import in_float64


def expected(world: World, plan: Plan, form: str | None) -> dict[str, Array]:
    """A plan's means over a run, at each "step", for one "episode", or in the "long run".

    The work is in float64. Each step rounds the state's distribution, and a chain that mixes slowly
    keeps those errors.
    """
    states, actions = plan.size
    function: Callable[..., dict[str, Array]] = functools.partial(_measures, form)
    if states <= SMALL:
        function = differentiated_as(batched_well(function, states * actions * states), function)
    return in_float64(function)(
        dataclasses.replace(world, cumulative=None, losses=(None, None)), plan
    )


def _measures(form: str | None, world: World, plan: Plan) -> dict[str, Array]:
    # A row that sums to 1 in float32 would leak probability here.
    world = dataclasses.replace(world, model=normalise(world.model), start=normalise(world.start))
    varies = plan.horizon is not None
    if form == "long run":
        means = averages(world, plan.rule)
    elif form == "episode":
        means = _of_episode(world, world.loops(plan.rule_at, varies=varies))
    else:
        means = world.expectation(plan.rule_at, varies=varies, per_step=form == "step")
    return nan_unless(means, plan.converged)


def _of_episode(world: World, loop_at: Callable[[Index], Loop]) -> dict[str, Array]:
    """The means of an episode's measures, where `loop_at(t)` is the closed loop at step `t`.

    A forward pass carries the distribution of the episodes that have not ended. A step's part in a
    share is 1 over its episode's length, whose mean is found first, by a backward pass.
    """
    start, times = world.start, jnp.arange(world.steps, dtype=jnp.int32)
    require_memory(
        world.steps * start.nbytes,
        f"Following {len(start):,} states through an episode of {world.steps:,} steps",
        "Allow fewer steps, or sample it with dfpd.evaluate and take no gradient.",
    )

    def ends(t: Array) -> Array:
        return world.terminal | (t == world.steps - 1)

    def before(t: Array, part: Array) -> Array:
        """`[S, A]`, the mean of the `part`, `[S]`, that goes with the state reached."""
        model = at_time(world.model, t)
        return jnp.where(empty_rows(model), part[:, None], expect(model, part))

    def back(later: Array, t: Array) -> tuple[Array, Array]:
        part = jnp.where(ends(t), 1 / (t + 1).astype(start.dtype), later)
        return (loop_at(t).rule * before(t, part)).sum(-1), part

    def terms(here: Array, t: Array, part: Array) -> tuple[Array, PyTree]:
        loop = loop_at(t)
        occupancy, arrivals, *costs = loop.terms(here, loop.arrivals(here))
        ended = jnp.where(ends(t), arrivals, 0)
        shares = occupancy * before(t, part), arrivals * part
        return arrivals - ended, (here.sum(), ended, *shares, *costs)

    def forth(carry: tuple[Array, PyTree], now: tuple[Array, Array]) -> tuple[PyTree, None]:
        here, totals = carry
        here, more = terms(here, *now)
        return (here, jax.tree.map(jnp.add, totals, more)), None

    _, parts = jax.lax.scan(back, jnp.zeros_like(start), times, reverse=True)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(terms, start, times[0], start)[1])
    (_, (length, ended, *totals)), _ = jax.lax.scan(forth, (start, zeros), (times, parts))
    own = {"length": length, "ending_share": ended}
    if world.final_loss is not None:
        late, barred = jnp.where(world.terminal, 0, ended), world.final_loss == np.inf
        finite = (late * jnp.where(barred, 0, world.final_loss)).sum()
        own["final_cost"] = finite + jnp.where((barred & (late > 0)).any(), np.inf, 0)
    return world.measures(*totals) | nan_unless(own, world.valid)
