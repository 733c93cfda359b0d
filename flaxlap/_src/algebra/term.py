"""One term of a Jacobian: derivatives in slots, and the direction that each slot stands for.

In the formulas of this file, k numbers the slots and p stands for a position in the value.
"""

import dataclasses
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

Slotted = TypeVar("Slotted", jax.Array, np.ndarray)  # Either the data of a term or its index.


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """Says that the derivative of value[p] along the direction index[k, p] is data[k, p].

    Both arrays have the value's rank plus one, and size 1 on axes along which they are constant.
    Dead slots hold zero.
    """

    data: jax.Array
    index: Index

    @property
    def width(self) -> int:
        """The number of slots."""
        return len(self.index)

    def with_data(self, data: jax.Array) -> "Term":
        return Term(data, self.index)

    def expanded(self, shape: Shape, axes: Iterable[int] | None = None) -> jax.Array:
        """Returns the data, stored in full along `axes` (by default all) of a value of `shape`."""
        return expand(self.data, shape, axes)

    def onto(self, index: Index) -> jax.Array:
        """Returns the data, moved to the slots of `index`. Directions that `index` lacks are left out."""
        if support.same(index, self.index):
            return self.data
        # A gather needs a table with an entry for each new slot, and a scatter one for each old slot.
        positions = np.broadcast_shapes(index.shape[1:], self.index.shape[1:])
        gather_table_size = len(index) * math.prod(positions)
        if gather_table_size > tuning.MAX_HOST_TABLE and len(index) > 2 * self.width:
            new_slots = support.locate(self.index, index)
            return add_into_slots(self.data, new_slots, len(index))
        old_slots = support.locate(index, self.index)
        return take_slots(self.data, old_slots)

    def constant_along(self, axes: Iterable[int]) -> "Term":
        """Returns the same derivatives, with an index that does not change along `axes`."""
        index = support.union_along(self.index, tuple(axes))
        return Term(self.onto(index), index)


def expand(array: Slotted, shape: Shape, axes: Iterable[int] | None = None) -> Slotted:
    """Broadcasts data or an index along `axes` (by default all) of a value of `shape`."""
    full_axes: Sequence[int] = range(len(shape)) if axes is None else tuple(axes)
    stored: Shape = array.shape[1:]
    positions: list[int] = [shape[axis] if axis in full_axes else size for axis, size in enumerate(stored)]
    target = (len(array), *positions)
    if target == array.shape:
        return array
    if isinstance(array, np.ndarray):
        return np.broadcast_to(array, target)
    return jnp.broadcast_to(array, target)


def tidy(data: jax.Array, index: Index) -> list[Term]:
    """Makes a term with its dead slots dropped and its index shrunk. The list is empty if nothing is left."""
    if index.size == 0 or data.size == 0:
        return []
    live = support.live_slots(index)
    if len(live) == 0:
        return []
    if len(live) < len(index):
        data = _take_same_slots(data, live)
        index = index[live]
    return [Term(data, support.shrink(index))]


def _runs(slots: np.ndarray) -> list[np.ndarray]:
    """Cuts a list of slots into runs, each of which is consecutive or all dead."""
    previous = slots[:-1]
    current = slots[1:]
    is_next_slot = (current == previous + 1) & (previous != DEAD)
    continues_run = np.where(current == DEAD, previous == DEAD, is_next_slot)
    return np.split(slots, np.flatnonzero(~continues_run) + 1)


