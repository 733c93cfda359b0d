"""Passes jets through JAX's control flow, which carries plain arrays of fixed shapes."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import numpy as np

from flaxlap._src import meshes, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, derivatives_of, full_laplacian, is_jet, value_of
from flaxlap._src.algebra.support import DEAD, Index
from flaxlap._src.algebra.term import Term

# A packed jet is its value, its Jacobian's data and its Laplacian. A part that is zero is None.
Packed = tuple[jax.Array, jax.Array | None, jax.Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """Says how a jet is laid out in plain arrays. The default is the packing of a constant."""

    index: Index | None = None  # The Jacobian becomes one term with this index. None if it is zero.
    has_laplacian: bool = False
    mesh_axes: frozenset[Hashable] = frozenset()  # Inside `shard_map`, the derivatives vary over these.

    @staticmethod
    def of(x: Operand, constant_along: Iterable[int] = ()) -> "Packing":
        """Returns a packing that holds `x`, with an index that does not change along the given axes."""
        if not is_jet(x):
            return Packing()
        arrays = [x.value, x.laplacian, *(term.data for term in x.jacobian.terms)]
        mesh_axes: frozenset[Hashable] = frozenset()
        for array in arrays:
            if array is not None:
                mesh_axes |= versions.varying_mesh_axes(array)
        index = x.jacobian.cover(constant_along) if x.jacobian.terms else None
        return Packing(index, x.laplacian is not None, mesh_axes)

    def __or__(self, other: "Packing") -> "Packing":
        """Returns a packing that holds whatever either of the two does."""
        indices = [packing.index for packing in (self, other) if packing.index is not None]
        index = support.union(indices) if indices else None
        has_laplacian = self.has_laplacian or other.has_laplacian
        return Packing(index, has_laplacian, self.mesh_axes | other.mesh_axes)

    def holds(self, other: "Packing") -> bool:
        """Tells whether this packing has room for every derivative that `other` has room for."""
        if other.has_laplacian and not self.has_laplacian:
            return False
        if not other.mesh_axes.issubset(self.mesh_axes):
            return False
        if other.index is None:
            return True
        if self.index is None:
            return False
        has_slot = support.locate(other.index, self.index) != DEAD
        return bool((has_slot | (other.index == DEAD)).all())

    def dense(self, directions: int) -> "Packing":
        """Returns the packing with a slot for every direction. A Jacobian that is zero stays so."""
        if self.index is None:
            return self
        index = np.arange(directions).reshape(-1, *[1] * (self.index.ndim - 1))
        return dataclasses.replace(self, index=index)

    def with_index(self, change: Callable[[Index], Index]) -> "Packing":
        """Applies `change` to the index, if there is one."""
        if self.index is None:
            return self
        return dataclasses.replace(self, index=change(self.index))

    def pack(self, x: Operand) -> Packed:
        assert self.holds(Packing.of(x)), "packing would drop derivatives"
        value = value_of(x)
        data = None
        if self.index is not None:
            jacobian = derivatives_of(x)[0]
            data = meshes.vary_over(jacobian.onto(self.index, value.dtype), self.mesh_axes)
        laplacian = None
        if self.has_laplacian:
            laplacian = meshes.vary_over(full_laplacian(x), self.mesh_axes)
        return value, data, laplacian

    def unpack(self, packed: Packed) -> Operand:
        value, data, laplacian = packed
        if data is None and laplacian is None:
            return value
        terms = []
        if data is not None and self.index is not None:
            terms.append(Term(data, self.index))
        return JetArray.of(value, Jacobian.of(value.shape, terms), laplacian)


def pack(packings: Sequence[Packing], xs: Sequence[Operand]) -> list[Packed]:
    return [packing.pack(x) for packing, x in zip(packings, xs, strict=True)]


def unpack(packings: Sequence[Packing], packed: Sequence[Packed]) -> list[Operand]:
    return [packing.unpack(parts) for packing, parts in zip(packings, packed, strict=True)]
