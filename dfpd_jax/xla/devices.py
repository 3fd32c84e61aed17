"""Sharing a batch out over this host's devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, Mesh, PartitionSpec

from dfpd_jax.aliases import PyTree
from dfpd_jax.xla.primitives import Axes

_AXIS = "dfpd_runs"

# The mesh that takes the runs of `evaluate`, or None. `jax.set_mesh` would put the mesh into the
# type of every array, and a trace with such types cannot be replayed inside `jax.shard_map`.
runs_mesh = jax.make_user_context(None)

# The identity, with a result whose type names no mesh.
_unplace = Primitive("dfpd_unplace")
_unplace.def_impl(lambda x: x)
_unplace.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype, weak_type=x.weak_type))
mlir.register_lowering(_unplace, lambda _, x: [x])
batching.defvectorized(_unplace)
ad.deflinear2(_unplace, lambda cotangent, _: [cotangent])


def unplaced(x: Array) -> Array:
    """`x` without this module's mesh in its type, where an earlier result may have put it."""
    return _unplace.bind(x) if jax.typeof(x).sharding.mesh.auto_axes == (_AXIS,) else x


def local_mesh() -> Mesh | None:
    """This host's devices, or None if there is only one or `jax.default_device` has chosen one."""
    devices = jax.local_devices()
    if len(devices) == 1 or jax.config.values["jax_default_device"] is not None:
        return None
    return Mesh(devices, (_AXIS,), axis_types=(AxisType.Auto,))


def all_devices() -> AbstractContextManager[None]:
    """A context in which `evaluate`, and so `tune`, shares its runs out over this host's devices.

    The runs and their random numbers stay the same. `sweep` uses every device without it.

    Returns:
        A context manager.

    Example:
        >>> problem, rule = dfpd.examples.paper(), np.eye(2)[[1, 1, 1]]
        >>> with dfpd.all_devices():
        ...     score = dfpd.evaluate(jax.random.key(0), problem, rule)
        >>> score.action_share.round(3).tolist()
        [0.0, 1.0]
    """
    return runs_mesh(local_mesh())


def vmap_over[R](mesh: Mesh | None, function: Callable[..., R], in_axes: Axes) -> Callable[..., R]:
    """`jax.vmap`, with an equal part of the batch on each device. Each axis is 0 or None."""
    batched = jax.vmap(function, tuple(in_axes))
    if mesh is None:
        return batched
    split, whole = PartitionSpec(_AXIS), PartitionSpec()
    specs = tuple(whole if axis is None else split for axis in in_axes)
    # A simulator's loops start from constants, which the check takes for an error.
    mapped = jax.shard_map(batched, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)

    def call(*args: PyTree) -> R:
        pairs = list(zip(args, in_axes, strict=True))
        size = len(jax.tree.leaves([x for x, axis in pairs if axis == 0])[0])

        def pad(x: Array) -> Array:
            spare = -size % mesh.size
            return x[jnp.minimum(jnp.arange(size + spare), size - 1)] if spare else x

        results = mapped(*(x if axis is None else jax.tree.map(pad, x) for x, axis in pairs))
        return jax.tree.map(lambda x: x[:size], results)

    return call
