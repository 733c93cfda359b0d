"""A Jacobian is a short sum of terms. This file has the linear operations that keep that structure."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import Slotted, Term, expand, masked, sum_over, tidy


class _Pick(Protocol):
    """A function that picks the same positions from the data of a term and from its index."""

    def __call__(self, array: Slotted) -> Slotted: ...


def lift(array: Slotted, rank: int) -> Slotted:
    """Takes an array that broadcasts against a value of `rank`, and makes it broadcast against its terms."""
    missing_axes = rank + 1 - array.ndim
    return array.reshape((1,) * missing_axes + array.shape)


def _is_stack_of(index: Index, indices: Sequence[Index]) -> bool:
    """Tells whether `index` is just the slots of several `indices`, one after another."""
    if len(indices) <= 1 or index.shape != support.stacked_shape(indices):
        return False
    return support.same(index, support.stack_slots(indices))


def merge(terms: Sequence[Term], index: Index | None = None) -> Term:
    """Adds up `terms` into one term. Its slots are those of `index`, which by default covers all terms."""
    if index is None:
        index = support.union([term.index for term in terms])
    terms = sorted(terms, key=lambda term: term.index.flat[0])
    if _is_stack_of(index, [term.index for term in terms]):
        shape = np.broadcast_shapes(*(term.data.shape[1:] for term in terms))
        stacked = lax.concatenate([term.expanded(shape) for term in terms], 0)
        return Term(stacked, index)

    total = terms[0].onto(index)
    for term in terms[1:]:
        total = jnp.add(total, term.onto(index))
    return Term(total, index)


def _add_to_terms(terms: list[Term], new: Term) -> None:
    """Adds `new` to the term that has the same index, or appends it if there is none."""
    for position, old in enumerate(terms):
        if support.same(old.index, new.index):
            terms[position] = new.with_data(old.data + new.data)
            return
    terms.append(new)


def _stored_size(width: int, slotted_shapes: Sequence[Shape], used_at: Sequence[int]) -> int:
    """Counts the entries in `width` slots, once data and indices of these shapes meet the shape `used_at`."""
    positions = np.broadcast_shapes(tuple(used_at), *(shape[1:] for shape in slotted_shapes))
    return width * math.prod(positions)


def _union_is_slow_to_trace(indices: Sequence[Index]) -> bool:
    """Tells whether the union of `indices` needs a table on the host that is much larger than they are."""
    table_size = math.prod(support.stacked_shape(indices))
    allowed_size = tuning.MAX_HOST_TABLE + 2 * sum(index.size for index in indices)
    return table_size > allowed_size and not any(support.is_uniform(index) for index in indices)


def _merge_stores_no_more(terms: Sequence[Term], index: Index, used_at: Sequence[int]) -> bool:
    data_shapes = [term.data.shape for term in terms]
    together = _stored_size(len(index), [index.shape, *data_shapes], used_at)
    apart = sum(_stored_size(term.width, [term.data.shape, term.index.shape], used_at) for term in terms)
    return together <= apart


def _find_merge(terms: Sequence[Term], used_at: Sequence[int]) -> tuple[Sequence[Term], Index] | None:
    """Returns some terms that should become one, and the index for that. It tries all, and then each pair."""
    must_merge = len(terms) > tuning.MAX_TERMS
    choices: list[Sequence[Term]] = [terms] if len(terms) > 2 else []
    choices.extend(itertools.combinations(terms, 2))
    for chosen in choices:
        indices = [term.index for term in chosen]
        if not must_merge and _union_is_slow_to_trace(indices):
            continue
        index = support.union(indices)
        if must_merge or _merge_stores_no_more(chosen, index, used_at):
            return chosen, index
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Jacobian:
    """The derivatives of a value of `shape` along all directions. It is zero if it has no terms."""

    shape: Shape
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(shape: Sequence[int], terms: Iterable[Term]) -> "Jacobian":
        """Returns the sum of `terms`, with those that share an index added up.

        If the value has no elements, `terms` is not read. So a generator never has to handle that case.
        """
        kept: list[Term] = []
        if math.prod(shape):
            for term in terms:
                _add_to_terms(kept, term)
        jacobian = Jacobian(tuple(shape), tuple(kept))
        return jacobian.compact(shape) if len(kept) > tuning.MAX_TERMS else jacobian

    @staticmethod
    def identity(shape: Shape, dtype: jnp.dtype, offset: int) -> "Jacobian":
        """Returns the Jacobian of an input, whose elements are the directions numbered from `offset`."""
        index = offset + np.arange(math.prod(shape)).reshape(1, *shape)
        ones = jnp.ones((1,) * index.ndim, dtype)
        return Jacobian.of(shape, [Term(ones, index)])

    @property
    def width(self) -> int:
        """The number of derivatives carried for each element."""
        return sum(term.width for term in self.terms)

    @property
    def full_term(self) -> Term | None:
        """The only term, if there is just one and it is stored for every element."""
        if len(self.terms) == 1 and self.terms[0].data.shape[1:] == self.shape:
            return self.terms[0]
        return None

    def __add__(self, other: "Jacobian") -> "Jacobian":
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Jacobian.of(shape, self.broadcast_to(shape).terms + other.broadcast_to(shape).terms)

    def map_data(self, fn: Callable[[jax.Array], jax.Array]) -> "Jacobian":
        """Applies a linear map of single elements to the data of each term."""
        return Jacobian(self.shape, tuple(term.with_data(fn(term.data)) for term in self.terms))

    def scale(self, factor: jax.Array) -> "Jacobian":
        """Multiplies the derivatives of each element by that element's factor."""
        shape = np.broadcast_shapes(self.shape, factor.shape)
        if factor.size > 1 and self.width > 1:
            # Without the barrier, XLA would compute the factor again for each slot.
            factor = lax.optimization_barrier(factor)
        return self.broadcast_to(shape).map_data(lambda data: data * lift(factor, len(shape)))

    def where(self, keep: jax.Array) -> "Jacobian":
        """Sets the derivatives to zero where `keep` is false, even if they are NaN there."""
        shape = np.broadcast_shapes(self.shape, keep.shape)
        return self.broadcast_to(shape).map_data(lambda data: masked(data, lift(keep, len(shape))))

    def broadcast_to(self, shape: Shape) -> "Jacobian":
        if shape == self.shape:
            return self
        trailing_axes = range(len(shape) - len(self.shape), len(shape))
        return self.place_axes(shape, trailing_axes)

    def place_axes(self, shape: Shape, axes: Sequence[int]) -> "Jacobian":
        """Broadcasts to `shape`, where the present axes become the ascending `axes`."""

        def place(array: Slotted) -> Slotted:
            sizes = dict(zip(axes, array.shape[1:]))
            positions = [sizes.get(axis, 1) for axis in range(len(shape))]
            return array.reshape(len(array), *positions)

        placed_terms = (Term(place(term.data), place(term.index)) for term in self.terms)
        return Jacobian.of(shape, placed_terms)

    def transpose(self, permutation: Sequence[int]) -> "Jacobian":
        shape = tuple(self.shape[axis] for axis in permutation)
        order = (0, *(axis + 1 for axis in permutation))
        terms = [Term(lax.transpose(term.data, order), term.index.transpose(order)) for term in self.terms]
        return Jacobian(shape, tuple(terms))

    def reshape(self, shape: Shape) -> "Jacobian":
        def reshaped(array: Slotted) -> Slotted:
            before: Shape
            after: Shape
            before, after = support.plan_reshape(array.shape[1:], self.shape, shape)
            return reshape(expand(array, before), (len(array), *after))

        def reshaped_terms() -> Iterator[Term]:
            for term in self.terms:
                data = reshaped(term.data)
                index = support.shrink(reshaped(term.index))
                yield Term(data, index)

        return Jacobian.of(shape, reshaped_terms())

    def select(self, axis: int, size: int, pick: _Pick) -> "Jacobian":
        """Picks `size` positions along `axis`; `pick` does so for data and for an index alike."""

        def picked(array: Slotted) -> Slotted:
            is_constant = array.shape[axis + 1] == 1
            return array if is_constant else pick(array)

        def picked_terms() -> Iterator[Term]:
            for term in self.terms:
                yield from tidy(picked(term.data), picked(term.index))

        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Jacobian.of(shape, picked_terms())

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Jacobian":
        def pick(array: Slotted) -> Slotted:
            if isinstance(array, np.ndarray):
                return array.take(np.arange(start, stop, step), axis + 1)
            return lax.slice_in_dim(array, start, stop, step, axis + 1)

        size = len(range(start, stop, step))
        if size == self.shape[axis]:
            return self
        return self.select(axis, size, pick)

    def sum(self, axes: Sequence[int]) -> "Jacobian":
        def summed_terms() -> Iterator[Term]:
            for term in self.terms:
                yield from sum_over(term, self.shape, axes)

        shape_with_ones = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        final_shape = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        return Jacobian.of(shape_with_ones, summed_terms()).reshape(final_shape)

    def compact(self, used_at: Sequence[int] = ()) -> "Jacobian":
        """Merges terms where that stores no more, once they are broadcast against the shape `used_at`.

        More than `tuning.MAX_TERMS` terms are merged whatever that stores.
        """
        terms = sorted(self.terms, key=lambda term: -term.width)
        while len(terms) > 1:
            found = _find_merge(terms, used_at)
            if found is None:
                break
            chosen, index = found
            others = [term for term in terms if term not in chosen]
            terms = [merge(chosen, index), *others]
        return Jacobian(self.shape, tuple(terms))

    def single(self, constant_along: Iterable[int] = ()) -> Term:
        """Returns all terms as one, with an index that does not change along the given axes."""
        return merge(self.terms, self.cover(constant_along))

    def cover(self, constant_along: Iterable[int] = ()) -> Index:
        """Returns an index that covers all terms and does not change along the given axes."""
        axes = tuple(constant_along)
        return support.union([support.union_along(term.index, axes) for term in self.terms])

    def onto(self, index: Index, dtype: jnp.dtype) -> jax.Array:
        """Returns the derivatives in the slots of a covering `index`, stored in full."""
        if not self.terms:
            return jnp.zeros((len(index), *self.shape), dtype)
        return merge(self.terms, index).expanded(self.shape)

    def dense(self, directions: int, dtype: jnp.dtype) -> jax.Array:
        """Returns the derivatives as a plain array of shape [directions, *shape]."""
        assert not any(support.has_aliases(term.index) for term in self.terms)
        index = np.arange(directions).reshape(directions, *[1] * len(self.shape))
        return self.onto(index, dtype)


