"""Checks a batch's size, and sums over the devices that hold its samples."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import errors, meshes, versions

AxisName = Hashable | None


def size_of(batch: Any) -> int:
    sizes = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise errors.ArgumentValueError(
            f"The batch at {errors.source_line()} has shapes {[jnp.shape(x) for x in jax.tree.leaves(batch)]}"
            ". Give all its arrays the same leading axis, with at least one sample."
        )
    return sizes.pop()[0]


def localizer(tree: Any, axis_name: AxisName = None) -> Callable[[Any], Any]:
    """Makes arrays vary under `shard_map` as `tree` does. Else reverse mode would sum over the devices."""
    leaves = jax.tree.leaves((tree, None if axis_name is None else lax.axis_index(axis_name)))
    axes = frozenset().union(*map(versions.varying_mesh_axes, leaves))
    return lambda arrays: jax.tree.map(lambda x: meshes.vary_over(x, axes), arrays)


def device_count(axis_name: AxisName) -> int:
    try:
        return 1 if axis_name is None else lax.axis_size(axis_name)
    except NameError:
        raise errors.ArgumentValueError(
            f"`axis_name` is {axis_name!r}, but no `shard_map` binds that axis at "
            f"{errors.source_line()}. Leave it out under plain `jit`, which averages over a sharded batch."
        ) from None


def average(tree: Any, axis_name: AxisName) -> Any:
    """The mean over devices."""
    device_count(axis_name)
    return tree if axis_name is None else lax.pmean(tree, axis_name)


def total(tree: Any, axis_name: AxisName) -> Any:
    """The sum over devices."""
    return tree if axis_name is None else lax.psum(tree, axis_name)


def on_all_devices(condition: jax.Array, axis_name: AxisName) -> jax.Array:
    """Whether the condition holds on every device. All of them then take the same branch."""
    return total((~condition).astype(jnp.int32), axis_name) == 0


def over_devices(
    fn: Callable[[Any, Any, AxisName], Any], shared: Any, batch: Any, axis_name: AxisName
) -> Any:
    """fn(shared, batch, axis_name), which sums over the samples of all devices.

    Explicit sharding refuses to guess how such a sum is to be done, so there the axis gets a name.
    """
    device_count(axis_name)
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(batch))
    explicit = next((s for s in shardings if s.spec and s.spec[0] is not None), None)
    if explicit is None:
        return fn(shared, batch, axis_name)
    mesh, axes = explicit.mesh, explicit.spec[0]
    whole, by_sample = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P(axes))
    local = jax.shard_map(
        lambda a, b: fn(a, b, tuple(jax.tree.leaves((axis_name, axes)))),
        mesh=mesh,
        in_specs=(whole.spec, by_sample.spec),
        out_specs=whole.spec,
    )
    return jax.jit(lambda a, b: local(jax.reshard(a, whole), jax.reshard(b, by_sample)))(shared, batch)
