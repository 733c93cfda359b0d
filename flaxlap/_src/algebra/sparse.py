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


def _first_entry_at(rows: jax.Array, columns: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Finds the first entry at (a, b) in a list that is sorted by row and column, by binary search.

    If there is no such entry, the result is the number of some other one.
    """

    def just_before(array: jax.Array, place: jax.Array) -> jax.Array:
        return look_up(array, jnp.maximum(place - 1, 0))

    count = len(rows)
    low = jnp.zeros(jnp.broadcast_shapes(a.shape, b.shape), jnp.int32)
    for bit in reversed(range(count.bit_length())):
        probe = jnp.minimum(low + (1 << bit), count - 1)
        row = just_before(rows, probe)
        column = just_before(columns, probe)
        comes_earlier = (row < a) | ((row == a) & (column < b))
        low = jnp.where(comes_earlier, probe, low)
    return low


def _places_of_directions(directions: np.ndarray, size: int) -> np.ndarray:
    """Lists, for each of `size` directions, the places at which the flat array `directions` names it.

    The lists are padded with `DEAD` to a common length.
    """
    places = np.argsort(directions, kind="stable")
    places = places[directions[places] != DEAD]
    ordered = directions[places]
    earlier_mentions = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    table = np.full((size, earlier_mentions.max(initial=0) + 1), DEAD, np.int32)
    table[ordered, earlier_mentions] = places
    return table


def _find_slots(index: Index, positions: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the slot of index[:, positions[n, m]] that names wanted[n], and whether there is one."""
    width = len(index)
    wanted = wanted[:, None]
    if support.is_consecutive(index):
        first_directions = look_up(jnp.asarray(index[0], jnp.int32), positions)
        slots = wanted - first_directions
        slots_in_bounds = jnp.clip(slots, 0, width - 1)
        return slots_in_bounds, (slots >= 0) & (slots < width)

    # A binary search finds the last of each position's sorted directions that is at most the wanted one.
    order = np.argsort(index, axis=0)
    ordered = jnp.asarray(np.take_along_axis(index, order, 0), jnp.int32)
    low = jnp.zeros_like(positions)
    for bit in reversed(range((width - 1).bit_length())):
        probe = jnp.minimum(low + (1 << bit), width - 1)
        low = jnp.where(look_up(ordered, (probe, positions)) <= wanted, probe, low)
    slots = look_up(jnp.asarray(order, jnp.int32), (low, positions))
    is_found = look_up(ordered, (low, positions)) == wanted
    return slots, is_found


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Metric):
    """W[rows[n], columns[n]] += values[n], with both triangles listed. The lists may be traced."""

    size: int
    rows: jax.Array
    columns: jax.Array
    values: jax.Array

    def in_full(self) -> Dense:
        zeros = jnp.zeros((self.size, self.size), self.values.dtype)
        return Dense(self.size, zeros.at[self.rows, self.columns].add(self.values))

    def cheapest(self) -> Metric:
        """Stores a small or crowded W in full, so that it gets the kernels, which take no list."""
        is_crowded = len(self.values) * tuning.COST_OF_A_PASS >= self.size**2
        is_small = self.size <= tuning.MAX_FULL_METRIC
        return self.in_full() if is_crowded or is_small else self

    def entries(self, a: jax.Array, b: jax.Array) -> jax.Array:
        count = len(self.values)
        rows, columns, order = lax.sort((self.rows, self.columns, jnp.arange(count)), num_keys=2)
        values = self.values[order]
        # The list may name one entry of W several times. The first mention gets the sum of them all.
        first_mentions = _first_entry_at(rows, columns, rows, columns)
        totals = jax.ops.segment_sum(values, first_mentions, count)

        nearest = _first_entry_at(rows, columns, a, b)
        nearest_values = look_up(totals, nearest)
        is_listed = (look_up(rows, nearest) == a) & (look_up(columns, nearest) == b)
        return masked(nearest_values, is_listed)

    def slot_weights(self, index: Index, dtype: jnp.dtype) -> None:
        return None

    def lower(self, term: Term, onto: Index) -> jax.Array:
        # The axes along which an index changes go to the front. The data moves in blocks that span the rest.
        varying = sorted({*support.varying_axes(onto), *support.varying_axes(term.index)})
        shape = np.broadcast_shapes(onto.shape[1:], term.index.shape[1:])
        data_axes = [axis + 1 for axis in varying]
        front = range(1, len(varying) + 1)
        data = jnp.moveaxis(term.expanded(shape, varying), data_axes, front)
        block_shape = data.shape[len(varying) + 1 :]

        position_count = math.prod(shape)
        flat_index = expand(term.index, shape).reshape(term.width, position_count)
        flat_onto = expand(onto, shape).reshape(len(onto), position_count)
        blocks = self._lower_blocks(data, flat_index, flat_onto, math.prod(block_shape))
        lowered = blocks.reshape(len(onto), *(shape[axis] for axis in varying), *block_shape)
        return jnp.moveaxis(lowered, front, data_axes)

    def _lower_blocks(self, data: jax.Array, index: Index, onto: Index, block_size: int) -> jax.Array:
        """Lowers data that holds a block for each entry of `index`. Both indices are [slots, positions].

        The result has shape [onto.size, block_size].
        """
        position_count = onto.shape[1]

        # Each entry of W adds to every place at which `onto` names the entry's row.
        places = look_up(jnp.asarray(_places_of_directions(onto.ravel(), self.size)), self.rows)
        positions = jnp.maximum(places, 0) % position_count

        # It reads, at the same position, the slot that names the entry's column.
        slots, is_found = _find_slots(index, positions, self.columns)
        is_found &= places != DEAD
        blocks = data.reshape(-1, block_size)
        picked = look_up(blocks, slots * position_count + positions)
        weighted = masked(picked, is_found[..., None]) * self.values.astype(data.dtype)[:, None, None]

        # What was not found goes to a place past the end, which `segment_sum` drops.
        targets = jnp.where(is_found, places, onto.size).ravel()
        return jax.ops.segment_sum(weighted.reshape(len(targets), block_size), targets, onto.size)


register(Sparse)
