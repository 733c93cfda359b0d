"""Checks a batch's size, and sums over the devices that hold its samples."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import errors, meshes, versions

AxisName = Hashable | None


def size_of(batch: Any) -> int:
    """Returns the number of samples. It raises unless all arrays of the batch agree on a positive one."""
    shapes = [jnp.shape(x) for x in jax.tree.leaves(batch)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
        raise errors.ArgumentValueError(
            f"The batch at {errors.source_line()} has shapes {shapes}. Give all its arrays the same leading "
            "axis, with at least one sample."
        )
    return sizes.pop()


def localizer(tree: Any, axis_name: AxisName = None) -> Callable[[Any], Any]:
    """Returns a function that makes arrays vary under `shard_map` as `tree` does, and along `axis_name`.

    Reverse mode would sum the gradient of any other array over the devices.
    """
    leaves = jax.tree.leaves(tree)
    if axis_name is not None:
        leaves.append(lax.axis_index(axis_name))
    axes = frozenset().union(*(versions.varying_mesh_axes(x) for x in leaves))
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
    """Returns the mean over the devices."""
    device_count(axis_name)  # This raises a clear error if nothing binds the axis.
    return tree if axis_name is None else lax.pmean(tree, axis_name)


def total(tree: Any, axis_name: AxisName) -> Any:
    """Returns the sum over the devices."""
    return tree if axis_name is None else lax.psum(tree, axis_name)


def on_all_devices(condition: jax.Array, axis_name: AxisName) -> jax.Array:
    """Tells whether the condition holds on every device. All of them then take the same branch."""
    return total((~condition).astype(jnp.int32), axis_name) == 0


def over_devices(
    fn: Callable[[Any, Any, AxisName], Any], shared: Any, batch: Any, axis_name: AxisName
) -> Any:
    """Calls `fn(shared, batch, axis_name)`, which sums over the samples of all devices.

    Explicit sharding refuses to guess how such a sum is to be done, so there the axis gets a name.
    """
    device_count(axis_name)  # This raises a clear error if nothing binds the axis.
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(batch)]
    explicit = [sharding for sharding in shardings if sharding.spec and sharding.spec[0] is not None]
    if not explicit:
        return fn(shared, batch, axis_name)
    mesh = explicit[0].mesh
    batch_axes = explicit[0].spec[0]
    all_axes = tuple(jax.tree.leaves((axis_name, batch_axes)))
    whole = jax.NamedSharding(mesh, jax.P())
    by_sample = jax.NamedSharding(mesh, jax.P(batch_axes))

    @jax.shard_map(mesh=mesh, in_specs=(whole.spec, by_sample.spec), out_specs=whole.spec)
    def on_each_device(shared: Any, batch: Any) -> Any:
        return fn(shared, batch, all_axes)

    @jax.jit
    def on_mesh(shared: Any, batch: Any) -> Any:
        return on_each_device(jax.reshard(shared, whole), jax.reshard(batch, by_sample))

    return on_mesh(shared, batch)
