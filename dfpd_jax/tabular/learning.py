"""Bayesian learning of a transition table, with forgetting toward the prior.

Each row has a Dirichlet posterior with counts nu. After a transition, its count grows by 1 and then
every count moves to `forgetting * nu + (1 - forgetting) * prior`. The model is the posterior mean.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Flag, Index, Table
from dfpd_jax.core.checks import Checks, check_constant, check_index, check_shape, nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.precision import complement, floored, remainder, require_held
from dfpd_jax.core.records import as_numbers, cast, detached, indices, record, static
from dfpd_jax.core.sampling import as_key, log_gamma
from dfpd_jax.core.varying import at_time
from dfpd_jax.loop.mixing import log_chance
from dfpd_jax.tabular.groups import as_groups, check_shared, leaders_of, led
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.information import information_gain
from dfpd_jax.tabular.naming import listed_names
from dfpd_jax.tabular.ordering import Names, by_labels, names_of, require_order
from dfpd_jax.tabular.sparse import SLOT_AXES, as_successors, possible_slots
from dfpd_jax.tabular.tables import check_model_shape, check_successors, model_size, normalise
from dfpd_jax.tabular.transitions import SparseModel, Transitions, first_slots, merged
from dfpd_jax.xla.operations import one_hot, pick
from dfpd_jax.xla.reductions import computed_once, row_sum
from dfpd_jax.xla.tracing import float_dtype

# The prior, the evidence, the model and a table of work.
_TABLES_HELD = 4
# Evidence below this share of its row's prior breaks no tie, in either precision.
_FORGOTTEN = 2.0**-50
# Above this factor, forgetting takes off so little that a product would round it.
_LONG_MEMORY = 0.99
# Over so few steps from the prior, rounding has no time to build up.
_PLAIN_STEPS = 1024


@record
class Belief:
    """What a Dirichlet learner knows.

    Attributes:
        prior: `[S, A, S]`, the counts that forgetting returns to.
        evidence: `[S, A, S]`, the counts beyond the prior. Kept apart, they fade to exactly 0, so
            rows that have been forgotten tie exactly.
        step: The number of transitions seen.
        successors: `[S, A, K]` if the possible transitions are listed, and otherwise None. The
            counts then have that shape too.
        lost: In float32, what rounding has dropped from `evidence`, which would otherwise stop
            growing at 2**24. None in float64.
        leaders: `[S, A]`, for each row the first of its group, as `state * A + action`, or None.
    """

    prior: Array
    evidence: Array
    step: Array
    successors: Array | None = indices(default=None)
    lost: Array | None = None
    leaders: Array | None = indices(default=None)

    @property
    def counts(self) -> Array:
        """`[S, A, S]`, the parameters of the posterior."""
        return self.prior + self.evidence

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of states, actions and next states."""
        return *self.prior.shape[:2], len(self.prior)

    def table(self, numbers: Array) -> Transitions:
        """`numbers`, in the shape of the counts, as a dense or a sparse table."""
        return _table(self.successors, numbers)


