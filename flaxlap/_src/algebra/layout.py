"""Passes jets through JAX's control flow, which carries plain arrays of fixed shapes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from flaxlap._src import versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, derivatives_of, is_jet, value_of
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term

# The value, the Jacobian's data and the Laplacian; None for a part that is zero.
Packed = tuple[Any, jax.Array | None, jax.Array | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    index: Index | None = None
    has_laplacian: bool = False
    mesh_axes: frozenset[Any] = frozenset()  # over which the derivatives vary, inside shard_map

    @staticmethod
    def of(x: Any, constant_along: Iterable[int] = ()) -> "Layout":
        if not is_jet(x):
            return Layout()
        arrays = [x.value, x.laplacian, *(term.data for term in x.jacobian.terms)]
        axes = frozenset().union(*(versions.varying_mesh_axes(a) for a in arrays if a is not None))
        index = x.jacobian.cover(constant_along) if x.jacobian.terms else None
        return Layout(index, x.laplacian is not None, axes)

    def __or__(self, other: "Layout") -> "Layout":
        indices = [layout.index for layout in (self, other) if layout.index is not None]
        index = support.union(indices) if indices else None
        return Layout(index, self.has_laplacian or other.has_laplacian, self.mesh_axes | other.mesh_axes)

    def holds(self, other: "Layout") -> bool:
        if other.has_laplacian > self.has_laplacian or not other.mesh_axes <= self.mesh_axes:
            return False
        if self.index is None or other.index is None:
            return other.index is None
        return bool(
            ((support.locate(other.index, self.index) != support.DEAD) | (other.index == support.DEAD)).all()
        )

    def dense(self, inputs: int) -> "Layout":
        if self.index is None:
            return self
        return dataclasses.replace(self, index=np.arange(inputs).reshape(-1, *[1] * (self.index.ndim - 1)))

    def with_index(self, change: Any) -> "Layout":
        return self if self.index is None else dataclasses.replace(self, index=change(self.index))

    def pack(self, x: Any) -> Packed:
        assert self.holds(Layout.of(x)), "packing would drop derivatives"
        value, data, laplacian = value_of(x), None, None
        if self.index is not None:
            data = versions.vary_over(derivatives_of(x)[0].onto(self.index, value.dtype), self.mesh_axes)
        if self.has_laplacian:
            laplacian = x.full_laplacian() if is_jet(x) else jax.numpy.zeros_like(value)
            laplacian = versions.vary_over(laplacian, self.mesh_axes)
        return value, data, laplacian

    def unpack(self, packed: Packed) -> Any:
        value, data, laplacian = packed
        if data is None and laplacian is None:
            return value
        terms = [] if data is None or self.index is None else [Term(data, self.index)]
        return JetArray(value, (Jacobian.of(value.shape, terms), laplacian))


def pack(layouts: Sequence[Layout], xs: Sequence[Any]) -> list[Packed]:
    return [layout.pack(x) for layout, x in zip(layouts, xs, strict=True)]


def unpack(layouts: Sequence[Layout], packed: Sequence[Packed]) -> list[Any]:
    return [layout.unpack(parts) for layout, parts in zip(layouts, packed, strict=True)]


def settled(xs: Sequence[Any]) -> list[Any]:
    """Copies with nothing left to compute, for an inner trace to close over."""
    return [JetArray(x.value, x.derivatives) if is_jet(x) else x for x in xs]
