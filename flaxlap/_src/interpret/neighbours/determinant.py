"""Computes the derivatives of a log-determinant whose matrices have aliases or edges, under a diagonal W.

The Jacobian is read as a flat list of entries. Each is the derivative of one row of the matrices in one
direction. For matrices that are sparse by columns, the same is done with their transposes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray
from flaxlap._src.algebra.metric import HIGHEST, Diagonal, look_up
from flaxlap._src.algebra.support import DEAD, Index
from flaxlap._src.algebra.term import Term, masked
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.neighbours.aliases import Aliased, Aliases
from flaxlap._src.interpret.neighbours.edges import EdgeJet, Entries


def _index_by_row(x: JetArray, axis: int) -> Index:
    """Returns an index that covers the Jacobian of `x`, and changes only along `axis`."""
    return x.jacobian.cover(other for other in range(x.ndim) if other != axis)


def _entries_of_slots(x: JetArray, axis: int, aliases: Aliases) -> Entries:
    """Lists the derivatives of `x` that are not on edges, with an entry for each slot and row."""
    index = _index_by_row(x, axis)
    data = jnp.moveaxis(x.jacobian.onto(index, x.dtype), 1 + axis, 1)
    directions = aliases.directions(index).reshape(len(index), -1)
    directions = jnp.broadcast_to(directions, data.shape[:2])
    rows = jnp.tile(jnp.arange(x.shape[axis], dtype=jnp.int32), len(index))
    return Entries(rows, directions.ravel(), data.reshape(-1, *data.shape[2:]))


def entries_of(x: JetArray, context: Context) -> tuple[bool, Entries] | None:
    """Returns whether the matrices `x` are sparse by columns rather than by rows, and their entries.

    It returns None unless their structure is found at run time, and is narrower than a dense Jacobian.
    """
    metric = context.metric
    aliases = context.aliases
    if aliases is None:
        return None

    row_axis = x.ndim - 2
    column_axis = x.ndim - 1
    parts = []
    if isinstance(x, EdgeJet):
        axis = x.edges.axis
        parts.append(x.edges.flat())
    elif isinstance(metric, Aliased):
        width_by_rows = len(_index_by_row(x, row_axis))
        width_by_columns = len(_index_by_row(x, column_axis))
        if min(width_by_rows, width_by_columns) >= metric.size:
            return None
        axis = row_axis if width_by_rows <= width_by_columns else column_axis
    else:
        return None
    if x.jacobian.terms:
        parts.append(_entries_of_slots(x, axis, aliases))

    rows = jnp.concatenate([part.rows for part in parts])
    directions = jnp.concatenate([part.directions for part in parts])
    data = jnp.concatenate([part.data for part in parts])
    return axis == column_axis, Entries(rows, directions, data)


def by_entries(
    rows: jax.Array, directions: jax.Array, data: jax.Array, inverse: jax.Array, metric: Diagonal
) -> tuple[Jacobian, jax.Array]:
    """Returns tr M_k and sum_k W_kk tr(M_k M_k) with M_k = J_k A^-1, from data[entries, *batch, columns].

    Each entry gives one row of one M_k. Only entries that share a direction meet: the entries e and f add
    M[e, row of f] M[f, row of e] to the trace of the square.
    """
    batch = inverse.shape[:-2]
    row_count = inverse.shape[-1]
    entry_count = len(rows)
    flat_data = data.reshape(entry_count, -1, row_count)
    flat_inverse = inverse.reshape(-1, row_count, row_count)
    solved = jnp.einsum("ebc,bcj->bej", flat_data, flat_inverse, precision=HIGHEST)

    # Dead entries get a direction past the last, which the sums by direction drop.
    directions = jnp.where(directions == DEAD, metric.size, directions)
    entry_numbers = jnp.arange(entry_count, dtype=jnp.int32)
    # This table holds the first entry for each direction and row, or `entry_count` where there is none.
    first_entry = jnp.full((metric.size + 1, row_count), entry_count, jnp.int32)
    first_entry = first_entry.at[directions, rows].min(entry_numbers)
    first_entry = first_entry.at[-1].set(entry_count)
    # partners[e, j] is the flat place of M[f, row of e], where f has the direction of e and the row j.
    partners = look_up(first_entry, directions) * row_count + rows[:, None]
    has_partner = partners < entry_count * row_count

    def traces_of_matrix(solved: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The first entry of each direction and row stands in for all of them, so it gets their sum.
        merged = jax.ops.segment_sum(solved, look_up(first_entry, (directions, rows)), entry_count)
        of_partners = look_up(merged.ravel(), jnp.where(has_partner, partners, 0))
        products = masked(solved * of_partners, has_partner).sum(1)
        diagonal = look_up(solved, (entry_numbers, rows))
        traces = jax.ops.segment_sum(diagonal, directions, metric.size)
        traces_of_squares = jax.ops.segment_sum(products, directions, metric.size)
        return traces, traces_of_squares

    traces, squares = lax.map(traces_of_matrix, solved)
    traces = traces.T.reshape(-1, *batch)
    squares = squares.T.reshape(-1, *batch)
    index = np.arange(metric.size).reshape(-1, *[1] * len(batch))
    jacobian = Jacobian.of(batch, [Term(traces, index)])
    return jacobian, metric.lower(Term(squares, index), index).sum(0)
