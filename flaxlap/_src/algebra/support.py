"""Arithmetic on the indices of terms. It runs in NumPy, at trace time.

An index has shape [K, *positions]. For each element of a value it names the K directions along which that
element may have a derivative, one in each slot. Those directions are the element's support.

An index has size 1 along each axis on which it is constant. `DEAD` marks an unused slot. No direction is
named twice for one element. An `axis` in this file is an axis of the value, so it is `axis + 1` of the index.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Index = np.ndarray
Shape = tuple[int, ...]

DEAD = -1
FIRST_ALIAS = 1 << 30  # Numbers from here on are aliases, which stand for directions found at run time.


def has_aliases(index: Index) -> bool:
    return bool(index.max(initial=DEAD) >= FIRST_ALIAS)


def varying_axes(index: Index) -> tuple[int, ...]:
    """Returns the axes of the value, not counting the slot axis, along which `index` changes."""
    return tuple(axis for axis, size in enumerate(index.shape[1:]) if size > 1)


def is_uniform(index: Index) -> bool:
    """Tells whether one list of directions serves all elements."""
    return index.size == len(index)


def is_consecutive(index: Index) -> bool:
    """Tells whether the slots of each element name directions n, n + 1, n + 2 and so on."""
    starts_live = (index[0] != DEAD).all()
    return bool(starts_live and (np.diff(index, axis=0) == 1).all())


def same(a: Index, b: Index) -> bool:
    if a is b:
        return True
    return a.shape == b.shape and bool((a == b).all())


def has_repeats(index: Index) -> bool:
    """Tells whether some element names a direction twice, which the index of a term must not do."""
    ordered = np.sort(index, axis=0)
    equals_previous = ordered[1:] == ordered[:-1]
    is_live = ordered[1:] != DEAD
    return bool((equals_previous & is_live).any())


def agrees_along(index: Index, axes: Iterable[int]) -> np.ndarray:
    """Tells, for each slot, whether its live entries are constant along the value's `axes`."""
    largest = index.max(axis=tuple(axis + 1 for axis in axes), keepdims=True)
    agrees = (index == largest) | (index == DEAD)
    return agrees.reshape(len(index), -1).all(axis=1)


def squeezed(index: Index) -> Index:
    """Gives the index size 1 along the axes on which it is constant. No entry changes."""
    for axis in varying_axes(index):
        first = index.take([0], axis=axis + 1)
        if (index == first).all():
            index = first
    return index


def shrink(index: Index) -> Index:
    """Gives the index size 1 along the axes on which its live entries are constant.

    A dead slot holds zero, so it may take the direction that its neighbours name. That is done only where no
    element would then name a direction twice.
    """
    for axis in varying_axes(index):
        largest = index.max(axis=axis + 1, keepdims=True)
        is_equal = index == largest
        if is_equal.all():
            index = largest
            continue
        only_dead_slots_differ = (is_equal | (index == DEAD)).all()
        if only_dead_slots_differ and not has_repeats(largest):
            index = largest
    return index


def live_slots(index: Index) -> np.ndarray:
    """Returns the numbers of the slots that at least one element uses."""
    is_live = (index != DEAD).reshape(len(index), -1)
    return np.flatnonzero(is_live.any(axis=1))


def _first_mentions(index: Index) -> Index:
    """Names each element's directions once, in the slots in which they come first."""
    order = np.argsort(index, axis=0, kind="stable")
    ordered = np.take_along_axis(index, order, 0)
    is_repeat = ordered[1:] == ordered[:-1]
    ordered[1:][is_repeat] = DEAD
    kept = np.empty_like(ordered)
    np.put_along_axis(kept, order, ordered, 0)
    return kept[live_slots(kept)]


def _sorted_without_repeats(index: Index) -> Index:
    """Names each element's directions once, in ascending order and ahead of its dead slots."""
    sorts_last = np.iinfo(index.dtype).max
    ordered = np.sort(np.where(index == DEAD, sorts_last, index), axis=0)
    is_repeat = ordered[1:] == ordered[:-1]
    ordered[1:][is_repeat] = sorts_last
    ordered.sort(axis=0)
    ordered = np.where(ordered == sorts_last, DEAD, ordered)
    return ordered[live_slots(ordered)]


def distinct(index: Index) -> Index:
    """Names each element's directions once, in as few slots as possible."""
    ordered = _sorted_without_repeats(index)
    if len(varying_axes(index)) <= 1:
        return ordered

    # In an array of pairs (i, j), some slots follow i and others follow j. A sum over one of the two axes
    # treats those kinds differently, and sorting mixes them. So slots stay whole if that is as narrow.
    kept = _first_mentions(index)
    if len(kept) != len(ordered):
        return ordered
    if len(kept) == 0:
        return kept
    slot_totals = kept.reshape(len(kept), -1).sum(1)
    return kept[np.argsort(slot_totals, kind="stable")]


def fold(index: Index, axes: Sequence[int]) -> Index:
    """Moves `axes` into the slot axis, ahead of the old slots. Directions may then repeat."""
    moved = np.moveaxis(index, [axis + 1 for axis in axes], range(len(axes)))
    positions = [1 if axis in axes else size for axis, size in enumerate(index.shape[1:])]
    return moved.reshape(-1, *positions)


