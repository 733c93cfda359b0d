"""Works out how one product uses a parameter as its kernel, and another as its bias."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from flaxlap._src.ir import build
from flaxlap._src.ir.graph import Node, Value
from flaxlap._src.optimizers.layers import products, views
from flaxlap._src.optimizers.layers.blocks import KernelBlock
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.layers.products import Product
from flaxlap._src.optimizers.layers.views import Shift, View, Views

_BIAS_OF_TAG = 3  # A dense tag has its bias as this operand.
_NO_PLACE = -1


class AddedBias(NamedTuple):
    view: View  # Its places are [slot, out].
    node: Node  # This node adds the bias, which is its operand at `position`.
    position: int
    rows: np.ndarray  # This is true for each row of the product that gets the bias.


class Candidate(NamedTuple):
    """A product whose kernel is a view of a parameter."""

    product: Product
    view: View
    scales: list[View]  # These multiply the kernel. Their places are [slot, in, 1] or [slot, 1, out].
    bias: AddedBias | None


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """A product with a layer's kernel, and the place of its rows in the layer's block."""

    product: Product
    view: View
    scales: list[View]
    bias: AddedBias | None
    loops: tuple[int, ...]  # These are the lengths of the loops around the product.
    slots: np.ndarray  # This gives the block's slot for each of the product's, before the shifts.
    slot_shifts: list[Shift]
    ins: np.ndarray  # These two give the block's input and output for each feature of the rows.
    outs: np.ndarray
    # The product contracts the block's outputs, as the layer's reverse pass does. So a and g change places.
    transposed: bool

    @property
    def rows(self) -> int:
        """The number of rows that one sample gives, over all slots and all steps of the loops."""
        sizes = self.product.sizes
        return math.prod(self.loops) * sizes.rows * sizes.slots


def _sole_reader(graph: ModelGraph, value: Value) -> Node | None:
    readers = graph.readers[value]
    return readers[0] if len(readers) == 1 else None


def _additions_after(graph: ModelGraph, product: Product, y: Value) -> list[tuple[Node, int, Value]]:
    """Finds the nodes that add something to `y` or to a piece of it, before anything else reads that.

    Returns each such node, the position of what it adds, and the product's result as it arrives there.
    """
    if product.is_tag:
        has_bias = len(product.node.operands) > _BIAS_OF_TAG
        return [(product.node, _BIAS_OF_TAG, y)] if has_bias else []
    reader = _sole_reader(graph, y)
    while reader and reader.name in views.REARRANGEMENTS:
        y = reader.results[0]
        reader = _sole_reader(graph, y)
    if not reader or graph.enclosing[reader] != graph.enclosing[product.node]:
        return []
    if reader.name in ("split", "unstack"):
        # Where a value is stacked with its derivatives, the value's row alone gets the bias.
        additions = []
        for piece in reader.results:
            additions += _additions_after(graph, product, piece)
        return additions
    if reader.name != "add" or reader.results[0].shape != y.shape:
        return []
    return [(reader, 1 - reader.operands.index(y), y)]


def _as_bias(seen: Views, product: Product, node: Node, position: int, y: Value) -> AddedBias | None:
    """Returns what `node` adds to `y`, if it is a parameter that is added alike to some whole rows."""
    added = seen.parameter(node.operands[position])
    if added is None:
        return None
    bias_view, scales = added
    y_view = seen.factors(y)[0]
    if scales or y_view.source is not product.y:
        return None

    # This gives, for each entry of the product's result, the place in the bias of what is added to it.
    places = np.full(product.y.size, _NO_PLACE)
    places[y_view.places] = bias_view.places
    rows = product.output_rows(places.reshape(product.y.shape))
    gets_bias = (rows != _NO_PLACE).any((1, 2))
    biased = rows[gets_bias]
    if (biased == _NO_PLACE).any() or (biased != biased[0]).any():
        return None
    return AddedBias(dataclasses.replace(bias_view, places=biased[0]), node, position, gets_bias)


def _bias_after(seen: Views, product: Product) -> AddedBias | None:
    """Returns the product's bias. Pieces that get different ones have no bias in common."""
    additions = _additions_after(seen.graph, product, product.y)
    found = [_as_bias(seen, product, *addition) for addition in additions]
    biases = [bias for bias in found if bias]
    return biases[0] if len(biases) == 1 else None


