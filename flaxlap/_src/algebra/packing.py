"""Passes jets through JAX's control flow, which carries plain arrays of fixed shapes."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, derivatives_of, full_laplacian, is_jet, value_of
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term

# The value, the Jacobian's data and the Laplacian; None for a part that is zero.
Packed = tuple[jax.Array, jax.Array | None, jax.Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    index: Index | None = None
    has_laplacian: bool = False
    mesh_axes: frozenset[Hashable] = frozenset()  # over which the derivatives vary, inside shard_map

    @staticmethod
    def of(x: Operand, constant_along: Iterable[int] = ()) -> "Packing":
        if not is_jet(x):
            return Packing()
        arrays = [x.value, x.laplacian, *(term.data for term in x.jacobian.terms)]
        axes = frozenset().union(*(versions.varying_mesh_axes(a) for a in arrays if a is not None))
        index = x.jacobian.cover(constant_along) if x.jacobian.terms else None
        return Packing(index, x.laplacian is not None, axes)

    def __or__(self, other: "Packing") -> "Packing":
        indices = [packing.index for packing in (self, other) if packing.index is not None]
        index = support.union(indices) if indices else None
        return Packing(index, self.has_laplacian or other.has_laplacian, self.mesh_axes | other.mesh_axes)

    def holds(self, other: "Packing") -> bool:
        if other.has_laplacian > self.has_laplacian or not other.mesh_axes <= self.mesh_axes:
            return False
        if self.index is None or other.index is None:
            return other.index is None
        return bool(
            ((support.locate(other.index, self.index) != support.DEAD) | (other.index == support.DEAD)).all()
        )

    def dense(self, inputs: int) -> "Packing":
        if self.index is None:
            return self
        return dataclasses.replace(self, index=np.arange(inputs).reshape(-1, *[1] * (self.index.ndim - 1)))

    def with_index(self, change: Callable[[Index], Index]) -> "Packing":
        return self if self.index is None else dataclasses.replace(self, index=change(self.index))

    def pack(self, x: Operand) -> Packed:
        assert self.holds(Packing.of(x)), "packing would drop derivatives"
        value, data, laplacian = value_of(x), None, None
        if self.index is not None:
            data = versions.vary_over(derivatives_of(x)[0].onto(self.index, value.dtype), self.mesh_axes)
        if self.has_laplacian:
            laplacian = full_laplacian(x)
            laplacian = versions.vary_over(laplacian, self.mesh_axes)
        return value, data, laplacian

    def unpack(self, packed: Packed) -> Operand:
        value, data, laplacian = packed
        if data is None and laplacian is None:
            return value
        terms = [] if data is None or self.index is None else [Term(data, self.index)]
        return JetArray.of(value, Jacobian.of(value.shape, terms), laplacian)


def pack(packings: Sequence[Packing], xs: Sequence[Operand]) -> list[Packed]:
    return [packing.pack(x) for packing, x in zip(packings, xs, strict=True)]


def unpack(packings: Sequence[Packing], packed: Sequence[Packed]) -> list[Operand]:
    return [packing.unpack(parts) for packing, parts in zip(packings, packed, strict=True)]
