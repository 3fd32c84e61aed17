"""Problems from NumPy and MATLAB files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from dfpd_jax.aliases import Model, Table
from dfpd_jax.core.varying import common_duration
from dfpd_jax.readers import DEFAULT_STEPS
from dfpd_jax.readers.layouts import Layout, find_layout, is_by_state, is_sparse, real
from dfpd_jax.readers.variables import Variable, load_variables
from dfpd_jax.tabular.ideals import ideal
from dfpd_jax.tabular.naming import Labels
from dfpd_jax.tabular.problems import Problem, problem
from dfpd_jax.tabular.sparse import sparse_model
from dfpd_jax.tabular.tables import marked_states, model_size

_AIMS = "loss", "reward", "ideal_model", "ideal_rule", "arrival_loss", "final_loss"
_MODELS = "model", "design_model", "ideal_model"
_ONE_ACTION = (
    " A model needs two axes for states and one for actions, so {}, which is one {}matrix of shape "
    "{}, was read as having one action."
)

# How the library's checks point into a table, which a MATLAB user would count from 1.
_POSITION = re.compile(r"(state|step) \d|\d\] is")


def read_problem(
    path: str | os.PathLike[str],
    *,
    axes: str | Sequence[str] | None = None,
    steps: int | None = None,
) -> Problem:
    """Reads a problem from a `.npz` file, or a `.mat` file up to MATLAB's version 7.

    The file holds a `model`, and one or more of `loss`, `reward`, `ideal_model`, `ideal_rule`,
    `arrival_loss` and `final_loss`. It may hold `design_model`, `start`, `terminal_states`,
    `steps`, `state_names`, `action_names` and `axes`. The papers' `m`, `mi` and `ri` and the MDP
    toolbox's `P` and `R` are understood, all in any letter case. A `.mat` file numbers its states
    from 1. Nothing is unpickled.

    Args:
        path: The file.
        axes: The order of the model's axes, such as "next_state action state". It overrides the
            file's. Without either, the order must be the only one in which the rows sum to 1.
            The order of the tables by state and action may follow a semicolon.
        steps: The length of a run. By default the file's, or 200 if it has none.

    Returns:
        The problem, whose ideal has the file's names too.

    Raises:
        ValueError: If the file is damaged or ambiguous, or does not describe a problem.

    Example:
        >>> machine = dfpd.read_problem("examples/machine.mat")
        >>> machine.state_names, machine.action_names
        (('good', 'worn', 'failing', 'broken'), ('run', 'service', 'replace'))
    """
    path = Path(path).expanduser()
    origin = int(path.suffix.lower() == ".mat")
    note = ""
    try:
        file = load_variables(path)
        for name in file.keys() & _MODELS:
            # MATLAB drops a last axis of length 1.
            if not isinstance(matrix := file[name], list) and matrix.ndim == 2:
                file[name] = [matrix]
                note = _ONE_ACTION.format(name, "sparse " * is_sparse([matrix]), matrix.shape)
        return _assemble(file, axes, steps, origin)
    except ValueError as error:
        if origin and _POSITION.search(str(error)):
            note += " Positions in this message count from 0."
        raise ValueError(f"{path}: {error}{note}") from None


def _assemble(
    file: dict[str, Variable], axes: str | Sequence[str] | None, steps: int | None, origin: int
) -> Problem:
    """Builds the problem from a file's variables, whose states are numbered from `origin`."""
    if axes is None and "axes" in file:
        axes = " ".join(_texts("axes", file["axes"]))
    layout, model = _read_model(file, axes, origin)
    size = model_size("model", model)
    state_names, action_names = (
        _texts(x, file[x]) if x in file else None for x in ("state_names", "action_names")
    )
    for kind, given, count in ("state", state_names, size[0]), ("action", action_names, size[1]):
        if given is not None and len(given) != count:
            raise ValueError(f"The model has {count} {kind}s, but the names {given}.")
    states = Labels("state", size[0] if state_names is None else state_names)

    terminal = _states("terminal_states", file.get("terminal_states", []), states, origin)
    tables = _read_aims(file, layout, size, terminal)
    aims = ideal(
        **tables, terminal_states=terminal, state_names=state_names, action_names=action_names
    )
    design = layout.model("design_model", file["design_model"]) if "design_model" in file else None
    if steps is None and "steps" in file:
        steps = _whole("steps", file["steps"]).squeeze().tolist()
    if steps is None:
        steps = common_duration(model=model, ideal=aims) or DEFAULT_STEPS
    return problem(
        true_model=model,
        design_model=design,
        ideal=aims,
        steps=steps,
        start=_start(file["start"], states, origin) if "start" in file else 0,
        state_names=state_names,
        action_names=action_names,
    )


