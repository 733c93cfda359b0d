"""Plans a jaxpr, and runs the plan on jets."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import errors, versions
from flaxlap._src.algebra.jet import Operand, is_jet, value_of
from flaxlap._src.algebra.support import Index
from flaxlap._src.interpret import restart
from flaxlap._src.interpret.context import Call, Context, Declined, Step
from flaxlap._src.passes.graph import Form, Graph, Node, Value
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


def _by_rule(call: Call) -> Sequence[Operand]:
    node, context = call.node, call.context
    step = Step(node, context.metric.size, _indices(call.args))
    if context.journal is not None:
        context.journal.append(step)
    with (
        node.source.context(),
        contextlib.nullcontext() if context.journal is None else jax.named_scope(step.scope),
    ):
        if node.body and any(
            x in node.varying and not is_jet(arg) for x, arg in zip(node.operands, call.args)
        ):
            out: Declined | Operand | Sequence[Operand] = Declined("an operand is constant after all")
        else:
            out = context.rule(node)(call)
    if isinstance(out, Declined):
        assert node.body and isinstance(node.op, Form)
        step.declined = out.reason
        return evaluate(node.body if node.op.is_planned else plan(node.body, 0), call.args, context)
    results: list[Operand] = list(out) if isinstance(out, Sequence) else [out]
    step.results = _indices(results)
    return [x.value if is_jet(x) and not x.jacobian.terms and x.laplacian is None else x for x in results]


def _run_node(node: Node, args: list[Operand], wanted: list[bool], context: Context) -> Sequence[Operand]:
    args = [arg if x in node.inputs else value_of(arg) for x, arg in zip(node.operands, args)]
    call = Call(node, args, wanted, dataclasses.replace(context, source=node.source))
    if node.references:
        _guard_references(call)
    if call.jets and any(wanted):
        return _by_rule(call)
    with node.source.context():
        return call.primals()


def evaluate(graph: Graph, args: Sequence[Operand], context: Context) -> list[Operand]:
    env: dict[Value, Operand] = {**graph.constants, **dict(zip(graph.inputs, args, strict=True))}
    restarts: dict[Value | None, restart.Basis] = {}
    for node in graph.nodes:
        own = context.with_metric(restarts[node.restart].metric) if node.restart in restarts else context
        if isinstance(node.op, Restart):
            with node.source.context():
                env[node.results[0]], restarts[node.results[1]] = restart.begin(
                    env[node.operands[0]], own.metric
                )
        elif isinstance(node.op, Finish):
            with node.source.context():
                env[node.results[0]] = restarts[node.operands[1]].finish(env[node.operands[0]])
        else:
            wanted = [x in graph.wanted for x in node.results]
            results = _run_node(node, [env[x] for x in node.operands], wanted, own)
            env.update(zip(node.results, results, strict=True))
    return [env[x] for x in graph.outputs]


def only_wanted(wanted: Sequence[bool], xs: Sequence[Operand]) -> list[Operand]:
    """Drops the derivatives of the others."""
    return [x if want else value_of(x) for want, x in zip(wanted, xs)]


def run(
    jaxpr: versions.Jaxpr, args: Sequence[Operand], context: Context, wanted: Sequence[bool] | None = None
) -> list[Operand]:
    """The outputs of `jaxpr`: jets for the wanted ones that vary, and arrays for the rest."""
    wanted = [True] * len(versions.closed(jaxpr).out_avals) if wanted is None else wanted
    fixed = [None if is_jet(x) else value_of(x) for x in args]
    graph = normalise(jaxpr, fixed, wanted, context.session, context.source)
    planned = plan(recognise(graph), restart.limit(context.metric))
    return only_wanted(wanted, evaluate(planned, [*filter(is_jet, args)], context))


def apply(fn: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Evaluates a JAX function on pytrees of jets and arrays."""
    leaves, tree = jax.tree.flatten(args)

    def of_jets(*values: jax.Array) -> Any:
        rest = iter(values)
        return fn(*jax.tree.unflatten(tree, [next(rest) if is_jet(leaf) else leaf for leaf in leaves]))

    jets = [*filter(is_jet, leaves)]
    jaxpr, shapes = jax.make_jaxpr(of_jets, return_shape=True)(*(x.value for x in jets))
    return jax.tree.structure(shapes).unflatten(run(jaxpr, jets, context))