def _by_row_or_column(product: Product, scale: View) -> View | None:
    """Returns the scale with one entry for each of the kernel's inputs or outputs, if it has that form."""
    places = product.matrices(scale.places)
    by_input = places[:, :, :1]
    by_output = places[:, :1, :]
    if product.kind != "embed" and (places == by_input).all():
        return dataclasses.replace(scale, places=by_input.copy())
    if (places == by_output).all():
        return dataclasses.replace(scale, places=by_output.copy())
    return None


def _as_candidate(seen: Views, product: Product) -> Candidate | None:
    if not product.y.size or not product.ins:
        return None
    kernel = seen.parameter(product.kernel)
    if kernel is None:
        return None
    view, factors = kernel
    if seen.has_factor(product.x, view.source):
        return None  # The product is a Gram matrix of the kernel.
    scales = []
    for factor in factors:
        scale = _by_row_or_column(product, factor)
        if scale is None:
            return None
        scales.append(scale)
    # A scale by output would apply to the kernel's rows and not to that of the bias.
    may_have_bias = product.kind != "embed" and all(scale.places.shape[2] == 1 for scale in scales)
    return Candidate(product, view, scales, _bias_after(seen, product) if may_have_bias else None)


def candidate_at(seen: Views, node: Node) -> Candidate | None:
    """Returns the likeliest way to read `node` as a product with a parameter, if there is any."""
    for product in products.products(seen.graph, node):
        candidate = _as_candidate(seen, product)
        if candidate:
            return candidate
    return None


def _slot_shifts(block: KernelBlock, first_place: int, view: View) -> list[Shift] | None:
    """Turns the view's shifts of places into shifts of slots. Returns None if they do more than that."""
    shifts = []
    for index, table in view.shifts:
        slots, ins, outs = block.locate(first_place + table)
        if (ins != ins[0]).any() or (outs != outs[0]).any():
            return None
        shifts.append(Shift(index, slots - slots[0]))
    return shifts


def use_of(graph: ModelGraph, block: KernelBlock, candidate: Candidate) -> Use | None:
    """Places the candidate's rows in `block`, if the product treats the kernel as those same matrices."""
    product, view, scales, bias = candidate
    if (product.kind == "embed") != (block.kind == "embed"):
        return None
    places = product.matrices(view.places)
    slots, ins, outs = block.locate(places)
    shifts = _slot_shifts(block, places[0, 0, 0], view)
    if shifts is None or (slots != slots[:, :1, :1]).any():
        return None

    def keeps_roles(ins: np.ndarray, outs: np.ndarray) -> bool:
        """Tells whether the block's input depends on axis 1 alone, and its output on axis 2 alone."""
        return bool((ins == ins[:1, :, :1]).all() and (outs == outs[:1, :1, :]).all())

    transposed = not keeps_roles(ins, outs)
    if transposed:
        ins = ins.swapaxes(1, 2)
        outs = outs.swapaxes(1, 2)
        bias = None
        if block.kind == "embed" or not keeps_roles(ins, outs):
            return None
    return Use(
        product,
        view,
        scales,
        bias,
        loops=graph.loop_lengths(product.node),
        slots=slots[:, 0, 0].copy(),
        slot_shifts=shifts,
        ins=ins[0, :, 0].copy(),
        outs=outs[0, 0, :].copy(),
        transposed=transposed,
    )


def is_last_row(graph: ModelGraph, block: KernelBlock, use: Use, bias: View) -> bool:
    """Tells whether the bias is laid out as [*stack, out], and is picked from the stack as the kernel is."""
    _, outs = block.sizes
    if bias.source.size != math.prod(block.stack) * outs or len(bias.shifts) != len(use.slot_shifts):
        return False
    if (bias.source.dtype.kind == "c") != (use.view.source.dtype.kind == "c"):
        return False
    for bias_shift, slot_shift in zip(bias.shifts, use.slot_shifts):
        if not np.array_equal(bias_shift.table, slot_shift.table * outs):
            return False
        if not build.are_equal(bias_shift.index_value, slot_shift.index_value, graph.producers):
            return False
    return np.array_equal(bias.places, use.slots[:, None] * outs + use.outs)
