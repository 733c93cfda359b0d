"""Runs a program on a batch, for its layers' rows and for each sample's gradient by other parameters.

An array of zeros, called a nudge, is added to the result of each use of a kernel. The gradient by the nudge
is that use's g. The use's a is recorded as the program runs.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.ir.graph import Graph, Node, Value
from flaxlap._src.optimizers import batches
from flaxlap._src.optimizers.layers.blocks import KernelBlock
from flaxlap._src.optimizers.layers.finder import Layer
from flaxlap._src.optimizers.layers.graph import ModelGraph
from flaxlap._src.optimizers.layers.opening import OpenCond, OpenScan, ScanSlice
from flaxlap._src.optimizers.layers.uses import Use
from flaxlap._src.optimizers.layers.views import Shift, View
from flaxlap._src.optimizers.models import Parts


class UseRows(NamedTuple):
    """The rows of one use, as arrays [sample, output of fn, loop step, row, slot, feature]."""

    inputs: jax.Array  # It has size 1 for the output of fn, if that makes no difference.
    outputs: jax.Array
    slots: jax.Array  # This is [sample, loop step, slot], and gives the places in the block's stack.


class _Recording(NamedTuple):
    """What the forward pass tells of one use. Each loop around the use adds a leading axis."""

    inputs: jax.Array  # [row, slot, in]
    slots: jax.Array  # [slot]


# The arrays of all values that have been computed so far.
_Scope = dict[Value, jax.Array]
# These two are keyed by the number of the use.
_Nudges = dict[int, jax.Array]
_Recordings = dict[int, _Recording]


def _shifted(scope: _Scope, start: np.ndarray, shifts: Sequence[Shift]) -> jax.Array:
    """Adds the shifts to `start`. An index out of range is clipped, as `dynamic_slice` clips it."""
    total = jnp.asarray(start, np.int32)
    for index, table in shifts:
        total += jnp.asarray(table, np.int32).at[jnp.clip(scope[index], 0)].get(mode="clip")
    return total


class _Runner:
    """Evaluates a graph on one sample, with a nudge added at each of `uses`."""

    def __init__(self, graph: ModelGraph, uses: Sequence[Use], localize: Callable[[Any], Any]) -> None:
        self._graph = graph
        self._uses = uses
        self._localize = localize
        self._numbers = {use.product.node: number for number, use in enumerate(uses)}

    def run(
        self, body: Graph, args: Sequence[jax.Array], scope: _Scope, nudges: _Nudges
    ) -> tuple[list[jax.Array], _Recordings]:
        """Returns the outputs of `body`, and the recordings of the uses within it."""
        recordings: _Recordings = {}

        def apply(node: Node, operands: list[jax.Array]) -> Sequence[jax.Array]:
            if isinstance(node.op, ScanSlice):
                return [scope[node.results[0]]]  # The loop has put it there.
            with node.source.context():
                if isinstance(node.op, OpenScan):
                    results, new = self._scan(node, node.op, scope, self._within(node, nudges))
                elif isinstance(node.op, OpenCond):
                    results, new = self._cond(operands[0], node.op, scope, self._within(node, nudges))
                elif node in self._numbers:
                    number = self._numbers[node]
                    result, recording = self._product(self._uses[number], scope, nudges[number])
                    results = [result]
                    new = {number: recording}
                else:
                    return node.function(*operands)
            recordings.update(new)
            return results

        return body.evaluate(args, apply, scope=scope), recordings

    def _within(self, node: Node, nudges: _Nudges) -> _Nudges:
        """Returns the nudges of the uses inside a loop or a branch."""
        inside = {}
        for number, nudge in nudges.items():
            if node in self._graph.enclosing[self._uses[number].product.node]:
                inside[number] = nudge
        return inside

    def _scan(
        self, node: Node, loop: OpenScan, scope: _Scope, nudges: _Nudges
    ) -> tuple[list[jax.Array], _Recordings]:
        # `scan` cuts the slices itself, since the gradient of a dynamic slice would fill a whole array.
        slice_nodes = [inner for inner in loop.body.nodes if isinstance(inner.op, ScanSlice)]

        def one_step(carry: list[jax.Array], xs: tuple[jax.Array, list[jax.Array], _Nudges]) -> Any:
            step, slices, step_nudges = xs
            step_scope = scope | {inner.results[0]: x for inner, x in zip(slice_nodes, slices)}
            outputs, recordings = self.run(loop.body, [step, *carry], step_scope, step_nudges)
            return outputs[: len(carry)], (outputs[len(carry) :], recordings)

        start = [scope[x] for x in node.inputs]
        scanned = [scope[inner.operands[0]] for inner in slice_nodes]
        xs = jnp.arange(loop.length, dtype=np.int32), scanned, nudges
        end, (stacked, recordings) = lax.scan(one_step, start, xs, reverse=loop.reverse, unroll=loop.unroll)
        return [*end, *stacked], recordings

    def _blank_recording(self, number: int, nudge: jax.Array) -> _Recording:
        """Stands in for the recording of a use in a branch that is not taken."""
        product = self._uses[number].product
        *loops, rows, slots, _ = nudge.shape
        if product.kind == "embed":
            inputs = jnp.zeros((*loops, rows, slots, 1), np.int32)
        else:
            inputs = jnp.zeros((*loops, rows, slots, product.sizes.ins), nudge.dtype)
        return _Recording(inputs, jnp.zeros((*loops, slots), np.int32))

    def _cond(
        self, index: jax.Array, cond: OpenCond, scope: _Scope, nudges: _Nudges
    ) -> tuple[list[jax.Array], _Recordings]:
        def run_branch(branch: Graph) -> tuple[list[jax.Array], _Recordings]:
            outputs, recordings = self.run(branch, [], dict(scope), nudges)
            for number, nudge in nudges.items():
                if number not in recordings:
                    recordings[number] = self._blank_recording(number, nudge)
            return outputs, self._localize(recordings)

        return lax.switch(index, [functools.partial(run_branch, branch) for branch in cond.branches])

    def _product(self, use: Use, scope: _Scope, nudge: jax.Array) -> tuple[jax.Array, _Recording]:
        """Returns the nudged result of a product, in which the kernel has no derivative."""
        product = use.product
        rows = product.input_rows(jnp.asarray(scope[product.x]))
        if use.scales and not product.is_tag:
            result, rows = self._product_with_scales(use, scope, rows, nudge)
        else:
            operands = [scope[x] for x in product.node.operands]
            operands[product.position] = lax.stop_gradient(operands[product.position])
            result = product.node.function(*operands)[0] + product.from_output_rows(nudge)
        return result, _Recording(rows, _shifted(scope, use.slots, use.slot_shifts))

    def _product_with_scales(
        self, use: Use, scope: _Scope, rows: jax.Array, nudge: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Moves the kernel's scales to the rows, where their gradients cost no more than the rows do.

        Returns the nudged result, and the scaled input rows.
        """
        product = use.product
        output_scale = jnp.ones((), nudge.dtype)
        for view in use.scales:
            entries = jnp.ravel(scope[view.source])[_shifted(scope, view.places, view.shifts)]
            scale = entries.astype(nudge.dtype) ** view.power
            is_by_input = scale.shape[2] == 1 and product.kind != "embed"
            if is_by_input:
                rows *= scale[None, :, :, 0]
            else:
                output_scale *= scale[None, :, 0, :]
        kernel = jnp.broadcast_to(self._unscaled(use.view, scope), product.kernel.shape)
        matrices = product.matrices(kernel).astype(nudge.dtype)
        if product.kind == "embed":
            y = matrices[0, rows[..., 0]]
        else:
            y = jnp.einsum("rsi,sio->rso", rows, matrices, precision=product.node.params["precision"])
        return product.from_output_rows((y + nudge) * output_scale), rows

    def _unscaled(self, view: View, scope: _Scope) -> jax.Array:
        """Repeats the moves of a view on its source, and leaves out the scales between them."""
        x = lax.stop_gradient(scope[view.source])
        for value in view.route:
            move = self._graph.producers[value]
            moved, *indices = move.operands
            results = move.function(jnp.broadcast_to(x, moved.shape), *(scope[index] for index in indices))
            x = results[move.results.index(value)]
        return x


