"""Finds softmax(scale q k + bias) v, with any order of axes, scalar factors and masks.

The search starts at the last product, and walks back through the softmax to the product of queries and keys.
It labels the axes of each array on the way with the labels that they have in the last product.
"""

import dataclasses
from collections.abc import Sequence

from flaxlap._src.algebra.einsum import Einsum, Label
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.einsums import einsum_of
from flaxlap._src.passes.recognise.patterns import before_broadcast, only_changes_ones
from flaxlap._src.passes.recognise.softmax import Softmax

# The walk back from the softmax branches at each sum of two varying values, so its steps are bounded.
_LONGEST_SPELLING = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """A value with a label for each axis whose size is not 1."""

    value: Value
    labels: tuple[Label, ...]

    @staticmethod
    def of(value: Value, labels: Sequence[Label | None]) -> "Labelled":
        """Takes a label for every axis, and drops those of the axes of size 1."""
        kept = [label for label, size in zip(labels, value.shape) if label is not None and size != 1]
        return Labelled(value, tuple(kept))

    @property
    def axes(self) -> dict[Label, int]:
        """The axis of the value that each label stands for."""
        labelled_axes = [axis for axis, size in enumerate(self.value.shape) if size != 1]
        return dict(zip(self.labels, labelled_axes))

    def beside(self, other: Value) -> "Labelled":
        """Labels a value that broadcasts against this one."""
        label_of_axis = {axis: label for label, axis in self.axes.items()}
        return Labelled.of(other, [label_of_axis.get(axis) for axis in range(other.ndim)])

    def before_layout_changes(self, graph: Graph) -> "Labelled":
        """Walks back through transposes, and through steps that only add or drop axes of size 1."""
        node = graph.producer(self.value)
        if node and node.name == "transpose":
            permutation = node.params["permutation"]
            axes = self.axes
            labels = sorted(self.labels, key=lambda label: permutation[axes[label]])
            return Labelled(node.operands[0], tuple(labels)).before_layout_changes(graph)
        if node and only_changes_ones(node):
            return Labelled(node.operands[0], self.labels).before_layout_changes(graph)
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Scale:
    """A sign times a product of constant numbers. Each number comes with its exponent, which is 1 or -1."""

    sign: int = 1
    factors: tuple[tuple[Value, int], ...] = ()

    def times(self, sign: int, *factors: tuple[Value, int]) -> "Scale":
        return Scale(self.sign * sign, self.factors + factors)


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Describes the derivatives of the softmax's operand. Constant summands have none, and are left out.

    Where every mask equals the flag beside it, they are the derivatives of scale (a b) + bias_scale bias,
    for the two `factors` a and b of `product`. Elsewhere they are zero.
    """

    product: Node | None = None
    factors: Sequence[Labelled] = ()
    scale: Scale = Scale()
    bias: Labelled | None = None
    bias_scale: Scale = Scale()
    masks: tuple[tuple[Labelled, int], ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Attention(Form):
    """Computes probabilities @ value, where the probabilities are the softmax of the scores."""

    mix: Einsum  # The last product, which mixes the values.
    probabilities: Labelled
    query: Labelled
    key: Labelled
    value: Labelled
    scores: Scores
    is_planned = False


def _with_product(found: Scores, node: Node, scores: Labelled) -> Scores | None:
    """Ends the walk at the product that makes `scores`, if both of its operands vary."""
    if len(node.varying) != 2:
        return None
    product = einsum_of(node)
    # The axes of the result keep the labels that they have in the scores. The summed ones get new labels.
    renamed = {product.out[axis]: label for label, axis in scores.axes.items()}
    factors = []
    for operand, labels in zip(node.operands, product.labels):
        new_labels = [renamed.get(label, ("depth", label)) for label in labels]
        factors.append(Labelled.of(operand, new_labels))
    return dataclasses.replace(found, product=node, factors=factors)


def _with_factor(found: Scores, graph: Graph, node: Node, position: int) -> Scores | None:
    """Takes in a product with a constant number, or a division by one. The scores are operand `position`."""
    factor = node.operands[1 - position]
    number, _ = before_broadcast(graph, factor, range(factor.ndim))
    divides_by_scores = node.name == "div" and position == 1
    if factor.varies or number.size != 1 or divides_by_scores:
        return None
    exponent = 1 if node.name == "mul" else -1
    return dataclasses.replace(found, scale=found.scale.times(1, (factor, exponent)))


def _with_mask(found: Scores, node: Node, position: int, scores: Labelled) -> Scores | None:
    """Takes in a choice between a constant and the scores, which are operand `position`."""
    if len(node.operands) != 3 or len(node.varying) != 1:
        return None
    if found.bias:
        return None  # A bias that is added after the mask would vary where the mask is false.
    mask = scores.beside(node.operands[0])
    flag = position - 1  # The mask is operand 0, and the two cases follow it.
    return dataclasses.replace(found, masks=(*found.masks, (mask, flag)))


def _sign_of_operand(node: Node, position: int) -> int:
    is_subtracted = node.name == "sub" and position == 1
    return -1 if node.name == "neg" or is_subtracted else 1


def _with_sum(found: Scores, node: Node, position: int, scores: Labelled) -> Scores | None:
    """Takes in a negation, a sum or a difference. The scores are operand `position`."""
    scale = found.scale.times(_sign_of_operand(node, position))
    if len(node.varying) != 2:
        return dataclasses.replace(found, scale=scale)
    if found.bias:
        return None  # There is room for one bias only.
    bias = scores.beside(node.operands[1 - position])
    bias_scale = found.scale.times(_sign_of_operand(node, 1 - position))
    return dataclasses.replace(found, scale=scale, bias=bias, bias_scale=bias_scale)


def _read_scores(
    graph: Graph, scores: Labelled, found: Scores, steps: int = _LONGEST_SPELLING
) -> Scores | None:
    """Walks back to the product that made `scores`. `found` has the steps between them and the softmax."""
    scores = scores.before_layout_changes(graph)
    node = graph.made_by(scores.value, "dot_general", "mul", "div", "neg", "add", "sub", "select_n")
    if node is None or steps == 0 or any(x.dtype != scores.value.dtype for x in node.varying):
        return None
    if node.name == "dot_general":
        return _with_product(found, node, scores)

    # Any varying operand of full size may be the one that leads to the product.
    for position, x in enumerate(node.operands):
        if not x.varies or x.shape != scores.value.shape:
            continue
        if node.name in ("mul", "div"):
            extended = _with_factor(found, graph, node, position)
        elif node.name == "select_n":
            extended = _with_mask(found, node, position, scores)
        else:
            extended = _with_sum(found, node, position, scores)
        if extended is None:
            return None
        complete = _read_scores(graph, Labelled(x, scores.labels), extended, steps - 1)
        if complete:
            return complete
    return None


def _as_attention(graph: Graph, node: Node, side: int) -> Attention | None:
    """Reads a product as attention, with the probabilities as operand `side` and the values as the other."""
    mix = einsum_of(node)
    probabilities = Labelled.of(node.operands[side], mix.labels[side]).before_layout_changes(graph)
    value = Labelled.of(node.operands[1 - side], mix.labels[1 - side])

    # The product must sum over just the axis of the softmax, which is the one that counts the keys.
    maker = graph.producer(probabilities.value)
    if not maker or not isinstance(maker.op, Softmax):
        return None
    softmax = maker.op
    summed = [label for label in probabilities.labels if label not in mix.out]
    if [probabilities.axes[label] for label in summed] != [softmax.axis]:
        return None
    (key_axis,) = summed

    scores = _read_scores(graph, Labelled(softmax.scores, probabilities.labels), Scores())
    if scores is None or not (probabilities.value.dtype == value.value.dtype == mix.dtype):
        return None
    query, key = sorted(scores.factors, key=lambda factor: key_axis in factor.labels)

    # Keys and values must have the same axes of the probabilities, and queries all but one of those.
    axes_of_keys = set(key.labels) & set(probabilities.labels)
    axes_of_values = set(value.labels) & set(probabilities.labels)
    if axes_of_keys != axes_of_values or axes_of_keys - set(query.labels) != {key_axis}:
        return None
    return Attention(mix, probabilities, query, key, value, scores)


def match(graph: Graph, node: Node) -> Node | None:
    if node.name != "dot_general" or not all(x.size for x in node.operands):
        return None
    form = _as_attention(graph, node, side=0) or _as_attention(graph, node, side=1)
    if form is None:
        return None
    parts = [form.query, form.key, form.value]
    if form.scores.bias:
        parts.append(form.scores.bias)
    group = graph.group(form, node, [part.value for part in parts if part.value.varies])
    # Values or a bias that are made from the scores would hide those from the group's body.
    holds_scores = group.body is not None and form.scores.product in group.body.nodes
    return group if holds_scores else None
