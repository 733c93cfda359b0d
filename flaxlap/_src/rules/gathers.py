"""Gathers and dynamic slices. Sparsity survives a slice only if its start is known while tracing."""

import numpy as np

from flaxlap._src.algebra.jet import JetArray, linear
from flaxlap._src.interpret import picking
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.interpret.neighbours.gathers import keeps_structure
from flaxlap._src.rules.generic import linear_map


@rule_for("gather")
def gather(call: Call) -> Result:
    (x,) = call.jets
    if not call.node.results[0].size or (call.known(1) is None and not keeps_structure(call, x.jacobian)):
        return linear_map(call)
    return JetArray.of(call.primal(), *picking.gather_derivatives(call, x.jacobian, x.laplacian))


@rule_for("dynamic_slice")
def dynamic_slice(call: Call) -> Result:
    (x,) = call.jets
    jacobian = x.jacobian
    for axis, size in enumerate(call.params["slice_sizes"]):
        if (known := call.known(1 + axis)) is None:
            return linear_map(call)
        start = int(np.clip(known, 0, x.shape[axis] - size))
        jacobian = jacobian.slice(axis, start, start + size)
    return JetArray.of(call.primal(), jacobian, linear(call.of_jets, x.laplacian))