def _take_same_slots(data: jax.Array, slots: np.ndarray) -> jax.Array:
    """Computes out[k, p] = data[slots[k], p], and zero where that slot is dead."""
    runs = _runs(slots)
    if len(runs) > tuning.MAX_SLICES:
        taken = data.at[np.maximum(slots, 0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_live = (slots != DEAD).reshape(-1, *[1] * (data.ndim - 1))
        return masked(taken, is_live)

    pieces = []
    for run in runs:
        if run[0] == DEAD:
            pieces.append(jnp.zeros_like(data, shape=(len(run), *data.shape[1:])))
        else:
            pieces.append(lax.slice_in_dim(data, int(run[0]), int(run[-1]) + 1))
    return lax.concatenate(pieces, 0) if len(pieces) > 1 else pieces[0]


def choose(keep: jax.Array | np.ndarray, a: jax.Array, b: jax.Array) -> jax.Array:
    """Takes `a` where `keep` is true and `b` elsewhere. Shapes broadcast, but dtypes are not promoted."""
    shape = np.broadcast_shapes(keep.shape, a.shape, b.shape)
    return lax.select(jnp.broadcast_to(keep, shape), jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape))


def masked(data: jax.Array, keep: jax.Array | np.ndarray) -> jax.Array:
    """Puts zero where `keep` is false, even if the data there is NaN."""
    if isinstance(keep, np.ndarray) and keep.all():
        return data
    return choose(keep, data, jnp.zeros((), data.dtype))


def take_slots(data: jax.Array, slots: Index) -> jax.Array:
    """Computes out[k, p] = data[slots[k, p], p], and zero where that slot is dead."""
    slots = support.squeezed(slots)
    if support.is_uniform(slots):
        return _take_same_slots(data, slots.ravel())
    # Selects that change along the last axis are not vectorised, so only half as many of them pay.
    max_selects = tuning.MAX_SELECTS if slots.shape[-1] == 1 else tuning.MAX_SELECTS // 2
    if len(data) <= max_selects:
        return _take_by_selects(data, slots)
    return _take_by_gather(data, slots)


def _take_by_selects(data: jax.Array, slots: Index) -> jax.Array:
    taken = jnp.zeros((), data.dtype)
    for slot in range(len(data)):
        taken = choose(slots == slot, lax.slice_in_dim(data, slot, slot + 1), taken)
    return taken


def _take_by_gather(data: jax.Array, slots: Index) -> jax.Array:
    """Gathers whole blocks. A block spans the axes along which `slots` is constant."""
    varying = [axis + 1 for axis in support.varying_axes(slots)]
    front = list(range(1, len(varying) + 1))
    moved = jnp.moveaxis(data, varying, front)
    positions = moved.shape[1 : len(varying) + 1]
    block_shape = moved.shape[len(varying) + 1 :]
    position_count = math.prod(positions)

    wanted = slots.reshape(len(slots), *(slots.shape[axis] for axis in varying))
    block_numbers = np.maximum(wanted, 0) * position_count + np.arange(position_count).reshape(positions)
    blocks = moved.reshape(-1, *block_shape)
    taken = blocks.at[block_numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return masked(jnp.moveaxis(taken, front, varying), slots != DEAD)


def add_into_slots(data: jax.Array, slots: Index | jax.Array, width: int) -> jax.Array:
    """Computes out[slots[k, p], p] += data[k, p], starting from `width` slots of zeros."""
    # As in a gather, whole blocks move. A block spans the axes along which `slots` is constant.
    varying = [axis for axis in range(1, slots.ndim) if slots.shape[axis] > 1]
    front = list(range(1, len(varying) + 1))
    expanded = expand(data, slots.shape[1:], [axis - 1 for axis in varying])
    moved = jnp.moveaxis(expanded, varying, front)
    positions = moved.shape[1 : len(varying) + 1]
    block_shape = moved.shape[len(varying) + 1 :]
    position_count = math.prod(positions)

    # A dead slot gives a negative block number, which `segment_sum` drops.
    slot_starts = slots.reshape(len(slots), position_count) * position_count
    block_numbers = slot_starts + np.arange(position_count, dtype=slots.dtype)[None]
    blocks = moved.reshape(-1, *block_shape)
    total = jax.ops.segment_sum(blocks, block_numbers.ravel(), width * position_count)
    return jnp.moveaxis(total.reshape(width, *positions, *block_shape), front, varying)


def _sum_stored_axes(data: jax.Array, data_axes: tuple[int, ...]) -> jax.Array:
    """Sums over axes of `data` itself, which stay with size 1."""
    if not data_axes:
        return data
    # XLA copies the operand of a reduction first, so a few large slices are added one by one.
    axis = data_axes[0]
    is_one_outer_axis = len(data_axes) == 1 and axis < data.ndim - 1
    if is_one_outer_axis and data.shape[axis] <= tuning.MAX_ADDS and data.size >= tuning.LARGE_SUM:
        total = lax.index_in_dim(data, 0, axis)
        for position in range(1, data.shape[axis]):
            total = lax.add(total, lax.index_in_dim(data, position, axis))
        return total
    return jnp.sum(data, data_axes, keepdims=True)


def _sum_data(data: jax.Array, shape: Shape, axes: Sequence[int]) -> jax.Array:
    """Sums each slot over `axes` of a value of `shape`. An axis stored with size 1 only gives a factor."""
    stored_axes = tuple(axis + 1 for axis in axes if data.shape[axis + 1] > 1)
    copies = math.prod(shape[axis] for axis in axes if data.shape[axis + 1] == 1)
    total = _sum_stored_axes(data, stored_axes)
    return total if copies == 1 else total * copies


def sum_over(term: Term, shape: Shape, axes: Sequence[int]) -> list[Term]:
    """Returns the terms of the sum over `axes`, which stay with size 1.

    A slot that names one direction all along `axes` is steady, and simply adds up. Each other slot becomes
    several slots.
    """
    varying = [axis for axis in support.varying_axes(term.index) if axis in axes]
    constant = [axis for axis in axes if axis not in varying]
    data = _sum_data(term.data, shape, constant)
    if not varying:
        return [term.with_data(data)]

    is_steady = support.agrees_along(term.index, varying)
    steady_index = term.index[is_steady].max(axis=tuple(axis + 1 for axis in varying), keepdims=True)
    if support.has_repeats(steady_index):
        is_steady[:] = False

    terms = []
    if is_steady.any():
        steady_data = _take_same_slots(data, np.flatnonzero(is_steady))
        terms += tidy(_sum_data(steady_data, shape, varying), steady_index)
    if not is_steady.all():
        other_data = _take_same_slots(data, np.flatnonzero(~is_steady))
        terms += _sum_by_folding(Term(other_data, term.index[~is_steady]), shape, varying)
    return terms


def _sum_by_folding(term: Term, shape: Shape, axes: Sequence[int]) -> list[Term]:
    """Sums over axes along which the index changes, by moving them into the slot axis."""
    folded_index = support.fold(term.index, axes)
    has_repeats = support.has_repeats(folded_index)
    target = support.shrink(support.distinct(folded_index)) if has_repeats else folded_index
    if has_repeats and len(target) <= 2 * term.width:
        # The result is barely wider than the term, so the term moves to its slots and is summed there.
        return tidy(_sum_data(term.onto(target), shape, axes), target)

    expanded = term.expanded(shape, axes)
    moved = jnp.moveaxis(expanded, [axis + 1 for axis in axes], range(len(axes)))
    positions = [1 if axis in axes else size for axis, size in enumerate(term.data.shape[1:])]
    data = reshape(moved, (len(folded_index), *positions))
    if has_repeats:
        data = add_into_slots(data, support.locate(folded_index, target), len(target))
    return tidy(data, target)
