"""Derivatives that a scatter with traced positions has summed into rows.

No row has a bound on how many it receives, only all rows together. So they stay on their edges: each entry
has a traced row and a traced input. Edges are stacked in T layers, each with as many as the value has rows.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray
from flaxlap._src.algebra.support import DEAD, Index, Shape
from flaxlap._src.algebra.term import Term, masked

Entries = tuple[
    jax.Array, jax.Array, jax.Array
]  # of each: its row, its input, and its data without that axis
_serials = itertools.count()


def _layered(x: jax.Array, count: int, fill: int) -> jax.Array:
    """[K, E, ...] as [T, K, count, ...]."""
    padding = [(0, 0), (0, -x.shape[1] % count), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x, padding, constant_values=fill).reshape(len(x), -1, count, *x.shape[2:]).swapaxes(0, 1)


def _by_slot(x: jax.Array) -> jax.Array:
    """[T, K, N, ...] as [K, E, ...]."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])


@dataclasses.dataclass(eq=False)
class Links:
    """Where the entries of one scatter belong. An entry that counts for nothing has the input DEAD.

    Edges find each other by the identity of their links. So a link that leaves a checkpoint stays the same
    object, and gets the checkpoint's results as its arrays.
    """

    rows: jax.Array  # [T, N]
    inputs: jax.Array  # [T, K, N]
    whole: "tuple[Links, int] | None" = None  # what this is a slice of, and from which row
    _shifts: "dict[tuple[int, int], Links]" = dataclasses.field(default_factory=dict)
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))

    @staticmethod
    def of(rows: jax.Array, inputs: jax.Array, count: int) -> "Links":
        """From rows[E] and inputs[K, E]. An edge to none of the `count` rows is dropped."""
        inputs = jnp.where(((rows >= 0) & (rows < count))[None], inputs, DEAD)
        rows = jnp.clip(rows, 0, count - 1).astype(jnp.int32)
        return Links(_layered(rows[None], count, 0)[:, 0], _layered(inputs, count, DEAD))

    def flat(self) -> tuple[jax.Array, jax.Array]:
        """The row and the input of each entry."""
        return jnp.broadcast_to(self.rows[:, None], self.inputs.shape).ravel(), self.inputs.ravel()

    def shifted(self, start: int, count: int) -> "Links":
        whole, offset = self.whole or (self, 0)
        if (offset + start, count) == (
            0,
            whole.rows.shape[1],
        ):  # slices that are joined again share their edges
            return whole
        if (start, count) not in self._shifts:
            links = Links.of(self.rows.ravel() - start, _by_slot(self.inputs), count)
            self._shifts[start, count] = Links(links.rows, links.inputs, (whole, offset + start))
        return self._shifts[start, count]

    def with_shifts(self) -> "list[Links]":
        """These links, and all that `shifted` has made from them."""
        return [self, *(links for shift in self._shifts.values() for links in shift.with_shifts())]

    def live_in(self, data: jax.Array) -> jax.Array:
        return masked(data, (self.inputs != DEAD).reshape(*self.inputs.shape, *[1] * (data.ndim - 3)))

    def holding(self, data: jax.Array, axis: int) -> jax.Array:
        """data[K, E, *others] as [T, K, *shape], for a value that has its rows on `axis`."""
        layers = _layered(data, self.rows.shape[1], 0)[: len(self.rows)]  # a slice may have added padding
        return jnp.moveaxis(self.live_in(layers), 2, 2 + axis)


def _joined(arrays: Sequence[jax.Array]) -> jax.Array:
    return arrays[0] if len(arrays) == 1 else jnp.concatenate(arrays)


