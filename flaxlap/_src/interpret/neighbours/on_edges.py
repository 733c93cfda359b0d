"""Runs a node on jets that have derivatives on edges.

Once no two entries of a row share a direction, they are orthogonal under a diagonal W. A node that treats all
rows alike then runs its usual rule twice: once on the derivatives that are not on edges, and once on the
edges, where each edge gets the values of its row. A few nodes that work across rows have a rule here.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, Operand, add, derivatives_of, is_jet, value_of
from flaxlap._src.algebra.metric import Diagonal, look_up
from flaxlap._src.algebra.packing import Packing
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.algebras.laplacian import LaplacianAlgebra
from flaxlap._src.interpret.context import Call, Runner
from flaxlap._src.interpret.neighbours.aliases import base_of
from flaxlap._src.interpret.neighbours.edges import EdgeJet, Edges, Links, index_along
from flaxlap._src.interpret.neighbours.row_axes import row_axes
from flaxlap._src.ir.graph import Value

_RowAxes = Mapping[Value, int]  # The axis that counts the rows, for each operand and result that has one.


class _EdgeResult(NamedTuple):
    """What the edges of one scatter contribute to one result of a node."""

    data: MaybeArray  # The result's derivatives on those edges.
    curvature: MaybeArray  # What they add to the result's Laplacian.


class _Piece(NamedTuple):
    """A range of rows that a slice or a split cuts out."""

    start: int
    row_count: int


def _run_without_edges(call: Call, runner: Runner) -> Sequence[Operand]:
    """Runs the node on its operands' derivatives, leaving out those that are stored on edges."""
    args = {}
    for operand, x in zip(call.node.operands, call.args):
        args[operand] = x.without_edges() if isinstance(x, EdgeJet) else x
    return runner(dataclasses.replace(call, args=[args[operand] for operand in call.node.operands]))


def _with_edges(y: Operand, edges: Edges, *curvatures: MaybeArray) -> EdgeJet:
    """Gives `edges` to a result that was computed without them, and adds `curvatures` to its Laplacian."""
    jacobian, laplacian = derivatives_of(y)
    value = jnp.asarray(value_of(y))
    return EdgeJet(value, jacobian, add(laplacian, *curvatures), edges=edges)


def _index_by_row(jets: Mapping[Value, JetArray], axes: _RowAxes, row_count: int) -> Index:
    """Returns an index[K, N] of the directions that any of the jets has in each row, apart from its edges."""
    covers: list[Index] = []
    for operand, x in jets.items():
        if not x.jacobian.terms:
            continue
        other_axes = [axis for axis in range(x.ndim) if axis != axes.get(operand)]
        cover = x.jacobian.cover(other_axes)
        covers.append(np.broadcast_to(cover.reshape(len(cover), -1), (len(cover), row_count)))
    index = support.union(covers) if covers else np.zeros((0, 1), int)
    return np.broadcast_to(index, (len(index), row_count))


def _is_cleared(edges: Edges, all_links: list[Links], index: Index) -> bool:
    """Tells whether `edges.cleared` would have nothing to do for these links and this index."""
    if list(edges.parts) != all_links or edges.clear_of is None:
        return False
    promised = Packing(edges.clear_of if len(edges.clear_of) else None)
    needed = Packing(index if len(index) else None)
    return promised.holds(needed)


def _cleared_arguments(call: Call, axes: _RowAxes, row_count: int) -> list[Operand] | None:
    """Returns the arguments with all their entries orthogonal, or None if dense Jacobians are as narrow."""
    jets = {operand: x for operand, x in zip(call.node.operands, call.args) if is_jet(x)}
    distinct_links: set[Links] = set()
    for x in jets.values():
        if isinstance(x, EdgeJet):
            distinct_links.update(x.edges.parts)
    all_links = sorted(distinct_links, key=lambda links: links.serial)

    index = _index_by_row(jets, axes, row_count)
    entries_per_row = sum(links.directions.size for links in all_links) / row_count
    if len(index) + entries_per_row >= call.context.metric.size:
        return None

    aliases = call.context.aliases
    assert aliases is not None
    for operand, x in jets.items():
        if isinstance(x, EdgeJet) and not _is_cleared(x.edges, all_links, index):
            taken_out, edges = x.edges.cleared(all_links, index, aliases.directions(index))
            jacobian = x.without_edges(taken_out).jacobian
            jets[operand] = EdgeJet(x.value, jacobian, x.laplacian, edges=edges)
    return [jets.get(operand, x) for operand, x in zip(call.node.operands, call.args)]


