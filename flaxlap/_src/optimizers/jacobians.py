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

# A change of the parameters, by their indices.
Step = dict[int, jax.Array]

# Multiplying two Gram matrices and adding them up takes as long as this many more features would.
_PASS_OVER_GRAM = 64


class KernelRows(NamedTuple):
    """A factored kernel's part of J, which is the sum over rows of a g^T.

    Both arrays are [row, sample, output, feature]. The inputs a have size 1 for the output if that makes no
    difference, and g is the gradient at the layer's outputs.
    """

    inputs: jax.Array
    outputs: jax.Array


class BatchJacobian(NamedTuple):
    """J, as a column for each real number of most parameters, and as rows for the factored kernels."""

    columns: jax.Array  # [sample, output, real parameter]
    factored: dict[int, KernelRows]

    def as_matrix(self, kernels: Sequence[int]) -> gram.Matrix:
        """Joins the columns and these factored kernels, in the form that `gram` multiplies."""
        return [[self.columns[None]], *(self.factored[kernel] for kernel in kernels)]


def weighted(x: jax.Array, weights: jax.Array, axis: int = 0) -> jax.Array:
    """Multiplies each sample along `axis` by its weight. A weight of zero gives zero even for NaN."""
    weights = weights.reshape(-1, *[1] * (x.ndim - axis - 1))
    return jnp.where(weights == 0, 0, x * weights)


def _row_count(layer: Layer) -> int:
    return sum(use.rows for use in layer.uses)


def real_size(array: jax.Array) -> int:
    """Returns how many real numbers an array holds."""
    return jnp.size(array) * (2 if jnp.iscomplexobj(array) else 1)


def _suits_rows(block: KernelBlock, graph: ModelGraph, layer: Layer | None) -> bool:
    """Tells whether one program, in which the kernel makes `layer`, is best served by that layer's rows."""
    if layer is None:
        return not graph.reads(block.kernel)
    ins, outs = block.sizes
    # Unless the kernel is also used transposed, all pairs of outputs share one product of the inputs.
    is_transposed = any(use.transposed for use in layer.uses)
    sharing = 1 if is_transposed else graph.result.aval.size**2
    work_from_rows = _row_count(layer) ** 2 * (ins / sharing + outs + _PASS_OVER_GRAM) / 2
    return work_from_rows < ins * outs and layer.exact and layer.block == block


def cheaper_as_rows(
    graphs: Sequence[ModelGraph], layers: Sequence[Sequence[Layer]]
) -> dict[int, KernelBlock]:
    """Chooses the kernels whose Gram matrix takes less work from rows, and is exact, in all the programs."""
    layers_by_kernel = []
    candidates = {}
    for program_layers in layers:
        by_kernel = {layer.block.kernel: layer.without_bias() for layer in program_layers}
        layers_by_kernel.append(by_kernel)
        candidates.update({kernel: layer.block for kernel, layer in by_kernel.items()})

    chosen = {}
    for kernel, block in candidates.items():
        if block.kind == "embed" or math.prod(block.stack) != 1:
            continue
        kernel_layers = [by_kernel.get(kernel) for by_kernel in layers_by_kernel]
        if all(_suits_rows(block, graph, layer) for graph, layer in zip(graphs, kernel_layers)):
            chosen[kernel] = block
    return chosen


