"""Reads each primitive that can be a layer as y[row, slot] = x[row, slot] @ kernel[slot].

A slot is one matrix of a stack, such as one member of an ensemble or one group of a convolution.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.layers.opening import DenseTag

Axes = tuple[int, ...]
_Array = TypeVar("_Array", np.ndarray, jax.Array)

_CONVOLUTION_GEOMETRY = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")


class ProductSizes(NamedTuple):
    rows: int
    slots: int
    ins: int
    outs: int


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One way to read a node as a layer."""

    kind: str  # This is "dense", "conv" or "embed".
    node: Node
    position: int  # The kernel is this operand of the node.
    x: Value
    stack: Axes  # These three sort the axes of the kernel by their roles.
    ins: Axes
    outs: Axes
    y_order: Axes  # This orders the axes of y as rows, stack and outputs.
    x_order: Axes = ()  # This orders the axes of x as rows, stack and inputs.
    groups: int = 1  # The outputs fall into this many equal parts, each with inputs of its own.

    @property
    def kernel(self) -> Value:
        return self.node.operands[self.position]

    @property
    def y(self) -> Value:
        return self.node.results[0]

    @property
    def is_tag(self) -> bool:
        """Whether the user has declared this layer, with a tag of kfac-jax's."""
        return isinstance(self.node.op, DenseTag)

    @functools.cached_property
    def sizes(self) -> ProductSizes:
        def size_along(axes: Axes) -> int:
            return math.prod(self.kernel.shape[axis] for axis in axes)

        stacked = size_along(self.stack)
        outs = size_along(self.outs)
        rows = self.y.size // (stacked * outs)
        return ProductSizes(rows, stacked * self.groups, size_along(self.ins), outs // self.groups)

    def matrices(self, kernel: _Array) -> _Array:
        """Arranges an array of the kernel's shape as [slot, in, out]."""
        _, slots, ins, outs = self.sizes
        by_group = kernel.transpose(self.stack + self.ins + self.outs).reshape(-1, ins, self.groups, outs)
        return by_group.swapaxes(1, 2).reshape(slots, ins, outs)

    def _patches(self, image: jax.Array) -> jax.Array:
        """Gives each output position its window of the image, by channel first and then by position."""
        geometry = {name: self.node.params[name] for name in _CONVOLUTION_GEOMETRY}
        window = [self.kernel.shape[axis] for axis in self.ins[1:]]
        return lax.conv_general_dilated_patches(image, window, **geometry, precision=lax.Precision.HIGHEST)

    def input_rows(self, x: jax.Array) -> jax.Array:
        """Arranges the input as [row, slot, in]. An embedding's row is its one index."""
        rows, slots, ins, _ = self.sizes
        if self.kind == "embed":
            return jnp.clip(x.astype(np.int32), 0, ins - 1).reshape(rows, 1, 1)
        x = x.astype(self.y.dtype)
        if self.kind == "conv":
            x = self._patches(x)
        x = x.transpose(self.x_order).reshape(rows, -1, ins)
        # The members of an ensemble share their input.
        return jnp.repeat(x, slots // x.shape[1], 1) if x.shape[1] < slots else x

    def output_rows(self, y: np.ndarray) -> np.ndarray:
        """Arranges an array of the result's shape as [row, slot, out]."""
        return y.transpose(self.y_order).reshape(self.sizes.rows, self.sizes.slots, -1)

    def from_output_rows(self, rows: jax.Array) -> jax.Array:
        """Undoes `output_rows`."""
        ordered_shape = [self.y.shape[axis] for axis in self.y_order]
        return rows.reshape(ordered_shape).transpose(np.argsort(self.y_order))


def _scope_of(node: Node) -> str:
    """Returns the node's own name scopes. `einsum` adds its formula to them."""
    return str(node.source.equation.source_info.name_stack)


def _in_order_of_formula(graph: ModelGraph, node: Node, outs: list[int], in_y: dict[int, int]) -> list[int]:
    """Sorts the kernel's output axes as the result of an einsum has them, after its last transposition."""
    for reader in graph.readers[node.results[0]]:
        if reader and reader.name == "transpose" and _scope_of(reader) == _scope_of(node):
            permutation = reader.params["permutation"]
            outs = sorted(outs, key=lambda axis: permutation.index(in_y[axis]))
    return outs


def _dot(graph: ModelGraph, node: Node, position: int) -> Product:
    """Reads a `dot_general` as a layer whose kernel is the operand at `position`."""
    contracted, batch = node.params["dimension_numbers"]
    other = 1 - position
    # The result has the batch axes first, then the free axes of the left operand, then those of the right.
    batch_rank = len(batch[0])
    next_axis = batch_rank
    in_y: list[dict[int, int]] = []  # For each operand, this maps its free axes to those of the result.
    for side, operand in enumerate(node.operands):
        free = [axis for axis in range(operand.ndim) if axis not in (*contracted[side], *batch[side])]
        in_y.append({axis: next_axis + offset for offset, axis in enumerate(free)})
        next_axis += len(free)

    contracted_pairs = sorted(zip(contracted[position], contracted[other]))
    ins = tuple(kernel_axis for kernel_axis, _ in contracted_pairs)
    x_ins = [x_axis for _, x_axis in contracted_pairs]
    outs = list(in_y[position])
    ensemble = []
    if "->" in _scope_of(node):
        outs = _in_order_of_formula(graph, node, outs, in_y[position])
    elif ins and outs and outs[-1] > ins[0]:
        # `vmap` turns several layers that share their input into free axes in front of the contracted ones.
        ensemble = [axis for axis in outs if axis < ins[0]]
        outs = [axis for axis in outs if axis > ins[0]]

    kernel_axes_in_y = [in_y[position][axis] for axis in ensemble + outs]
    y_order = (*in_y[other].values(), *range(batch_rank), *kernel_axes_in_y)
    x_order = (*in_y[other], *batch[other], *x_ins)
    stack = (*batch[position], *ensemble)
    return Product("dense", node, position, node.operands[other], stack, ins, tuple(outs), y_order, x_order)


def _convolution(node: Node) -> list[Product]:
    if node.params["batch_group_count"] != 1:
        return []
    _, (out, *ins), (batch, feature, *spatial) = node.params["dimension_numbers"]
    order = (batch, *spatial, feature)
    groups = node.params["feature_group_count"]
    return [Product("conv", node, 1, node.operands[0], (), tuple(ins), (out,), order, order, groups)]


def _embedding(node: Node) -> list[Product]:
    """Reads a gather as an embedding, if it takes whole rows or whole columns of a matrix."""
    table, indices = node.operands
    numbers = node.params["dimension_numbers"]
    takes_vectors = len(numbers.offset_dims) == 1 and numbers.collapsed_slice_dims == numbers.start_index_map
    if table.ndim != 2 or not takes_vectors or not numbers.start_index_map:
        return []
    (word_axis,) = numbers.start_index_map
    feature_axis = 1 - word_axis
    if node.params["slice_sizes"][feature_axis] != table.shape[feature_axis]:
        return []
    (feature_in_y,) = numbers.offset_dims
    row_axes = [axis for axis in range(indices.ndim) if axis != feature_in_y]
    return [Product("embed", node, 0, indices, (), (word_axis,), (feature_axis,), (*row_axes, feature_in_y))]


def _tagged(node: Node) -> list[Product]:
    y, x, kernel, *_ = node.operands
    shapes_fit = (*x.shape, *y.shape[-1:]) == (*y.shape[:-1], *kernel.shape)
    if kernel.ndim != 2 or not shapes_fit:
        return []
    order = tuple(range(y.ndim))
    return [Product("dense", node, 2, x, (), (0,), (1,), order, order)]


def products(graph: ModelGraph, node: Node) -> list[Product]:
    """Returns the ways in which `node` may be a layer, the likeliest first."""
    if node.name == "dot_general":
        return [_dot(graph, node, 1), _dot(graph, node, 0)]
    if node.name == "conv_general_dilated":
        return _convolution(node)
    if node.name == "gather":
        return _embedding(node)
    return _tagged(node) if isinstance(node.op, DenseTag) else []