def _placed(rows: jax.Array, places: np.ndarray, size: int) -> jax.Array:
    """Moves the features of `rows` to their `places` among `size` features."""
    if np.array_equal(places, np.arange(size)):
        return rows
    return jnp.zeros_like(rows, shape=(*rows.shape[:-1], size)).at[..., places].add(rows)


def _in_block(block: KernelBlock, use: Use, recording: _Recording, gradients: jax.Array) -> UseRows:
    """Returns one sample's rows, with the features in the block's order."""
    steps = math.prod(use.loops)
    ins, outs = block.sizes
    a = recording.inputs.reshape(1, steps, *recording.inputs.shape[-3:])
    g = gradients.reshape(len(gradients), steps, *gradients.shape[-3:])
    if use.transposed:
        # A row that the result ignores is known by its g of zero, so it must keep that.
        is_live = (g != 0).any(-1, keepdims=True)
        a, g = g, jnp.where(is_live, a, 0)

    if block.kind == "embed":
        if not np.array_equal(use.ins, np.arange(ins)):
            a = jnp.asarray(use.ins)[a]
    elif block.bias is None:
        a = _placed(a, use.ins, ins)
    else:
        bias_input = jnp.zeros_like(a[..., :1])
        if use.bias is not None:
            bias_input += use.bias.rows.reshape(1, 1, -1, 1, 1).astype(a.dtype)
        a = jnp.concatenate([_placed(a, use.ins, ins - 1), bias_input], -1)
    g = _placed(g, use.outs, outs)

    if jnp.iscomplexobj(g) and use.view.source.dtype.kind != "c":
        # The gradient by a real kernel is Re(a g^T), which is the sum of two real rows.
        a = jnp.concatenate([a.real, a.imag], 2)
        g = jnp.concatenate([g.real, -g.imag], 2)
    return UseRows(a, g, recording.slots.reshape(steps, -1))


