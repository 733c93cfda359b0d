"""Helps the recognisers to see through steps that move no element, and to know JAX's functions."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from flaxlap._src import versions
from flaxlap._src.ir.graph import Graph, Node, Value

_Label = TypeVar("_Label", bound=Hashable)


def is_library_function(jaxpr: versions.Jaxpr, name: str, sibling: Callable[..., object]) -> bool:
    """Tells whether `jaxpr` was traced from JAX's function `name`, and not from a user's namesake.

    `sibling` is a public function that JAX defines in the same file.
    """
    file = inspect.getsourcefile(inspect.unwrap(sibling))
    return versions.definition_site(jaxpr) == (name, file)


def _sizes_other_than_one(x: Value) -> list[int]:
    return [size for size in x.shape if size != 1]


def only_changes_ones(node: Node | None) -> bool:
    """Tells whether `node` adds or drops axes of size 1, and does nothing else."""
    if not node or node.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    # A reshape and a broadcast can each transpose their operand too.
    if node.name == "reshape" and node.params.get("dimensions") is not None:
        return False
    placement = list(node.params.get("broadcast_dimensions", ()))
    if placement != sorted(placement):
        return False
    return _sizes_other_than_one(node.operands[0]) == _sizes_other_than_one(node.results[0])


def unchanged(node: Node, producers: Mapping[Value, Node]) -> list[Value] | None:
    """Returns an earlier value that equals the node's result, in a list, or None if there is none."""
    x = node.operands[0]
    if only_changes_ones(node):
        # The node may undo earlier steps of its kind.
        while x.shape != node.results[0].shape and only_changes_ones(producers.get(x)):
            x = producers[x].operands[0]
    elif node.name not in ("slice", "copy", "convert_element_type"):
        return None
    # None of these steps changes an element if it keeps the shape and the dtype.
    earlier_type = x.aval.update(weak_type=False)
    result_type = node.results[0].aval.update(weak_type=False)
    return [x] if earlier_type == result_type else None


def before_broadcast(
    graph: Graph, x: Value, labels: Sequence[_Label | None]
) -> tuple[Value, list[_Label | None]]:
    """Walks back to the value that `x` repeats, which may be `x` itself.

    `labels` has a label for each axis of `x`. Returns that value and the labels of its axes, with None for
    each axis of size 1.
    """
    labels = [None if size == 1 else label for label, size in zip(labels, x.shape)]
    node = graph.producer(x)
    if node and node.name == "broadcast_in_dim":
        source_labels = [labels[axis] for axis in node.params["broadcast_dimensions"]]
        return before_broadcast(graph, node.operands[0], source_labels)
    if node and only_changes_ones(node):
        source = node.operands[0]
        remaining = (label for label, size in zip(labels, x.shape) if size != 1)
        source_labels = [None if size == 1 else next(remaining) for size in source.shape]
        return before_broadcast(graph, source, source_labels)
    return x, labels


def kept_axes(x: Value, summed: Sequence[int]) -> list[int | None]:
    """Returns the axes of `x` that a sum over `summed` keeps, with None for each of size 1.

    These are the labels that `before_broadcast` gives that sum, if it is lined up with `x` again.
    """
    return [None if size == 1 else axis for axis, size in enumerate(x.shape) if axis not in summed]