@record
class Dirichlet:
    """A learner of transition tables. Build it with `dirichlet`, which describes the fields."""

    prior: Table
    forgetting: Table
    counts: Table
    successors: Array | None = indices()
    groups: Table = indices(default=None)
    remainder: Table = None
    state_names: tuple[str, ...] | None = static(default=None)
    action_names: tuple[str, ...] | None = static(default=None)

    @property
    def size(self) -> tuple[int, int] | None:
        """The numbers of states and actions, or None if the learner has no table to show them."""
        if self.successors is not None:
            return self.successors.shape[0], self.successors.shape[1]
        if np.ndim(self.prior):
            return model_size("prior", self.prior)
        if self.counts is not None:
            return model_size("counts", self.counts)
        return None if self.groups is None else (len(self.groups), len(self.groups[0]))

    def check(self, checks: Checks, size: tuple[int, int] | None) -> None:
        """Checks the values, and the shapes against `size` = (S, A) if that is known."""
        check_constant("prior", self.prior)
        check_constant("counts", self.counts)
        if size is not None:
            check_shape(
                "forgetting", self.forgetting, (), size, meaning="a scalar or [state, action]"
            )
            check_shape("groups", self.groups, size, meaning="[state, action]")
            if self.successors is not None:
                slots = (*size, self.successors.shape[-1])
                check_shape("successors", self.successors, slots, meaning=SLOT_AXES)
                check_successors(checks, "successors", self.successors)
                check_shape("prior", self.prior, (), slots, meaning=f"a scalar or {SLOT_AXES}")
                check_shape("counts", self.counts, slots, meaning=SLOT_AXES)
            else:
                if np.ndim(self.prior):
                    check_model_shape("prior", self.prior, size)
                if self.counts is not None:
                    check_model_shape("counts", self.counts, size)
        checks.unit("forgetting", self.forgetting)
        checks.non_negative("counts", self.counts)
        (checks.non_negative if np.ndim(self.prior) else checks.positive)("prior", self.prior)
        if self.counts is not None:
            checks.require(
                lambda counts, prior: (counts == 0) | (prior > 0),
                lambda index: (
                    f"counts{list(index)} is not 0, but a zero in the prior rules it out."
                ),
                self.counts,
                self.prior,
            )

    def init(self, ideal: Ideal | None = None) -> Belief:
        """The belief before any data. A scalar prior takes its shape and its zeros from `ideal`."""
        if not isinstance(ideal, Ideal | None):
            raise ValueError("A Dirichlet learner needs an ideal from dfpd.ideal().")
        size = (None if ideal is None else ideal.size) or self.size
        if size is None:
            raise ValueError(
                "A scalar prior needs the numbers of states and actions. Give an ideal with a "
                "model, a rule or a loss, or make the prior an array [state, action, next_state]."
            )
        require_order("the ideal", names_of(ideal), names_of(self), "Use ideal.in_order().")
        checks = Checks(traced=True)
        self.check(checks, size)
        learner = cast(self, float_dtype((self, ideal)))
        successors, scalar = self.successors, not np.ndim(self.prior)
        wanted = None if ideal is None else ideal.model
        if (
            scalar
            and successors is None
            and self.counts is None
            and isinstance(wanted, SparseModel)
        ):
            successors, _ = possible_slots(wanted)
        shape = (*size, size[0]) if successors is None else successors.shape
        require_memory(
            _TABLES_HELD * math.prod(shape) * learner.prior.dtype.itemsize,
            f"Learning a table of shape {shape}",
            "List the possible transitions, with dirichlet(successors=...).",
        )
        prior = jnp.broadcast_to(learner.prior, shape)
        if scalar and ideal is not None:
            # A row with nothing allowed is covered whole, which is what marks it as forbidden.
            allowed = ideal.allowed_transitions(_table(successors, prior))
            prior = jnp.where(allowed | ~allowed.any(-1, keepdims=True), prior, 0)
        counts = learner.counts
        if successors is not None:
            prior = prior * first_slots(successors) if scalar else merged(successors, prior)
            counts = None if counts is None else merged(successors, counts)
        leaders = None
        if self.groups is not None:
            leaders = leaders_of(self.groups)
            shared = {"prior": prior, "counts": counts, "forgetting": learner.forgetting}
            check_shared(checks, leaders, **shared)
        evidence = nan_unless(
            jnp.zeros_like(prior) if counts is None else counts - prior, checks.passed
        )
        lost = None if evidence.dtype == jnp.float64 else jnp.zeros_like(evidence)
        return Belief(
            prior=prior,
            evidence=evidence,
            step=jnp.int32(0),
            successors=successors,
            lost=lost,
            leaders=leaders,
        )

    def update(self, belief: Belief, state: Index, action: Index, next_state: Index) -> Belief:
        """Counts one transition, and then forgets."""
        _check_transition(belief, state, action, next_state)
        return _update(self, belief, state, action, next_state)

    def with_forgetting(self, forgetting: Table) -> Dirichlet:
        """The same learner with another forgetting factor, a scalar or `[S, A]`."""
        return dataclasses.replace(self, forgetting=forgetting, remainder=remainder(forgetting))

    def model(self, belief: Belief) -> Transitions:
        """The posterior mean: `[S, A, S]`, or sparse if the possible transitions are listed."""
        return belief.table(_mean(belief))

    def departure(self, belief: Belief, state: Index) -> Array | None:
        """`[A, K]`, one state's model less the prior's, with the digits that subtracting loses."""
        return _departure(belief, state) if type(self).model is Dirichlet.model else None

    def information_gain(self, belief: Belief) -> Array:
        """`[S, A]`, in nats, what each action's outcome is expected to tell."""
        return information_gain(belief.counts)

    def sample(self, key: Array, belief: Belief) -> Transitions:
        """A model drawn from the posterior: `[S, A, S]`, or sparse as the mean is."""
        return _sample(as_key(key), belief)

    def log_predictive(
        self, belief: Belief, state: Index, action: Index, next_state: Index
    ) -> Array:
        """`[]`, the log probability that the belief gives to a transition, before it is counted."""
        _check_transition(belief, state, action, next_state)
        row = normalise(pick(pick(belief.counts, state), action))
        slot = _slot(belief, state, action, next_state)
        chance = jnp.where(slot < len(row), pick(row, slot), 0)
        return log_chance(nan_unless(chance, _in_range(belief, state, action, next_state)))


