"""Finds a number in the residual that is tr(W H) plus other terms, for a W that is known only at run time.

Such a number is linear in the Hessian H, so transposing the nodes between them gives W. The pass then carries
one second derivative, in place of one for each pair of inputs.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.residuals import elements, following, moves
from flaxlap._src.residuals.following import Reads
from flaxlap._src.residuals.moves import BatchAxes
from flaxlap._src.residuals.passes import Pass, tensor_of

_PRODUCTS = ("div", "dot_general", "mul")
# These are linear in the given operands together.
_SUMS = {
    "add": [0, 1],
    "add_any": [0, 1],
    "neg": [0],
    "reduce_sum": [0],
    "scatter-add": [0, 2],
    "sub": [0, 1],
}


def _zeros(like: Value) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(like.aval))


def _summands(node: Node, linear: Sequence[int]) -> list[int]:
    """Returns the operands that the node is linear in, along with `linear`. The rest are coefficients."""
    if node.name in _PRODUCTS:
        is_divisor = node.name == "div" and linear[0] == 1
        return [] if is_divisor else [linear[0]]
    if elements.keeps_values(node):
        return [0]
    # A gather may put NaN where a position is out of range, and W would not show that.
    if node.params.get("fill_value"):
        return []
    return _SUMS.get(node.name) or moves.moved_operands(node)


@dataclasses.dataclass(frozen=True)
class WeightedSum:
    """The nodes through which all second derivatives of a pass flow into one number for each sample."""

    calls: Pass
    hessians: Sequence[Node]
    nodes: Sequence[Node]
    total: Value
    axes: BatchAxes  # The batch axes of the total.
    coefficients: Sequence[Value]  # The other operands that W depends on.
    summands: Sequence[Value]  # The other operands that are only added.
    component: int  # The one component of the field whose second derivatives are read.
    is_diagonal: bool

    @property
    def rows(self) -> int:
        return self.calls.input_count + 2

    @property
    def output(self) -> int:
        return next(output for output, numbers in self.calls.components.items() if self.component in numbers)

    def of_component(self, x: jax.Array) -> jax.Array:
        """Picks the component from an array whose last axes are those of its output."""
        rank = self.calls.first.program.jaxpr.out_avals[self.output].ndim
        flat = x.reshape(*x.shape[: x.ndim - rank], -1)
        return flat[..., self.calls.components[self.output].index(self.component)]

    def _total(self, given: Mapping[Value, jax.Array]) -> jax.Array:
        """Runs the nodes. What is not given is zero, and is formed only where it joins something else."""
        arrays = dict(given)
        for node in self.nodes:
            is_zero = [x not in arrays for x in node.operands]
            if any(is_zero) and all(is_zero[i] for i in _summands(node, [is_zero.index(True)])):
                continue
            operands = [arrays[x] if x in arrays else _zeros(x) for x in node.operands]
            arrays.update(zip(node.results, node.apply(*operands)))
        return arrays[self.total] if self.total in arrays else _zeros(self.total)

    def matrix(self, *coefficients: jax.Array) -> list[jax.Array]:
        """Computes W, or its diagonal, for each sample."""

        def total(*hessians: jax.Array) -> jax.Array:
            given = dict(zip(self.coefficients, coefficients))
            given.update(zip([node.results[0] for node in self.hessians], hessians))
            return self._total(given).sum()

        zeros = [_zeros(node.results[0]) for node in self.hessians]
        gradients = jax.grad(total, range(len(zeros)))(*zeros)
        size = self.calls.input_count
        blocks = []
        for node, gradient in zip(self.hessians, gradients):
            tensor = tensor_of(node)
            if tensor.output == self.output:
                ranges = [self.calls.inputs[operand] for operand in tensor.by]
                padding = [(0, 0)] * len(tensor.mapped) + [(own.start, size - own.stop) for own in ranges]
                blocks.append(jnp.pad(self.of_component(gradient), padding))
        matrix = functools.reduce(jnp.add, blocks)
        return [jnp.diagonal(matrix, axis1=-2, axis2=-1) if self.is_diagonal else matrix]

    def with_laplacian(self, laplacian: jax.Array, *others: jax.Array) -> list[jax.Array]:
        """Computes the total from tr(W H), the coefficients and the summands."""
        rest = self._total(dict(zip([*self.coefficients, *self.summands], others)))
        trace = self.of_component(laplacian).astype(rest.dtype)
        axes = [axis for axis in self.axes if axis is not None]
        lined_up = trace.reshape([rest.shape[axis] for axis in axes]).transpose(np.argsort(axes))
        return [rest + lined_up.reshape(rest.shape)]


def _second_derivatives(reads: Reads, calls: Pass) -> tuple[np.ndarray, bool]:
    """Returns the components whose second derivatives are read, and whether none of those is mixed."""
    components = []
    is_diagonal = True
    for linear in reads.arrays.values():
        first, second = np.divmod(linear.sums.monomial, calls.input_count + 1)
        components.append(linear.sums.component[first > 0])
        is_diagonal &= bool((first == second)[first > 0].all())
    return np.unique(np.concatenate(components)), is_diagonal


def _descendants(graph: Graph, calls: Pass) -> set[Value]:
    found = {node.results[0] for node in calls.nodes}
    for node in graph.nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


def find(graph: Graph, calls: Pass, reads: Reads) -> WeightedSum | None:
    """Returns the sum, or None if there is none or if its W depends on the field itself."""
    # W has to be computed before the pass, and a node with an effect must not change its place.
    if calls.order != 2 or any(node.has_effects for node in graph.nodes):
        return None
    components, is_diagonal = _second_derivatives(reads, calls)
    if len(components) != 1:
        return None
    after_pass = _descendants(graph, calls)
    hessians = [node for node in calls.nodes if len(tensor_of(node).by) == 2]
    last_reader = {x: node for node in graph.nodes for x in node.operands}

    # These hold second derivatives, and have a reader still to come.
    unfinished = {node.results[0]: calls.batch_axes for node in hessians}
    nodes: list[Node] = []
    coefficients: list[Value] = []
    summands: list[Value] = []
    for node in graph.nodes:
        axes_of = {position: unfinished[x] for position, x in enumerate(node.operands) if x in unfinished}
        if not axes_of:
            continue
        added = _summands(node, list(axes_of))
        placement = following.place_from_operands(node, axes_of)
        if not set(axes_of) <= set(added) or placement is None or elements.is_complex(node.results[0]):
            return None
        nodes.append(node)
        for position, x in enumerate(node.operands):
            if position not in axes_of:
                (summands if position in added else coefficients).append(x)
            elif last_reader[x] is node and x not in graph.outputs:
                unfinished.pop(x, None)
        for x, axes in zip(node.results, placement[len(node.operands) :]):
            if x in last_reader or x in graph.outputs:
                unfinished[x] = axes

        total, axes = next(iter(unfinished.items()))
        if len(unfinished) == 1 and math.prod(moves.sample_shape(total.shape, axes)) == 1:
            if not after_pass.isdisjoint(coefficients):
                return None
            return WeightedSum(
                calls, hessians, nodes, total, axes, coefficients, summands, int(components[0]), is_diagonal
            )
    return None
