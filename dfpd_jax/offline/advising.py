"""Choosing a rule from a fitted log, by how its plans fare on models drawn from the posterior."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Model, Numeric
from dfpd_jax.core.checks import Checks, check_choice, check_count
from dfpd_jax.core.records import as_numbers
from dfpd_jax.core.varying import at_time
from dfpd_jax.loop.adaptive import adaptive_agent
from dfpd_jax.loop.exact import evaluate_exact
from dfpd_jax.offline.advice import Advice
from dfpd_jax.offline.fitting import Fit
from dfpd_jax.offline.support import confine
from dfpd_jax.readers import DEFAULT_STEPS
from dfpd_jax.readers.logs import Log
from dfpd_jax.sweeps.comparing import compare_best, paired_table
from dfpd_jax.sweeps.sweeping import sweep
from dfpd_jax.tabular.ideals import Ideal
from dfpd_jax.tabular.naming import Labels
from dfpd_jax.tabular.problems import problem
from dfpd_jax.tabular.solving import solve

if TYPE_CHECKING:
    import pandas
    import xarray

type Option = Any
"""The value of one of `solve`'s options, of the type that it declares."""

_WEIGHTS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_TEMPERATURES = (1.0, 3.0, 0.3, 0.1, 0.01, 0.0001)  # Of equally good ones, the first is chosen.
_CONFIDENCE = 0.95
_ROUNDING = 1e-9
_MOST_STEPS = 10_000


def advise(
    key: Array,
    fit: Fit,
    ideal: Ideal,
    *,
    weights: Sequence[float] = _WEIGHTS,
    temperature: float | Sequence[float] | None = None,
    untried: bool = False,
    measure: str = "cost",
    share_of: object = None,
    draws: int = 400,
    steps: int | None = None,
    progress: bool = True,
    **options: Option,
) -> Advice:
    """Plans on the posterior mean, with the settings that do best on draws from the posterior.

    If the ideal has terminal states, a rule is scored by one episode, and otherwise per step. The
    errors describe the posterior, not the truth: a poor prior makes them too small.

    Args:
        key: A random key.
        fit: A fit from `fit_log`.
        ideal: The aims, over the log's states and actions, such as one from `preferences`.
        weights: The weights to try. 1 is always added, as the baseline.
        temperature: The temperature, or a list from which each weight gets its best. By default,
            six from 0.0001 to 3, in units of a typical stage cost unless the rule's cost counts.
        untried: Whether to consider actions in states where the log never tried them. Only the
            prior says what they do.
        measure: What to minimise, "cost" or "stage_cost".
        share_of: A state's name, or a list of them, whose share of the steps is maximised instead.
            For terminal states it is the share of the episodes that end there.
        draws: The number of models. Half choose the settings, and the others score them.
        steps: The number of steps over which a rule is scored, from the log's `start`. By default
            200, or with terminal states the log's longest episode if that is longer, up to 10,000.
        progress: Whether to show a progress bar once the work has taken a second.
        **options: Further options of `solve`. With a `horizon`, the rule is that of the first step.

    Returns:
        The rule, its settings and the evidence for them, all worked out in float64.

    Raises:
        ValueError: If an argument is wrong, or the rules cannot keep clear of what is forbidden.

    Example:
        >>> log = dfpd.examples.pump_log()
        >>> ideal = dfpd.preferences(log.states, log.actions, prefer="good", avoid="broken")
        >>> fit = dfpd.fit_log(log, forgetting=0.997, prior=0.2)
        >>> dfpd.advise(jax.random.key(0), fit, ideal).rule.idxmax(axis=1)["broken"]
        'replace'
    """
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must come from dfpd.fit_log(), but got a {type(fit).__name__}.")
    log, ideal = fit.log, fit.log.match(ideal)
    _check_settings(weights, temperature, measure, draws, options)
    terminal = ideal.terminal(len(log.states))
    name, scorer = _scorer(log, ideal, measure, share_of, steps)
    aims, unknown, dead = confine(fit, ideal, untried=bool(untried))
    _warn_of_unknowns(log, unknown)
    _refuse_dead_starts(log, dead, untried)

    # Draws in float32 would be other draws, which could tip a close verdict.
    with jax.enable_x64(True):
        learner, mean = fit.learner(aims), fit.model(aims)
        belief = learner.init(aims)
        if temperature is None:
            # The rule's own cost is defined at temperature 1. Nothing else fixes a unit.
            unit = 1.0 if name == "cost" and ideal.rule is not None else _typical_cost(aims, mean)
            temperature = [unit * x for x in _TEMPERATURES]
        tried, warmths = np.union1d(weights, 1.0).tolist(), np.ravel(temperature).tolist()
        rules = np.array(
            [
                [solve(mean, aims, weight=w, temperature=t, **options).rule_at(0) for w in tried]
                for t in warmths
            ]
        )
        habit = _logged_rule(log, elsewhere=rules[0, -1])

        def experiment(key: Array) -> dict[str, Array]:
            score = scorer(learner.sample(key, belief))  # Drawing is slow, so rules share a draw.
            return {"planned": jax.lax.map(jax.vmap(score), rules), "logged": score(habit)}

        results = sweep(key, experiment, {}, seeds=draws, progress=progress)

    maximise = share_of is not None
    scores = _at_best_temperatures(results.planned.values, tried, warmths, maximise).rename(name)
    comparison = _comparison(scores, results.logged.values, maximise)
    plain, best = comparison.loc["baseline"], comparison.loc["best"]
    chosen = best if (best.low > 0 if maximise else best.high < 0) else plain
    weight, warmth = float(chosen.weight), float(chosen.temperature)
    rule = rules[warmths.index(warmth), tried.index(weight)]
    return Advice(
        weight=weight,
        temperature=warmth,
        edge=_edge(results.planned.values[..., tried.index(weight)].mean(0), warmths, warmth),
        rule=log.labelled(rule).loc[~(terminal | unknown | dead)],
        unadvised=tuple(log.states[i] for i in np.flatnonzero(unknown | dead)),
        comparison=comparison,
        by_episode=bool(terminal.any()),
        scores=scores,
        logged_scores=results.logged.rename(name),
        agent=adaptive_agent(aims, fit.learner(aims), weight=weight, temperature=warmth, **options),
    )