def _first_of_equals(rows: jax.Array, inputs: jax.Array) -> jax.Array:
    """For each entry, the first with its row and input; DEAD for one that counts for nothing."""
    places = jnp.arange(len(rows), dtype=jnp.int32)
    a, b, order = lax.sort((rows, inputs, places), num_keys=2, is_stable=True)
    starts = lax.cummax(jnp.where((a != jnp.roll(a, 1)) | (b != jnp.roll(b, 1)), places, 0))
    return jnp.where(inputs == DEAD, DEAD, places.at[order].set(order[starts], unique_indices=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Edges:
    shape: Shape
    axis: int  # of the rows
    parts: Mapping[Links, jax.Array]  # the data, as [T, K, *shape]
    # An index[K, N]. If given, no two entries of a row that hold data share an input, nor does one with this.
    clear_of: Index | None = None

    @property
    def width(self) -> int:
        """For each row, on average."""
        return sum(math.prod(data.shape[:2]) for data in self.parts.values())

    def flat(self) -> Entries:
        moved = (jnp.moveaxis(data, 2 + self.axis, 2) for data in self.parts.values())
        rows, inputs = zip(*(links.flat() for links in self.parts))
        return _joined(rows), _joined(inputs), _joined([x.reshape(-1, *x.shape[3:]) for x in moved])

    def dense(self, size: int) -> Jacobian:
        (rows, inputs, data), count = self.flat(), self.shape[self.axis]
        total = jax.ops.segment_sum(data, inputs * count + rows, size * count)
        total = jnp.moveaxis(total.reshape(size, count, *data.shape[1:]), 1, 1 + self.axis)
        return Jacobian.of(self.shape, [Term(total, np.arange(size).reshape(-1, *[1] * len(self.shape)))])

    def sum(self, axes: Sequence[int], size: int) -> Jacobian:
        """Over axes that include that of the rows."""
        _, inputs, data = self.flat()
        data = data.sum([1 + axis - (axis > self.axis) for axis in axes if axis != self.axis])
        index = np.arange(size).reshape(-1, *[1] * (data.ndim - 1))
        return Jacobian.of(data.shape[1:], [Term(jax.ops.segment_sum(data, inputs, size), index)])

    def shifted(self, start: int, count: int) -> "Edges":
        """For a value of `count` rows, the first of which is row `start` here. That may be negative."""
        parts: dict[Links, jax.Array] = {}
        for old, data in self.parts.items():
            links, data = (
                old.shifted(start, count),
                _by_slot(old.live_in(jnp.moveaxis(data, 2 + self.axis, 2))),
            )
            parts[links] = parts.get(links, 0) + links.holding(data, self.axis)
        shape = (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])
        is_inside = 0 <= start <= self.shape[self.axis] - count
        return Edges(
            shape,
            self.axis,
            parts,
            self.clear_of[:, start : start + count] if is_inside and self.clear_of is not None else None,
        )

    def __add__(self, other: "Edges") -> "Edges":
        both = {
            links: data + other.parts[links] for links, data in self.parts.items() if links in other.parts
        }
        return Edges(self.shape, self.axis, {**self.parts, **other.parts, **both})

    def cleared(self, every: Sequence[Links], index: Index, names: jax.Array) -> tuple[Jacobian, "Edges"]:
        """Adds up entries that share a row and an input, and moves those that `index`[K, N] names to it.

        `names` are the inputs of that index. The result has all of `every`, so that any such results line up.
        """
        count, like = self.shape[self.axis], next(iter(self.parts.values()))
        own = jnp.tile(jnp.arange(count, dtype=jnp.int32), len(index)), names.ravel()
        first = _first_of_equals(*map(jnp.concatenate, zip(own, *(links.flat() for links in every))))
        stops = [*itertools.accumulate([index.size, *(links.inputs.size for links in every)])]
        targets = dict(zip(every, jnp.split(first, stops[:-1])[1:]))
        total = jax.ops.segment_sum(self.flat()[2], _joined([targets[x] for x in self.parts]), stops[-1])
        moved, *rest = jnp.split(total, stops[:-1])
        parts = {
            links: jnp.moveaxis(x.reshape(*links.inputs.shape, *x.shape[1:]), 2, 2 + self.axis)
            for links, x in zip(every, rest)
        }
        moved = jnp.moveaxis(moved.reshape(*index.shape, *moved.shape[1:]), 1, 1 + self.axis)
        terms = [Term(moved, along(index, self.axis, like.ndim - 2))] if len(index) else []
        return Jacobian.of(self.shape, terms), Edges(self.shape, self.axis, parts, index)


def along(index: Index, axis: int, rank: int) -> Index:
    """index[K, N], for a value of `rank` that has its rows on `axis`."""
    return index.reshape(len(index), *(index.shape[1] if a == axis else 1 for a in range(rank)))


@dataclasses.dataclass(frozen=True, eq=False)
class EdgeJet(JetArray):
    """Its Jacobian is `jacobian` plus `edges`. Only the rules that know this ever get one."""

    edges: Edges = dataclasses.field(kw_only=True)

    def map_arrays(self, fn: Callable[[jax.Array], jax.Array]) -> "EdgeJet":
        own = super().map_arrays(fn)
        parts = {links: fn(data) for links, data in self.edges.parts.items()}
        return EdgeJet(
            own.value, own.jacobian, own.laplacian, edges=dataclasses.replace(self.edges, parts=parts)
        )

    def plus(self, jacobian: Jacobian | None = None) -> JetArray:
        """With `jacobian` in place of the edges."""
        return JetArray.of(self.value, self.jacobian + (jacobian or Jacobian(self.shape)), self.laplacian)
