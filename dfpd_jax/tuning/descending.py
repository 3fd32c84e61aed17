"""Stepping an optimiser from several points at once."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.tree_util import PyTreeDef

from dfpd_jax.aliases import PyTree, Shape
from dfpd_jax.core import display
from dfpd_jax.tuning.coordinates import Space
from dfpd_jax.tuning.differences import by_differences
from dfpd_jax.tuning.objectives import Objective, Point, Sample
from dfpd_jax.tuning.optimisers import Driver, Held
from dfpd_jax.tuning.parameters import dotted
from dfpd_jax.xla.executables import Batched, rows_of, run_rows
from dfpd_jax.xla.tracing import is_key

# Some rows of `Places`.
type Rows = slice | Sequence[int]
# JAX's name for a kind of random key, or None for any other array.
type _KeyKind = Hashable
# The structure of an optimiser's state, and each leaf's shape, dtype and kind.
type _Form = tuple[PyTreeDef, tuple[tuple[tuple[Shape, np.dtype], _KeyKind], ...]]
# The fields of `Places` after the first.
type _Compiled = Callable[..., tuple[list[Array], ...]]


class Places(NamedTuple):
    """Where `N` attempts are. Every array has a first axis `[N]`.

    Attributes:
        attempts: Their numbers.
        trained: The points at which the optimiser wants gradients.
        answers: The points that it offers as results.
        paces: The size of its steps in each leaf, if it is the default one.
        states: The leaves of its state, with each random key as its data.
    """

    attempts: np.ndarray
    trained: Point
    answers: Point
    paces: list[np.ndarray]
    states: list[np.ndarray]


class Descent:
    """An objective and an optimiser, compiled apart, for batches that share the cores.

    Attributes:
        places: Where the attempts that are still running have got to.
    """

    def __init__(
        self, objective: Objective, space: Space, driver: Driver, starts: Point, size: int
    ) -> None:
        """Begins at `starts`, whose arrays have a first axis, in batches of `size`."""
        self._objective, self._space, self._driver, self._size = objective, space, driver, size
        self._sample, _ = objective.sample.compile(size, busy=objective.noisy)
        # Some optimisers change the types in their state at the first step.
        self._steps: dict[_Form, tuple[_Compiled, _Form]] = {}
        self._rate = 1.0
        init, self._form = self._compile(lambda x: driver.init(space.moving(x)), space.first)
        self.places = Places(np.arange(len(starts[0])), *run_rows(init, size, starts))

    def sample(
        self, points: Point, numbers: np.ndarray, rows: Rows, *, sloped: bool = True
    ) -> Sample:
        """The objective at `N` points with the keys of `K` `numbers`, along axes `[N, K]`.

        The points belong to some `rows` of `places`. Unless `sloped`, the gradient may be left out.
        """

        def computed(points: Point) -> Sample:
            shape = len(points[0]), len(numbers)
            which, columns = np.indices(shape).reshape(2, -1)
            inputs = numbers.astype(np.int32)[columns], rows_of(points, which)
            found = run_rows(self._sample, self._size, *inputs)
            return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), found)

        if sloped and not self._objective.sloped:
            # As the steps cool, differences shrink too and lose their bias, but more slowly.
            lengths = [x[rows] * self._rate**0.5 for x in self.places.paces]
            return by_differences(computed, points, lengths)
        return computed(points)

    def checked(
        self, points: Point, numbers: np.ndarray, rows: Rows, when: str, *, sloped: bool = True
    ) -> Sample:
        """`sample`, which must be finite. An error says `when` it was not."""
        found, attempts = self.sample(points, numbers, rows, sloped=sloped), self.places.attempts
        self._require_finite("objective", found.value, points, when, attempts[rows])
        self._require_finite("gradient", found.slope, points, when, attempts[rows])
        return found

    def step(self, value: np.ndarray, slope: Point, number: int, rate: float, when: str) -> None:
        """Makes the optimiser's move times `rate`. A line search gets the key of `number`."""
        old, count, self._rate = self.places, len(value), float(rate)
        inputs = (
            old.states,
            value,
            slope,
            np.full(count, number, np.int32),
            np.full(count, rate, "f"),
        )
        if (form := self._form) not in self._steps:
            self._steps[form] = self._compile(self._update, *rows_of(inputs, 0))
        step, self._form = self._steps[form]
        self.places = new = Places(old.attempts, *run_rows(step, self._size, *inputs))
        self._require_finite("optimiser's step", new.trained, old.trained, when, old.attempts)

    def keep(self, rows: np.ndarray) -> None:
        """Retires all attempts but those in some `rows` of `places`."""
        self.places = rows_of(self.places, rows)

    def _update(
        self, data: list[Array], value: Array, slope: Point, number: Array, rate: Array
    ) -> Held:
        structure, kinds = self._form
        leaves = [
            jax.random.wrap_key_data(x, impl=impl) if impl else x
            for x, (_, impl) in zip(data, kinds, strict=True)
        ]

        def function(point: optax.Params) -> Array:
            return self._objective(number, jax.tree.leaves(point))[0]

        def move(point: optax.Params, change: optax.Updates) -> optax.Params:
            moved = jax.tree.map(lambda x, y: (x + rate * y).astype(x.dtype), point, change)
            return self._space.moving(self._space.confine(jax.tree.leaves(moved)))

        state = jax.tree.unflatten(structure, leaves)
        return self._driver.step(state, value, self._space.moving(slope), function, move)

    def _compile(self, function: Callable[..., Held], *example: PyTree) -> tuple[_Compiled, _Form]:
        """A function that gives a state, compiled to give `Places`, and the form of that state."""
        forms: list[_Form] = []

        def flat(*args: PyTree) -> tuple[list[Array], ...]:
            state = function(*args)
            leaves, structure = jax.tree.flatten(state)
            kinds = [((np.shape(x), jax.typeof(x).dtype), _impl(x)) for x in leaves]
            forms.append((structure, tuple(kinds)))
            data = [jax.random.key_data(x) if _impl(x) else x for x in leaves]
            points = Driver.trained(state), Driver.answer(state), Driver.paces(state)
            return *map(jax.tree.leaves, points), data

        return Batched(flat, *example).compile(self._size)[0], forms[-1]

    def _require_finite(
        self, what: str, tree: PyTree, at: Point, when: str, attempts: np.ndarray
    ) -> None:
        bad = sum((~np.isfinite(x)).any(tuple(range(1, x.ndim))) for x in jax.tree.leaves(tree))
        for row in np.flatnonzero(bad)[:1]:
            values = zip(self._space.paths, self._space.values(rows_of(at, row), np), strict=True)
            shown = [f"{dotted(path)}={display.entries(x) if x.ndim else x}" for path, x in values]
            raise ValueError(
                f"The {what} is not finite at {when} of attempt {attempts[row]}, where "
                f"{', '.join(shown[: display.ROWS])}. Call the objective directly with those "
                "values to see why. Narrower bounds may help."
            )


def _impl(x: Array) -> _KeyKind:
    return jax.random.key_impl(x) if is_key(x) else None
