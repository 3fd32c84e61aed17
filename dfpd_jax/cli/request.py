"""What the user asked of a study, and the reading of the options that are text."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray

DEFAULT_GRID = "0:1:11"
# At weight 0 a linear design ignores the future, and a short memory learns nothing of a plant.
PLANT_GRIDS = "0.1:1:10", "0.8:1:11"
MEASURES = "cost", "stage_cost"

_MOST_GRID_VALUES = 10_000
_MOST_LISTED_STATES = 12

type Option = Any
"""An option's value, of the type that the command or the library declares for it."""

type Keywords = dict[str, Option]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A call of the command.

    Attributes:
        source: The problem's name, id or path.
        out: The folder for the results.
        overwrite: Whether earlier results there may be replaced.
        key: The seed of all random numbers.
        given: The other options that the user gave, by name.
    """

    source: str
    out: Path
    overwrite: bool
    key: int
    given: Keywords

    def only(self, *names: str) -> Keywords:
        """Those of the options `names` that were given."""
        return {name: self.given[name] for name in names if name in self.given}

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """Refuses options that would have no effect."""
        for name in self.only(*names):
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")

    def grid(self, name: str, default: str = DEFAULT_GRID) -> list[float]:
        """The values of an option that is written as a list or as FIRST:LAST:COUNT."""
        import numpy as np  # The command's help does not wait for it.

        text = self.given.get(name, default)
        try:
            if ":" in text:
                first, last, count = text.split(":")
                if int(count) > _MOST_GRID_VALUES:
                    raise OverflowError
                values = np.linspace(float(first), float(last), int(count)).round(12).tolist()
            else:
                values = [float(part) for part in text.split(",") if part.strip()]
        except OverflowError:
            raise ValueError(f"--{name} may have at most {_MOST_GRID_VALUES:,} values.") from None
        except ValueError:
            values = []
        if not values or not all(0 <= x <= 1 for x in values):
            raise ValueError(
                f"--{name} must be numbers from 0 to 1, written as 0.1,0.5,1 or as "
                f"FIRST:LAST:COUNT, but got {text!r}."
            )
        return sorted(set(values))

    def target(
        self, default: str, states: Sequence[str] = (), terminal_states: tuple[int, ...] = ()
    ) -> "Target":
        """The score that --score names. An exact match goes before one in another letter case."""
        from dfpd_jax.tabular.naming import suggest  # The command's help must not import JAX.

        text = self.given.get("score", default).strip()
        target = functools.partial(Target, terminal_states=terminal_states)
        targets = {name: target(name=name, state=None) for name in MEASURES}
        for number, name in enumerate(states):
            targets[f"share:{name}"] = share = target(name=name, state=number)
            targets.setdefault(name, share)
        alike = [name for name in targets if name.casefold() == text.casefold()]
        if text in targets or len(alike) == 1:
            return targets[text if text in targets else alike[0]]
        if not states:
            raise ValueError(f"--score must be stage_cost or cost, but got {text!r}.")
        few = len(states) <= _MOST_LISTED_STATES
        raise ValueError(
            f"--score must be stage_cost, cost or one of the states"
            f"{' ' + ', '.join(states) if few else ''}, but got {text!r}. "
            + suggest(text, [*MEASURES, *states])
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """What a study optimises: a cost, which it minimises, or a state's share, which it maximises.

    Attributes:
        name: The name of the measure or of the state.
        state: The state's number, or None for a cost.
        terminal_states: Those of the problem.
        has_final_loss: Whether the problem has one, which then counts toward either cost.
    """

    name: str
    state: int | None
    terminal_states: tuple[int, ...]
    has_final_loss: bool = False

    @property
    def by_episode(self) -> bool:
        """Whether the way in which a run ends matters, so that a mean per step would mislead."""
        return bool(self.terminal_states) or self.has_final_loss

    @property
    def maximise(self) -> bool:
        """Whether higher is better."""
        return self.state is not None

    @property
    def title(self) -> str:
        """The heading of the score's column."""
        if self.state in self.terminal_states:
            return f"share ending in {self.name}"
        if self.maximise:
            return f"share of {self.name}"
        return self.name.replace("_", " ") + " per episode" * self.by_episode

    def of(self, results: "xarray.Dataset") -> "xarray.DataArray":
        """The target in a sweep's results, averaged over any episodes."""
        shares = "ending_share" if self.state in self.terminal_states else "state_share"
        scores = results[self.name] if self.state is None else results[shares][..., self.state]
        if self.has_final_loss and not self.maximise:
            scores = scores + results.final_cost
        return scores.mean("episode", skipna=False) if self.by_episode else scores
