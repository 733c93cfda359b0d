"""Reads each form of `weights` into a metric."""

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
    from jax.experimental.sparse import JAXSparse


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
        """A random B of shape `(size, rank)` with E[B B^T] = I, for an unbiased estimate of the Laplacian.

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
        whole = all(
            isinstance(n, (int, np.integer)) and not isinstance(n, bool) and n > 0 for n in (size, rank)
        )
        if not whole or distribution not in ("axes", "rademacher", "normal"):
            raise errors.ArgumentValueError(
                f"`LowRank.random` got size {size!r}, rank {rank!r} and distribution {distribution!r} at "
                f'{errors.source_line()}. Give positive whole numbers, and "axes", "rademacher" or "normal".'
            )
        size, rank = int(size), int(rank)
        if distribution != "axes":
            return LowRank(getattr(jax.random, distribution)(key, (size, rank), float) * rank**-0.5)
        axes = _distinct(key, size, rank) if rank <= size else jax.random.randint(key, (rank,), 0, size)
        return LowRank(jax.nn.one_hot(axes, size, dtype=float, axis=0) * (size / rank) ** 0.5)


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


def _distinct(key: jax.Array, size: int, count: int) -> jax.Array:
    """A uniformly random subset, by Floyd's algorithm. `jax.random.choice` would sort all `size` numbers."""
    lasts = jnp.arange(size - count, size)

    def pick(chosen: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        place, last, drawn = step
        return chosen.at[place].set(jnp.where(jnp.any(chosen == drawn), last, drawn)), None

    draws = jax.random.randint(key, (count,), 0, lasts + 1, lasts.dtype)
    return jax.lax.scan(pick, jnp.full_like(lasts, -1), (jnp.arange(count), lasts, draws))[0]


def _refuse(found: str, x: Any, size: int) -> errors.ArgumentValueError:
    shapes = jax.tree.map(jnp.shape, x)
    return errors.ArgumentValueError(
        f"`weights` is {found} at {errors.source_line()}, which does not fit the differentiated argument of "
        f"shape {shapes} (D = {size}). Give a scalar; a diagonal with the argument's own structure and rank, "
        f"such as `masses[:, None]`; a ({size}, {size}) array or sparse matrix; `flaxlap.LowRank` of "
        f"shape ({size}, r); or `flaxlap.BlockDiagonal` of shape (N, d, d) with N d = {size}."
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


def is_sparse(weights: object, *formats: str) -> bool:
    """Whether this is a JAX sparse matrix, in one of `formats` if any are given."""
    # Nobody can hold such a matrix without having imported the module, which is slow to load.
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and any(
        isinstance(weights, getattr(sparse, f)) for f in formats or ["JAXSparse"]
    )


def _entries(matrix: "JAXSparse") -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows, columns and values that `todense()` adds up, or their transpose. It drops those at -1."""
    from jax.experimental import sparse

    if isinstance(matrix, (sparse.CSR, sparse.CSC)):
        matrix = sparse.BCSR((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
    if isinstance(matrix, sparse.COO):
        matrix = sparse.BCOO((matrix.data, jnp.stack([matrix.row, matrix.col], 1)), shape=matrix.shape)
    bcoo = cast(sparse.BCOO, matrix.to_bcoo() if isinstance(matrix, sparse.BCSR) else matrix)
    batch, dense = bcoo.n_batch, bcoo.n_batch + bcoo.n_sparse
    shape = (*bcoo.shape[:batch], bcoo.nse, *bcoo.shape[dense:])

    def positions(axis: int) -> jax.Array:
        if not batch <= axis < dense:
            return jax.lax.broadcasted_iota(jnp.int32, shape, axis if axis < batch else axis + len(shape) - 2)
        # Indexing reads negative and out-of-range indices just as the scatter in `todense()` does.
        every = jnp.arange(bcoo.shape[axis], dtype=jnp.int32)
        indices = bcoo.indices[..., axis - batch]
        indices = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
        found = every.at[indices].get(mode="fill", fill_value=-1)
        return jax.lax.broadcast_in_dim(found, shape, range(batch + 1))

    return positions(0).ravel(), positions(1).ravel(), jnp.broadcast_to(bcoo.data, shape).ravel()


def _sparse(matrix: "JAXSparse", size: int, dtype: jax.typing.DTypeLike) -> Metric:
    rows, columns, values = _entries(matrix)
    if not len(values):
        return Diagonal(size, jnp.zeros(size, dtype))
    stored = (rows >= 0) & (columns >= 0)
    rows, columns = jnp.where(stored, rows, 0), jnp.where(stored, columns, 0)
    halves = jnp.where(stored, _real(values, dtype), 0) / 2
    return Sparse(
        size, jnp.append(rows, columns), jnp.append(columns, rows), jnp.append(halves, halves)
    ).cheapest()


def _is_diagonal_of(weight: jax.Array, leaf: jax.Array) -> bool:
    return not weight.ndim or (
        weight.ndim == leaf.ndim and all(n in (1, m) for n, m in zip(weight.shape, leaf.shape))
    )


def dtype_for(inputs: Sequence[jax.Array]) -> np.dtype:
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in inputs) else np.float32)


def blocks_of(weights: BlockDiagonal, x: Any) -> jax.Array:
    """Their symmetric parts, which are no tracers unless the user's were."""
    leaves = jax.tree.leaves(x)
    with jax.ensure_compile_time_eval():
        return _symmetric(_real(weights.blocks, dtype_for(leaves)), x, sum(leaf.size for leaf in leaves))


def _symmetric(blocks: jax.Array, x: Any, size: int) -> jax.Array:
    if blocks.ndim != 3 or blocks.shape[1] != blocks.shape[2] or len(blocks) * blocks.shape[1] != size:
        raise _refuse(f"BlockDiagonal of shape {blocks.shape}", x, size)
    return (blocks + blocks.mT) / 2


def listed(blocks: jax.Array) -> Metric:
    numbers = np.arange(len(blocks) * blocks.shape[1], dtype=np.int32).reshape(blocks.shape[:2])
    rows, columns = (
        jnp.asarray(x.ravel()) for x in np.broadcast_arrays(numbers[:, :, None], numbers[:, None])
    )
    return Sparse(numbers.size, rows, columns, blocks.ravel()).cheapest()


def read(weights: Any, x: Any) -> tuple[Metric, jax.Array | None]:
    """The metric for the differentiated pytree `x`, and a scalar by which to multiply the Laplacian."""
    leaves, structure = jax.tree.flatten(x)
    size = sum(leaf.size for leaf in leaves)
    dtype = dtype_for(leaves)
    if weights is None:
        return Diagonal(size), None
    if isinstance(weights, LowRank):
        factor = _real(weights.factor, dtype)
        if factor.ndim != 2 or len(factor) != size:
            raise _refuse(f"LowRank of shape {factor.shape}", x, size)
        return Factored(size, factor), None
    if isinstance(weights, BlockDiagonal):
        return listed(blocks_of(weights, x)), None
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
