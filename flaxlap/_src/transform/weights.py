"""Turns each kind of `weights` that a user may give into a metric."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors
from flaxlap._src.algebra.metric import Dense, Diagonal, Factored, Metric
from flaxlap._src.algebra.sparse import Sparse

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, JAXSparse


class LowRank(NamedTuple):
    """The weights W = B B^T, for B of shape (D, r). The D x D matrix is never formed.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> weights = flaxlap.LowRank(jnp.array([[1.0], [2.0]]))
        >>> print(flaxlap.forward_laplacian(jnp.prod, weights=weights)(jnp.ones(2)).laplacian)
        4.0
    """

    factor: jax.Array

    @staticmethod
    def random(key: jax.Array, size: int, rank: int, distribution: str = "axes") -> "LowRank":
        """Draws a B of shape `(size, rank)` with E[B B^T] = I, for an unbiased estimate of the Laplacian.

        Args:
            key: A JAX random key.
            size: D, the number of differentiated elements.
            rank: The number of directions. The variance falls as its inverse, or faster.
            distribution: `"axes"` picks coordinate axes, all different if `rank <= size`. `"rademacher"`
                draws random signs, and `"normal"` Gaussian entries.

        Example:
            >>> import flaxlap, jax, jax.numpy as jnp
            >>> weights = flaxlap.LowRank.random(jax.random.key(0), 16, 4)
            >>> print(flaxlap.forward_laplacian(lambda x: x @ x, weights=weights)(jnp.ones(16)).laplacian)
            32.0
        """
        are_counts = _is_positive_integer(size) and _is_positive_integer(rank)
        if not are_counts or distribution not in ("axes", "rademacher", "normal"):
            raise errors.ArgumentValueError(
                f"`LowRank.random` got size {size!r}, rank {rank!r} and distribution {distribution!r} at "
                f'{errors.source_line()}. Give positive whole numbers, and "axes", "rademacher" or "normal".'
            )
        size = int(size)
        rank = int(rank)
        if distribution != "axes":
            draw = getattr(jax.random, distribution)
            return LowRank(draw(key, (size, rank), float) * rank**-0.5)
        axes = _random_subset(key, size, rank) if rank <= size else jax.random.randint(key, (rank,), 0, size)
        unit_vectors = jax.nn.one_hot(axes, size, dtype=float, axis=0)
        return LowRank(unit_vectors * (size / rank) ** 0.5)


class BlockDiagonal(NamedTuple):
    """The weights W = diag(blocks[0], blocks[1], ...), for blocks of shape (N, d, d) with N d = D.

    Example:
        >>> import flaxlap, jax.numpy as jnp
        >>> weights = flaxlap.BlockDiagonal(jnp.array([[[0.0, 1.0], [1.0, 0.0]]]))
        >>> jet = flaxlap.forward_laplacian(jnp.prod, weights=weights)(jnp.ones(2))
        >>> print(f"{jet.laplacian:.3f}")
        2.000
    """

    blocks: jax.Array


def _is_positive_integer(x: object) -> bool:
    return isinstance(x, (int, np.integer)) and not isinstance(x, bool) and bool(x > 0)


def _random_subset(key: jax.Array, size: int, count: int) -> jax.Array:
    """Draws `count` different numbers below `size`, with every subset equally likely.

    This is Floyd's algorithm. `jax.random.choice` would sort all `size` numbers.
    """
    # Each step draws a number up to its limit. If that one is taken, it takes the limit, which never is.
    limits = jnp.arange(size - count, size)
    draws = jax.random.randint(key, (count,), 0, limits + 1, limits.dtype)

    def pick(chosen: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        position, limit, drawn = step
        is_taken = jnp.any(chosen == drawn)
        number = jnp.where(is_taken, limit, drawn)
        return chosen.at[position].set(number), None

    none_chosen = jnp.full_like(limits, -1)
    chosen, _ = jax.lax.scan(pick, none_chosen, (jnp.arange(count), limits, draws))
    return chosen


def _shape_error(found: str, x: Any, size: int) -> errors.ArgumentValueError:
    """Returns the error for weights, described by `found`, that do not fit the differentiated pytree `x`."""
    shapes = jax.tree.map(jnp.shape, x)
    return errors.ArgumentValueError(
        f"`weights` is {found} at {errors.source_line()}, which does not fit the differentiated argument of "
        f"shape {shapes} (D = {size}). Give a scalar; a diagonal with the argument's own structure and rank, "
        f"such as `masses[:, None]`; a ({size}, {size}) array or sparse matrix; `flaxlap.LowRank` of "
        f"shape ({size}, r); or `flaxlap.BlockDiagonal` of shape (N, d, d) with N d = {size}."
    )


def _as_real_array(weights: Any, dtype: Any) -> jax.Array:
    is_numeric = isinstance(weights, (jax.Array, np.ndarray, np.generic, int, float, list, tuple))
    if is_numeric:
        weights = jnp.asarray(weights)
    if not is_numeric or jnp.iscomplexobj(weights):
        found = getattr(weights, "dtype", type(weights).__name__)
        raise errors.ArgumentTypeError(
            f"`weights` must hold real arrays, but holds {found} "
            f"at {errors.source_line()}. For a complex W, take its real and imaginary parts in two calls; "
            "for a SciPy matrix, use `jax.experimental.sparse.BCOO.from_scipy_sparse`."
        )
    return weights.astype(dtype)


def is_sparse(weights: object, *formats: str) -> bool:
    """Tells whether this is a JAX sparse matrix, in one of `formats` if any are given."""
    # Nobody can hold such a matrix without having imported the module, which is slow to load.
    sparse = sys.modules.get("jax.experimental.sparse")
    if sparse is None:
        return False
    class_names = formats or ("JAXSparse",)
    return any(isinstance(weights, getattr(sparse, name)) for name in class_names)


def _as_bcoo(matrix: "JAXSparse") -> "BCOO":
    """Converts a sparse matrix to BCOO. A CSC matrix comes out transposed, which leaves tr(W H) as it is."""
    from jax.experimental import sparse

    if isinstance(matrix, (sparse.CSR, sparse.CSC)):
        matrix = sparse.BCSR((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
    if isinstance(matrix, sparse.COO):
        indices = jnp.stack([matrix.row, matrix.col], 1)
        return sparse.BCOO((matrix.data, indices), shape=matrix.shape)
    if isinstance(matrix, sparse.BCSR):
        return matrix.to_bcoo()
    return cast(sparse.BCOO, matrix)


def _stored_entries(matrix: "BCOO") -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the rows, columns and values that `todense()` adds up. Those that it drops are at -1."""
    # The axes of a BCOO matrix are its batch axes, then its sparse axes, and then its dense axes. Its data
    # have one axis in place of all the sparse ones.
    first_sparse = matrix.n_batch
    first_dense = matrix.n_batch + matrix.n_sparse
    data_shape = (*matrix.shape[:first_sparse], matrix.nse, *matrix.shape[first_dense:])

    def positions_along(axis: int) -> jax.Array:
        if axis < first_sparse:
            return jax.lax.broadcasted_iota(jnp.int32, data_shape, axis)
        if axis >= first_dense:
            data_axis = axis + len(data_shape) - 2
            return jax.lax.broadcasted_iota(jnp.int32, data_shape, data_axis)
        all_positions = jnp.arange(matrix.shape[axis], dtype=jnp.int32)
        indices = matrix.indices[..., axis - first_sparse]
        if indices.dtype.itemsize < 4:
            indices = indices.astype(jnp.int32)
        # Indexing reads negative and out-of-range indices just as the scatter in `todense()` does.
        positions = all_positions.at[indices].get(mode="fill", fill_value=-1)
        return jax.lax.broadcast_in_dim(positions, data_shape, range(first_sparse + 1))

    rows = positions_along(0).ravel()
    columns = positions_along(1).ravel()
    values = jnp.broadcast_to(matrix.data, data_shape).ravel()
    return rows, columns, values


