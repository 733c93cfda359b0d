"""Finds softmax(scale q k + bias) v, with any order of axes, scalar factors and masks."""

import dataclasses
from collections.abc import Sequence

from flaxlap._src.algebra.einsum import Einsum, Label
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes.einsums import einsum_of
from flaxlap._src.passes.recognise.patterns import before_broadcast, only_changes_ones
from flaxlap._src.passes.recognise.softmax import Softmax

# Bounds the search through sums of many varying values, which branches.
_LONGEST_SPELLING = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """A value with a label for each axis whose size is not 1."""

    value: Value
    labels: tuple[Label, ...]

    @staticmethod
    def of(value: Value, labels: Sequence[Label | None]) -> "Labelled":
        return Labelled(
            value, tuple(label for label, size in zip(labels, value.shape) if label and size != 1)
        )

    @property
    def axes(self) -> dict[Label, int]:
        return dict(zip(self.labels, (axis for axis, size in enumerate(self.value.shape) if size != 1)))

    def beside(self, other: Value) -> "Labelled":
        """Labels a value that broadcasts against this one."""
        labels = {axis: label for label, axis in self.axes.items()}
        return Labelled.of(other, [*map(labels.get, range(other.ndim))])

    def before_layout_changes(self, graph: Graph) -> "Labelled":
        node = graph.producer(self.value)
        if node and node.name == "transpose":
            order = sorted(self.labels, key=lambda label: node.params["permutation"][self.axes[label]])
            return Labelled(node.operands[0], tuple(order)).before_layout_changes(graph)
        if node and only_changes_ones(node):
            return Labelled(node.operands[0], self.labels).before_layout_changes(graph)
        return self


# A product of numbers, each with the exponent 1 or -1, and a sign.
@dataclasses.dataclass(frozen=True, eq=False)
class Scale:
    sign: int = 1
    factors: tuple[tuple[Value, int], ...] = ()

    def times(self, sign: int, *factors: tuple[Value, int]) -> "Scale":
        return Scale(self.sign * sign, self.factors + factors)


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Has the derivatives of scale (a b) + bias_scale bias where each mask equals its flag, else none."""

    product: Node | None = None
    factors: Sequence[Labelled] = ()
    scale: Scale = Scale()
    bias: Labelled | None = None
    bias_scale: Scale = Scale()
    masks: tuple[tuple[Labelled, int], ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Attention(Form):
    mix: Einsum  # the last product
    probabilities: Labelled
    query: Labelled
    key: Labelled
    value: Labelled
    scores: Scores
    is_planned = False


def _read_scores(
    graph: Graph, scores: Labelled, found: Scores, steps: int = _LONGEST_SPELLING
) -> Scores | None:
    """Walks back to the product that made `scores`. `found` has the steps between them and the softmax."""
    scores = scores.before_layout_changes(graph)
    node = graph.made_by(scores.value, "dot_general", "mul", "div", "neg", "add", "sub", "select_n")
    if node is None or not steps or any(x.dtype != scores.value.dtype for x in node.varying):
        return None
    if node.name == "dot_general":
        inner = einsum_of(node)
        names = {inner.out[axis]: label for label, axis in scores.axes.items()}
        labels = ([names.get(label, ("depth", label)) for label in own] for own in inner.labels)
        factors = [*map(Labelled.of, node.operands, labels)]
        return dataclasses.replace(found, product=node, factors=factors) if len(node.varying) == 2 else None

    def sign(position: int) -> int:
        return -1 if node.name == "neg" or (node.name == "sub" and position) else 1

    for position, x in enumerate(node.operands):
        if not x.varies or x.shape != scores.value.shape:
            continue
        other, step = (
            node.operands[position - 1],
            dataclasses.replace(found, scale=found.scale.times(sign(position))),
        )
        if node.name in ("mul", "div"):
            number = before_broadcast(graph, other, range(other.ndim))[0]
            if other.varies or number.size != 1 or (node.name == "div" and position):
                return None
            step = dataclasses.replace(
                found, scale=found.scale.times(1, (other, 1 if node.name == "mul" else -1))
            )
        elif node.name == "select_n":
            # A bias that is added later would vary where the mask is false.
            if len(node.operands) != 3 or len(node.varying) != 1 or found.bias:
                return None
            step = dataclasses.replace(
                found, masks=(*found.masks, (scores.beside(node.operands[0]), position - 1))
            )
        elif len(node.varying) == 2:
            if found.bias:
                return None
            step = dataclasses.replace(
                step, bias=scores.beside(other), bias_scale=found.scale.times(sign(1 - position))
            )
        if read := _read_scores(graph, Labelled(x, scores.labels), step, steps - 1):
            return read
    return None


def _with_weights_on(side: int, graph: Graph, node: Node) -> Attention | None:
    mix = einsum_of(node)
    weights, value = (Labelled.of(node.operands[i], mix.labels[i]) for i in (side, 1 - side))
    weights = weights.before_layout_changes(graph)
    softmax = (maker := graph.producer(weights.value)) and maker.op
    summed = [label for label in weights.labels if label not in mix.out]
    if not isinstance(softmax, Softmax) or [weights.axes[label] for label in summed] != [softmax.axis]:
        return None
    scores = _read_scores(graph, Labelled(softmax.scores, weights.labels), Scores())
    if scores is None or not weights.value.dtype == value.value.dtype == mix.dtype:
        return None
    query, key = sorted(scores.factors, key=lambda factor: summed[0] in factor.labels)
    of_keys = set(key.labels) & set(weights.labels)
    if of_keys != set(value.labels) & set(weights.labels) or of_keys - set(query.labels) != set(summed):
        return None
    return Attention(mix, weights, query, key, value, scores)


def match(graph: Graph, node: Node) -> Node | None:
    if node.name != "dot_general" or not all(x.size for x in node.operands):
        return None
    if not (found := _with_weights_on(0, graph, node) or _with_weights_on(1, graph, node)):
        return None
    parts = [part.value for part in (found.query, found.key, found.value, found.scores.bias) if part]
    group = graph.group(found, node, [x for x in parts if x.varies])
    # Values or a bias that are made from the scores would hide those from the group's body.
    return group if group.body and found.scores.product in group.body.nodes else None
