"""Stores the derivatives that a scatter at traced positions has summed into rows.

Any one row may receive any number of updates; only their total is known while tracing. So the derivatives
stay on their edges. An edge is one update, and has a traced row. An entry is one slot of one edge, and has a
traced direction.

Shapes in this file use E for the number of edges, K for the slots of each, and N for the rows of the value.
The edges are padded and stacked in T layers of N each. One layer then has the shape of the value, so the
usual rules can run on it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import Term, masked

_serials = itertools.count()


class Entries(NamedTuple):
    """A flat list of derivatives. The first axis of each array counts the entries."""

    rows: jax.Array
    directions: jax.Array
    data: jax.Array  # Its other axes are those of the value, without the axis of the rows.


def _to_layers(x: jax.Array, row_count: int, fill: int) -> jax.Array:
    """Turns [K, E, ...] into [T, K, N, ...], and pads the last layer with `fill`."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, -x.shape[1] % row_count)
    padded = jnp.pad(x, padding, constant_values=fill)
    return padded.reshape(len(x), -1, row_count, *x.shape[2:]).swapaxes(0, 1)


def _from_layers(x: jax.Array) -> jax.Array:
    """Turns [T, K, N, ...] into [K, E, ...], where E includes the padding."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])


@dataclasses.dataclass(eq=False)
class Links:
    """Says where the entries of one scatter belong. An entry that counts for nothing has the direction DEAD.

    Two `Edges` find their common entries by the identity of their links. Links that leave a checkpoint must
    therefore stay the same object, and get the checkpoint's results as their arrays.
    """

    rows: jax.Array  # [T, N]
    directions: jax.Array  # [T, K, N]
    slice_of: "tuple[Links, int] | None" = None  # The links that these were cut from, and at which row.
    _shifts: "dict[tuple[int, int], Links]" = dataclasses.field(default_factory=dict)
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))  # Gives links a fixed order.

    @staticmethod
    def of(rows: jax.Array, directions: jax.Array, row_count: int) -> "Links":
        """Makes links from rows[E] and directions[K, E]. An edge whose row is out of range is dropped."""
        is_in_range = (rows >= 0) & (rows < row_count)
        directions = jnp.where(is_in_range[None], directions, DEAD)
        rows = jnp.clip(rows, 0, row_count - 1).astype(jnp.int32)
        layered_rows = _to_layers(rows[None], row_count, 0)[:, 0]
        layered_directions = _to_layers(directions, row_count, DEAD)
        return Links(layered_rows, layered_directions)

    def flat(self) -> tuple[jax.Array, jax.Array]:
        """Returns the row and the direction of each entry."""
        rows = jnp.broadcast_to(self.rows[:, None], self.directions.shape)
        return rows.ravel(), self.directions.ravel()

    def shifted(self, start: int, row_count: int) -> "Links":
        """Returns the links for a value of `row_count` rows, whose first row is row `start` here."""
        whole, offset = self.slice_of or (self, 0)
        start_in_whole = offset + start
        if start_in_whole == 0 and row_count == whole.rows.shape[1]:
            # Slices that are joined again share their edges.
            return whole
        if (start, row_count) not in self._shifts:
            links = Links.of(self.rows.ravel() - start, _from_layers(self.directions), row_count)
            self._shifts[start, row_count] = Links(links.rows, links.directions, (whole, start_in_whole))
        return self._shifts[start, row_count]

    def with_shifts(self) -> "list[Links]":
        """Returns these links, and all that `shifted` has made from them."""
        family = [self]
        for shift in self._shifts.values():
            family += shift.with_shifts()
        return family

    def zero_dead_entries(self, data: jax.Array) -> jax.Array:
        """Returns data[T, K, N, ...] with zeros in the entries that count for nothing."""
        is_live = self.directions != DEAD
        return masked(data, is_live.reshape(*is_live.shape, *[1] * (data.ndim - 3)))

    def lay_out(self, data: jax.Array, axis: int) -> jax.Array:
        """Turns data[K, E, ...] into [T, K, *shape], for a value of `shape` that has its rows on `axis`."""
        layer_count, row_count = self.rows.shape
        layers = _to_layers(data, row_count, 0)
        # A slice may have added padding, which fills layers that these links do not have.
        layers = layers[:layer_count]
        return jnp.moveaxis(self.zero_dead_entries(layers), 2, 2 + axis)


def _join(arrays: Sequence[jax.Array]) -> jax.Array:
    return arrays[0] if len(arrays) == 1 else jnp.concatenate(arrays)


def _first_of_equals(rows: jax.Array, directions: jax.Array) -> jax.Array:
    """Returns for each entry the first one with the same row and direction, or DEAD if it is dead itself."""
    places = jnp.arange(len(rows), dtype=jnp.int32)
    # The sort is stable, so each run of equal entries begins with the first of them.
    sorted_rows, sorted_directions, order = lax.sort((rows, directions, places), num_keys=2, is_stable=True)
    is_new_row = sorted_rows != jnp.roll(sorted_rows, 1)
    is_new_direction = sorted_directions != jnp.roll(sorted_directions, 1)
    run_starts = lax.cummax(jnp.where(is_new_row | is_new_direction, places, 0))

    is_dead = directions == DEAD
    first = places.at[order].set(order[run_starts], unique_indices=True)
    return jnp.where(is_dead, DEAD, first)


def _merge_targets(index_directions: jax.Array, row_count: int, all_links: Sequence[Links]) -> jax.Array:
    """Lists the slots of an index[K, N] and then the entries of `all_links`, and finds the first of equals.

    The index comes first, so an entry that has the row and the direction of one of its slots goes there.
    """
    rows = [jnp.tile(jnp.arange(row_count, dtype=jnp.int32), len(index_directions))]
    directions = [index_directions.ravel()]
    for links in all_links:
        entry_rows, entry_directions = links.flat()
        rows.append(entry_rows)
        directions.append(entry_directions)
    return _first_of_equals(jnp.concatenate(rows), jnp.concatenate(directions))


@dataclasses.dataclass(frozen=True, eq=False)
class Edges:
    """The derivatives of a value that are stored on edges.

    Attributes:
      shape: The shape of the value.
      axis: The axis of the value that counts its rows.
      parts: The data [T, K, *shape] on the edges of each scatter.
      clear_of: An index[K, N], or None. An index promises that within a row no two entries that hold data
        have the same direction, and that none has a direction which the index names for that row. `on_edges`
        relies on this to leave out the products of different entries. `cleared` establishes it.
    """

    shape: Shape
    axis: int
    parts: Mapping[Links, jax.Array]
    clear_of: Index | None = None

    @property
    def row_count(self) -> int:
        return self.shape[self.axis]

    @property
    def width(self) -> int:
        """How many entries a row has on average."""
        return sum(math.prod(data.shape[:2]) for data in self.parts.values())

    def flat(self) -> Entries:
        """Returns the entries of all parts in one list."""
        rows_by_part, directions_by_part = zip(*(links.flat() for links in self.parts))
        rows = _join(rows_by_part)
        directions = _join(directions_by_part)
        data_by_part = []
        for data in self.parts.values():
            rows_first = jnp.moveaxis(data, 2 + self.axis, 2)
            data_by_part.append(rows_first.reshape(-1, *rows_first.shape[3:]))
        return Entries(rows, directions, _join(data_by_part))

    def dense(self, size: int) -> Jacobian:
        """Returns the same derivatives as a Jacobian with a slot for each of the `size` directions."""
        entries = self.flat()
        targets = entries.directions * self.row_count + entries.rows
        sums = jax.ops.segment_sum(entries.data, targets, size * self.row_count)
        sums = sums.reshape(size, self.row_count, *entries.data.shape[1:])
        data = jnp.moveaxis(sums, 1, 1 + self.axis)
        index = np.arange(size).reshape(-1, *[1] * len(self.shape))
        return Jacobian.of(self.shape, [Term(data, index)])

    def sum(self, axes: Sequence[int], size: int) -> Jacobian:
        """Returns the dense Jacobian of the sum over `axes`, which must include the axis of the rows."""
        entries = self.flat()
        # The data begins with the axis of the entries, and lacks that of the rows.
        data_axes = [axis + 1 if axis < self.axis else axis for axis in axes if axis != self.axis]
        data = entries.data.sum(data_axes)
        by_direction = jax.ops.segment_sum(data, entries.directions, size)
        index = np.arange(size).reshape(-1, *[1] * (data.ndim - 1))
        return Jacobian.of(data.shape[1:], [Term(by_direction, index)])

    def shifted(self, start: int, row_count: int) -> "Edges":
        """Returns the edges of a value of `row_count` rows, whose first row is row `start` here.

        A slice has a `start` from zero on. A concatenation that puts other rows first has a negative one.
        """
        parts: dict[Links, jax.Array] = {}
        for old_links, data in self.parts.items():
            links = old_links.shifted(start, row_count)
            rows_first = jnp.moveaxis(data, 2 + self.axis, 2)
            by_edge = _from_layers(old_links.zero_dead_entries(rows_first))
            parts[links] = parts.get(links, 0) + links.lay_out(by_edge, self.axis)

        clear_of = None
        is_slice = 0 <= start <= self.row_count - row_count
        if is_slice and self.clear_of is not None:
            clear_of = self.clear_of[:, start : start + row_count]
        shape = (*self.shape[: self.axis], row_count, *self.shape[self.axis + 1 :])
        return Edges(shape, self.axis, parts, clear_of)

    def __add__(self, other: "Edges") -> "Edges":
        parts = {**self.parts, **other.parts}
        for links, data in self.parts.items():
            if links in other.parts:
                parts[links] = data + other.parts[links]
        return Edges(self.shape, self.axis, parts)

    def cleared(
        self, all_links: Sequence[Links], index: Index, index_directions: jax.Array
    ) -> tuple[Jacobian, "Edges"]:
        """Adds up the entries that share a row and a direction, and takes out those that `index` names.

        Args:
          all_links: The links of these edges, and maybe others. The result has a part for each of them, so
            that all edges that are cleared with the same links line up entry by entry.
          index: An index[K, N], which may hold aliases.
          index_directions: The directions that `index` names.

        Returns:
          What was taken out, as a Jacobian with the slots of `index`, and the edges that remain.
        """
        targets = _merge_targets(index_directions, self.row_count, all_links)
        sizes = [index.size] + [links.directions.size for links in all_links]
        *borders, total_size = itertools.accumulate(sizes)
        targets_by_links = dict(zip(all_links, jnp.split(targets, borders)[1:]))

        data = self.flat().data
        data_targets = _join([targets_by_links[links] for links in self.parts])
        sums = jax.ops.segment_sum(data, data_targets, total_size)
        on_index, *on_links = jnp.split(sums, borders)

        parts = {}
        for links, flat_data in zip(all_links, on_links):
            layers = flat_data.reshape(*links.directions.shape, *flat_data.shape[1:])
            parts[links] = jnp.moveaxis(layers, 2, 2 + self.axis)

        by_slot = on_index.reshape(*index.shape, *on_index.shape[1:])
        taken_out = jnp.moveaxis(by_slot, 1, 1 + self.axis)
        terms = []
        if len(index):
            terms.append(Term(taken_out, index_along(index, self.axis, taken_out.ndim - 1)))
        return Jacobian.of(self.shape, terms), Edges(self.shape, self.axis, parts, index)


def index_along(index: Index, axis: int, rank: int) -> Index:
    """Reshapes index[K, N] for a value that has `rank` axes, and its rows on `axis`."""
    shape = [index.shape[1] if other == axis else 1 for other in range(rank)]
    return index.reshape(len(index), *shape)


@dataclasses.dataclass(frozen=True, eq=False)
class EdgeJet(JetArray):
    """A jet whose whole Jacobian is `jacobian` plus `edges`.

    A rule that read only `jacobian` would be wrong, so `dispatch` hands such a jet only to those that know.
    """

    edges: Edges = dataclasses.field(kw_only=True)

    def map_arrays(self, fn: Callable[[jax.Array], jax.Array]) -> "EdgeJet":
        jet = super().map_arrays(fn)
        parts = {links: fn(data) for links, data in self.edges.parts.items()}
        edges = dataclasses.replace(self.edges, parts=parts)
        return EdgeJet(jet.value, jet.jacobian, jet.laplacian, edges=edges)

    def without_edges(self, replacement: Jacobian | None = None) -> JetArray:
        """Returns a plain jet, in which `replacement` takes the place of the edges if it is given."""
        jacobian = self.jacobian + (replacement or Jacobian(self.shape))
        return JetArray.of(self.value, jacobian, self.laplacian)
