"""Finds where an operation puts the elements of its operands, for one sample of a batch.

A field that is called under `vmap` has batch axes. The analysis works on one sample, and so stores its arrays
with size 1 along those axes. It follows only operations that treat each position along them alike.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import programs, trees
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.passes import axes as independent_axes

# This gives an array's axis for each `vmap` around the field, or None if the array is the same all along it.
BatchAxes = tuple[int | None, ...]
# This gives the batch axes of each of a node's operands, and then those of each of its results.
Placement = Sequence[BatchAxes]

# Positions pass through some of JAX's operations as floats, and float32 holds whole numbers up to this one.
_LARGEST_POSITION = 1 << 24


def sample_shape(shape: Shape, axes: BatchAxes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def numbered(shape: Shape, start: int = 0) -> np.ndarray:
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def one_sample(array: np.ndarray, axes: BatchAxes) -> np.ndarray | None:
    """Returns the first sample of `array`, or None unless all samples are equal."""
    first = array[tuple(slice(size) for size in sample_shape(array.shape, axes))]
    return first if first.size == array.size or (array == first).all() else None


def _ties(node: Node) -> list[independent_axes.Tie]:
    if node.name != "reshape" or node.params["dimensions"] is not None:
        return independent_axes.ties_of(node.source.equation)
    # An axis stays if it keeps its size and the number of elements before it.
    old, new = node.operands[0].shape, node.results[0].shape
    ties: list[independent_axes.Tie] = []
    for old_axis, size in enumerate(old):
        for new_axis in range(len(new)):
            if new[new_axis] == size and math.prod(new[:new_axis]) == math.prod(old[:old_axis]):
                ties.append((old_axis, new_axis))
    return ties


def place(node: Node, position: int, axes: BatchAxes) -> Placement | None:
    """Finds the batch axes of all of a node's arrays from those of one, or returns None if it mixes samples.

    `position` counts the operands, and then the results.
    """
    arrays = [*node.operands, *node.results]
    ties = _ties(node) if any(axis is not None for axis in axes) else []
    by_level = []
    for axis in axes:
        found = [tie for tie in ties if axis is not None and tie[position] == axis]
        is_new_axis = node.name == "broadcast_in_dim" and position == 1
        if not found and axis is not None and not is_new_axis:
            return None
        tie = found[0] if found else trees.replaced([None] * len(arrays), [position], [axis])
        # An operand of size 1 along the axis is broadcast, and so is the same for all samples.
        by_level.append([None if own is None or x.shape[own] == 1 else own for x, own in zip(arrays, tie)])
    return [tuple(level[index] for level in by_level) for index in range(len(arrays))]


def _broadcast(node: Node, shape: Shape, x: np.ndarray) -> list[np.ndarray]:
    dimensions = node.params["broadcast_dimensions"]
    lined_up = trees.replaced([1] * len(shape), dimensions, x.shape)
    return [np.broadcast_to(x.transpose(np.argsort(dimensions)).reshape(lined_up), shape)]


def _reshape(node: Node, shape: Shape, x: np.ndarray) -> list[np.ndarray]:
    order = node.params["dimensions"] if node.name == "reshape" else None
    return [(x if order is None else x.transpose(order)).reshape(shape)]


def _slice(node: Node, shape: Shape, x: np.ndarray) -> list[np.ndarray]:
    strides = node.params["strides"] or [1] * x.ndim
    return [x[tuple(map(slice, node.params["start_indices"], node.params["limit_indices"], strides))]]


def _pad(node: Node, shape: Shape, x: np.ndarray, filler: np.ndarray) -> list[np.ndarray]:
    for axis, (before, _, between) in enumerate(node.params["padding_config"]):
        old_positions, is_between = np.divmod(np.arange(shape[axis]) - before, between + 1)
        is_filled = (is_between != 0) | (old_positions < 0) | (old_positions >= x.shape[axis])
        fillers = np.broadcast_to(filler, trees.replaced(x.shape, [axis], [1]))
        x = np.concatenate([x, fillers], axis).take(np.where(is_filled, -1, old_positions), axis)
    return [x]


def _joined(join: Callable[..., np.ndarray], name: str) -> Callable[..., list[np.ndarray]]:
    return lambda node, shape, *parts: [join(parts, node.params[name])]


def _split(node: Node, shape: Shape, x: np.ndarray) -> list[np.ndarray]:
    return np.split(x, np.cumsum(node.params["sizes"])[:-1], node.params["axis"])


# These get the node, the sample shape of its first result, and its operands. NumPy runs them at once, where
# JAX would compile each.
_IN_NUMPY: dict[str, Callable[..., list[np.ndarray]]] = {
    **dict.fromkeys(["copy", "pvary", "reshape", "squeeze", "stage"], _reshape),
    "broadcast_in_dim": _broadcast,
    "concatenate": _joined(np.concatenate, "dimension"),
    "pad": _pad,
    "rev": lambda node, shape, x: [np.flip(x, node.params["dimensions"])],
    "slice": _slice,
    "split": _split,
    "stack": _joined(np.stack, "axis"),
    "transpose": lambda node, shape, x: [x.transpose(node.params["permutation"])],
    "unstack": lambda node, shape, x: list(np.moveaxis(x, node.params["axis"], 0)),
}
# These move the given operands to places that their other operands choose.
_BY_POSITIONS = {"dynamic_slice": [0], "dynamic_update_slice": [0, 1], "gather": [0], "scatter": [0, 2]}


def moved_operands(node: Node) -> list[int]:
    """Returns the operands whose elements the node copies into its results, or none if it computes."""
    if node.name in _IN_NUMPY:
        return list(range(len(node.operands)))
    if node.name == "select_n":
        return list(range(1, len(node.operands)))
    # A gather's filler must not pass for an element of its operand.
    filler = node.params.get("fill_value")
    if filler and not np.isnan(filler):
        return []
    return _BY_POSITIONS.get(node.name, [])


def _of_moved_operands(node: Node, moved: Sequence[int], *arrays: jax.Array) -> Sequence[jax.Array]:
    """Runs the node on `arrays` in place of the operands `moved`. All its other operands are constant."""
    others: list[Any] = [
        None if i in moved or not x.constant else x.constant() for i, x in enumerate(node.operands)
    ]
    return node.apply(*trees.replaced(others, moved, arrays))


def _can_run_on_positions(node: Node, moved: Sequence[int], count: int) -> bool:
    others_are_known = all(x.constant for i, x in enumerate(node.operands) if i not in moved)
    dtype = node.results[0].dtype
    holds_positions = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32
    return others_are_known and holds_positions and count < _LARGEST_POSITION


def _as_floats(positions: np.ndarray, like: Value) -> np.ndarray:
    """Counts from 1, so that an element that JAX fills with zero is told from the first one."""
    return np.broadcast_to(positions + 1, like.shape).astype(like.dtype)


def _as_positions(floats: np.ndarray, axes: BatchAxes) -> np.ndarray | None:
    sample = one_sample(floats.real, axes)
    return None if sample is None or not np.isfinite(sample).all() else sample.astype(int) - 1


def sources(node: Node, placement: Placement, choice: np.ndarray | None) -> list[np.ndarray] | None:
    """Returns for each element of each result the element that it copies, or None if that is not known.

    The elements of the moved operands are numbered one after another. `choice` has one sample of the first
    operand of a `select_n`.
    """
    moved = moved_operands(node)
    result_axes = placement[len(node.operands)]
    shape = sample_shape(node.results[0].shape, result_axes)
    positions = []
    count = 0
    for operand in moved:
        positions.append(numbered(sample_shape(node.operands[operand].shape, placement[operand]), count))
        count += positions[-1].size

    if node.name in _IN_NUMPY:
        return [np.asarray(result) for result in _IN_NUMPY[node.name](node, shape, *positions)]
    if node.name == "select_n":
        return None if choice is None else [np.asarray(np.choose(choice.astype(int), positions))]
    if not _can_run_on_positions(node, moved, count):
        return None
    arrays = [_as_floats(own, node.operands[operand]) for own, operand in zip(positions, moved)]
    (floats,) = programs.on_host(functools.partial(_of_moved_operands, node, moved), *arrays)
    found = _as_positions(floats, result_axes)
    return None if found is None or (found < 0).any() else [found]


def targets_of_updates(node: Node, placement: Placement) -> np.ndarray | None:
    """Returns the element of a `scatter-add`'s result that each update goes to, or -1 if it is dropped."""
    operand, _, updates = node.operands
    positions = numbered(sample_shape(operand.shape, placement[3]))
    if not _can_run_on_positions(node, [0, 2], positions.size):
        return None

    def pulled_back(floats: jax.Array) -> Sequence[jax.Array]:
        add_to_zeros = functools.partial(_of_moved_operands, node, [0, 2], jnp.zeros_like(floats))
        _, pull_back = jax.vjp(add_to_zeros, jnp.zeros(updates.shape, updates.dtype))
        return pull_back([floats])

    (floats,) = programs.on_host(pulled_back, _as_floats(positions, operand))
    return _as_positions(floats, placement[2])


def with_batch_first(x: jax.Array, axes: BatchAxes) -> jax.Array:
    present = [axis for axis in axes if axis is not None]
    return jnp.moveaxis(x, present, range(len(present)))