def _check_settings(
    weights: Sequence[float],
    temperature: float | Sequence[float] | None,
    measure: str,
    draws: int,
    options: Mapping[str, object],
) -> None:
    Checks().unit("weights", as_numbers("weights", weights))
    if temperature is not None:
        Checks().positive("temperature", as_numbers("temperature", temperature))
        check_count("The number of temperatures", np.size(temperature))
    check_choice("measure", measure, ("cost", "stage_cost"))
    if check_count("draws", draws) < 4:
        raise ValueError(f"draws must be 4 or more, to choose a weight and score it, not {draws}.")
    if "weight" in options or options.keys() >= {"model_weight", "rule_weight"}:
        raise ValueError("advise chooses the weight. List the ones to try as weights=[...].")


def _scorer(
    log: Log, ideal: Ideal, measure: str, share_of: object, steps: int | None
) -> tuple[str, Callable[[Model], Callable[[Numeric], Array]]]:
    """The name of the measure, and `scorer(model)(rule)`, which gives its value."""
    terminal = ideal.terminal(len(log.states))
    start, episodes = log.start * ~terminal, 1 if terminal.any() else None
    if not start.any():
        raise ValueError("Every episode of the log starts in a terminal state of the ideal.")
    if steps is None:
        opens = log.opens | np.r_[True, terminal[log.transitions[:-1, 2]]]
        longest = np.bincount(opens.cumsum()).max() if episodes else 0
        steps = int(np.clip(longest, DEFAULT_STEPS, _MOST_STEPS))
    steps, sought = check_count("steps", steps), np.array(True)
    if share_of is not None:
        sought = Labels("state", log.states).mask("share_of", share_of)
        measure = "ending_share" if episodes and terminal[sought].all() else "state_share"

    def scorer(model: Model) -> Callable[[Numeric], Array]:
        world = problem(true_model=model, ideal=ideal, start=start / start.sum(), steps=steps)
        return lambda rule: jnp.sum(
            evaluate_exact(world, rule, episodes=episodes).measures[measure].reshape(sought.shape),
            where=sought,
        )

    return measure, scorer


