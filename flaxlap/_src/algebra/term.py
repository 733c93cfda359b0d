"""One term of a Jacobian: derivatives in slots, and the input that each slot stands for."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.reshape import reshape
from flaxlap._src.algebra.support import DEAD, Index, Shape

Slotted = TypeVar("Slotted", jax.Array, np.ndarray)  # data or an index


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """d value[p] / d input[index[k, p]] = data[k, p].

    Both arrays have the value's rank plus one, and size 1 on axes along which they are constant.
    Dead slots hold zero.
    """

    data: jax.Array
    index: Index

    @property
    def width(self) -> int:
        return len(self.index)

    def with_data(self, data: jax.Array) -> "Term":
        return Term(data, self.index)

    def expanded(self, shape: Shape, axes: Iterable[int] | None = None) -> jax.Array:
        """The data, stored in full along `axes` (by default all) of a value of `shape`."""
        return expand(self.data, shape, axes)

    def onto(self, index: Index) -> jax.Array:
        """The data, moved to the slots of `index`. Inputs that `index` lacks are left out."""
        if support.same(index, self.index):
            return self.data
        positions = math.prod(np.broadcast_shapes(index.shape[1:], self.index.shape[1:]))
        if len(index) * positions > tuning.MAX_HOST_TABLE and len(index) > 2 * self.width:
            return add_into_slots(self.data, support.locate(self.index, index), len(index))
        return take_slots(self.data, support.locate(index, self.index))

    def constant_along(self, axes: Iterable[int]) -> "Term":
        """The same derivatives, with an index that does not change along `axes`."""
        index = support.union_along(self.index, tuple(axes))
        return Term(self.onto(index), index)


def expand(array: Slotted, shape: Shape, axes: Iterable[int] | None = None) -> Slotted:
    """Broadcasts data or an index along `axes` of the value."""
    full: Sequence[int] = range(len(shape)) if axes is None else tuple(axes)
    target = (len(array), *(shape[a] if a in full else n for a, n in enumerate(array.shape[1:])))
    if target == array.shape:
        return array
    return (
        np.broadcast_to(array, target) if isinstance(array, np.ndarray) else jnp.broadcast_to(array, target)
    )


def tidy(data: jax.Array, index: Index) -> list[Term]:
    """A term with its dead slots dropped and its index shrunk; no term if nothing is left."""
    if index.size == 0 or data.size == 0 or not len(live := support.live_slots(index)):
        return []
    if len(live) < len(index):
        data, index = _take_same_slots(data, live), index[live]
    return [Term(data, support.shrink(index))]


def _take_same_slots(data: jax.Array, slots: np.ndarray) -> jax.Array:
    follows = np.where(
        slots[1:] == DEAD, slots[:-1] == DEAD, (slots[1:] == slots[:-1] + 1) & (slots[:-1] != DEAD)
    )
    runs = np.split(slots, np.flatnonzero(~follows) + 1)
    if len(runs) > tuning.MAX_SLICES:
        taken = data.at[np.maximum(slots, 0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return masked(taken, (slots != DEAD).reshape(-1, *[1] * (data.ndim - 1)))
    pieces = [
        jnp.zeros_like(data, shape=(len(run), *data.shape[1:]))
        if run[0] == DEAD
        else lax.slice_in_dim(data, int(run[0]), int(run[-1]) + 1)
        for run in runs
    ]
    return lax.concatenate(pieces, 0) if len(pieces) > 1 else pieces[0]


def choose(keep: jax.Array | np.ndarray, a: jax.Array, b: jax.Array) -> jax.Array:
    shape = np.broadcast_shapes(keep.shape, a.shape, b.shape)
    return lax.select(jnp.broadcast_to(keep, shape), jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape))


def masked(data: jax.Array, keep: jax.Array | np.ndarray) -> jax.Array:
    """Zero where `keep` is false, even if the data there is NaN."""
    if isinstance(keep, np.ndarray) and keep.all():
        return data
    return choose(keep, data, jnp.zeros((), data.dtype))


def take_slots(data: jax.Array, slots: Index) -> jax.Array:
    """out[k, p] = data[slots[k, p], p], and zero where that slot is DEAD."""
    slots = support.squeezed(slots)
    if support.is_uniform(slots):
        return _take_same_slots(data, slots.ravel())
    # Selects that change along the last axis are not vectorised.
    if len(data) <= tuning.MAX_SELECTS // (1 if slots.shape[-1] == 1 else 2):
        out = jnp.zeros((), data.dtype)
        for slot in range(len(data)):
            out = choose(slots == slot, lax.slice_in_dim(data, slot, slot + 1), out)
        return out
    # Gather whole rows of the axes on which the slots are constant.
    axes = [axis + 1 for axis in support.varying_axes(slots)]
    front = list(range(1, len(axes) + 1))
    rows = jnp.moveaxis(data, axes, front)
    stored, rest = rows.shape[1 : len(axes) + 1], rows.shape[len(axes) + 1 :]
    wanted = slots.reshape(len(slots), *(slots.shape[axis] for axis in axes))
    flat = np.maximum(wanted, 0) * math.prod(stored) + np.arange(math.prod(stored)).reshape(stored)
    taken = rows.reshape(-1, *rest).at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return masked(jnp.moveaxis(taken, front, axes), slots != DEAD)


def add_into_slots(data: jax.Array, slots: Index | jax.Array, width: int) -> jax.Array:
    """out[slots[k, p], p] += data[k, p]."""
    axes = [axis for axis in range(1, slots.ndim) if slots.shape[axis] > 1]
    front = list(range(1, len(axes) + 1))
    rows = jnp.moveaxis(expand(data, slots.shape[1:], [axis - 1 for axis in axes]), axes, front)
    stored, rest = rows.shape[1 : len(axes) + 1], rows.shape[len(axes) + 1 :]
    count = math.prod(stored)
    # A DEAD slot gives a negative place, which is dropped.
    flat = slots.reshape(len(slots), count) * count + np.arange(count, dtype=slots.dtype)[None]
    total = jax.ops.segment_sum(rows.reshape(-1, *rest), flat.ravel(), width * count)
    return jnp.moveaxis(total.reshape(width, *stored, *rest), front, axes)


def _sum_data(data: jax.Array, shape: Shape, axes: Sequence[int]) -> jax.Array:
    stored = tuple(axis + 1 for axis in axes if data.shape[axis + 1] > 1)
    copies = math.prod(shape[axis] for axis in axes if data.shape[axis + 1] == 1)
    if (
        len(stored) == 1
        and stored[0] < data.ndim - 1
        and data.shape[stored[0]] <= tuning.MAX_ADDS
        and data.size >= tuning.LARGE_SUM
    ):
        total = functools.reduce(
            lax.add, (lax.index_in_dim(data, i, stored[0]) for i in range(data.shape[stored[0]]))
        )
    else:
        total = jnp.sum(data, stored, keepdims=True) if stored else data
    return total if copies == 1 else total * copies


def sum_over(term: Term, shape: Shape, axes: Sequence[int]) -> list[Term]:
    """The terms of the sum over `axes`, which stay with size 1.

    Slots that name one input all along `axes` add up. The others become more slots.
    """
    moving = [axis for axis in support.varying_axes(term.index) if axis in axes]
    data = _sum_data(term.data, shape, [axis for axis in axes if axis not in moving])
    if not moving:
        return [term.with_data(data)]
    steady = support.agrees_along(term.index, moving)
    top = term.index[steady].max(axis=tuple(axis + 1 for axis in moving), keepdims=True)
    if support.has_repeats(top):
        steady[:] = False
    terms = []
    if steady.any():
        terms += tidy(_sum_data(_take_same_slots(data, np.flatnonzero(steady)), shape, moving), top)
    if not steady.all():
        rest = Term(_take_same_slots(data, np.flatnonzero(~steady)), term.index[~steady])
        terms += _fold(rest, shape, moving)
    return terms


def _fold(term: Term, shape: Shape, axes: Sequence[int]) -> list[Term]:
    index = support.fold(term.index, axes)
    repeats = support.has_repeats(index)
    target = support.shrink(support.distinct(index)) if repeats else index
    if repeats and len(target) <= 2 * term.width:
        return tidy(_sum_data(term.onto(target), shape, axes), target)
    data = jnp.moveaxis(term.expanded(shape, axes), [axis + 1 for axis in axes], range(len(axes)))
    data = reshape(data, (len(index), *(1 if a in axes else n for a, n in enumerate(term.data.shape[1:]))))
    if repeats:
        data = add_into_slots(data, support.locate(index, target), len(target))
    return tidy(data, target)
