"""Building sparse models, from lists of successors or from SciPy's matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from dfpd_jax.aliases import Table
from dfpd_jax.core.checks import Checks, check_shape, nan_unless
from dfpd_jax.core.memory import require_memory
from dfpd_jax.core.records import as_numbers, cast
from dfpd_jax.core.varying import tabulate, unwrap
from dfpd_jax.tabular import tables
from dfpd_jax.tabular.transitions import SparseModel, Transitions, merged
from dfpd_jax.xla.tracing import float_dtype, is_traced

SLOT_AXES = "[state, action, successor]"


def sparse_model(successors: Table, probabilities: Table = None) -> SparseModel:
    """Builds a model that lists only the possible next states. It serves wherever a dense one does.

    Args:
        successors: `[S, A, K]`, the numbers of the next states. Repeats are merged, so pad a short
            row with any state at probability 0. Or, as the only argument, SciPy sparse data: one
            matrix `[S * A, S]` whose row `s * A + a` is that pair's, or a list of `A` matrices
            `[S, S]`, or one array `[S, A, S]`.
        probabilities: `[S, A, K]`, which may be `varying`.

    Returns:
        A model whose `successors` and `probabilities` are `[S, A, K]`.

    Raises:
        ValueError: If a shape or a concrete value is wrong.

    Example:
        >>> model = dfpd.sparse_model([[[1, 1]], [[0, 1]]], [[[0.5, 0.5]], [[0.25, 0.75]]])
        >>> model.shape, model.probabilities[0, 0].tolist()
        ((2, 1, 2), [1.0, 0.0])
    """
    from_scipy = _is_scipy(successors) and probabilities is None
    if from_scipy:
        successors, probabilities = _slots(successors)
    elif probabilities is None or _is_scipy(successors):
        raise ValueError("Give successors and probabilities, or SciPy sparse matrices alone.")
    successors = as_successors(successors)
    probabilities = as_numbers("probabilities", probabilities)
    check_shape("probabilities", probabilities, successors.shape, meaning=SLOT_AXES)
    checks = Checks(traced=True)  # Merging could hide a negative entry from later checks.
    tables.check_undiscounted(checks, "probabilities", probabilities)
    tables.check_rows(checks, "probabilities", probabilities, may_be_empty=True)
    probabilities = (
        probabilities if checks.passed is True else nan_unless(probabilities, checks.passed)
    )
    dtype = float_dtype(probabilities)
    merge = functools.partial(tabulate, functools.partial(merged, successors))
    if (excess := tables.excess(probabilities, dtype)) is not None:
        with jax.enable_x64(True), jax.ensure_compile_time_eval():  # Logarithms do not add up.
            probabilities = jax.device_get(merge(probabilities))
        excess = cast(tables.excess(probabilities, dtype), dtype)
    numbers = cast(tables.stored(probabilities, dtype), dtype)
    numbers = numbers if from_scipy else merge(numbers)
    return SparseModel(successors=successors, probabilities=numbers, excess=excess)


def as_successors(successors: Table) -> jax.Array:
    """Checks a table of next states, `[S, A, K]`."""
    array = tables.as_whole_numbers("successors", successors, 3, SLOT_AXES)
    tables.check_successors(Checks(), "successors", array)
    return array.astype(np.int32) if is_traced(array) else jnp.array(array, np.int32)


def possible_slots(model: SparseModel) -> tuple[jax.Array, jax.Array]:
    """A model's successors with its padding made repeats of another, and the slots that are not."""
    successors = model.successors
    possible = (unwrap(model.probabilities) > 0).reshape(-1, *successors.shape).any(0)
    first = jnp.take_along_axis(successors, possible.argmax(-1, keepdims=True), -1)
    return jnp.where(possible, successors, first), possible


def as_model(name: str, model: Table) -> Transitions:
    """A caller's model as an array or a sparse model."""
    return sparse_model(model) if _is_scipy(model) else as_numbers(name, model)


def _is_scipy(x: object) -> bool:
    return hasattr(x[0] if isinstance(x, list | tuple) and x else x, "tocsr")


def _slots(matrices: Table) -> tuple[np.ndarray, np.ndarray]:
    """The successors and probabilities of SciPy's data, padded to the longest row."""
    import scipy.sparse

    if isinstance(matrices, list | tuple):
        shapes = {np.shape(matrix) for matrix in matrices}
        if shapes != {np.shape(matrices[0])[:1] * 2}:
            raise ValueError(f"Each action's matrix must be [state, next_state], but got {shapes}.")
        matrices = scipy.sparse.hstack(matrices)
        states = matrices.shape[0]
    else:
        states, rows = matrices.shape[-1], matrices.shape[0]
        if not states or not rows or rows % states or (matrices.ndim != 2 and rows != states):
            raise ValueError(
                f"The sparse matrix has shape {matrices.shape}, but must be [state * action, "
                f"next_state] or {tables.MODEL_AXES}."
            )
    matrix = matrices.tocoo().reshape((-1, states)).tocsr()
    matrix.eliminate_zeros()
    lengths = np.diff(matrix.indptr)
    longest = max(int(lengths.max()), 1)
    require_memory(
        len(lengths) * longest * 32,
        f"Padding every row to the {longest:,} successors of row {lengths.argmax()}",
        "Spread such a row over extra states, or drop its negligible entries.",
    )
    filled = np.arange(longest)[None] < lengths[:, None]
    successors, probabilities = (
        np.zeros(filled.shape, np.int32),
        np.zeros_like(filled, matrix.dtype),
    )
    successors[filled], probabilities[filled] = matrix.indices, matrix.data
    return successors.reshape(states, -1, longest), probabilities.reshape(states, -1, longest)
