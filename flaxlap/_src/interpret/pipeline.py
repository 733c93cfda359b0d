"""Takes a jaxpr through the passes, and hands their plan to the interpreter."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import trees, versions
from flaxlap._src.algebra.jet import Operand, is_jet, value_of
from flaxlap._src.interpret import interpreter, restart
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.neighbours import dispatch
from flaxlap._src.interpret.neighbours.aliases import Aliases
from flaxlap._src.ir.graph import Value
from flaxlap._src.ir.origins import Origins
from flaxlap._src.passes.normalise import normalise
from flaxlap._src.passes.plan import plan
from flaxlap._src.passes.recognise import recognise


def only_wanted(wanted: Sequence[bool], xs: Sequence[Operand]) -> list[Operand]:
    """Drops the derivatives of the operands that are not wanted."""
    return [x if is_wanted else value_of(x) for is_wanted, x in zip(wanted, xs)]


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
    planned = plan(recognise(graph), restart.limit(context.algebra.metric))
    jets = [x for x in args if is_jet(x)]
    return only_wanted(wanted, interpreter.evaluate(planned, jets, context))


def run(
    jaxpr: versions.Jaxpr, args: Sequence[Operand], context: Context, wanted: Sequence[bool] | None = None
) -> list[Operand]:
    """Returns the outputs of `jaxpr`: jets for the wanted ones that vary, and arrays for the rest."""
    if wanted is None:
        wanted = [True] * len(versions.closed(jaxpr).out_avals)
    aliases = None if context.algebra.metric is None else Aliases()
    context = dataclasses.replace(context, aliases=aliases, origins=Origins())
    return [dispatch.resolved(y, context) for y in run_within(jaxpr, args, context, wanted)]


def apply(fn: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Evaluates a JAX function on pytrees of jets and arrays."""
    leaves, tree = jax.tree.flatten(args)
    positions = [position for position, leaf in enumerate(leaves) if is_jet(leaf)]
    jets = [leaves[position] for position in positions]

    def of_jets(*values: jax.Array) -> Any:
        return fn(*tree.unflatten(trees.replaced(leaves, positions, values)))

    jaxpr, shapes = jax.make_jaxpr(of_jets, return_shape=True)(*(x.value for x in jets))
    return jax.tree.structure(shapes).unflatten(run(jaxpr, jets, context))
