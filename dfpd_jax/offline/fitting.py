"""Fitting a Dirichlet learner's forgetting factor and prior to a log."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from dfpd_jax.aliases import Model, Table
from dfpd_jax.core import display
from dfpd_jax.core.checks import Checks, check_choice, check_count, check_shape
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import as_numbers
from dfpd_jax.core.sampling import as_key
from dfpd_jax.offline.likelihood import build_terms, maximise
from dfpd_jax.readers.logs import Log
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.learning import Belief, Dirichlet, dirichlet
from dfpd_jax.tabular.ordering import names_of, require_order

# Counting, planning and drawing hold about a dozen float64 tables at once.
_BYTES_PER_ENTRY = 12 * 8
# However old a transition is, it shows that the move can happen, also in float32.
_FAINTEST = 1e-25
_SMALLER = (
    'Pass successors="seen", or an array [state, action, K] of the possible next states, or merge '
    "some states."
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """A Dirichlet posterior at the end of a log. Build it with `fit_log`.

    Attributes:
        log: The log.
        forgetting: The forgetting factor, which applies once for each transition.
        prior: The prior count of each possible transition.
        log_predictive: The mean log probability given to each transition before it was counted.
        successors: `[S, A, K]`, the possible next states, or None if all are.
    """

    log: Log = dataclasses.field(repr=False)
    forgetting: float
    prior: float
    log_predictive: float
    successors: np.ndarray | None = dataclasses.field(repr=False)

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The fitted numbers, and how much of the model the log leaves to the prior."""
        (states, actions), pairs = self.log.size, self.log.pairs
        sizes = (len(pairs), "transition"), (states, "state"), (actions, "action")
        yield f"Fit: {', '.join(display.count(*size) for size in sizes)}"
        unseen = states * actions - np.count_nonzero(np.bincount(pairs))
        width = None if self.successors is None else self.successors.shape[-1]
        yield from display.facts(
            {
                "forgetting": f"{self.forgetting:.6g}",  # What matters is its distance from 1.
                "prior": display.number(self.prior),
                "log_predictive": display.number(self.log_predictive),
                "successors": "all" if width is None else f"up to {width:,}",
                "unseen": f"{unseen:,} of {states * actions:,} pairs of a state and an action",
            }
        )

    def learner(self, ideal: Ideal | None = None) -> Dirichlet:
        """A learner that starts from the log's counts. Give it the ideal that it will serve.

        As with any scalar prior, transitions that the ideal forbids get no prior count.
        """
        states, actions = self.log.size
        ideal = None if ideal is None else self.log.match(ideal)
        width = states if self.successors is None else self.successors.shape[-1]
        places = self.log.pairs * width + _slots(self.log, self.successors)
        faded = np.maximum(self.forgetting ** np.arange(len(places), 0, -1), _FAINTEST)
        evidence = np.bincount(places, faded, states * actions * width).reshape(states, actions, -1)
        build = functools.partial(
            dirichlet,
            prior=self.prior,
            forgetting=self.forgetting,
            successors=self.successors,
            state_names=self.log.states,
            action_names=self.log.actions,
        )
        return build(counts=build(counts=np.zeros_like(evidence)).init(ideal).prior + evidence)

    def model(self, ideal: Ideal | None = None) -> Model:
        """The posterior mean: `[S, A, S]`, or a sparse model if the fit has `successors`."""
        learner, belief = self._posterior(ideal)
        return learner.model(belief)

    def sample(self, key: Array, draws: int, ideal: Ideal | None = None) -> Model:
        """Models drawn from the posterior, for `jax.vmap`: `[draws, S, A, S]`, or sparse ones."""
        (learner, belief), draws = self._posterior(ideal), check_count("draws", draws)
        needed = draws * belief.prior.size * _BYTES_PER_ENTRY
        require_memory(needed, f"Drawing {draws:,} models", "Draw fewer at a time.")
        return jax.vmap(learner.sample, (0, None))(jax.random.split(as_key(key), draws), belief)

    def _posterior(self, ideal: Ideal | None) -> tuple[Dirichlet, Belief]:
        """A model has no names, so nothing could later match it to an ideal in another order."""
        learner = self.learner(ideal)
        require_order("the ideal", names_of(ideal), names_of(learner), "Use log.match(ideal).")
        return learner, learner.init(ideal)


