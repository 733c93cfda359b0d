"""Gathers and dynamic slices. Sparsity survives a slice only if its start is known while tracing."""

import numpy as np

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, linear
from flaxlap._src.interpret import picking
from flaxlap._src.interpret.context import Call, Result, rule_for
from flaxlap._src.rules.generic import linear_map


def _keeps_structure(call: Call, jacobian: Jacobian) -> bool:
    """With traced positions. Aliases forget which inputs a row could reach, so they must save much."""
    indices, aliases = [term.index for term in jacobian.terms], call.context.aliases
    if all(map(support.is_uniform, indices)):
        return True
    if aliases is None:
        return False
    cover = len(jacobian.cover(call.params["dimension_numbers"].start_index_map))
    reaches_most = cover > jacobian.width and 2 * cover >= len(aliases.reach(indices))
    return (
        reaches_most
        or cover >= tuning.ALIAS_SAVING * jacobian.width
        or any(map(support.has_aliases, indices))
    )


@rule_for("gather")
def gather(call: Call) -> Result:
    (x,) = call.jets
    if not call.node.results[0].size or (call.known(1) is None and not _keeps_structure(call, x.jacobian)):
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
