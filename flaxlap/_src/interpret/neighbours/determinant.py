"""The log-determinant of matrices with aliases or edges."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray
from flaxlap._src.algebra.metric import HIGHEST, Diagonal, look_up
from flaxlap._src.algebra.support import DEAD
from flaxlap._src.algebra.term import Term, masked
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.neighbours.aliases import Aliased
from flaxlap._src.interpret.neighbours.edges import EdgeJet, Entries


def by_entries(
    rows: jax.Array, inputs: jax.Array, data: jax.Array, inverse: jax.Array, metric: Diagonal
) -> tuple[Jacobian, jax.Array]:
    """The Jacobian and the trace of the square, from rows of derivatives data[entries, *batch, columns].

    With M = J A^-1, only entries that share an input meet: e and f give M[e, row f] M[f, row e].
    """
    batch, count, total = inverse.shape[:-2], inverse.shape[-1], len(rows)
    solved = jnp.einsum(
        "ebc,bcj->bej", data.reshape(total, -1, count), inverse.reshape(-1, count, count), precision=HIGHEST
    )
    inputs, numbers = jnp.where(inputs == DEAD, metric.size, inputs), jnp.arange(total, dtype=jnp.int32)
    # For each input and row: the first entry that has both, or one past the last.
    first = (
        jnp.full((metric.size + 1, count), total, jnp.int32).at[inputs, rows].min(numbers).at[-1].set(total)
    )
    partners = look_up(first, inputs) * count + rows[:, None]
    is_met = partners < total * count

    def of_matrix(solved: jax.Array) -> tuple[jax.Array, jax.Array]:
        merged = jax.ops.segment_sum(solved, look_up(first, (inputs, rows)), total)
        pairs = masked(solved * look_up(merged.ravel(), jnp.where(is_met, partners, 0)), is_met).sum(1)
        by_input = lambda x: jax.ops.segment_sum(x, inputs, metric.size)
        return by_input(look_up(solved, (numbers, rows))), by_input(pairs)

    slopes, squares = (x.T.reshape(-1, *batch) for x in lax.map(of_matrix, solved))
    index = np.arange(metric.size).reshape(-1, *[1] * len(batch))
    return Jacobian.of(batch, [Term(slopes, index)]), metric.lower(Term(squares, index), index).sum(0)


def entries_of(x: JetArray, context: Context) -> tuple[bool, Entries] | None:
    """If its structure is found at run time: whether `x` is sparse by columns, and its flat entries."""
    metric, aliases, last = context.metric, context.aliases, (x.ndim - 2, x.ndim - 1)
    if aliases is None:
        return None
    cover = lambda axis: x.jacobian.cover(a for a in range(x.ndim) if a != axis)
    if isinstance(x, EdgeJet):
        axis, parts = x.edges.axis, [x.edges.flat()]
    elif (
        isinstance(metric, Aliased)
        and len(cover(axis := min(last, key=lambda a: len(cover(a))))) < metric.size
    ):
        parts = []
    else:
        return None
    if x.jacobian.terms:
        index, count = cover(axis), x.shape[axis]
        data = jnp.moveaxis(x.jacobian.onto(index, x.dtype), 1 + axis, 1)
        inputs = jnp.broadcast_to(aliases.inputs(index).reshape(len(index), -1), data.shape[:2])
        rows = jnp.tile(jnp.arange(count, dtype=jnp.int32), len(index))
        parts.append((rows, inputs.ravel(), data.reshape(-1, *data.shape[2:])))
    rows, inputs, data = map(jnp.concatenate, zip(*parts))
    return axis == last[1], (rows, inputs, data)
