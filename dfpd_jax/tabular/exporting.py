"""Any MDP as a fully probabilistic design with a normalised ideal: the paper's Proposition 3.

With c = (expected loss - its minimum) / temperature, and one more state X that is never reached,

    ideal_model[s, a, s'] = exp(-c[s, a]) model[s, a, s'],    ideal_model[s, a, X] = 1 - exp(-c)

is a table of probabilities whose KL divergence from the model is c.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, check_shape, nan_unless
from dfpd_jax.core.records import as_numbers, cast, record
from dfpd_jax.core.varying import durations
from dfpd_jax.tabular import ideals
from dfpd_jax.tabular.ordering import by_labels, names_of
from dfpd_jax.tabular.sparse import as_model
from dfpd_jax.tabular.tables import model_size, normalise
from dfpd_jax.tabular.transitions import SparseModel, Transitions, entries, is_sparse, with_entries
from dfpd_jax.xla.tracing import float_dtype, unfolded


@record
class Export:
    """An FPD task with `S + 1` states, of which the last is never reached and copies the first.

    Attributes:
        model: `[S + 1, A, S + 1]`, or sparse.
        ideal: An ideal model and an ideal rule, with no loss but a final one.
        offset: The least expected loss of a step. The task's values, times the temperature, are
            those of the original with this much taken off each step.
    """

    model: Transitions
    ideal: ideals.Ideal
    offset: Array


def normalised_ideal(
    model: Transitions, ideal: ideals.Ideal, *, temperature: Table = 1.0
) -> Export:
    """Restates an MDP, or any other design, as standard FPD with the same optimal rule.

    This is for other programs and for theory: `solve` takes losses as they are. The rules agree at
    weight 1 or with the fixed pointer. An ideal without a rule gets one that is uniform on the
    allowed actions, so that the task tends to the MDP as the temperature falls. Terminal states
    become absorbing ones with no loss.

    Args:
        model: `[S, A, S]`, or sparse.
        ideal: The aims, such as `ideal(loss=loss)`.
        temperature: A scalar. The loss is divided by it.

    Returns:
        A model, `[S + 1, A, S + 1]` or sparse, its ideal, and the offset of their values.

    Raises:
        ValueError: If the input is wrong or varies with time, or the temperature is so low that an
            ideal probability would round to 0. Under tracing a bad value makes the result NaN.

    Example:
        >>> task = dfpd.normalised_ideal([[[1.0], [1.0]]], dfpd.ideal(loss=[[5.0, 5 + np.log(4)]]))
        >>> print(task.ideal.model[0].round(2).tolist(), task.offset)
        [[1.0, 0.0], [0.25, 0.75]] 5.0
    """
    ideals.require_ideal(ideal)
    ideal = ideal.in_order(*names_of(model))
    model = as_model("model", by_labels("model", model, names_of(ideal)))
    temperature = as_numbers("temperature", temperature)
    checks = Checks(traced=True)
    _check(checks, model, ideal, temperature)
    inputs = model, ideal, temperature
    model, cost, rule, final_loss, offset = _price(*cast(inputs, float_dtype(inputs)))
    _refuse_underflow(checks, entries(model), cost, temperature)
    model, ideal_model, offset = nan_unless((model, _shrunk(model, cost), offset), checks.passed)
    target = ideals.ideal(model=ideal_model, rule=rule, final_loss=final_loss, forbid=ideal.forbid)
    if ideal.rule_excess is not None:
        excess = jnp.concatenate([ideal.rule_excess, ideal.rule_excess[:1]])
        target = dataclasses.replace(target, rule_excess=excess)
    return Export(model=model, ideal=target, offset=offset)


def _check(checks: Checks, model: Transitions, ideal: ideals.Ideal, temperature: Table) -> None:
    for name in durations(model=model, ideal=ideal, temperature=temperature):
        raise ValueError(f"{name} varies with time, so export each step by itself.")
    ideal.check(checks, model_size("model", model))
    ideal.check_model(checks, "model", model)
    check_shape("temperature", temperature, (), meaning="a scalar")
    checks.positive("temperature", temperature)


@jax.jit
def _price(
    model: Transitions, ideal: ideals.Ideal, temperature: Array
) -> tuple[Transitions, Array, Array, Array | None, Array]:
    """The model, c, the ideal rule and the final loss, all with the extra state, and the offset."""
    model, ideal = unfolded((model, ideal))
    model, size = normalise(model), model_size("model", model)
    ended = ideal.terminal(size[0])[:, None]
    loss, infinite = ideal.stage_cost(model)
    allowed = ended | ~(infinite | ideal.forbidden_actions(size))
    loss = jnp.where(ended, 0, loss)
    offset = jnp.where(allowed.any(), loss.min(where=allowed, initial=np.inf), 0)
    cost = jnp.where(allowed, (loss - offset) / temperature, np.inf)
    rule = allowed.astype(loss.dtype) if ideal.rule is None else jnp.where(ended, 1, ideal.rule)
    final_loss = jax.tree.map(
        lambda x: jnp.where(ended[:, 0], 0, x) / temperature, ideal.final_loss
    )
    tables = _widened(model, ended[..., None]), cost, normalise(rule), final_loss
    # As a copy of a real state, the extra one adds no second long-run cost.
    model, cost, rule, final_loss = jax.tree.map(lambda x: jnp.concatenate([x, x[:1]]), tables)
    return model, cost, rule, final_loss, offset


def _widened(model: Transitions, ended: np.ndarray) -> Transitions:
    """`model`, absorbing where `ended`, `[S, 1, 1]`, and with a last slot for the extra state."""
    states, _, slots = entries(model).shape
    here, margin = np.arange(states, dtype=np.int32)[:, None, None], ((0, 0), (0, 0), (0, 1))
    stay = jnp.arange(slots)[None, None] == (0 if is_sparse(model) else here)
    chances = jnp.pad(jnp.where(ended, stay, entries(model)), margin)
    if not is_sparse(model):
        return chances
    successors = jnp.pad(jnp.where(ended, here, model.successors), margin, constant_values=states)
    return SparseModel(successors=successors, probabilities=chances)


@jax.jit
def _shrunk(model: Transitions, cost: Array) -> Transitions:
    """The ideal model. A row that is empty in `model` stays empty."""
    chances = entries(model)
    rest = -jnp.expm1(-cost) * chances.sum(-1)
    return with_entries(model, (jnp.exp(-cost)[..., None] * chances).at[..., -1].set(rest))


def _refuse_underflow(checks: Checks, chances: Array, cost: Array, temperature: Table) -> None:
    """A zero in the ideal model would forbid what is only costly."""
    least = chances.min(-1, where=chances > 0, initial=1)
    # Each row of the ideal model is scaled once more, so a little room is kept.
    room = jnp.maximum(jnp.log(least) - np.log(2 * jnp.finfo(cost.dtype).tiny), 0)
    cost = jnp.where(jnp.isposinf(cost), 0, cost)

    def complain(index: tuple[int, ...]) -> str:
        needed = 1.01 * float(temperature * jnp.nanmax(cost / room))
        return (
            f"At state {index[0]}, action {index[1]} the cost is {float(cost[index]):.4g}, so "
            f"exp(-cost) times the model underflows in {cost.dtype}. Raise the temperature to "
            f"{needed:.3g}, or give the loss to dfpd.solve, which has no such limit."
        )

    checks.require(lambda cost, room: cost <= room, complain, cost, room)
