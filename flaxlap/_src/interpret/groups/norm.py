"""Layer and RMS norms, whose jets take one pass over the Jacobian."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra.jet import Operand, is_jet, rearranged, value_of
from flaxlap._src.algebra.split import SplitJacobian
from flaxlap._src.interpret import operands, stacking
from flaxlap._src.interpret.context import Call, Declined, Scope, rule_for
from flaxlap._src.ir.graph import Graph
from flaxlap._src.kernels.norm import layer_norm, rms_norm
from flaxlap._src.passes.recognise.norm import Norm


def _constant_scale(form: Norm, body: Graph, scope: Scope) -> jax.Array:
    """Returns the constant factor of the norm, which is its result for a deviation and a variance of 1."""
    ones = {y: jnp.ones_like(scope.value(y)) for y in (form.deviation, form.variance)}
    constants = {y: operand for y, operand in scope.items() if not y.varies}
    return Scope(constants | ones, body.nodes).value(body.outputs[0])


def _lined_up_with_input(variance: jax.Array, form: Norm) -> jax.Array:
    """Gives the variance the axes of the norm's input, so that it broadcasts against that."""
    variance_axis_of = {}
    for variance_axis, input_axis in enumerate(form.labels):
        if input_axis is not None and variance.shape[variance_axis] > 1:
            variance_axis_of[input_axis] = variance_axis
    stored_axes = [variance_axis_of[input_axis] for input_axis in sorted(variance_axis_of)]
    other_axes = [axis for axis in range(variance.ndim) if axis not in stored_axes]
    shape = tuple(size if axis in variance_axis_of else 1 for axis, size in enumerate(form.x.shape))
    return value_of(rearranged(variance, stored_axes + other_axes, shape))


@rule_for("<norm>")
def norm(call: Call) -> Operand | Declined:
    """Takes the values from the user's equations, and the derivatives from a norm kernel."""
    form = call.node.op
    body = call.node.body
    assert isinstance(form, Norm) and body
    scope = call.scope
    if any(isinstance(x.jacobian, SplitJacobian) for x in call.jets):
        # The closed form is no faster between stacked layers, and XLA takes many times as long to compile it.
        return Declined(stacking.REASON)

    # The kernel normalises over its last axis, so the norm's axes move to the end and become one.
    user_shape = form.x.shape
    row_axes = [axis for axis in range(len(user_shape)) if axis not in form.axes]
    order = [*row_axes, *form.axes]
    feature_count = math.prod(user_shape[axis] for axis in form.axes)
    shape = (*(user_shape[axis] for axis in row_axes), feature_count)
    if feature_count < tuning.MIN_FEATURES:
        return Declined(f"it is over fewer than {tuning.MIN_FEATURES} features")
    x = rearranged(scope[form.x], order, shape)
    if not is_jet(x) or not x.jacobian.terms:
        return Declined("the Jacobian is zero")
    index = x.jacobian.cover([x.ndim - 1])
    weights = operands.weights(call.context.metric, index, shape, x.dtype)
    if weights is None:
        return Declined("the weights are sparse or of low rank")

    def with_features_last(array: jax.Array) -> jax.Array:
        return value_of(rearranged(jnp.broadcast_to(array, user_shape), order, shape))

    value = scope.value(body.outputs[0])
    variance = scope.value(form.variance)
    scale = _constant_scale(form, body, scope)
    variance = _lined_up_with_input(variance, form)
    value = with_features_last(value)
    deviation = with_features_last(scope.value(form.deviation))
    scale = with_features_last(scale)
    variance = with_features_last(variance)

    # The user's variance is `form.weight` times the kernel's, so the root of that moves into the scale.
    root_of_weight = math.sqrt(form.weight)
    inverse = root_of_weight * lax.rsqrt(variance[..., :1])
    norm_op = layer_norm if form.centred else rms_norm
    jacobian, laplacian = norm_op(
        call.context.kernels,
        jacobian=operands.slots_by_rows(x.jacobian.onto(index, x.dtype), shape),
        unit=operands.as_rows(deviation * inverse, shape),
        inverse=operands.as_rows(inverse, inverse.shape),
        laplacian=operands.as_rows(x.laplacian, shape),
        scale=operands.as_rows(scale / root_of_weight, shape),
        **weights,
    )
    result = operands.jet_from_rows(value, index, jacobian, laplacian)

    # The features are split into the norm's axes again, and those go back to their places.
    split = rearranged(result, range(len(shape)), tuple(user_shape[axis] for axis in order))
    user_order = [order.index(axis) for axis in range(len(user_shape))]
    return rearranged(split, user_order, user_shape)
