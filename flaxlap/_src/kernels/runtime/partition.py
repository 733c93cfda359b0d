"""Splits a kernel call over the devices that hold its batch.

XLA would gather the operands of a plain custom call, and marking the target as batch-partitionable would
slice shared operands such as weights. So XLA asks this module how to split the call, once it has placed the
operands. A program may use several meshes, or none, so a placement is read as plain numbers: for each device,
which tile of the array it holds.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

from flaxlap._src import versions

_ALL_DEVICES = "flaxlap_devices"

# An array of [devices, axes]. It says which tile each device holds along each axis, counted from 0.
Tiles = np.ndarray
Avals = Sequence[jax.core.ShapedArray]


def _tiles_of(sharding: Any, rank: int, devices: Sequence[Any]) -> Tiles:
    """Reads off which tile of an array each device holds."""
    tiles = np.zeros((len(devices), rank), int)
    if sharding is None:
        return tiles
    # Any number of tiles divides the number of devices, which it may not do for the array's own sizes.
    size = len(devices)
    pieces = sharding.devices_indices_map((size,) * rank)
    for position, device in enumerate(devices):
        for axis, piece in enumerate(pieces[device]):
            start, stop, _ = piece.indices(size)
            tiles[position, axis] = start // (stop - start)
    return tiles


def _sharding_of(tiles: Tiles, devices: Sequence[Any]) -> jax.sharding.Sharding:
    """Undoes `_tiles_of`. Every tile must be on equally many devices."""
    counts = (tiles.max(axis=0) + 1).tolist()
    order = sorted(range(len(devices)), key=lambda device: tiles[device].tolist())
    return versions.tiled_sharding(devices, counts, order)


def _is_even(tiles: Tiles) -> bool:
    """Tells whether every combination of tiles is held, and by equally many devices."""
    _, holders = np.unique(tiles, axis=0, return_counts=True)
    combinations = np.prod(tiles.max(axis=0) + 1)
    return len(holders) == combinations and holders.min() == holders.max()


def _groups_to_sum(batch_tiles: Tiles, kept_axes: Sequence[int]) -> list[list[int]]:
    """Returns the groups of devices whose partial results add up to one tile of a result with these axes.

    Where several devices hold the same samples, each joins a different group, so that no sample counts twice.
    """
    copies_seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    groups = collections.defaultdict(list)
    for device, tile in enumerate(map(tuple, batch_tiles.tolist())):
        result_tile = tuple(tile[axis] for axis in kept_axes)
        groups[result_tile, copies_seen[tile]].append(device)
        copies_seen[tile] += 1
    return list(groups.values())


class _SplitCall:
    """One call of a kernel, and the answers to XLA's questions about it."""

    def __init__(
        self, call: Callable[..., Any], rank: int, operands: Avals, results: Avals, devices: Sequence[Any]
    ) -> None:
        self._call = call
        self._operands = operands
        self._results = results
        self._devices = devices
        self._batch = jax.lax.broadcast_shapes(*(aval.shape[:rank] for aval in operands))

    def _batch_axes(self, aval: jax.core.ShapedArray) -> list[int]:
        """Returns the batch axes that an array has in full. Along the others it is shared, or is a sum."""
        return [axis for axis, size in enumerate(self._batch) if aval.shape[axis] == size]

    def _batch_tiles(self, placed: Sequence[jax.ShapeDtypeStruct]) -> Tiles:
        """Cuts each batch axis as the first operand does that cuts it in a usable way."""
        chosen = np.zeros((len(self._devices), len(self._batch)), int)
        for aval, operand in zip(self._operands, placed):
            tiles = _tiles_of(operand.sharding, aval.ndim, self._devices)
            for axis in self._batch_axes(aval):
                count = tiles[:, axis].max() + 1
                if chosen[:, axis].any() or self._batch[axis] % count:
                    continue
                candidate = chosen.copy()
                candidate[:, axis] = tiles[:, axis]
                if _is_even(candidate):
                    chosen = candidate
        return chosen

    def _shardings(self, batch_tiles: Tiles, avals: Avals) -> tuple[jax.sharding.Sharding, ...]:
        shardings = []
        for aval in avals:
            axes = self._batch_axes(aval)
            tiles = np.zeros((len(self._devices), aval.ndim), int)
            tiles[:, axes] = batch_tiles[:, axes]
            shardings.append(_sharding_of(tiles, self._devices))
        return tuple(shardings)

    def infer_results(self, _mesh: Any, args: Any, _results: Any) -> tuple[jax.sharding.Sharding, ...]:
        """Only the partitioner before Shardy asks this. Shardy reads `rule`."""
        (placed,) = args
        return self._shardings(self._batch_tiles(placed), self._results)

    def partition(self, _mesh: Any, args: Any, _results: Any) -> tuple[Any, ...]:
        """Returns a mesh, the program of one device, and where its results and its operands lie."""
        (placed,) = args
        batch_tiles = self._batch_tiles(placed)

        def on_one_device(operands: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
            results = []
            # Under an explicit mesh, JAX would put sharding constraints into the local program.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                for aval, result in zip(self._results, self._call(*operands)):
                    groups = _groups_to_sum(batch_tiles, self._batch_axes(aval))
                    if len(groups) < len(self._devices):
                        result = jax.lax.psum(result, _ALL_DEVICES, axis_index_groups=groups)
                    results.append(result)
            return tuple(results)

        mesh = jax.sharding.Mesh(self._devices, (_ALL_DEVICES,))
        result_shardings = self._shardings(batch_tiles, self._results)
        return mesh, on_one_device, result_shardings, (self._shardings(batch_tiles, self._operands),)

    def rule(self) -> tuple[str, tuple[str, ...]]:
        """Returns Shardy's rule, written as for einsum, and its names for the axes that must stay whole."""
        arrays = []
        whole = []
        for number, aval in enumerate([*self._operands, *self._results]):
            names = []
            for axis in range(aval.ndim):
                if axis in self._batch_axes(aval):
                    names.append(f"batch{axis}")
                else:
                    names.append(f"whole{number}_{axis}")
                    whole.append(names[-1])
            arrays.append(" ".join(names))
        count = len(self._operands)
        return ", ".join(arrays[:count]) + " -> " + ", ".join(arrays[count:]), tuple(whole)


def over_batch(
    call: Callable[..., Any], batch_rank: int, operands: Avals, results: Avals, devices: Sequence[Any]
) -> Callable[..., Any]:
    """Returns `call`, run on each device's part of the first `batch_rank` axes.

    A result of size 1 along such an axis is a sum along it. Only the number and the order of `devices` count.
    """
    split = _SplitCall(call, batch_rank, operands, results, devices)
    rule, whole = split.rule()
    # custom_partitioning reads the signature, so the operands travel as one tuple.
    sharded = custom_partitioning(lambda args: tuple(call(*args)))
    sharded.def_partition(
        partition=split.partition,
        infer_sharding_from_operands=split.infer_results,
        decode_shardings=False,
        sharding_rule=rule,
        need_replication_factors=whole,
    )
    return lambda *args: sharded(args)
