"""Decides which block of the Fisher matrix each parameter belongs to."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.optimizers.kfac import tracking
from flaxlap._src.optimizers.kfac.tags import Moments
from flaxlap._src.optimizers.kfac.tracking import Tracked, Use

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Kronecker:
    """A stack of blocks A (x) G, for a kernel and its bias. Parameters are named by their index."""

    kind: str
    kernel: int
    bias: int | None
    shape: Shape  # of the kernel
    in_axes: Shape
    out_axes: Shape
    groups: int
    manual: bool

    @property
    def stack_axes(self) -> Shape:
        return tuple(a for a in range(len(self.shape)) if a not in self.in_axes + self.out_axes)

    @property
    def stack(self) -> Shape:
        return (*(self.shape[a] for a in self.stack_axes), *[self.groups] * (self.groups > 1))

    @property
    def sizes(self) -> tuple[int, int]:
        """The orders of A and G."""
        ins, outs = (math.prod(self.shape[a] for a in axes) for axes in (self.in_axes, self.out_axes))
        return ins + (self.bias is not None), outs // self.groups

    def moment_shapes(self, stack: Shape) -> Moments:
        ins, outs = self.sizes
        return Moments(
            (*stack, ins) if self.kind == "embed" else (*stack, ins, ins), (*stack, outs, outs), stack
        )

    def probe_shapes(self) -> Moments:
        """With an axis for each of the kernel's, so that whatever slices the kernel can slice them."""
        stack = [size if a in self.stack_axes else 1 for a, size in enumerate(self.shape)]
        return self.moment_shapes((*stack, self.groups))

    def to_matrices(self, params: Sequence[jax.Array]) -> jax.Array:
        """[*stack, in, out], with the bias as a last row."""
        outs = self.sizes[1]
        kernel = params[self.kernel].transpose(self.stack_axes + self.in_axes + self.out_axes)
        kernel = kernel.reshape(*kernel.shape[: len(self.stack_axes)], -1, self.groups, outs)
        kernel = kernel.swapaxes(-2, -3).reshape(*self.stack, -1, outs)
        if self.bias is None:
            return kernel
        return jnp.concatenate([kernel, params[self.bias].reshape(*self.stack, 1, outs)], -2, kernel.dtype)

    def from_matrices(self, matrices: jax.Array, params: Sequence[jax.Array]) -> dict[int, jax.Array]:
        order = self.stack_axes + self.in_axes + self.out_axes
        kernel = matrices if self.bias is None else matrices[..., :-1, :]
        kernel = kernel.reshape(-1, self.groups, *kernel.shape[-2:]).swapaxes(1, 2)
        parts = {self.kernel: kernel.reshape([self.shape[a] for a in order]).transpose(np.argsort(order))}
        if self.bias is not None:
            parts[self.bias] = matrices[..., -1, :].reshape(params[self.bias].shape)
        return parts


def block_of(use: Use, shapes: Sequence[Shape]) -> Kronecker | None:
    """The block that this use alone calls for; None if it is complex, or takes a part of the features."""
    kernel, product, shape = use.kernel, use.product, shapes[use.kernel.index]
    partial = any(kernel.value.shape[a] != shape[kernel.axes[a]] for a in product.in_axes + product.out_axes)
    if partial or jnp.iscomplexobj(use.x) or not jnp.issubdtype(use.y.dtype, jnp.floating):
        return None
    ins, outs = (tuple(kernel.axes[a] for a in axes) for axes in (product.in_axes, product.out_axes))
    block = Kronecker(product.kind, kernel.index, None, shape, ins, outs, product.groups, use.manual)
    if isinstance(bias := use.bias, Tracked):
        whole = shapes[bias.index]
        stacked_first = bias.axes == tuple(range(len(whole)))[len(whole) - len(bias.axes) :]
        if stacked_first and math.prod(whole) == math.prod(block.stack) * block.sizes[1]:
            return dataclasses.replace(block, bias=bias.index)
    return block


class _Survey:
    def __init__(self, shapes: Sequence[Shape]) -> None:
        self.shapes = shapes
        self.wanted: dict[int, set[Kronecker | None]] = collections.defaultdict(
            set
        )  # by each parameter's uses
        self.loose: set[int] = set()

    def tagged(self, use: Use) -> jax.Array:
        block = block_of(use, self.shapes)
        self.wanted[use.kernel.index].add(block)
        if isinstance(use.bias, Tracked):
            self.wanted[use.bias.index].add(block)
        return use.y

    def untagged(self, index: int) -> None:
        self.loose.add(index)

    def agreed(self, index: int, **ignoring: Any) -> Kronecker | None:
        block, *others = {b and dataclasses.replace(b, **ignoring) for b in self.wanted[index]}
        return None if others or not block or (index in self.loose and not block.manual) else block

    def blocks(self) -> tuple[Kronecker, ...]:
        found = []
        for index in sorted(self.wanted):
            whole, alone = self.agreed(index), self.agreed(index, bias=None)
            if alone and alone.kernel == index and math.prod(alone.shape):
                joined = whole and whole.bias is not None and self.agreed(whole.bias) == whole
                found.append(whole if whole and joined else alone)
        return tuple(found)


def find_blocks(jaxpr: Any, count: int) -> tuple[Kronecker, ...]:
    """The Kronecker blocks of a jaxpr whose first `count` arguments are the parameters.

    A kernel gets one only if all its uses are tagged, and agree. Its bias joins on the same terms.
    """
    survey = _Survey([aval.shape for aval in jaxpr.in_avals[:count]])

    def evaluate(*args: jax.Array) -> list[jax.Array]:
        params = [Tracked(p, None, i, tuple(range(p.ndim))) for i, p in enumerate(args[:count])]
        return tracking.run(jaxpr, [*params, *args[count:]], survey)

    jax.eval_shape(evaluate, *jaxpr.in_avals)
    return survey.blocks()
