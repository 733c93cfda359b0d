"""Finds JAX's own `slogdet`."""

import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.ir.graph import Form, Graph, Node
from flaxlap._src.passes.recognise.patterns import is_library_function


class Determinant(Form):
    """The sign and the logarithm, over the last two axes of the one operand."""


def is_slogdet(node: Node) -> bool:
    """True also under vmap, but not for the derivative code that inherits the function's name."""
    if node.name != "jit" or not is_library_function(node.params["jaxpr"], "slogdet", jnp.linalg.slogdet):
        return False
    (x, *others), body = node.operands, node.params["jaxpr"].jaxpr
    square = not others and x.ndim >= 2 and x.shape[-1] == x.shape[-2] and x.size
    if not square or [y.shape for y in node.results] != [x.shape[:-2]] * 2:
        return False
    # Only the LU method is a custom_jvp. Its batch axes must be the leading ones.
    if [eqn.primitive.name for eqn in body.eqns] != ["custom_jvp_call"]:
        return False
    inner = versions.sub_jaxprs(body.eqns[0])[0].jaxpr.eqns
    return [*body.outvars] == [*body.eqns[0].outvars] and all(e.primitive.name != "transpose" for e in inner)


def match(graph: Graph, node: Node) -> Node | None:
    return graph.group(Determinant(), node, node.operands) if is_slogdet(node) else None
