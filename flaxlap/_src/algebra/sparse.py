"""A metric that is given by a list of its entries."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.metric import Dense, Metric, look_up, register
from flaxlap._src.algebra.support import DEAD, Index
from flaxlap._src.algebra.term import Term, expand, masked


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Metric):
    """W[rows[n], columns[n]] += values[n], with both triangles listed. The lists may be traced."""

    size: int
    rows: jax.Array
    columns: jax.Array
    values: jax.Array

    def in_full(self) -> Dense:
        matrix = jnp.zeros((self.size, self.size), self.values.dtype)
        return Dense(self.size, matrix.at[self.rows, self.columns].add(self.values))

    def cheapest(self) -> Metric:
        """A small or crowded W is stored in full, and so gets the kernels that take no list."""
        is_crowded = len(self.values) * tuning.COST_OF_A_PASS >= self.size**2
        return self.in_full() if is_crowded or self.size <= tuning.MAX_FULL_METRIC else self

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        count = len(self.values)
        rows, columns, order = lax.sort((self.rows, self.columns, jnp.arange(count)), num_keys=2)

        def first_at(a: jax.Array, b: jax.Array) -> jax.Array:
            low = jnp.zeros(jnp.broadcast_shapes(a.shape, b.shape), jnp.int32)
            for bit in reversed(range(count.bit_length())):
                probe = jnp.minimum(low + (1 << bit), count - 1)
                row, column = (look_up(x, jnp.maximum(probe - 1, 0)) for x in (rows, columns))
                low = jnp.where((row < a) | ((row == a) & (column < b)), probe, low)
            return low

        totals, at = jax.ops.segment_sum(self.values[order], first_at(rows, columns), count), first_at(a, b)
        return masked(look_up(totals, at), (look_up(rows, at) == a) & (look_up(columns, at) == b))

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> None:
        return None

    def lower(self, term: Term, onto: Index) -> jax.Array:
        axes = sorted({*support.varying_axes(onto), *support.varying_axes(term.index)})
        shape = np.broadcast_shapes(onto.shape[1:], term.index.shape[1:])
        count = math.prod(shape)
        source, front = [axis + 1 for axis in axes], range(1, len(axes) + 1)
        data = jnp.moveaxis(term.expanded(shape, axes), source, front)
        rest = data.shape[len(axes) + 1 :]

        # Every place at which an entry's row is wanted; then that place's slot for the entry's column.
        places = look_up(jnp.asarray(self._places(expand(onto, shape).ravel())), self.rows)
        position = jnp.maximum(places, 0) % count
        slot, found = _search(expand(term.index, shape).reshape(term.width, count), position, self.columns)
        found &= places != DEAD

        picked = look_up(data.reshape(-1, math.prod(rest)), slot * count + position)
        picked = masked(picked, found[..., None]) * self.values.astype(data.dtype)[:, None, None]
        targets = jnp.where(found, places, len(onto) * count).ravel()
        total = jax.ops.segment_sum(picked.reshape(len(targets), math.prod(rest)), targets, len(onto) * count)
        return jnp.moveaxis(total.reshape(len(onto), *(shape[axis] for axis in axes), *rest), front, source)

    def _places(self, names: np.ndarray) -> np.ndarray:
        """For each input, where `names` holds it, padded with DEAD."""
        order = np.argsort(names, kind="stable")
        order = order[names[order] != DEAD]
        rank = np.arange(len(order)) - np.searchsorted(names[order], names[order])
        table = np.full((self.size, rank.max(initial=0) + 1), DEAD, np.int32)
        table[names[order], rank] = order
        return table


def _search(index: Index, position: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The slot of index[:, position[n, m]] that holds wanted[n], and whether there is one."""
    width, wanted = len(index), wanted[:, None]
    if support.is_consecutive(index):
        slot = wanted - look_up(jnp.asarray(index[0], jnp.int32), position)
        return jnp.clip(slot, 0, width - 1), (slot >= 0) & (slot < width)
    order = np.argsort(index, axis=0)
    ordered = jnp.asarray(np.take_along_axis(index, order, 0), jnp.int32)
    low = jnp.zeros_like(position)
    for bit in reversed(range((width - 1).bit_length())):
        probe = jnp.minimum(low + (1 << bit), width - 1)
        low = jnp.where(look_up(ordered, (probe, position)) <= wanted, probe, low)
    return look_up(jnp.asarray(order, jnp.int32), (low, position)), look_up(
        ordered, (low, position)
    ) == wanted


register(Sparse)
