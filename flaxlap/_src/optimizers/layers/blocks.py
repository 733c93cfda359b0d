"""Describes how a kernel's entries make a stack of matrices."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import numpy as np

from flaxlap._src.optimizers.layers.products import Axes, Product
from flaxlap._src.optimizers.layers.views import View

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class KernelBlock:
    """A kernel, seen as matrices [*stack, in, out]. Parameters are named by their numbers."""

    kind: str  # This is "dense", "conv" or "embed".
    kernel: int
    shape: Shape  # This is the kernel's shape, with an axis split where the layer splits it.
    in_axes: Axes
    out_axes: Axes
    bias: int | None = None  # This parameter is one more row of each matrix.

    def _size_along(self, axes: Axes) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def stack_axes(self) -> Axes:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.in_axes + self.out_axes)

    @property
    def stack(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.stack_axes)

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of inputs, with the bias as the last, and the number of outputs."""
        bias_rows = 0 if self.bias is None else 1
        return self._size_along(self.in_axes) + bias_rows, self._size_along(self.out_axes)

    def to_matrices(self, kernel: jax.Array) -> jax.Array:
        """Arranges an array of the kernel's shape as [*stack, in, out]."""
        ordered = kernel.reshape(self.shape).transpose(self.stack_axes + self.in_axes + self.out_axes)
        return ordered.reshape(*self.stack, -1, self._size_along(self.out_axes))

    def from_matrices(self, matrices: jax.Array, shape: Shape) -> jax.Array:
        """Undoes `to_matrices`, for a kernel of this `shape`."""
        order = self.stack_axes + self.in_axes + self.out_axes
        ordered = matrices.reshape([self.shape[axis] for axis in order])
        return ordered.transpose(np.argsort(order)).reshape(shape)

    def _number_along(self, axes: Axes) -> np.ndarray:
        """Numbers the kernel's entries by their coordinates on `axes` alone, and returns that flat."""
        number = np.zeros((1,) * len(self.shape), np.int32)
        for axis in axes:
            later_axes = [1] * (len(self.shape) - axis - 1)
            coordinate = np.arange(self.shape[axis], dtype=np.int32).reshape(-1, *later_axes)
            number = number * self.shape[axis] + coordinate
        return np.broadcast_to(number, self.shape).ravel()

    def locate(self, places: np.ndarray) -> list[np.ndarray]:
        """Returns the slot in the stack, the input and the output of each of these places in the kernel."""
        return [self._number_along(axes)[places] for axes in (self.stack_axes, self.in_axes, self.out_axes)]


Block = KernelBlock  # Pickles of an `Optimizer` hold this name.


class _SplitAxis(NamedTuple):
    size: int
    origin: int  # It is a part of this axis of the parameter.


def _split_axes(shape: Shape, strides: set[int]) -> list[_SplitAxis]:
    """Splits the axes of `shape`, so that as many of `strides` as possible become the stride of an axis."""
    parts = []
    for axis, size in enumerate(shape):
        axis_stride = math.prod(shape[axis + 1 :])
        cuts = [size * axis_stride]
        for stride in sorted(strides, reverse=True):
            lies_within = axis_stride < stride < cuts[-1]
            if lies_within and cuts[-1] % stride == 0 and stride % axis_stride == 0:
                cuts.append(stride)
        for above, below in itertools.pairwise([*cuts, axis_stride]):
            parts.append(_SplitAxis(above // below, axis))
    return parts


def _axes_along(line: np.ndarray, view: View, view_axes: Axes, split: list[_SplitAxis]) -> Axes:
    """Returns the split axes along which a line of places runs, the slowest first.

    The line runs along `view_axes` of the view. If one of those has a single entry left, the places say
    nothing about it, so it is known by the parameter's axis that it came from.
    """
    coordinates = np.unravel_index(line, [part.size for part in split])
    # This is the first step at which each coordinate changes, or 0 if it never does.
    first_change = [int(np.argmax(coordinate != coordinate[0])) for coordinate in coordinates]
    single = {view.axes[axis] for axis in view_axes if view.places.shape[axis] == 1}
    axes = [axis for axis, part in enumerate(split) if first_change[axis] or part.origin in single]
    return tuple(sorted(axes, key=lambda axis: -first_change[axis]))


def _has_repeats(line: np.ndarray) -> bool:
    return len(np.unique(line)) < len(line)


def block_of(product: Product, view: View, kernel: int) -> KernelBlock | None:
    """Returns the block whose input axes are those that the product contracts, if there is one."""
    places = product.matrices(view.places)
    slot_line = places[:, 0, 0]
    in_line = places[0, :, 0]
    out_line = places[0, 0, :]
    if not product.ins or _has_repeats(in_line) or _has_repeats(out_line):
        return None

    lines = [slot_line, in_line, out_line, *(shift.table for shift in view.shifts)]
    strides = {abs(int(line[1] - line[0])) for line in lines if len(line) > 1}
    split = _split_axes(view.source.shape, strides)
    if len(split) < 2:
        return None
    in_axes = _axes_along(in_line, view, product.ins, split)
    out_axes = _axes_along(out_line, view, product.outs, split)
    if set(in_axes) & set(out_axes):
        return None

    block = KernelBlock(product.kind, kernel, tuple(part.size for part in split), in_axes, out_axes)
    # A vector that is cut into several kernels would make one huge matrix.
    is_split = block.shape != view.source.shape
    if is_split and block.sizes != (product.sizes.ins, product.sizes.outs):
        return None
    return block
