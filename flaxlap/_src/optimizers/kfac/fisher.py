"""Measures the blocks of F = mean_i Re(J_i^H J_i) on a batch."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import errors
from flaxlap._src.chunking import chunks
from flaxlap._src.optimizers import batches, models
from flaxlap._src.optimizers.kfac.layout import BlockLayout, all_terms, check_batch, real_dtype, trace_layers
from flaxlap._src.optimizers.layers import rows
from flaxlap._src.optimizers.layers.blocks import KernelBlock
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.layers.opening import OpenCond
from flaxlap._src.optimizers.layers.uses import Use
from flaxlap._src.optimizers.models import Parts

Layout = BlockLayout  # Pickles of an `Optimizer` hold this name.

# The rows of a chunk hold at most this many numbers.
_CPU_CHUNK = 1 << 26
_ACCELERATOR_CHUNK = 1 << 29
# A number in the gradient of a single sample counts this many times. It is read only once, so it is fast only
# while it stays in a cache.
_GRADIENT_COST = 32
# One step pulls back at most this many of the function's outputs.
_OUTPUTS_AT_ONCE = 4


class Moments(NamedTuple):
    """Sums over the rows of a block's uses, for inputs a and output gradients g."""

    inputs: jax.Array  # This sums conj(a) a^T. For an embedding, whose a is one-hot, it is the diagonal.
    outputs: jax.Array  # This sums conj(g) g^T.
    rows: jax.Array  # This counts the rows.


class Curvature(NamedTuple):
    kronecker: list[Moments]
    diagonals: list[jax.Array]


def _total(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)


def _use_moments(
    graph: ModelGraph, block: KernelBlock, use: Use, found: rows.UseRows, dtype: np.dtype
) -> Moments:
    """Returns the moments of one use, with a single axis for the block's stack.

    The formulas name the axes of the rows: sample n, output of fn o, loop step l, row r and slot s.
    """
    a = found.inputs
    g = found.outputs.astype(dtype)
    # A row that the result ignores, such as padding, must not dilute the others.
    live = (g != 0).any(-1).astype(real_dtype(dtype))
    if a.shape[1] == 1:
        live = live.sum(1, keepdims=True)

    # Rows are first summed over those samples and loop steps that are sure to share their slots.
    is_in_branch = any(isinstance(node.op, OpenCond) for node in graph.enclosing[use.product.node])
    slots: jax.Array | np.ndarray
    if not use.slot_shifts:
        kept_axes = "s"
        slots = use.slots
    elif is_in_branch or any(index in graph.per_sample for index, _ in use.slot_shifts):
        kept_axes = "nls"
        slots = found.slots
    else:
        kept_axes = "ls"
        slots = found.slots[0]
    slot_count = math.prod(block.stack)

    def sum_by_slot(formula: str, *operands: jax.Array) -> jax.Array:
        sums = jnp.einsum(formula.replace("*", kept_axes), *operands, precision="highest")
        if kept_axes == "s" and np.array_equal(use.slots, np.arange(slot_count)):
            return sums
        zeros = jnp.zeros_like(sums, shape=(slot_count, *sums.shape[len(kept_axes) :]))
        return zeros.at[slots].add(sums)

    if block.kind == "embed":
        words = a[..., 0].astype(np.int32)
        counts = jnp.zeros_like(live, shape=(slot_count, block.sizes[0]))
        inputs = counts.at[found.slots[:, None, :, None], words].add(live)
    else:
        a = jnp.where(live[..., None] > 0, a.astype(dtype), 0)
        inputs = sum_by_slot("nolrsi,nolrsj->*ij", a.conj() * live[..., None].astype(dtype), a)
    outputs = sum_by_slot("nolrsi,nolrsj->*ij", g.conj(), g)
    return Moments(inputs, outputs, sum_by_slot("nolrs->*", live))


def _loose_moments(block: KernelBlock, gradients: jax.Array, dtype: np.dtype) -> Moments:
    """Returns the moments of what reads a kernel outside its products.

    That counts as a product with the identity, as the Jacobian of a first layer is. So each row of the
    kernel's gradient is a g, whose a is a unit vector.
    """
    g = jax.vmap(jax.vmap(block.to_matrices))(gradients.astype(dtype))
    g = g.reshape(-1, math.prod(block.stack), *g.shape[-2:])
    live = (g != 0).any(-1).sum(0, real_dtype(dtype))  # This is [slot, in].
    if block.bias is not None:
        live = jnp.pad(live, [(0, 0), (0, 1)])
    inputs = jax.vmap(jnp.diag)(live).astype(dtype)
    outputs = jnp.einsum("nsri,nsrj->sij", g.conj(), g, precision="highest")
    return Moments(inputs, outputs, live.sum(1))


