"""Joins a product with a constant matrix to what follows it: an activation, a residual sum, and a factor.

Each step takes in only what nothing else reads, or the product would be computed twice.
"""

import dataclasses

from flaxlap._src.ir.graph import Form, Graph, Node, Value


@dataclasses.dataclass(frozen=True, eq=False)
class Dense(Form):
    """scale(sum(skip, activation(linear))). If the kernel cannot take it all, the body has the next best."""

    linear: Node
    activation: Node | None = None
    sum: Node | None = None
    skip: Value | None = None
    scale: Node | None = None


def _fusable(graph: Graph, x: Value, root: Node) -> tuple[Node, Dense] | None:
    node = graph.made_by(x, "<linear>", "<dense>", alone=True)
    if not node or x.shape != root.results[0].shape:
        return None
    return node, node.op if isinstance(node.op, Dense) else Dense(node)


def _activation(graph: Graph, root: Node) -> Node | None:
    if root.name != "<chain>" or not (found := _fusable(graph, root.varying[0], root)):
        return None
    return graph.group(Dense(found[0], root), root, found[0].varying, found[0].source)


def _residual(graph: Graph, root: Node) -> Node | None:
    if root.name not in ("add", "add_any", "sub") or len({*root.varying}) != 2:
        return None
    # Of two branches the later one is fused, since the other has to exist by then.
    for skip, branch in (pair := sorted(root.operands, key=graph.position), pair[::-1]):
        if (found := _fusable(graph, branch, root)) and skip.shape == branch.shape:
            form = dataclasses.replace(found[1], sum=root, skip=skip)
            return graph.group(form, root, [*found[0].varying, skip], found[0].source)
    return None


def _scale(graph: Graph, root: Node) -> Node | None:
    if root.name != "<chain>" or not root.body or not (found := _fusable(graph, root.varying[0], root)):
        return None
    scales = all(
        node.name in ("mul", "div") and len(node.varying) == 1 and min(x.size for x in node.operands) == 1
        for node in root.body.active
    )
    if not scales or not found[1].sum:
        return None
    return graph.group(dataclasses.replace(found[1], scale=root), root, found[0].varying, found[0].source)


MATCHERS = _activation, _residual, _scale
