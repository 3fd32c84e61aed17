"""The variables of a NumPy or MATLAB file, under the names that this library uses."""

import contextlib
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

type Matrix = Any
"""A NumPy array, or a SciPy sparse matrix, for which SciPy declares no type."""

type Variable = Matrix | list[Matrix]
"""What a file holds under one name. A list stands for a cell array."""

# The names of a file's variables, and a function that loads one.
type _Contents = tuple[list[str], Callable[[str], Matrix]]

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


def load_variables(path: Path) -> dict[str, Variable]:
    """The variables that describe a problem, with a warning that names any others."""
    loaders = {".npz": _open_numpy, ".mat": _open_matlab}
    if path.suffix.lower() not in loaders:
        raise ValueError("The name of a problem's file must end in .npz or .mat.")
    with path.open("rb") as file:
        stored, load = loaders[path.suffix.lower()](file)
        spellings = _recognise(stored)
        variables = {name: _open_cells(x, load(x)) for name, x in spellings.items()}
    if unknown := [spelling for spelling in stored if spelling not in spellings.values()]:
        warnings.warn(
            f"{path}: ignored {', '.join(unknown)}. A problem's variables are {', '.join(_NAMES)}.",
            stacklevel=3,
        )
    return variables


def _recognise(stored: list[str]) -> dict[str, str]:
    """The file's spelling of each variable that it has."""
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
    return spellings


def _open_numpy(file: IO[bytes]) -> _Contents:
    with _whole_archive():
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)

    def load(name: str) -> np.ndarray:
        with _whole_archive():
            try:
                return np.asarray(archive[name])
            except ValueError as error:
                raise ValueError(
                    f"{name} must be an array of numbers or of text, since nothing is unpickled: "
                    f"{error}."
                ) from None

    return list(archive), load


@contextlib.contextmanager
def _whole_archive() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"This is not a whole file from numpy.savez: {error}.") from None


def _open_matlab(file: IO[bytes]) -> _Contents:
    from scipy.io import matlab

    # Reading everything once shows that the file is whole. What is odd in it may never be used.
    with _whole_workspace(), warnings.catch_warnings(action="ignore"):
        stored = matlab.loadmat(file, spmatrix=False)
        # SciPy calls every object "None", and keeps its name in its first field.
        parts = matlab.varmats_from_mat(file) if "None" in stored else []
        objects = [matlab.loadmat(part)[name] for name, part in parts if name == "None"]
    names = [x["s0"][0].decode() for x in objects]

    def load(name: str) -> Matrix:
        if name in names or isinstance(stored[name], matlab.MatlabOpaque):
            raise ValueError(
                f"{name} is a MATLAB object, such as a string array or a table, which only MATLAB "
                "can read. Save text as characters or as a cell array, by char(x) or cellstr(x)."
            )
        cells = stored[name].ravel() if stored[name].dtype == object else [stored[name]]
        if any(map(np.iscomplexobj, cells)):
            raise ValueError(f"{name} holds complex numbers, but must be real.")
        # Otherwise logical arrays, and doubles that happen to be whole, both arrive as uint8.
        return matlab.loadmat(file, variable_names=[name], mat_dtype=True, spmatrix=False)[name]

    return [x for x in stored if not x.startswith("__") and x != "None"] + names, load


@contextlib.contextmanager
def _whole_workspace() -> Iterator[None]:
    from scipy.io import matlab

    remedy = "Save it again in MATLAB or Octave with save(file, '-v7')."
    try:
        yield
    except NotImplementedError:
        raise ValueError(f"MATLAB's v7.3 format is not supported. {remedy}") from None
    except (matlab.MatReadError, zlib.error, OSError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"This is not a whole MATLAB file: {error}. {remedy}") from None


def _open_cells(name: str, x: Matrix) -> Variable:
    if x.dtype != object:
        return x
    if x.size not in (0, max(x.shape)):
        raise ValueError(f"The cell array {name} must be one row or column, but is {x.shape}.")
    return list(x.ravel())
