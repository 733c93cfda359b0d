"""Keeps a Jacobian sparse under a sum into rows at traced positions, such as `segment_sum`.

Each update becomes an edge. Shapes use E for the number of edges, and K for the slots of each.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.jacobian import Jacobian, merge
from flaxlap._src.algebra.jet import JetArray, derivatives_of, is_jet, value_of
from flaxlap._src.algebra.metric import Diagonal
from flaxlap._src.algebra.support import Index
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret.context import Call
from flaxlap._src.interpret.neighbours.aliases import Aliases, base_of
from flaxlap._src.interpret.neighbours.edges import EdgeJet, Edges, Links, index_along
from flaxlap._src.interpret.picking import scatter_laplacian
from flaxlap._src.ir.origins import Wrapped
from flaxlap._src.passes.axes import whole_axes


def _result(call: Call, from_updates: Jacobian) -> JetArray:
    """Returns the scatter's jet, given what the updates add to the Jacobian of its operand."""
    value = call.primal()
    from_operand, _ = derivatives_of(call.args[0])
    return JetArray.of(value, from_operand + from_updates, scatter_laplacian(call))


def _jacobian_by_edge(call: Call, update: JetArray) -> Jacobian | None:
    """Returns the updates' Jacobian with the edges on its first axis, or None if they are not whole rows."""
    operand, positions, _ = call.args
    indexed_axes = call.params["dimension_numbers"].scatter_dims_to_operand_dims
    feature_axes = [tie[2] for tie in whole_axes(call.node.source.equation) if tie[2] is not None]
    if len(feature_axes) != operand.ndim - 1 or len(indexed_axes) != 1:
        return None

    edge_axes = [axis for axis in range(update.ndim) if axis not in feature_axes]
    edge_count = math.prod(update.shape[axis] for axis in edge_axes)
    feature_shape = [update.shape[axis] for axis in feature_axes]
    jacobian = update.jacobian.transpose(edge_axes + feature_axes).reshape((edge_count, *feature_shape))
    return jacobian if edge_count == positions.size else None


def _clips(call: Call) -> bool:
    return call.params["mode"] == jax.lax.GatherScatterMode.CLIP


def _receiving_rows(call: Call, row_count: int) -> jax.Array:
    """Returns the row to which each edge goes. It is out of range for an edge that the scatter drops."""
    rows = jnp.ravel(value_of(call.args[1]))
    if rows.dtype.itemsize < 4:
        rows = rows.astype(jnp.int32)
    if _clips(call):
        rows = jnp.clip(rows, 0, row_count - 1)
    return rows


def _signed_data(call: Call, by_edge: Jacobian, index: Index) -> jax.Array:
    """Returns what the updates add in the slots of `index`, as [K, E, ...]."""
    sign = -1 if call.node.name == "scatter-sub" else 1
    return by_edge.onto(index, call.args[2].dtype) * sign


def _returning_slots(call: Call, aliases: Aliases, index: Index, row_count: int) -> dict[int, Index]:
    """Finds the slots of index[K, E] that were gathered by the same positions that now scatter them.

    Their derivatives return to the rows that they came from, so their directions are known and they need no
    edges. The result maps each such slot to the direction that it has in each row.
    """
    positions = call.node.operands[1]
    drops = call.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    returning = {}
    for slot, names in enumerate(index):
        picked = aliases.rows_behind(names)
        if picked is None or picked.size != positions.size or len(picked.column) != row_count:
            continue
        # Wrapping changes only negative positions, which does not matter if the scatter drops those.
        is_wrapped_copy = isinstance(picked.origin, Wrapped) and picked.origin.raw is positions.origin
        if picked.origin is positions.origin or (drops and is_wrapped_copy):
            returning[slot] = picked.column
    return returning


def _sum_returning_slots(
    call: Call, data: jax.Array, columns: list[Index], rows: jax.Array, axis: int
) -> Jacobian:
    """Sums data[K, E, ...] into its rows, where each slot has the directions of its one of `columns`."""
    shape = call.args[0].shape
    sums = jax.vmap(lambda slot_data: jax.ops.segment_sum(slot_data, rows, shape[axis]))(data)
    sums = jnp.moveaxis(sums, 1, 1 + axis)
    terms = []
    for slot_data, column in zip(jnp.split(sums, len(columns)), columns):
        terms.append(Term(slot_data, index_along(column[None], axis, len(shape))))
    return Jacobian.of(shape, [merge(terms)])


def _make_edges(
    call: Call, aliases: Aliases, by_edge: Jacobian, index: Index, rows: jax.Array, axis: int
) -> Edges:
    """Stores the slots of `index` on edges, whose links all equal scatters share."""
    shape = call.args[0].shape
    row_count = shape[axis]
    edge_count = len(rows)

    def make_links() -> Links:
        directions = aliases.directions(index.reshape(-1, edge_count))
        return Links.of(rows, directions, row_count)

    key = (call.node.operands[1].origin, _clips(call), row_count, edge_count, index.tobytes())
    links = aliases.shared_links(key, make_links)
    data = links.lay_out(_signed_data(call, by_edge, index), axis)
    return Edges(shape, axis, {links: data})


def onto_edges(call: Call) -> JetArray | None:
    """Returns the jet of a scatter that sums whole rows at traced positions.

    It returns None for any other scatter, and where a dense Jacobian would be as narrow.
    """
    aliases = call.context.aliases
    if aliases is None or call.node.name not in ("scatter-add", "scatter-sub"):
        return None
    metric = base_of(call.context.metric)
    operand, _, update = call.args
    if not is_jet(update) or not update.jacobian.terms:
        return _result(call, Jacobian(operand.shape))

    by_edge = _jacobian_by_edge(call, update)
    if by_edge is None:
        return None
    index = by_edge.cover(range(1, operand.ndim))
    if len(index) >= len(aliases.reach([index])):
        return None

    (axis,) = call.params["dimension_numbers"].scatter_dims_to_operand_dims
    row_count = operand.shape[axis]
    rows = _receiving_rows(call, row_count)
    edge_count = len(rows)
    index = np.broadcast_to(np.sort(index, 0), (len(index), edge_count, *index.shape[2:]))

    summed = Jacobian(operand.shape)
    returning = _returning_slots(call, aliases, index.reshape(-1, edge_count), row_count)
    if returning:
        slots = list(returning)
        data = _signed_data(call, by_edge, index[slots])
        summed = _sum_returning_slots(call, data, list(returning.values()), rows, axis)
        index = np.delete(index, slots, 0)
    if not len(index):
        return _result(call, summed)

    edges = _make_edges(call, aliases, by_edge, index, rows, axis)
    # Unless W is diagonal, an entry meets all others of its row, and nothing bounds how many those are.
    if not isinstance(metric, Diagonal) or row_count == 1 or edges.width >= metric.size:
        return _result(call, summed + edges.dense(metric.size))
    jet = _result(call, summed)
    return EdgeJet(jet.value, jet.jacobian, jet.laplacian, edges=edges)
