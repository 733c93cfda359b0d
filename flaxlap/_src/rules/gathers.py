"""The rules of gathers and dynamic slices.

A gather keeps a Jacobian sparse, by aliases if its positions are traced. A dynamic slice does so only if its
start is known while tracing.
"""

import numpy as np

from flaxlap._src.algebra.jet import JetArray, linear
from flaxlap._src.interpret import picking
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.neighbours.gathers import keeps_structure
from flaxlap._src.rules.generic import linear_map


@rule_for("gather")
def gather(call: Call) -> Result:
    (x,) = call.jets
    if not call.node.results[0].size:
        return linear_map(call)
    has_traced_positions = call.known(1) is None
    if has_traced_positions and not keeps_structure(call, x.jacobian):
        return linear_map(call)

    value = call.primal()
    jacobian, laplacian = picking.gather_derivatives(call, x.jacobian, x.laplacian)
    return JetArray.of(value, jacobian, laplacian)


@rule_for("dynamic_slice")
def dynamic_slice(call: Call) -> Result:
    (x,) = call.jets
    jacobian = x.jacobian
    for axis, size in enumerate(call.params["slice_sizes"]):
        given_start = call.known(1 + axis)
        if given_start is None:
            return linear_map(call)
        # The primitive moves a slice that would stick out until it fits.
        start = int(np.clip(given_start, 0, x.shape[axis] - size))
        jacobian = jacobian.slice(axis, start, start + size)
    return JetArray.of(call.primal(), jacobian, linear(call.of_jets, x.laplacian))
