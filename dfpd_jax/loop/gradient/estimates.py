"""A Monte Carlo score whose derivative is that of its expectation, and the choice of estimator.

forward mode                        a difference along the tangent
a few scalars                       a difference in each
anything else                       twins and reverse mode
... unless a jump is hidden         a difference in each entry, or for many a refusal
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from dfpd_jax.aliases import PyTree
from dfpd_jax.loop.gradient.differences import differences
from dfpd_jax.loop.gradient.reverse import pull_back
from dfpd_jax.loop.gradient.stretches import chart
from dfpd_jax.loop.gradient.ticks import Ticks
from dfpd_jax.loop.measuring import Sample
from dfpd_jax.loop.stepping import run_keys
from dfpd_jax.loop.summaries import Measures, summarise
from dfpd_jax.xla.batching import batched_well
from dfpd_jax.xla.devices import vmap_over
from dfpd_jax.xla.linear_maps import linear_map
from dfpd_jax.xla.tracing import chosen, float_dtype, is_moving, merged, not_differentiable

# Differences in this many scalars cost as much as reverse mode.
_FEW = 5
_MOST_ENTRIES = 64
# Only the number of trials depends on the first step.
_FIRST_STEP = 0.03

# The means, and their standard errors.
type _Estimate = tuple[Measures, Measures]

_final = not_differentiable(
    lambda x: x, "Only first derivatives of a learning agent's score exist."
)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Many runs, as a function of all the numbers that they close over, and a key.

    Attributes:
        run: From the numbers and a run's key, what the run leaves.
        ticks: The same run, tick by tick. None if it is not to be differentiated.
        runs: Their number.
        width: About how many numbers one run keeps at work.
        mesh: The devices to share the runs over, or None.
    """

    run: Callable[[list[Array], Array], Sample]
    ticks: Ticks | None
    runs: int
    width: int
    mesh: Mesh | None

    def __call__(self, numbers: list[Array], key: Array) -> _Estimate:
        """The means, and their standard errors, which have no derivative."""
        if self.ticks is None:
            return self._estimate(jax.lax.stop_gradient(numbers), key)
        estimate = jax.custom_jvp(lambda *args: self._estimate(*args))
        estimate.defjvp(lambda *args: self._differentiate(*args), symbolic_zeros=True)
        return estimate(numbers, key)

    def _estimate(self, numbers: list[Array], key: Array) -> _Estimate:
        one = batched_well(lambda *args: self.run(*args)[0], self.width)
        keys = run_keys(key, jnp.arange(self.runs))
        return summarise(vmap_over(self.mesh, one, (None, 0))(numbers, keys))

    def _differentiate(
        self, primals: tuple[list[Array], Array], tangents: tuple[list[Array], Array]
    ) -> tuple[_Estimate, _Estimate]:
        numbers, key = _final(primals[0]), primals[1]
        moving = [is_moving(x) and x.size > 0 for x in tangents[0]]
        directions = chosen(tangents[0], moving)
        if 0 < sum(x.size for x in directions) == len(directions) <= _FEW:
            samples, slopes = self._by_entry(numbers, moving, key)
            results = summarise(samples)
            direction = jnp.concatenate([x.ravel() for x in directions])
            changes = {
                name: jnp.tensordot(direction, x, 1, precision="highest").astype(x.dtype)
                for name, x in slopes.items()
            }
        elif directions:
            results = self._estimate(numbers, key)
            means, names = results[0], list(results[0])

            def forward(point: Sequence[Array], directions: Sequence[Array]) -> list[Array]:
                found = self._along(list(point[:-1]), moving, point[-1], directions)
                return [found[name] for name in names]

            def transpose(
                point: Sequence[Array], cotangents: Sequence[Array | None]
            ) -> list[Array]:
                weights = {k: x for k, x in zip(names, cotangents, strict=True) if x is not None}
                return self._back(list(point[:-1]), moving, point[-1], _final(weights))

            found = linear_map(
                forward, transpose, [*numbers, key], directions, list(means.values())
            )
            changes = dict(zip(names, found, strict=True))
        else:
            results = self._estimate(numbers, key)
            changes = jax.custom_derivatives.zero_from_primal(results[0], symbolic_zeros=True)
        still = jax.custom_derivatives.zero_from_primal(results[1], symbolic_zeros=True)
        return results, (changes, still)

    def _differences(
        self, moved: Callable[[Array], list[Array]], sizes: Array, key: Array
    ) -> tuple[dict[str, PyTree], Measures]:
        guesses = _FIRST_STEP * jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, 1)
        return differences(self.run, moved, guesses, key, self.runs, self.width, self.mesh)

    def _by_entry(
        self, numbers: list[Array], moving: list[bool], key: Array
    ) -> tuple[dict[str, PyTree], Measures]:
        flat, unravel = ravel_pytree(chosen(numbers, moving))
        return self._differences(
            lambda x: merged(unravel(flat + x), numbers, moving), abs(flat), key
        )

    def _along(
        self, numbers: list[Array], moving: list[bool], key: Array, directions: Sequence[Array]
    ) -> Measures:
        flat, unravel = ravel_pytree(chosen(numbers, moving))
        direction = ravel_pytree(list(directions))[0]
        length = abs(direction).max()
        direction /= jnp.where(length > 0, length, 1)
        size = jnp.where(direction == 0, 0, abs(flat * direction)).sum() / abs(direction).sum()
        _, slopes = self._differences(
            lambda x: merged(unravel(flat + x * direction), numbers, moving), size[None], key
        )
        return {name: (x[0] * length).astype(x.dtype) for name, x in slopes.items()}

    def _back(
        self, numbers: list[Array], moving: list[bool], key: Array, weights: Measures
    ) -> list[Array]:
        point, given = chosen(numbers, moving), jax.tree.leaves(weights)
        assert self.ticks is not None
        course = chart(self.ticks, numbers, moving, weights, key, float_dtype(weights))
        entries = sum(x.size for x in point)
        if not course.hidden:
            flags = moving + [False] * len(given)
            found = pull_back(course, numbers + given, flags, key, self.runs, self.mesh)
        elif entries <= _MOST_ENTRIES:
            flat, unravel = ravel_pytree(point)
            _, slopes = self._by_entry(numbers, moving, key)
            terms = ((slopes[k] * x[None]).reshape(entries, -1).sum(1) for k, x in weights.items())
            found = unravel(sum(terms, 0 * flat).astype(flat.dtype))
        else:
            raise ValueError(
                f"The gradient in these {entries:,} numbers cannot be found, since they reach "
                f"{course.hidden[0]}, where a run can jump or has no derivative. Choose with "
                "dfpd.greedy, or draw the action from decision.rule. If nothing jumps there, pass "
                f"what is compared through jax.lax.stop_gradient. Up to {_MOST_ENTRIES} numbers "
                "need neither."
            )
        # The cotangents of a score that failed are NaN.
        spoilt = sum((0 * x).sum() for x in given)
        return [x + jnp.asarray(spoilt, x.dtype) for x in found]
