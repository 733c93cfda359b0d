"""The graphs that the kernel runs: the work of one sample, its backward pass, and the values between them."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from flaxlap._src import keys, meshes, programs, versions
from flaxlap._src.ir import build, calls
from flaxlap._src.ir.graph import Graph, Node, Source, Value
from flaxlap._src.kernels.fused import picks
from flaxlap._src.kernels.fused.primitives import COSTLY
from flaxlap._src.kernels.fused.translation import is_literal, is_view, knows
from flaxlap._src.kernels.runtime.op import (
    ArrayFunction,
    kernel_p,
    pull_back,
    traced_reference,
    varying_alike,
)

# A product that sums at least this many terms is loaded sooner than computed again.
_LEAST_DEPTH_TO_SAVE = 16


def traced(fn: ArrayFunction, like: Sequence[Any]) -> versions.Jaxpr:
    """Traces `fn` on arrays with the shapes and dtypes of `like`, but on no mesh."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(fn)(*types)


def evaluate(graph: Graph, *args: jax.Array) -> list[jax.Array]:
    """Runs the graph on arrays, which may lie on another mesh than those that it was traced with."""

    def apply(node: Node, operands: list[jax.Array]) -> Sequence[jax.Array]:
        # `explain` finds the layers of a network by these name scopes.
        names = source_info_util.current_name_stack() + node.source.names
        with source_info_util.user_context(node.source.equation.source_info.traceback, name_stack=names):
            return node.function(*varying_alike(operands, operands))

    return graph.evaluate(args, apply)


def _changes_nothing(equation: versions.Equation) -> bool:
    name = equation.primitive.name
    if name == "pvary":
        return True  # `evaluate` makes the operands of a node vary over the mesh where they must.
    if name == "reshard":
        # Under `pmap` or a mesh, JAX's transposes move whole arrays between the mesh and no mesh.
        return not any(meshes.is_split(var.aval) for var in (*equation.invars, *equation.outvars))
    if name not in ("slice", "squeeze", "convert_element_type", "copy"):
        return False
    before = equation.invars[0].aval
    after = equation.outvars[0].aval
    return (before.shape, before.dtype, before.weak_type) == (after.shape, after.dtype, after.weak_type)


