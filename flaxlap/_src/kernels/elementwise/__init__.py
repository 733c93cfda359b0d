"""The jet of an elementwise function g: one pass scales J and sums its squares."""

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.support import Shape
from flaxlap._src.kernels.fused.gradients import by_parts
from flaxlap._src.kernels.runtime.op import Op, Shapes
from flaxlap._src.kernels.runtime.sums import summed_beside
from flaxlap._src.kernels.runtime.weights import lowered

# A Gram matrix of more slots makes a matrix product, which is left to cuBLAS.
_MAX_CUDA_GRAM = 16

# The op treats each row on its own. This gives the axis of the rows in each operand.
ROW_AXES = dict(jacobian=1, first=0, second=0, laplacian=0, keep=0, diagonal=0, gram=0, offset=1, prescale=0)


def _kept(x: jax.Array, keep: jax.Array | None) -> jax.Array:
    return x if keep is None else jnp.where(jax.lax.broadcast_to_rank(keep, x.ndim), x, 0)


def _prepared(
    jacobian: jax.Array,
    laplacian: jax.Array | None,
    keep: jax.Array | None,
    offset: jax.Array | None,
    prescale: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns J and L as they enter the chain rule."""
    if offset is not None:
        jacobian += offset
    # Masking before the products too keeps a dropped NaN out of the gradients of g' and g''.
    jacobian = _kept(jacobian, keep)
    laplacian = None if laplacian is None else _kept(laplacian, keep)
    if prescale is not None:
        jacobian = prescale[None] * jacobian
        laplacian = None if laplacian is None else prescale * laplacian
    return jacobian, laplacian


def _laplacian(
    first: jax.Array, second: jax.Array | None, laplacian: jax.Array | None, square: jax.Array | None
) -> jax.Array:
    total = jnp.zeros_like(first) if laplacian is None else first * laplacian
    return total if second is None or square is None else total + second * square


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
    jacobian, laplacian = _prepared(jacobian, laplacian, keep, offset, prescale)
    square = None if second is None else jnp.sum(jacobian * lowered(jacobian, diagonal, gram), 0)
    return _kept(first[None] * jacobian, keep), _kept(_laplacian(first, second, laplacian, square), keep)


def with_residual(
    residual: jax.Array,
    jacobian: jax.Array,
    first: jax.Array,
    second: jax.Array | None = None,
    laplacian: jax.Array | None = None,
    keep: jax.Array | None = None,
    diagonal: jax.Array | None = None,
    gram: jax.Array | None = None,
    offset: jax.Array | None = None,
    prescale: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Adds `residual` to the reference's Jacobian. XLA takes one pass for it all, and the kernel two."""
    jacobian, laplacian = _prepared(jacobian, laplacian, keep, offset, prescale)
    result = _kept(first[None] * jacobian, keep) + residual
    square = None
    if second is not None:
        result, square = summed_beside(result, jacobian * lowered(jacobian, diagonal, gram))
    return result, _kept(_laplacian(first, second, laplacian, square), keep)


def _fits_cuda(shapes: Shapes) -> bool:
    slots, _, _ = shapes["jacobian"]
    if "gram" in shapes and slots > _MAX_CUDA_GRAM:
        return False
    return "prescale" not in shapes


def _shapes_to_check(features: int, **optional: Shape) -> Shapes:
    """Returns shapes with 11 slots and 5 rows, which the `optional` operands must match."""
    shapes = dict.fromkeys(["first", "second", "laplacian", "keep"], (5, features))
    return dict(shapes, jacobian=(11, 5, features), **optional)


def _admissible(name: str, x: np.ndarray) -> np.ndarray:
    if name == "keep":
        return x > -1
    return x + x.mT if name == "gram" else x


elementwise = Op(
    "elementwise",
    ("jacobian", "first", "second", "laplacian", "keep", "diagonal", "gram", "offset", "prescale"),
    reference,
    accepts={"cpu": lambda shapes: "offset" not in shapes, "cuda": _fits_cuda},
    derivative=by_parts(ROW_AXES, (1, 0)),
    checks=[
        _shapes_to_check(36, diagonal=(5, 11)),
        _shapes_to_check(36, offset=(11, 1, 36)),
        _shapes_to_check(7, gram=(5, 11, 11)),
    ],
    admissible=_admissible,
)
