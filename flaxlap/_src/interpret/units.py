"""Chooses the unit in which an elementwise function is differentiated, so that the user's does not matter.

The chain rule multiplies g'' by J J. Where a value is of the order 1e-25, the g'' of its logarithm overflows
in float32 and J J underflows, though their product is about 1. So g is differentiated by x / unit: its k-th
derivative gets the factor unit^k, and J is divided by the unit. Any unit gives the same result but for the
range, so it is held constant under differentiation.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jet import JetArray, MaybeArray, times
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.term import Term


def _power_of_range(dtype: jnp.dtype, share: float) -> float:
    """Returns the largest number of `dtype`, raised to `share`."""
    return 2.0 ** round(share * jnp.finfo(dtype).maxexp)


@jax.jit  # It has many small steps, which are then traced and lowered once for each shape.
def from_value(x: jax.Array, change: jax.Array) -> jax.Array:
    """Returns the unit for two derivatives of g at x, given change = x g'(x).

    A fused kernel needs the unit before it has computed J. So g'' is estimated as g' / x, and the unit brings
    that to 1. It stays between 1 and |x|, and is exactly 1 for an x of ordinary size.
    """
    size = abs(lax.stop_gradient(x))
    change = abs(lax.stop_gradient(change))
    change = jnp.broadcast_to(change, jnp.broadcast_shapes(change.shape, size.shape))
    if change.shape != size.shape:
        added = change.ndim - size.ndim
        repeated = [axis for axis in range(change.ndim) if axis < added or size.shape[axis - added] == 1]
        change = change.sum(repeated).reshape(size.shape)
    bound = _power_of_range(size.dtype, 1 / 6)
    is_extreme = ((size > 0) & (size < 1 / bound)) | ((size > bound) & jnp.isfinite(size))
    size = jnp.where(is_extreme, size, 1)
    is_usable = (change > 0) & jnp.isfinite(change)
    balanced = jnp.where(is_usable, size * lax.rsqrt(jnp.where(is_usable, change, 1)), jnp.maximum(size, 1))
    return jnp.minimum(jnp.maximum(balanced, jnp.minimum(size, 1)), jnp.maximum(size, 1))


def from_rows(x: jax.Array, rows: Term, span: Span) -> jax.Array | None:
    """Returns the unit for any number of derivatives at x, given its rows, or None if none get multiplied.

    It is the size of x, unless x is tiny or huge by chance. So it is kept so near the size of the rows that
    their highest power uses up at most half of the range.
    """
    dtype = jnp.finfo(x.dtype).dtype
    leeway = _power_of_range(dtype, 0.5 / span.order)
    orders = [len(pivot) for pivot in span.pivots]
    multiplied = set(span.table.left.tolist())
    sizes = []
    for slot, row in enumerate(rows.index.ravel().tolist()):
        if row in multiplied:
            size = abs(lax.index_in_dim(lax.stop_gradient(rows.data), slot, keepdims=False))
            # A higher row may be larger, since fewer such rows fit into one product.
            sizes.append(jnp.where(jnp.isfinite(size), size, 0) / leeway ** (orders[row] - 1))
    if not sizes:
        return None
    largest = functools.reduce(jnp.maximum, sizes)
    size = abs(lax.stop_gradient(x))
    unit = jnp.where(jnp.isfinite(size), size, 1)
    unit = jnp.maximum(unit, largest / leeway)
    unit = jnp.minimum(unit, largest * leeway)
    # A unit of ordinary size would only add rounding errors.
    unit = jnp.where((unit > leeway**-0.25) & (unit < leeway**0.25), 1, unit)
    # Rows that are all zero must not meet a derivative that has overflowed.
    unit = jnp.where(largest > 0, unit, _power_of_range(dtype, -1 / 3))
    return jnp.maximum(unit, _power_of_range(dtype, -0.9))


def measured_in(unit: MaybeArray, x: JetArray) -> JetArray:
    """Returns the jet `x` with its derivatives divided by `unit`, for which None stands for 1."""
    if unit is None:
        return x
    factor = jnp.reciprocal(unit)
    return JetArray(x.value, x.jacobian.scale(factor), times(factor, x.laplacian))
