"""Names for the kinds of value that pass between the parts of the package.

Some of them are the user's to define, so the type checker knows nothing of them. They still tell a
reader what a value is for.
"""

from typing import Any

import numpy as np
from jax import Array

type Numeric = Array | np.ndarray | float
"""Real numbers, concrete or traced."""

type Index = Array | np.ndarray | int
"""A step, a state or an action by its number, concrete or traced."""

type Flag = Array | np.ndarray | np.bool_ | bool
"""True or false, concrete or traced."""

type Shape = tuple[int, ...]

type PyTree = Any
"""Any nest of containers and records with arrays for leaves."""

type Table = Any
"""Numbers as a caller gives them: an array, lists, a pandas or xarray table, or `varying` ones."""

type State = Any
"""A problem's state: a number if it is tabular, a vector if linear, and any pytree if a user's."""

type Action = Any
"""An action, in the same way."""

type Belief = Any
"""What a learner knows, as a pytree."""

type Model = Any
"""How the world moves, in the form that a family of models has for it."""
