"""The variables of a NumPy or MATLAB file, under the names that this library uses."""

import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

# Each variable, and the other names that it goes by.
_NAMES = {
    "model": ("true_model", "transitions", "m", "p"),
    "successors": (),
    "probabilities": (),
    "design_model": (),
    "ideal_model": ("mi",),
    "ideal_rule": ("ri",),
    "loss": ("losses", "cost", "costs"),
    "reward": ("rewards",),
    "arrival_loss": (),
    "final_loss": (),
    "start": (),
    "terminal_states": (),
    "steps": ("horizon",),
    "state_names": (),
    "action_names": (),
    "axes": (),
}


def load_variables(path: Path) -> dict[str, Any]:
    """The variables that describe a problem, with a warning that names any others.

    Each is an array, a SciPy sparse matrix, or a list of those for a cell array.
    """
    loaders = {".npz": _load_numpy, ".mat": _load_matlab}
    if path.suffix.lower() not in loaders:
        raise ValueError("The name of a problem's file must end in .npz or .mat.")
    with path.open("rb") as file:
        stored = loaders[path.suffix.lower()](file)

    meanings = {alias: name for name, aliases in _NAMES.items() for alias in (name, *aliases)}
    # R is the reward beside a model P. Beside a model m, the papers' r is a decision rule.
    if "p" in map(str.lower, stored):
        meanings["r"] = "reward"
    spellings: dict[str, str] = {}
    for spelling in stored:
        name = meanings.get(spelling.lower())
        if name is not None and spellings.setdefault(name, spelling) != spelling:
            raise ValueError(f"Both {spellings[name]} and {spelling} give the {name}. Keep one.")

    if not spellings.keys() & {"model", "successors"}:
        raise ValueError(
            f"No variable is called model, m or P. The file holds: {', '.join(stored)}. Fields of "
            "a struct must be saved as variables, by save(file, '-struct', name)."
        )
    if unknown := [spelling for spelling in stored if spelling not in spellings.values()]:
        warnings.warn(
            f"{path}: ignored {', '.join(unknown)}. A problem's variables are {', '.join(_NAMES)}.",
            stacklevel=3,
        )
    return {name: _open_cells(spelling, stored[spelling]) for name, spelling in spellings.items()}


def _load_numpy(file: Any) -> dict[str, Any]:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: _load_array(archive, name) for name in archive}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"This is not a whole file from numpy.savez: {error}.") from None


def _load_array(archive: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        raise ValueError(
            f"{name} must be an array of numbers or of text, since nothing is unpickled: {error}."
        ) from None


def _load_matlab(file: Any) -> dict[str, Any]:
    from scipy.io import matlab

    remedy = "Save it again in MATLAB or Octave with save(file, '-v7')."
    try:
        with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning):
            # Otherwise logical arrays, and doubles that happen to be whole, both arrive as uint8.
            stored = matlab.loadmat(file, mat_dtype=True, spmatrix=False)
    except np.exceptions.ComplexWarning:
        raise ValueError("The file holds complex numbers. Save only real ones.") from None
    except NotImplementedError:
        raise ValueError(f"MATLAB's v7.3 format is not supported. {remedy}") from None
    except (matlab.MatReadError, zlib.error, OSError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"This is not a whole MATLAB file: {error}. {remedy}") from None
    if any(isinstance(x, matlab.MatlabOpaque) for x in stored.values()):
        raise ValueError(
            "The file holds a MATLAB object, such as a string array or a table, which only MATLAB "
            "can read. Save text as characters or as a cell array, by char(x) or cellstr(x)."
        )
    return {name: x for name, x in stored.items() if not name.startswith("__")}


def _open_cells(name: str, x: Any) -> Any:
    if x.dtype != object:
        return x
    if x.size not in (0, max(x.shape)):
        raise ValueError(f"The cell array {name} must be one row or column, but is {x.shape}.")
    return list(x.ravel())
