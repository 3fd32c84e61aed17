"""Independent truth for the tests. Nothing here uses the package."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.special import logsumexp, rel_entr


def random_tables(seed, states=3, actions=2, steps=None):
    """A model, an ideal model and an ideal rule."""
    rng = np.random.default_rng(seed)
    shape = (states, actions) if steps is None else (steps, states, actions)
    model, ideal_model = rng.dirichlet(np.full(states, 2.0), (2, *shape))
    return model, ideal_model, rng.dirichlet(np.full(actions, 2.0), shape[:-1])


def minimise_divergence(model, ideal_model, ideal_rule, cases, pointer):
    """Minimises the KL divergence, written as a sum over every behaviour, over all rules.

    `cases` maps (whether the model counts, whether the rule counts) to its ideal probability. All
    arrays have a first axis for time. Returns the divergence from each first state, and each
    case's rule `[T, S, case, A]` and probability `[T, S, case]`.
    """
    steps, states, actions = ideal_rule.shape
    (model_on, rule_on), wanted = np.array(list(cases)).T, np.stack(list(cases.values()), -1)
    events = itertools.product(range(len(cases)), range(actions), range(states))
    tails = np.array(list(itertools.product(list(events), repeat=steps)))
    case, action, after = np.moveaxis(np.tile(tails, (states, 1, 1)), -1, 0)
    first = np.repeat(np.arange(states), len(tails))
    before, t = np.column_stack([first, after[:, :-1]]), np.arange(steps)[None]
    possible = (wanted[t, before, case] > 0).all(1)
    case, action, after, first, before = (x[possible] for x in (case, action, after, first, before))

    def unpack(x, choice):
        x = x.reshape(*wanted.shape, actions)
        rule = jax.nn.softmax(jnp.pad(x[..., 1:], ((0, 0),) * 3 + ((1, 0),)))
        rule = jnp.where(rule_on[None, None, :, None], rule, jnp.eye(actions)[choice])
        return rule, jax.nn.softmax(x[..., 0], where=wanted > 0) if pointer == "optimal" else wanted

    def divergences(x, choice):
        rule, chance = unpack(x, choice)
        move, act = model[t, before, action, after], rule[t, before, case, action]
        point = chance[t, before, case]
        # Where a factor does not count, the ideal's equals the loop's own, and cancels.
        ratio = np.where(model_on[case], move / ideal_model[t, before, action, after], 1)
        ratio *= jnp.where(rule_on[case], act / ideal_rule[t, before, action], 1)
        terms = (point * move * act).prod(1) * jnp.log(point / wanted[t, before, case] * ratio).sum(
            1
        )
        return jnp.zeros(states).at[first].add(terms)

    total = jax.jit(lambda x, choice: divergences(x, choice).sum())
    slope, curvature = jax.jit(jax.grad(total)), jax.jit(jax.hessian(total))
    x, choice = np.zeros(wanted.size * actions), np.zeros(wanted.shape, int)
    for _ in range(steps + 1):
        x = scipy.optimize.minimize(total, x, (choice,), jac=slope).x
        for place in np.argwhere((wanted > 0) & (rule_on == 0)):
            trials = np.repeat(choice[None], actions, 0)
            trials[:, *place] = range(actions)
            choice = min(trials, key=lambda trial, x=x: float(total(x, trial)))
    for _ in range(4):
        x = x - np.linalg.lstsq(curvature(x, choice), slope(x, choice), rcond=1e-12)[0]
    return divergences(x, choice), *unpack(x, choice)


def backup(model, cost, ideal_rule, weight, value, pointer="optimal", gamma=1.0):
    """The textbook recursion for positive tables and 0 < weight < 1. Returns the value and rule."""
    future = gamma * model @ value
    logits = np.log(ideal_rule) - cost - future
    soft, free = -logsumexp(logits, -1), future.min(-1)
    if pointer == "optimal":
        with np.errstate(divide="ignore"):
            new = -np.logaddexp(np.log(weight) - soft, np.log1p(-weight) - free)
        chance = weight * np.exp(new - soft)
    else:
        new, chance = weight * soft + (1 - weight) * free, np.broadcast_to(weight, len(value))
    soft_rule = np.exp(logits + soft[:, None])
    tied = soft_rule * (future <= free[:, None] + 1e-13)
    free_rule = tied / tied.sum(-1, keepdims=True)
    return new, chance[:, None] * soft_rule + (1 - chance[:, None]) * free_rule


def enumerate_adaptive(
    true_model, ideal_model, ideal_rule, *, weight, forgetting, prior, steps, horizon
):
    """The adaptive agent's exact expected state shares and cost, over every trajectory."""
    states = len(true_model)
    true_cost = rel_entr(true_model, ideal_model).sum(-1)

    def expect(counts, state, left):
        model = counts / counts.sum(-1, keepdims=True)
        cost, value = rel_entr(model, ideal_model).sum(-1), np.zeros(states)
        for _ in range(horizon):
            value, rules = backup(model, cost, ideal_rule, weight, value - value[0])
        rule = rules[state]
        step_cost = rule @ true_cost[state] + rel_entr(rule, ideal_rule[state]).sum()
        result = np.append(rule @ true_model[state], step_cost)
        for action, following in np.ndindex(true_model.shape[1:]) if left > 1 else ():
            seen = counts.copy()
            seen[state, action, following] += 1
            later = expect(forgetting * seen + (1 - forgetting) * prior, following, left - 1)
            result += rule[action] * true_model[state, action, following] * later
        return result

    result = expect(prior, 0, steps) / steps
    return result[:-1], result[-1]


def central_difference(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def assert_within_noise(estimate, truth, error, sigmas=4.5):
    np.testing.assert_array_less(
        abs(np.asarray(estimate) - truth), sigmas * np.asarray(error) + 1e-12
    )


def random_slots(seed, states, actions, slots):
    """The successors, with repeats, and the probabilities of a sparse model."""
    rng = np.random.default_rng(seed)
    successors = rng.integers(states, size=(states, actions, slots))
    return successors, rng.dirichlet(np.ones(slots), (states, actions))


def as_matrix(successors, probabilities):
    """A sparse model as SciPy's matrix [S * A, S]."""
    states, actions, slots = np.shape(successors)
    rows = np.repeat(np.arange(states * actions), slots)
    entries = np.ravel(probabilities), (rows, np.ravel(successors))
    return scipy.sparse.csr_matrix(entries, (states * actions, states))


def densify(successors, probabilities):
    return as_matrix(successors, probabilities).toarray().reshape(*np.shape(successors)[:2], -1)


def array_sizes(text):
    """The number of entries of each array in a lowered program."""
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return [math.prod(map(int, shape.split("x")[:-1])) for shape in shapes]
