"""Runs a node on jets whose structure is only known at run time, and goes dense where that is as narrow."""

import dataclasses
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

# Their rules run a jaxpr, which has a table of aliases of its own.
_NESTING = {"cond", "custom_linear_solve", "scan", "shard_map", "while"}
# Their rules give all elements that they combine the same slots. `push_forward` looks out for itself.
_PRODUCTS = {"<linear>", "<multilinear>", "dot_general"}
_MIXING = (
    _PRODUCTS | families.WINDOWS | {"<attention>", "<dense>", "<norm>", "<softmax>", "conv_general_dilated"}
)


def _is_aliased(x: Operand) -> bool:
    return is_jet(x) and any(has_aliases(term.index) for term in x.jacobian.terms)


def _with(x: JetArray, jacobian: Jacobian) -> JetArray:
    return x if jacobian is x.jacobian else dataclasses.replace(x, jacobian=jacobian)


def _without_edges(x: Operand, context: Context) -> Operand:
    return x.plus(x.edges.dense(context.metric.size)) if isinstance(x, EdgeJet) else x


def resolved(x: Operand, context: Context) -> Operand:
    """With nothing left that is found at run time."""
    x, aliases = _without_edges(x, context), context.aliases
    return _with(x, aliases.resolved(x.jacobian)) if aliases and is_jet(x) and _is_aliased(x) else x


def _fit_for(call: Call, name: Value, x: JetArray, aliases: Aliases) -> Operand:
    node = call.node
    if node.name in _NESTING or any(axes.communicates(eqn) for eqn, _ in node.equations()):
        return resolved(x, call.context)
    if node.name not in _MIXING:
        return x
    mixed = mixed_axes(node, name)
    if node.name in _PRODUCTS:  # one with a small result is a sum, which is better resolved afterwards
        reach = len(aliases.reach(term.index for term in x.jacobian.terms))
        if len(x.jacobian.cover(mixed)) * node.results[0].size < reach * x.size:
            return x
    return _with(x, aliases.narrowest(x.jacobian, mixed))


def _with_aliases(call: Call, by_rule: Runner) -> Sequence[Operand]:
    if (aliases := call.context.aliases) is None or not (aliases or call.node.name == "gather"):
        return by_rule(call)
    fitted = {
        name: _fit_for(call, name, x, aliases) if is_jet(x) and _is_aliased(x) else x
        for name, x in dict(zip(call.node.operands, call.args)).items()
    }
    args, metric = [fitted[name] for name in call.node.operands], base_of(call.context.metric)
    metric = Aliased(metric.size, metric, aliases) if any(map(_is_aliased, args)) else metric
    results = by_rule(dataclasses.replace(call, args=args, context=call.context.with_metric(metric)))
    return [_with(y, aliases.narrowest(y.jacobian)) if is_jet(y) else y for y in results]


def run(call: Call, by_rule: Runner) -> Sequence[Operand]:
    if call.node.name == "remat2":  # The nodes within a checkpoint each come here in their turn.
        return by_rule(call)
    plain: Runner = lambda call: _with_aliases(call, by_rule)
    if call.node.name != "<network>" and any(isinstance(x, EdgeJet) for x in call.args):  # which declines
        if (results := on_edges.run(call, plain)) is not None:
            return results
        call = dataclasses.replace(call, args=[_without_edges(x, call.context) for x in call.args])
    return plain(call)