def _sparse_metric(matrix: "JAXSparse", size: int, dtype: jax.typing.DTypeLike) -> Metric:
    """Returns the metric for the symmetric part of a sparse matrix."""
    rows, columns, values = _stored_entries(_as_bcoo(matrix))
    if len(values) == 0:
        return Diagonal(size, jnp.zeros(size, dtype))
    # An entry that `todense()` drops becomes a zero at (0, 0).
    is_kept = (rows >= 0) & (columns >= 0)
    rows = jnp.where(is_kept, rows, 0)
    columns = jnp.where(is_kept, columns, 0)
    halves = jnp.where(is_kept, _as_real_array(values, dtype), 0) / 2
    # Half of each entry stays in its place, and the other half goes to the mirrored place.
    symmetric = Sparse(size, jnp.append(rows, columns), jnp.append(columns, rows), jnp.append(halves, halves))
    return symmetric.cheapest()


def dtype_for(inputs: Sequence[jax.Array]) -> np.dtype:
    """Returns the dtype of the metric for these inputs, which has at least 32 bits."""
    has_float64 = any(x.dtype == np.float64 for x in inputs)
    return np.dtype(np.float64 if has_float64 else np.float32)


def blocks_of(weights: BlockDiagonal, x: Any) -> jax.Array:
    """Checks the blocks against the differentiated pytree `x`, and returns their symmetric parts.

    The result is a tracer only if the user's blocks were.
    """
    leaves = jax.tree.leaves(x)
    size = sum(leaf.size for leaf in leaves)
    with jax.ensure_compile_time_eval():
        blocks = _as_real_array(weights.blocks, dtype_for(leaves))
        are_square = blocks.ndim == 3 and blocks.shape[1] == blocks.shape[2]
        if not are_square or len(blocks) * blocks.shape[1] != size:
            raise _shape_error(f"BlockDiagonal of shape {blocks.shape}", x, size)
        return (blocks + blocks.mT) / 2


