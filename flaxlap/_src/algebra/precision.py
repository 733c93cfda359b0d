"""Says what the precision of a matrix product means for the products that make its derivatives."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.support import Shape

FULL = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)

# Each of these reaches float32's accuracy on tensor cores.
PRESETS = (
    lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
    lax.DotAlgorithmPreset.BF16_BF16_F32_X9,
    lax.DotAlgorithmPreset.TF32_TF32_F32_X3,
)

# XLA's GPU compiler fails on an outer product under a TF32 algorithm. It has no trouble with these
# stand-ins, which are as accurate and also run on tensor cores.
_STAND_INS: dict[object, lax.PrecisionLike] = {
    lax.DotAlgorithmPreset.TF32_TF32_F32_X3: lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
    lax.DotAlgorithmPreset.TF32_TF32_F32: (lax.Precision.HIGH, lax.Precision.HIGH),
}


def sums_in_float64(precision: lax.PrecisionLike) -> bool:
    """Tells whether the precision may ask for more than the operands' dtype, in which the kernels work."""
    is_algorithm = isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset))
    return is_algorithm and getattr(precision, "accumulation_type", None) == jnp.float64


def enough_for_both(a: lax.PrecisionLike, b: lax.PrecisionLike) -> lax.PrecisionLike:
    """Returns the precision for a step that takes the place of two products."""
    if a == b or sums_in_float64(a):
        return a
    return b if sums_in_float64(b) else FULL


def for_vectors(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """Returns a precision that is as accurate, and that XLA can compile for operands of any shape."""
    return _STAND_INS.get(precision, precision)


def compilable(
    precision: lax.PrecisionLike, numbers: lax.DotDimensionNumbers, left: Shape, right: Shape
) -> lax.PrecisionLike:
    """Returns a precision that is at least as accurate, and that XLA can compile for these shapes.

    A product with one summand is an outer product. One with a single row or column has an outer product in
    its backward pass, which inherits the precision.
    """
    if precision not in _STAND_INS:
        return precision
    (summed_axes, _), (batch_axes, _) = numbers
    summands = math.prod(left[axis] for axis in summed_axes)
    if summands == 1:
        return FULL
    shared_size = summands * math.prod(left[axis] for axis in batch_axes)
    has_vector = shared_size in (math.prod(left), math.prod(right))
    return for_vectors(precision) if has_vector else precision


def matrix_product(x: jax.Array, matrix: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
    """Returns x[..., features] @ matrix[features, columns]."""
    numbers = (((x.ndim - 1,), (0,)), ((), ()))
    return jnp.dot(x, matrix, precision=compilable(precision, numbers, x.shape, matrix.shape))