def _samples_at_once(graph: ModelGraph, layers: Sequence[Layer], gradient_size: int, outputs: int) -> int:
    """Returns how many samples fit into a chunk, if each has gradients of `gradient_size` numbers."""
    cost = _GRADIENT_COST * gradient_size
    for layer in layers:
        for use in layer.uses:
            sizes = use.product.sizes
            width = sizes.outs if layer.block.kind == "embed" else sizes.ins + sizes.outs
            # The g of a product that all samples share is a gradient for each sample.
            weight = 1 if use.product.y in graph.per_sample else _GRADIENT_COST
            cost += use.rows * width * weight
    budget = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    return max(1, budget // max(1, cost * outputs))


def _measure_term(
    layout: BlockLayout, parts: Parts, graph: ModelGraph, layers: Sequence[Layer], batch: Any
) -> Curvature:
    """Returns the moments of each of `layers`, and each diagonal block, as means over the batch."""
    localize = batches.localizer((parts, batch))
    samples = batches.size_of(batch)
    with_gradients = layout.diagonal + [layer.block.kernel for layer in layers if layer.loose]
    gradient_size = sum(math.prod(layout.shapes[param]) for param in with_gradients)
    # Each step takes one chunk of the samples, and one group of the function's results.
    result_count = graph.result.size
    groups = math.ceil(result_count / _OUTPUTS_AT_ONCE)
    group_size = math.ceil(result_count / groups)
    most = _samples_at_once(graph, layers, gradient_size, group_size)
    chunked, is_original = chunks.with_mask(batch, most)

    def share(param: int) -> float:
        # Re(g d)^2 is |g d|^2 / 2, and a part that is not linear over complex numbers. That part cancels
        # between the two halves of a holomorphic output.
        return (0.5 if layout.dtypes[param].kind == "c" else 1) / samples

    def of_layer(layer: Layer, layer_rows: Sequence[rows.UseRows], gradient: jax.Array | None) -> Moments:
        block = layer.block
        dtype = layout.dtypes[layer.block.kernel]
        terms = [_use_moments(graph, block, use, found, dtype) for use, found in zip(layer.uses, layer_rows)]
        if gradient is not None:
            terms.append(_loose_moments(block, gradient, dtype))
        inputs, outputs, count = (x.reshape(*block.stack, *x.shape[1:]) for x in _total(terms))
        return Moments(inputs / samples, outputs * share(block.kernel), count / samples)

    def of_step(step: jax.Array | int) -> Curvature:
        chunk, mask = jax.tree.map(lambda x: x[step // groups], (chunked, is_original))
        result_numbers = step % groups * group_size + np.arange(group_size)
        is_chosen = result_numbers[:, None] == np.arange(result_count)
        weights = mask[:, None, None] & is_chosen
        _, rows_by_layer, gradients = rows.measure(graph, layers, with_gradients, parts, chunk, weights)
        curvature = Curvature([], [])
        for layer, layer_rows in zip(layers, rows_by_layer):
            curvature.kronecker.append(of_layer(layer, layer_rows, gradients.get(layer.block.kernel)))
        for param in layout.diagonal:
            squares = jnp.square(abs(gradients[param].astype(layout.dtypes[param])))
            curvature.diagonals.append(squares.sum((0, 1)) * share(param))
        return localize(curvature)

    steps = len(is_original) * groups
    if steps == 1:
        return of_step(0)
    traced_step = jax.jit(of_step)  # One trace serves both for the shapes and for the loop.
    zeros = localize(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(traced_step, 0)))
    return lax.fori_loop(0, steps, lambda step, total: _total([total, traced_step(step)]), zeros)


def _with_shared_blocks(layout: BlockLayout, graph: ModelGraph, layers: Sequence[Layer]) -> list[Layer]:
    """Gives one term's layers the blocks that all terms share. Kernels that it never reads are left out."""
    layer_by_kernel = {layer.block.kernel: layer for layer in layers}
    fitted = []
    for block in layout.kronecker:
        layer = layer_by_kernel.get(block.kernel)
        if layer is not None and dataclasses.replace(layer.block, bias=block.bias) == block:
            fitted.append(dataclasses.replace(layer, block=block))
        elif graph.reads(block.kernel) and block.kind != "embed":
            fitted.append(Layer(block, [], loose=True, exact=False))
    return fitted


def _check_same_blocks(layout: BlockLayout, layers: Sequence[Layer]) -> None:
    changed = {layer.block for layer in layers} ^ set(layout.kronecker)
    if changed:
        path = layout.paths[min(block.kernel for block in changed)]
        raise errors.ArgumentValueError(
            f"At {errors.source_line()} the model uses {models.show(path)} in another way than when K-FAC "
            "was built. Build the optimizer with the model in the mode in which it trains."
        )


def _measure_on_device(layout: BlockLayout, parts: Parts, batch: Any) -> Curvature:
    """Returns the sum over the terms of their means over this device's samples."""
    parts, batch = batches.localizer((parts, batch))((parts, batch))
    check_batch(layout.fn, batch)
    sample = jax.tree.map(lambda x: x[0], batch)
    graph, layers, _ = trace_layers(all_terms(layout.fn), parts, sample)
    _check_same_blocks(layout, layers)
    if not isinstance(layout.fn, tuple):
        return _measure_term(layout, parts, graph, layers, batch)

    moments_by_block = collections.defaultdict(list)
    diagonals_by_term = []
    for fn, term_batch, term_sample in zip(layout.fn, batch, sample):
        graph, layers, _ = trace_layers(fn, parts, term_sample)
        layers = _with_shared_blocks(layout, graph, layers)
        curvature = _measure_term(layout, parts, graph, layers, term_batch)
        diagonals_by_term.append(curvature.diagonals)
        for layer, moments in zip(layers, curvature.kronecker):
            moments_by_block[layer.block].append(moments)
    kronecker = [_total(moments_by_block[block]) for block in layout.kronecker]
    return Curvature(kronecker, _total(diagonals_by_term))


def measure(layout: BlockLayout, parts: Parts, batch: Any, axis_name: batches.AxisName) -> Curvature:
    """Returns the moments of each Kronecker block, and each diagonal, as means over all devices' samples."""

    def mean(parts: Parts, batch: Any, axes: batches.AxisName) -> Curvature:
        return batches.average(_measure_on_device(layout, parts, batch), axes)

    return batches.over_devices(mean, parts, batch, axis_name)