def _typical_cost(ideal: Ideal, model: Model) -> float:
    """The median size of the stage costs that are neither 0 nor infinite, or else 1."""
    cost, infinite = map(np.asarray, at_time(ideal, 0).stage_cost(model))
    sizes = abs(cost[~infinite & (cost != 0)])
    return float(np.median(sizes)) if sizes.size else 1.0


def _logged_rule(log: Log, elsewhere: np.ndarray) -> np.ndarray:
    """`[S, A]`, how often the log took each action, with `elsewhere`'s rows where it took none."""
    visits = log.visits.to_numpy()
    totals = visits.sum(1, keepdims=True)
    return np.where(totals > 0, visits / np.maximum(totals, 1), elsewhere)


def _at_best_temperatures(
    grid: np.ndarray, weights: list[float], temperatures: list[float], maximise: bool
) -> "xarray.DataArray":
    """From scores `[seed, temperature, weight]`, each weight's best on the first half of seeds."""
    import xarray

    means = grid[: len(grid) // 2].mean(0)
    top = means.max(0) if maximise else means.min(0)
    best = np.isclose(means, top, rtol=_ROUNDING, atol=0).argmax(0)
    coords = {
        "weight": weights,
        "seed": range(len(grid)),
        "temperature": ("weight", np.array(temperatures, float)[best]),
    }
    return xarray.DataArray(grid[:, best, range(len(weights))].T, coords, ("weight", "seed"))


def _edge(means: np.ndarray, temperatures: list[float], chosen: float) -> str | None:
    """The end of the `temperatures` that is `chosen`, unless their `means` are level there."""
    ordered, places = np.unique(temperatures, return_index=True)
    for name, end, inward in ("lowest", 0, 1), ("highest", -1, -2):
        if len(ordered) > 1 and chosen == ordered[end]:
            level = np.isclose(means[places[end]], means[places[inward]], rtol=_ROUNDING, atol=0)
            return None if level else name
    return None


def _comparison(
    scores: "xarray.DataArray", logged: np.ndarray, maximise: bool
) -> "pandas.DataFrame":
    """The table of `Advice.comparison`."""
    import pandas

    if np.isinf(scores.sel(weight=1)).any():
        raise ValueError(
            "The cost is infinite, since the log shows no sure way to keep clear of what the ideal "
            "forbids. Give it a finite cost instead, as `avoid` does."
        )
    # A gain that is only rounding has no noise either, and would count as sure. Ties go to 1.
    plain = scores.values[-1:]
    level = scores.where(~np.isclose(scores, plain, rtol=_ROUNDING, atol=0), plain)[::-1]
    table = compare_best(level, {"weight": 1}, maximise=maximise, confidence=_CONFIDENCE)
    table.insert(1, "temperature", scores.temperature.sel(weight=table.weight.values).values)
    fresh = slice(len(logged) // 2, None)
    if np.isinf(logged).any():
        row = pandas.DataFrame({"mean": np.inf, "difference": np.inf, "significant": True}, [0])
    else:
        samples = {"baseline": plain[0, fresh], "logged": logged[fresh]}
        row = paired_table(samples, _CONFIDENCE).loc[["logged"]]
    return pandas.concat([table, row.set_axis(["logged"])])


def _refuse_dead_starts(log: Log, dead: np.ndarray, untried: bool) -> None:
    if names := [log.states[i] for i in np.flatnonzero(dead & (log.start > 0))]:
        raise ValueError(
            f"From {names!s:.200} the log shows no sure way to keep clear of what the ideal "
            "forbids. Give it a finite cost instead, as `avoid` does"
            + ("." if untried or not log.unseen else ", or allow more actions by untried=True.")
        )


def _warn_of_unknowns(log: Log, unknown: np.ndarray) -> None:
    """A log cannot show whether a state ends an episode, or is only where the recording stopped."""
    arrivals = np.bincount(log.transitions[:, 2], minlength=len(log.states))
    if names := [log.states[i] for i in np.flatnonzero(unknown & (arrivals > 1))]:
        warnings.warn(
            f"The log reaches {names!s:.200} more than once but never goes on from there by an "
            "allowed action, so what follows is left to the prior. Name the states that end an "
            "episode as terminal.",
            stacklevel=3,
        )