@dataclasses.dataclass(frozen=True)
class Basis:
    """How the parameters are divided between J's columns and its factored part."""

    parts: Parts
    blocks: Mapping[int, KernelBlock]
    dtype: np.dtype  # It is always a real dtype.

    @property
    def others(self) -> list[int]:
        """The indices of the parameters that have columns."""
        return [i for i in range(len(self.parts.params)) if i not in self.blocks]

    def _wide(self, x: jax.Array) -> jax.Array:
        return x.astype(np.result_type(self.dtype, np.complex64) if jnp.iscomplexobj(x) else self.dtype)

    def in_own_precision(self, step: Step) -> Step:
        """Rounds a step that was computed in a wider dtype."""
        return {index: self._wide(x) for index, x in step.items()}

    def to_vector(self, arrays: Mapping[int, jax.Array]) -> jax.Array:
        """Returns the real numbers that J's columns stand for."""
        return models.real_vector([jnp.zeros(0, self.dtype), *(self._wide(arrays[i]) for i in self.others)])

    def from_vector(self, vector: jax.Array) -> Step:
        """Undoes `to_vector`, which puts the imaginary parts after all the real ones."""
        params = self.parts.params
        order = self.others + [i for i in self.others if jnp.iscomplexobj(params[i])]
        ends = np.cumsum([jnp.size(params[i]) for i in order], dtype=int)
        step: Step = {}
        for index, piece in zip(order, jnp.split(vector, ends)):
            piece = piece.reshape(jnp.shape(params[index]))
            step[index] = lax.complex(step[index], piece) if index in step else piece
        return step

    def _factored(self, layers: Sequence[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer.block.kernel in self.blocks]

    def numbers_per_sample(self, graph: ModelGraph, layers: Sequence[Layer]) -> int:
        """Returns an upper estimate of what `measure` holds, as if the compiler fused nothing."""
        forward = graph.numbers_per_sample()
        columns = sum(real_size(self.parts.params[i]) for i in self.others)
        factored = sum(_row_count(layer) * sum(layer.block.sizes) for layer in self._factored(layers))
        backward = forward + 3 * columns + 3 * factored
        return forward + graph.result.aval.size * backward

    def _stacked_rows(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """Joins the arrays [sample, output, ..., feature] of a layer's uses into one with the rows first."""
        outputs = max(x.shape[1] for x in arrays)
        by_row = []
        for x in arrays:
            x = self._wide(x).reshape(*x.shape[:2], -1, x.shape[-1])
            x = jnp.broadcast_to(x, (len(x), outputs, *x.shape[2:]))
            by_row.append(jnp.moveaxis(x, 2, 0))
        return jnp.concatenate(by_row)

    def measure(
        self, graph: ModelGraph, layers: Sequence[Layer], batch: Any, weights: jax.Array
    ) -> tuple[jax.Array, BatchJacobian]:
        """Returns the program's results [sample, output], and their derivative times each sample's weight."""
        layers = [layer.without_bias() for layer in self._factored(layers)]
        samples = len(weights)
        outputs = graph.result.aval.size
        each_output = jnp.broadcast_to(jnp.eye(outputs), (samples, outputs, outputs))
        results, layer_rows, gradients = rows.measure(
            graph, layers, self.others, self.parts, batch, each_output
        )
        # A complex gradient g moves the output by Re(g d). Weighting before joining saves a copy of J.
        pieces = {index: weighted(self._wide(g).conj(), weights) for index, g in gradients.items()}
        columns = jax.vmap(jax.vmap(self.to_vector, axis_size=outputs), axis_size=samples)(pieces)

        factored = {}
        for layer, uses in zip(layers, layer_rows):
            a = self._stacked_rows([use.inputs for use in uses])
            g = self._stacked_rows([use.outputs for use in uses])
            factored[layer.block.kernel] = KernelRows(weighted(a, weights != 0, 1), weighted(g, weights, 1))
        return results.astype(self.dtype), BatchJacobian(columns, factored)

    def times(self, jacobian: BatchJacobian, step: Mapping[int, jax.Array]) -> jax.Array:
        """Returns J step, as [sample, output]. Like the products below, it has this basis's precision."""
        columns = jacobian.columns
        vector = self.to_vector(step)
        # A matrix product in a wider dtype would first copy all the columns. A sum converts them as it reads.
        total = columns @ vector if columns.dtype == self.dtype else (columns * vector).sum(-1)
        for kernel, (a, g) in jacobian.factored.items():
            block = self.blocks[kernel]
            matrix = block.to_matrices(self._wide(step[kernel])).reshape(block.sizes)
            total += (self._wide(a) @ matrix * g).real.sum((0, -1))
        return total

    def columns_transposed_times(self, jacobian: BatchJacobian, v: jax.Array) -> jax.Array:
        """Returns the part of J^T v that belongs to the columns, as one vector."""
        if jacobian.columns.dtype == self.dtype:
            return jnp.einsum("no,noi->i", v, jacobian.columns)
        return (jacobian.columns * v[..., None]).sum((0, 1))

    def transposed_times(self, jacobian: BatchJacobian, v: jax.Array) -> Step:
        """Returns J^T v, for each parameter on which J depends."""
        step = self.from_vector(self.columns_transposed_times(jacobian, v))
        for kernel, (a, g) in jacobian.factored.items():
            g = g * v[..., None]
            g = g.sum(2, keepdims=True) if a.shape[2] == 1 else g
            matrix = jnp.einsum("rnoi,rnoj->ij", self._wide(a), g)
            step[kernel] = self.blocks[kernel].from_matrices(matrix.conj(), self.parts.params[kernel].shape)
        return step
