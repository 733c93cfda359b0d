"""Scatters at traced positions, which give edges."""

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
from flaxlap._src.interpret.neighbours.edges import EdgeJet, Edges, Links, along
from flaxlap._src.interpret.picking import scatter_laplacian
from flaxlap._src.ir.origins import Wrapped
from flaxlap._src.passes.axes import whole_axes


def _own_slots(call: Call, aliases: Aliases, index: Index, count: int) -> dict[int, Index]:
    """The slots that were gathered by the positions that now scatter them, and their inputs in each row."""
    positions, own = call.node.operands[1], {}
    drops = call.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    for slot, names in enumerate(index):
        (origin, size), column = aliases.rows_behind(names) or ((None, 0), index[:0])
        is_same = origin is positions.origin or (
            drops and isinstance(origin, Wrapped) and origin.raw is positions.origin
        )
        if is_same and size == positions.size and len(column) == count:
            own[slot] = column
    return own


def onto_edges(call: Call) -> JetArray | None:
    """For a sum of whole rows, such as `segment_sum`. None for other scatters, and if dense is as narrow."""
    aliases = call.context.aliases
    if aliases is None or call.node.name not in ("scatter-add", "scatter-sub"):
        return None
    metric = base_of(call.context.metric)
    (operand, positions, update), numbers = call.args, call.params["dimension_numbers"]
    if not is_jet(update) or not update.jacobian.terms:
        return _plus_operand(call, Jacobian(operand.shape))
    whole = [tie[2] for tie in whole_axes(call.node.source.equation) if tie[2] is not None]
    if len(whole) != operand.ndim - 1 or len(numbers.scatter_dims_to_operand_dims) != 1:
        return None
    (axis,), listed = numbers.scatter_dims_to_operand_dims, [a for a in range(update.ndim) if a not in whole]
    count, total = operand.shape[axis], math.prod(update.shape[a] for a in listed)
    jacobian = update.jacobian.transpose(listed + whole).reshape((total, *(update.shape[a] for a in whole)))
    index = jacobian.cover(range(1, operand.ndim))
    if total != positions.size or len(index) >= len(aliases.reach([index])):
        return None

    rows, clips = jnp.ravel(value_of(positions)), call.params["mode"] == jax.lax.GatherScatterMode.CLIP
    rows = rows.astype(jnp.int32) if rows.dtype.itemsize < 4 else rows
    index = np.broadcast_to(np.sort(index, 0), (len(index), total, *index.shape[2:]))
    rows = jnp.clip(rows, 0, count - 1) if clips else rows
    data = lambda slots: jacobian.onto(slots, update.dtype) * (-1 if "sub" in call.node.name else 1)
    own, summed = _own_slots(call, aliases, index.reshape(-1, total), count), Jacobian(operand.shape)
    if own:
        sums = jax.vmap(lambda x: jax.ops.segment_sum(x, rows, count))(data(index[[*own]]))
        parts = zip(jnp.split(jnp.moveaxis(sums, 1, 1 + axis), len(own)), own.values())
        terms = [Term(x, along(column[None], axis, operand.ndim)) for x, column in parts]
        summed, index = Jacobian.of(operand.shape, [merge(terms)]), np.delete(index, [*own], 0)
    if not len(index):
        return _plus_operand(call, summed)
    links = aliases.remembered(
        (call.node.operands[1].origin, clips, count, total, index.tobytes()),
        lambda: Links.of(rows, aliases.inputs(index.reshape(-1, total)), count),
    )
    edges = Edges(operand.shape, axis, {links: links.holding(data(index), axis)})
    # Under any other W, entries meet all others of their row, and nothing bounds how many those are.
    if not isinstance(metric, Diagonal) or count == 1 or edges.width >= metric.size:
        return _plus_operand(call, summed + edges.dense(metric.size))
    jet = _plus_operand(call, summed)
    return EdgeJet(jet.value, jet.jacobian, jet.laplacian, edges=edges)


def _plus_operand(call: Call, jacobian: Jacobian) -> JetArray:
    return JetArray.of(call.primal(), derivatives_of(call.args[0])[0] + jacobian, scatter_laplacian(call))
