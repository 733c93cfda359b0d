"""The second pass: softmax, attention, norms and determinants, however spelled, become single nodes.

Such a node keeps the user's own code as its body. That gives its value, and only the derivatives change.
"""

from flaxlap._src.ir.graph import Graph
from flaxlap._src.passes.recognise import attention, determinant, norm, softmax


def recognise(graph: Graph) -> Graph:
    graph = graph.rewritten(softmax.match, norm.match, determinant.match)
    # Attention is found around a softmax that is already one node, so it needs a second round.
    return graph.rewritten(attention.match)
