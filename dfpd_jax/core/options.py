"""The settings of a design, shared by the solvers and the adaptive agent."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import PyTree, Table
from dfpd_jax.core.checks import Checks, check_choice, check_constant, check_count, check_shape
from dfpd_jax.core.precision import complement, remainder, require_held
from dfpd_jax.core.records import as_numbers, indices, record, static
from dfpd_jax.xla.tracing import is_traced

NUMBERS = "weight", "model_weight", "rule_weight", "gamma", "temperature", "tolerance"

type Risk = Callable[[Array, Array], Array]
"""From the chances and the costs of some outcomes, `[K]`, the certain cost that is as bad."""


@record
class Options:
    """How a rule is designed. `solve` describes the fields.

    `remainders` holds 1 less each weight and gamma, from before they were rounded.
    """

    weight: Table
    model_weight: Table = None
    rule_weight: Table = None
    temperature: Table
    gamma: Table
    tolerance: Table
    remainders: dict[str, Table] | None = None
    risk: Risk | None = indices(default=None)  # Its arrays keep their own types.
    pointer: str = static()
    ties: str = static()
    horizon: int | None = static()

    @property
    def weights(self) -> dict[str, Table]:
        """The weights that apply, by name: the one for both, or the model's and the rule's."""
        own = {"model_weight": self.model_weight, "rule_weight": self.rule_weight}
        if all(x is None for x in own.values()):
            return {"weight": self.weight}
        return {name: self.weight if x is None else x for name, x in own.items()}

    @property
    def numbers(self) -> list[Table]:
        """Those that set the precision of a design."""
        return [getattr(self, name) for name in NUMBERS] + [self.remainders]

    def complement(self, name: str) -> Array:
        """1 less gamma or one of the `weights`, with all its digits even if that is nearly 1."""
        name = "weight" if getattr(self, name) is None else name
        return complement(getattr(self, name), (self.remainders or {}).get(name))

    def check_options(
        self, checks: Checks, pointers: tuple[str, ...] = ("optimal", "fixed")
    ) -> None:
        """Checks the options, for a family of models that has these `pointers`."""
        check_choice("pointer", self.pointer, pointers)
        check_choice("ties", self.ties, ("soft", "first", "last"))
        if self.risk is not None and not callable(self.risk):
            raise ValueError(f"risk must be a function of chances and costs, but is {self.risk!r}.")
        for name in ("temperature", "gamma", "tolerance"):
            check_constant(name, getattr(self, name))
            check_shape(name, getattr(self, name), (), meaning="a scalar")
        for name in NUMBERS:
            check_range(checks, name, getattr(self, name))

    def with_numbers(self, numbers: dict[str, Table]) -> Options:
        """These options alone, with other values for some of the `NUMBERS`."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        # XLA would fold a constant into the plan, and round it otherwise than an agent's own.
        numbers, remainders = jax.tree.map(
            lambda x: x if is_traced(x) else jax.lax.optimization_barrier(x),
            (numbers, _remainders(numbers)),
        )
        remainders = (self.remainders or {}) | remainders
        return Options(**fields | numbers | {"remainders": remainders})


def check_range(checks: Checks, name: str, x: Table, label: str | None = None) -> None:
    """Checks the values of one of the `NUMBERS`, or of a forgetting factor or a curiosity."""
    ranges = {"temperature": checks.positive, "tolerance": checks.non_negative}
    ranges["curiosity"] = checks.non_negative
    ranges.get(name, checks.unit)(label or name, x)


def _remainders(numbers: dict[str, Table]) -> dict[str, Table]:
    shares = numbers.keys() - {"temperature", "tolerance"}
    return {name: remainder(numbers[name]) for name in shares}


def option_fields(
    *, pointer: str, ties: str, horizon: int | None, **numbers: Table
) -> dict[str, PyTree]:
    """Turns a caller's arguments into the fields of `Options`."""
    optional = ("model_weight", "rule_weight")
    given = {name: x for name, x in numbers.items() if x is not None or name not in optional}
    given = {name: as_numbers(name, x) for name, x in given.items()}
    for name in given.keys() - {"tolerance"}:
        require_held(name, given[name], jnp.result_type(float))
    return given | {
        "remainders": _remainders(given),
        "pointer": pointer,
        "ties": ties,
        "horizon": None if horizon is None else check_count("horizon", horizon),
    }
