"""The dense op as a Pallas kernel. A tile of rows and columns goes through all the slots."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.runtime.op import Site, batch_shape, is_shared

_TILES = (256, 128)  # A tile may have these numbers of rows and columns, best first.
_VECTOR_MEMORY = 16 << 20  # A core of the smallest TPUs has so many bytes of VMEM.
# Pallas keeps two buffers for each block, and VMEM also holds spilled registers. We allow one copy for those.
_COPIES = 3

# Each operand's axes: k for slots, r for rows, o for columns, and f for features, which a tile takes whole.
_AXES = {
    **dict.fromkeys(["jacobian", "side_jacobian"], "krf"),
    **dict.fromkeys(["kernel", "side_kernel"], "fo"),
    **dict.fromkeys(["jacobian_offset", "residual"], "kro"),
    **dict.fromkeys(["laplacian_offset", "first", "second", "keep", "prescale"], "ro"),
    "laplacian": "rf",
    "diagonal": "kr1",
    "residual_scale": "11",
}
_RESULT_AXES = ("kro", "ro")


def _block_bytes(axes: str, shape: Shape, tile: int) -> int:
    """Returns the size of an array's block in VMEM, which pads it to multiples of 8 x 128."""
    lengths = {"r": tile, "o": tile, "1": 1}
    size = 4  # Every operand is float32 or int32.
    for position, multiple in ((-2, 8), (-1, 128)):
        axis = axes[position]
        length = shape[position] if axis == "f" else lengths[axis]
        size *= multiple * math.ceil(length / multiple)
    return size


def _largest_tile(shapes: Mapping[str, Shape]) -> int | None:
    """Returns the largest tile for which the blocks of all operands and results fit in VMEM, if any."""
    for tile in _TILES:
        operand_bytes = sum(_block_bytes(_AXES[name], shape, tile) for name, shape in shapes.items())
        result_bytes = sum(_block_bytes(axes, (), tile) for axes in _RESULT_AXES)
        if _COPIES * (operand_bytes + result_bytes) <= _VECTOR_MEMORY:
            return tile
    return None


def fits(shapes: Mapping[str, Shape]) -> bool:
    return shapes.keys() <= _AXES.keys() and _largest_tile(shapes) is not None


def _kernel(refs: Mapping[str, Any], out_jacobian: Any, out_laplacian: Any) -> None:
    """Computes one slot of one tile. The Laplacian's tile stays in VMEM, and each slot adds to it."""
    from jax.experimental import pallas

    def product(rows: str, kernel: str) -> jax.Array:
        return jnp.dot(refs[rows][...], refs[kernel][...], precision=HIGHEST)

    # These three leave `x` as it is if their operand is absent.
    def times(name: str, x: jax.Array) -> jax.Array:
        return refs[name][...] * x if name in refs else x

    def plus(name: str, x: jax.Array) -> jax.Array:
        return refs[name][...] + x if name in refs else x

    def kept(x: jax.Array) -> jax.Array:
        return jnp.where(refs["keep"][...] != 0, x, 0) if "keep" in refs else x

    @pallas.when(pallas.program_id(2) == 0)
    def start_laplacian() -> None:
        out_laplacian[...] = jnp.zeros_like(out_laplacian)
        if "laplacian" in refs or "laplacian_offset" in refs:
            laplacian = product("laplacian", "kernel") if "laplacian" in refs else out_laplacian[...]
            laplacian = times("prescale", plus("laplacian_offset", laplacian))
            out_laplacian[...] = kept(times("first", laplacian))

    slot = plus("jacobian_offset", product("jacobian", "kernel"))
    if "side_jacobian" in refs:
        slot += product("side_jacobian", "side_kernel")
    slot = times("prescale", slot)
    if "second" in refs:
        out_laplacian[...] += kept(times("second", times("diagonal", slot * slot)))
    slot = kept(times("first", slot))
    if "residual" in refs:
        slot += times("residual_scale", refs["residual"][...])
    out_jacobian[...] = slot


def _tiled(interpret: bool, **operands: jax.Array) -> Sequence[jax.Array]:
    from jax.experimental import pallas  # This import is slow, so it waits until it is needed.

    slots, rows, _ = operands["jacobian"].shape
    _, columns = operands["kernel"].shape
    side = _largest_tile({name: x.shape for name, x in operands.items()})
    assert side is not None, "`fits` has accepted these shapes"
    tile = dict(k=None, r=min(rows, side), o=min(columns, side))

    def block_spec(axes: str, shape: Shape) -> Any:
        def position(r: jax.Array, o: jax.Array, k: jax.Array) -> tuple[jax.Array, ...]:
            grid = dict(r=r, o=o, k=k)
            return tuple(grid.get(axis, jnp.int32(0)) for axis in axes)

        block_shape = tuple(tile.get(axis, size) for axis, size in zip(axes, shape))
        return pallas.BlockSpec(block_shape, position)

    result_shapes = [(slots, rows, columns), (rows, columns)]
    results: Sequence[jax.Array] = pallas.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, operands["jacobian"].dtype) for shape in result_shapes],
        grid=(pallas.cdiv(rows, side), pallas.cdiv(columns, side), slots),
        in_specs=[{name: block_spec(_AXES[name], x.shape) for name, x in operands.items()}],
        out_specs=[block_spec(axes, shape) for axes, shape in zip(_RESULT_AXES, result_shapes)],
        interpret=interpret,
        name="flaxlap_dense",
    )(operands)
    return results


def _with_kernel_axes(name: str, x: jax.Array) -> jax.Array:
    """Gives an operand the axes that `_AXES` lists, and a dtype that a TPU can load."""
    if name == "diagonal":
        return x.mT[..., None]
    if name == "keep":
        return x.astype(jnp.int32)
    if name == "residual_scale":
        return x[..., None, None]
    return x


def _samples_as_rows(name: str, x: jax.Array, batch_rank: int) -> jax.Array:
    """Merges the batch axes into the axis of rows. An operand without rows has a batch of one sample."""
    if "r" not in _AXES[name]:
        return x.reshape(x.shape[batch_rank:])
    if "k" not in _AXES[name]:
        return x.reshape(-1, x.shape[-1])
    slots_first = jnp.moveaxis(x, batch_rank, 0)
    return slots_first.reshape(len(slots_first), -1, x.shape[-1])


def run(site: Site, *args: jax.Array, interpret: bool = False) -> Sequence[jax.Array]:
    """Runs the kernel. Samples that share their matrices become rows, since one seldom fills a tile."""
    rank = site.batch_rank
    batch = batch_shape(args, rank)
    rows = args[site.names.index("jacobian")].shape[-2]
    operands = {}
    shares_matrices = True
    for name, given in zip(site.names, args):
        x = _with_kernel_axes(name, given)
        if "r" in _AXES[name]:
            x = jnp.broadcast_to(x, (*batch, *x.shape[rank:-2], rows, x.shape[-1]))
        elif not is_shared(x, rank):
            shares_matrices = False
        operands[name] = x
    if not shares_matrices:
        return site.batched(functools.partial(_tiled, interpret), *operands.values())

    merged = {name: _samples_as_rows(name, x, rank) for name, x in operands.items()}
    jacobian, laplacian = _tiled(interpret, **merged)
    jacobian = jacobian.reshape(len(jacobian), *batch, rows, -1)
    return jnp.moveaxis(jacobian, 0, rank), laplacian.reshape(*batch, rows, -1)
