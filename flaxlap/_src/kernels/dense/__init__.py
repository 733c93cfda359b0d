"""The jet of a matrix product, with the elementwise function that follows it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.jet import add
from flaxlap._src.algebra.precision import FULL, matrix_product
from flaxlap._src.kernels import elementwise
from flaxlap._src.kernels.dense import tpu
from flaxlap._src.kernels.fused.gradients import by_parts
from flaxlap._src.kernels.runtime.op import Op, Shapes


def _compose(
    activate: Callable[..., tuple[jax.Array, ...]],
    jacobian: jax.Array,  # [K, R, F]
    kernel: jax.Array,  # [F, O]
    laplacian: jax.Array | None = None,  # [R, F]
    side_jacobian: jax.Array | None = None,  # [K, R, E]: more input features, not copied next to the F
    side_kernel: jax.Array | None = None,  # [E, O]
    jacobian_offset: jax.Array | None = None,  # [K, R or 1, O], added to the product
    laplacian_offset: jax.Array | None = None,  # [R, O], added to the product
    residual: jax.Array | None = None,  # [K, R, O], added to the resulting Jacobian
    residual_scale: jax.Array | None = None,  # [], multiplies it
    precision: jax.lax.PrecisionLike = FULL,
    **activation: Any,
) -> tuple[jax.Array, ...]:
    """Returns the Jacobian [K, R, O] and the Laplacian [R, O] of a layer.

    `activation` has the other operands of the elementwise op, which `activate` computes. A bare product has
    none of them.
    """
    times = functools.partial(matrix_product, precision=precision)
    out = times(jacobian, kernel)
    if side_jacobian is not None and side_kernel is not None:
        out += times(side_jacobian, side_kernel)
    out_laplacian = laplacian_offset
    if laplacian is not None:
        out_laplacian = add(laplacian_offset, times(laplacian, kernel))
    if activation:
        out, out_laplacian = activate(
            jacobian=out, laplacian=out_laplacian, offset=jacobian_offset, **activation
        )
    elif jacobian_offset is not None:
        out += jacobian_offset
    if residual is not None:
        out += residual if residual_scale is None else residual_scale * residual
    return out, jnp.zeros_like(out[0]) if out_laplacian is None else out_laplacian


def _with_inputs_joined(operands: dict[str, Any], precision: jax.lax.PrecisionLike) -> dict[str, Any]:
    """Appends the side input to the main one. The Laplacian, which has no side, moves into its offset."""
    joined = dict(operands)
    joined["jacobian"] = jnp.concatenate([operands["jacobian"], joined.pop("side_jacobian")], -1)
    joined["kernel"] = jnp.concatenate([operands["kernel"], joined.pop("side_kernel")])
    if "laplacian" in operands:
        laplacian = matrix_product(joined.pop("laplacian"), operands["kernel"], precision)
        joined["laplacian_offset"] = add(laplacian, operands.get("laplacian_offset"))
    return joined


def _in_few_passes(kernels: str, **operands: Any) -> tuple[jax.Array, ...]:
    """Computes the op from XLA's products, with as few passes over the resulting Jacobian as XLA allows."""
    features, columns = operands["kernel"].shape
    if "side_kernel" in operands and features + len(operands["side_kernel"]) < columns:
        # Joining narrow inputs moves less than a second product would, which reads and writes the result.
        operands = _with_inputs_joined(operands, operands.get("precision", FULL))
    if "residual" not in operands or "first" not in operands:
        return _compose(functools.partial(elementwise.elementwise, kernels), **operands)
    residual = operands.pop("residual")
    if "residual_scale" in operands:
        residual = operands.pop("residual_scale") * residual
    return _compose(functools.partial(elementwise.with_residual, residual), **operands)


def _has_several_columns(shapes: Shapes) -> bool:
    """Tells whether there are several columns. One would leave all but one of the CPU's lanes idle."""
    _, columns = shapes["kernel"]
    return columns > 1


def _product(rows: jax.Array, kernel: jax.Array, precision: jax.lax.PrecisionLike = FULL) -> tuple[jax.Array]:
    """Computes rows[R, F] @ kernel[F, O]."""
    return (matrix_product(rows, kernel, precision),)


dense = Op(
    "dense",
    (
        *("jacobian", "kernel", "laplacian", "side_jacobian", "side_kernel"),
        *("jacobian_offset", "laplacian_offset", "first", "second", "keep", "diagonal", "gram"),
        *("residual", "residual_scale", "prescale"),
    ),
    functools.partial(_compose, elementwise.reference),
    composition=_in_few_passes,
    accepts={"cpu": _has_several_columns, "tpu": tpu.fits},
    on_tpu=tpu.run,
    derivative=by_parts(
        elementwise.ROW_AXES | dict(side_jacobian=1, jacobian_offset=1, laplacian_offset=0, residual=1),
        (1, 0),
    ),
)

# XLA's own product on a CPU is several times slower on the few rows of a chunk.
product = Op(
    "product",
    ("rows", "kernel"),
    _product,
    accepts={"cpu": _has_several_columns},
    derivative=by_parts(dict(rows=0), (0,)),
)
