"""Index arithmetic at trace time, in NumPy.

An index has shape [K, *positions] and names, for each element, the K inputs that it may depend on.
It has size 1 along each axis on which it is constant. DEAD marks an unused slot. No input is named
twice for one element.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Index = np.ndarray
Shape = tuple[int, ...]

DEAD = -1
FIRST_ALIAS = 1 << 30  # see aliases.py


def has_aliases(index: Index) -> bool:
    return bool(index.max(initial=DEAD) >= FIRST_ALIAS)


def varying_axes(index: Index) -> tuple[int, ...]:
    """The axes of the value, not counting the slot axis, along which `index` changes."""
    return tuple(axis for axis, size in enumerate(index.shape[1:]) if size > 1)


def is_uniform(index: Index) -> bool:
    return index.size == len(index)


def is_consecutive(index: Index) -> bool:
    return bool((index[0] != DEAD).all() and (np.diff(index, axis=0) == 1).all())


def same(a: Index, b: Index) -> bool:
    return a is b or (a.shape == b.shape and bool((a == b).all()))


def has_repeats(index: Index) -> bool:
    ordered = np.sort(index, axis=0)
    return bool(((ordered[1:] == ordered[:-1]) & (ordered[1:] != DEAD)).any())


def agrees_along(index: Index, axes: Iterable[int]) -> np.ndarray:
    """For each slot, whether its live entries are constant along the value's `axes`."""
    top = index.max(axis=tuple(axis + 1 for axis in axes), keepdims=True)
    return ((index == top) | (index == DEAD)).reshape(len(index), -1).all(axis=1)


def squeezed(index: Index) -> Index:
    """With size 1 along the axes on which it is constant."""
    for axis in varying_axes(index):
        first = index.take([0], axis=axis + 1)
        index = first if (index == first).all() else index
    return index


def shrink(index: Index) -> Index:
    """Collapses constant axes. A dead slot holds zero, so it may take its neighbours' name."""
    for axis in varying_axes(index):
        top = index.max(axis=axis + 1, keepdims=True)
        equal = index == top
        if equal.all() or ((equal | (index == DEAD)).all() and not has_repeats(top)):
            index = top
    return index


def live_slots(index: Index) -> np.ndarray:
    return np.flatnonzero((index != DEAD).reshape(len(index), -1).any(axis=1))


def _first_mentions(index: Index) -> Index:
    """Each element's inputs once, in the slots in which they come first."""
    order = np.argsort(index, axis=0, kind="stable")
    ordered = np.take_along_axis(index, order, 0)
    ordered[1:][ordered[1:] == ordered[:-1]] = DEAD
    kept = np.empty_like(ordered)
    np.put_along_axis(kept, order, ordered, 0)
    return kept[live_slots(kept)]


def distinct(index: Index) -> Index:
    """Each element's inputs once, in as few slots as possible."""
    last = np.iinfo(index.dtype).max
    ordered = np.sort(np.where(index == DEAD, last, index), axis=0)
    ordered[1:][ordered[1:] == ordered[:-1]] = last
    ordered.sort(axis=0)
    ordered = np.where(ordered == last, DEAD, ordered)
    ordered = ordered[live_slots(ordered)]
    # Sorting mixes a pair's slots for its row with those for its column, which a sum treats differently.
    if len(varying_axes(index)) > 1 and len(kept := _first_mentions(index)) == len(ordered):
        return kept[np.argsort(kept.reshape(len(kept), -1).sum(1), kind="stable")] if len(kept) else kept
    return ordered


def fold(index: Index, axes: Sequence[int]) -> Index:
    """Moves `axes` into the slot axis, ahead of the old slots. Inputs may then repeat."""
    moved = np.moveaxis(index, [axis + 1 for axis in axes], range(len(axes)))
    kept = [1 if axis in axes else size for axis, size in enumerate(index.shape[1:])]
    return moved.reshape(-1, *kept)


def union_along(index: Index, axes: Iterable[int]) -> Index:
    """An index that covers `index` and is constant along `axes`."""
    folded = [axis for axis in varying_axes(index) if axis in set(axes)]
    return shrink(distinct(fold(index, folded))) if folded else index


def stacked_shape(indices: Sequence[Index]) -> Shape:
    return sum(map(len, indices)), *np.broadcast_shapes(*(index.shape[1:] for index in indices))


def stack_slots(indices: Sequence[Index]) -> Index:
    shape = stacked_shape(indices)[1:]
    return np.concatenate([np.broadcast_to(index, (len(index), *shape)) for index in indices])


def locate(wanted: Index, index: Index) -> Index:
    """For each entry of `wanted`, the slot of `index` that names the same input there, or DEAD."""
    span = int(max(wanted.max(), index.max())) + 2
    offsets = span * np.arange(math.prod(index.shape[1:]), dtype=np.int64).reshape(index.shape[1:])
    keys = (index + offsets).ravel()
    order = np.argsort(keys, kind="stable")
    queries = wanted + offsets
    found = order[np.minimum(np.searchsorted(keys[order], queries), keys.size - 1)]
    return np.where((keys[found] == queries) & (wanted != DEAD), found // offsets.size, DEAD)


def union(indices: Sequence[Index]) -> Index:
    """An index that covers all of `indices`. Slots stay in place unless packing saves many."""
    # Equally wide ones join in the order of their inputs, which keeps neighbouring blocks consecutive.
    indices = sorted(indices, key=lambda index: index.flat[0])
    widest = max(indices, key=len)
    if all(same(index, widest) for index in indices):
        return widest
    everything = np.unique(np.concatenate([index.ravel() for index in indices]))
    everything = everything[everything != DEAD].reshape(-1, *[1] * (widest.ndim - 1))
    if len(everything) <= len(widest):
        return widest if is_uniform(widest) else everything
    merged = widest
    for index in indices:
        if index is not widest:
            new = np.where(locate(index, merged) == DEAD, index, DEAD)
            if len(slots := live_slots(new)):
                merged = stack_slots([merged, new[slots]])
    if merged is not widest and 4 * len(packed := distinct(merged)) < 3 * len(merged):
        merged = packed
    return everything if len(everything) <= len(merged) else shrink(merged)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """Pairs the shortest runs of old and new axes that hold the same elements."""
    groups = []
    i = j = 0
    while i < len(old) or j < len(new):
        start = i, j
        if i < len(old) and old[i] == 1:
            i += 1
        elif j < len(new) and new[j] == 1:
            j += 1
        else:
            left, right, i, j = old[i], new[j], i + 1, j + 1
            while left != right:
                if left < right:
                    left, i = left * old[i], i + 1
                else:
                    right, j = right * new[j], j + 1
        groups.append((range(start[0], i), range(start[1], j)))
    return groups


def plan_reshape(stored: Shape, old: Shape, new: Shape) -> tuple[Shape, Shape]:
    """The shapes to broadcast and then reshape to, for an array stored with size-1 axes."""
    before: list[int] = []
    after: list[int] = []
    for source, target in reshape_groups(old, new):
        constant = all(stored[axis] == 1 for axis in source)
        before += [1 if constant else old[axis] for axis in source]
        after += [1 if constant else new[axis] for axis in target]
    return tuple(before), tuple(after)
