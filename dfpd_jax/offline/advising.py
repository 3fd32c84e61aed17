"""Choosing a rule from a fitted log, by how its plans fare on models drawn from the posterior."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.core import display
from dfpd_jax.core.checks import Checks, check_choice, check_count
from dfpd_jax.core.records import as_numbers
from dfpd_jax.loop.adaptive import AdaptiveAgent, adaptive_agent
from dfpd_jax.loop.exact import evaluate_exact
from dfpd_jax.offline.fitting import Fit
from dfpd_jax.readers.logs import Log
from dfpd_jax.search.comparing import compare_best
from dfpd_jax.search.sweeping import sweep
from dfpd_jax.tabular.aims import Ideal, require_ideal
from dfpd_jax.tabular.naming import Labels
from dfpd_jax.tabular.problems import problem
from dfpd_jax.tabular.solving import solve

if TYPE_CHECKING:
    import pandas
    import xarray

_WEIGHTS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Advice:
    """The result of `advise`.

    Attributes:
        weight: The weight that scored best on half of the draws, if it also beat weight 1 by more
            than noise on the other half. Otherwise 1.
        rule: The probability of each action, in columns, in each state that is not terminal.
        comparison: The table of `compare_best` on that other half. Its rows are "baseline", which
            is weight 1, and "best".
        scores: The exact score of each weight's rule on each draw, along ("weight", "seed").
        agent: An adaptive agent with that weight, which goes on learning from the log's counts.
    """

    weight: float
    rule: "pandas.DataFrame"
    comparison: "pandas.DataFrame"
    scores: "xarray.DataArray" = dataclasses.field(repr=False)
    agent: AdaptiveAgent = dataclasses.field(repr=False)

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The weight, the evidence for it, and its rule."""
        plain, best = self.comparison.loc["baseline"], self.comparison.loc["best"]
        verdict = "no other beat it" if self.weight == 1 else "it beat weight 1"
        yield f"Advice: weight {self.weight:g}, since {verdict} by more than noise"
        scores = {f"{self.scores.name} at weight 1": display.number(plain["mean"], plain.error)}
        if best.weight != 1:
            change = display.number(best.difference, best.difference_error)
            scores[f"change at weight {best.weight:g}"] = change
        yield from display.facts(scores)
        yield from display.matrix("rule", self.rule.index, self.rule.columns, self.rule.to_numpy())


def advise(
    key: Array,
    fit: Fit,
    ideal: Ideal,
    *,
    weights: Any = _WEIGHTS,
    measure: str = "cost",
    share_of: Any = None,
    draws: int = 400,
    steps: int = 200,
    progress: bool = True,
    **options: Any,
) -> Advice:
    """Plans on the posterior mean, with the weight that does best on draws from the posterior.

    The errors describe the posterior, not the truth: a poor prior makes them too small.

    Args:
        key: A random key.
        fit: A fit from `fit_log`.
        ideal: The aims, over the log's states and actions, such as one from `preferences`.
        weights: The weights to try. 1 is always added, as the baseline.
        measure: What to minimise, "cost" or "stage_cost".
        share_of: A state's name, or a list of them, whose share of the steps is maximised instead.
        draws: The number of models. Half choose the weight, and the others score it.
        steps: The number of steps over which a rule is scored, from the log's `start`.
        progress: Whether to show a progress bar once the work has taken a second.
        **options: Further options of `solve`. With a `horizon`, the rule is that of the first step.

    Raises:
        ValueError: If an argument is wrong, or the rules cannot keep clear of what is forbidden.

    Example:
        >>> log = dfpd.read_log("examples/pump.csv")
        >>> ideal = dfpd.preferences(log.states, log.actions, prefer="good", avoid="broken")
        >>> fit = dfpd.fit_log(log, forgetting=0.997, prior=0.2)
        >>> dfpd.advise(jax.random.key(0), fit, ideal).rule.idxmax(axis=1)["broken"]
        'replace'
    """
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must come from dfpd.fit_log(), but got a {type(fit).__name__}.")
    require_ideal(ideal)
    log, learner = fit.log, fit.learner(ideal)
    _check_settings(measure, draws, options)
    sought = None if share_of is None else Labels("state", log.states).mask("share_of", share_of)
    Checks().unit("weights", as_numbers("weights", weights))
    weights = np.union1d(weights, 1.0)
    terminal = ideal.terminal(len(log.states))
    _warn_of_endings(log, terminal)
    belief, start = learner.init(ideal), log.start * ~terminal
    if not start.any():
        raise ValueError("Every episode of the log starts in a terminal state of the ideal.")
    mean = learner.model(belief)

    plans = (solve(mean, ideal, weight=weight, **options) for weight in weights.tolist())
    rules = jnp.stack([plan.rule_at(0) for plan in plans])

    def experiment(key: Array) -> Array:
        model = learner.sample(key, belief)  # Drawing is slow, so the weights share one draw.
        world = problem(true_model=model, ideal=ideal, start=start / start.sum(), steps=steps)
        score = jax.vmap(lambda rule: evaluate_exact(world, rule))(rules)
        if sought is None:
            return score.measures[measure]
        return score.state_share[:, sought].sum(1)

    results = sweep(key, experiment, {}, seeds=draws, progress=progress)
    scores = results.value.rename(value_axis_0="weight").assign_coords(weight=weights).T
    scores = scores.rename(measure if share_of is None else "state_share")
    if np.isinf(scores.sel(weight=1)).any():
        raise ValueError(
            "The cost is infinite, since the log shows no sure way to keep clear of what the ideal "
            "forbids. Give it a finite cost instead, as `avoid` does."
        )
    comparison = compare_best(scores, {"weight": 1}, maximise=share_of is not None)
    best = comparison.loc["best"]
    confirmed = best.high < 0 if share_of is None else best.low > 0
    weight = float(best.weight) if confirmed else 1.0
    return Advice(
        weight=weight,
        rule=log.labelled(rules[weights.tolist().index(weight)]).loc[~terminal],
        comparison=comparison,
        scores=scores,
        agent=adaptive_agent(ideal, learner, weight=weight, **options),
    )


def _check_settings(measure: str, draws: int, options: Any) -> None:
    check_choice("measure", measure, ("cost", "stage_cost"))
    if check_count("draws", draws) < 4:
        raise ValueError(f"draws must be 4 or more, to choose a weight and score it, not {draws}.")
    if "weight" in options or options.keys() >= {"model_weight", "rule_weight"}:
        raise ValueError("advise chooses the weight. List the ones to try as weights=[...].")


def _warn_of_endings(log: Log, terminal: np.ndarray) -> None:
    """A log cannot show whether a state ends an episode, or is only where the recording stopped."""
    arrivals = np.bincount(log.transitions[:, 2], minlength=len(log.states))
    likely = {log.states[i] for i in np.flatnonzero((arrivals > 1) & ~terminal)}
    if names := [name for name in log.never_left if name in likely]:
        warnings.warn(
            f"The log reaches {names!s:.200} more than once but never goes on from there, so what "
            "follows is left to the prior. Name the states that end an episode as terminal.",
            stacklevel=3,
        )
