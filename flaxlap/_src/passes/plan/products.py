"""Chooses the form of each matrix product."""

import dataclasses
import math
from collections.abc import Iterator

from flaxlap._src.algebra.einsum import Einsum, Labels
from flaxlap._src.algebra.metric import HIGHEST
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes import axes
from flaxlap._src.passes.einsums import einsum_of


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """Some of a product's input features, before they were joined to the others and repeated."""

    value: Value
    shape: Shape  # with the rank of the product's input
    start: int
    gather: Node | None  # that made `value` by repeating rows, as edges do those of their nodes

    @property
    def origin(self) -> Value:
        return self.gather.operands[0] if self.gather else self.value


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Form):
    """x[..., features] @ kernel, for a constant kernel."""

    dot: Node
    x: Value
    parts: tuple[Part, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Multilinear(Form):
    """A product of two or three factors. With three, the large product of the first two is never built."""

    whole: Einsum  # for the sizes, the result's axes, the dtype and the precision
    factors: tuple[tuple[Value, Labels], ...]

    def pair(self, third: int) -> Einsum:
        """The product of the two other factors, down to the axes that the third or the result has."""
        left, right = (labels for i, (_, labels) in enumerate(self.factors) if i != third)
        kept = [x for x in (*self.factors[third][1], *self.whole.out) if x in (*left, *right)]
        return self.whole.between(left, right, list(dict.fromkeys(kept)))


def _repeats_rows(node: Node) -> bool:
    (x, positions), (y,) = node.operands, node.results
    keeps_rows = (x.ndim - 1, None, y.ndim - 1) in axes.whole_axes(node.source.equation)
    return bool(positions.constant) and keeps_rows and y.size > x.size


def _repeated(node: Node, shape: Shape) -> Shape | None:
    """The shape of what a broadcast repeats, at the rank of `shape`, if it repeats whole rows."""
    (y,), (x,) = node.operands, node.results
    places = [*range(len(shape) - x.ndim, len(shape))]
    own = [places[a] for a in node.params.get("broadcast_dimensions", range(y.ndim))]
    sizes = tuple(dict(zip(own, y.shape)).get(axis, 1) for axis in range(len(shape)))
    repeats = shape[len(shape) - x.ndim :] == x.shape and all(n in (1, m) for n, m in zip(sizes, shape))
    in_order = own == sorted(own) and own[-1:] == places[-1:] and sizes[-1] == shape[-1]
    return sizes if repeats and in_order else None


def _parts(graph: Graph, whole: Value) -> Iterator[Part]:
    waiting, start = [(whole, whole.shape)], 0
    while waiting:
        x, shape = waiting.pop()
        node = graph.made_by(x, "concatenate", "broadcast_in_dim", "tile", "gather")
        if node and node.name == "concatenate" and node.params["dimension"] == x.ndim - 1:
            waiting += [(part, (*shape[:-1], part.shape[-1])) for part in reversed(node.operands)]
        elif node and node.name in ("broadcast_in_dim", "tile") and (sizes := _repeated(node, shape)):
            waiting.append((node.operands[0], sizes))
        elif shape[-1]:
            yield Part(
                x, shape, start, node if node and node.name == "gather" and _repeats_rows(node) else None
            )
            start += shape[-1]


def _apart(graph: Graph, whole: Value) -> tuple[Part, ...]:
    """A group cannot both be given a value and make it, so a gather whose source is taken apart stays out."""
    parts = [*_parts(graph, whole)]
    opened, waiting = set(), [whole]
    while waiting:
        x = waiting.pop()
        if x not in opened and not any(x is part.value for part in parts) and (node := graph.producer(x)):
            opened.add(x)
            waiting += node.varying
    parts = [dataclasses.replace(p, gather=None) if p.origin in opened else p for p in parts]
    made = {part.value for part in parts if part.gather}
    return tuple(dataclasses.replace(p, gather=None) if p.origin in made else p for p in parts)


def linear_side(node: Node) -> int | None:
    """Which operand is x, if the product is x[..., features] @ kernel, in any order of the features."""
    product, side = einsum_of(node), int(node.operands[1].varies)
    matrix = product.as_matrix(side) if len(node.varying) == 1 else None
    alike = all(x.dtype == product.dtype for x in node.operands)
    return (
        side
        if alike and matrix and product.out == matrix.rows + matrix.columns and len(matrix.columns) == 1
        else None
    )


def _trilinear(graph: Graph, outer: Multilinear) -> Multilinear | None:
    """If a factor is itself a product, and much larger than its own varying operands."""
    for side, (x, labels) in enumerate(outer.factors):
        order = (transpose := graph.made_by(x, "transpose", alone=True)) and transpose.params["permutation"]
        node = graph.made_by(transpose.operands[0] if transpose else x, "dot_general", alone=True)
        if not node or linear_side(node) is not None or any(2 * y.size > x.size for y in node.varying):
            continue
        if outer.factors[1 - side][0] in (x, *node.results):
            continue
        inner = einsum_of(node).transposed(order or range(x.ndim))
        names = {label: ("inner", label) for label in inner.sizes} | dict(zip(inner.out, labels))
        factors = [(y, [names[label] for label in own]) for y, own in zip(node.operands, inner.labels)]
        sizes = outer.whole.sizes | {names[label]: size for label, size in inner.sizes.items()}
        precision = inner.precision if inner.precision == outer.whole.precision else (HIGHEST, HIGHEST)
        whole = dataclasses.replace(outer.whole, sizes=sizes, precision=precision)
        fused = Multilinear(whole, (*factors, outer.factors[1 - side]))
        largest = max(math.prod(whole.shape(fused.pair(third).out)) for third in range(3))
        if inner.dtype == whole.dtype and largest <= x.size and all(inner.sizes.values()):
            return fused
    return None


def match(graph: Graph, root: Node) -> Node | None:
    node = graph.made_by(root.operands[0], "dot_general", alone=True) if root.name == "transpose" else root
    if not node or node.name != "dot_general" or not all(x.size for x in node.operands):
        return None
    product = einsum_of(node).transposed(root.params.get("permutation", range(root.results[0].ndim)))
    plain = Multilinear(product, tuple(zip(node.operands, product.labels)))
    if (form := _trilinear(graph, plain)) or (side := linear_side(node)) is None:
        form = form or plain
        return graph.group(form, root, [x for x, _ in form.factors if x.varies], node.source)
    if root is not node:
        return None
    x = node.operands[side]
    is_last = product.labels[side][-1:] == [
        label for label in product.labels[side] if label not in product.out
    ]
    parts = _apart(graph, x) if is_last else (Part(x, x.shape, 0, None),)
    return graph.group(Linear(node, x, parts), node, [part.origin for part in parts if part.value.varies])
