"""A rule that was chosen from a log, with the evidence for it."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dfpd_jax.core import display
from dfpd_jax.loop.adaptive import AdaptiveAgent

if TYPE_CHECKING:
    import pandas
    import xarray


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Advice:
    """The result of `advise`.

    Attributes:
        weight: The weight that scored best on half of the draws, if it also beat weight 1 by more
            than noise on the other half. Otherwise 1.
        temperature: The temperature that scored best at that weight.
        edge: "lowest" or "highest" if that temperature is so among several that were tried, and
            did better than the next. One beyond it may then do better still.
        rule: `[states, A]`, the probability of each action in each state that is neither terminal
            nor `unadvised`.
        unadvised: The states in which the log shows no action that the ideal allows.
        comparison: The table of `compare_best` on that other half. Its rows are "baseline", which
            is weight 1 at its own best temperature, "best", and "logged", which takes each action
            as often as the log did. If that does what the ideal forbids, its cost is infinite.
        by_episode: Whether the scores are those of an episode, and not of a step.
        scores: The exact score of each weight's rule on each draw, along ("weight", "seed"). The
            coordinate "temperature" holds each weight's best.
        logged_scores: The logged rule's score on the same draws, along "seed".
        agent: An adaptive agent with the same settings and the same actions to choose from, which
            goes on learning from the log's counts.
    """

    weight: float
    temperature: float
    edge: str | None = None
    rule: "pandas.DataFrame"
    unadvised: tuple[str, ...]
    comparison: "pandas.DataFrame"
    by_episode: bool
    scores: "xarray.DataArray" = dataclasses.field(repr=False)
    logged_scores: "xarray.DataArray" = dataclasses.field(repr=False)
    agent: AdaptiveAgent = dataclasses.field(repr=False)

    @display.summary
    def __repr__(self) -> Iterator[str]:
        """The weight, the evidence for it, and its rule."""
        plain, best, logged = (self.comparison.loc[x] for x in ("baseline", "best", "logged"))
        verdict = "no other beat it" if self.weight == 1 else "it beat weight 1"
        yield f"Advice: weight {self.weight:g}, since {verdict} by more than noise"
        facts = {
            "temperature": display.number(self.temperature)
            + f", the {self.edge} tried" * bool(self.edge),
            "scores": f"{self.scores.name} per {'episode' if self.by_episode else 'step'}",
            "at weight 1": display.number(plain["mean"], plain.error),
        }
        changes = {f"at weight {best.weight:g}": best} if best.weight != 1 else {}
        for name, row in (changes | {"as logged": logged}).items():
            facts[f"change {name}"] = display.number(row.difference, row.difference_error)
        if self.unadvised:
            facts["no advice in"] = display.names(self.unadvised)
        yield from display.facts(facts)
        yield from display.matrix("rule", self.rule.index, self.rule.columns, self.rule.to_numpy())
