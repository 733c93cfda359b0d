"""Runs a plan on jets, by giving each node to its rule."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import JetArray, Operand, is_jet, value_of
from flaxlap._src.algebra.support import Index
from flaxlap._src.interpret import restart, stacking
from flaxlap._src.interpret.context import RULES, Call, Context, Declined, Result, Step
from flaxlap._src.interpret.neighbours import dispatch
from flaxlap._src.interpret.neighbours.edges import EdgeJet
from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.passes.plan.chains import Chain
from flaxlap._src.passes.plan.dense import DenseLayer
from flaxlap._src.passes.plan.products import Multilinear
from flaxlap._src.passes.plan.restarts import Finish, Restart

# These groups have a closed form for the Laplacian, and none for other operators.
_NEED_A_METRIC = ("<attention>", "<determinant>", "<norm>", "<softmax>")


def _guard_references(call: Call) -> None:
    """Refuses to read a jet back from an outside reference, which would hold only its value."""
    references = [call.args[position] for position in call.node.references]
    overwritten = call.context.overwritten
    if any(call.wanted) and any(id(reference) in overwritten for reference in references):
        raise errors.UnsupportedError(
            f"A value that depends on the input is stored in outside state and read back "
            f"{call.node.source.where}, which would drop its derivatives. "
            "Pass the module that owns the state as an argument, or create the reference inside the function."
        )
    # The body of a loop or a branch is guarded node by node when its rule runs it.
    runs_a_body = any(call.wanted) and versions.sub_jaxprs(call.node.source.equation)
    if call.jets and not runs_a_body:
        overwritten.update((id(reference), reference) for reference in references)


def _indices(xs: Sequence[Operand]) -> list[list[Index]]:
    """Lists the indices of the terms of each operand that is a jet."""
    indices = []
    for x in xs:
        if is_jet(x):
            indices.append([term.index for term in x.jacobian.terms])
    return indices


def _needs_a_metric(node: Node, order: int) -> bool:
    """Tells whether the group's rule multiplies derivatives, which it can do only for a Laplacian."""
    form = node.op
    if isinstance(form, DenseLayer):
        chain = form.activation.op if form.activation else None
        return order > 1 and isinstance(chain, Chain) and chain.is_curved
    if isinstance(form, Multilinear):
        return len(form.factors) > 2 and sum(x.varies for x, _ in form.factors) > 1
    return node.name in _NEED_A_METRIC


def _answer(call: Call) -> Result | Declined:
    node = call.node
    if node.body and any(x in node.varying and not is_jet(arg) for x, arg in zip(node.operands, call.args)):
        return Declined("an operand is constant after all")
    algebra = call.context.algebra
    if algebra.metric is None and _needs_a_metric(node, algebra.order):
        return Declined("it carries one second derivative only")
    return RULES.find(node)(call)


def _by_rule(call: Call, step: Step) -> Sequence[Operand]:
    """Runs the node's rule, or the nodes of a group one by one if its rule declines."""
    answer = _answer(call)
    if not isinstance(answer, Declined):
        return list(answer) if isinstance(answer, Sequence) else [answer]
    step.declined = answer.reason
    results = evaluate(call.node.fallback, call.args, call.context)
    # The plan relies on a result such as a real determinant's sign being constant. Nested `jvp` gives it
    # zeros.
    return [result if x.varies else value_of(result) for x, result in zip(call.node.results, results)]


def _is_constant(x: JetArray) -> bool:
    return not x.jacobian.terms and x.laplacian is None and not isinstance(x, EdgeJet)


def _on_jets(call: Call) -> Sequence[Operand]:
    step = Step(call.node, call.context.algebra.size, _indices(call.args))
    scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if call.context.journal is not None:
        call.context.journal.append(step)
        scope = jax.named_scope(step.scope)
    with call.node.source.context(), scope:
        results = dispatch.run(call, functools.partial(_by_rule, step=step))
        results = [stacking.with_rows_apart(x, call.context) for x in results]
    step.results = [] if step.declined else _indices(results)
    step.on_edges = max((x.edges.width for x in results if isinstance(x, EdgeJet)), default=0)
    return [x.value if is_jet(x) and _is_constant(x) else x for x in results]


def _run_node(node: Node, args: list[Operand], wanted: list[bool], context: Context) -> Sequence[Operand]:
    args = [arg if x in node.inputs else value_of(arg) for x, arg in zip(node.operands, args)]
    call = Call(node, args, wanted, dataclasses.replace(context, source=node.source))
    if node.references:
        _guard_references(call)
    if call.jets and any(wanted):
        return _on_jets(call)
    with node.source.context():
        return call.primals()


def evaluate(plan: Graph, args: Sequence[Operand], context: Context) -> list[Operand]:
    # The nodes after a restart run under its metric.
    contexts: dict[Value | None, Context] = {}

    def apply(node: Node, operands: list[Any]) -> Sequence[Any]:
        current = contexts.get(node.restart, context)
        if isinstance(node.op, Restart):
            with node.source.context():
                x = dispatch.resolved(operands[0], current)
                seed, restarted = restart.begin(x, current.metric, current.kernels)
            contexts[node.results[1]] = context.with_metric(restarted.metric)
            return seed, restarted
        if isinstance(node.op, Finish):
            x, restarted = operands
            with node.source.context():
                return [restarted.finish(dispatch.resolved(x, contexts[node.operands[1]]))]
        return _run_node(node, operands, [y in plan.wanted for y in node.results], current)

    return plan.evaluate(args, apply)
