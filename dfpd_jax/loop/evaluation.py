"""Monte Carlo scores, and the derivatives of their expectations."""

import functools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import PyTree, Table
from dfpd_jax.core.checks import check_count, has_failed
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.sampling import as_key
from dfpd_jax.loop.failures import first_fault
from dfpd_jax.loop.gradient.estimates import Sampler
from dfpd_jax.loop.gradient.ticks import trace_ticks
from dfpd_jax.loop.measuring import measure_run
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.scores import Score, build_score, free_of_nan
from dfpd_jax.loop.spans import Span, as_span
from dfpd_jax.loop.stepping import admit, ending, prepared, probe, run_keys, state_width
from dfpd_jax.loop.summaries import Measures
from dfpd_jax.loop.visits import Term, is_visits
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.caching import jit_objects
from dfpd_jax.xla.devices import runs_mesh
from dfpd_jax.xla.tracing import Hoisted, differentiated_as, hoist, is_numeric

# The runs' measures, a copy in another order, and their distances from the mean.
_COPIES_HELD = 3


def evaluate(
    key: Array,
    problem: Environment,
    agent: Agent | Table,
    *,
    runs: int = 1000,
    per_step: bool = False,
    episodes: int | None = None,
) -> Score:
    """Estimates an agent's expected score from independent runs.

    Run `i` is `simulate(jax.random.fold_in(key, i), problem, agent)`, so agents scored with one
    key meet the same luck, and their differences have less noise than their errors suggest.

    `jax.grad` gives the derivative of the expectation, in anything that the problem or the agent
    holds or closes over. For a plan it is exact. For other agents it is an estimate, which costs
    about ten evaluations however many parameters there are. `gradient` gives its standard error.

    Args:
        key: A random key.
        problem: A problem from `problem`, or your own.
        agent: A plan, an adaptive agent, your own agent, a bare rule `[S, A]` or a bare feedback
            `[U, X]`.
        runs: The number of runs.
        per_step: Whether to give each measure at each step, with a first axis `[T]`.
        episodes: Makes a run this many episodes, which are then the first axis of each measure.
            An episode ends at a terminal state or after `problem.steps`. Time starts again with
            each, and the agent keeps its memory. Costs are sums over an episode, and shares are
            shares of its steps. The score also has `length` and `ending_share`.

    Returns:
        The score, with the shapes that `Score` lists. Under tracing, invalid values or a failure
        make it NaN and not `converged`.

    Raises:
        ValueError: If the agent does not fit the problem, or fails in a concrete call.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> score = dfpd.evaluate(jax.random.key(0), problem, plan, runs=2000)
        >>> print(f"{score.cost:.2f} +- {score.error.cost:.4f}")
        1.73 +- 0.0006
        >>> dfpd.evaluate(jax.random.key(0), problem, plan, episodes=5).ending_share.shape
        (5, 3)
    """
    span, runs = as_span(per_step, episodes), check_count("runs", runs)
    compiled = jit_objects(functools.partial(_probe, span))(_evaluate)
    key, agent = as_key(key), admit(problem, agent)
    score = compiled(key, problem, agent, runs=runs, span=span)
    if has_failed(score.converged):
        raise ValueError(_why(run_keys(key, jnp.arange(runs)), problem, agent, span))
    return score


def _why(keys: Array, problem: Environment, agent: Agent, span: Span) -> str:
    """Why a score failed. Usually the first run shows it, and the others need not be repeated."""
    number, fault = 0, first_fault(keys[0], problem, agent, span)
    if fault is None:
        run, numbers, _ = hoist(
            lambda x: free_of_nan(measure_run(x, problem, agent, span)[0]), keys[0]
        )
        many = jax.vmap(batched_well(run, state_width(problem, agent)), (None, 0))
        number = int(jax.jit(many)(numbers, keys).argmin())
        fault = first_fault(keys[number], problem, agent, span)
    if fault is None:
        return "A measure has no mean, since it is +inf at some steps and -inf at others."
    return f"Run {number:,} is invalid. {fault}"


def _probe(span: Span, key: Array, problem: Environment, agent: Agent) -> tuple[PyTree, Hashable]:
    """A change to any method that the score or its gradient comes from must be seen."""
    (carry, happened), summary = probe(key, problem, agent)
    last = ending(prepared(problem), carry[0], happened.done) if span.axis == "episode" else None
    results = carry, happened, last, _expectation(span, problem, agent)
    return results, (summary, tuple(getattr(problem, "averaged", ())))


def _evaluate(key: Array, problem: Environment, agent: Agent, *, runs: int, span: Span) -> Score:
    # Hoisting finds every number that a run depends on, also those inside a user's closures.
    numbers = Hoisted()
    run = numbers.hoist(lambda key: measure_run(key, problem, agent, span), key)
    _require_room(jax.eval_shape(run, numbers.arrays, key)[0], runs, span)
    # Tracing the exact measures of this span could refuse work that only a gradient needs.
    exact = jax.eval_shape(lambda: _expectation(Span(), problem, agent)) is not None
    exact &= span.axis is None or hasattr(problem, "expectation_by")
    ticks = None if exact else trace_ticks(key, problem, agent, span, numbers)
    sampler = Sampler(run, ticks, runs, state_width(problem, agent), runs_mesh.value)
    means, errors = sampler(numbers.arrays, key)
    if exact:
        sloped = functools.partial(_with_exact_slope, span)
        means = differentiated_as(lambda means, *_: means, sloped)(means, problem, agent)
    return build_score(means, errors, True, span.axes(problem, means), runs, span.axis)


def _require_room(measures: Mapping[str, Term], runs: int, span: Span) -> None:
    """Refuses `runs` runs whose `measures`, or the tables that they stand for, cannot fit."""
    tables = sum(x.size * bytes_of(x.amount) for x in measures.values() if is_visits(x))
    by = f", by {span.axis}," if span.axis else ""
    require_memory(
        _COPIES_HELD * (runs * bytes_of(measures) + tables),
        f"The measures of {runs:,} runs{by}",
        "Average several smaller calls." if runs > 1 else f"Ask for fewer {span.axis or 'step'}s.",
    )


def _expectation(span: Span, problem: Environment, agent: Agent) -> Measures | None:
    known = all(map(is_numeric, jax.tree.leaves((problem, agent))))
    return span.expectation(problem, agent) if known else None


def _with_exact_slope(span: Span, means: Measures, problem: Environment, agent: Agent) -> Measures:
    finite = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), span.expectation(problem, agent))
    return {name: means[name] + (x - jax.lax.stop_gradient(x)) for name, x in finite.items()}