def _run_layer(
    call: Call,
    axes: _RowAxes,
    runner: Runner,
    rows: jax.Array,
    directions: jax.Array,
    data_by_operand: list[MaybeArray],
) -> list[_EdgeResult]:
    """Runs the node on one layer of edges, which has rows[N] and directions[K, N].

    The entries are orthogonal, so they can pose as the directions of a small diagonal metric. If all weights
    are one, the edges can share K such directions. Otherwise each entry needs one, to carry its weight.
    """
    node = call.node
    metric = base_of(call.context.metric)
    assert isinstance(metric, Diagonal)
    width, row_count = directions.shape
    direction_count = width if metric.diagonal is None else width * row_count
    index = np.arange(direction_count).reshape(width, -1)

    args: dict[Value, Operand] = {}
    for operand, value, data in zip(node.operands, call.values, data_by_operand):
        if operand in axes:
            value = jnp.take(value, rows, axes[operand], mode="clip")
        if data is None:
            args[operand] = value
        else:
            term = Term(data, index_along(index, axes[operand], value.ndim))
            args[operand] = JetArray.of(value, Jacobian.of(value.shape, [term]), None)

    weights = None
    if metric.diagonal is not None:
        weights = look_up(metric.diagonal, jnp.maximum(directions, 0)).ravel()
    algebra = LaplacianAlgebra(Diagonal(direction_count, weights))
    context = dataclasses.replace(call.context, algebra=algebra, aliases=None, journal=None)
    results = runner(Call(node, [args[operand] for operand in node.operands], call.wanted, context))

    edge_results = []
    for result, y in zip(node.results, results):
        if is_jet(y):
            data = y.jacobian.onto(index_along(index, axes[result], y.ndim), y.dtype)
            edge_results.append(_EdgeResult(data, y.laplacian))
        else:
            edge_results.append(_EdgeResult(None, None))
    return edge_results


def _sum_into_rows(curvature: jax.Array, links: Links, axis: int) -> jax.Array:
    """Adds each edge's share of curvature[T, *shape] to its row, for a value that has its rows on `axis`."""
    row_count = links.rows.shape[1]
    rows_first = jnp.moveaxis(curvature, 1 + axis, 1)
    # An edge with no live entry goes to a row out of range, which drops it.
    is_live = (links.directions != support.DEAD).any(1)
    rows = jnp.where(is_live, links.rows, row_count).ravel()
    by_edge = rows_first.reshape(len(rows), *rows_first.shape[2:])
    by_row = jax.ops.segment_sum(by_edge, rows, row_count)
    return jnp.moveaxis(by_row, 0, axis)


def _run_on_links(call: Call, links: Links, axes: _RowAxes, runner: Runner) -> list[_EdgeResult]:
    """Runs the node on all layers of the edges of one scatter, and returns their part in each result."""

    def run_layer(rows: jax.Array, directions: jax.Array, data: list[MaybeArray]) -> list[_EdgeResult]:
        return _run_layer(call, axes, runner, rows, directions, data)

    data_by_operand = [x.edges.parts[links] if isinstance(x, EdgeJet) else None for x in call.args]
    by_layer = jax.vmap(run_layer)(links.rows, links.directions, data_by_operand)

    edge_results = []
    for result, (data, curvature) in zip(call.node.results, by_layer):
        if curvature is not None:
            curvature = _sum_into_rows(curvature, links, axes[result])
        edge_results.append(_EdgeResult(data, curvature))
    return edge_results


def _run_row_by_row(call: Call, axes: _RowAxes, runner: Runner) -> list[Operand] | None:
    """Runs a node that treats all rows alike, or returns None if dense Jacobians are as narrow."""
    first_result = call.node.results[0]
    args = _cleared_arguments(call, axes, first_result.shape[axes[first_result]])
    if args is None:
        return None
    call = dataclasses.replace(call, args=args)

    # All edges now have the same links. The results can only keep the weakest of their promises.
    all_edges = [x.edges for x in args if isinstance(x, EdgeJet)]
    weakest = min(all_edges, key=lambda edges: 0 if edges.clear_of is None else len(edges.clear_of))
    on_links = {links: _run_on_links(call, links, axes, runner) for links in weakest.parts}
    plain_results = _run_without_edges(call, runner)

    results = []
    for position, (result, y) in enumerate(zip(call.node.results, plain_results)):
        parts = {}
        curvatures = []
        for links, edge_results in on_links.items():
            data, curvature = edge_results[position]
            curvatures.append(curvature)
            if data is not None:
                parts[links] = data
        if parts:
            y = _with_edges(y, Edges(result.shape, axes[result], parts, weakest.clear_of), *curvatures)
        results.append(y)
    return results


