"""Finds exp(s) / sum(exp(s))."""

import dataclasses

import jax
import jax.numpy as jnp

from flaxlap._src import programs, versions
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.recognise.patterns import before_broadcast, is_library_function, kept_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Softmax(Form):
    """Computes the softmax of `scores` along one axis."""

    scores: Value
    axis: int
    is_planned = False


def is_library_softmax(node: Node) -> bool:
    """Tells whether the node is JAX's softmax with its `custom_jvp` rule.

    That rule only saves memory, so the function itself can be read in its place.
    """
    if node.name != "custom_jvp_call" or len(node.varying) != 1:
        return False
    jaxpr = versions.sub_jaxprs(node.source.equation)[0]
    if not is_library_function(jaxpr, "_softmax", jax.nn.softmax):
        return False
    # With the argument `where`, the rule and the function differ in the NaNs that they drop.
    return not programs.holds(jaxpr, "select_n")


def _without_shift(graph: Graph, scores: Value, axis: int) -> Value:
    """Skips the subtraction of one number from a whole row, usually its maximum, which changes no softmax."""
    subtraction = graph.made_by(scores, "sub")
    if not subtraction:
        return scores
    unshifted, shift = subtraction.operands
    if not unshifted.varies or unshifted.shape != scores.shape:
        return scores
    _, shift_axes = before_broadcast(graph, shift, range(scores.ndim))
    return scores if axis in shift_axes else unshifted


def _axis_of_sum(graph: Graph, denominator: Value, numerator: Value) -> int | None:
    """Returns the axis, if `denominator` is the sum of `numerator` over one axis and lines up with it."""
    total, labels = before_broadcast(graph, denominator, range(numerator.ndim))
    summation = graph.made_by(total, "reduce_sum")
    if not summation or summation.operands[0] is not numerator:
        return None
    axes = summation.params["axes"]
    if len(axes) != 1 or labels != kept_axes(numerator, axes):
        return None
    return int(axes[0])


def match(graph: Graph, node: Node) -> Node | None:
    if node.name != "div":
        return None
    numerator, denominator = node.operands
    exponential = graph.made_by(numerator, "exp")
    if not exponential:
        return None
    axis = _axis_of_sum(graph, denominator, numerator)
    if axis is None:
        return None
    is_real = jnp.issubdtype(numerator.dtype, jnp.floating)
    if not is_real or not numerator.size or node.results[0].shape != numerator.shape:
        return None
    scores = _without_shift(graph, exponential.operands[0], axis)
    return graph.group(Softmax(scores, axis), node, [scores])
