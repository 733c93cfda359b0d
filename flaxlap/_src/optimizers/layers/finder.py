"""Sorts a program's parameters into layers, scales and shifts, and the rest."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src import errors, versions
from flaxlap._src.optimizers.layers import blocks, products, views
from flaxlap._src.optimizers.layers.blocks import Block
from flaxlap._src.optimizers.layers.graph import Graph, Node, Value
from flaxlap._src.optimizers.layers.products import Product
from flaxlap._src.optimizers.layers.views import View, Views

_ARITHMETIC = ("mul", "div", "add", "sub", "neg")


class _Bias(NamedTuple):
    view: View  # with places [slot, out]
    node: Node  # that adds it
    position: int


class _Candidate(NamedTuple):
    product: Product
    view: View
    scales: list[View]  # with places [slot, in, 1] or [slot, 1, out]
    bias: _Bias | None


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """One product with a layer's kernel, and where in the block its rows belong."""

    product: Product
    view: View
    scales: list[View]
    slots: np.ndarray
    slot_shifts: list[tuple[Value, np.ndarray]]  # tables of what each traced index adds to the slots
    ins: np.ndarray
    outs: np.ndarray
    # It contracts the block's outputs, as the layer's reverse pass does. So a and g change places.
    transposed: bool
    bias: _Bias | None

    @property
    def loops(self) -> tuple[int, ...]:
        return tuple(node.eqn.params["length"] for node in self.product.node.within if node.name == "scan")

    @property
    def rows(self) -> int:
        return math.prod(self.loops) * math.prod(self.product.sizes[:2])


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    block: Block
    uses: list[Use]
    loose: bool = False  # the result also depends on the kernel outside these products
    exact: bool = True  # the rows add up to the kernel's gradient

    def without_bias(self) -> "Layer":
        return dataclasses.replace(self, block=dataclasses.replace(self.block, bias=None))


def _bias_after(product: Product, seen: Views) -> _Bias | None:
    """A parameter that is added to each row of the product, before anything else reads it."""
    node: Node | None = product.node
    y = product.y
    if product.node.name == "tag":
        position = 3
    else:
        while (node := y.readers[0] if len(y.readers) == 1 else None) and node.name in views.REARRANGEMENTS:
            y = node.outputs[0]
        if not node or node.name != "add" or node.outputs[0].aval.shape != y.aval.shape:
            return None
        position = 1 - node.inputs.index(y)
    if not node or position >= len(node.inputs) or node.within != product.node.within:
        return None
    found, (own, *_) = seen.parameter(node.inputs[position]), seen.factors(y)
    if not found or found[1] or own.source is not product.y:
        return None
    places = np.empty(product.y.aval.size, int)
    places[own.places] = found[0].places
    rows = product.output_rows(places.reshape(product.y.aval.shape))
    return (
        None
        if (rows != rows[0]).any()
        else _Bias(dataclasses.replace(found[0], places=rows[0]), node, position)
    )


def _candidate(product: Product, seen: Views) -> _Candidate | None:
    if not product.y.aval.size or not product.ins or not (found := seen.parameter(product.kernel)):
        return None
    view, scales = found[0], []
    if product.x in seen.near and any(own.source is view.source for own in seen.factors(product.x)):
        return None  # a Gram matrix of the kernel
    for scale in found[1]:
        places = product.matrices(scale.places)
        sides = [places[:, :, :1]] * (product.kind != "embed") + [places[:, :1]]
        if (side := next((side for side in sides if (places == side).all()), None)) is None:
            return None
        scales.append(dataclasses.replace(scale, places=side.copy()))
    biased = product.kind != "embed" and all(s.places.shape[2] == 1 for s in scales)
    return _Candidate(product, view, scales, _bias_after(product, seen) if biased else None)


def _use(block: Block, candidate: _Candidate) -> Use | None:
    """The candidate as rows of `block`, if it treats the kernel as a stack of those matrices."""
    product, view, scales, bias = candidate
    if (product.kind == "embed") != (block.kind == "embed"):
        return None
    places = product.matrices(view.places)
    slots, ins, outs = block.locate(places)
    shifts = []
    for index, table in view.shifts:
        moved, *others = block.locate(places[0, 0, 0] + table)
        if any((other != other[0]).any() for other in others):
            return None
        shifts.append((index, moved - moved[0]))
    for transposed in (False, True)[: 1 + (block.kind != "embed")]:
        a, b = (own.swapaxes(1, 2) if transposed else own for own in (ins, outs))
        if (slots == slots[:, :1, :1]).all() and (a == a[:1, :, :1]).all() and (b == b[:1, :1]).all():
            edges = slots[:, 0, 0].copy(), shifts, a[0, :, 0].copy(), b[0, 0].copy()
            return Use(product, view, scales, *edges, transposed, None if transposed else bias)
    return None


def _same_number(first: Value, second: Value) -> bool:
    """Whether two values are sure to be equal: they are one, or the same operations make them of one."""
    pending, compared = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in compared:
            continue
        compared.add(pair)
        if a.aval != b.aval:
            return False
        if a.node is None or b.node is None:
            if not (_is_concrete(a) and _is_concrete(b)):
                return False
            if np.asarray(a.constant).tobytes() != np.asarray(b.constant).tobytes():
                return False
        elif _same_operation(a.node, b.node) and a.node.outputs.index(a) == b.node.outputs.index(b):
            pending += zip(a.node.inputs, b.node.inputs)
        else:
            return False
    return True


