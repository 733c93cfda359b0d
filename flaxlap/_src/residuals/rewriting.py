"""Replaces the tensors in a residual's graph by one forward pass for each field and point."""

import dataclasses
import functools
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, programs, versions
from flaxlap._src.interpret.context import Step
from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.residuals import fields, following, operators, passes, reading, weighted
from flaxlap._src.residuals.assembly import Assembly
from flaxlap._src.residuals.elements import NO_SYMBOL, Traced
from flaxlap._src.residuals.operators import Reading
from flaxlap._src.residuals.passes import Pass, tensor_of
from flaxlap._src.residuals.sums import NO_COMPONENT, Sums
from flaxlap._src.residuals.tensors import LeftToAutodiff
from flaxlap._src.residuals.weighted import WeightedSum
from flaxlap._src.transform import laplacian
from flaxlap._src.transform.tracing import UserCall

Field = Callable[[list[jax.Array]], list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one pass runs."""

    calls: Pass
    way: Reading | WeightedSum
    repeats: int  # How often the loops around the pass run it, as far as that is known.


def _choose(graph: Graph, calls: Pass) -> Reading | WeightedSum:
    """Returns the way that carries the fewest rows. Of equal ones, the first has the simplest code."""
    reads = following.follow(graph, calls, through_traced_factors=False)
    ways: list[Reading | WeightedSum | None] = [operators.find(reads, calls)]
    if reads.met_traced_factor:
        reads = following.follow(graph, calls, through_traced_factors=True)
        ways.append(operators.find(reads, calls))
    ways.append(weighted.find(graph, calls, reads))
    possible = [way for way in ways if way is not None]
    if not possible:
        reason = "the residual reads more of its derivatives than one pass can carry"
        raise LeftToAutodiff(calls.sites, reason)
    return min(possible, key=lambda way: way.rows)


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Puts each node after those that it reads, and otherwise keeps their order."""
    producers = {x: position for position, node in enumerate(nodes) for x in node.results}
    missing = [{producers[x] for x in node.operands if x in producers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for position, needed in enumerate(missing):
        for producer in needed:
            readers[producer].append(position)

    ready = [position for position, needed in enumerate(missing) if not needed]
    ordered = []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(nodes[position])
        for reader in readers[position]:
            missing[reader].remove(position)
            if not missing[reader]:
                heapq.heappush(ready, reader)
    return tuple(ordered)


class _Edit:
    """Collects new code for some values of a graph. It becomes nodes, which later passes can follow."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants: dict[Value, jax.Array] = dict(graph.constants)
        self._before: dict[Node, list[Node]] = {}
        self._replaced: set[Value] = set()

    def insert(self, node: Node, before: Node) -> None:
        self._before.setdefault(before, []).append(node)

    def compute(self, fn: Callable[..., list[jax.Array]], operands: Sequence[Value], before: Node) -> Value:
        builder = reading.ResidualBuilder()
        (result,) = builder.call(fn, operands, before.source)
        self._constants.update(builder.constants)
        self._before.setdefault(before, []).extend(builder.nodes)
        return result

    def replace(self, x: Value, fn: Callable[..., list[jax.Array]], operands: Sequence[Value]) -> None:
        """Lets `fn` compute `x`. Its last step is a copy, which takes `x` as its result."""
        producer = self._graph.producer(x)
        assert producer
        self.compute(lambda *arrays: [jnp.copy(fn(*arrays)[0])], operands, producer)
        copy = self._before[producer].pop()
        self.insert(dataclasses.replace(copy, results=(x,), function=lambda array: [array]), producer)
        self._replaced.add(x)

    def finish(self) -> Graph:
        nodes = []
        for node in self._graph.nodes:
            nodes += self._before.get(node, [])
            # The old node makes values that nothing reads, and so is dropped unless it has other results too.
            results = tuple(Value(x.aval) if x in self._replaced else x for x in node.results)
            nodes.append(node if results == node.results else dataclasses.replace(node, results=results))
        return dataclasses.replace(self._graph, constants=self._constants, nodes=_in_order(nodes)).rewritten()


def _as_products(applied: Sums, symbol_of: np.ndarray) -> Sums:
    """Makes each operator's value the first factor of its term. `symbol_of` is by operator and component."""
    is_plain = applied.component == NO_COMPONENT
    first = np.full(len(applied), NO_SYMBOL)
    first[~is_plain] = symbol_of[applied.monomial[~is_plain], applied.component[~is_plain]]
    factors = np.column_stack([first, applied.factors])
    factors[is_plain] = np.roll(factors[is_plain], -1, axis=1)
    return dataclasses.replace(applied, factors=factors)


@dataclasses.dataclass
class Rewriter:
    """Rewrites a graph and the bodies of its loops and branches, and lists what it chose."""

    kernels: str
    journal: list[Step] | None = None
    choices: list[Choice] = dataclasses.field(default_factory=list)

    def _run(
        self, calls: Pass, evaluate: Callable[..., Any], field: Field, coordinates: Any, *options: Any
    ) -> Any:
        backend = None if self.journal is None else jax.default_backend()
        call = UserCall(field, [coordinates], {}, 0, False, backend)
        try:
            return evaluate(call, *options, self.kernels, self.journal)
        except (errors.ArgumentTypeError, errors.ArgumentValueError, errors.UnsupportedError) as error:
            raise LeftToAutodiff(calls.sites, f"one pass is not possible: {error}") from error

    def _replace_values(self, edit: _Edit, calls: Pass, values: Mapping[int, Value]) -> None:
        for node in calls.nodes:
            if not tensor_of(node).by:
                edit.replace(node.results[0], lambda value: [value], [values[tensor_of(node).output]])

    def _by_operators(self, edit: _Edit, calls: Pass, found: Reading) -> None:
        count = len(found.operators)
        # There are no operators at all if everything that the residual reads has cancelled.
        differentiated = {tensor_of(node).output for node in calls.nodes if tensor_of(node).by and count}
        values = {output: calls.new_result(output) for output in calls.components}
        stacks = {output: calls.new_result(output, [count]) for output in sorted(differentiated)}

        def differentiate(field: Field, coordinates: list[jax.Array]) -> list[jax.Array]:
            if not count:
                return field(coordinates)
            own_values, own_stacks = self._run(calls, found.request.evaluate, field, coordinates)
            return [*own_values, *(own for own, output in zip(own_stacks, values) if output in stacks)]

        edit.insert(calls.node(differentiate, [*values.values(), *stacks.values()]), before=calls.nodes[0])
        self._replace_values(edit, calls, values)

        symbols = found.reads.symbols
        symbol_of = np.full((count, sum(map(len, calls.components.values()))), NO_SYMBOL)
        for output, stack in stacks.items():
            own_symbols = symbols.of(Traced(stack, calls.batch_axes))
            symbol_of[:, calls.components[output]] = own_symbols.reshape(count, -1)
        for x, applied in found.applied.items():
            assembly = Assembly(x, found.reads.arrays[x].axes, _as_products(applied, symbol_of), symbols)
            edit.replace(x, assembly, assembly.operands)

    def _by_weights(self, edit: _Edit, calls: Pass, found: WeightedSum) -> None:
        firsts = [node for node in calls.nodes if len(tensor_of(node).by) == 1]
        values = {output: calls.new_result(output) for output in calls.components}
        jacobians = [Value(node.results[0].aval) for node in firsts]
        trace = calls.new_result(found.output)

        def differentiate(field: Field, coordinates: list[jax.Array], matrix: jax.Array) -> list[jax.Array]:
            weights: Any = matrix
            if found.is_diagonal:
                parts = jnp.split(matrix, [numbers.start for numbers in calls.inputs.values()][1:])
                weights = [part.reshape(jnp.shape(x)) for part, x in zip(parts, coordinates)]
            jet = self._run(calls, laplacian.evaluate, field, coordinates, weights)
            outputs = list(calls.components)
            operands = list(calls.inputs)
            own_jacobians = []
            for tensor in map(tensor_of, firsts):
                size, *shape = tensor.shape
                jacobian = jet.jacobian[outputs.index(tensor.output)][operands.index(tensor.by[0])]
                own_jacobians.append(jnp.moveaxis(jacobian.reshape(*shape, size), -1, 0))
            return [*jet.value, *own_jacobians, jet.laplacian[outputs.index(found.output)]]

        matrix = edit.compute(found.matrix, found.coefficients, before=calls.nodes[0])
        results = [*values.values(), *jacobians, trace]
        edit.insert(calls.node(differentiate, results, [matrix]), before=calls.nodes[0])
        self._replace_values(edit, calls, values)
        for node, jacobian in zip(firsts, jacobians):
            edit.replace(node.results[0], lambda jacobian: [jacobian], [jacobian])
        edit.replace(found.total, found.with_laplacian, [trace, *found.coefficients, *found.summands])

    def _rewritten_body(self, param: Any, repeats: int) -> Any:
        """Rewrites the jaxprs in a parameter of a loop, a branch or a checkpoint."""
        if type(param) is tuple:
            return tuple(self._rewritten_body(part, repeats) for part in param)
        if not hasattr(param, "eqns") or not fields.tensors_in(versions.closed(param)):
            return param
        graph = self.rewritten(reading.read(param), repeats)
        # The `jit` keeps the new constants to itself, since the body's own operands must stay as they are.
        jitted = jax.jit(graph.replay)
        body = jax.make_jaxpr(jitted)(*versions.closed(param).in_avals)
        return body if hasattr(param, "consts") else body.jaxpr

    def _with_rewritten_bodies(self, node: Node, repeats: int) -> Node:
        eqn = node.source.equation
        tensors = [tensor for body in versions.sub_jaxprs(eqn) for tensor in fields.tensors_in(body)]
        if not tensors:
            return node
        if eqn.primitive.name not in ("cond", "remat2", "scan", "while"):
            raise LeftToAutodiff([tensor.site for tensor in tensors], f"it is inside `{node.plain_name}`")
        repeats *= eqn.params.get("length", 1)
        params = {name: self._rewritten_body(param, repeats) for name, param in eqn.params.items()}
        function = functools.partial(programs.bind_all, eqn.replace(params=params))
        return dataclasses.replace(node, function=function)

    def rewritten(self, graph: Graph, repeats: int = 1) -> Graph:
        """Rewrites the passes one after another, so that each sees the others' results as plain arrays."""
        nodes = tuple(self._with_rewritten_bodies(node, repeats) for node in graph.nodes)
        graph = dataclasses.replace(graph, nodes=nodes)
        for found in passes.find(graph):
            # An earlier pass may have shown that some of these tensors are never read.
            live = set(graph.nodes)
            calls = Pass([node for node in found.nodes if node in live])
            if not calls.nodes:
                continue
            way = _choose(graph, calls)
            edit = _Edit(graph)
            if isinstance(way, WeightedSum):
                self._by_weights(edit, calls, way)
            else:
                self._by_operators(edit, calls, way)
            graph = edit.finish()
            self.choices.append(Choice(calls, way, repeats))
        return graph
