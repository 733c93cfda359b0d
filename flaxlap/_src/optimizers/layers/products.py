"""Each primitive that can be a layer, as y[row, slot] = x[row, slot] @ kernel[slot]."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers.layers.graph import Node, Value

Axes = tuple[int, ...]
Array = TypeVar("Array", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    kind: str
    node: Node
    position: int  # of the kernel among the node's inputs
    x: Value
    stack: Axes  # the kernel's axes, by their roles
    ins: Axes
    outs: Axes
    y_order: Axes  # of y's axes: rows, stack, outs
    x_order: Axes = ()
    groups: int = 1  # equal parts of the outputs, each with inputs of its own

    @property
    def kernel(self) -> Value:
        return self.node.inputs[self.position]

    @property
    def y(self) -> Value:
        return self.node.outputs[0]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The numbers of rows, slots, inputs and outputs."""
        shape = self.kernel.aval.shape
        slots, ins, outs = (math.prod(shape[a] for a in axes) for axes in (self.stack, self.ins, self.outs))
        return self.y.aval.size // (slots * outs), slots * self.groups, ins, outs // self.groups

    def matrices(self, kernel: Array) -> Array:
        """[slot, in, out]"""
        _, slots, ins, outs = self.sizes
        kernel = kernel.transpose(self.stack + self.ins + self.outs).reshape(-1, ins, self.groups, outs)
        return kernel.swapaxes(1, 2).reshape(slots, ins, outs)

    def input_rows(self, x: jax.Array) -> jax.Array:
        """[row, slot, in], or an embedding's indices with a last axis of 1."""
        rows, slots, ins, _ = self.sizes
        if self.kind == "embed":
            return jnp.clip(x.astype(np.int32), 0, ins - 1).reshape(rows, 1, 1)
        x = x.astype(self.y.aval.dtype)
        if self.kind == "conv":  # a patch lists its channels first, then its positions
            names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
            geometry = {name: self.node.eqn.params[name] for name in names}
            window = [self.kernel.aval.shape[a] for a in self.ins[1:]]
            x = lax.conv_general_dilated_patches(x, window, **geometry, precision=lax.Precision.HIGHEST)
        x = x.transpose(self.x_order).reshape(rows, -1, ins)
        return jnp.repeat(x, slots // x.shape[1], 1) if x.shape[1] < slots else x

    def output_rows(self, y: np.ndarray) -> np.ndarray:
        return y.transpose(self.y_order).reshape(*self.sizes[:2], -1)

    def from_output_rows(self, rows: jax.Array) -> jax.Array:
        return rows.reshape([self.y.aval.shape[a] for a in self.y_order]).transpose(np.argsort(self.y_order))


def _dot(node: Node, position: int) -> Product:
    contracted, batch = node.eqn.params["dimension_numbers"]
    free = [
        [a for a in range(x.aval.ndim) if a not in (*contracted[i], *batch[i])]
        for i, x in enumerate(node.inputs)
    ]
    other, first = 1 - position, len(batch[0])
    in_y = [{a: first + i * len(free[0]) + k for k, a in enumerate(free[i])} for i in range(2)]
    pairs = sorted(zip(contracted[position], contracted[other]))
    ins, outs, ensemble = tuple(a for a, _ in pairs), free[position], []
    scope = str(node.eqn.source_info.name_stack)
    if "->" in scope:  # an einsum, whose outputs are in the order of its formula
        for after in node.outputs[0].readers:
            if after and after.name == "transpose" and str(after.eqn.source_info.name_stack) == scope:
                order = after.eqn.params["permutation"]
                outs = sorted(outs, key=lambda a: order.index(in_y[position][a]))
    elif ins and outs and outs[-1] > ins[0]:  # as `vmap` leaves several layers that share their input
        ensemble, outs = [a for a in outs if a < ins[0]], [a for a in outs if a > ins[0]]
    y_order = *in_y[other].values(), *range(first), *(in_y[position][a] for a in ensemble + outs)
    x_order = *free[other], *batch[other], *(a for _, a in pairs)
    stack = *batch[position], *ensemble
    return Product("dense", node, position, node.inputs[other], stack, ins, tuple(outs), y_order, x_order)


def products(node: Node) -> Iterator[Product]:
    """The ways in which `node` may be a layer, the likeliest first."""
    params, shapes = node.eqn.params, [getattr(x.aval, "shape", ()) for x in node.inputs]
    if node.name == "dot_general":
        yield from (_dot(node, position) for position in (1, 0))
    elif node.name == "conv_general_dilated" and params["batch_group_count"] == 1:
        _, (out, *ins), (batch, feature, *spatial) = params["dimension_numbers"]
        order, groups = (batch, *spatial, feature), params["feature_group_count"]
        yield Product("conv", node, 1, node.inputs[0], (), tuple(ins), (out,), order, order, groups)
    elif node.name == "gather" and len(shapes[0]) == 2:
        numbers = params["dimension_numbers"]
        if len(numbers.offset_dims) == 1 and numbers.collapsed_slice_dims == numbers.start_index_map != ():
            (looked_up,), (feature,) = numbers.start_index_map, numbers.offset_dims
            if params["slice_sizes"][1 - looked_up] == shapes[0][1 - looked_up]:
                order = *(a for a in range(len(shapes[1])) if a != feature), feature
                yield Product("embed", node, 0, node.inputs[1], (), (looked_up,), (1 - looked_up,), order)
    elif node.name == "tag":
        y, x, kernel, *_ = shapes
        if len(kernel) == 2 and (*x, *y[-1:]) == (*y[:-1], *kernel):
            order = tuple(range(len(y)))
            yield Product("dense", node, 2, node.inputs[1], (), (0,), (1,), order, order)
