"""Finds calls of JAX's `slogdet`."""

import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.ir.graph import Form, Graph, Node
from flaxlap._src.passes.recognise.patterns import is_library_function


class Determinant(Form):
    """Computes the sign and the logarithm of the determinant, over the last two axes of the one operand."""


def _has_shapes_of_slogdet(node: Node) -> bool:
    """Tells whether the node takes one batch of square matrices, and gives two numbers for each."""
    if len(node.operands) != 1:
        return False
    matrices = node.operands[0]
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.size:
        return False
    batch_shape = matrices.shape[:-2]
    return [result.shape for result in node.results] == [batch_shape, batch_shape]


def _is_plain_lu_method(jaxpr: versions.Jaxpr) -> bool:
    """Tells whether a call of `slogdet` uses the LU method, with the batch axes in front."""
    body = jaxpr.jaxpr
    # Only the LU method is a `custom_jvp` function.
    if [versions.name_of(eqn) for eqn in body.eqns] != ["custom_jvp_call"]:
        return False
    call = body.eqns[0]
    if list(body.outvars) != list(call.outvars):
        return False
    # A `vmap` over any other than a leading axis leaves a transpose in the function.
    steps = versions.sub_jaxprs(call)[0].jaxpr.eqns
    return all(step.primitive.name != "transpose" for step in steps)


def is_slogdet(node: Node) -> bool:
    """Tells whether the node is a call of `jnp.linalg.slogdet`, possibly under `vmap`.

    The code for its derivatives inherits the function's name, so the shapes and the body are checked too.
    """
    if node.name != "jit":
        return False
    jaxpr = node.params["jaxpr"]
    if not is_library_function(jaxpr, "slogdet", jnp.linalg.slogdet):
        return False
    return _has_shapes_of_slogdet(node) and _is_plain_lu_method(jaxpr)


def match(graph: Graph, node: Node) -> Node | None:
    if not is_slogdet(node):
        return None
    return graph.group(Determinant(), node, node.operands)