@jax.jit
def _mean(belief: Belief) -> Array:
    return normalise(belief.counts)


@jax.jit
def _sample(key: Array, belief: Belief) -> Transitions:
    counts = belief.counts
    logs = log_gamma(key, jnp.where(counts == 0, 1, counts))
    logs = logs if belief.leaders is None else led(belief.leaders, logs)
    return belief.table(jax.nn.softmax(logs, where=counts != 0))


@jax.jit
def _departure(belief: Belief, state: Array) -> Array:
    prior, evidence = pick(belief.prior, state), pick(belief.evidence, state)
    mass = row_sum(prior)[..., None]
    evidence = jnp.where((abs(evidence) < _FORGOTTEN * mass) | (mass == 0), 0, evidence)
    gathered, mass = row_sum(evidence)[..., None], mass + (mass == 0)
    return (evidence - prior * (gathered / mass)) * (1 / (mass + gathered))


def _table(successors: Array | None, numbers: Array) -> Transitions:
    if successors is None:
        return numbers
    return SparseModel(successors=successors, probabilities=numbers)


def _check_transition(belief: Belief, *transition: Index) -> None:
    names = ("state", "action", "next_state")
    for name, index, size in zip(names, transition, belief.shape, strict=True):
        check_index(name, index, size)


def _in_range(belief: Belief, *transition: Index) -> Flag:
    pairs = zip(transition, belief.shape, strict=True)
    return functools.reduce(jnp.logical_and, ((i >= 0) & (i < size) for i, size in pairs))


def _slot(belief: Belief, state: Index, action: Index, next_state: Index) -> Index:
    """Where in its row a transition is counted, or the row's length if it is not listed."""
    if belief.successors is None:
        return next_state
    row = pick(pick(belief.successors, state), action)
    return jnp.where(row == next_state, np.arange(len(row), dtype=np.int32), len(row)).min()


