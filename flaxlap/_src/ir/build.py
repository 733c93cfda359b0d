"""Turns a jaxpr into a graph.

`from_jaxpr` inlines plain calls, and makes one node of cheap nodes that are equal. `as_written` does neither.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
from jax.extend.core import Literal
from jax.extend.source_info_util import NameStack

from flaxlap._src import keys, programs, versions
from flaxlap._src.ir import calls, families
from flaxlap._src.ir.constants import Fold, Folded
from flaxlap._src.ir.graph import Graph, Node, Source, Value, is_differentiable
from flaxlap._src.ir.origins import Origins


def key_of(node: Node, operands: Sequence[Hashable]) -> Hashable:
    """Two nodes are equal if this is: they have the same primitive, operands, parameters and settings."""
    return node.op, tuple(operands), keys.key_of(node.params), node.source.equation.ctx


def _have_equal_contents(first: Value, second: Value) -> bool:
    if first.constant is None or second.constant is None:
        return False
    return keys.key_of(first.constant()) == keys.key_of(second.constant())


def are_equal(first: Value, second: Value, producers: Mapping[Value, Node]) -> bool:
    """Tells whether two values are surely equal: they are one, or equal nodes make them of equal values."""
    waiting = [(first, second)]
    compared = set()
    while waiting:
        a, b = waiting.pop()
        if a is b or (a, b) in compared:
            continue
        compared.add((a, b))
        if a.aval != b.aval:
            return False
        if a not in producers or b not in producers:
            if not _have_equal_contents(a, b):
                return False
            continue
        a_node = producers[a]
        b_node = producers[b]
        # The operands are compared in later rounds. Here only their types and the result's position count.
        a_key = key_of(a_node, [x.aval for x in a_node.operands]), a_node.results.index(a)
        b_key = key_of(b_node, [x.aval for x in b_node.operands]), b_node.results.index(b)
        if a_node.has_effects or a_key != b_key:
            return False
        waiting += zip(a_node.operands, b_node.operands)
    return True


def _node_of_equation(source: Source, operands: tuple[Value, ...], results: tuple[Value, ...]) -> Node:
    eqn = source.equation
    function = functools.partial(programs.bind_all, eqn)
    return Node(eqn.primitive, operands, operands, results, source, function, versions.params_of(eqn))


def _is_foldable(node: Node) -> bool:
    """Tells whether the node's results follow from literals alone, wherever the program runs."""
    if not all(x.constant for x in node.operands) or node.source.equation.effects:
        return False
    return node.name not in families.OF_THE_RUN and "axis_name" not in node.params


