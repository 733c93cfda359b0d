"""Plans a jaxpr, and runs the plan on jets."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import errors, versions
from flaxlap._src.algebra.aliases import Aliases
from flaxlap._src.algebra.edges import EdgeJet
from flaxlap._src.algebra.jet import JetArray, Operand, is_jet, value_of
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.support import Index
from flaxlap._src.interpret import neighbours, restart
from flaxlap._src.interpret.context import Call, Context, Declined, Result, Step
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.ir.origins import Origins
from flaxlap._src.passes.normalise import normalise
from flaxlap._src.passes.plan import plan
from flaxlap._src.passes.plan.restarts import Finish, Restart
from flaxlap._src.passes.recognise import recognise


def _guard_references(call: Call) -> None:
    """A reference from outside the function holds values only, so reading a jet back would lose its parts."""
    references, overwritten = [call.args[i] for i in call.node.references], call.context.overwritten
    if any(call.wanted) and any(id(reference) in overwritten for reference in references):
        raise errors.UnsupportedError(
            f"A value that depends on the input is stored in outside state and read back "
            f"{call.node.source.where}, which would drop its derivatives. "
            "Pass the module that owns the state as an argument, or create the reference inside the function."
        )
    if call.jets and not (any(call.wanted) and versions.sub_jaxprs(call.node.source.equation)):
        overwritten.update((id(reference), reference) for reference in references)


def _indices(xs: Sequence[Operand]) -> list[list[Index]]:
    return [[term.index for term in x.jacobian.terms] for x in xs if is_jet(x)]


def _by_rule(call: Call, step: Step) -> Sequence[Operand]:
    node, context = call.node, call.context
    if node.body and any(x in node.varying and not is_jet(arg) for x, arg in zip(node.operands, call.args)):
        out: Declined | Result = Declined("an operand is constant after all")
    else:
        out = context.rule(node)(call)
    if not isinstance(out, Declined):
        return list(out) if isinstance(out, Sequence) else [out]
    assert node.body and isinstance(node.op, Form)
    step.declined = out.reason
    return evaluate(node.body if node.op.is_planned else plan(node.body, 0), call.args, context)


def _is_constant(x: JetArray) -> bool:
    return not x.jacobian.terms and x.laplacian is None and not isinstance(x, EdgeJet)


def _on_jets(call: Call) -> Sequence[Operand]:
    step, journal = Step(call.node, call.context.metric.size, _indices(call.args)), call.context.journal
    if journal is not None:
        journal.append(step)
    with (
        call.node.source.context(),
        contextlib.nullcontext() if journal is None else jax.named_scope(step.scope),
    ):
        results = neighbours.run(call, functools.partial(_by_rule, step=step))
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


def evaluate(graph: Graph, args: Sequence[Operand], context: Context) -> list[Operand]:
    env: dict[Value, Operand] = {**graph.constants, **dict(zip(graph.inputs, args, strict=True))}
    restarts: dict[Value | None, restart.Basis] = {}
    for node in graph.nodes:
        own = context.with_metric(restarts[node.restart].metric) if node.restart in restarts else context
        if isinstance(node.op, Restart):
            with node.source.context():
                x = neighbours.resolved(env[node.operands[0]], own)
                env[node.results[0]], restarts[node.results[1]] = restart.begin(x, own.metric, own.kernels)
        elif isinstance(node.op, Finish):
            with node.source.context():
                basis = restarts[node.operands[1]]
                x = neighbours.resolved(env[node.operands[0]], own.with_metric(basis.metric))
                env[node.results[0]] = basis.finish(x)
        else:
            wanted = [x in graph.wanted for x in node.results]
            results = _run_node(node, [env[x] for x in node.operands], wanted, own)
            env.update(zip(node.results, results, strict=True))
    return [env[x] for x in graph.outputs]


def only_wanted(wanted: Sequence[bool], xs: Sequence[Operand]) -> list[Operand]:
    """Drops the derivatives of the others."""
    return [x if want else value_of(x) for want, x in zip(wanted, xs)]


def run_within(
    jaxpr: versions.Jaxpr,
    args: Sequence[Operand],
    context: Context,
    wanted: Sequence[bool],
    outer: Sequence[Value] = (),
) -> list[Operand]:
    """Runs `jaxpr` as a part of the run of `context`, whose aliases its arguments and results may hold.

    `outer` has the arguments as values of that run's graph.
    """
    fixed = [None if is_jet(x) else value_of(x) for x in args]
    graph = normalise(jaxpr, fixed, wanted, context.session, context.origins, context.source, outer)
    planned = plan(recognise(graph), restart.limit(context.metric))
    return only_wanted(wanted, evaluate(planned, [*filter(is_jet, args)], context))


def run(
    jaxpr: versions.Jaxpr, args: Sequence[Operand], context: Context, wanted: Sequence[bool] | None = None
) -> list[Operand]:
    """The outputs of `jaxpr`: jets for the wanted ones that vary, and arrays for the rest."""
    wanted = [True] * len(versions.closed(jaxpr).out_avals) if wanted is None else wanted
    aliases = None if isinstance(context.metric, Span) else Aliases()
    context = dataclasses.replace(context, aliases=aliases, origins=Origins())
    return [neighbours.resolved(y, context) for y in run_within(jaxpr, args, context, wanted)]


def apply(fn: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Evaluates a JAX function on pytrees of jets and arrays."""
    leaves, tree = jax.tree.flatten(args)

    def of_jets(*values: jax.Array) -> Any:
        rest = iter(values)
        return fn(*jax.tree.unflatten(tree, [next(rest) if is_jet(leaf) else leaf for leaf in leaves]))

    jets = [*filter(is_jet, leaves)]
    jaxpr, shapes = jax.make_jaxpr(of_jets, return_shape=True)(*(x.value for x in jets))
    return jax.tree.structure(shapes).unflatten(run(jaxpr, jets, context))