def union_along(index: Index, axes: Iterable[int]) -> Index:
    """Returns an index that covers `index` and is constant along `axes`."""
    constant_axes = set(axes)
    folded_axes = [axis for axis in varying_axes(index) if axis in constant_axes]
    if not folded_axes:
        return index
    return shrink(distinct(fold(index, folded_axes)))


def stacked_shape(indices: Sequence[Index]) -> Shape:
    """Returns the shape of `stack_slots(indices)` without building that array."""
    width = sum(len(index) for index in indices)
    positions = np.broadcast_shapes(*(index.shape[1:] for index in indices))
    return (width, *positions)


def stack_slots(indices: Sequence[Index]) -> Index:
    """Joins the slots of several indices, one after another. Directions may then repeat."""
    positions = stacked_shape(indices)[1:]
    return np.concatenate([np.broadcast_to(index, (len(index), *positions)) for index in indices])


def locate(wanted: Index, index: Index) -> Index:
    """Finds, for each entry of `wanted`, the slot of `index` that names the same direction there.

    The result is `DEAD` where there is no such slot, and where `wanted` is dead.
    """
    # Each position gets a range of keys to itself, so that one sorted search serves all positions.
    keys_per_position = int(max(wanted.max(), index.max())) + 2
    position_count = math.prod(index.shape[1:])
    offsets = keys_per_position * np.arange(position_count, dtype=np.int64).reshape(index.shape[1:])
    keys = (index + offsets).ravel()
    queries = wanted + offsets

    order = np.argsort(keys, kind="stable")
    ranks = np.minimum(np.searchsorted(keys[order], queries), keys.size - 1)
    nearest = order[ranks]
    is_found = (keys[nearest] == queries) & (wanted != DEAD)
    return np.where(is_found, nearest // position_count, DEAD)


def _with_missing_directions(base: Index, index: Index) -> Index:
    """Appends slots to `base` for the directions of `index` that it lacks."""
    missing = np.where(locate(index, base) == DEAD, index, DEAD)
    slots = live_slots(missing)
    if len(slots) == 0:
        return base
    return stack_slots([base, missing[slots]])


def union(indices: Sequence[Index]) -> Index:
    """Returns an index that covers all of `indices`. Slots stay in place unless packing saves many."""
    # Equally wide indices join in the order of their directions, which keeps neighbouring blocks consecutive.
    indices = sorted(indices, key=lambda index: index.flat[0])
    widest = max(indices, key=len)
    if all(same(index, widest) for index in indices):
        return widest

    # A uniform index that names every direction in use is the simplest answer, if it is no wider.
    named = np.unique(np.concatenate([index.ravel() for index in indices]))
    uniform = named[named != DEAD].reshape(-1, *[1] * (widest.ndim - 1))
    if len(uniform) <= len(widest):
        return widest if is_uniform(widest) else uniform

    merged = widest
    for index in indices:
        if index is not widest:
            merged = _with_missing_directions(merged, index)
    if merged is not widest:
        packed = distinct(merged)
        saves_over_a_quarter = 4 * len(packed) < 3 * len(merged)
        if saves_over_a_quarter:
            merged = packed
    return uniform if len(uniform) <= len(merged) else shrink(merged)


def _ends_of_runs(old: Shape, new: Shape, old_start: int, new_start: int) -> tuple[int, int]:
    """Returns where the next pair of runs of `reshape_groups` ends, among the old and the new axes."""
    # An axis of size 1 is a run by itself, and is paired with an empty one.
    if old_start < len(old) and old[old_start] == 1:
        return old_start + 1, new_start
    if new_start < len(new) and new[new_start] == 1:
        return old_start, new_start + 1

    old_size = old[old_start]
    new_size = new[new_start]
    old_end = old_start + 1
    new_end = new_start + 1
    while old_size != new_size:
        if old_size < new_size:
            old_size *= old[old_end]
            old_end += 1
        else:
            new_size *= new[new_end]
            new_end += 1
    return old_end, new_end


def reshape_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pairs the shortest runs of old and new axes that hold the same elements."""
    runs = []
    old_start = 0
    new_start = 0
    while old_start < len(old) or new_start < len(new):
        old_end, new_end = _ends_of_runs(old, new, old_start, new_start)
        runs.append((range(old_start, old_end), range(new_start, new_end)))
        old_start = old_end
        new_start = new_end
    return runs


def plan_reshape(stored: Shape, old: Shape, new: Shape) -> tuple[Shape, Shape]:
    """Plans a reshape from `old` to `new`, for an array of shape `stored` that broadcasts against `old`.

    Returns the shape to broadcast the array to, and the shape to give it then. A run of axes keeps size 1 if
    the array is constant along all of it.
    """
    before: list[int] = []
    after: list[int] = []
    for old_axes, new_axes in reshape_groups(old, new):
        is_constant = all(stored[axis] == 1 for axis in old_axes)
        before += [1 if is_constant else old[axis] for axis in old_axes]
        after += [1 if is_constant else new[axis] for axis in new_axes]
    return tuple(before), tuple(after)
