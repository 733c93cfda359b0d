"""The closed form of softmax."""

import jax.numpy as jnp

from flaxlap._src.algebra.jet import JetArray, add, linear, times
from flaxlap._src.interpret.context import Call, rule_for
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.passes.recognise.softmax import Softmax


@rule_for("<softmax>")
def softmax(call: Call) -> JetArray:
    """With C = J - sum P J and B = P (L + <C, W C>): J' = P C and L' = B - P sum B."""
    form, (scores,), p = call.node.op, call.jets, call.primal()
    assert isinstance(form, Softmax)
    others = [axis for axis in range(p.ndim) if axis != form.axis]
    mean = scores.jacobian.scale(-p).sum([form.axis]).place_axes(p.shape, others)
    scaled = call.context.compose(Slopes(p, p, p), JetArray.of(scores.value, scores.jacobian + mean, None))
    total = add(scaled.laplacian, times(p, scores.laplacian))
    return JetArray.of(
        p, scaled.jacobian, linear(lambda b: b - p * jnp.sum(b, form.axis, keepdims=True), total)
    )
