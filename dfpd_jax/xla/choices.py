"""Marks for the places where a run chooses, so that its gradient can try the other options.

A mark returns its first argument, and compiles to nothing. `loop.gradient` finds it in a trace.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from dfpd_jax.aliases import Index, Numeric
from dfpd_jax.xla.primitives import Axes


def _mark(name: str) -> Primitive:
    mark = Primitive(name)
    mark.def_impl(lambda x, *_, **__: x)
    mark.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(mark, lambda _, x, *others, **__: [x])

    def jvp(
        primals: Sequence[Array], tangents: Sequence[Array], **params: bool
    ) -> tuple[Array, Array]:
        return mark.bind(*primals, **params), tangents[0]

    def batch(args: Sequence[Array], axes: Axes, **params: bool) -> tuple[Array, int]:
        pairs = list(zip(args, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        return mark.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), **params), 0

    ad.primitive_jvps[mark], batching.primitive_batchers[mark] = jvp, batch
    return mark


DRAW, CONTEST = _mark("dfpd_draw"), _mark("dfpd_contest")
MARKS = DRAW, CONTEST


def drawn(index: Index, chances: Array, *, whole: bool = False) -> Array:
    """Marks an `index` as drawn in proportion to `chances`, `[N]`.

    `whole` says that they account for every choice on the way to it, as an agent's rule does.
    """
    return DRAW.bind(index, chances, whole=whole)


def contested(
    rule: Array,
    gaps: Array,
    rivals: Array,
    *,
    sizes: Numeric = 1.0,
    stake: Numeric = 1.0,
    soft: bool = False,
) -> Array:
    """Marks a `rule`, `[..., A]`, that jumps to a rival when that rival's gap falls through 0.

    Args:
        rule: The distribution over the options.
        gaps: How far each option is behind the leader, in units of `sizes`.
        rivals: True for the options that could take the lead.
        sizes: The size of the terms that each gap is a difference of. A gap may shrink by many
            orders and never change its sign, if its terms shrink too.
        stake: `[...]`, the share of the behaviour that hangs on this rule.
        soft: Whether the rule is a softmax of `-gaps * sizes`, which jumps only if it is steep.
    """
    parts = gaps, rivals, sizes, jnp.asarray(stake)[..., None]
    tables = (jnp.broadcast_to(x, rule.shape).astype(rule.dtype) for x in parts)
    return CONTEST.bind(rule, *tables, soft=soft)
