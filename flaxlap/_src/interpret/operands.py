"""Lays jets out as the kernels' operands: slots, then rows, then features."""

import math

import jax
import jax.numpy as jnp

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray
from flaxlap._src.algebra.metric import Diagonal, Metric
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import Term, expand


def as_rows(x: MaybeArray, shape: Shape) -> MaybeArray:
    """Broadcasts an array to `shape`, and returns it as [rows, features]."""
    if x is None:
        return None
    row_count = math.prod(shape[:-1])
    return jnp.broadcast_to(x, shape).reshape(row_count, shape[-1])


def slots_by_rows(data: jax.Array, shape: Shape) -> jax.Array:
    """Stores a term's data in full for a value of `shape`, and returns it as [slots, rows, features]."""
    row_count = math.prod(shape[:-1])
    return expand(data, shape).reshape(len(data), row_count, shape[-1])


def jet_from_rows(value: jax.Array, index: Index, jacobian: jax.Array, laplacian: jax.Array) -> JetArray:
    """Makes the jet of `value` from a kernel's results, whose slots have the directions in `index`."""
    term = Term(jacobian.reshape(len(index), *value.shape), index)
    return JetArray.of(value, Jacobian.of(value.shape, [term]), laplacian.reshape(value.shape))


def weights(metric: Metric, index: Index, shape: Shape, dtype: jnp.dtype) -> dict[str, jax.Array] | None:
    """Returns the metric as a kernel's operands, for an index that is constant along the features.

    The identity needs no operand. The result is None if this metric has no layout that suits a kernel.
    """
    if not support.is_uniform(index):
        index = expand(index, shape, range(len(shape) - 1))
    match metric.slot_weights(index.reshape(len(index), -1), dtype):
        case "identity", _:
            return {}
        case "diagonal", jax.Array() as entries:
            return {"diagonal": entries.T}
        case "full", jax.Array() as entries:
            return {"gram": jnp.moveaxis(entries, -1, 0)}
    return None


def diagonal_weights(metric: Metric, index: Index, dtype: jnp.dtype) -> dict[str, jax.Array] | None:
    """Returns the operands for a kernel that takes one diagonal metric for all rows.

    The identity needs no operand. The result is None if the metric is not diagonal.
    """
    if not isinstance(metric, Diagonal):
        return None
    _, entries = metric.slot_weights(index.ravel(), dtype)
    return {} if entries is None else {"diagonal": entries}