def fit_log(
    log: Log,
    *,
    successors: str | Table = "all",
    forgetting: float | None = None,
    prior: float | None = None,
) -> Fit:
    """Finds the forgetting factor and prior under which a learner best predicts each next state.

    The likelihood is that of `dirichlet` going through the log, predicting and then counting each
    transition. L-BFGS maximises it in float64, from the best cell of a coarse grid.

    Args:
        log: A log from `read_log`.
        successors: The possible next states. "all" gives a dense model. "seen" allows, from each
            state, those that have followed it under any action, and leads from a state that was
            never left to the commonest start. Or give their numbers, `[S, A, K]`, with repeats to
            fill short rows.
        forgetting: A value to keep, instead of fitting it.
        prior: Likewise. A fitted prior lies between 0.001 / K and 10,000.

    Returns:
        The fitted numbers, with the posterior at the end of the log.

    Raises:
        ValueError: If an argument is wrong, the log holds a transition that is not possible, or
            the model would not fit in memory.

    Example:
        >>> import pandas
        >>> rows = {"state": "a", "action": "go", "next_state": ["a"] * 50 + ["b"] * 50}
        >>> fit = dfpd.fit_log(dfpd.read_log(pandas.DataFrame(rows)), forgetting=1, prior=1)
        >>> fit.model()[0, 0].tolist()
        [0.5, 0.5]
    """
    if not isinstance(log, Log):
        raise ValueError(f"log must come from dfpd.read_log(), but got a {type(log).__name__}.")
    given = {"forgetting": forgetting, "prior": prior}
    fixed = {name: x for name, x in given.items() if x is not None}
    for name, x in fixed.items():
        check_shape(name, as_numbers(name, x), (), meaning="a scalar")
    Checks().unit("forgetting", forgetting)
    Checks().positive("prior", prior)
    successors = _successors(log, successors)
    widths = np.full(log.size, len(log.states))
    if successors is not None:
        widths = 1 + (np.diff(np.sort(successors)) != 0).sum(-1)
    with jax.enable_x64(True):
        terms = build_terms(log.pairs, _slots(log, successors), widths.ravel()[log.pairs])
        found, value = maximise(terms, {name: float(x) for name, x in fixed.items()})
    return Fit(log=log, successors=successors, log_predictive=value, **found)


def _successors(log: Log, choice: str | Table) -> np.ndarray | None:
    """The possible next states `[S, A, K]`, or None for all, if the tables will fit in memory."""
    states, actions = log.size

    def require_room(width: int) -> None:
        what = f"A model of {states:,} states, {actions:,} actions and {width:,} next states"
        require_memory(states * actions * width * _BYTES_PER_ENTRY, what, _SMALLER)

    if not isinstance(choice, str):
        table = np.array(as_numbers("successors", choice))
        if table.dtype.kind not in "iu" or table.shape[:-1] != log.size or not table.size:
            raise ValueError(
                f"successors must be whole numbers of shape ({states}, {actions}, K), but got "
                f"{table.dtype} of shape {table.shape}."
            )
        must = f"lie between 0 and {states - 1}"
        Checks().entries("successors", table, lambda a: (a >= 0) & (a < states), must)
        require_room(table.shape[-1])
        return table
    check_choice("successors", choice, ("all", "seen"))
    if choice == "all":
        require_room(states)
        return None
    moves = np.unique(log.transitions[:, 0] * states + log.transitions[:, 2])
    sources, targets = np.divmod(moves, states)
    counts = np.bincount(sources, minlength=states)[:, None]
    require_room(int(counts.max()))
    places = counts.cumsum(0) - counts + np.minimum(np.arange(counts.max()), counts - 1)
    table = np.where(counts > 0, targets[places], log.start.argmax())
    return np.repeat(table[:, None], actions, 1)


def _slots(log: Log, successors: np.ndarray | None) -> np.ndarray:
    """`[N]`, where each transition's next state first stands in its row of `successors`."""
    if successors is None:
        return log.transitions[:, 2]
    states, actions, width = successors.shape
    rows = np.arange(states * actions).reshape(states, actions, 1)
    possible, places = np.unique(rows * states + successors.astype(int), return_index=True)
    events = log.pairs * states + log.transitions[:, 2]
    found = np.minimum(possible.searchsorted(events), len(possible) - 1)
    for state, action, next_state in log.transitions[possible[found] != events][:1]:
        raise ValueError(
            f"The log goes from {log.states[state]!r} by {log.actions[action]!r} to "
            f"{log.states[next_state]!r}, which is not among successors[{state}, {action}]."
        )
    return places[found] % width
