"""Reads a `dot_general` node as a product with labelled axes."""

from flaxlap._src.algebra.einsum import Einsum
from flaxlap._src.ir.graph import Node


def einsum_of(node: Node) -> Einsum:
    shapes = [x.shape for x in node.operands]
    dtype = node.results[0].dtype
    return Einsum.of(node.params["dimension_numbers"], shapes, dtype, node.params["precision"])
