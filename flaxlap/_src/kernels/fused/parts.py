"""Cuts the graph of a function that treats many points alike down to the graph of one point.

A network that is applied to each particle has arrays of [particles, features]. The kernel takes each particle
as a sample of its own, which is called a part, so that its program does not grow with their number.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.kernels.fused.primitives import Elementwise
from flaxlap._src.kernels.fused.rows import SampleLayout, Untranslatable

_COPIES = ("convert_element_type", "copy", "optimization_barrier", "stop_gradient")
_REDUCTIONS = ("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum")
_MIXED = "a step that combines the points"


class _PartAxis(NamedTuple):
    """Says where the parts lie in an array. A reshape may have merged them with other axes."""

    axis: int
    step: int = 1  # The distance along that axis from one part to the next.


def _before_reshape(place: _PartAxis, count: int, after: Shape, before: Shape) -> _PartAxis:
    flat_step = place.step * math.prod(after[place.axis + 1 :])
    for axis, size in enumerate(before):
        step, remainder = divmod(flat_step, math.prod(before[axis + 1 :]))
        if step and not remainder and size % (step * count) == 0:
            return _PartAxis(axis, step)
    raise Untranslatable(_MIXED)


def _axes_of_factors(dot: Node, axis: int) -> Sequence[int | None]:
    """Returns the axis of each factor that becomes this axis of the product."""
    contracted, batch = dot.params["dimension_numbers"]
    sources: list[Sequence[int | None]] = list(zip(*batch))
    for side, factor in enumerate(dot.operands):
        for own in range(factor.ndim):
            if own not in (*contracted[side], *batch[side]):
                sources.append((None, own) if side else (own, None))
    return sources[axis]


def _operand_axes(node: Node, axis: int) -> Sequence[int | None]:
    """Returns the axis of each operand that runs along this axis of the results, or None if it has none."""
    name = node.name
    operands = node.operands
    params = node.params
    size = node.results[0].shape[axis]
    if Elementwise.has(name) or (name in _COPIES and len(operands) == 1):
        return [axis if x.ndim and x.shape[axis] == size else None for x in operands]
    if name in ("concatenate", "slice", "split") and all(x.shape[axis] == size for x in operands):
        return [axis] * len(operands)
    if name == "stack" and axis != params["axis"]:
        return [axis - (axis > params["axis"])] * len(operands)
    if name == "unstack":
        return [axis + (axis >= params["axis"])]
    if name == "transpose":
        return [params["permutation"][axis]]
    if name in _REDUCTIONS:
        kept_axes = [own for own in range(operands[0].ndim) if own not in params["axes"]]
        return [kept_axes[axis]]
    if name == "dot_general":
        return _axes_of_factors(node, axis)
    if name == "broadcast_in_dim":
        for own, target in enumerate(params["broadcast_dimensions"]):
            if target == axis and operands[0].shape[own] == size:
                return [own]
        return [None]
    raise Untranslatable(_MIXED)


def _operand_places(node: Node, place: _PartAxis | None, count: int) -> Sequence[_PartAxis | None]:
    """Returns where the parts lie in a node's operands, from where they lie in its results."""
    if place is None:
        return [None] * len(node.operands)
    if node.name == "squeeze" or (node.name == "reshape" and not node.params["dimensions"]):
        return [_before_reshape(place, count, node.results[0].shape, node.operands[0].shape)]
    axes = _operand_axes(node, place.axis)
    return [None if axis is None else _PartAxis(axis, place.step) for axis in axes]


def _find_parts(graph: Graph, count: int) -> dict[Value, _PartAxis | None]:
    """Follows the parts back from the results. A value that is needed in two ways combines them."""
    places: dict[Value, _PartAxis | None] = {}

    def require(x: Value, place: _PartAxis | None) -> None:
        if places.setdefault(x, place) != place:
            raise Untranslatable(_MIXED)

    for x in graph.outputs:
        if x.ndim < 2 or x.shape[-2] != count:
            raise Untranslatable("a result that all points share")
        require(x, _PartAxis(x.ndim - 2))
    for node in reversed(graph.nodes):
        place = next(places[x] for x in node.results if x in places)
        for x in node.results:
            require(x, place)
        for x, operand_place in zip(node.operands, _operand_places(node, place, count), strict=True):
            require(x, operand_place)
    return places


def _with_parts(layout: SampleLayout, place: _PartAxis | None, count: int) -> SampleLayout:
    if place is None:
        if layout.batched:
            raise Untranslatable("work that the kernel would repeat for each point")
        return layout
    if layout.shape[place.axis] != count:
        raise Untranslatable("an operand in which the points share an axis with something else")
    return layout._replace(part_axis=place.axis)


def of_one_part(
    graph: Graph, operands: Sequence[SampleLayout], results: Sequence[SampleLayout], count: int
) -> tuple[Graph, list[SampleLayout], list[SampleLayout]]:
    """Returns the graph of one part, and the layouts with their axes of parts.

    Each result must have its `count` parts along the axis before the last. The graph can be translated, but
    not evaluated, since its nodes' functions are still those of all parts.
    """
    places = _find_parts(graph, count)
    values = {}
    for x, place in places.items():
        values[x] = x
        if place is not None:
            shape = list(x.shape)
            shape[place.axis] //= count
            values[x] = Value(x.aval.update(shape=tuple(shape)))

    nodes = []
    for node in graph.nodes:
        own_operands = tuple(values[x] for x in node.operands)
        own_results = tuple(values[x] for x in node.results)
        params = dict(node.params)
        if node.name == "broadcast_in_dim":
            params["shape"] = own_results[0].shape
        if node.name == "slice":
            params["limit_indices"] = tuple(map(min, params["limit_indices"], own_operands[0].shape))
        nodes.append(dataclasses.replace(node, operands=own_operands, results=own_results, params=params))
    inputs = tuple(values[x] for x in graph.inputs)
    outputs = tuple(values[x] for x in graph.outputs)
    return (
        Graph(inputs, graph.constants, tuple(nodes), outputs, outputs),
        [_with_parts(layout, places[x], count) for x, layout in zip(graph.inputs, operands)],
        [_with_parts(layout, places[x], count) for x, layout in zip(graph.outputs, results)],
    )
