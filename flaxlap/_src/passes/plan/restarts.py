"""Finds the parts of a graph that depend only on one narrow vector, and so can be differentiated by it.

Such a vector is the seed of a restart. Restarts may nest, so each node and value has a path: the restarts
through which all of its derivatives come, outermost first.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np

from flaxlap._src import tuning
from flaxlap._src.ir.graph import Form, Graph, Node, Value
from flaxlap._src.passes import axes

# A path has at most this many candidates, so that the search takes time in proportion to the graph.
_MAX_NESTING = 8


class Restart(Form):
    """Makes a vector the seed of new derivatives.

    Its results are the seed, and a value that stands for the restart itself, which the nodes after it name.
    """


class Finish(Form):
    """Takes a value back to the derivatives before a restart. Its operands are the value and that restart."""


@dataclasses.dataclass(eq=False)
class _RestartCandidate:
    """A vector that could be a seed, and what is known of the nodes that depend on it alone."""

    seed: Value
    products: int = 0  # How many matrix products and convolutions those nodes run.
    exits: set[Value] = dataclasses.field(default_factory=set)  # The values that other nodes read.
    communicates: bool = False

    @property
    def pays(self) -> bool:
        # After a restart, slots mean something else on each device, so they cannot be exchanged.
        if self.communicates:
            return False
        # Taking a wide result back to the old directions costs as much as a product did.
        wide_exits = [x for x in self.exits if x is not self.seed and 2 * x.size >= self.seed.size]
        return self.products >= tuning.PRODUCTS_AFTER_RESTART + len(wide_exits)


_Path = tuple[_RestartCandidate, ...]


def _common_start(a: _Path, b: _Path) -> _Path:
    # Two paths that have parted never meet again, so the candidates that agree are the first ones.
    return tuple(x for x, y in zip(a, b) if x is y)


def _record_work(node: Node, path: _Path) -> None:
    """Tells each candidate on the node's path what the node does."""
    if not path:
        return
    for eqn, repeats in node.equations():
        is_product = eqn.primitive.name in ("dot_general", "conv_general_dilated")
        communicates = axes.communicates(eqn)
        for candidate in path:
            if is_product:
                candidate.products += repeats
            if communicates:
                candidate.communicates = True


def _makes_seed(node: Node, limit: float) -> bool:
    """Tells whether the node's result is one vector of at most `limit` entries that could be a seed."""
    # After a product, a NaN in the Jacobian is in all of a slot, so the new metric spreads none.
    if node.name != "<linear>":
        return False
    result = node.results[0]
    if result.dtype not in (np.float32, np.float64):
        return False
    is_one_vector = result.size == result.shape[-1]
    return is_one_vector and result.size <= limit


def _survey(graph: Graph, limit: float) -> tuple[dict[Node, _Path], dict[Value, _Path]]:
    """Finds all candidates, and returns the paths of the active nodes and of their values."""
    node_paths: dict[Node, _Path] = {}
    value_paths: dict[Value, _Path] = dict.fromkeys(graph.inputs, ())
    for node in graph.active:
        input_paths = {x: value_paths.get(x, ()) for x in node.varying}
        path = functools.reduce(_common_start, input_paths.values())
        node_paths[node] = path

        # An input leaves each candidate that is on its path but not on the node's.
        for x, input_path in input_paths.items():
            for candidate in input_path[len(path) :]:
                candidate.exits.add(x)
        _record_work(node, path)

        if _makes_seed(node, limit) and len(path) < _MAX_NESTING:
            path = (*path, _RestartCandidate(node.results[0]))
        for result in node.results:
            value_paths[result] = path
    return node_paths, value_paths


def _chosen(path: _Path) -> _Path:
    """Keeps the candidates that pay, and that are clearly narrower than the last one kept."""
    kept: list[_RestartCandidate] = []
    for candidate in path:
        if not candidate.pays:
            continue
        if not kept or candidate.seed.size * tuning.NARROWING_OF_FULL_METRIC <= kept[-1].seed.size:
            kept.append(candidate)
    return tuple(kept)


class _RestartInserter:
    """Copies the nodes of a graph in order, and puts `Restart` and `Finish` nodes between them.

    One array may now have derivatives along several paths. It gets a separate `Value` for each.
    """

    def __init__(self, graph: Graph, value_paths: Mapping[Value, _Path]) -> None:
        self.nodes: list[Node] = []
        self._graph = graph
        self._value_paths = value_paths
        self._copies: dict[tuple[Value, _Path], Value] = {}
        self._restarts: dict[_Path, Value | None] = {(): None}  # The value for each path's last restart.

    def add(self, node: Node, surveyed_path: _Path | None) -> None:
        """Appends a node, whose path is None if its derivatives are not needed."""
        path = _chosen(surveyed_path or ())
        renamed = {}
        if surveyed_path is not None:
            renamed = {x: self.seen_from(path, x) for x in node.varying}
        operands = tuple(renamed.get(x, x) for x in node.operands)
        inputs = tuple(renamed.get(x, x) for x in node.inputs)
        restart = self._restarts[path]
        self.nodes.append(dataclasses.replace(node, operands=operands, inputs=inputs, restart=restart))

        for result in node.results:
            path_after = self._path_of(result)
            if len(path_after) > len(path):
                self._add_restart(result, path, path_after, node)

    def seen_from(self, path: _Path, x: Value) -> Value:
        """Returns `x` with its derivatives along `path`, and finishes any deeper restarts to get them."""
        if (x, path) in self._copies:
            return self._copies[x, path]
        full_path = self._path_of(x)
        if len(full_path) <= len(path):
            return x

        inner_path = full_path[: len(path) + 1]
        restart = self._restarts[inner_path]
        maker = self._graph.producer(x)
        assert restart and maker
        unfinished = self.seen_from(inner_path, x)
        finished = dataclasses.replace(x)
        self._copies[x, path] = finished
        self._add_border(Finish(), (unfinished, restart), (finished,), path, maker)
        return finished

    def _path_of(self, x: Value) -> _Path:
        return _chosen(self._value_paths.get(x, ()))

    def _add_restart(self, vector: Value, path_before: _Path, path_after: _Path, maker: Node) -> None:
        restart = Value(None)
        seed = dataclasses.replace(vector)
        self._restarts[path_after] = restart
        self._copies[vector, path_before] = vector
        self._copies[vector, path_after] = seed
        self._add_border(Restart(), (vector,), (seed, restart), path_before, maker)

    def _add_border(
        self, form: Form, operands: tuple[Value, ...], results: tuple[Value, ...], path: _Path, maker: Node
    ) -> None:
        """Appends a node that changes the derivatives of its first operand, and passes its value on."""

        def identity(value: jax.Array, *_: jax.Array) -> list[jax.Array]:
            return [value] * len(results)

        restart = self._restarts[path]
        self.nodes.append(
            Node(form, operands, operands[:1], results, maker.source, identity, restart=restart)
        )


def inserted(graph: Graph, limit: float) -> Graph:
    """Returns the graph with a `Restart` after each vector of at most `limit` entries that is worth one.

    A `Finish` stands wherever a value leaves the part of the graph that depends on that vector alone.
    """
    node_paths, value_paths = _survey(graph, limit)
    inserter = _RestartInserter(graph, value_paths)
    for node in graph.nodes:
        inserter.add(node, node_paths.get(node))
    finished_goals = {x: inserter.seen_from((), x) for x in graph.goals}
    outputs = tuple(finished_goals.get(x, x) for x in graph.outputs)
    return Graph(
        graph.inputs, graph.constants, tuple(inserter.nodes), outputs, tuple(finished_goals.values())
    )
