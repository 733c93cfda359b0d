"""Chooses the unit in which an elementwise function is differentiated, so that the user's does not matter.

The chain rule multiplies g'' by J J. Where a value is of the order 1e-25, the g'' of its logarithm overflows
in float32 and J J underflows, though their product is about 1. So g is differentiated by x / unit: its k-th
derivative gets the factor unit^k, and J is divided by the unit. Any unit gives the same result but for the
range, so it is held constant under differentiation.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jet import JetArray, MaybeArray, times
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.term import Term


def _power_of_range(dtype: jnp.dtype, share: float) -> float:
    """The largest number of `dtype`, raised to `share`."""
    return 2.0 ** round(share * jnp.finfo(dtype).maxexp)


def from_value(x: jax.Array, change: jax.Array) -> jax.Array:
    """The unit for two derivatives of g at x, given change = x g'(x).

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


def from_rows(rows: Term, span: Span) -> jax.Array | None:
    """The unit for any number of derivatives, from the rows that will be multiplied. None if none will be.

    It is below 1 only if all those rows are small, and above 1 only if all of first order are large. Either
    way it moves both the powers of the rows and the derivatives of g towards the size of their product.
    """
    dtype = jnp.finfo(rows.data.dtype).dtype
    orders = [len(pivot) for pivot in span.pivots]
    factors = set(span.table.left.tolist())
    largest, smallest = None, None
    for slot, row in enumerate(rows.index.ravel().tolist()):
        if row not in factors:
            continue
        size = abs(lax.index_in_dim(lax.stop_gradient(rows.data), slot, keepdims=False))
        size = jnp.where(jnp.isfinite(size), size, 0)
        # A higher row may exceed the unit, since fewer such rows fit into one product.
        allowance = _power_of_range(dtype, 0.4 * (orders[row] - 1) / span.order)
        largest = size / allowance if largest is None else jnp.maximum(largest, size / allowance)
        if orders[row] == 1:
            size = jnp.where(size > 0, size, np.inf)
            smallest = size if smallest is None else jnp.minimum(smallest, size)
    if largest is None:
        return None
    # Rows that are all zero must not meet a derivative that has overflowed.
    small = jnp.where(largest > 0, largest, _power_of_range(dtype, -1 / 3))
    small = jnp.maximum(small, _power_of_range(dtype, -0.9))
    if smallest is None:
        return jnp.minimum(small, 1)
    large = jnp.where(jnp.isfinite(smallest), jnp.maximum(smallest, 1), 1)
    return jnp.where(small < 1, small, large)


def measured_in(unit: MaybeArray, x: JetArray) -> JetArray:
    """The jet `x` with its derivatives divided by `unit`, for which None stands for 1."""
    if unit is None:
        return x
    factor = jnp.reciprocal(unit)
    return JetArray(x.value, x.jacobian.scale(factor), times(factor, x.laplacian))
