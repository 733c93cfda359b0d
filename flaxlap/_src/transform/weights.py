"""Reads each form of `weights` into a metric."""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.metric import Dense, Diagonal, Factored, Metric, Sparse


class LowRank(NamedTuple):
    """The weights W = B B^T, for B of shape (D, r). The D x D matrix is never formed.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> weights = flaxlap.LowRank(jnp.array([[1.0], [2.0]]))
        >>> print(flaxlap.forward_laplacian(jnp.prod, weights=weights)(jnp.ones(2)).laplacian)
        4.0
    """

    factor: jax.Array


def _refuse(found: str, x: Any, size: int) -> errors.ArgumentValueError:
    shapes = jax.tree.map(jnp.shape, x)
    return errors.ArgumentValueError(
        f"`weights` is {found} at {errors.source_line()}, which does not fit the differentiated argument of "
        f"shape {shapes} (D = {size}). Give a scalar; a diagonal with the argument's own structure and rank, "
        f"such as `masses[:, None]`; a ({size}, {size}) array or sparse matrix; or `flaxlap.LowRank` of "
        f"shape ({size}, r)."
    )


def _real(weights: Any, dtype: Any) -> jax.Array:
    numeric = isinstance(weights, (jax.Array, np.ndarray, np.generic, int, float, list, tuple))
    if not numeric or jnp.iscomplexobj(weights := jnp.asarray(weights)):
        raise errors.ArgumentTypeError(
            f"`weights` must hold real arrays, but holds {getattr(weights, 'dtype', type(weights).__name__)} "
            f"at {errors.source_line()}. For a complex W, take its real and imaginary parts in two calls; "
            "for a SciPy matrix, use `jax.experimental.sparse.BCOO.from_scipy_sparse`."
        )
    return weights.astype(dtype)


def is_sparse(weights: Any) -> bool:
    # Nobody can hold such a matrix without having imported the module, which is slow to load.
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(weights, (sparse.BCOO, sparse.BCSR))


def _sparse(matrix: Any, size: int, dtype: Any) -> Metric:
    matrix = matrix.to_bcoo() if hasattr(matrix, "indptr") else matrix
    matrix = matrix.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
    if not matrix.nse:
        return Diagonal(size, jnp.zeros(size, dtype))
    indices = matrix.indices.astype(jnp.int32)
    stored = jnp.all(indices < size, axis=1)  # BCOO pads with indices past the end
    rows, columns = jnp.where(stored[:, None], indices, 0).T
    halves = jnp.where(stored, _real(matrix.data, dtype), 0) / 2
    return Sparse(size, jnp.append(rows, columns), jnp.append(columns, rows), jnp.append(halves, halves))


def _is_diagonal_of(weight: jax.Array, leaf: jax.Array) -> bool:
    return not weight.ndim or (
        weight.ndim == leaf.ndim and all(n in (1, m) for n, m in zip(weight.shape, leaf.shape))
    )


def read(weights: Any, x: Any) -> tuple[Metric, jax.Array | None]:
    """The metric for the differentiated pytree `x`, and a scalar by which to multiply the Laplacian."""
    leaves, structure = jax.tree.flatten(x)
    size = sum(leaf.size for leaf in leaves)
    dtype = jnp.float64 if any(leaf.dtype == jnp.float64 for leaf in leaves) else jnp.float32
    if weights is None:
        return Diagonal(size), None
    if isinstance(weights, LowRank):
        factor = _real(weights.factor, dtype)
        if factor.ndim != 2 or len(factor) != size:
            raise _refuse(f"LowRank of shape {factor.shape}", x, size)
        return Factored(size, factor), None
    if is_sparse(weights):
        if weights.shape != (size, size):
            raise _refuse(f"a sparse matrix of shape {weights.shape}", x, size)
        return _sparse(weights, size, dtype), None

    if jax.tree.structure(weights) == structure and not jax.tree_util.treedef_is_leaf(structure):
        parts = [_real(part, dtype) for part in jax.tree.leaves(weights)]
    elif isinstance(weights, dict) or (
        isinstance(weights, (list, tuple)) and not jax.tree_util.treedef_is_leaf(structure)
    ):
        raise _refuse(f"a pytree of shapes {jax.tree.map(jnp.shape, weights)}", x, size)
    else:
        array = _real(weights, dtype)
        if not array.ndim:
            return Diagonal(size), array
        if array.shape == (size, size) or (len(leaves) == 1 and array.shape == leaves[0].shape * 2):
            matrix = array.reshape(size, size)
            # The barrier keeps XLA from transposing again for each block that is read.
            return Dense(size, jax.lax.optimization_barrier((matrix + matrix.T) / 2)), None
        parts = [array] * len(leaves)
    if not all(map(_is_diagonal_of, parts, leaves)):
        raise _refuse(f"of shape {jax.tree.map(jnp.shape, weights)}", x, size)
    entries = [jnp.broadcast_to(part, leaf.shape).ravel() for part, leaf in zip(parts, leaves)]
    return Diagonal(size, jnp.concatenate(entries)), None