def _is_concrete(value: Value) -> bool:
    is_array = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_array and not jax.dtypes.issubdtype(value.aval.dtype, jax.dtypes.extended)


def _same_operation(a: Node, b: Node) -> bool:
    if a.bodies or a.eqn.effects or len(a.inputs) != len(b.inputs):
        return False
    return (a.name, a.eqn.primitive, a.eqn.params) == (b.name, b.eqn.primitive, b.eqn.params)


def _is_last_row(block: Block, use: Use, bias: View) -> bool:
    """Whether the bias is laid out as [*stack, out], and is picked from the stack as the kernel is."""
    outs = block.sizes[1]
    if bias.source.aval.size != math.prod(block.stack) * outs or len(bias.shifts) != len(use.slot_shifts):
        return False
    if (bias.source.aval.dtype.kind == "c") != (use.view.source.aval.dtype.kind == "c"):
        return False
    for (bias_index, bias_table), (kernel_index, slot_table) in zip(bias.shifts, use.slot_shifts):
        if not (np.array_equal(bias_table, slot_table * outs) and _same_number(bias_index, kernel_index)):
            return False
    return np.array_equal(bias.places, use.slots[:, None] * outs + use.outs)


def _layer(graph: Graph, kernel: int, candidates: Sequence[_Candidate]) -> Layer | None:
    tags = [own for own in candidates if own.product.node.name == "tag"]
    candidates = tags or candidates

    def rank(own: _Candidate) -> tuple[bool, ...]:
        return own.product.x not in graph.per_sample, own.product.kind != "embed", own.bias is None

    for first in sorted(candidates, key=rank):
        if (block := blocks.block_of(first.product, first.view, kernel)) and _use(block, first):
            uses = [use for own in candidates if (use := _use(block, own))]
            biases = {
                use.bias.view.source if _is_last_row(block, use, use.bias.view) else None
                for use in uses
                if use.bias
            }
            bias = biases.pop() if len(biases) == 1 else None
            return Layer(dataclasses.replace(block, bias=graph.params[bias] if bias else None), uses)
    return None


def _dependence(graph: Graph, cuts: dict[tuple[Node | None, int], int]) -> dict[Value, int]:
    """The parameters by which each value has a derivative, as bits. `cuts` has bits that an operand drops."""

    def passes(value: Value, position: int) -> int:
        inexact = not hasattr(value.aval, "dtype") or jnp.issubdtype(value.aval.dtype, jnp.inexact)
        stops = not inexact or (value.node and value.node.name == "stop_gradient")
        return 0 if stops else ~cuts.get((value.node, position), 0)

    return graph.spread({value: 1 << i for value, i in graph.params.items()}, passes)


def find_layers(graph: Graph) -> list[Layer]:
    """The layers, in the order of their kernels."""
    seen, wanted = Views(graph), collections.defaultdict(list)
    for node in graph.nodes:
        if own := next(filter(None, (_candidate(p, seen) for p in products.products(node))), None):
            wanted[graph.params[own.view.source]].append(own)
    found = [layer for kernel in sorted(wanted) if (layer := _layer(graph, kernel, wanted[kernel]))]
    cuts: dict[tuple[Node | None, int], int] = {}
    for layer in found:
        for use in layer.uses:
            cuts[use.product.node, use.product.position] = 1 << layer.block.kernel
            if use.bias and layer.block.bias is not None:
                cuts[use.bias.node, use.bias.position] = 1 << layer.block.bias
    depends = _dependence(graph, cuts)
    outside = depends.get(graph.result, 0)
    claims = collections.Counter(i for layer in found for i in (layer.block.kernel, layer.block.bias))
    layers = []
    for layer in found:
        kernel, bias = layer.block.kernel, layer.block.bias
        vouched = layer.uses[0].product.node.name == "tag"
        loose = bool(outside >> kernel & 1) and not vouched
        if bias is not None and (claims[bias] > 1 or (outside >> bias & 1 and not vouched)):
            layer = layer.without_bias()
        # Weight normalisation scales a kernel by its own norm, whose derivative the rows leave out.
        normalised = any(depends.get(s.source, 0) >> kernel & 1 for use in layer.uses for s in use.scales)
        if not (loose and layer.block.kind == "embed"):  # there would be a row for each word
            layers.append(dataclasses.replace(layer, loose=loose, exact=not (loose or normalised or vouched)))
    return layers


def _source_line(node: Node) -> str:
    frames = (frame for eqn in (node.eqn, *node.callers) for frame in versions.frames_within_trace(eqn))
    return errors.source_line(errors.without_plumbing(frames))


def obstacle(graph: Graph, layers: Sequence[Layer], param: int) -> str | None:
    """What else the parameter does than to scale or shift; None if it does nothing else."""
    kernels = {(use.product.node, use.product.kernel) for layer in layers for use in layer.uses}
    pending, visited = [graph.body.arguments[param]], set()
    while pending:
        for node in (value := pending.pop()).readers:
            if node is None:
                return "is a result"
            if node in visited or (node, value) in kernels or node.name in ("tag", "stop_gradient"):
                continue
            if node.name not in (*_ARITHMETIC, *views.MOVES):
                return f"is read by `{node.eqn.primitive.name}` at {_source_line(node)}"
            visited.add(node)
            if node.name in views.MOVES or node.outputs[0] not in graph.per_sample:
                pending += node.outputs
    return None
