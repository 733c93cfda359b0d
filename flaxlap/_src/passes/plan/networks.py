"""Groups the products and elementwise nodes that act on one point's vectors, from first product to last."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from flaxlap._src import tuning, versions
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.kernels.fused.translation import knows
from flaxlap._src.passes import staging


class Network(Form):
    """Its body runs as it would alone, but within one kernel."""


def _is_known(eqn: versions.Equation) -> bool:
    if eqn.primitive.name in ("custom_jvp_call", "jit"):
        return all(_is_known(inner) for sub in versions.sub_jaxprs(eqn) for inner in sub.jaxpr.eqns)
    return knows(eqn.primitive.name)


def _fits(node: Node) -> bool:
    if node.body:
        return all(_fits(step) for step in node.body.nodes if any(x.depends for x in step.results))
    if isinstance(node.op, Form) or not (
        isinstance(node.op, staging.Staged) or _is_known(node.source.equation)
    ):
        return False
    return all(x.size <= tuning.MAX_NETWORK_VECTORS * max(x.shape, default=1) for x in node.results)


def _is_product(node: Node) -> bool:
    return node.name in ("<linear>", "<dense>") or (node.name == "<multilinear>" and len(node.varying) == 1)


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """All nodes, in an order in which each run is a network, or is one node."""
    run: list[Node] = []
    made: set[Value] = set()
    for node in graph.nodes:
        follows, starts = not made.isdisjoint(node.operands), _is_product(node) and graph.is_active(node)
        joins = (follows or starts) and _fits(node)
        if node.has_effects or (node.restart is not run[0].restart if joins and run else follows):
            yield run
            run, made, joins = [], set(), joins and starts
        if joins:
            run.append(node)
            made.update(node.results)
        else:
            yield [node]
    yield run


def _network(graph: Graph, nodes: Sequence[Node], users: dict[Value, set[Node | None]]) -> Node:
    made, members = dict.fromkeys(x for node in nodes for x in node.results), set(nodes)
    operands = tuple(dict.fromkeys(x for node in nodes for x in node.operands if x not in made))
    results = tuple(x for x in made if not users[x] <= members)
    body = Graph(operands, {}, tuple(nodes), results, tuple(x for x in results if x in graph.wanted))
    inputs = tuple(x for x in operands if x in body.wanted)
    return Node(
        Network(), operands, inputs, results, nodes[0].source, body.values, {}, body, nodes[0].restart
    )


def grouped(graph: Graph) -> Graph:
    users: dict[Value, set[Node | None]] = collections.defaultdict(set, {x: {None} for x in graph.outputs})
    for node in graph.nodes:
        for x in node.operands:
            users[x].add(node)
    nodes: list[Node] = []
    for run in _runs(graph):
        products = [i for i, node in enumerate(run) if _is_product(node)]
        stop = products[-1] + 1 if len(products) > 1 else 0
        nodes += [_network(graph, run[:stop], users), *run[stop:]] if stop else run
    return dataclasses.replace(graph, nodes=tuple(nodes))