def _zero_nudge(use: Use) -> jax.Array:
    sizes = use.product.sizes
    return jnp.zeros((*use.loops, sizes.rows, sizes.slots, sizes.outs), use.product.y.dtype)


def measure(
    graph: ModelGraph,
    layers: Sequence[Layer],
    others: Sequence[int],
    parts: Parts,
    batch: Any,
    weights: jax.Array,
) -> tuple[jax.Array, list[list[UseRows]], Mapping[int, jax.Array]]:
    """Returns the program's results, each layer's rows, and the gradients [sample, output, ...] by `others`.

    The outputs are the combinations `weights[sample, output]` of the program's results. A gradient by a
    layer's kernel leaves out what its rows hold.
    """
    uses = [use for layer in layers for use in layer.uses]
    localize = batches.localizer((parts, batch))
    runner = _Runner(graph, uses, localize)

    def of_sample(sample: Any, sample_weights: jax.Array) -> Any:
        def forward(moving: dict[int, jax.Array], nudges: _Nudges) -> tuple[jax.Array, _Recordings]:
            params = [moving.get(number, param) for number, param in enumerate(parts.params)]
            args = [*params, *parts.rest, *jax.tree.leaves(sample)]
            (result,), recordings = runner.run(graph.root, args, {}, nudges)
            return localize(jnp.asarray(result)), recordings

        moving = {number: parts.params[number] for number in others}
        nudges = localize({number: _zero_nudge(use) for number, use in enumerate(uses)})
        result, pull_back, recordings = jax.vjp(forward, moving, nudges, has_aux=True)
        by_others, by_nudges = jax.vmap(pull_back)(localize(sample_weights.astype(result.dtype)))

        rows_by_layer = []
        number = 0
        for layer in layers:
            layer_rows = []
            for use in layer.uses:
                layer_rows.append(_in_block(layer.block, use, recordings[number], by_nudges[number]))
                number += 1
            rows_by_layer.append(layer_rows)
        return result, rows_by_layer, by_others

    return jax.vmap(of_sample)(batch, weights)
