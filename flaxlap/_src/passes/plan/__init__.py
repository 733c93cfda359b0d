"""The third pass: chooses what runs fused, and where derivatives restart. A plan is a graph of groups."""

from flaxlap._src.ir.graph import Graph
from flaxlap._src.passes.plan import chains, dense, networks, products, restarts


def plan(graph: Graph, restart_below: float) -> Graph:
    """`restart_below` is the size under which a vector is worth a restart."""
    graph = restarts.inserted(graph.rewritten(products.match), restart_below)
    graph = graph.rewritten(chains.matcher(graph)).rewritten(chains.match_picked)
    for match in dense.MATCHERS:
        graph = graph.rewritten(match)
    return networks.grouped(graph)
