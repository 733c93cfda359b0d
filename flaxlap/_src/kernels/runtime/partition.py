"""Splits a kernel call over the devices that hold its batch.

XLA would gather the operands of a plain custom call, and marking the target as batch-partitionable
would slice shared operands such as weights.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


def over_batch(
    call: Callable[..., Any], batch_rank: int, operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., Any]:
    """`call`, run on each device's part of the first `batch_rank` axes.

    A result of size 1 along such an axis is a sum along it.
    """
    batch = jax.lax.broadcast_shapes(*(aval.shape[:batch_rank] for aval in operands))

    def is_batch(aval: Any, axis: int) -> bool:
        return axis < batch_rank and aval.shape[axis] == batch[axis]

    def shardings(mesh: Any, shapes: Sequence[Any], avals: Sequence[Any]) -> tuple[NamedSharding, ...]:
        spec: list[Any] = [None] * batch_rank
        used: set[Any] = set()
        for shape in shapes:
            for axis, part in enumerate(tuple(getattr(shape.sharding, "spec", ()))[:batch_rank]):
                names = set(part if isinstance(part, tuple) else [part]) - {None}
                free = names and spec[axis] is None and is_batch(shape, axis) and not names & used
                if free and batch[axis] % math.prod(mesh.shape[name] for name in names) == 0:
                    spec[axis] = part
                    used |= names
        specs = [[part if is_batch(aval, axis) else None for axis, part in enumerate(spec)] for aval in avals]
        return tuple(NamedSharding(mesh, PartitionSpec(*parts)) for parts in specs)

    def local(*args: Any) -> tuple[Any, ...]:
        return tuple(call(*args))

    def partition(mesh: Any, args: Sequence[Any], _: Any) -> tuple[Any, ...]:
        inputs, outputs = shardings(mesh, args, operands), shardings(mesh, args, results)
        split = frozenset().union(*map(_mesh_axes, inputs))

        def summed(*args: jax.Array) -> tuple[jax.Array, ...]:
            others = [
                tuple(name for name in mesh.axis_names if name in split - _mesh_axes(own)) for own in outputs
            ]
            # Under an explicit mesh, JAX would put sharding constraints into the local program.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return tuple(map(jax.lax.psum, local(*args), others))

        return mesh, summed, outputs, inputs

    factors = [
        [f"batch{axis}" if is_batch(aval, axis) else f"own{i}_{axis}" for axis in range(aval.ndim)]
        for i, aval in enumerate([*operands, *results])
    ]
    words = [" ".join(names) for names in factors]
    # custom_partitioning reads the signature, so the operands cannot be variadic there.
    sharded = custom_partitioning(lambda args: local(*args))
    sharded.def_partition(
        partition=lambda mesh, args, out: _unpacked(*partition(mesh, args[0], out)),
        infer_sharding_from_operands=lambda mesh, args, _: shardings(mesh, args[0], results),
        sharding_rule=", ".join(words[: len(operands)]) + " -> " + ", ".join(words[len(operands) :]),
        need_replication_factors=tuple(name for names in factors for name in names if name.startswith("own")),
    )
    return lambda *args: sharded(args)


def _mesh_axes(sharding: NamedSharding) -> frozenset[str]:
    return frozenset(jax.tree.leaves(tuple(sharding.spec)))


def _unpacked(mesh: Any, local: Callable[..., Any], results: Any, operands: Any) -> tuple[Any, ...]:
    return mesh, lambda args: local(*args), results, (operands,)
