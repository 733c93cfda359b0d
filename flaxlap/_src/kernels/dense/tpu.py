"""The dense op as a Pallas kernel. A tile of rows and columns goes through all the slots."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.runtime.op import Site

_TILES = (256, 128)  # the numbers of rows and columns that a tile may have, best first
_VECTOR_MEMORY = 16 << 20  # bytes of VMEM on a core of the smallest TPUs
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


def _kernel(refs: Mapping[str, Any], out: Any, total: Any) -> None:
    from jax.experimental import pallas

    product = lambda x, kernel: jnp.dot(refs[x][...], refs[kernel][...], precision=HIGHEST)
    times = lambda name, x: refs[name][...] * x if name in refs else x
    plus = lambda name, x: refs[name][...] + x if name in refs else x
    kept = lambda x: jnp.where(refs["keep"][...] != 0, x, 0) if "keep" in refs else x

    @pallas.when(pallas.program_id(2) == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)
        if "laplacian" in refs or "laplacian_offset" in refs:
            laplacian = product("laplacian", "kernel") if "laplacian" in refs else total[...]
            total[...] = kept(times("first", times("prescale", plus("laplacian_offset", laplacian))))

    slot = plus("jacobian_offset", product("jacobian", "kernel"))
    if "side_jacobian" in refs:
        slot += product("side_jacobian", "side_kernel")
    slot = times("prescale", slot)
    if "second" in refs:
        total[...] += kept(times("second", times("diagonal", slot * slot)))
    slot = kept(times("first", slot))
    out[...] = slot + times("residual_scale", refs["residual"][...]) if "residual" in refs else slot


def _tiled(interpret: bool, **operands: jax.Array) -> Sequence[jax.Array]:
    from jax.experimental import pallas  # slow to import

    (slots, rows, _), columns = operands["jacobian"].shape, operands["kernel"].shape[1]
    side = _largest_tile({name: x.shape for name, x in operands.items()})
    assert side is not None, "`fits` has accepted these shapes"
    tile = dict(k=None, r=min(rows, side), o=min(columns, side))

    def spec(axes: str, shape: Shape) -> Any:
        place = lambda r, o, k: tuple(dict(r=r, o=o, k=k).get(axis, jnp.int32(0)) for axis in axes)
        return pallas.BlockSpec(tuple(tile.get(axis, size) for axis, size in zip(axes, shape)), place)

    shapes, dtype = {"kro": (slots, rows, columns), "ro": (rows, columns)}, operands["jacobian"].dtype
    results: Sequence[jax.Array] = pallas.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, dtype) for shape in shapes.values()],
        grid=(pallas.cdiv(rows, side), pallas.cdiv(columns, side), slots),
        in_specs=[{name: spec(_AXES[name], x.shape) for name, x in operands.items()}],
        out_specs=[spec(*pair) for pair in shapes.items()],
        interpret=interpret,
        name="flaxlap_dense",
    )(operands)
    return results


def run(site: Site, *args: jax.Array, interpret: bool = False) -> Sequence[jax.Array]:
    """Samples that share their kernels become rows, since one sample seldom fills a tile."""
    named, rank = dict(zip(site.names, args)), site.batch_rank
    rows, batch = named["jacobian"].shape[-2], jnp.broadcast_shapes(*(x.shape[:rank] for x in args))
    if "diagonal" in named:
        named["diagonal"] = named["diagonal"].mT[..., None]
    if "keep" in named:
        named["keep"] = named["keep"].astype(jnp.int32)
    if "residual_scale" in named:
        named["residual_scale"] = named["residual_scale"][..., None, None]
    by_row = [name for name in named if "r" in _AXES[name]]
    for name in by_row:
        named[name] = jnp.broadcast_to(x := named[name], (*batch, *x.shape[rank:-2], rows, x.shape[-1]))
    if any(size != 1 for name, x in named.items() if name not in by_row for size in x.shape[:rank]):
        return site.batched(functools.partial(_tiled, interpret), *named.values())

    def folded(name: str, x: jax.Array) -> jax.Array:
        if name not in by_row:
            return x.reshape(x.shape[rank:])
        x = jnp.moveaxis(x, rank, 0) if "k" in _AXES[name] else x
        return x.reshape(*x.shape[: x.ndim - rank - 2], -1, x.shape[-1])

    out, total = _tiled(interpret, **{name: folded(name, x) for name, x in named.items()})
    return jnp.moveaxis(out.reshape(len(out), *batch, rows, -1), 0, rank), total.reshape(*batch, rows, -1)
