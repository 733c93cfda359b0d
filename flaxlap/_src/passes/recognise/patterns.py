"""What the recognisers share: steps that move no element, and JAX's own functions."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from flaxlap._src import versions
from flaxlap._src.ir.graph import Graph, Node, Value

_Label = TypeVar("_Label", bound=Hashable)


def is_library_function(jaxpr: versions.Jaxpr, name: str, sibling: Callable[..., object]) -> bool:
    """Whether `jaxpr` is of JAX's function `name`, from the file of `sibling`, and not of a namesake."""
    return versions.definition_site(jaxpr) == (name, inspect.getsourcefile(inspect.unwrap(sibling)))


def only_changes_ones(node: Node | None) -> bool:
    """Whether `node` adds or drops axes of size 1, and does nothing else."""
    if not node or node.name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return False
    order = list(node.params.get("broadcast_dimensions", ()))
    in_order = order == sorted(order) and (node.params.get("dimensions") is None or node.name == "squeeze")
    before, after = ([n for n in x.shape if n != 1] for x in (node.operands[0], node.results[0]))
    return in_order and before == after


def unchanged(node: Node, producers: Mapping[Value, Node]) -> list[Value] | None:
    """An earlier value that equals the node's result, if there is one."""
    x = node.operands[0]
    if only_changes_ones(node):
        while x.shape != node.results[0].shape and only_changes_ones(producers.get(x)):
            x = producers[x].operands[0]
    elif node.name not in ("slice", "copy", "convert_element_type"):
        return None
    return [x] if x.aval.update(weak_type=False) == node.results[0].aval.update(weak_type=False) else None


def before_broadcast(
    graph: Graph, x: Value, labels: Sequence[_Label | None]
) -> tuple[Value, list[_Label | None]]:
    """The value that `x` repeats, and the labels of its axes, given those of `x`. Size 1 has None."""
    labels = [None if size == 1 else label for label, size in zip(labels, x.shape)]
    node = graph.producer(x)
    if node and node.name == "broadcast_in_dim":
        return before_broadcast(
            graph, node.operands[0], [labels[a] for a in node.params["broadcast_dimensions"]]
        )
    if node and only_changes_ones(node):
        rest = (label for label, size in zip(labels, x.shape) if size != 1)
        source = node.operands[0]
        return before_broadcast(graph, source, [None if size == 1 else next(rest) for size in source.shape])
    return x, labels


def kept_axes(x: Value, summed: Sequence[int]) -> list[int | None]:
    """The labels of a sum of `x`, for a sum that lines up with `x` again."""
    return [None if size == 1 else axis for axis, size in enumerate(x.shape) if axis not in summed]
