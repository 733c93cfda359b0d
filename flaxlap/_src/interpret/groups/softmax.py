"""The closed form of softmax."""

import jax.numpy as jnp

from flaxlap._src.algebra.jet import JetArray, add, times
from flaxlap._src.interpret.context import Call, rule_for
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.passes.recognise.softmax import Softmax


@rule_for("<softmax>")
def softmax(call: Call) -> JetArray:
    """Computes the jet of P = softmax(x) from the Jacobian J and the Laplacian L of x.

    With sums along the softmax's axis, the centred Jacobian is C = J - sum(P J). The result has the Jacobian
    P C, and the Laplacian B - P sum(B), where B = P (L + <C, W C>).
    """
    form = call.node.op
    assert isinstance(form, Softmax)
    (scores,) = call.jets
    p = call.primal()

    other_axes = [axis for axis in range(p.ndim) if axis != form.axis]
    minus_mean = scores.jacobian.scale(-p).sum([form.axis]).place_axes(p.shape, other_axes)
    centred = JetArray.of(scores.value, scores.jacobian + minus_mean, None)
    # A function whose first and second derivatives are both P gives P C and P <C, W C> in one pass.
    scaled = call.context.compose(Slopes(p, p, p), centred)

    b = add(scaled.laplacian, times(p, scores.laplacian))
    laplacian = None if b is None else b - p * jnp.sum(b, form.axis, keepdims=True)
    return JetArray.of(p, scaled.jacobian, laplacian)
