"""A product with a constant matrix, alone or in one kernel with its activation and its residual sum."""

from collections.abc import Iterator

import jax.numpy as jnp

from flaxlap._src.algebra.jet import JetArray, add, times
from flaxlap._src.interpret.context import Call, Declined, Scope, rule_for
from flaxlap._src.interpret.groups.chain import slopes_of
from flaxlap._src.interpret.linear_map import LinearMap
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.ir.graph import Graph, Node
from flaxlap._src.passes.plan.dense import Dense


@rule_for("<linear>")
def linear(call: Call) -> JetArray:
    product = LinearMap.of_group(call)
    return JetArray.of(product.value, *product.derivatives())


def _steps(body: Graph) -> Iterator[Node]:
    for node in body.nodes:
        yield from _steps(node.body) if node.body and isinstance(node.op, Dense) else [node]


@rule_for("<dense>")
def dense(call: Call) -> JetArray | Declined:
    form, body = call.node.op, call.node.body
    assert isinstance(form, Dense) and body
    scope = Scope(call.scope, _steps(body))
    product = LinearMap.of_group(scope.call(form.linear, call.context))
    scope[form.linear.results[0]], slopes = product.value, Slopes(product.value)
    if form.activation:
        slopes = slopes_of(form.activation, scope)
        scope[form.activation.results[0]] = slopes.value
    if not form.sum or not form.skip:
        out = product.fused(slopes) if slopes.first is not None else product.derivatives()
        return out if isinstance(out, Declined) else JetArray.of(slopes.value, *out)

    skip, value, factor = scope.jet(form.skip), scope.value(form.sum.results[0]), None
    if form.scale:
        scale = slopes_of(form.scale, scope)
        if scale.second is not None or scale.slope.size > 1:
            return Declined("the factor after the sum is not one number")
        value, factor = scale.value, scale.slope.reshape(())
    factors = [factor, factor]
    if form.sum.name == "sub":
        factors[1] = -jnp.ones((), value.dtype) if factor is None else -factor
    of_skip, of_branch = factors if form.sum.operands[0] is form.skip else factors[::-1]
    if (residual := skip.jacobian.full_term) is None:
        return Declined("the Jacobian of the skip connection is not stored in full")
    out = product.fused(slopes if of_branch is None else slopes.then(value, of_branch), residual, of_skip)
    if isinstance(out, Declined):
        return out
    return JetArray.of(
        value, out[0], add(out[1], skip.laplacian if of_skip is None else times(of_skip, skip.laplacian))
    )
