"""Sorts a program's parameters into layers, scales and shifts, and the rest."""

import collections
import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from flaxlap._src import errors
from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.optimizers.layers import blocks, uses, views
from flaxlap._src.optimizers.layers.blocks import KernelBlock
from flaxlap._src.optimizers.layers.graph import Bits, ModelGraph, union
from flaxlap._src.optimizers.layers.opening import DenseTag
from flaxlap._src.optimizers.layers.uses import Candidate, Use

_ARITHMETIC = ("mul", "div", "add", "sub", "neg")


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A kernel, with all the products that use it as the same matrices."""

    block: KernelBlock
    uses: list[Use]
    loose: bool = False  # The result also depends on the kernel outside these products.
    exact: bool = True  # The rows add up to the kernel's gradient.

    def without_bias(self) -> "Layer":
        return dataclasses.replace(self, block=dataclasses.replace(self.block, bias=None))


def _common_bias(graph: ModelGraph, block: KernelBlock, layer_uses: Sequence[Use]) -> int | None:
    """Returns the number of the bias, if all uses that add one add the same, as a last row of the block."""
    biases = set()
    for use in layer_uses:
        if use.bias is None:
            continue
        if not uses.is_last_row(graph, block, use, use.bias.view):
            return None
        biases.add(use.bias.view.source)
    return graph.params[biases.pop()] if len(biases) == 1 else None


def _layer_of(graph: ModelGraph, kernel: int, candidates: Sequence[Candidate]) -> Layer | None:
    """Lets the most telling candidate choose the block, and collects all that fit it."""
    tags = [candidate for candidate in candidates if candidate.product.is_tag]
    candidates = tags or candidates

    def most_telling_first(candidate: Candidate) -> tuple[bool, ...]:
        product = candidate.product
        return product.x not in graph.per_sample, product.kind != "embed", candidate.bias is None

    for chooser in sorted(candidates, key=most_telling_first):
        block = blocks.block_of(chooser.product, chooser.view, kernel)
        if block is None:
            continue
        fitted = [uses.use_of(graph, block, candidate) for candidate in candidates]
        layer_uses = [use for use in fitted if use]
        if not any(use.product is chooser.product for use in layer_uses):
            continue
        return Layer(dataclasses.replace(block, bias=_common_bias(graph, block, layer_uses)), layer_uses)
    return None


def _tentative_layers(graph: ModelGraph) -> list[Layer]:
    """Returns a layer for each kernel, without regard to what else reads its kernel and its bias."""
    seen = views.Views(graph)
    candidates_by_kernel = collections.defaultdict(list)
    for node in graph.nodes:
        candidate = uses.candidate_at(seen, node)
        if candidate:
            candidates_by_kernel[graph.params[candidate.view.source]].append(candidate)
    layers = []
    for kernel in sorted(candidates_by_kernel):
        layer = _layer_of(graph, kernel, candidates_by_kernel[kernel])
        if layer:
            layers.append(layer)
    return layers


def _derivatives_outside(graph: ModelGraph, layers: Sequence[Layer]) -> dict[Value, Bits]:
    """Finds the parameters by which each value has a derivative that the layers' rows do not hold."""
    in_rows: dict[tuple[Node, int], Bits] = {}  # The key is a node and the position of one of its operands.
    for layer in layers:
        for use in layer.uses:
            in_rows[use.product.node, use.product.position] = 1 << layer.block.kernel
            if use.bias and layer.block.bias is not None:
                in_rows[use.bias.node, use.bias.position] = 1 << layer.block.bias

    def passes_on(node: Node, result: Value, operands: list[Bits]) -> Bits:
        if not any(operands):
            return 0
        is_discrete = hasattr(result.aval, "dtype") and not jnp.issubdtype(result.dtype, jnp.inexact)
        if is_discrete or node.name == "stop_gradient":
            return 0
        return union([bits & ~in_rows.get((node, position), 0) for position, bits in enumerate(operands)])

    return graph.dependence({value: 1 << number for value, number in graph.params.items()}, passes_on)


def find_layers(graph: ModelGraph) -> list[Layer]:
    """Returns the layers, in the order of their kernels."""
    tentative = _tentative_layers(graph)
    outside = _derivatives_outside(graph, tentative)
    claims: collections.Counter[int | None] = collections.Counter()
    for layer in tentative:
        claims.update([layer.block.kernel, layer.block.bias])

    def reaches(param: int, value: Value) -> bool:
        return bool(outside[value] & (1 << param))

    layers = []
    for layer in tentative:
        kernel = layer.block.kernel
        bias = layer.block.bias
        # A tag comes after the user's own product, and vouches for it.
        is_tagged = layer.uses[0].product.is_tag
        is_loose = reaches(kernel, graph.result) and not is_tagged
        if is_loose and layer.block.kind == "embed":
            continue  # It would have a row for each word.
        if bias is not None:
            is_bias_loose = reaches(bias, graph.result) and not is_tagged
            if claims[bias] > 1 or is_bias_loose:
                layer = layer.without_bias()
        # Weight normalisation scales a kernel by its own norm, whose derivative the rows leave out.
        scales = [scale.source for use in layer.uses for scale in use.scales]
        is_normalised = any(reaches(kernel, scale) for scale in scales)
        is_exact = not (is_loose or is_normalised or is_tagged)
        layers.append(dataclasses.replace(layer, loose=is_loose, exact=is_exact))
    return layers


def obstacle(graph: ModelGraph, layers: Sequence[Layer], param: int) -> str | None:
    """Says what else the parameter does than to scale or shift. Returns None if it does nothing else."""
    kernel_reads: set[tuple[Node, Value]] = set()
    for layer in layers:
        kernel_reads.update((use.product.node, use.product.kernel) for use in layer.uses)
    waiting = [graph.root.inputs[param]]
    visited = set()
    while waiting:
        value = waiting.pop()
        for node in graph.readers[value]:
            if node is None:
                return "is a result"
            passes_no_derivative = isinstance(node.op, DenseTag) or node.name == "stop_gradient"
            if node in visited or (node, value) in kernel_reads or passes_no_derivative:
                continue
            if node.name not in _ARITHMETIC and node.name not in views.MOVES:
                line = errors.source_line(node.source.stack)
                return f"is read by `{node.source.equation.primitive.name}` at {line}"
            visited.add(node)
            # Once arithmetic has joined it to the sample, the parameter has done its work.
            if node.name in views.MOVES or node.results[0] not in graph.per_sample:
                waiting += node.results
    return None
