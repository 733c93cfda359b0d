"""The third pass: chooses what runs fused, and where derivatives restart. A plan is a graph of groups."""

import dataclasses
import functools

from flaxlap._src.ir.graph import Form, Graph, Node
from flaxlap._src.passes.plan import chains, dense, networks, products, restarts, row_blocks


def _with_plan_of_body(graph: Graph, node: Node) -> Node | None:
    """Gives a recognised group the plan for its body. That is made only if the group's rule declines."""
    if not isinstance(node.op, Form) or node.op.is_planned or node.body is None:
        return None
    return dataclasses.replace(node, plan_of_body=functools.partial(plan, node.body, 0))


def plan(graph: Graph, restart_below: float, for_accelerator: bool = False) -> Graph:
    """Groups the nodes that should run as one. A vector of up to `restart_below` entries may get a restart.

    The order matters. A restart follows a `Linear` group, a dense layer joins such a group to chains, and a
    network joins the groups before it.
    """
    graph = graph.rewritten(_with_plan_of_body, products.match)
    graph = restarts.inserted(graph, restart_below)
    graph = graph.rewritten(chains.matcher(graph))
    graph = graph.rewritten(chains.match_picked)
    for match in dense.MATCHERS:
        graph = graph.rewritten(match)
    graph = networks.grouped(graph, for_accelerator)
    return row_blocks.grouped(graph) if for_accelerator else graph