class Builder:
    """Builds one graph. A subclass may change nodes in `adjust`, and replace them in `expand`."""

    def __init__(self, origins: Origins | None = None) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, jax.Array] = {}
        self.producers: dict[Value, Node] = {}
        self._results_by_key: dict[Hashable, Sequence[Value]] = {}
        self._origins = origins or Origins()

    def adjust(self, node: Node) -> tuple[Node, bool]:
        """Returns the node to use for one that has no results yet, and whether those will vary."""
        if node.name == "stop_gradient":
            return dataclasses.replace(node, inputs=()), False
        return node, bool(node.varying)

    def expand(self, node: Node) -> Sequence[Value] | None:
        """Returns the results of a node with varying operands, if other nodes or none are to give them."""
        equation = node.source.equation
        if calls.kind_of(equation) is not calls.Kind.PLAIN:
            return None
        return self.inline(calls.body_of(equation), node.operands, node.source)

    def constant(self, array: jax.Array, aval: versions.Type, origin: Hashable = None) -> Value:
        """Returns a value for an array that does not depend on the graph's inputs. It may be traced."""
        is_known = not isinstance(array, jax.core.Tracer) and not versions.is_mutable(aval)
        contents = functools.partial(programs.to_host, array) if is_known else None
        value = Value(aval, constant=contents, origin=object() if origin is None else origin)
        self.constants[value] = array
        return value

    def literal(self, atom: Literal) -> Value:
        return self.constant(versions.literal_array(atom), atom.aval)

    def inline(
        self,
        jaxpr: versions.Jaxpr,
        args: Sequence[Value],
        caller: Source | None,
        names: NameStack | None = None,
    ) -> list[Value]:
        """Adds the equations of `jaxpr`, within the name scopes of `caller` unless `names` are given."""
        if names is None:
            names = caller.names if caller else NameStack()
        layer, rule = (caller.layer, caller.rule) if caller else ("", "")
        closed = versions.closed(jaxpr)
        body = closed.jaxpr
        values = {var: self.constant(array, var.aval) for var, array in zip(body.constvars, closed.consts)}
        values.update(zip(body.invars, args, strict=True))

        def read(atom: versions.Atom) -> Value:
            if isinstance(atom, Literal):
                return self.literal(atom)
            return values[atom]

        for eqn in body.eqns:
            source = Source(eqn, caller, names + eqn.source_info.name_stack, layer, rule)
            results = self.add(source, [read(atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in body.outvars]

    def call(self, fn: Callable[..., object], args: Sequence[Value], source: Source) -> list[Value]:
        """Traces `fn`, and inlines it in place of the equation of `source`."""
        with source.equation.ctx.manager:
            jaxpr = jax.make_jaxpr(fn)(*(x.aval for x in args))
        return self.inline(jaxpr, args, source)

    def add(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        """Adds the equation of `source`, and returns its results."""
        node = self.make_node(source, tuple(operands))
        results = self.expand(node) if node.varying else None
        if results is not None:
            return results
        if node.varying and node.name in families.CHEAP:
            results = self._results_by_key.setdefault(key_of(node, node.operands), node.results)
            if results is not node.results:
                return results
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.results, node))
        return node.results

    def make_node(self, source: Source, operands: tuple[Value, ...]) -> Node:
        eqn = source.equation
        node, varies = self.adjust(_node_of_equation(source, operands, ()))
        depends = any(x.depends for x in operands)
        fold = Fold(node.function, operands) if _is_foldable(node) else None
        results = []
        for position, var in enumerate(eqn.outvars):
            is_constant = fold is not None and not versions.varying_mesh_axes(var.aval)
            contents = Folded(fold, position) if fold and is_constant else None
            origin = self._origins.of(node, var.aval)
            results.append(Value(var.aval, varies and is_differentiable(var.aval), depends, contents, origin))
        return dataclasses.replace(node, results=tuple(results))

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value], goals: Sequence[Value]) -> Graph:
        """Returns the graph, without the nodes that nothing reads."""
        graph = Graph(tuple(inputs), self.constants, tuple(self.nodes), tuple(outputs), tuple(goals))
        return graph.rewritten()


class Transcriber(Builder):
    """Makes one node of each equation. It inlines, merges and folds nothing."""

    def literal(self, atom: Literal) -> Value:
        value = super().literal(atom)
        self.constants[value] = atom.val  # A Python number has a weak type, which an array would lose.
        return value

    def add(self, source: Source, operands: Sequence[Value]) -> Sequence[Value]:
        results = tuple(Value(var.aval) for var in source.equation.outvars)
        self.nodes.append(_node_of_equation(source, tuple(operands), results))
        return results


def as_written(jaxpr: versions.Jaxpr) -> Graph:
    """Returns the graph with a node for each equation of `jaxpr`, in order, even if nothing reads it."""
    builder = Transcriber()
    inputs = tuple(Value(aval) for aval in versions.closed(jaxpr).in_avals)
    outputs = tuple(builder.inline(jaxpr, inputs, None))
    return Graph(inputs, builder.constants, tuple(builder.nodes), outputs, outputs)


def from_jaxpr(jaxpr: versions.Jaxpr) -> Graph:
    """Returns the graph of `jaxpr`, as a function of all its arguments."""
    builder = Builder()
    inputs = [Value(aval, varies=True, depends=True) for aval in versions.closed(jaxpr).in_avals]
    outputs = builder.inline(jaxpr, inputs, None)
    return builder.finish(inputs, outputs, outputs)
