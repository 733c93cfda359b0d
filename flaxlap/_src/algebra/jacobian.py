"""A Jacobian: a short sum of terms, and the linear operations that keep its structure."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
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
    def __call__(self, array: Slotted) -> Slotted: ...


def lift(array: Slotted, rank: int) -> Slotted:
    """An array that broadcasts against a value of `rank`, made to broadcast against its terms."""
    return array.reshape((1,) * (rank + 1 - array.ndim) + array.shape)


def merge(terms: Sequence[Term], index: Index | None = None) -> Term:
    """One term with the sum of `terms`."""
    index = support.union([term.index for term in terms]) if index is None else index
    terms = sorted(terms, key=lambda term: term.index.flat[0])
    indices = [term.index for term in terms]
    may_stack = len(terms) > 1 and index.shape == support.stacked_shape(indices)
    if may_stack and support.same(index, support.stack_slots(indices)):
        shape = np.broadcast_shapes(*(term.data.shape[1:] for term in terms))
        return Term(lax.concatenate([term.expanded(shape) for term in terms], 0), index)
    return Term(functools.reduce(jnp.add, (term.onto(index) for term in terms)), index)


@dataclasses.dataclass(frozen=True, eq=False)
class Jacobian:
    """The derivatives of a value of `shape` by the inputs. No terms means zero."""

    shape: Shape
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(shape: Sequence[int], terms: Iterable[Term]) -> "Jacobian":
        """The sum of `terms`, with those that share an index added up."""
        kept: list[Term] = []
        for term in terms if math.prod(shape) else ():
            twin = next((i for i, old in enumerate(kept) if support.same(old.index, term.index)), None)
            if twin is None:
                kept.append(term)
            else:
                kept[twin] = term.with_data(kept[twin].data + term.data)
        jacobian = Jacobian(tuple(shape), tuple(kept))
        return jacobian.compact(shape) if len(kept) > tuning.MAX_TERMS else jacobian

    @staticmethod
    def identity(shape: Shape, dtype: jnp.dtype, offset: int) -> "Jacobian":
        """The Jacobian of the inputs numbered from `offset`."""
        index = offset + np.arange(math.prod(shape)).reshape(1, *shape)
        return Jacobian.of(shape, [Term(jnp.ones((1,) * index.ndim, dtype), index)])

    @property
    def width(self) -> int:
        """The number of derivatives carried for each element."""
        return sum(term.width for term in self.terms)

    @property
    def full_term(self) -> Term | None:
        """The only term, if there is just one and it is stored for every element."""
        return self.terms[0] if len(self.terms) == 1 and self.terms[0].data.shape[1:] == self.shape else None

    def __add__(self, other: "Jacobian") -> "Jacobian":
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Jacobian.of(shape, self.broadcast_to(shape).terms + other.broadcast_to(shape).terms)

    def map_data(self, fn: Callable[[jax.Array], jax.Array]) -> "Jacobian":
        """Applies a linear map of single elements."""
        return Jacobian(self.shape, tuple(term.with_data(fn(term.data)) for term in self.terms))

    def scale(self, factor: jax.Array) -> "Jacobian":
        shape = np.broadcast_shapes(self.shape, factor.shape)
        if factor.size > 1 and self.width > 1:  # or XLA would compute the factor again for each slot
            factor = lax.optimization_barrier(factor)
        return self.broadcast_to(shape).map_data(lambda data: data * lift(factor, len(shape)))

    def where(self, keep: jax.Array) -> "Jacobian":
        shape = np.broadcast_shapes(self.shape, keep.shape)
        return self.broadcast_to(shape).map_data(lambda data: masked(data, lift(keep, len(shape))))

    def broadcast_to(self, shape: Shape) -> "Jacobian":
        if shape == self.shape:
            return self
        return self.place_axes(shape, range(len(shape) - len(self.shape), len(shape)))

    def place_axes(self, shape: Shape, axes: Sequence[int]) -> "Jacobian":
        """Broadcasts to `shape`, where the present axes become the ascending `axes`."""

        def place(array: Slotted) -> Slotted:
            sizes = dict(zip(axes, array.shape[1:]))
            return array.reshape(len(array), *(sizes.get(axis, 1) for axis in range(len(shape))))

        return Jacobian.of(shape, (Term(place(term.data), place(term.index)) for term in self.terms))

    def transpose(self, permutation: Sequence[int]) -> "Jacobian":
        order = (0, *(axis + 1 for axis in permutation))
        terms = tuple(Term(lax.transpose(t.data, order), t.index.transpose(order)) for t in self.terms)
        return Jacobian(tuple(self.shape[axis] for axis in permutation), terms)

    def reshape(self, shape: Shape) -> "Jacobian":
        def reshaped(array: Slotted) -> Slotted:
            plan: tuple[Shape, Shape] = support.plan_reshape(array.shape[1:], self.shape, shape)
            return reshape(expand(array, plan[0]), (len(array), *plan[1]))

        return Jacobian.of(
            shape, (Term(reshaped(t.data), support.shrink(reshaped(t.index))) for t in self.terms)
        )

    def select(self, axis: int, size: int, pick: _Pick) -> "Jacobian":
        """Picks `size` positions along `axis`; `pick` does so for data and for an index alike."""

        def apply(array: Slotted) -> Slotted:
            return array if array.shape[axis + 1] == 1 else pick(array)

        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Jacobian.of(shape, (new for t in self.terms for new in tidy(apply(t.data), apply(t.index))))

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Jacobian":
        def pick(array: Slotted) -> Slotted:
            if isinstance(array, np.ndarray):
                return array.take(np.arange(start, stop, step), axis + 1)
            return lax.slice_in_dim(array, start, stop, step, axis + 1)

        size = len(range(start, stop, step))
        return self if size == self.shape[axis] else self.select(axis, size, pick)

    def sum(self, axes: Sequence[int]) -> "Jacobian":
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        total = Jacobian.of(kept, (new for term in self.terms for new in sum_over(term, self.shape, axes)))
        return total.reshape(tuple(size for axis, size in enumerate(self.shape) if axis not in axes))

    def compact(self, used_at: Sequence[int] = ()) -> "Jacobian":
        """Merges terms where that stores no more, once they are broadcast against shape `used_at`."""
        terms = sorted(self.terms, key=lambda term: -term.width)

        def size(width: int, *shapes: Shape) -> int:
            return width * math.prod(np.broadcast_shapes(tuple(used_at), *(shape[1:] for shape in shapes)))

        def find_merge() -> tuple[Sequence[Term], Index] | None:
            everything = [tuple(terms)] if len(terms) > 2 else []
            for group in everything + list(itertools.combinations(terms, 2)):
                indices = [term.index for term in group]
                table = math.prod(support.stacked_shape(indices))
                if (
                    len(terms) <= tuning.MAX_TERMS
                    and table > tuning.MAX_HOST_TABLE + 2 * sum(x.size for x in indices)
                    and not any(map(support.is_uniform, indices))
                ):
                    continue
                index = support.union(indices)
                together = size(len(index), index.shape, *(term.data.shape for term in group))
                apart = sum(size(term.width, term.data.shape, term.index.shape) for term in group)
                if together <= apart or len(terms) > tuning.MAX_TERMS:
                    return group, index
            return None

        while len(terms) > 1 and (found := find_merge()):
            terms = [merge(*found)] + [term for term in terms if term not in found[0]]
        return Jacobian(self.shape, tuple(terms))

    def single(self, constant_along: Iterable[int] = ()) -> Term:
        """All terms as one, with an index that does not change along the given axes."""
        return merge(self.terms, self.cover(constant_along))

    def cover(self, constant_along: Iterable[int] = ()) -> Index:
        """An index that covers all terms and does not change along the given axes."""
        axes = tuple(constant_along)
        return support.union([support.union_along(term.index, axes) for term in self.terms])

    def onto(self, index: Index, dtype: jnp.dtype) -> jax.Array:
        """The derivatives in the slots of a covering `index`, stored in full."""
        if not self.terms:
            return jnp.zeros((len(index), *self.shape), dtype)
        return merge(self.terms, index).expanded(self.shape)

    def dense(self, inputs: int, dtype: jnp.dtype) -> jax.Array:
        """The plain array of shape [inputs, *shape]."""
        assert not any(support.has_aliases(term.index) for term in self.terms)
        return self.onto(np.arange(inputs).reshape(inputs, *[1] * len(self.shape)), dtype)


def concatenate(parts: Sequence[Jacobian], axis: int, dtype: jnp.dtype) -> Jacobian:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    shape = tuple(sum(p.shape[axis] for p in parts) if a == axis else n for a, n in enumerate(parts[0].shape))
    live = [part for part in parts if part.terms]
    if len(parts) == 1 or not live:
        return Jacobian(shape, parts[0].terms)
    covers = {part: part.cover() for part in live}
    width = max(len(index) for index in covers.values())
    shared = support.union([support.union_along(index, [axis]) for index in covers.values()])
    if len(shared) <= width:
        index, indices = shared, [shared] * len(parts)
    else:
        nothing = np.full((0,) + (1,) * len(shape), DEAD)
        padded = [covers.get(part, nothing) for part in parts]
        indices = [
            support.stack_slots([i, np.full((width - len(i), *nothing.shape[1:]), DEAD)]) for i in padded
        ]
        index = np.concatenate(_common(indices, parts, axis), axis + 1)
    zeros = jnp.zeros((len(index),) + (1,) * len(shape), dtype)
    data = [merge(part.terms, own).data if part.terms else zeros for part, own in zip(parts, indices)]
    return Jacobian.of(shape, tidy(lax.concatenate(_common(data, parts, axis), axis + 1), index))


def _common(arrays: Sequence[Slotted], parts: Sequence[Jacobian], axis: int) -> list[Slotted]:
    """Broadcasts the arrays just enough to be joined along `axis`."""
    axes = {axis} | {a for array in arrays for a, size in enumerate(array.shape[1:]) if size > 1}
    return [expand(array, part.shape, axes) for array, part in zip(arrays, parts)]
