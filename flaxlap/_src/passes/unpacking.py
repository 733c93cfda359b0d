"""Cancels a `concatenate` or `stack` against the slices that undo it."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import lax

from flaxlap._src.ir.graph import Node, Value

# A function to trace in place of a node, and its arguments.
Replacement = tuple[Callable[..., object], Sequence[Value]]


def _parts(joined: Node, producers: Mapping[Value, Node]) -> list[Value]:
    """Also those of a `concatenate` within it."""
    parts, waiting = [], [*reversed(joined.operands)]
    while waiting:
        inner = producers.get(x := waiting.pop())
        if inner and inner.name == "concatenate" and inner.params == joined.params and x.varies and x.size:
            waiting += reversed(inner.operands)
        else:
            parts.append(x)
    return parts


def _slice_of_parts(node: Node, axis: int, parts: Sequence[Value]) -> Replacement | None:
    """If the slice lies within one part, or takes some whole parts."""
    starts, stops = (list(node.params[name]) for name in ("start_indices", "limit_indices"))
    edges = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    met = [i for i in range(len(parts)) if edges[i] < stops[axis] and edges[i + 1] > starts[axis]]
    if len(met) in (0, len(parts)) or (len(met) > 1 and not {starts[axis], stops[axis]} <= {*edges}):
        return None
    starts[axis], stops[axis] = starts[axis] - edges[met[0]], stops[axis] - edges[met[0]]
    pick = lambda *xs: lax.slice(lax.concatenate(xs, axis), starts, stops, node.params["strides"])
    return pick, [parts[i] for i in met]


def simplified(node: Node, producers: Mapping[Value, Node]) -> Replacement | None:
    x, axis = node.operands[0], node.params.get("axis", 0)
    if node.name == "stack":
        return lambda *xs: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis), node.operands
    joined = producers.get(x)
    if not joined or joined.name != "concatenate":
        return None
    if node.name == "slice":
        axis, levels = joined.params["dimension"], (_parts(joined, producers), joined.operands)
        return next(filter(None, (_slice_of_parts(node, axis, parts) for parts in levels)), None)
    if node.name not in ("split", "unstack") or axis != joined.params["dimension"]:
        return None

    def pieces(whole: jax.Array) -> list[jax.Array]:
        if node.name == "unstack":
            return [lax.index_in_dim(whole, i, axis, keepdims=False) for i in range(len(node.results))]
        edges = [0, *itertools.accumulate(map(int, node.params["sizes"]))]
        return [lax.slice_in_dim(whole, a, b, axis=axis) for a, b in itertools.pairwise(edges)]

    return pieces, [x]
