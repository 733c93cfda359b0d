"""Finds the parts of a graph that depend only on one narrow vector, and so can be differentiated by it."""

import dataclasses
import functools

import numpy as np

from flaxlap._src import tuning
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes import axes

# Candidates within candidates, so that the search is linear.
_MAX_NESTING = 8


class Restart(Form):
    """From a vector to its seed, and to the restart itself, which the nodes after it name."""


class Finish(Form):
    """From a value and the restart that it comes after, back to the derivatives before that."""


@dataclasses.dataclass(eq=False)
class _Candidate:
    seed: Value
    products: int = 0
    exits: set[Value] = dataclasses.field(default_factory=set)
    communicates: bool = False

    @property
    def pays(self) -> bool:
        # Taking a wide result back to the old inputs costs as much as a product did.
        wide = sum(2 * x.size >= self.seed.size for x in self.exits if x is not self.seed)
        return self.products >= tuning.PRODUCTS_AFTER_RESTART + wide and not self.communicates


_Path = tuple[_Candidate, ...]


def _common(a: _Path, b: _Path) -> _Path:
    return tuple(x for x, y in zip(a, b) if x is y)


def _survey(graph: Graph, limit: float) -> tuple[dict[Node, _Path], dict[Value, _Path]]:
    """For each node and value, the candidates through which all of its derivatives come."""
    nodes: dict[Node, _Path] = {}
    values: dict[Value, _Path] = dict.fromkeys(graph.inputs, ())
    for node in graph.active:
        path = nodes[node] = functools.reduce(_common, (values.get(x, ()) for x in node.varying))
        for x in node.varying:
            for candidate in values.get(x, ())[len(path) :]:
                candidate.exits.add(x)
        for eqn, repeats in node.equations() if path else ():
            for candidate in path:
                candidate.products += repeats * (
                    eqn.primitive.name in ("dot_general", "conv_general_dilated")
                )
                # After a restart, slots mean something else on each device, so they cannot be exchanged.
                candidate.communicates |= axes.communicates(eqn)
        # After a product, a NaN in the Jacobian is in all of a slot, so the new metric spreads none.
        if node.name == "<linear>" and (y := node.results[0]).dtype in (np.float32, np.float64):
            is_narrow = y.size == y.shape[-1] <= limit
            path += (_Candidate(y),) * (is_narrow and len(path) < _MAX_NESTING)
        values.update(dict.fromkeys(node.results, path))
    return nodes, values


def _chosen(path: _Path) -> _Path:
    kept: list[_Candidate] = []
    for new in path:
        if new.pays and (not kept or new.seed.size * tuning.NARROWING_OF_FULL_METRIC <= kept[-1].seed.size):
            kept.append(new)
    return tuple(kept)


def inserted(graph: Graph, limit: float) -> Graph:
    """With a `Restart` after each vector of at most `limit` entries that is worth one, and each `Finish`."""
    of_node, of_value = _survey(graph, limit)
    nodes: list[Node] = []
    names: dict[tuple[Value, _Path], Value] = {}
    restarts: dict[_Path, Value | None] = {(): None}

    def add(form: Form, x: Value, *others: Value, results: tuple[Value, ...], path: _Path, at: Node) -> None:
        identity = lambda value, *_: [value] * len(results)
        nodes.append(Node(form, (x, *others), (x,), results, at.source, identity, restart=restarts[path]))

    def seen_from(path: _Path, x: Value) -> Value:
        own = _chosen(of_value.get(x, ()))
        if (x, path) not in names and len(own) > len(path):
            inner, names[x, path] = own[: len(path) + 1], dataclasses.replace(x)
            restart, maker = restarts[inner], graph.producer(x)
            assert restart and maker
            add(Finish(), seen_from(inner, x), restart, results=(names[x, path],), path=path, at=maker)
        return names.get((x, path), x)

    for node in graph.nodes:
        path = _chosen(of_node.get(node, ()))
        renamed = {x: seen_from(path, x) for x in node.varying if node in of_node}
        operands, inputs = (tuple(renamed.get(x, x) for x in xs) for xs in (node.operands, node.inputs))
        nodes.append(dataclasses.replace(node, operands=operands, inputs=inputs, restart=restarts[path]))
        for x in node.results:
            if len(after := _chosen(of_value.get(x, ()))) > len(path):
                restart = restarts[after] = Value(None)
                names[x, path], names[x, after] = x, dataclasses.replace(x)
                add(Restart(), x, results=(names[x, after], restart), path=path, at=node)
    final = {x: seen_from((), x) for x in graph.goals}
    outputs = tuple(final.get(x, x) for x in graph.outputs)
    return Graph(graph.inputs, graph.constants, tuple(nodes), outputs, tuple(final.values()))
