"""A product with a constant matrix, alone or in one kernel with its activation and its residual sum."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.jet import JetArray, MaybeArray, add, times
from flaxlap._src.interpret import stacking
from flaxlap._src.interpret.context import Call, Declined, Scope, rule_for
from flaxlap._src.interpret.elementwise import slopes_of
from flaxlap._src.interpret.linear_map import LinearMap
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.ir.graph import Graph, Node
from flaxlap._src.passes.plan.dense import DenseLayer
from flaxlap._src.passes.plan.products import Linear


@rule_for("<linear>")
def linear(call: Call) -> JetArray:
    form = call.node.op
    assert isinstance(form, Linear)
    product = LinearMap.of_group(call)
    return stacking.product(product, form) or JetArray.of(product.value, *product.derivatives())


def _steps(body: Graph) -> Iterator[Node]:
    """Returns the nodes of a dense group's body, with the smaller dense groups among them opened."""
    for node in body.nodes:
        if node.body and isinstance(node.op, DenseLayer):
            yield from _steps(node.body)
        else:
            yield node


def _negated(factor: MaybeArray, like: jax.Array) -> jax.Array:
    """Returns the factor with the opposite sign. None stands for a factor of 1."""
    return -jnp.ones((), like.dtype) if factor is None else -factor


def _with_residual(call: Call, scope: Scope, product: LinearMap, slopes: Slopes) -> JetArray | Declined:
    """Adds the skip connection to the activated product, and scales their sum."""
    form = call.node.op
    assert isinstance(form, DenseLayer) and form.sum and form.skip
    skip = scope.jet(form.skip)
    value = scope.value(form.sum.results[0])
    factor = None
    if form.scale:
        scale = slopes_of(form.scale, scope, call.context.algebra)
        if scale.second is not None or scale.unit is not None or scale.slope.size > 1:
            return Declined("the factor after the sum is not one number")
        value = scale.value
        factor = scale.slope.reshape(())
    factors = [factor, _negated(factor, value) if form.sum.name == "sub" else factor]
    of_skip, of_branch = factors if form.sum.operands[0] is form.skip else factors[::-1]

    residual = skip.jacobian.full_term
    if residual is None:
        return Declined("the Jacobian of the skip connection is not stored in full")
    branch = slopes if of_branch is None else slopes.scaled(value, of_branch)
    fused = product.fused(branch, residual, of_skip)
    if isinstance(fused, Declined):
        return fused
    jacobian, laplacian = fused
    skipped = skip.laplacian if of_skip is None else times(of_skip, skip.laplacian)
    return JetArray.of(value, jacobian, add(laplacian, skipped))


@rule_for("<dense>")
def dense(call: Call) -> JetArray | Declined:
    form = call.node.op
    body = call.node.body
    algebra = call.context.algebra
    assert isinstance(form, DenseLayer) and body
    if stacking.takes(call):
        return Declined(stacking.REASON)
    scope = Scope(call.scope, _steps(body))
    product = LinearMap.of_group(scope.call(form.linear, call.context))
    scope[form.linear.results[0]] = product.value
    slopes = Slopes(product.value)
    if form.activation:
        slopes = slopes_of(form.activation, scope, algebra)
        scope[form.activation.results[0]] = slopes.value
    if form.sum:
        return _with_residual(call, scope, product, slopes)
    derivatives = product.derivatives() if slopes.first is None else product.fused(slopes)
    return derivatives if isinstance(derivatives, Declined) else JetArray.of(slopes.value, *derivatives)