def _ready_to_join(arrays: Sequence[Slotted], parts: Sequence[Jacobian], axis: int) -> list[Slotted]:
    """Broadcasts the data or the indices of `parts` just enough to be joined along `axis`."""
    stored_axes = {axis}
    for array in arrays:
        stored_axes.update(other for other, size in enumerate(array.shape[1:]) if size > 1)
    return [expand(array, part.shape, stored_axes) for array, part in zip(arrays, parts)]


def _indices_of_concatenation(parts: Sequence[Jacobian], axis: int) -> tuple[Index, list[Index]]:
    """Chooses the slots of a concatenation. Returns the index of the whole, and that of each part in it."""
    covers = {part: part.cover() for part in parts if part.terms}
    width = max(len(cover) for cover in covers.values())

    # One index for all parts is best, unless it needs more slots than the widest part does.
    shared = support.union([support.union_along(cover, [axis]) for cover in covers.values()])
    if len(shared) <= width:
        return shared, [shared] * len(parts)

    # Otherwise each part keeps its slots, and dead ones fill it up to the common width.
    ones = (1,) * len(parts[0].shape)
    no_slots = np.full((0, *ones), DEAD)
    padded = []
    for part in parts:
        cover = covers.get(part, no_slots)
        padding = np.full((width - len(cover), *ones), DEAD)
        padded.append(support.stack_slots([cover, padding]))
    joined = np.concatenate(_ready_to_join(padded, parts, axis), axis + 1)
    return joined, padded


def concatenate(parts: Sequence[Jacobian], axis: int, dtype: jnp.dtype) -> Jacobian:
    """Returns the Jacobian of a concatenation along `axis`, from the Jacobians of its parts."""
    nonempty = [part for part in parts if part.shape[axis]]
    parts = nonempty or parts[:1]
    length = sum(part.shape[axis] for part in parts)
    shape = tuple(length if other == axis else size for other, size in enumerate(parts[0].shape))
    if len(parts) == 1 or not any(part.terms for part in parts):
        return Jacobian(shape, parts[0].terms)

    index, part_indices = _indices_of_concatenation(parts, axis)
    zeros = jnp.zeros((len(index),) + (1,) * len(shape), dtype)
    pieces = []
    for part, part_index in zip(parts, part_indices):
        pieces.append(merge(part.terms, part_index).data if part.terms else zeros)
    data = lax.concatenate(_ready_to_join(pieces, parts, axis), axis + 1)
    return Jacobian.of(shape, tidy(data, index))
