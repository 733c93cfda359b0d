"""Groups the products and elementwise nodes that act on one point's vectors, from first product to last.

A network may also treat many points alike, with arrays of [points, features].
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from flaxlap._src import tuning, versions
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.kernels.fused.translation import knows
from flaxlap._src.passes import staging


@dataclasses.dataclass(frozen=True)
class Network(Form):
    """Its body runs as it would alone, but within one kernel."""

    points: int = 1


# This gives the number of points of a network that a node could join, or None if it can join none.
_PointsOf = Callable[[Node], int | None]


def _is_known(eqn: versions.Equation) -> bool:
    """Tells whether the kernel can run the equation or, if it is a call, everything within it."""
    if eqn.primitive.name not in ("custom_jvp_call", "jit"):
        return knows(eqn.primitive.name)
    inner_equations: list[versions.Equation] = []
    for body in versions.sub_jaxprs(eqn):
        inner_equations.extend(body.jaxpr.eqns)
    return all(map(_is_known, inner_equations))


def _steps(node: Node) -> Iterator[Node]:
    """Yields the node itself or, if it is a group, the nodes within it that depend on the input."""
    if not node.body:
        yield node
        return
    for step in node.body.nodes:
        if any(x.depends for x in step.results):
            yield from _steps(step)


def _suits_the_kernel(step: Node) -> bool:
    if isinstance(step.op, Form):
        return False
    return isinstance(step.op, staging.Staged) or _is_known(step.source.equation)


def _one_point(node: Node) -> int | None:
    """Returns 1 if the node can join a network of one point, and otherwise None."""
    for step in _steps(node):
        if not _suits_the_kernel(step):
            return None
        if any(x.size > tuning.MAX_NETWORK_VECTORS * max(x.shape, default=1) for x in step.results):
            return None
    return 1


def _many_points(node: Node) -> int | None:
    """Returns the number of points if the node can join a network of many, and otherwise None.

    It goes by the shape alone. The kernel finds out later whether the node really treats the points alike.
    """
    if isinstance(node.op, Network) or len(node.results) != 1 or node.results[0].ndim != 2:
        return None
    points, _ = node.results[0].shape
    if not isinstance(points, int) or points < tuning.MIN_NETWORK_POINTS:
        return None
    return points if all(map(_suits_the_kernel, _steps(node))) else None


def _is_product(node: Node) -> bool:
    return node.name in ("<linear>", "<dense>") or (node.name == "<multilinear>" and len(node.varying) == 1)


def _runs(graph: Graph, points_of: _PointsOf) -> Iterator[list[Node]]:
    """Yields all nodes, in an order in which each run is a network, or is one node."""
    run: list[Node] = []
    made: set[Value] = set()
    kind_of_run = None
    for node in graph.nodes:
        follows = not made.isdisjoint(node.operands)
        starts = _is_product(node) and graph.is_active(node)
        points = points_of(node) if follows or starts else None
        joins = points is not None
        kind = points, node.restart
        ends_run = kind != kind_of_run if joins and run else follows
        if ends_run or node.has_effects:
            yield run
            run = []
            made = set()
            joins = joins and starts
        if joins:
            run.append(node)
            made.update(node.results)
            kind_of_run = kind
        else:
            yield [node]
    yield run


def _network(
    graph: Graph, form: Network, nodes: Sequence[Node], users: dict[Value, set[Node | None]]
) -> Node:
    """Returns one node that runs all `nodes`. Its results are the values that are read outside it."""
    made: dict[Value, None] = {}
    read: dict[Value, None] = {}
    for node in nodes:
        made.update(dict.fromkeys(node.results))
        read.update(dict.fromkeys(node.operands))
    members = set(nodes)
    operands = tuple(x for x in read if x not in made)
    results = tuple(x for x in made if not users[x] <= members)
    wanted = tuple(x for x in results if x in graph.wanted)
    body = Graph(operands, {}, tuple(nodes), results, wanted)
    inputs = tuple(x for x in operands if x in body.wanted)
    return Node(form, operands, inputs, results, nodes[0].source, body.values, {}, body, nodes[0].restart)


def _has_few_weights(nodes: Sequence[Node]) -> bool:
    weights: set[Value] = set()
    for node in nodes:
        weights.update(x for x in node.operands if not x.depends)
    size = sum(x.size for x in weights)
    return isinstance(size, int) and size <= tuning.MAX_WEIGHTS_OF_MANY_POINTS


def _grouped(graph: Graph, points_of: _PointsOf) -> Graph:
    """Makes a network of each run that has several products, up to the last of them."""
    # None stands for the caller, who reads the outputs.
    users: dict[Value, set[Node | None]] = collections.defaultdict(set, {x: {None} for x in graph.outputs})
    for node in graph.nodes:
        for x in node.operands:
            users[x].add(node)
    nodes: list[Node] = []
    for run in _runs(graph, points_of):
        products = [i for i, node in enumerate(run) if _is_product(node)]
        points = points_of(run[0]) if len(products) > 1 else None
        if points == 1 or (points and _has_few_weights(run)):
            stop = products[-1] + 1
            nodes += [_network(graph, Network(points), run[:stop], users), *run[stop:]]
        else:
            nodes += run
    return dataclasses.replace(graph, nodes=tuple(nodes))


def grouped(graph: Graph, for_accelerator: bool) -> Graph:
    graph = _grouped(graph, _one_point)
    # Only the CPU's kernel gains anything from a network of many points.
    return graph if for_accelerator else _grouped(graph, _many_points)