def _read_model(
    file: dict[str, Variable], axes: str | Sequence[str] | None, origin: int
) -> tuple[Layout, Model]:
    given = sorted(file.keys() & {"model", "successors", "probabilities"})
    if given == ["model"]:
        others = (file[x] for x in file.keys() & {*_MODELS, *_AIMS} - {"model"})
        layout = find_layout(file["model"], axes, others)
        return layout, layout.model("model", file["model"])
    if given != ["probabilities", "successors"]:
        raise ValueError(
            f"Give either model, or both successors and probabilities, but not {given}."
        )
    layout = find_layout(None, axes or "state action next_state")
    if layout.order != ("state", "action", "next_state"):
        raise ValueError("successors and probabilities must be in the order [state, action, k].")
    # MATLAB drops a last axis of length 1.
    successors = np.atleast_3d(_whole("successors", file["successors"])) - origin
    probabilities = np.atleast_3d(real("probabilities", file["probabilities"]))
    return layout, sparse_model(successors, probabilities)


def _read_aims(
    file: dict[str, Variable], layout: Layout, size: tuple[int, int], terminal: list[int]
) -> dict[str, Table]:
    if not file.keys() & _AIMS:
        raise ValueError(f"The file states no aims. Add one or more of {', '.join(_AIMS)}.")
    if "loss" in file and "reward" in file:
        raise ValueError("The file holds both a loss and a reward. Keep one.")
    tables: dict[str, Table] = {}
    for name in file.keys() & {"arrival_loss", "final_loss"}:
        tables[name] = _vector(name, file[name])
    for name in file.keys() & {"loss", "reward"}:
        table = layout.loss(name, file[name], file.get("model"), size)
        tables["loss"] = table if name == "loss" else jax.tree.map(lambda x: 0 - x, table)
        if terminal and is_by_state(file[name], size) and size[1] > 1:
            # No step is taken from a terminal state, so what it is worth is paid on arrival.
            last = np.where(marked_states(tuple(terminal), size[0]), tables["loss"][:, 0], 0)
            tables["arrival_loss"] = tables.get("arrival_loss", 0) + last
    if "ideal_model" in file:
        tables["model"] = layout.model("ideal_model", file["ideal_model"])
    if "ideal_rule" in file:
        tables["rule"] = layout.pairs("ideal_rule", file["ideal_rule"], size)
    return tables


def _start(x: Variable, states: Labels, origin: int) -> int | np.ndarray:
    if _items("start", x).size == 1:
        return _states("start", x, states, origin)[0]
    return _vector("start", x)


def _states(name: str, x: Variable, states: Labels, origin: int) -> list[int]:
    """The states that a variable gives by their names, by their numbers or as a logical mask."""
    items = _items(name, x)
    if items.dtype.kind in "US":
        return states.find(name, _texts(name, x))
    if items.dtype == bool and len(items) == len(states):
        return items.nonzero()[0].tolist()
    numbers = _whole(name, items)
    last = len(states) - 1 + origin
    if items.dtype == bool or len(np.intersect1d(numbers, range(origin, last + 1))) < len(numbers):
        raise ValueError(
            f"{name} is {items.tolist()!r:.80}, but must hold different numbers from {origin} to "
            f"{last}, names, or a logical mask of all the states."
        )
    return (numbers - origin).tolist()


def _items(name: str, x: Variable) -> np.ndarray:
    """`[N]`, from a scalar, a row, a column or a cell array."""
    if not isinstance(x, list):
        return np.ravel(x) if x.dtype.kind in "USb" else _vector(name, x)
    texts = {cell.dtype.kind == "U" for cell in x}
    if len(texts) > 1 or any(cell.size != 1 or cell.dtype == object for cell in x):
        raise ValueError(f"The cells of {name} must each hold one name, or each one number.")
    return np.ravel(x)


def _vector(name: str, x: Variable) -> np.ndarray:
    array = real(name, x)
    if array.size and array.squeeze().ndim > 1:
        raise ValueError(f"{name} must be one row or column, but has shape {array.shape}.")
    return array.ravel()


def _whole(name: str, x: Variable) -> np.ndarray:
    array = real(name, x)
    if not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(f"{name} must hold whole numbers, but is {array.squeeze()!s:.80}.")
    return array.astype(int)


def _texts(name: str, x: Variable) -> list[str]:
    """MATLAB pads the rows of a character matrix with spaces, which are dropped."""
    items = _items(name, x)
    if items.dtype.kind == "f":
        return [np.format_float_positional(item, trim="-") for item in items]
    return [item.strip() for item in items.astype(str).tolist()]
