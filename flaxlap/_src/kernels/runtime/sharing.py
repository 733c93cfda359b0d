"""Counts an op's work, and finds the part of it that the samples of a batch share.

A kernel does all of an op's work for each sample. Under `vmap`, XLA does each step only for the batch axes
that the step depends on. Where many samples share a costly step, such as the trunk of a DeepONet that every
input function is evaluated on, the kernel would lose by any factor.
"""

import collections
import math
from collections.abc import Sequence

import jax

from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Graph, Node

# Costs are in multiply-adds of a matrix product.
_COST_OF_ELEMENT = 8  # A step pays this for each element that it writes.
_COST_OF_COPY = 32  # A copy pays this for each element that it writes to memory and reads back.
_FREE = frozenset(["broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "transpose"])
_FACTORISATIONS = frozenset(["cholesky", "custom_linear_solve", "lu", "qr", "triangular_solve"])

# A kernel may add this share to the work that XLA would do. It usually makes up for that much.
_MOST_WASTE = 0.25
# A symbolic size is taken to be this large.
_UNKNOWN_SIZE = 1024
# In a backward pass, each thread copies the weights and sums a gradient of its own. Once the weights outgrow
# the cache, the forward pass must use each of them so many times to repay that.
_MOST_WEIGHTS_IN_CACHE = 1 << 19
_LEAST_USES_OF_A_WEIGHT = 512

Sources = frozenset[int]  # The positions of the operands that a value depends on.


def _size(shape: Shape) -> int:
    return math.prod(_UNKNOWN_SIZE if jax.export.is_symbolic_dim(size) else size for size in shape)


def _cost(node: Node) -> int:
    if not node.results or node.name in _FREE:
        return 0
    shape = node.results[0].shape
    cost_of_element = _COST_OF_ELEMENT
    if node.name == "dot_general":
        (contracted, _), _ = node.params["dimension_numbers"]
        cost_of_element += _size(tuple(node.operands[0].shape[axis] for axis in contracted))
    elif node.name in _FACTORISATIONS:
        cost_of_element += _size(shape[-1:])
    return cost_of_element * _size(shape)


class Work:
    """The cost of an op on one sample, sorted by the operands that each step depends on.

    The methods that take `batches` get the sizes of each operand's batch axes.

    Attributes:
        factors: The sources and the shape of each factor of each matrix product.
    """

    def __init__(self, graph: Graph) -> None:
        self.factors: list[tuple[Sources, Shape]] = []
        self._costs: collections.Counter[Sources] = collections.Counter()
        self._operand_shapes = [x.shape for x in graph.inputs]
        operands = [frozenset([i]) for i in range(len(graph.inputs))]
        self._result_sources = graph.evaluate(operands, self._count, lambda constant: frozenset())

    def _count(self, node: Node, operands: list[Sources]) -> list[Sources]:
        sources = frozenset().union(*operands)
        self._costs[sources] += _cost(node)
        if node.name == "dot_general":
            self.factors += zip(operands, (x.shape for x in node.operands))
        return [sources] * len(node.results)

    def results_apart_from(self, operands: Sequence[int]) -> list[int]:
        """Returns the positions of the results that depend on some operand, but on none of these."""
        positions = []
        for position, sources in enumerate(self._result_sources):
            if sources and sources.isdisjoint(operands):
                positions.append(position)
        return positions

    def is_wasted(self, batches: Sequence[Shape], has_two_kinds_of_operand: bool) -> bool:
        """Tells whether a kernel would repeat too much of the work.

        Some kernels know only two kinds of operand, those that all samples share and those of one sample.
        They leave to XLA what depends only on the first kind, and need a copy of any other for each sample.
        """
        samples = _size(jax.lax.broadcast_shapes(*batches))
        needed = 0
        repeated = 0
        for sources, cost in self._costs.items():
            distinct_samples = _size(jax.lax.broadcast_shapes((), *(batches[i] for i in sources)))
            needed += distinct_samples * cost
            if distinct_samples > 1 or not has_two_kinds_of_operand:
                repeated += (samples - distinct_samples) * cost
        if has_two_kinds_of_operand:
            for batch, shape in zip(batches, self._operand_shapes):
                if 1 < _size(batch) < samples:
                    repeated += samples * _size(shape) * _COST_OF_COPY
        return repeated > _MOST_WASTE * needed

    def repays_weights(self, batches: Sequence[Shape]) -> bool:
        """Tells whether the batch has enough work for a backward kernel, given the matrices it shares."""
        weights = 0
        for batch, shape in zip(batches, self._operand_shapes):
            if _size(batch) == 1 and len(shape) == 2:
                weights += _size(shape)
        cost = _size(jax.lax.broadcast_shapes(*batches)) * self._costs.total()
        return weights <= _MOST_WEIGHTS_IN_CACHE or cost >= _LEAST_USES_OF_A_WEIGHT * weights
