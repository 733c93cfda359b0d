"""Joins a product with a constant matrix to what follows it: an activation, a residual sum, and a factor.

Each step takes in only what nothing else reads, or the product would be computed twice.
"""

import dataclasses

from flaxlap._src.ir.graph import Form, Graph, Node, Value


@dataclasses.dataclass(frozen=True, eq=False)
class DenseLayer(Form):
    """Computes scale(sum(skip, activation(linear))), where every step after `linear` may be missing.

    The group's body holds the same layer with one step fewer, which runs if the kernel cannot take it all.
    """

    linear: Node
    activation: Node | None = None
    sum: Node | None = None
    skip: Value | None = None
    scale: Node | None = None

    @property
    def name(self) -> str:
        return "dense"


def _layer_before(graph: Graph, x: Value, root: Node) -> Node | None:
    """Returns the product or layer that makes `x`, if `root` alone reads `x` and does not broadcast it."""
    if x.shape != root.results[0].shape:
        return None
    return graph.made_by(x, "<linear>", "<dense>", alone=True)


def _form_of(layer: Node) -> DenseLayer:
    """Returns the form of a layer. A bare product counts as a layer with no further steps."""
    return layer.op if isinstance(layer.op, DenseLayer) else DenseLayer(layer)


def _match_activation(graph: Graph, root: Node) -> Node | None:
    if root.name != "<chain>":
        return None
    product = _layer_before(graph, root.varying[0], root)
    if product is None:
        return None
    form = DenseLayer(product, activation=root)
    return graph.group(form, root, product.varying, product.source)


def _match_residual(graph: Graph, root: Node) -> Node | None:
    if root.name not in ("add", "add_any", "sub") or len(set(root.varying)) != 2:
        return None
    # If both operands come from layers, the later one is fused, since the other has to exist by then.
    earlier, later = sorted(root.operands, key=graph.position)
    for skip, branch in ((earlier, later), (later, earlier)):
        layer = _layer_before(graph, branch, root)
        if layer and skip.shape == branch.shape:
            form = dataclasses.replace(_form_of(layer), sum=root, skip=skip)
            return graph.group(form, root, [*layer.varying, skip], layer.source)
    return None


def _is_scaling(node: Node) -> bool:
    """Tells whether the node is a product or a quotient with one varying operand, and one of size 1."""
    if node.name not in ("mul", "div") or len(node.varying) != 1:
        return False
    return min(x.size for x in node.operands) == 1


def _match_scale(graph: Graph, root: Node) -> Node | None:
    if root.name != "<chain>" or not root.body:
        return None
    layer = _layer_before(graph, root.varying[0], root)
    if layer is None:
        return None
    form = _form_of(layer)
    if not form.sum or not all(_is_scaling(node) for node in root.body.active):
        return None
    return graph.group(dataclasses.replace(form, scale=root), root, layer.varying, layer.source)


# Each of these rewrites the whole graph in turn, and extends the layers that the one before it made.
MATCHERS = (_match_activation, _match_residual, _match_scale)
