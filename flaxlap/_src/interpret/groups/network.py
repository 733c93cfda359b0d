"""A network of products and elementwise nodes. Its nodes' own rules are traced, and run as one kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src import tuning, versions
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jet import JetArray, Operand, arrays_of, map_arrays, with_arrays
from flaxlap._src.algebra.metric import Diagonal
from flaxlap._src.interpret import interpreter, stacking
from flaxlap._src.interpret.context import Call, Declined, rule_for
from flaxlap._src.interpret.neighbours.aliases import Aliased
from flaxlap._src.interpret.neighbours.edges import EdgeJet
from flaxlap._src.kernels.fused import fused
from flaxlap._src.passes.plan.networks import Network


def _placeholder(x: jax.Array) -> Any:
    return jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype)


def _slots_of_a_point(x: JetArray) -> int:
    """Counts the slots that a product gives each point, if the features lie along the last axis."""
    return len(x.jacobian.cover([x.ndim - 1])) if x.ndim and x.jacobian.terms else 0


def _count_directions(jets: Sequence[JetArray]) -> int:
    """Counts the directions along which any of the jets has a derivative."""
    directions: set[int] = set()
    for x in jets:
        for term in x.jacobian.terms:
            directions.update(term.index.ravel().tolist())
    return len(directions - {support.DEAD})


def _obstacle(call: Call, points: int) -> str | None:
    """Returns the reason why the network does not run as one kernel, or None if it can."""
    metric = call.context.algebra.metric
    if call.context.kernels == "xla":
        return 'kernels="xla"'
    if stacking.is_wanted(call.context):
        return stacking.REASON
    if versions.is_eager():
        return "the call is not under jit"
    if isinstance(metric, Aliased) or any(isinstance(x, EdgeJet) for x in call.args):
        return "the inputs of its slots are found at run time"
    if points > 1:
        slots = max(map(_slots_of_a_point, call.jets))
        if slots > tuning.MAX_SLOTS_OF_MANY_POINTS:
            return f"with {slots} slots for each point, a kernel for each layer is as fast"
        return None
    directions = _count_directions(call.jets)
    is_full = metric is not None and not isinstance(metric, Diagonal)
    most_directions = tuning.MAX_NETWORK_ROWS_OF_FULL_METRIC if is_full else tuning.MAX_NETWORK_ROWS
    if directions > most_directions:
        return f"with {directions} directions, a kernel for each layer is as fast"
    return None


@rule_for("<network>")
def network(call: Call) -> Sequence[Operand] | Declined:
    form = call.node.op
    body = call.node.body
    context = call.context
    assert isinstance(form, Network) and body
    obstacle = _obstacle(call, form.points)
    if obstacle:
        return Declined(obstacle)
    own = [x for name, x in zip(call.node.operands, call.args) if name.depends]
    # The Jacobian of the input itself is a broadcast one, which all samples share.
    shared: set[int] = set()
    for jet in call.jets:
        shared.update(id(term.data) for term in jet.jacobian.terms if term.data.size == 1)
    samples = [x for x in arrays_of(own) if id(x) not in shared]
    skeletons: list[Operand] = []
    journal = None if context.journal is None else context.journal[:0]

    def run(*traced: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(map(id, samples), traced))
        args = map_arrays(lambda x: replaced.get(id(x), x), call.args)
        results = interpreter.evaluate(
            body, args, dataclasses.replace(context, journal=journal, aliases=None)
        )
        # Only the structure may outlive this trace, and none of its arrays.
        skeletons.extend(map_arrays(_placeholder, results))
        return [*map(jnp.asarray, arrays_of(results))]

    out = fused(context.kernels, run, *samples, points=form.points)
    if isinstance(out, str):
        return Declined(out)
    if context.journal is not None and journal:
        context.journal.extend(journal)
    return with_arrays(skeletons, out)