def listed(blocks: jax.Array) -> Metric:
    """Returns the metric of symmetric diagonal blocks, as a sparse matrix that lists each entry."""
    block_count, block_size = blocks.shape[:2]
    size = block_count * block_size
    inputs = np.arange(size, dtype=np.int32).reshape(block_count, block_size)
    rows, columns = np.broadcast_arrays(inputs[:, :, None], inputs[:, None, :])
    metric = Sparse(size, jnp.asarray(rows.ravel()), jnp.asarray(columns.ravel()), blocks.ravel())
    return metric.cheapest()


def _is_diagonal_for(weight: jax.Array, leaf: jax.Array) -> bool:
    """Tells whether `weight` is a scalar, or has the rank of `leaf` and broadcasts to it."""
    if weight.ndim == 0:
        return True
    if weight.ndim != leaf.ndim:
        return False
    return all(size in (1, full_size) for size, full_size in zip(weight.shape, leaf.shape))


def _diagonal_metric(diagonals: Sequence[jax.Array], weights: Any, x: Any, size: int) -> Metric:
    """Joins one diagonal for each leaf of `x`. `weights` is what the user gave, for the error message."""
    leaves = jax.tree.leaves(x)
    entries = []
    for diagonal, leaf in zip(diagonals, leaves):
        if not _is_diagonal_for(diagonal, leaf):
            raise _shape_error(f"of shape {jax.tree.map(jnp.shape, weights)}", x, size)
        entries.append(jnp.broadcast_to(diagonal, leaf.shape).ravel())
    return Diagonal(size, jnp.concatenate(entries))


def _read_arrays(weights: Any, x: Any, size: int, dtype: np.dtype) -> tuple[Metric, jax.Array | None]:
    """Does the work of `read` for a pytree of diagonals, a scalar, a dense matrix or one diagonal."""
    leaves, structure = jax.tree.flatten(x)
    x_is_container = not jax.tree_util.treedef_is_leaf(structure)
    if jax.tree.structure(weights) == structure and x_is_container:
        diagonals = [_as_real_array(part, dtype) for part in jax.tree.leaves(weights)]
        return _diagonal_metric(diagonals, weights, x, size), None
    # A list or a tuple is read as an array only if `x` is one array.
    if isinstance(weights, dict) or (isinstance(weights, (list, tuple)) and x_is_container):
        raise _shape_error(f"a pytree of shapes {jax.tree.map(jnp.shape, weights)}", x, size)

    array = _as_real_array(weights, dtype)
    if array.ndim == 0:
        return Diagonal(size), array
    has_shape_of_hessian = len(leaves) == 1 and array.shape == (*leaves[0].shape, *leaves[0].shape)
    if array.shape == (size, size) or has_shape_of_hessian:
        matrix = array.reshape(size, size)
        symmetric = (matrix + matrix.T) / 2
        # The barrier keeps XLA from transposing again for each block that is read.
        return Dense(size, jax.lax.optimization_barrier(symmetric)), None
    return _diagonal_metric([array] * len(leaves), weights, x, size), None


def read(weights: Any, x: Any) -> tuple[Metric, jax.Array | None]:
    """Returns the metric for the differentiated pytree `x`, and a factor for the Laplacian.

    The factor is None unless `weights` is a scalar, in which case the metric is the identity.
    """
    leaves = jax.tree.leaves(x)
    size = sum(leaf.size for leaf in leaves)
    dtype = dtype_for(leaves)
    if weights is None:
        return Diagonal(size), None
    if isinstance(weights, LowRank):
        factor = _as_real_array(weights.factor, dtype)
        if factor.ndim != 2 or len(factor) != size:
            raise _shape_error(f"LowRank of shape {factor.shape}", x, size)
        return Factored(size, factor), None
    if isinstance(weights, BlockDiagonal):
        return listed(blocks_of(weights, x)), None
    if is_sparse(weights):
        if weights.shape != (size, size):
            raise _shape_error(f"a sparse matrix of shape {weights.shape}", x, size)
        return _sparse_metric(weights, size, dtype), None
    return _read_arrays(weights, x, size, dtype)
