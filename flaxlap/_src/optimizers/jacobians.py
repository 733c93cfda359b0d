"""The derivative J of a batch's outputs by the parameters, with wide layers kept as their rows."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.optimizers import gram, models
from flaxlap._src.optimizers.layers import rows
from flaxlap._src.optimizers.layers.blocks import KernelBlock
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.models import Parts

Step = dict[int, jax.Array]  # by the parameter's index

# Multiplying two Gram matrices and adding them up takes as long as this many more features would.
_PASS_OVER_GRAM = 64


class Factored(NamedTuple):
    """A kernel's part of J: the sum over rows of a g^T, for arrays [row, sample, output, feature]."""

    inputs: jax.Array  # with size 1 for the output, if that makes no difference
    outputs: jax.Array


class Jacobian(NamedTuple):
    columns: jax.Array  # [sample, output, real parameter], for the kernels that are not factored and the rest
    factored: dict[int, Factored]

    def as_matrix(self, kernels: Sequence[int]) -> gram.Matrix:
        """The columns, and these factored kernels, as the parts of a Gram matrix."""
        return [[self.columns[None]], *(self.factored[kernel] for kernel in kernels)]


def weighted(x: jax.Array, weights: jax.Array, axis: int = 0) -> jax.Array:
    """Multiplies each sample along `axis` by its weight. A weight of zero gives zero even for NaN."""
    weights = weights.reshape(-1, *[1] * (x.ndim - axis - 1))
    return jnp.where(weights == 0, 0, x * weights)


def _row_count(layer: Layer) -> int:
    return sum(use.rows for use in layer.uses)


def cheaper_as_rows(
    graphs: Sequence[ModelGraph], layers: Sequence[Sequence[Layer]]
) -> dict[int, KernelBlock]:
    """The kernels whose Gram matrix takes less work from rows, and is the same, in all these programs."""
    found = [{layer.block.kernel: layer.without_bias() for layer in own} for own in layers]
    blocks = {kernel: layer.block for own in found for kernel, layer in own.items()}

    def suits(block: KernelBlock, graph: ModelGraph, layer: Layer | None) -> bool:
        if layer is None:
            return not graph.reads(block.kernel)
        (ins, outs), outputs = block.sizes, graph.result.aval.size
        shared = 1 if any(use.transposed for use in layer.uses) else outputs**2
        cheaper = _row_count(layer) ** 2 * (ins / shared + outs + _PASS_OVER_GRAM) / 2 < ins * outs
        return cheaper and layer.exact and layer.block == block

    return {
        kernel: block
        for kernel, block in blocks.items()
        if block.kind != "embed" and math.prod(block.stack) == 1
        if all(suits(block, graph, own.get(kernel)) for graph, own in zip(graphs, found))
    }


