"""Carries derivatives through any function that JAX can differentiate, by its `jvp` along each slot."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add, full_laplacian
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term
from flaxlap._src.passes.axes import Tie

Arrays = list[jax.Array]
# A tangent map takes values and their tangents to the tangents of the results. It is linear in the tangents.
TangentMap = Callable[[Arrays, Arrays], Arrays]
# A mode of differentiation takes a function, values and their tangents to the tangents of the results.
Mode = Callable[[Callable[[Arrays], Arrays], Arrays, Arrays], Arrays]


class TooManyOperations(Exception):
    """Nested `jvp` would take about as many operations as the argument says, which is past the limit."""

    LIMIT = 200_000


def by_forward_mode(fn: Callable[[Arrays], Arrays], values: Arrays, tangents: Arrays) -> Arrays:
    return jax.jvp(fn, (values,), (tangents,))[1]


def tangent_map(fn: Callable[..., Arrays], mode: Mode = by_forward_mode) -> TangentMap:
    return functools.partial(mode, lambda values: fn(*values))


def _move_axes(index: Index, source: Sequence[int], target: Sequence[int], rank: int) -> Index:
    """Renumbers the axes along which `index` varies, for a value of `rank`."""
    sizes = {new: index.shape[old + 1] for old, new in zip(source, target)}
    moved = [old + 1 for _, old in sorted(zip(target, source))]
    others = [axis for axis in range(1, index.ndim) if axis not in moved]
    shape = [sizes.get(axis, 1) for axis in range(rank)]
    return index.transpose(0, *moved, *others).reshape(len(index), *shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Linearised:
    """A function at the values of `jets`, with the means to differentiate it there."""

    jets: Sequence[JetArray]
    results: Arrays
    tangents_of: TangentMap
    ties: Sequence[Tie]  # The axes that it treats position by position, in the jets and then in the results.
    further: Mode = by_forward_mode  # How to differentiate the tangent map itself.

    @property
    def values(self) -> Arrays:
        return [jet.value for jet in self.jets]

    def nested(self, tangents: Sequence[Arrays]) -> Arrays:
        """Returns the derivative of order k, along k tangents of the jets."""
        return self._nested_at(self.values, tangents)

    def _nested_at(self, values: Arrays, tangents: Sequence[Arrays]) -> Arrays:
        *inner, outermost = tangents
        if not inner:
            return self.tangents_of(values, outermost)
        return self.further(lambda moved: self._nested_at(moved, inner), values, outermost)

    @functools.cached_property
    def _tied_axes(self) -> list[list[int]]:
        """Lists the axes of each jet, and then of each result, in the ties that run through all of them."""
        shapes = [x.shape for x in (*self.values, *self.results)]
        tied: list[list[int]] = [[] for _ in shapes]
        for tie in self.ties:
            axes = [axis for axis in tie if axis is not None]
            if len(axes) < len(tie) or len({shape[axis] for shape, axis in zip(shapes, axes)}) > 1:
                continue
            if not any(axis in taken for axis, taken in zip(axes, tied)):
                for axis, taken in zip(axes, tied):
                    taken.append(axis)
        return tied

    def mixed_axes(self, position: int) -> list[int]:
        """Returns the axes of one jet along which the function may combine elements."""
        return [axis for axis in range(self.jets[position].ndim) if axis not in self._tied_axes[position]]

    def _shared_indices(self) -> list[Index]:
        """Returns one index that covers all jets, laid out for each jet and then for each result."""
        labels = range(len(self._tied_axes[0]))
        covers = []
        for position, jet in enumerate(self.jets):
            if jet.jacobian.terms:
                cover = jet.jacobian.cover(self.mixed_axes(position))
                covers.append(_move_axes(cover, self._tied_axes[position], labels, len(labels)))
        shared = support.union(covers)
        arrays = (*self.values, *self.results)
        return [_move_axes(shared, labels, axes, x.ndim) for x, axes in zip(arrays, self._tied_axes)]

    def push(self, curvature: Callable[[Sequence[Term]], Arrays] | None = None) -> list[JetArray]:
        """Applies the tangent map to all derivatives, which is all that a piecewise linear function needs.

        `curvature` gives a further term of each result's Laplacian, from the Jacobians on shared slots.
        """
        tangent = functools.partial(self.tangents_of, self.values)
        laplacians: Sequence[MaybeArray] = [None] * len(self.results)
        if any(jet.laplacian is not None for jet in self.jets):
            laplacians = tangent([full_laplacian(jet) for jet in self.jets])
        if not any(jet.jacobian.terms for jet in self.jets):
            return [JetArray.of(y, Jacobian(y.shape), lap) for y, lap in zip(self.results, laplacians)]

        indices = self._shared_indices()
        slots = [Term(jet.jacobian.onto(index, jet.dtype), index) for jet, index in zip(self.jets, indices)]
        if curvature:
            laplacians = list(map(add, laplacians, curvature(slots)))
        pushed = jax.vmap(tangent)([term.data for term in slots])
        jets = []
        for y, data, index, laplacian in zip(self.results, pushed, indices[len(self.jets) :], laplacians):
            jets.append(JetArray.of(y, Jacobian.of(y.shape, [Term(data, index)]), laplacian))
        return jets
