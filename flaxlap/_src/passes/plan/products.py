"""Chooses the form of each matrix product: `Linear` if it is with a constant matrix, else `Multilinear`."""

import dataclasses
import math
from collections.abc import Sequence

from flaxlap._src.algebra.einsum import Einsum, Label, Labels
from flaxlap._src.algebra.precision import enough_for_both
from flaxlap._src.algebra.support import Shape
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes import axes
from flaxlap._src.passes.einsums import einsum_of


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """Some of a product's input features, before they were joined to the others and their rows repeated.

    Multiplying part by part does the work once for each distinct row.
    """

    value: Value
    shape: Shape  # The shape of `value`, with axes of size 1 up to the rank of the product's input.
    start: int  # The number of its first feature in the product's input.
    gather: Node | None  # It made `value` by repeating rows, as edges repeat those of their ends.

    @property
    def origin(self) -> Value:
        """The array whose rows are multiplied."""
        return self.gather.operands[0] if self.gather else self.value


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Form):
    """Computes x[..., features] @ kernel, for a constant kernel."""

    dot: Node
    x: Value
    parts: tuple[Part, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Multilinear(Form):
    """A product of two or three factors. With three, the large product of the first two is never built."""

    whole: Einsum  # It gives the sizes, the result's axes, the dtype and the precision.
    factors: tuple[tuple[Value, Labels], ...]

    def pair(self, third: int) -> Einsum:
        """Returns the product of the two other factors, down to the axes that the third or the result has."""
        labels = [factor_labels for _, factor_labels in self.factors]
        third_labels = labels.pop(third)
        left, right = labels
        needed = dict.fromkeys((*third_labels, *self.whole.out))
        kept = [label for label in needed if label in left or label in right]
        return self.whole.between(left, right, kept)


def _gather_repeats_rows(gather: Node) -> bool:
    """Tells whether the gather takes whole rows at constant positions, and more of them than there are."""
    source, positions = gather.operands
    (result,) = gather.results
    feature_tie = (source.ndim - 1, None, result.ndim - 1)
    takes_whole_rows = feature_tie in axes.whole_axes(gather.source.equation)
    return bool(positions.constant) and takes_whole_rows and result.size > source.size


def _shape_before_broadcast(node: Node, shape: Shape) -> Shape | None:
    """Returns the shape of what a broadcast or `tile` repeats, at the rank of `shape`.

    `shape` is that of the node's result, as a `Part` has it. Returns None unless whole rows are repeated.
    """
    (source,) = node.operands
    (result,) = node.results
    added_axes = len(shape) - result.ndim
    result_axes = list(range(added_axes, len(shape)))
    placement = node.params.get("broadcast_dimensions", range(source.ndim))
    source_axes = [result_axes[axis] for axis in placement]
    source_sizes = dict(zip(source_axes, source.shape))
    source_shape = tuple(source_sizes.get(axis, 1) for axis in range(len(shape)))

    is_broadcast = all(size in (1, full_size) for size, full_size in zip(source_shape, shape))
    if shape[added_axes:] != result.shape or not is_broadcast:
        return None
    is_in_order = source_axes == sorted(source_axes)
    keeps_features = source_axes[-1:] == result_axes[-1:] and source_shape[-1] == shape[-1]
    return source_shape if is_in_order and keeps_features else None


def _find_parts(graph: Graph, whole: Value) -> list[Part]:
    """Walks back through concatenations of features and repetitions of rows, and lists the parts in order."""
    parts = []
    start = 0
    waiting = [(whole, whole.shape)]
    while waiting:
        x, shape = waiting.pop()
        concatenation = graph.made_by(x, "concatenate")
        if concatenation and concatenation.params["dimension"] == x.ndim - 1:
            for operand in reversed(concatenation.operands):
                waiting.append((operand, (*shape[:-1], operand.shape[-1])))
            continue

        broadcast = graph.made_by(x, "broadcast_in_dim", "tile")
        source_shape = _shape_before_broadcast(broadcast, shape) if broadcast else None
        if broadcast and source_shape:
            waiting.append((broadcast.operands[0], source_shape))
            continue

        feature_count = shape[-1]
        if feature_count:
            gather = graph.made_by(x, "gather")
            if gather and not _gather_repeats_rows(gather):
                gather = None
            parts.append(Part(x, shape, start, gather))
            start += feature_count
    return parts


def _values_taken_apart(graph: Graph, whole: Value, parts: Sequence[Part]) -> set[Value]:
    """Returns the values that are made on the way from the parts to `whole`."""
    part_values = {part.value for part in parts}
    taken_apart = set()
    waiting = [whole]
    while waiting:
        x = waiting.pop()
        maker = graph.producer(x)
        if maker and x not in taken_apart and x not in part_values:
            taken_apart.add(x)
            waiting += maker.varying
    return taken_apart


def _without_gathers_from(sources: set[Value], parts: Sequence[Part]) -> list[Part]:
    return [dataclasses.replace(part, gather=None) if part.origin in sources else part for part in parts]


def _parts_for_group(graph: Graph, whole: Value) -> tuple[Part, ...]:
    """Takes the input of a product apart, as far as one group can hold the steps.

    A group cannot both be given a value and make it. So a gather stays outside if the group makes its source,
    either on the way to `whole` or by another gather.
    """
    parts = _find_parts(graph, whole)
    parts = _without_gathers_from(_values_taken_apart(graph, whole, parts), parts)
    gathered = {part.value for part in parts if part.gather}
    return tuple(_without_gathers_from(gathered, parts))


def linear_side(node: Node) -> int | None:
    """Tells which operand is x, if the product is x[..., features] @ kernel, in any order of the features."""
    if len(node.varying) != 1:
        return None
    side = 1 if node.operands[1].varies else 0
    product = einsum_of(node)
    matrix = product.as_matrix(side)
    if matrix is None or len(matrix.columns) != 1 or product.out != matrix.rows + matrix.columns:
        return None
    has_one_dtype = all(x.dtype == product.dtype for x in node.operands)
    return side if has_one_dtype else None


def _large_product_behind(graph: Graph, x: Value) -> tuple[Node, Einsum] | None:
    """Finds a product that makes `x` for one reader, and is much larger than its varying operands.

    A transpose may lie between them. The `Einsum` includes it, so its result has the axes of `x`.
    """
    transpose = graph.made_by(x, "transpose", alone=True)
    untransposed = transpose.operands[0] if transpose else x
    node = graph.made_by(untransposed, "dot_general", alone=True)
    if not node or linear_side(node) is not None:
        return None
    if any(2 * operand.size > x.size for operand in node.varying):
        return None
    permutation = transpose.params["permutation"] if transpose else range(x.ndim)
    return node, einsum_of(node).transposed(permutation)


def _with_factor_opened(outer: Multilinear, side: int, node: Node, inner: Einsum) -> Multilinear:
    """Replaces one factor of `outer` by the two operands of `node`, which makes it as `inner` describes."""
    # The inner product's result takes the labels that it has as a factor. Its summed axes get new ones.
    _, factor_labels = outer.factors[side]
    renamed: dict[Label, Label] = {label: ("inner", label) for label in inner.sizes}
    renamed.update(zip(inner.out, factor_labels))

    factors: list[tuple[Value, Labels]] = []
    for operand, labels in zip(node.operands, inner.labels):
        factors.append((operand, [renamed[label] for label in labels]))
    factors.append(outer.factors[1 - side])

    sizes = outer.whole.sizes | {renamed[label]: size for label, size in inner.sizes.items()}
    precision = enough_for_both(inner.precision, outer.whole.precision)
    whole = dataclasses.replace(outer.whole, sizes=sizes, precision=precision)
    return Multilinear(whole, tuple(factors))


def _largest_pair(form: Multilinear) -> int:
    """Returns the size of the largest product of two of the three factors."""
    shapes = [form.whole.shape(form.pair(third).out) for third in range(3)]
    return max(math.prod(shape) for shape in shapes)


def _as_trilinear(graph: Graph, outer: Multilinear) -> Multilinear | None:
    """Opens a factor that is itself a large product, if no pair of the three factors is larger still."""
    for side, (x, _) in enumerate(outer.factors):
        found = _large_product_behind(graph, x)
        if found is None:
            continue
        node, inner = found
        other_factor, _ = outer.factors[1 - side]
        if other_factor in (x, *node.results):
            continue  # The large product would still be needed.
        if inner.dtype != outer.whole.dtype or not all(inner.sizes.values()):
            continue
        trilinear = _with_factor_opened(outer, side, node, inner)
        if _largest_pair(trilinear) <= x.size:
            return trilinear
    return None


def _multilinear_group(graph: Graph, form: Multilinear, root: Node, dot: Node) -> Node:
    inputs = [x for x, _ in form.factors if x.varies]
    return graph.group(form, root, inputs, dot.source)


def _linear_group(graph: Graph, dot: Node, product: Einsum, side: int) -> Node:
    x = dot.operands[side]
    labels = product.labels[side]
    features = [label for label in labels if label not in product.out]
    # Parts are cut along the last axis, so that must be the only axis of features.
    can_take_apart = features == labels[-1:]
    parts = _parts_for_group(graph, x) if can_take_apart else (Part(x, x.shape, start=0, gather=None),)
    inputs = [part.origin for part in parts if part.value.varies]
    return graph.group(Linear(dot, x, parts), dot, inputs)


def match(graph: Graph, root: Node) -> Node | None:
    """Makes a group of a matrix product. A multilinear one takes in a transpose that alone reads it."""
    dot = graph.made_by(root.operands[0], "dot_general", alone=True) if root.name == "transpose" else root
    if not dot or dot.name != "dot_general" or not all(x.size for x in dot.operands):
        return None
    permutation = root.params.get("permutation", range(root.results[0].ndim))
    product = einsum_of(dot).transposed(permutation)
    bilinear = Multilinear(product, tuple(zip(dot.operands, product.labels)))

    trilinear = _as_trilinear(graph, bilinear)
    if trilinear:
        return _multilinear_group(graph, trilinear, root, dot)
    side = linear_side(dot)
    if side is None:
        return _multilinear_group(graph, bilinear, root, dot)
    if root is not dot:
        return None  # The transpose stays, and the product is matched when its turn comes.
    return _linear_group(graph, dot, product, side)
