"""Runs a node on jets that may have aliases or edges, and goes dense wherever that is as narrow.

The interpreter sends every node through `run`, so that the rules need not know of either device.
"""

import dataclasses
import functools
from collections.abc import Sequence

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, Operand, is_jet
from flaxlap._src.algebra.support import has_aliases
from flaxlap._src.interpret.context import Call, Context, Runner
from flaxlap._src.interpret.neighbours import on_edges
from flaxlap._src.interpret.neighbours.aliases import Aliased, Aliases, base_of
from flaxlap._src.interpret.neighbours.edges import EdgeJet
from flaxlap._src.interpret.neighbours.row_axes import mixed_axes
from flaxlap._src.ir import families
from flaxlap._src.ir.graph import Value
from flaxlap._src.passes import axes

# The rules of these nodes run a jaxpr with a separate table, in which the outer aliases mean nothing.
_NESTING = {"cond", "custom_linear_solve", "scan", "shard_map", "while"}
_PRODUCTS = {"<linear>", "<multilinear>", "dot_general"}
# The rules of these nodes give the same slots to all elements that they combine, which widens a Jacobian.
# The generic rules do so too, but `push_forward` narrows their operands itself.
_MIXING = (
    _PRODUCTS | families.WINDOWS | {"<attention>", "<dense>", "<norm>", "<softmax>", "conv_general_dilated"}
)


def _is_aliased(x: Operand) -> bool:
    return is_jet(x) and any(has_aliases(term.index) for term in x.jacobian.terms)


def _with_jacobian(x: JetArray, jacobian: Jacobian) -> JetArray:
    """Returns `x` itself if nothing changes, because rules tell equal operands by their identity."""
    return x if jacobian is x.jacobian else dataclasses.replace(x, jacobian=jacobian)


def _make_edges_dense(x: Operand, context: Context) -> Operand:
    if not isinstance(x, EdgeJet):
        return x
    return x.without_edges(x.edges.dense(context.metric.size))


def resolved(x: Operand, context: Context) -> Operand:
    """Returns `x` with neither edges nor aliases, so that all its directions are known while tracing."""
    x = _make_edges_dense(x, context)
    if context.aliases and is_jet(x) and _is_aliased(x):
        return _with_jacobian(x, context.aliases.resolved(x.jacobian))
    return x


def _prepare_operand(call: Call, operand: Value, x: JetArray, aliases: Aliases) -> Operand:
    """Resolves the aliases of `x` if the node cannot take them, or if they would make it slower."""
    node = call.node
    if node.name in _NESTING or any(axes.communicates(eqn) for eqn, _ in node.equations()):
        return resolved(x, call.context)
    if node.name not in _MIXING:
        return x

    mixed = mixed_axes(node, operand)
    if node.name in _PRODUCTS:
        # A product with a small result is a sum, which is cheaper to resolve afterwards.
        reach = aliases.reach(term.index for term in x.jacobian.terms)
        size_if_resolved_before = len(reach) * x.size
        size_if_resolved_after = len(x.jacobian.cover(mixed)) * node.results[0].size
        if size_if_resolved_after < size_if_resolved_before:
            return x
    return _with_jacobian(x, aliases.narrowest(x.jacobian, mixed))


def _run_with_aliases(call: Call, by_rule: Runner) -> Sequence[Operand]:
    """Runs the node's rule under a metric that can read its operands' aliases."""
    aliases = call.context.aliases
    if aliases is None:
        return by_rule(call)
    if not aliases and call.node.name != "gather":  # No alias exists yet, and the node makes none.
        return by_rule(call)

    # An operand that stands twice is prepared once, and so stays one object.
    prepared = dict(zip(call.node.operands, call.args))
    for operand, x in prepared.items():
        if is_jet(x) and _is_aliased(x):
            prepared[operand] = _prepare_operand(call, operand, x, aliases)
    args = [prepared[operand] for operand in call.node.operands]

    metric = base_of(call.context.metric)
    if any(map(_is_aliased, args)):
        metric = Aliased(metric.size, metric, aliases)
    results = by_rule(dataclasses.replace(call, args=args, context=call.context.with_metric(metric)))
    return [_with_jacobian(y, aliases.narrowest(y.jacobian)) if is_jet(y) else y for y in results]


def run(call: Call, by_rule: Runner) -> Sequence[Operand]:
    """Runs a node on any jets. `by_rule` runs the node's usual rule, which knows nothing of edges."""
    if call.node.name == "remat2":  # The nodes within a checkpoint each come here in their turn.
        return by_rule(call)

    has_edges = any(isinstance(x, EdgeJet) for x in call.args)
    # The rule of a network declines edges, and its nodes then come here one by one.
    if has_edges and call.node.name != "<network>":
        results = on_edges.run(call, functools.partial(_run_with_aliases, by_rule=by_rule))
        if results is not None:
            return results
        dense_args = [_make_edges_dense(x, call.context) for x in call.args]
        call = dataclasses.replace(call, args=dense_args)
    return _run_with_aliases(call, by_rule)
