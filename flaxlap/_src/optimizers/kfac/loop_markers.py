"""Puts the body of a loop over chunks in the loop's place, between two markers, and runs it on all steps.

A map is a scan whose steps are independent. kfac-jax cannot look into one, but it can read the flat program
that these functions make of it.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from flaxlap._src import versions
from flaxlap._src.ir.graph import Graph, Node, Value

# The first marker stands for one chunk of a scanned array, and the second for the stack of a body's results.
_enter_p = Primitive("flaxlap_enter_loop")
_enter_p.def_abstract_eval(lambda _, *, aval, steps: aval)
leave_p = Primitive("flaxlap_leave_loop")
leave_p.def_abstract_eval(lambda _, *, aval, steps: aval)

# This gives the number of steps of a loop, for each value that differs between those steps.
StepCounts = dict[Value, int]


def is_map(eqn: versions.Equation) -> bool:
    """Tells whether the equation is a scan whose steps are independent, and read shared operands."""
    if eqn.primitive.name != "scan":
        return False
    shared, carried = versions.scan_counts(eqn.params, len(eqn.invars))
    return carried == 0 and 0 < shared < len(eqn.invars)


def _body_between_markers(node: Node, args: Sequence[jax.Array], single_samples: bool) -> list[jax.Array]:
    jaxpr = node.params["jaxpr"]
    steps = node.params["length"]
    shared, _ = versions.scan_counts(node.params, len(args))
    body = functools.partial(versions.as_function(jaxpr), *args[:shared])
    slices = []
    for x, aval in zip(args[shared:], jaxpr.in_avals[shared:]):
        slices.append(_enter_p.bind(x, aval=aval, steps=steps))
    if single_samples:
        chunks = [x[None] for x in slices]
        results = [y[0] for y in jax.vmap(body)(*chunks)]
    else:
        results = body(*slices)
    return [leave_p.bind(y, aval=stack.aval, steps=steps) for y, stack in zip(results, node.results)]


def trace_opened(graph: Graph, args: Sequence[jax.Array], single_samples: bool) -> list[jax.Array]:
    """Traces the graph, with the body of each map in the map's place.

    With `single_samples`, a body is taken to read one sample, and is traced on a chunk of size one.
    """

    def apply(node: Node, operands: list[jax.Array]) -> Sequence[jax.Array]:
        if is_map(node.source.equation):
            return _body_between_markers(node, operands, single_samples)
        return node.function(*operands)

    return graph.evaluate(args, apply)


def step_counts(graph: Graph) -> StepCounts:
    """Finds the values that lie between the markers."""
    counts: StepCounts = {}
    for node in graph.nodes:
        inherited = [counts[x] for x in node.operands if x in counts]
        if node.op is _enter_p:
            counts[node.results[0]] = node.params["steps"]
        elif inherited and node.op is not leave_p:
            counts.update(dict.fromkeys(node.results, inherited[0]))
    return counts


def run_on_all_steps(node: Node, operands: Sequence[jax.Array], counts: StepCounts) -> Sequence[jax.Array]:
    """Evaluates one node. The array of a value in `counts` has a first axis for the loop's steps."""
    axes = [0 if x in counts else None for x in node.operands]
    if node.op is _enter_p:
        return operands
    if node.op is leave_p:
        return operands if 0 in axes else [jnp.broadcast_to(operands[0], node.results[0].shape)]
    if 0 in axes:
        return jax.vmap(node.function, axes)(*operands)
    return node.function(*operands)
