"""Lays jets out as the kernels' operands: slots, then rows, then features."""

import math

import jax
import jax.numpy as jnp

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jet import MaybeArray
from flaxlap._src.algebra.metric import Diagonal, Metric
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import expand

# Shorter rows would leave most vector lanes of a kernel idle.
MIN_FEATURES = 8


def as_rows(x: MaybeArray, shape: Shape) -> MaybeArray:
    """An array that broadcasts to `shape`, as [rows, features]."""
    return None if x is None else jnp.broadcast_to(x, shape).reshape(math.prod(shape[:-1]), shape[-1])


def slots_by_rows(data: jax.Array, shape: Shape) -> jax.Array:
    return expand(data, shape).reshape(len(data), math.prod(shape[:-1]), shape[-1])


def is_shared_by_rows(data: jax.Array) -> bool:
    return math.prod(data.shape[1:-1]) == 1


def weights(metric: Metric, index: Index, shape: Shape, dtype: jnp.dtype) -> dict[str, jax.Array] | None:
    """The metric's operand for an index that is constant along the last axis. None if it has none."""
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
    """The operand of a kernel that takes one diagonal metric for all rows. None for any other metric."""
    if not isinstance(metric, Diagonal):
        return None
    entries = metric.slot_weights(index.ravel(), dtype)[1]
    return {} if entries is None else {"diagonal": entries}
