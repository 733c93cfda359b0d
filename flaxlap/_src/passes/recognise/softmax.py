"""Finds exp(s) / sum(exp(s))."""

import dataclasses

import jax
import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.recognise.patterns import before_broadcast, is_library_function, kept_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Form):
    scores: Value
    axis: int
    is_planned = False


def is_library_softmax(node: Node) -> bool:
    """JAX's own derivative rule for its softmax only saves memory, so the function itself can be read."""
    if node.name != "custom_jvp_call" or len(node.varying) != 1:
        return False
    jaxpr = versions.sub_jaxprs(node.source.equation)[0]
    # With `where`, the two differ in the NaNs that they drop.
    return is_library_function(jaxpr, "_softmax", jax.nn.softmax) and not versions.holds(jaxpr, "select_n")


def _without_shift(graph: Graph, scores: Value, axis: int) -> Value:
    """Subtracting the same from a whole row, usually its maximum, changes nothing."""
    node = graph.made_by(scores, "sub")
    if not node or not node.operands[0].varies or node.operands[0].shape != scores.shape:
        return scores
    return (
        scores
        if axis in before_broadcast(graph, node.operands[1], range(scores.ndim))[1]
        else node.operands[0]
    )


def match(graph: Graph, node: Node) -> Node | None:
    if node.name != "div" or not (exponential := graph.made_by(weights := node.operands[0], "exp")):
        return None
    total, labels = before_broadcast(graph, node.operands[1], range(weights.ndim))
    summation = graph.made_by(total, "reduce_sum")
    if not summation or summation.operands[0] is not weights or len(axes := summation.params["axes"]) != 1:
        return None
    plain = jnp.issubdtype(weights.dtype, jnp.floating) and weights.size
    if not plain or labels != kept_axes(weights, axes) or node.results[0].shape != weights.shape:
        return None
    scores = _without_shift(graph, exponential.operands[0], axes[0])
    return graph.group(Softmax(scores, int(axes[0])), node, [scores])
