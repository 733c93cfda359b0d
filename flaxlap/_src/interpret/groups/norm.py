"""Layer and RMS norms, whose jets take one pass over the Jacobian."""

import math

import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jet import Operand, is_jet, rearranged, value_of
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Call, Declined, Scope, rule_for
from flaxlap._src.kernels.norm import layer_norm, rms_norm
from flaxlap._src.passes.recognise.norm import Norm


@rule_for("<norm>")
def norm(call: Call) -> Operand | Declined:
    form, body, scope = call.node.op, call.node.body, call.scope
    assert isinstance(form, Norm) and body
    full = form.x.shape
    kept = [axis for axis in range(len(full)) if axis not in form.axes]
    order, shape = [*kept, *form.axes], (*(full[a] for a in kept), math.prod(full[a] for a in form.axes))
    if shape[-1] < tuning.MIN_FEATURES:
        return Declined(f"it is over fewer than {tuning.MIN_FEATURES} features")
    x = rearranged(scope[form.x], order, shape)
    if not is_jet(x) or not x.jacobian.terms:
        return Declined("the Jacobian is zero")
    index = x.jacobian.cover([x.ndim - 1])
    if (weights := operands.weights(call.context.metric, index, shape, x.dtype)) is None:
        return Declined("the weights are sparse or of low rank")

    value, variance = scope.value(body.outputs[0]), scope.value(form.variance)
    # With the deviation and the variance set to 1, the user's code gives its constant factor.
    ones = {y: jnp.ones_like(scope.value(y)) for y in (form.deviation, form.variance)}
    scale = Scope({y: known for y, known in scope.items() if not y.varies} | ones, body.nodes).value(
        body.outputs[0]
    )
    labels = {
        label: axis
        for axis, label in enumerate(form.labels)
        if label is not None and variance.shape[axis] > 1
    }
    axes = [labels[label] for label in sorted(labels)]
    spread = [full[axis] if axis in labels else 1 for axis in range(len(full))]
    variance = value_of(
        rearranged(variance, [*axes, *(a for a in range(variance.ndim) if a not in axes)], (*spread,))
    )
    value, deviation, scale, variance = (
        value_of(rearranged(jnp.broadcast_to(y, full), order, shape))
        for y in (value, scope.value(form.deviation), scale, variance)
    )
    root = math.sqrt(form.weight)
    inverse = root * lax.rsqrt(variance[..., :1])
    jacobian, laplacian = (layer_norm if form.centred else rms_norm)(
        call.context.kernels,
        jacobian=operands.slots_by_rows(x.jacobian.onto(index, x.dtype), shape),
        unit=operands.as_rows(deviation * inverse, shape),
        inverse=operands.as_rows(inverse, inverse.shape),
        laplacian=operands.as_rows(x.laplacian, shape),
        scale=operands.as_rows(scale / root, shape),
        **weights,
    )
    flat = operands.jet_from_rows(value, index, jacobian, laplacian)
    split = rearranged(flat, range(len(shape)), tuple(full[axis] for axis in order))
    return rearranged(split, [*map(order.index, range(len(full)))], full)
