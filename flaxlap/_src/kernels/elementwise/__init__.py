"""The jet of an elementwise function g: one pass scales J and sums its squares."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.gradients import by_parts
from flaxlap._src.kernels.runtime.op import Op
from flaxlap._src.kernels.runtime.weights import lowered

ROW_AXES = dict(jacobian=1, first=0, second=0, laplacian=0, keep=0, diagonal=0, gram=0, offset=1, prescale=0)


def reference(
    jacobian: jax.Array,  # [K, R, F]
    first: jax.Array,  # [R, F], g'
    second: jax.Array | None = None,  # [R, F], g''
    laplacian: jax.Array | None = None,  # [R, F]
    keep: jax.Array | None = None,  # [R, F], bool: the results are zero where it is false
    diagonal: jax.Array | None = None,  # [R or 1, K]
    gram: jax.Array | None = None,  # [R or 1, K, K], symmetric
    offset: jax.Array | None = None,  # [K, R or 1, F], added to J
    prescale: jax.Array | None = None,  # [R, F], multiplies J and L before anything is squared
) -> tuple[jax.Array, jax.Array]:
    """Returns g' J and g' L + g'' <J, W J>."""
    if offset is not None:
        jacobian += offset
    if keep is not None:  # before the products too, or a dropped NaN would reach the gradients of g' and g''
        jacobian = jnp.where(keep[None], jacobian, 0)
        laplacian = None if laplacian is None else jnp.where(keep, laplacian, 0)
    if prescale is not None:
        jacobian = prescale[None] * jacobian
        laplacian = None if laplacian is None else prescale * laplacian
    total = jnp.zeros_like(first) if laplacian is None else first * laplacian
    if second is not None:
        total += second * jnp.sum(jacobian * lowered(jacobian, diagonal, gram), 0)
    scaled = first[None] * jacobian
    if keep is None:
        return scaled, total
    return jnp.where(keep[None], scaled, 0), jnp.where(keep, total, 0)


def _fits_cuda(shapes: Mapping[str, Shape]) -> bool:
    known = {"jacobian", "first", "second", "laplacian", "keep", "diagonal", "gram", "offset"}
    # A gram of more slots is a matrix product, which is left to cuBLAS.
    return shapes.keys() <= known and ("gram" not in shapes or shapes["jacobian"][0] <= 16)


def _shapes(features: int, **more: Shape) -> dict[str, Shape]:
    rows = dict.fromkeys(["first", "second", "laplacian", "keep"], (5, features))
    return rows | dict(jacobian=(11, 5, features), **more)


elementwise = Op(
    "elementwise",
    ("jacobian", "first", "second", "laplacian", "keep", "diagonal", "gram", "offset", "prescale"),
    reference,
    accepts={"cpu": lambda shapes: "offset" not in shapes, "cuda": _fits_cuda},
    derivative=by_parts(ROW_AXES, (1, 0)),
    checks=[_shapes(36, diagonal=(5, 11)), _shapes(36, offset=(11, 1, 36)), _shapes(7, gram=(5, 11, 11))],
    admissible=lambda name, x: x > -1 if name == "keep" else x + x.mT if name == "gram" else x,
)
