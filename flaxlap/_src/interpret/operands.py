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
    """An array that broadcasts to `shape`, as [rows, features]."""
    return None if x is None else jnp.broadcast_to(x, shape).reshape(math.prod(shape[:-1]), shape[-1])


def slots_by_rows(data: jax.Array, shape: Shape) -> jax.Array:
    return expand(data, shape).reshape(len(data), math.prod(shape[:-1]), shape[-1])


def jet_from_rows(value: jax.Array, index: Index, jacobian: jax.Array, laplacian: jax.Array) -> JetArray:
    term = Term(jacobian.reshape(len(index), *value.shape), index)
    return JetArray.of(value, Jacobian.of(value.shape, [term]), laplacian.reshape(value.shape))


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
