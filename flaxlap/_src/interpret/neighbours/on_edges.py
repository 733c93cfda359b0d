"""Runs a node on jets that have derivatives on edges.

Once no two entries of a row share an input, they are orthogonal under a diagonal W. A node that treats rows
alike then runs its usual rule twice: on the nodes' own slots, and on the edges, each with its row's values.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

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
from flaxlap._src.interpret.neighbours.edges import EdgeJet, Edges, Links, along
from flaxlap._src.interpret.neighbours.row_axes import row_axes
from flaxlap._src.ir.graph import Value


def _own_slots(x: JetArray, axis: int | None, count: int) -> Index:
    cover = x.jacobian.cover(a for a in range(x.ndim) if a != axis)
    return np.broadcast_to(cover.reshape(len(cover), -1), (len(cover), count))


def _cleared(call: Call, axes: Mapping[Value, int], count: int) -> list[Operand] | None:
    """The arguments, with all their entries orthogonal. None if dense Jacobians would be as narrow."""
    jets = {name: x for name, x in zip(call.node.operands, call.args) if is_jet(x)}
    edges = [x.edges for x in jets.values() if isinstance(x, EdgeJet)]
    every = sorted({links for own in edges for links in own.parts}, key=lambda links: links.serial)
    covers = [_own_slots(x, axes.get(name), count) for name, x in jets.items() if x.jacobian.terms]
    index = support.union(covers) if covers else np.zeros((0, 1), int)
    index = np.broadcast_to(index, (len(index), count))
    if len(index) + sum(links.inputs.size for links in every) / count >= call.context.metric.size:
        return None

    def is_clear(own: Edges) -> bool:
        as_packing = lambda x: Packing(x if len(x) else None)
        return (
            [*own.parts] == every
            and own.clear_of is not None
            and as_packing(own.clear_of).holds(as_packing(index))
        )

    assert call.context.aliases is not None
    for name, x in jets.items():
        if isinstance(x, EdgeJet) and not is_clear(x.edges):
            moved, rest = x.edges.cleared(every, index, call.context.aliases.inputs(index))
            jets[name] = EdgeJet(x.value, x.plus(moved).jacobian, x.laplacian, edges=rest)
    return [jets.get(name, x) for name, x in zip(call.node.operands, call.args)]


def _on_links(
    call: Call, links: Links, axes: Mapping[Value, int], runner: Runner
) -> list[tuple[MaybeArray, MaybeArray]]:
    """For each result, its data on these edges, and what they add to its Laplacian."""
    node, metric, (_, width, count) = call.node, base_of(call.context.metric), links.inputs.shape
    assert isinstance(metric, Diagonal)
    diagonal = metric.diagonal
    index = np.arange(width * (1 if diagonal is None else count)).reshape(width, -1)

    def layer(
        rows: jax.Array, inputs: jax.Array, given: list[MaybeArray]
    ) -> list[tuple[MaybeArray, MaybeArray]]:
        args: dict[Value, Operand] = {}
        for name, x, data in zip(node.operands, call.values, given):
            args[name] = x = jnp.take(x, rows, axes[name], mode="clip") if name in axes else x
            if data is not None:
                args[name] = JetArray.of(
                    x, Jacobian.of(x.shape, [Term(data, along(index, axes[name], x.ndim))]), None
                )
        own = Diagonal(
            index.size, None if diagonal is None else look_up(diagonal, jnp.maximum(inputs, 0)).ravel()
        )
        context = dataclasses.replace(call.context, algebra=LaplacianAlgebra(own), aliases=None, journal=None)
        results = runner(Call(node, [args[name] for name in node.operands], call.wanted, context))
        return [
            (y.jacobian.onto(along(index, axes[name], y.ndim), y.dtype), y.laplacian)
            if is_jet(y)
            else (None, None)
            for name, y in zip(node.results, results)
        ]

    def by_row(curvature: jax.Array, axis: int) -> jax.Array:
        curvature = jnp.moveaxis(curvature, 1 + axis, 1)
        rows = jnp.where((links.inputs != support.DEAD).any(1), links.rows, count).ravel()
        total = jax.ops.segment_sum(curvature.reshape(len(rows), *curvature.shape[2:]), rows, count)
        return jnp.moveaxis(total, 0, axis)

    given = [x.edges.parts[links] if isinstance(x, EdgeJet) else None for x in call.args]
    return [
        (data, None if curvature is None else by_row(curvature, axes[name]))
        for name, (data, curvature) in zip(node.results, jax.vmap(layer)(links.rows, links.inputs, given))
    ]


def _plain(call: Call, runner: Runner) -> Sequence[Operand]:
    """Of all but the edges."""
    args = {name: x.plus() if isinstance(x, EdgeJet) else x for name, x in zip(call.node.operands, call.args)}
    return runner(dataclasses.replace(call, args=[args[name] for name in call.node.operands]))


def _with_edges(y: Operand, edges: Edges, *curvatures: MaybeArray) -> EdgeJet:
    (jacobian, laplacian), value = derivatives_of(y), jnp.asarray(value_of(y))
    return EdgeJet(value, jacobian, add(laplacian, *curvatures), edges=edges)


def _row_by_row(call: Call, axes: Mapping[Value, int], runner: Runner) -> list[Operand] | None:
    count = call.node.results[0].shape[axes[call.node.results[0]]]
    if (args := _cleared(call, axes, count)) is None:
        return None
    call = dataclasses.replace(call, args=args)
    like = min(
        (x.edges for x in args if isinstance(x, EdgeJet)),
        key=lambda x: 0 if x.clear_of is None else len(x.clear_of),
    )
    found, results = {links: _on_links(call, links, axes, runner) for links in like.parts}, []
    for i, (name, y) in enumerate(zip(call.node.results, _plain(call, runner))):
        parts = {links: data for links, own in found.items() if (data := own[i][0]) is not None}
        edges = Edges(name.shape, axes[name], parts, like.clear_of)
        results.append(_with_edges(y, edges, *(own[i][1] for own in found.values())) if parts else y)
    return results


def _pieces(call: Call, edges: Edges) -> list[tuple[int, int]] | None:
    """The first row and the number of rows of each result, if the node only cuts the rows apart."""
    p, counts = call.params, [y.shape[edges.axis] for y in call.node.results]
    if call.node.name == "split":
        return [*zip(itertools.accumulate(counts, initial=0), counts)] if p["axis"] == edges.axis else None
    others = lambda shape: shape[: edges.axis] + shape[edges.axis + 1 :]
    is_plain = all(n == 1 for n in p["strides"] or ()) and others(edges.shape) == others(
        call.node.results[0].shape
    )
    return [(p["start_indices"][edges.axis], counts[0])] if is_plain else None


def _across_rows(call: Call, given: dict[int, Edges], runner: Runner) -> Sequence[Operand] | None:
    """The nodes that have a rule for edges, though they do not treat rows alike."""
    name, p, (edges, *_) = call.node.name, call.params, given.values()
    if name == "<determinant>" and edges.axis >= len(edges.shape) - 2:
        return runner(call)
    if name == "reduce_sum" and edges.axis in p["axes"]:
        (y,) = _plain(call, runner)
        jacobian, laplacian = derivatives_of(y)
        return [
            JetArray.of(value_of(y), jacobian + edges.sum(p["axes"], call.context.metric.size), laplacian)
        ]
    if name in ("slice", "split") and (pieces := _pieces(call, edges)) and all(n > 1 for _, n in pieces):
        return [_with_edges(y, edges.shifted(*piece)) for y, piece in zip(_plain(call, runner), pieces)]
    if name == "concatenate" and all(x.axis == p["dimension"] for x in given.values()):
        starts = [0, *itertools.accumulate(x.shape[edges.axis] for x in call.args)]
        parts = (x.shifted(-starts[i], starts[-1]) for i, x in given.items())
        return [_with_edges(_plain(call, runner)[0], functools.reduce(Edges.__add__, parts))]
    if name in ("scatter-add", "scatter-sub") and [*given] == [0]:
        (y,) = _plain(call, runner)
        if not isinstance(y, EdgeJet) or y.edges.axis == edges.axis:
            return [_with_edges(y, edges + y.edges if isinstance(y, EdgeJet) else edges)]
    return None


def run(call: Call, runner: Runner) -> Sequence[Operand] | None:
    """None if the edges have to be made dense first."""
    given = {i: x.edges for i, x in enumerate(call.args) if isinstance(x, EdgeJet)}
    alike = len({edges.shape[edges.axis] for edges in given.values()}) == 1
    if alike and (axes := row_axes(call.node, {call.node.operands[i]: x.axis for i, x in given.items()})):
        return _row_by_row(call, axes, runner)
    return _across_rows(call, given, runner)
