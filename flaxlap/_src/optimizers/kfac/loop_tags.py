"""Joins the tags that a layer has inside an opened loop and after it into one tag on the whole batch."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flaxlap._src import errors, versions
from flaxlap._src.ir import build
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.optimizers.kfac import loop_markers
from flaxlap._src.optimizers.kfac.loop_markers import StepCounts

LossProgram = Any  # This is kfac-jax's `JaxprGraph`: a jaxpr that knows its parameters and its losses.


def is_layer_tag(node: Node) -> bool:
    return node.op.name == "layer_tag"


def batch_sizes(program: LossProgram) -> set[int]:
    """Returns the sizes that the batch may have. kfac-jax learns the true one only after finding layers."""
    arrays = [var for var in program.jaxpr.invars if var not in program.params_vars]
    arrays += [eqn.invars[0] for eqn in program.losses_eqns]
    return {var.aval.shape[0] for var in arrays if var.aval.shape}


class TaggedLayer(NamedTuple):
    """All the tags on one tuple of parameters."""

    params: tuple[versions.Atom, ...]  # These are variables of the jaxpr, by which kfac-jax knows them.
    tags: list[Node]
    in_loop: bool
    samples: int | None  # This is None unless the tags lie in a loop, and their rows add up to one batch.

    @property
    def meta(self) -> Any:
        return self.tags[0].params["meta"]


def params_of(tag: versions.Equation) -> tuple[versions.Atom, ...]:
    return tag.primitive.layer_data(tag.invars, tag.params).params


def _row_count(output: Value, counts: StepCounts) -> int:
    """Counts the rows of a layer's output, over all steps of the loop around it."""
    return counts.get(output, 1) * output.shape[0]


def _samples_of(tags: Sequence[Node], counts: StepCounts, possible_sizes: set[int]) -> int | None:
    """Returns the size of the batch whose pieces these tags see, or None if there is no such batch."""
    outputs = [tag.results[0] for tag in tags]
    kinds = {(tag.params["meta"].variant, output.shape[1:]) for tag, output in zip(tags, outputs)}
    if len(kinds) > 1 or any(output.ndim == 0 for output in outputs):
        return None
    rows = sum(_row_count(output, counts) for output in outputs)
    # A loop with no remainder after it may have filled up its last chunk.
    most_padding = outputs[0].shape[0] - 1 if len(tags) == 1 else 0
    return max((size for size in possible_sizes if 0 <= rows - size <= most_padding), default=None)


class TaggedGraph:
    """The graph of a program that kfac-jax has tagged, with its tags sorted by layer."""

    def __init__(self, program: LossProgram) -> None:
        self.graph = build.as_written(program.closed_jaxpr)
        self._counts = loop_markers.step_counts(self.graph)
        tags_by_params = collections.defaultdict(list)
        for node in self.graph.nodes:
            if is_layer_tag(node):
                tags_by_params[params_of(node.source.equation)].append(node)
        possible_sizes = batch_sizes(program)
        self.layers = []
        for params, tags in tags_by_params.items():
            in_loop = any(tag.results[0] in self._counts for tag in tags)
            samples = _samples_of(tags, self._counts, possible_sizes) if in_loop else None
            self.layers.append(TaggedLayer(params, tags, in_loop, samples))

    def run(self, *args: jax.Array) -> list[jax.Array]:
        """Runs the opened loops on all their steps at once, and binds one tag for each layer in them."""
        replacements = {}
        for layer in self.layers:
            if layer.in_loop:
                replacements.update(dict.fromkeys(layer.tags, _joined_node(layer, self._counts)))
        nodes = [replacements.get(node, node) for node in self.graph.nodes]
        joined = dataclasses.replace(self.graph, nodes=_in_order(nodes, self.graph))

        def apply(node: Node, operands: list[jax.Array]) -> Sequence[jax.Array]:
            if isinstance(node.op, JoinedTags):
                return node.function(*operands)
            return loop_markers.run_on_all_steps(node, operands, self._counts)

        return joined.evaluate(args, apply)


class JoinedTags(Form):
    """All the tags of a layer as one node, which has the operands and the results of each in turn."""


def _joined_node(layer: TaggedLayer, counts: StepCounts) -> Node:
    if layer.samples is None:
        raise errors.UnsupportedError(
            f"The tag {layer.meta.name} at {errors.source_line()} is in a loop, and does not see each sample "
            "of the batch once. Unroll the loop, or use `flaxlap.kfac.scale_by_kfac`."
        )
    operands = tuple(x for tag in layer.tags for x in tag.operands)
    results = tuple(tag.results[0] for tag in layer.tags)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return _bind_one_tag(layer, dict(zip(operands, arrays)), counts)

    return Node(JoinedTags(), operands, operands, results, layer.tags[0].source, function)


def _bind_one_tag(layer: TaggedLayer, arrays: dict[Value, jax.Array], counts: StepCounts) -> list[jax.Array]:
    """Binds one tag to the rows of all the layer's tags, and returns each one's part of the result."""

    def all_rows(position: int) -> jax.Array:
        pieces = []
        for tag in layer.tags:
            operand = tag.operands[position]
            output = tag.results[0]
            piece = arrays[operand]
            if output in counts:
                by_step = jnp.broadcast_to(piece, (counts[output], *operand.shape))
                piece = by_step.reshape(-1, *operand.shape[1:])
            pieces.append(piece)
        return jnp.concatenate(pieces)

    assert layer.samples is not None
    first = layer.tags[0]
    operands = [arrays[x] for x in first.operands]
    for position in layer.meta.inputs_index:
        # Any other input is a constant that all samples share.
        if first.operands[position].shape[:1] == first.results[0].shape[:1]:
            operands[position] = all_rows(position)[: layer.samples]
    (output_position,) = layer.meta.outputs_index
    operands[output_position], padding = jnp.split(all_rows(output_position), [layer.samples])
    remaining = jnp.concatenate([*first.function(*operands), padding])

    results = []
    for tag in layer.tags:
        (output,) = tag.results
        rows, remaining = jnp.split(remaining, [_row_count(output, counts)])
        results.append(rows.reshape(counts[output], *output.shape) if output in counts else rows)
    return results


def _in_order(nodes: Sequence[Node], graph: Graph) -> tuple[Node, ...]:
    """Delays each node until its operands are made, and otherwise keeps the order.

    A joined tag must wait until both the loop and its remainder have reached the layer.
    """
    made = {*graph.inputs, *graph.constants}
    ordered: dict[Node, None] = {}  # A joined node stands several times among `nodes`, and once here.
    while nodes:
        delayed = []
        for node in nodes:
            if made.issuperset(node.operands):
                ordered[node] = None
                made.update(node.results)
            else:
                delayed.append(node)
        if len(delayed) == len(nodes):
            raise errors.UnsupportedError(
                f"A layer at {errors.source_line()} is applied to its own result, partly in a loop. "
                "Use `flaxlap.kfac.scale_by_kfac`, which has blocks for shared layers."
            )
        nodes = delayed
    return tuple(ordered)