@dataclasses.dataclass(frozen=True)
class Basis:
    """How the parameters are divided between a Jacobian's columns and its factored part."""

    parts: Parts
    blocks: Mapping[int, KernelBlock]
    dtype: np.dtype  # real

    @property
    def others(self) -> list[int]:
        return [i for i in range(len(self.parts.params)) if i not in self.blocks]

    def _wide(self, x: jax.Array) -> jax.Array:
        return x.astype(np.result_type(self.dtype, np.complex64) if jnp.iscomplexobj(x) else self.dtype)

    def in_own_precision(self, step: Step) -> Step:
        return {index: self._wide(x) for index, x in step.items()}

    def to_vector(self, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """The real numbers that a Jacobian's columns stand for."""
        return models.real_vector([jnp.zeros(0, self.dtype), *(self._wide(arrays[i]) for i in self.others)])

    def from_vector(self, vector: jax.Array) -> dict[int, jax.Array]:
        params = {i: self.parts.params[i] for i in self.others}
        order = [*params, *(i for i, p in params.items() if jnp.iscomplexobj(p))]
        arrays: dict[int, jax.Array] = {}
        for i, piece in zip(
            order, jnp.split(vector, np.cumsum([jnp.size(params[i]) for i in order], dtype=int))
        ):
            piece = piece.reshape(jnp.shape(params[i]))
            arrays[i] = lax.complex(arrays[i], piece) if i in arrays else piece
        return arrays

    def numbers_per_sample(self, graph: ModelGraph, layers: Sequence[Layer]) -> int:
        """An upper estimate of what `measure` holds, as if the compiler fused nothing."""
        made = graph.numbers_per_sample()
        columns = sum(
            jnp.size(p) * (1 + jnp.iscomplexobj(p)) for p in map(self.parts.params.__getitem__, self.others)
        )
        factored = sum(_row_count(x) * sum(x.block.sizes) for x in layers if x.block.kernel in self.blocks)
        return made + graph.result.aval.size * (made + 3 * columns + 3 * factored)

    def measure(
        self, graph: ModelGraph, layers: Sequence[Layer], batch: Any, weights: jax.Array
    ) -> tuple[jax.Array, Jacobian]:
        """The program's results [sample, output], and their derivative times each sample's weight."""
        layers = [layer.without_bias() for layer in layers if layer.block.kernel in self.blocks]
        outputs = graph.result.aval.size
        every = jnp.broadcast_to(jnp.eye(outputs), (len(weights), outputs, outputs))
        results, found, each = rows.measure(graph, layers, self.others, self.parts, batch, every)
        # A complex gradient g moves the output by Re(g d).
        vector = lambda _, own: self.to_vector({i: g.conj() for i, g in own.items()})
        columns = weighted(jax.vmap(jax.vmap(vector))(results, each), weights)

        def joined(arrays: Sequence[jax.Array]) -> jax.Array:
            lead = len(weights), max(x.shape[1] for x in arrays)
            flat = [self._wide(x).reshape(*x.shape[:2], -1, x.shape[-1]) for x in arrays]
            return jnp.concatenate(
                [jnp.moveaxis(jnp.broadcast_to(x, lead + x.shape[2:]), 2, 0) for x in flat]
            )

        factored = {}
        for layer, own in zip(layers, found):
            a, g = joined([r.inputs for r in own]), joined([r.outputs for r in own])
            factored[layer.block.kernel] = Factored(weighted(a, weights != 0, 1), weighted(g, weights, 1))
        return results.astype(self.dtype), Jacobian(columns, factored)

    def times(self, jacobian: Jacobian, step: Mapping[int, jax.Array]) -> jax.Array:
        """J step, as [sample, output]. Like the products below, it is computed in this basis's precision."""
        columns, vector = jacobian.columns, self.to_vector(step)
        # A matrix product in a wider dtype would first copy all the columns. A sum converts them as it reads.
        total = columns @ vector if columns.dtype == self.dtype else (columns * vector).sum(-1)
        for kernel, (a, g) in jacobian.factored.items():
            block = self.blocks[kernel]
            matrix = block.to_matrices(self._wide(step[kernel])).reshape(block.sizes)
            total += (self._wide(a) @ matrix * g).real.sum((0, -1))
        return total

    def columns_transposed_times(self, jacobian: Jacobian, v: jax.Array) -> jax.Array:
        if jacobian.columns.dtype == self.dtype:
            return jnp.einsum("no,noi->i", v, jacobian.columns)
        return (jacobian.columns * v[..., None]).sum((0, 1))

    def transposed_times(self, jacobian: Jacobian, v: jax.Array) -> Step:
        """J^T v, for each parameter on which J depends."""
        step = self.from_vector(self.columns_transposed_times(jacobian, v))
        for kernel, (a, g) in jacobian.factored.items():
            g = g * v[..., None]
            g = g.sum(2, keepdims=True) if a.shape[2] == 1 else g
            matrix = jnp.einsum("rnoi,rnoj->ij", self._wide(a), g)
            step[kernel] = self.blocks[kernel].from_matrices(matrix.conj(), self.parts.params[kernel].shape)
        return step
