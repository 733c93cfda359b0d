"""Multiplies two arrays with labelled axes. Either may have size 1 along axes on which it is constant."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.einsum import Label, Labels
from flaxlap._src.algebra.precision import compilable


class _LabelledArray(NamedTuple):
    array: jax.Array
    labels: list[Label]

    def axes_of(self, labels: Labels) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def astype(self, dtype: jnp.dtype) -> "_LabelledArray":
        return _LabelledArray(self.array.astype(dtype), self.labels)

    def arranged(self, order: Labels) -> jax.Array:
        """Returns the array with an axis for each label of `order`, of size 1 where it lacks that label."""
        present = [label for label in order if label in self.labels]
        missing_axes = [axis for axis, label in enumerate(order) if label not in self.labels]
        transposed = lax.transpose(self.array, self.axes_of(present))
        return lax.expand_dims(transposed, missing_axes)


def _without_constant_axes(array: jax.Array, labels: Labels) -> _LabelledArray:
    stored_labels = [label for label, size in zip(labels, array.shape) if size != 1]
    stored_shape = [size for size in array.shape if size != 1]
    return _LabelledArray(jnp.asarray(array).reshape(stored_shape), stored_labels)


def _summed_down_to(factor: _LabelledArray, needed: Labels, dtype: jnp.dtype) -> _LabelledArray:
    """Sums a factor over all of its axes whose labels are not `needed`."""
    summed_axes = [axis for axis, label in enumerate(factor.labels) if label not in needed]
    if not summed_axes:
        return factor
    kept = [label for label in factor.labels if label in needed]
    return _LabelledArray(jnp.sum(factor.array.astype(dtype), summed_axes), kept)


def _unrolled_product(
    left: _LabelledArray, right: _LabelledArray, summed: Labels, out: Labels, dtype: jnp.dtype
) -> jax.Array:
    """Writes a short sum as elementwise code, which XLA fuses with its neighbours."""
    a = left.astype(dtype).arranged([*summed, *out])
    b = right.astype(dtype).arranged([*summed, *out])
    length = math.prod(a.shape[: len(summed)])
    a = a.reshape(length, *a.shape[len(summed) :])
    b = b.reshape(length, *b.shape[len(summed) :])
    total = lax.index_in_dim(a, 0) * lax.index_in_dim(b, 0)
    for position in range(1, length):
        summand = lax.index_in_dim(a, position) * lax.index_in_dim(b, position)
        total = jnp.add(total, summand)
    return lax.squeeze(total, [0])


def _matrix_product(
    left: _LabelledArray,
    right: _LabelledArray,
    summed: Labels,
    batch: Labels,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
) -> _LabelledArray:
    if left.array.dtype != right.array.dtype:
        left = left.astype(dtype)
        right = right.astype(dtype)
    summed_axes = (left.axes_of(summed), right.axes_of(summed))
    batch_axes = (left.axes_of(batch), right.axes_of(batch))
    numbers = (summed_axes, batch_axes)
    precision = compilable(precision, numbers, left.array.shape, right.array.shape)
    product = lax.dot_general(left.array, right.array, numbers, precision, dtype)
    only_left = [label for label in left.labels if label not in right.labels]
    only_right = [label for label in right.labels if label not in left.labels]
    return _LabelledArray(product, [*batch, *only_left, *only_right])


def _product(
    left: _LabelledArray, right: _LabelledArray, out: Labels, dtype: jnp.dtype, precision: lax.PrecisionLike
) -> jax.Array:
    """Chooses how to multiply two factors, both of which have every label that is summed."""
    summed = [label for label in left.labels if label not in out]
    if not summed:
        return left.astype(dtype).arranged(out) * right.astype(dtype).arranged(out)

    batch = [label for label in left.labels if label in right.labels and label in out]
    length = math.prod(left.array.shape[axis] for axis in left.axes_of(summed))
    max_unrolled = tuning.MAX_UNROLLED_BATCHED if batch else tuning.MAX_UNROLLED
    # An unrolled sum rounds after every step, which is too coarse in half precision.
    if jnp.finfo(dtype).bits >= 32 and length <= max_unrolled:
        return _unrolled_product(left, right, summed, out, dtype)
    return _matrix_product(left, right, summed, batch, dtype, precision).arranged(out)


def contract(
    a: jax.Array,
    a_labels: Labels,
    b: jax.Array,
    b_labels: Labels,
    out: Labels,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    sizes: Mapping[Label, int] | None = None,
) -> jax.Array:
    """Multiplies `a` and `b`, and sums over the labels that `out` lacks.

    If both arrays are constant along a summed axis, the sum only multiplies the result by the size of that
    axis. Neither array shows that size, so `sizes` must give it.
    """
    left = _without_constant_axes(a, a_labels)
    right = _without_constant_axes(b, b_labels)
    visible = (*left.labels, *right.labels, *out)
    copies = math.prod(size for label, size in (sizes or {}).items() if label not in visible)

    # A summed axis that only one factor stores is summed before the product.
    left = _summed_down_to(left, (*right.labels, *out), dtype)
    right = _summed_down_to(right, (*left.labels, *out), dtype)
    result = _product(left, right, out, dtype, precision)
    return result if copies == 1 else result * copies
