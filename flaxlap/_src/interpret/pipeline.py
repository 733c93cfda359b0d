"""Takes a jaxpr through the passes, and hands their plan to the interpreter."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from flaxlap._src import trees, versions
from flaxlap._src.algebra.jet import Operand, is_jet, value_of
from flaxlap._src.interpret import interpreter, restart
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.neighbours import dispatch
from flaxlap._src.interpret.neighbours.aliases import Aliases
from flaxlap._src.ir.graph import Graph, Value
from flaxlap._src.ir.origins import Origins
from flaxlap._src.passes.normalise import normalise
from flaxlap._src.passes.plan import plan
from flaxlap._src.passes.recognise import recognise


def only_wanted(wanted: Sequence[bool], xs: Sequence[Operand]) -> list[Operand]:
    """Drops the derivatives of the operands that are not wanted."""
    return [x if is_wanted else value_of(x) for is_wanted, x in zip(wanted, xs)]


def _recognised(
    jaxpr: versions.Jaxpr,
    fixed: Sequence[jax.Array | None],
    context: Context,
    wanted: Sequence[bool],
    outer: Sequence[Value] = (),
) -> Graph:
    return recognise(normalise(jaxpr, fixed, wanted, context.session, context.origins, context.source, outer))


def _fixed(args: Sequence[Operand]) -> list[jax.Array | None]:
    return [None if is_jet(x) else value_of(x) for x in args]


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
    graph = _recognised(jaxpr, _fixed(args), context, wanted, outer)
    planned = plan(graph, restart.limit(context.algebra.metric), context.expects_accelerator)
    jets = [x for x in args if is_jet(x)]
    return only_wanted(wanted, interpreter.evaluate(planned, jets, context))


class Planner:
    """Takes a jaxpr through the first two passes once. It can then be planned and run under any metric.

    `fixed` holds None for each argument that will be a jet. All contexts must share one session.
    """

    def __init__(
        self,
        jaxpr: versions.Jaxpr,
        fixed: Sequence[jax.Array | None],
        context: Context,
        wanted: Sequence[bool],
    ) -> None:
        self._wanted = wanted
        self._origins = Origins()
        graph = _recognised(jaxpr, fixed, dataclasses.replace(context, origins=self._origins), wanted)
        plan_graph = functools.partial(plan, graph, for_accelerator=context.expects_accelerator)
        self._plan_for_limit = functools.cache(plan_graph)

    def plan(self, context: Context) -> Graph:
        return self._plan_for_limit(restart.limit(context.algebra.metric))

    def run(self, jets: Sequence[Operand], context: Context) -> list[Operand]:
        """Returns the outputs: jets for the wanted ones that vary, and arrays for the rest."""
        aliases = None if context.algebra.metric is None else Aliases()
        context = dataclasses.replace(context, aliases=aliases, origins=self._origins)
        outputs = only_wanted(self._wanted, interpreter.evaluate(self.plan(context), jets, context))
        return [dispatch.resolved(y, context) for y in outputs]


def run(
    jaxpr: versions.Jaxpr, args: Sequence[Operand], context: Context, wanted: Sequence[bool] | None = None
) -> list[Operand]:
    """Returns the outputs of `jaxpr`: jets for the wanted ones that vary, and arrays for the rest."""
    if wanted is None:
        wanted = [True] * len(versions.closed(jaxpr).out_avals)
    return Planner(jaxpr, _fixed(args), context, wanted).run([x for x in args if is_jet(x)], context)


def apply(fn: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Evaluates a JAX function on pytrees of jets and arrays."""
    leaves, tree = jax.tree.flatten(args)
    positions = [position for position, leaf in enumerate(leaves) if is_jet(leaf)]
    jets = [leaves[position] for position in positions]

    def of_jets(*values: jax.Array) -> Any:
        return fn(*tree.unflatten(trees.replaced(leaves, positions, values)))

    jaxpr, shapes = jax.make_jaxpr(of_jets, return_shape=True)(*(x.value for x in jets))
    return jax.tree.structure(shapes).unflatten(run(jaxpr, jets, context))