class _SampleBuilder(build.Builder):
    """Builds a graph that says nothing of meshes, and in which any two equal nodes or constants are one.

    So a backward pass that repeats the forward pass finds that pass's values, even those of its products.
    """

    def __init__(self, *, opens_ops: bool = True, opens_rules: bool = False) -> None:
        super().__init__()
        self._opens_ops = opens_ops
        self._opened_calls = [calls.Kind.PLAIN, calls.Kind.CUSTOM_JVP] if opens_rules else [calls.Kind.PLAIN]
        self._constants_by_key: dict[Hashable, Value] = {}
        self._equal_results: dict[Hashable, Sequence[Value]] = {}

    def constant(self, array: jax.Array, aval: versions.Type, origin: Hashable = None) -> Value:
        key = keys.key_of(array)
        if key not in self._constants_by_key:
            self._constants_by_key[key] = super().constant(array, aval, origin)
        return self._constants_by_key[key]

    def add(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        replacement = self._replacement(source, operands)
        if replacement is not None:
            return replacement
        node = self.make_node(self._without_placement(source), tuple(operands))
        picked = picks.as_slices(node)
        if picked:
            arrays = [x for position, x in enumerate(operands) if position != picks.POSITIONS]
            return self.inline(traced(picked, arrays), arrays, source)
        return self.keep(node)

    def keep(self, node: Node) -> Sequence[Value]:
        """Adds a node as it is, unless an equal one is there. Returns the results of the one that stays."""
        # A primitive that the kernel does not know may draw random numbers, and so differ from its like.
        if knows(node.name):
            results = self._equal_results.setdefault(build.key_of(node, node.operands), node.results)
            if results is not node.results:
                return results
        self.nodes.append(node)
        return node.results

    def keep_constants(self, graph: Graph) -> None:
        for x, array in graph.constants.items():
            self.constants[x] = array
            self._constants_by_key[keys.key_of(array)] = x

    def _replacement(self, source: Source, operands: Sequence[Value]) -> Sequence[Value] | None:
        """Returns the results of an equation that needs no node of its own."""
        equation = source.equation
        if calls.kind_of(equation) in self._opened_calls:
            return self.inline(calls.body_of(equation), operands, source)
        if equation.primitive is kernel_p and self._opens_ops:
            reference = traced_reference(equation.params["site"], [x.aval for x in equation.invars])
            return self.inline(reference, operands, source)
        if _changes_nothing(equation):
            return operands
        if equation.primitive.name == "convert_element_type" and is_literal(operands[0], self.constants):
            # The kernel has no integers, but a literal such as the 0 of `jnp.where` often starts as one.
            aval = equation.outvars[0].aval
            number = np.asarray(self.constants[operands[0]])
            if np.can_cast(number.dtype, aval.dtype, "same_kind"):
                with np.errstate(over="ignore"):
                    return [self.constant(cast(jax.Array, number.astype(aval.dtype)), aval)]
        return None

    def _without_placement(self, source: Source) -> Source:
        """Drops the equation's shardings, and gives it the first node's settings, so that it may equal it."""
        equation = source.equation
        params = dict(equation.params)
        for name in ("sharding", "out_sharding"):
            if name in params:
                params[name] = None
        settings = self.nodes[0].source.equation.ctx if self.nodes else equation.ctx
        return dataclasses.replace(source, equation=equation.replace(params=params, ctx=settings))


def _input(aval: versions.Type) -> Value:
    return Value(aval, varies=True, depends=True)


def from_jaxpr(jaxpr: versions.Jaxpr, shared: Sequence[jax.Array] = ()) -> Graph:
    """Returns the graph of `jaxpr`, with references in place of ops. Custom rules stay.

    `shared` has the first few arguments, which all samples should share. Concrete integers among them may be
    the positions of a gather.
    """
    inputs = []
    for array, aval in zip(shared, jaxpr.in_avals):
        is_known = not isinstance(array, jax.core.Tracer) and not jnp.issubdtype(aval.dtype, jnp.inexact)
        contents = functools.partial(programs.to_host, array) if is_known else None
        inputs.append(Value(aval, varies=True, constant=contents))
    inputs += [_input(aval) for aval in jaxpr.in_avals[len(shared) :]]
    builder = _SampleBuilder()
    return between(builder, inputs, builder.inline(jaxpr, inputs, None))


def with_ops_kept(jaxpr: versions.Jaxpr) -> ArrayFunction:
    """Returns the function of `jaxpr`, for arrays on any mesh. The ops in it may use their own kernels."""

    @functools.cache
    def graph() -> Graph:
        builder = _SampleBuilder(opens_ops=False)
        # No input counts as a sample's, so that gathers stay as XLA runs them best.
        inputs = [Value(aval, varies=True) for aval in jaxpr.in_avals]
        return between(builder, inputs, builder.inline(jaxpr, inputs, None))

    return lambda *args: evaluate(graph(), *args)


def between(whole: Graph | build.Builder, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """Returns the part of `whole` that computes `outputs`, if the values `inputs` are given."""
    given = set(inputs)
    needed = set(outputs) - given
    nodes = []
    for node in reversed(whole.nodes):
        if not needed.isdisjoint(node.results):
            nodes.append(node)
            needed.update(x for x in node.operands if x not in given)
    constants = {x: array for x, array in whole.constants.items() if x in needed}
    return Graph(tuple(inputs), constants, tuple(reversed(nodes)), tuple(outputs), tuple(outputs))


def values_read(graph: Graph) -> set[Value]:
    read = set(graph.outputs)
    for node in graph.nodes:
        read.update(node.operands)
    return read


def _is_worth_saving(node: Node) -> bool:
    if node.name != "dot_general":
        return node.name in COSTLY
    (contracted, _), _ = node.params["dimension_numbers"]
    return math.prod(node.operands[0].shape[axis] for axis in contracted) >= _LEAST_DEPTH_TO_SAVE


def _is_plain_arithmetic(node: Node) -> bool:
    """Tells whether the kernel can run a node on literals itself, and so knows the value of its result."""
    made = [x for x in node.operands if x.ndim] + list(node.results)
    return knows(node.name) and all(x.dtype in (np.float32, np.float64, bool) for x in made)


class SplitWork(NamedTuple):
    """A function in two parts, of which the first is the same for all samples."""

    shared: Graph  # It takes the shared operands.
    rest: Graph  # It takes the results of `shared`, and then the other operands.


class SampleFunction:
    """The work of one sample, and the graphs that follow from it.

    Attributes:
        graph: It keeps the custom rules, so it gives the right derivatives.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._backward_passes: dict[Hashable, Graph] = {}

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        return evaluate(self.graph, *args)

    @functools.cached_property
    def flat(self) -> Graph:
        """The graph that the kernel runs, in which a function with a custom rule is only its body."""
        graph = self.graph
        if not any(node.name == "custom_jvp_call" for node in graph.nodes):
            return graph
        builder = _SampleBuilder(opens_rules=True)
        builder.keep_constants(graph)
        outputs = graph.evaluate(
            graph.inputs,
            lambda node, operands: builder.add(node.source, operands),
            lambda array: builder.constant(array, jax.typeof(array)),
        )
        return between(builder, graph.inputs, outputs)

    @functools.cached_property
    def costly_values(self) -> list[Value]:
        """The values of `flat` that a backward pass would rather load than compute again."""
        return [node.results[0] for node in self.flat.nodes if _is_worth_saving(node)]

    def backward(self, moving: tuple[int, ...], live: tuple[int, ...], saved: Sequence[Value]) -> Graph:
        """Returns the graph that gives the cotangents of the operands at the positions `moving`.

        It takes the operands, the `saved` values, and the cotangents of the results at the positions `live`.
        """
        if (moving, live) not in self._backward_passes:
            self._backward_passes[moving, live] = self._backward_with_nothing_saved(moving, live)
        whole = self._backward_passes[moving, live]
        cotangents = whole.inputs[len(self.graph.inputs) :]
        return between(whole, [*self.graph.inputs, *saved, *cotangents], whole.outputs)

    def _backward_with_nothing_saved(self, moving: tuple[int, ...], live: tuple[int, ...]) -> Graph:
        count = len(self.graph.inputs)

        def pull(*args: jax.Array) -> list[jax.Array]:
            return pull_back(self, args[:count], moving, dict(zip(live, args[count:])))

        # The builder starts with the forward pass, so the backward pass comes to read the values of `flat`.
        builder = _SampleBuilder(opens_rules=True)
        builder.keep_constants(self.flat)
        for node in self.flat.nodes:
            builder.keep(node)
        cotangents = [_input(self.graph.outputs[i].aval) for i in live]
        inputs = [*self.graph.inputs, *cotangents]
        return between(builder, inputs, builder.inline(traced(pull, inputs), inputs, None))

    def split(self, shared: Sequence[bool]) -> SplitWork:
        """Splits off the work that depends only on the operands for which `shared` is true."""
        graph = self.graph
        shared_inputs = [x for x, is_shared in zip(graph.inputs, shared) if is_shared]
        own_inputs = [x for x, is_shared in zip(graph.inputs, shared) if not is_shared]
        literals = {x for x in graph.constants if is_literal(x, graph.constants)}
        same_for_all = {*shared_inputs, *graph.constants}
        handed_over = list(shared_inputs)
        for node in graph.nodes:
            if not same_for_all.issuperset(node.operands):
                continue
            same_for_all.update(node.results)
            if literals.issuperset(node.operands) and _is_plain_arithmetic(node):
                literals.update(node.results)
            elif not is_view(node):  # The kernel makes views itself, so that a matrix is only one operand.
                handed_over += node.results

        read = values_read(between(graph, handed_over + own_inputs, graph.outputs))
        handed_over = [x for x in handed_over if x in read]
        rest = between(graph, handed_over + own_inputs, graph.outputs)
        return SplitWork(between(graph, shared_inputs, handed_over), rest)
