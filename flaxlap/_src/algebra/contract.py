"""A product of two arrays with labelled axes, either of which may be stored with size-1 axes."""

import functools
import math
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.einsum import Labels


def _stored(x: jax.Array, labels: Labels) -> tuple[jax.Array, list[Hashable]]:
    kept = [label for label, size in zip(labels, x.shape) if size != 1]
    return jnp.asarray(x).reshape([size for size in x.shape if size != 1]), kept


def _arranged(x: jax.Array, labels: Labels, out: Labels) -> jax.Array:
    x = lax.transpose(x, [labels.index(label) for label in out if label in labels])
    return lax.expand_dims(x, [axis for axis, label in enumerate(out) if label not in labels])


def contract(
    a: jax.Array,
    a_labels: Labels,
    b: jax.Array,
    b_labels: Labels,
    out: Labels,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    sizes: Mapping[Hashable, int] | None = None,
) -> jax.Array:
    """Sums over the labels that `out` lacks. `sizes` is needed for those that neither side stores."""
    (a, left), (b, right) = _stored(a, a_labels), _stored(b, b_labels)
    copies = math.prod(n for label, n in (sizes or {}).items() if label not in (*left, *right, *out))

    def sum_own(x: jax.Array, own: list[Hashable], other: list[Hashable]) -> tuple[jax.Array, list[Hashable]]:
        alone = [axis for axis, label in enumerate(own) if label not in (*other, *out)]
        kept = [label for axis, label in enumerate(own) if axis not in alone]
        return (jnp.sum(x.astype(dtype), alone) if alone else x), kept

    (a, left), (b, right) = sum_own(a, left, right), sum_own(b, right, left)
    batch = [label for label in left if label in right and label in out]
    summed = [label for label in left if label not in out]
    length = math.prod(a.shape[left.index(label)] for label in summed)
    if (
        summed
        and jnp.finfo(dtype).bits >= 32
        and length <= (tuning.MAX_UNROLLED_BATCHED if batch else tuning.MAX_UNROLLED)
    ):
        a, b = (_arranged(x.astype(dtype), own, [*summed, *out]) for x, own in ((a, left), (b, right)))
        a, b = (x.reshape(length, *x.shape[len(summed) :]) for x in (a, b))
        pieces = (lax.index_in_dim(a, i) * lax.index_in_dim(b, i) for i in range(length))
        result = lax.squeeze(functools.reduce(jnp.add, pieces), [0])
    elif summed:
        numbers = tuple(
            tuple([*map(side.index, group)] for side in (left, right)) for group in (summed, batch)
        )
        labels = batch + [x for x in left if x not in right] + [x for x in right if x not in left]
        if a.dtype != b.dtype:
            a, b = a.astype(dtype), b.astype(dtype)
        result = _arranged(lax.dot_general(a, b, numbers, precision, dtype), labels, out)  # type: ignore[arg-type]
    else:
        result = _arranged(a.astype(dtype), left, out) * _arranged(b.astype(dtype), right, out)
    return result if copies == 1 else result * copies