def _sum_over_rows(call: Call, edges: Edges, runner: Runner) -> list[Operand]:
    """Runs a `reduce_sum` over the rows, whose result is dense and has no edges."""
    (y,) = _run_without_edges(call, runner)
    jacobian, laplacian = derivatives_of(y)
    from_edges = edges.sum(call.params["axes"], call.context.metric.size)
    return [JetArray.of(value_of(y), jacobian + from_edges, laplacian)]


def _pieces(call: Call, edges: Edges) -> list[_Piece] | None:
    """Returns the rows of each result of a slice or a split, or None if it does more than cut rows apart."""
    axis = edges.axis
    row_counts = [result.shape[axis] for result in call.node.results]
    if call.node.name == "split":
        if call.params["axis"] != axis:
            return None
        starts = itertools.accumulate(row_counts, initial=0)
        return [_Piece(start, row_count) for start, row_count in zip(starts, row_counts)]

    shape = call.node.results[0].shape
    keeps_other_axes = shape[:axis] + shape[axis + 1 :] == edges.shape[:axis] + edges.shape[axis + 1 :]
    has_strides = any(stride != 1 for stride in call.params["strides"] or ())
    if has_strides or not keeps_other_axes:
        return None
    return [_Piece(call.params["start_indices"][axis], row_counts[0])]


def _cut_rows(call: Call, edges: Edges, runner: Runner) -> list[Operand] | None:
    """Runs a slice or a split, if each of its results is a range of several rows."""
    pieces = _pieces(call, edges)
    if not pieces or any(piece.row_count <= 1 for piece in pieces):
        return None
    results: list[Operand] = []
    for y, piece in zip(_run_without_edges(call, runner), pieces):
        results.append(_with_edges(y, edges.shifted(piece.start, piece.row_count)))
    return results


def _join_rows(call: Call, edges_at: dict[int, Edges], runner: Runner) -> list[Operand] | None:
    """Runs a concatenation, if it is along the rows of all operands that have edges."""
    axis = call.params["dimension"]
    if any(edges.axis != axis for edges in edges_at.values()):
        return None
    starts = list(itertools.accumulate((x.shape[axis] for x in call.args), initial=0))
    row_count = starts[-1]

    y = _run_without_edges(call, runner)[0]
    joined: Edges | None = None
    for position, edges in edges_at.items():
        shifted = edges.shifted(-starts[position], row_count)
        joined = shifted if joined is None else joined + shifted
    assert joined is not None
    return [_with_edges(y, joined)]


def _scatter_into(call: Call, edges: Edges, runner: Runner) -> list[Operand] | None:
    """Runs a scatter that adds to an operand with `edges`. They pass through, and it may make more."""
    (y,) = _run_without_edges(call, runner)
    if not isinstance(y, EdgeJet):
        return [_with_edges(y, edges)]
    if y.edges.axis != edges.axis:
        return None
    return [_with_edges(y, edges + y.edges)]


def _run_across_rows(call: Call, edges_at: dict[int, Edges], runner: Runner) -> Sequence[Operand] | None:
    """Runs a node that does not treat all rows alike, or returns None if it has no rule for edges."""
    name = call.node.name
    edges = next(iter(edges_at.values()))
    if name == "<determinant>" and edges.axis >= len(edges.shape) - 2:
        return runner(call)  # Its rule reads edges along either axis of the matrices.
    if name == "reduce_sum" and edges.axis in call.params["axes"]:
        return _sum_over_rows(call, edges, runner)
    if name in ("slice", "split"):
        return _cut_rows(call, edges, runner)
    if name == "concatenate":
        return _join_rows(call, edges_at, runner)
    if name in ("scatter-add", "scatter-sub") and list(edges_at) == [0]:
        return _scatter_into(call, edges, runner)
    return None


def run(call: Call, runner: Runner) -> Sequence[Operand] | None:
    """Runs a node some of whose arguments have edges, or returns None if these must be made dense first."""
    edges_at = {position: x.edges for position, x in enumerate(call.args) if isinstance(x, EdgeJet)}
    row_counts = {edges.row_count for edges in edges_at.values()}
    if len(row_counts) == 1:
        given_axes = {call.node.operands[position]: edges.axis for position, edges in edges_at.items()}
        axes = row_axes(call.node, given_axes)
        if axes:
            return _run_row_by_row(call, axes, runner)
    return _run_across_rows(call, edges_at, runner)
