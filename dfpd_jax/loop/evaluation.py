"""Monte Carlo scores, and the derivatives of their expectations."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.core.caching import jit_objects
from dfpd_jax.core.checks import check_count, raise_unless, spoil
from dfpd_jax.core.memory import bytes_of, require_memory
from dfpd_jax.core.records import Domain, domains
from dfpd_jax.core.sampling import as_key
from dfpd_jax.core.tracing import differentiated_as, hoist, is_numeric
from dfpd_jax.loop.differences import by_differences
from dfpd_jax.loop.protocols import Agent, Environment
from dfpd_jax.loop.running import FAILED, admit, closed_loop, probe, state_width
from dfpd_jax.loop.scores import Score, build_score, free_of_nan, time_average


def evaluate(key: Array, problem: Environment, agent: Agent | Any, *, runs: int = 1000) -> Score:
    """Estimates an agent's expected score from independent runs.

    Run `i` is `simulate(jax.random.fold_in(key, i), problem, agent)`, so agents scored with one
    key meet the same luck, and their differences have less noise than their errors suggest.

    `jax.grad` gives the derivative of the expectation, in any leaf of the problem or the agent.
    For a plan it is exact. For other agents it is a difference with shared random numbers, which
    costs two evaluations for each of a few numbers, or for each array if there are more than 8.

    Args:
        key: A random key.
        problem: A problem from `problem`, or your own.
        agent: A plan, an adaptive agent, a bare rule or your own agent.
        runs: The number of runs.

    Returns:
        The score. Under tracing, invalid values or a failure make it NaN and not `converged`.

    Raises:
        ValueError: If the agent does not fit the problem, or fails in a concrete call.

    Example:
        >>> problem = dfpd.examples.paper()
        >>> plan = dfpd.solve(problem.design_model, problem.ideal, weight=0.4)
        >>> score = dfpd.evaluate(jax.random.key(0), problem, plan, runs=2000)
        >>> print(f"{score.cost:.2f} +- {score.error.cost:.4f}")
        1.73 +- 0.0006
    """
    score = _evaluate(as_key(key), problem, admit(problem, agent), runs=check_count("runs", runs))
    raise_unless(score.converged, FAILED)
    return score


def _run_means(key: Array, problem: Any, agent: Agent) -> dict[str, Array]:
    step, first = closed_loop(key, problem, agent)

    def measure(carry: Any, t: Array) -> tuple[Any, Any]:
        carry, happened = step(carry, t)
        return carry, (happened.measures, ~jnp.asarray(happened.decision.converged))

    means, failures = time_average(measure, first, problem.steps)
    return spoil(means, (failures == 0) & free_of_nan(means))


def _probe(key: Array, problem: Any, agent: Agent) -> tuple[Any, Hashable]:
    """The gradient may come from `expectation`, so a change there must be seen too."""
    results, summary = probe(key, problem, agent)
    return (results, _expectation(problem, agent)), summary


@jit_objects(_probe)
def _evaluate(key: Array, problem: Any, agent: Agent, *, runs: int) -> Score:
    # Hoisting finds every number that a run depends on, also those inside a user's closures.
    run, numbers, jaxpr = hoist(lambda key: _run_means(key, problem, agent), key)
    needed = runs * bytes_of([x.aval for x in jaxpr.outvars])
    require_memory(needed, f"The measures of {runs:,} runs", "Average several smaller calls.")
    leaves = jax.tree.leaves((problem, agent))
    declared = dict(zip(map(id, leaves), domains((problem, agent)), strict=True))
    kinds = [declared.get(id(x), Domain.REAL) for x in numbers]
    exact = jax.eval_shape(lambda: _expectation(problem, agent)) is not None
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(runs))
    estimate = by_differences(run, kinds, state_width(problem, agent))
    means, errors = estimate(jax.lax.stop_gradient(numbers) if exact else numbers, keys)
    if exact:
        means = differentiated_as(lambda means, *_: means, _with_exact_slope)(means, problem, agent)
    return build_score(means, errors, True, getattr(problem, "axes", ()), runs)


def _expectation(problem: Any, agent: Agent) -> dict[str, Array] | None:
    known = hasattr(problem, "expectation") and all(
        map(is_numeric, jax.tree.leaves((problem, agent)))
    )
    return problem.expectation(agent) if known else None


def _with_exact_slope(means: dict[str, Array], problem: Any, agent: Agent) -> dict[str, Array]:
    exact = problem.expectation(agent)
    finite = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), exact)
    return {name: means[name] + (x - jax.lax.stop_gradient(x)) for name, x in finite.items()}
