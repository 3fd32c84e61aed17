"""The backup over nodes: the thesis's section 3.1.

A node's model is the learner's prediction from its counts, and a step moves the state and adds one
count. What is forbidden does not depend on the counts. So a node takes its state's row of the
prior's stage, and only the stage cost and the future are its own.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Index
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import record
from dfpd_jax.core.varying import at_time
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.backup import Backup, backup
from dfpd_jax.tabular.dual.nodes import Nodes
from dfpd_jax.tabular.prices import cooled, price
from dfpd_jax.tabular.stages import Future, Stage, build_stage
from dfpd_jax.tabular.tables import normalise
from dfpd_jax.tabular.transitions import Transitions, entries, with_entries
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.operations import log_or_zero, pick, take
from dfpd_jax.xla.reductions import row_sum
from dfpd_jax.xla.tracing import differentiated_as


@record
class Learning:
    """A design over a learner's counts.

    Attributes:
        prior: The prior's counts, in the form of a model.
        evidence: `[S, A, K]`, the counts beyond them at the start.
        forgetting: `[S, A]`, or None if nothing is forgotten.
        ideal: The aims.
        options: How to design.
    """

    prior: Transitions
    evidence: Array
    forgetting: Array | None
    ideal: Aims
    options: Options


@record
class Instant:
    """What the nodes of one step share. An array's first axis, if any, is the state.

    Attributes:
        stage: The stage of the prior's model.
        counts: `[S, A, K]`, the counts of a node that has seen nothing.
        forgetting: `[S, A]`, or None.
        outcome_cost: `[S, A, K]`, the loss of each outcome, less the ideal model's logarithm.
        action_cost: `[S, A]`, the rest of the stage cost but for the entropy, in the stage's form.
        entropic: 1 over the temperature if the model's entropy counts, and otherwise None.
        gamma: The discount.
    """

    stage: Stage
    counts: Array
    forgetting: Array | None
    outcome_cost: Array
    action_cost: Array
    entropic: Array | None
    gamma: Array


def instant_at(learning: Learning, t: Index, dead_next: Array) -> Instant:
    """Step `t`, given the dead states of the step after it."""
    ideal, options = at_time((learning.ideal, learning.options), t)
    prior, evidence, temperature = entries(learning.prior), learning.evidence, options.temperature
    model = with_entries(learning.prior, normalise(prior))
    prices, terms = price(model, ideal, temperature, options.gamma), list(ideal.cost_terms(model))
    # What the prior's costs have in common, those of the other nodes need not.
    prices = dataclasses.replace(prices, cost=prices.cost + prices.common, common=0 * prices.common)
    stage = build_stage(prices, ideal, options, dead_next)
    by_outcome = sum((x for x in terms if x.ndim == 3), jnp.zeros_like(prior))
    by_action = sum((x for x in terms if x.ndim == 2), jnp.zeros_like(prices.cost))
    if ideal.model is not None:
        by_outcome -= log_or_zero(entries(model))
    if learning.forgetting is not None:
        evidence *= jnp.where(t > 0, learning.forgetting ** jnp.maximum(t, 1), 1)[..., None]
    action_cost = cooled(by_action, temperature) + prices.surcharge
    return Instant(
        stage=stage,
        counts=prior + evidence,
        forgetting=learning.forgetting,
        outcome_cost=cooled(by_outcome, temperature),
        action_cost=jnp.where(stage.cost == np.inf, np.inf, action_cost),
        entropic=None if ideal.model is None else cooled(jnp.ones_like(temperature), temperature),
        gamma=options.gamma,
    )


def node_backup(instant: Instant, state: Array, seen: Array, later: Array) -> tuple[Stage, Backup]:
    """One node's stage and backup, from what it has `seen` and its children's values, `[A, K]`."""
    here = jax.tree.map(lambda table: pick(table, state) if table.ndim else table, instant)
    gathered = seen.astype(later.dtype)
    if here.forgetting is not None:
        gathered = 0 * gathered
        for age in reversed(range(31)):
            gathered = here.forgetting[:, None] * (gathered + (seen >> age & 1).astype(later.dtype))
    chances = normalise(jnp.where(here.counts > 0, here.counts + gathered, 0))
    costs = here.outcome_cost
    if here.entropic is not None:
        costs += here.entropic * log_or_zero(chances)
    stage = dataclasses.replace(here.stage, cost=here.action_cost + row_sum(chances * costs))
    return stage, backup(stage, Future.mean(here.gamma * row_sum(chances * later)))


def recurse(learning: Learning, nodes: Nodes, horizon: int) -> tuple[Array, Array]:
    """Backs up all the nodes, last first.

    Returns:
        Their values, in units of the temperature, and the dead states before each step and after
        the last, `[T + 1, S]`.
    """
    ideal, options = learning.ideal, learning.options
    states, (_, block, actions, slots) = len(learning.evidence), nodes.children.shape
    terminal = ideal.terminal(states)
    final = (
        jnp.zeros(states, learning.evidence.dtype) if ideal.final_loss is None else ideal.final_loss
    )
    last = jnp.isposinf(final) & ~terminal

    def earlier(dead: Array, t: Array) -> tuple[Array, Array]:
        return (dead := instant_at(learning, t, dead).stage.dead), dead

    _, dead = jax.lax.scan(earlier, last, jnp.arange(horizon), reverse=True)
    dead = jnp.concatenate([dead, last[None]])

    def value(instant: Instant, state: Array, seen: Array, later: Array) -> Array:
        return node_backup(instant, state, seen, later)[1].value

    one: Callable[..., Array] = differentiated_as(batched_well(value, actions * slots), value)

    @jax.checkpoint
    def back_up(t: Array, states: Array, seen: Array, later: Array) -> Array:
        instant = instant_at(learning, t, dead[t + 1])
        return jax.vmap(one, (None, 0, 0, 0))(instant, states, seen, later)

    def step(values: Array, numbered: tuple[Array, Nodes]) -> tuple[Array, None]:
        number, now = numbered
        new = back_up(now.times, now.states, now.seen, take(values, now.children))
        return jax.lax.dynamic_update_slice(values, new, (states + number * block,)), None

    ends = cooled(jnp.where(last | terminal, 0, final), options.temperature)
    values = jnp.pad(ends, (0, nodes.states.size))
    values, _ = jax.lax.scan(step, values, (jnp.arange(len(nodes.times)), nodes), reverse=True)
    return values, dead
