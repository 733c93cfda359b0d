"""The matrix W of tr(W H), and the inner products of Jacobians under it."""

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
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def weigh(block: jax.Array, data: jax.Array) -> jax.Array:
    """out[k, p] = sum_l block[k, l, p] data[l, p], for real `block` and broadcast positions p."""
    if jnp.iscomplexobj(data):
        return lax.complex(weigh(block, data.real), weigh(block, data.imag))
    block = block.astype(data.dtype)
    axes = range(data.ndim - 1)
    return contract(block, ["k", "l", *axes], data, ["l", *axes], ["k", *axes], data.dtype)


def _lowered_size(term: Term, onto: Index) -> int:
    return len(onto) * math.prod(
        np.broadcast_shapes(term.data.shape[1:], term.index.shape[1:], onto.shape[1:])
    )


class Metric(abc.ABC):
    """A symmetric W over `size` inputs. Only the entries that two supports meet are touched."""

    size: int

    @abc.abstractmethod
    def lower(self, term: Term, onto: Index) -> jax.Array:
        """out[k, p] = sum_l W[onto[k, p], term.index[l, p]] term.data[l, p]; any value in dead slots."""

    @abc.abstractmethod
    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """W[a, b], for traced inputs of equal rank."""

    def cost(self, term: Term, onto: Index) -> int:
        """Of `lower`, in operations."""
        return term.width * _lowered_size(term, onto)

    def couples(self, a: Index, b: Index) -> bool:
        """False only if W is known to vanish between the two supports."""
        return True

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        """out[k, l, p] = W[a[k, p], b[l, p]]; any finite value in dead slots."""
        unit = jnp.eye(len(b), dtype=dtype).reshape(len(b), len(b), *[1] * (b.ndim - 1))
        return self.lower(Term(unit, b[:, None]), a[:, None])

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None] | None:
        """W within one support, for a kernel: its form and entries. None if that would be wasteful."""
        return "full", self.block(index, index, dtype)

    def inner(self, a: Jacobian, b: Jacobian) -> jax.Array | None:
        """<Ja, W Jb> for each element, without conjugation; None if it is zero."""
        shape = np.broadcast_shapes(a.shape, b.shape)
        left, right = a.broadcast_to(shape).terms, b.broadcast_to(shape).terms
        total = None
        for i, s in enumerate(left):
            for j, t in enumerate(right):
                if (a is b and j < i) or not self.couples(s.index, t.index):
                    continue
                kept, other = self.choose_side(s, t)
                part = jnp.sum(kept.data * self.lower(other, kept.index), 0)
                part = 2 * part if a is b and j > i else part
                total = part if total is None else total + part
        return total

    def choose_side(self, a: Term, b: Term) -> tuple[Term, Term]:
        """Which term to keep and which to lower onto it, for the least work."""
        return (a, b) if a.data.size // a.width >= b.data.size // b.width else (b, a)


@dataclasses.dataclass(frozen=True, eq=False)
class Diagonal(Metric):
    """W = diag(diagonal), or the identity."""

    size: int
    diagonal: jax.Array | None = None

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return a == b if self.diagonal is None else masked(look_up(self.diagonal, a), a == b)

    def lower(self, term: Term, onto: Index) -> jax.Array:
        data = term.onto(onto)
        if self.diagonal is None:
            return data
        return data * look_up(self.diagonal, np.maximum(onto, 0)).astype(data.dtype)

    def cost(self, term: Term, onto: Index) -> int:
        return _lowered_size(term, onto)

    def couples(self, a: Index, b: Index) -> bool:
        return support.same(a, b) or bool((support.locate(*sorted((a, b), key=len)) != DEAD).any())

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None]:
        if self.diagonal is None:
            return "identity", None
        return "diagonal", look_up(self.diagonal, np.maximum(index, 0)).astype(dtype)

    def choose_side(self, a: Term, b: Term) -> tuple[Term, Term]:
        return (a, b) if a.width <= b.width else (b, a)


@dataclasses.dataclass(frozen=True, eq=False)
class Dense(Metric):
    """Any symmetric matrix."""

    size: int
    matrix: jax.Array

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return look_up(self.matrix, (a, b))

    def lower(self, term: Term, onto: Index) -> jax.Array:
        return weigh(self.block(onto, term.index, self.matrix.dtype), term.data)

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        if not (support.is_consecutive(a) and support.is_consecutive(b)):
            return look_up(self.matrix, (np.maximum(a, 0)[:, None], np.maximum(b, 0)[None])).astype(dtype)
        corners = np.stack(np.broadcast_arrays(a[0], b[0]), -1)
        if corners.size == 2:
            row, column = corners.ravel().tolist()
            block = self.matrix[row : row + len(a), column : column + len(b)]
            return block.reshape(len(a), len(b), *a.shape[1:]).astype(dtype)
        rank = a.ndim - 1
        numbers = lax.GatherDimensionNumbers((rank, rank + 1), (), (0, 1))
        blocks = lax.gather(self.matrix, corners, numbers, (len(a), len(b)), mode="promise_in_bounds")
        return jnp.moveaxis(blocks, (rank, rank + 1), (0, 1)).astype(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Factored(Metric):
    """W = B B^T."""

    size: int
    factor: jax.Array

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            "...r,...r->...", look_up(self.factor, a), look_up(self.factor, b), precision=HIGHEST
        )

    def lower(self, term: Term, onto: Index) -> jax.Array:
        rank = self.factor.shape[1]
        if len(onto) * term.width <= rank * (len(onto) + term.width):
            return weigh(self.block(onto, term.index, self.factor.dtype), term.data)
        projected = weigh(jnp.moveaxis(self._at(term.index), -1, 0), term.data)
        return weigh(jnp.moveaxis(self._at(onto), -1, 1), projected)

    def block(self, a: Index, b: Index, dtype: jnp.dtype) -> jax.Array:
        return jnp.einsum("k...r,l...r->kl...", self._at(a), self._at(b), precision=HIGHEST).astype(dtype)

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> tuple[str, jax.Array | None] | None:
        return super().slot_weights(index, dtype) if len(index) <= 8 * self.factor.shape[1] + 16 else None

    def _at(self, index: Index) -> jax.Array:
        return look_up(self.factor, np.maximum(index, 0))


def register(kind: type[Metric]) -> None:
    """As a pytree, so that it can enter `shard_map`."""
    arrays = [field.name for field in dataclasses.fields(kind) if field.name != "size"]  # type: ignore[arg-type]
    jax.tree_util.register_dataclass(kind, data_fields=arrays, meta_fields=["size"])


for _kind in (Diagonal, Dense, Factored):
    register(_kind)
