"""Cancels a `concatenate` or `stack` against the slices that undo it.

A `stack` first becomes a `concatenate`, and a `split` or `unstack` of one becomes slices. Only one case is
then left: a slice of a concatenation, which can read the parts that it needs directly.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import lax

from flaxlap._src.ir.graph import Node, Value

# A replacement is a function to trace in place of a node, together with its arguments.
Replacement = tuple[Callable[..., object], Sequence[Value]]


def _innermost_parts(joined: Node, producers: Mapping[Value, Node]) -> list[Value]:
    """Lists the parts of a concatenation in order, and opens those that are concatenations along its axis."""
    parts = []
    waiting = list(reversed(joined.operands))
    while waiting:
        part = waiting.pop()
        maker = producers.get(part)
        can_open = part.varies and part.size
        if maker and maker.name == "concatenate" and maker.params == joined.params and can_open:
            waiting += reversed(maker.operands)
        else:
            parts.append(part)
    return parts


def _slice_of_parts(node: Node, axis: int, parts: Sequence[Value]) -> Replacement | None:
    """Lets a slice read only the parts that it meets, if it lies within one or takes some of them whole."""
    starts = list(node.params["start_indices"])
    stops = list(node.params["limit_indices"])
    borders = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    met = [i for i in range(len(parts)) if borders[i] < stops[axis] and borders[i + 1] > starts[axis]]
    if not met or len(met) == len(parts):
        return None
    takes_whole_parts = starts[axis] in borders and stops[axis] in borders
    if len(met) > 1 and not takes_whole_parts:
        return None

    offset = borders[met[0]]
    starts[axis] -= offset
    stops[axis] -= offset

    def sliced(*arrays: jax.Array) -> jax.Array:
        return lax.slice(lax.concatenate(arrays, axis), starts, stops, node.params["strides"])

    return sliced, [parts[i] for i in met]


def _slice_of_concatenation(node: Node, joined: Node, producers: Mapping[Value, Node]) -> Replacement | None:
    axis = joined.params["dimension"]
    replacement = _slice_of_parts(node, axis, _innermost_parts(joined, producers))
    return replacement or _slice_of_parts(node, axis, joined.operands)


def _stack_as_concatenation(node: Node, axis: int) -> Replacement:
    def stacked(*arrays: jax.Array) -> jax.Array:
        return lax.concatenate([lax.expand_dims(array, [axis]) for array in arrays], axis)

    return stacked, node.operands


def _split_as_slices(node: Node, axis: int) -> Replacement:
    """Writes a `split` or an `unstack` as one slice for each result."""

    def pieces(whole: jax.Array) -> list[jax.Array]:
        if node.name == "unstack":
            return [lax.index_in_dim(whole, i, axis, keepdims=False) for i in range(len(node.results))]
        borders = [0, *itertools.accumulate(int(size) for size in node.params["sizes"])]
        bounds = itertools.pairwise(borders)
        return [lax.slice_in_dim(whole, start, stop, axis=axis) for start, stop in bounds]

    return pieces, [node.operands[0]]


def simplified(node: Node, producers: Mapping[Value, Node]) -> Replacement | None:
    """Returns what to trace in place of `node`, or None if the node should stay."""
    axis = node.params.get("axis", 0)
    if node.name == "stack":
        return _stack_as_concatenation(node, axis)
    joined = producers.get(node.operands[0])
    if not joined or joined.name != "concatenate":
        return None
    if node.name == "slice":
        return _slice_of_concatenation(node, joined, producers)
    if node.name in ("split", "unstack") and axis == joined.params["dimension"]:
        return _split_as_slices(node, axis)
    return None
