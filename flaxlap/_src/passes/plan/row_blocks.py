"""Joins the products of one array's blocks of rows, such as the orbitals of each spin, into one product.

A matrix product on a GPU cannot read some rows of a Jacobian where they lie, so XLA would copy each block
first. A batched product with a matrix for each row reads the whole Jacobian in place.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.plan.dense import DenseLayer
from flaxlap._src.passes.plan.products import Linear


class RowBlock(NamedTuple):
    """The rows from `start` to `stop`, and the layer that multiplies them by a constant matrix."""

    start: int
    stop: int
    cut: Node  # The slice or split that gives the rows.
    layer: Node  # A `Linear` group, or a `DenseLayer` that ends with its activation.
    product: Node  # The `Linear` group of that layer.
    matrix: Value


@dataclasses.dataclass(frozen=True, eq=False)
class RowBlocks(Form):
    """Computes a layer for each block of rows of `x`. The blocks are in order, and make up all of it."""

    x: Value
    axis: int
    blocks: tuple[RowBlock, ...]


def _rows_of(cut: Node, rows: Value) -> tuple[int, int, int] | None:
    """Returns the axis, the start and the stop of `rows`, if it is one range along one axis of its source."""
    (source,) = cut.operands
    axes = [axis for axis in range(rows.ndim) if rows.shape[axis] != source.shape[axis]]
    if len(axes) != 1 or axes[0] == rows.ndim - 1:
        return None
    (axis,) = axes
    if cut.name == "split":
        earlier_pieces = cut.results[: cut.results.index(rows)]
        start = sum(piece.shape[axis] for piece in earlier_pieces)
    elif set(cut.params["strides"] or [1]) == {1}:
        start = cut.params["start_indices"][axis]
    else:
        return None
    return axis, start, start + rows.shape[axis]


def _as_block(graph: Graph, layer: Node) -> tuple[int, RowBlock] | None:
    """Reads the node as rows @ matrix for some rows of a larger array, and also returns their axis."""
    product = layer.op.linear if isinstance(layer.op, DenseLayer) and not layer.op.sum else layer
    form = product.op
    if not isinstance(form, Linear) or form.dot.params["out_sharding"] is not None:
        return None
    rows, matrix = form.dot.operands
    last_by_first = (((rows.ndim - 1,), (0,)), ((), ()))
    if rows is not form.x or matrix.ndim != 2 or form.dot.params["dimension_numbers"] != last_by_first:
        return None
    # The layers will run at one time, so none may read anything that another could have made.
    if any(x.depends and x is not rows for x in layer.operands):
        return None
    cut = graph.made_by(rows, "slice", "split")
    found = _rows_of(cut, rows) if cut and cut.restart is layer.restart else None
    if not cut or not found:
        return None
    axis, start, stop = found
    return axis, RowBlock(start, stop, cut, layer, product, matrix)


def _make_up_whole(blocks: Sequence[RowBlock], length: int) -> bool:
    starts = [block.start for block in blocks]
    stops = [block.stop for block in blocks]
    return [*starts, length] == [0, *stops]


def _find_forms(graph: Graph) -> list[RowBlocks]:
    """Finds the sets of layers that cut up one array, and whose products differ only in their matrices."""
    alike = collections.defaultdict(list)
    for node in graph.active:
        found = _as_block(graph, node)
        if found:
            axis, block = found
            assert isinstance(block.product.op, Linear)
            precision = block.product.op.dot.params["precision"]
            alike[block.cut.operands[0], axis, block.matrix.shape, precision, node.restart].append(block)

    forms = []
    for (x, axis, *_), blocks in alike.items():
        # There may be several layers for each block, as for real and imaginary parts. They pair up in order.
        sets: list[dict[int, RowBlock]] = []
        for block in blocks:
            if all(block.start in chosen for chosen in sets):
                sets.append({})
            next(chosen for chosen in sets if block.start not in chosen)[block.start] = block
        for chosen in sets:
            in_order = tuple(chosen[start] for start in sorted(chosen))
            if _make_up_whole(in_order, x.shape[axis]):
                forms.append(RowBlocks(x, axis, in_order))
    return forms


def _group(form: RowBlocks) -> Node:
    cuts = dict.fromkeys(block.cut for block in form.blocks)
    layers = [block.layer for block in form.blocks]
    constants = [x for layer in layers for x in layer.operands if not x.depends]
    operands = (form.x, *dict.fromkeys(constants))
    results = tuple(layer.results[0] for layer in layers)
    body = Graph(operands, {}, (*cuts, *layers), results, results)
    first = layers[0]
    return Node(
        form, operands, (form.x,), results, first.source, body.values, body=body, restart=first.restart
    )


def _with_group(graph: Graph, form: RowBlocks) -> Graph:
    """Puts the group in the place of its last layer. What reads the earlier layers moves behind it."""
    group = _group(form)
    layers_left = {block.layer for block in form.blocks}
    late_values = set(group.results)
    nodes: list[Node] = []
    postponed: list[Node] = []
    for node in graph.nodes:
        if node in layers_left:
            layers_left.remove(node)
            if not layers_left:
                nodes += [group, *postponed]
        elif layers_left and not late_values.isdisjoint(node.operands):
            postponed.append(node)
            late_values.update(node.results)
        else:
            nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def grouped(graph: Graph) -> Graph:
    """Makes a group of each set of layers that cut up one array."""
    if any(node.has_effects for node in graph.nodes):
        return graph  # Effects must stay in their order.
    forms = _find_forms(graph)
    for form in forms:
        graph = _with_group(graph, form)
    return graph.rewritten() if forms else graph