@jax.jit
def _update(learner: Dirichlet, belief: Belief, *transition: Array) -> Belief:
    place = *transition[:2], _slot(belief, *transition)
    marks = map(one_hot, place, belief.prior.shape, strict=True)
    # As floats, and not as booleans, the marks vectorise.
    state, action, slot = (computed_once(x.astype(belief.evidence.dtype)) for x in marks)
    rows = state[:, None] * action[None]
    if belief.leaders is not None:
        rows = (belief.leaders == pick(pick(belief.leaders, place[0]), place[1])).astype(rows.dtype)
    seen = rows[..., None] * slot[None, None]
    if np.ndim(learner.prior):
        seen = jnp.where(belief.prior > 0, seen, 0)
    forgetting, rest = cast(
        at_time((learner.forgetting, learner.remainder), belief.step), belief.evidence.dtype
    )
    factors = nan_unless((forgetting, complement(forgetting, rest)), _in_range(belief, *transition))
    forgetting, fading = (x[..., None] if x.ndim else x for x in factors)

    def plainly(lost: Array | None) -> tuple[Array, Array | None]:
        return forgetting * (belief.evidence + seen), lost

    def exactly(lost: Array) -> tuple[Array, Array]:
        long = forgetting > _LONG_MEMORY
        change = forgetting * seen + jnp.where(long, lost - fading * belief.evidence, 0)
        evidence = computed_once(jnp.where(long, 1, forgetting) * belief.evidence + change)
        return evidence, jnp.where(long, change - (evidence - belief.evidence), 0)

    if belief.lost is None:
        evidence, lost = plainly(None)
    else:
        few = (belief.step.astype(np.uint32) < _PLAIN_STEPS) & (learner.counts is None)
        evidence, lost = jax.lax.cond(few, plainly, exactly, belief.lost)
    return dataclasses.replace(belief, evidence=evidence, lost=lost, step=belief.step + 1)


def dirichlet(
    *,
    prior: Table = 1.0,
    forgetting: Table = 1.0,
    counts: Table = None,
    successors: Table = None,
    groups: Table = None,
    state_names: Iterable[object] | None = None,
    action_names: Iterable[object] | None = None,
) -> Dirichlet:
    """Builds a learner that counts transitions, and forgets toward its prior.

    Args:
        prior: A scalar count for each transition that the ideal allows, or counts `[S, A, S]`.
            Zeros in an array mark what is impossible, and stay zero whatever is observed. With a
            scalar, a forbidden transition that does occur is counted, and then avoided.
        forgetting: A scalar or `[S, A]`, which may be `varying`. 1 keeps everything, and 0 keeps
            only the prior.
        counts: `[S, A, S]`, the counts to start from, the prior included. By default, the prior.
        successors: `[S, A, K]`, the possible next states, or a sparse model whose transitions
            those are. `prior` and `counts` then have that shape too, the models learnt are sparse,
            and other transitions are ignored. By default, those of a sparse ideal model.
        groups: `[S, A]`, whole numbers. Rows with the same one share their counts, entry by entry,
            and must have the same prior.
        state_names: The states, in the order of the tables. An ideal is then matched by them.
        action_names: Likewise for the actions.

    Returns:
        A learner for `adaptive_agent`. Its belief's `counts` are `[S, A, S]`, or `[S, A, K]` with
        successors.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> learner = dfpd.dirichlet(prior=np.ones((2, 1, 2)), forgetting=0.5)
        >>> belief = learner.update(learner.init(), 0, 0, 1)
        >>> belief.counts[0, 0].tolist()
        [1.0, 1.5]
    """
    possible = None
    if isinstance(successors, SparseModel):
        successors, possible = possible_slots(successors)
    given = {"prior": prior, "forgetting": forgetting} | (
        {} if counts is None else {"counts": counts}
    )
    stated = Names(listed_names("state", state_names), listed_names("action", action_names))
    names = functools.reduce(Names.filled, map(names_of, [*given.values(), groups]), stated)
    numbers = {name: as_numbers(name, by_labels(name, x, names)) for name, x in given.items()}
    for name, x in numbers.items():
        require_held(name, x, float_dtype(numbers))
    if np.ndim(numbers["prior"]):  # A zero would make a transition impossible for good.
        numbers["prior"] = floored(numbers["prior"], float_dtype(numbers))
    learner = Dirichlet(
        **{"counts": None} | detached(numbers),
        successors=None if successors is None else as_successors(successors),
        groups=None if groups is None else as_groups(by_labels("groups", groups, names)),
        remainder=remainder(numbers["forgetting"]),
        state_names=names.states,
        action_names=names.actions,
    )
    learner.check(Checks(), learner.size)
    if possible is None:
        return learner
    prior, counts = (x * possible if np.ndim(x) else x for x in (learner.prior, learner.counts))
    return dataclasses.replace(learner, prior=prior, counts=counts)
