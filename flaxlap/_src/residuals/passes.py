"""Finds the calls that share a field and a point. One forward pass serves all of them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import trees, versions
from flaxlap._src.algebra.polynomial import Monomial
from flaxlap._src.ir.graph import Form, Graph, Node, Value, is_differentiable
from flaxlap._src.residuals import moves, tensors
from flaxlap._src.residuals.elements import ElementReader
from flaxlap._src.residuals.sums import Sums
from flaxlap._src.residuals.tensors import CallSite, LeftToAutodiff, Tensor, tensor_p


class ForwardPass(Form):
    """The node that runs a field once, with all the derivatives that the residual reads."""


def tensor_of(node: Node) -> Tensor:
    return node.params["tensor"]


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """The tensors of one field at one point.

    Its inputs are the elements of the operands that any tensor is differentiated by. Its components are the
    elements of the outputs that any tensor is of. Both are numbered in order.
    """

    nodes: Sequence[Node]

    @property
    def first(self) -> Tensor:
        return tensor_of(self.nodes[0])

    @property
    def sites(self) -> list[CallSite]:
        return list(dict.fromkeys(tensor_of(node).site for node in self.nodes))

    @property
    def order(self) -> int:
        return max(len(tensor_of(node).by) for node in self.nodes)

    @property
    def batch_axes(self) -> moves.BatchAxes:
        """The batch axes of the tensors. One of size 1 needs no care, and counts as none."""
        shape = self.nodes[0].results[0].shape
        return tuple(None if shape[level] == 1 else level for level in range(len(self.first.mapped)))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.nodes[0].results[0].shape[: len(self.first.mapped)]

    @functools.cached_property
    def inputs(self) -> dict[int, range]:
        """The numbers of the inputs in each differentiated operand."""
        operands = {operand for node in self.nodes for operand in tensor_of(node).by}
        return _numbered(sorted(operands), self.first.program.jaxpr.in_avals)

    @functools.cached_property
    def components(self) -> dict[int, range]:
        """The numbers of the components in each output that is read."""
        outputs = {tensor_of(node).output for node in self.nodes}
        return _numbered(sorted(outputs), self.first.program.jaxpr.out_avals)

    @functools.cached_property
    def input_count(self) -> int:
        return sum(map(len, self.inputs.values()))

    def sums_of(self, node: Node) -> Sums:
        """Returns a tensor as sums of one term each.

        A monomial is encoded as a number whose digits are its inputs in order, each counted from 1.
        """
        tensor = tensor_of(node)
        base = self.input_count + 1
        if base**self.order > np.iinfo(np.int64).max:
            raise LeftToAutodiff(self.sites, f"it has derivatives of order {self.order} by {base - 1} inputs")
        ranges = [*(self.inputs[operand] for operand in tensor.by), self.components[tensor.output]]
        grids = np.meshgrid(*[np.array(numbers, int) for numbers in ranges], indexing="ij")
        *inputs, component = [grid.ravel() for grid in grids]
        monomial = np.zeros(len(component), int)
        for digit in np.sort(inputs, axis=0):
            monomial = monomial * base + digit + 1
        size = len(component)
        return Sums(size, np.arange(size), np.ones(size), component, monomial, np.empty((size, 0), int))

    def decoded(self, monomial: int) -> Monomial:
        inputs = []
        while monomial:
            monomial, digit = divmod(monomial, self.input_count + 1)
            inputs.append(digit - 1)
        return tuple(reversed(inputs))

    def new_result(self, output: int, leading: Sequence[int] = ()) -> Value:
        """Makes a value with the batch axes, then axes of the sizes `leading`, and then an output's."""
        aval = self.first.program.jaxpr.out_avals[output]
        for size in reversed(leading):
            aval = versions.repeated_type(aval, size)
        operand_types = [x.aval for x in self.nodes[0].operands]
        return Value(tensors.batched_type(aval, operand_types, self.first.mapped))

    def node(
        self, differentiate: Callable[..., list[Any]], results: Sequence[Value], extra: Sequence[Value] = ()
    ) -> Node:
        """Makes the node that runs the pass.

        `differentiate` gets the field as a function of a list of coordinates, that list, and one sample of
        each of `extra`. It returns one sample of each of `results`.
        """
        count = len(self.nodes[0].operands)

        def of_sample(*arrays: jax.Array) -> list[Any]:
            def field(coordinates: list[jax.Array]) -> list[jax.Array]:
                operands = trees.replaced(arrays[:count], self.inputs, coordinates)
                outputs = versions.as_function(self.first.program.jaxpr)(*operands)
                return [outputs[output] for output in self.components]

            return differentiate(
                field, [jnp.asarray(arrays[operand]) for operand in self.inputs], *arrays[count:]
            )

        mapped = tuple((*flags, *[True] * len(extra)) for flags in self.first.mapped)
        operands = (*self.nodes[0].operands, *extra)
        function = tensors.over_samples(of_sample, mapped)
        params = {"sites": self.sites}
        return Node(ForwardPass(), operands, operands, tuple(results), self.nodes[0].source, function, params)


def _numbered(arrays: Sequence[int], avals: Sequence[versions.Type]) -> dict[int, range]:
    numbers = {}
    start = 0
    for array in arrays:
        numbers[array] = range(start, start + math.prod(avals[array].shape))
        start = numbers[array].stop
    return numbers


def _contents_key(x: Value, reader: ElementReader) -> Hashable:
    """Returns a key that arrays share if they copy the same elements, as `z` and `stack([*z])` do."""
    numbers, symbols = reader.of(x, ())
    # A product is not a copy, since it is rounded.
    if (numbers[symbols >= 0] != 1).any():
        return x
    return x.shape, x.dtype, numbers.tobytes(), symbols.tobytes()


def find(graph: Graph) -> list[Pass]:
    """Sorts the tensors of a graph into passes, in the order of their first calls."""
    nodes = [node for node in graph.nodes if node.op is tensor_p]
    variants: dict[Hashable, set[Value]] = {}
    for node in nodes:
        for position, operand in enumerate(node.operands):
            variants.setdefault((tensor_of(node).program, position), set()).add(operand)

    reader = ElementReader(graph)
    contents_key = functools.cache(functools.partial(_contents_key, reader=reader))
    by_call: dict[Hashable, list[Node]] = {}
    for node in nodes:
        tensor = tensor_of(node)
        point = []
        for position, operand in enumerate(node.operands):
            # The weights are the same value in all calls, and too large to be read element by element.
            differs = len(variants[tensor.program, position]) > 1 and is_differentiable(operand.aval)
            point.append(contents_key(operand) if differs else operand)
        by_call.setdefault((tensor.program, tensor.mapped, *point), []).append(node)
    return [Pass(members) for members in by_call.values()]
