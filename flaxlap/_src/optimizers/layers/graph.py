"""The program of one sample, with what reads each of its values and what each depends on."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from flaxlap._src import versions
from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.optimizers.layers import opening
from flaxlap._src.optimizers.layers.opening import DenseTag, OpenCond, OpenScan

# A set of the graph's inputs, as the bits of an integer.
Bits = int


def union(sets: Sequence[Bits]) -> Bits:
    return functools.reduce(operator.or_, sets, 0)


class ModelGraph:
    """Indexes the graph of a jaxpr that maps (parameters, other arrays, sample) to one result.

    Attributes:
        root: The outermost graph.
        nodes: The nodes at any depth. Those of a body come before the node that holds it.
        producers: The node that makes each value.
        readers: The nodes that read each value, from last to first and once for each operand. None stands for
            the caller. A loop or a branch counts as reading its inputs and the outputs of its bodies.
        enclosing: The loops and branches around each node, outermost first.
        params: The number of each parameter.
        per_sample: The values that depend on the sample.
    """

    def __init__(self, jaxpr: versions.Jaxpr, param_count: int, other_count: int) -> None:
        self.root = opening.opened(jaxpr)
        (self.result,) = self.root.outputs
        self.params = {value: number for number, value in enumerate(self.root.inputs[:param_count])}

        self.enclosing: dict[Node, tuple[Node, ...]] = {}
        self._note_nodes(self.root, ())
        self.nodes = list(self.enclosing)
        self.producers: dict[Value, Node] = {}
        self.readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        self.readers[self.result].append(None)
        for node in reversed(self.nodes):
            self.producers.update(dict.fromkeys(node.results, node))
            read = list(node.inputs)
            for body in opening.bodies_of(node):
                read += body.outputs
            for value in read:
                self.readers[value].append(node)

        sample = self.root.inputs[param_count + other_count :]
        dependence = self.dependence(dict.fromkeys(sample, 1))
        self.per_sample = {value for value, bits in dependence.items() if bits}

    def _note_nodes(self, graph: Graph, enclosing: tuple[Node, ...]) -> None:
        for node in graph.nodes:
            for body in opening.bodies_of(node):
                self._note_nodes(body, (*enclosing, node))
            self.enclosing[node] = enclosing

    def reads(self, param: int) -> bool:
        """Tells whether anything reads the parameter with this number."""
        return bool(self.readers[self.root.inputs[param]])

    def loop_lengths(self, node: Node) -> tuple[int, ...]:
        """Returns the number of steps of each loop around `node`."""
        return tuple(outer.op.length for outer in self.enclosing[node] if isinstance(outer.op, OpenScan))

    def numbers_per_sample(self) -> int:
        """Counts the real numbers that the program computes for one sample, over all steps of its loops."""
        count = 0
        for node in self.nodes:
            repeats = math.prod(self.loop_lengths(node))
            for value in self.per_sample.intersection(node.results):
                is_complex = jnp.issubdtype(value.dtype, jnp.complexfloating)
                count += repeats * value.size * (2 if is_complex else 1)
        return count

    def dependence(
        self,
        seeds: Mapping[Value, Bits],
        passes_on: Callable[[Node, Value, list[Bits]], Bits] = lambda node, result, operands: union(operands),
    ) -> dict[Value, Bits]:
        """Carries the bits of some inputs to every value that depends on them.

        `passes_on` gives the bits of a node's result from those of its operands.
        """
        scope: dict[Value, Bits] = {}

        def through_loop(body: Graph, carry: list[Bits]) -> list[Bits]:
            while True:
                outputs = body.evaluate([0, *carry], apply, scope=scope)
                grown = [old | new for old, new in zip(carry, outputs)]
                if grown == carry:
                    return carry + outputs[len(carry) :]
                carry = grown

        def apply(node: Node, operands: list[Bits]) -> list[Bits]:
            if isinstance(node.op, OpenScan):
                return through_loop(node.op.body, operands[: len(node.inputs)])
            if isinstance(node.op, OpenCond):
                outputs = [branch.evaluate([], apply, scope=scope) for branch in node.op.branches]
                return [passes_on(node, y, [operands[0], *bits]) for y, *bits in zip(node.results, *outputs)]
            if isinstance(node.op, DenseTag):
                operands = operands[:1]
            return [passes_on(node, result, operands) for result in node.results]

        inputs = [seeds.get(value, 0) for value in self.root.inputs]
        self.root.evaluate(inputs, apply, lambda constant: 0, scope)
        return scope
