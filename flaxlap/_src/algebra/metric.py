"""The metric is the matrix W of tr(W H). This file has its forms, and inner products of Jacobians under it.

In the formulas, k and l number slots, and p stands for a position in the value.
"""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.contract import contract
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.support import DEAD, Index
from flaxlap._src.algebra.term import Term, masked

HIGHEST = lax.Precision.HIGHEST


def look_up(table: jax.Array, index: jax.Array | Index | tuple[jax.Array | Index, ...]) -> jax.Array:
    """Returns `table[index]` without any checks, so the positions must be in bounds and not negative."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def weigh(block: jax.Array, data: jax.Array) -> jax.Array:
    """Computes out[k, p] = sum_l block[k, l, p] data[l, p]. `block` is real, and the positions broadcast."""
    if jnp.iscomplexobj(data):
        return lax.complex(weigh(block, data.real), weigh(block, data.imag))
    block = block.astype(data.dtype)
    axes = range(data.ndim - 1)
    return contract(block, ["k", "l", *axes], data, ["l", *axes], ["k", *axes], data.dtype)


def _lowered_size(term: Term, onto: Index) -> int:
    """Counts the entries of the array that `Metric.lower` returns."""
    positions = np.broadcast_shapes(term.data.shape[1:], term.index.shape[1:], onto.shape[1:])
    return len(onto) * math.prod(positions)


class Metric(abc.ABC):
    """A symmetric matrix W over `size` directions.

    Its methods touch only the entries of W between the directions that their arguments name.
    """

    size: int

    @abc.abstractmethod
    def lower(self, term: Term, onto: Index) -> jax.Array:
        """Multiplies a term by W, and returns the result in the slots of `onto`.

        That is out[k, p] = sum_l W[onto[k, p], term.index[l, p]] term.data[l, p]. The dead slots of `onto`
        may get any value.
        """

    @abc.abstractmethod
    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """Returns W[a, b], for traced arrays of directions that have equal rank."""

    def cost(self, term: Term, onto: Index) -> int:
        """Estimates the number of operations that `lower` takes."""
        return term.width * _lowered_size(term, onto)

    def couples(self, a: Index, b: Index) -> bool:
        """Returns False only if W is known to vanish between the directions of the two indices."""
        return True

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        """Computes out[k, l, p] = W[a[k, p], b[l, p]]. Dead slots may get any finite value."""
        unit_vectors = jnp.eye(len(b), dtype=dtype).reshape(len(b), len(b), *[1] * (b.ndim - 1))
        return self.lower(Term(unit_vectors, b[:, None]), a[:, None])

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None] | None:
        """Returns W between the slots of one index, as a kernel takes it.

        The result is "identity", "diagonal" or "full", together with the entries. It is None if writing
        them out would be wasteful.
        """
        return "full", self.block(index, index, dtype)

    def inner(self, a: Jacobian, b: Jacobian) -> jax.Array | None:
        """Computes <a, W b> for each element, without conjugation. Returns None if it is zero."""
        shape = np.broadcast_shapes(a.shape, b.shape)
        left_terms = a.broadcast_to(shape).terms
        right_terms = b.broadcast_to(shape).terms
        # In <a, W a>, the pairs of terms (i, j) and (j, i) give the same, so one of them is counted twice.
        is_symmetric = a is b
        total = None
        for i, left in enumerate(left_terms):
            for j, right in enumerate(right_terms):
                if is_symmetric and j < i:
                    continue
                if not self.couples(left.index, right.index):
                    continue
                part = self._inner_of_terms(left, right)
                if is_symmetric and j > i:
                    part = 2 * part
                total = part if total is None else total + part
        return total

    def _inner_of_terms(self, a: Term, b: Term) -> jax.Array:
        kept, other = self.choose_side(a, b)
        lowered = self.lower(other, kept.index)
        return jnp.sum(kept.data * lowered, 0)

    def choose_side(self, a: Term, b: Term) -> tuple[Term, Term]:
        """Returns the term to keep and the term to lower onto it, so that an inner product costs least."""
        a_positions = a.data.size // a.width
        b_positions = b.data.size // b.width
        return (a, b) if a_positions >= b_positions else (b, a)


@dataclasses.dataclass(frozen=True, eq=False)
class Diagonal(Metric):
    """W = diag(diagonal), or the identity if `diagonal` is None."""

    size: int
    diagonal: jax.Array | None = None

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if self.diagonal is None:
            return a == b
        return masked(look_up(self.diagonal, a), a == b)

    def lower(self, term: Term, onto: Index) -> jax.Array:
        data = term.onto(onto)
        if self.diagonal is None:
            return data
        weights = look_up(self.diagonal, np.maximum(onto, 0))
        return data * weights.astype(data.dtype)

    def cost(self, term: Term, onto: Index) -> int:
        return _lowered_size(term, onto)

    def couples(self, a: Index, b: Index) -> bool:
        if support.same(a, b):
            return True
        narrow, wide = sorted((a, b), key=len)
        is_shared = support.locate(narrow, wide) != DEAD
        return bool(is_shared.any())

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None]:
        if self.diagonal is None:
            return "identity", None
        weights = look_up(self.diagonal, np.maximum(index, 0))
        return "diagonal", weights.astype(dtype)

    def choose_side(self, a: Term, b: Term) -> tuple[Term, Term]:
        # Only the directions that both terms have count, so the slots of the narrower one are enough.
        return (a, b) if a.width <= b.width else (b, a)


@dataclasses.dataclass(frozen=True, eq=False)
class Dense(Metric):
    """W is any symmetric matrix, stored in full."""

    size: int
    matrix: jax.Array

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return look_up(self.matrix, (a, b))

    def lower(self, term: Term, onto: Index) -> jax.Array:
        block = self.block(onto, term.index, self.matrix.dtype)
        return weigh(block, term.data)

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        if support.is_consecutive(a) and support.is_consecutive(b):
            return self._contiguous_blocks(a, b).astype(dtype)
        rows = np.maximum(a, 0)[:, None]
        columns = np.maximum(b, 0)[None]
        return look_up(self.matrix, (rows, columns)).astype(dtype)

    def _contiguous_blocks(self, a: Index, b: Index) -> jax.Array:
        """Cuts out each position's block as one slice, which consecutive indices allow."""
        corners = np.stack(np.broadcast_arrays(a[0], b[0]), -1)
        is_one_block = corners.size == 2
        if is_one_block:
            row, column = corners.ravel().tolist()
            block = self.matrix[row : row + len(a), column : column + len(b)]
            return block.reshape(len(a), len(b), *a.shape[1:])

        rank = a.ndim - 1
        block_axes = (rank, rank + 1)
        numbers = lax.GatherDimensionNumbers(
            offset_dims=block_axes, collapsed_slice_dims=(), start_index_map=(0, 1)
        )
        blocks = lax.gather(self.matrix, corners, numbers, (len(a), len(b)), mode="promise_in_bounds")
        return jnp.moveaxis(blocks, block_axes, (0, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Factored(Metric):
    """W = B B^T, where `factor` is B and has shape [size, rank]."""

    size: int
    factor: jax.Array

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        left = look_up(self.factor, a)
        right = look_up(self.factor, b)
        return jnp.einsum("...r,...r->...", left, right, precision=HIGHEST)

    def lower(self, term: Term, onto: Index) -> jax.Array:
        rank = self.factor.shape[1]
        cost_with_block = len(onto) * term.width
        cost_with_factors = rank * (len(onto) + term.width)
        if cost_with_block <= cost_with_factors:
            block = self.block(onto, term.index, self.factor.dtype)
            return weigh(block, term.data)

        transposed_factor = jnp.moveaxis(self._factor_at(term.index), -1, 0)
        projected = weigh(transposed_factor, term.data)
        factor = jnp.moveaxis(self._factor_at(onto), -1, 1)
        return weigh(factor, projected)

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        left = self._factor_at(a)
        right = self._factor_at(b)
        return jnp.einsum("k...r,l...r->kl...", left, right, precision=HIGHEST).astype(dtype)

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None] | None:
        # With many more slots than the rank, a full block would waste what the factors save.
        rank = self.factor.shape[1]
        if len(index) > 8 * rank + 16:
            return None
        return super().slot_weights(index, dtype)

    def _factor_at(self, index: Index) -> jax.Array:
        """Returns out[k, p, r] = B[index[k, p], r]. Dead slots get the entries of direction 0."""
        return look_up(self.factor, np.maximum(index, 0))


def register(kind: type[Metric]) -> None:
    """Registers a class of metrics as a pytree, so that its instances can enter `shard_map`."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    array_names = [field.name for field in fields if field.name != "size"]
    jax.tree_util.register_dataclass(kind, data_fields=array_names, meta_fields=["size"])


register(Diagonal)
register(Dense)
register(Factored)
