"""The rules of a finite-horizon plan, worked out from its values when they are asked for."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dfpd_jax.aliases import Index
from dfpd_jax.core.options import Options
from dfpd_jax.core.records import cast, record
from dfpd_jax.tabular.aims import Aims
from dfpd_jax.tabular.backup import backup
from dfpd_jax.tabular.finite import recomputed, step_rules, with_stage
from dfpd_jax.tabular.plans import Rules
from dfpd_jax.tabular.stages import Stage
from dfpd_jax.tabular.tables import model_size
from dfpd_jax.tabular.transitions import Transitions


@record
class Recipe:
    """What the rules of a finite-horizon plan follow from, by one backup for each step.

    Attributes:
        following: `[T, S]`, the centred value after each step, infinite in dead states.
    """

    model: Transitions
    ideal: Aims
    options: Options
    following: Array

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of states and actions."""
        return model_size("model", self.model)

    @property
    def actions(self) -> int:
        """The number of actions, also in a batch of recipes."""
        return jax.tree.leaves(self.model)[0].shape[-2]

    def rules_at(self, t: Index) -> Rules:
        """The rules of step `t`."""
        return self._derivation()(t)

    def all_rules[T](self, keep: Callable[[Rules], T]) -> T:
        """What `keep` takes from the rules of each step."""
        steps, states = self.following.shape
        rules_at = self._derivation()
        return jax.lax.map(recomputed(lambda t: keep(rules_at(t)), states), jnp.arange(steps))

    def _derivation(self) -> Callable[[Index], Rules]:
        ready = cast(self, self.following.dtype)
        staged = with_stage(ready.model, ready.ideal, ready.options)

        def rules_at(t: Index) -> Rules:
            following = jax.lax.dynamic_index_in_dim(ready.following, t, keepdims=False)
            dead = jnp.isposinf(following)
            following = jnp.where(dead, 0, following)

            def derive(stage: Stage) -> Rules:
                result = backup(stage, stage.future(following))
                return step_rules(stage, following, result, self.options.ties)

            return staged(derive, t, dead)

        return rules_at
