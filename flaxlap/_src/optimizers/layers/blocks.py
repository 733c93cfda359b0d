"""How a kernel's entries make a stack of matrices."""

import dataclasses
import itertools
import math

import jax
import numpy as np

from flaxlap._src.optimizers.layers.products import Axes, Product
from flaxlap._src.optimizers.layers.views import View

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Block:
    """Parameters are named by their index."""

    kind: str
    kernel: int
    shape: Shape  # the kernel's, with an axis split where the layer splits it
    in_axes: Axes
    out_axes: Axes
    bias: int | None = None

    @property
    def stack_axes(self) -> Axes:
        return tuple(a for a in range(len(self.shape)) if a not in self.in_axes + self.out_axes)

    @property
    def stack(self) -> Shape:
        return tuple(self.shape[a] for a in self.stack_axes)

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of inputs, with the bias as the last, and of outputs."""
        ins, outs = (math.prod(self.shape[a] for a in axes) for axes in (self.in_axes, self.out_axes))
        return ins + (self.bias is not None), outs

    def to_matrices(self, kernel: jax.Array) -> jax.Array:
        """[*stack, in, out]"""
        kernel = kernel.reshape(self.shape).transpose(self.stack_axes + self.in_axes + self.out_axes)
        return kernel.reshape(*self.stack, -1, self.sizes[1])

    def from_matrices(self, matrices: jax.Array, shape: Shape) -> jax.Array:
        order = self.stack_axes + self.in_axes + self.out_axes
        return matrices.reshape([self.shape[a] for a in order]).transpose(np.argsort(order)).reshape(shape)

    def locate(self, places: np.ndarray) -> list[np.ndarray]:
        """The slot in the stack, the input and the output of each of these places in the kernel."""

        def along(axes: Axes) -> np.ndarray:
            index = np.zeros((1,) * len(self.shape), np.int32)
            for a in axes:
                coordinate = np.arange(self.shape[a], dtype=np.int32)
                index = index * self.shape[a] + coordinate.reshape(-1, *[1] * (len(self.shape) - a - 1))
            return np.broadcast_to(index, self.shape).ravel()[places]

        return [along(axes) for axes in (self.stack_axes, self.in_axes, self.out_axes)]


def lines(places: np.ndarray) -> list[np.ndarray]:
    """The three edges of an array [slot, in, out] that meet at its first entry."""
    return [places[:, 0, 0], places[0, :, 0], places[0, 0, :]]


def _split_axes(shape: Shape, strides: set[int]) -> list[tuple[int, int]]:
    """The sizes of axes that have those strides too, where they can, each with the axis that it came from."""
    found = []
    for axis, size in enumerate(shape):
        low = math.prod(shape[axis + 1 :])
        cuts = [size * low]
        for stride in sorted(strides, reverse=True):
            if low < stride < cuts[-1] and cuts[-1] % stride == stride % low == 0:
                cuts.append(stride)
        found += [(above // below, axis) for above, below in itertools.pairwise([*cuts, low])]
    return found


def block_of(product: Product, view: View, kernel: int) -> Block | None:
    """The block in which this product contracts the input axes."""
    edges, whole = lines(product.matrices(view.places)), view.source.aval.shape
    if not product.ins or any(len(np.unique(edge)) < len(edge) for edge in edges[1:]):
        return None
    moving = [edge for edge in edges if len(edge) > 1] + [table for _, table in view.shifts]
    axes = _split_axes(whole, {abs(int(edge[1] - edge[0])) for edge in moving})
    shape = tuple(size for size, _ in axes)
    if len(shape) < 2:
        return None
    roles = []
    for edge, own in zip(edges[1:], (product.ins, product.outs)):
        # The slowest first. An axis of which one entry is left is known by its name alone.
        changes = [int(np.argmax(c != c[0])) for c in np.unravel_index(edge, shape)]
        named = {view.axes[a] for a in own if view.places.shape[a] == 1}
        found = [a for a, (_, origin) in enumerate(axes) if changes[a] or origin in named]
        roles.append(tuple(sorted(found, key=lambda a: -changes[a])))
    block = Block(product.kind, kernel, shape, roles[0], roles[1])
    # A vector that is cut into several kernels would make one huge matrix.
    cut = shape != whole and block.sizes != product.sizes[2:]
    return None if cut or {*roles[0]} & {*roles[1]} else block
