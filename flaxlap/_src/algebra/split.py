"""A Jacobian that also keeps each of its few rows as an array of its own.

Elementwise rules then write one formula for each row. XLA fuses all of those into one pass, forward and
backward, whereas it gives every sum over an axis of slots a pass of its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.metric import Diagonal, Metric
from flaxlap._src.algebra.support import DEAD, Shape
from flaxlap._src.algebra.term import Term, masked

Rows = Mapping[int, jax.Array]  # The derivative along each direction, with the rank of the value.


def _with_rank(array: jax.Array, rank: int) -> jax.Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class SplitJacobian(Jacobian):
    """Its one term is the stack of `rows`, so every rule can read it. XLA drops a stack that none reads."""

    rows: Rows = dataclasses.field(default_factory=dict)

    @staticmethod
    def of_rows(shape: Shape, rows: Rows) -> Jacobian:
        """Makes the Jacobian of a value of `shape`, from rows that broadcast to that."""
        if not rows:
            return Jacobian(shape)
        full_rows = {direction: jnp.broadcast_to(rows[direction], shape) for direction in sorted(rows)}
        index = np.array(list(full_rows)).reshape(-1, *[1] * len(shape))
        return SplitJacobian(shape, (Term(jnp.stack(list(full_rows.values())), index),), full_rows)

    def _map_rows(self, fn: Callable[[jax.Array, jax.Array], jax.Array], other: jax.Array) -> Jacobian:
        """Applies `fn` to each row and an array that broadcasts against it."""
        shape = np.broadcast_shapes(self.shape, other.shape)
        other = _with_rank(other, len(shape))
        rows = {direction: fn(_with_rank(row, len(shape)), other) for direction, row in self.rows.items()}
        return SplitJacobian.of_rows(shape, rows)

    def scale(self, factor: jax.Array) -> Jacobian:
        return self._map_rows(jnp.multiply, factor)

    def where(self, keep: jax.Array) -> Jacobian:
        return self._map_rows(masked, keep)

    def compact(self, used_at: object = ()) -> Jacobian:
        return self

    def __add__(self, other: Jacobian) -> Jacobian:
        if np.broadcast_shapes(self.shape, other.shape) != self.shape:
            return super().__add__(other)
        if not other.terms:
            return self
        other = split(other.broadcast_to(self.shape))
        if not isinstance(other, SplitJacobian):
            return super().__add__(other)
        rows = dict(self.rows)
        for direction, row in other.rows.items():
            rows[direction] = rows[direction] + row if direction in rows else row
        return SplitJacobian.of_rows(self.shape, rows)

    # Python prefers this to the `__add__` of a plain Jacobian on the left.
    def __radd__(self, other: Jacobian) -> Jacobian:
        return self + other

    def inner(self, other: "SplitJacobian", metric: Metric) -> jax.Array | None:
        """Computes <self, W other> for two Jacobians of one shape. Returns None if it is zero."""
        (term,) = self.terms
        (other_term,) = other.terms
        if not metric.couples(term.index, other_term.index):
            return None
        if not isinstance(metric, Diagonal):
            weighted = dict(zip(self.rows, jnp.unstack(metric.lower(other_term, term.index))))
        elif metric.diagonal is None:
            weighted = dict(other.rows)
        else:
            weighted = {k: row * metric.diagonal[k].astype(row.dtype) for k, row in other.rows.items()}
        shared = sorted(self.rows.keys() & weighted.keys())
        return functools.reduce(jnp.add, [self.rows[k] * weighted[k] for k in shared])


def split(jacobian: Jacobian) -> Jacobian:
    """Takes the rows apart, unless that would store more, as it would for a sparse Jacobian."""
    term = jacobian.full_term
    if isinstance(jacobian, SplitJacobian) or term is None:
        return jacobian
    if not support.is_uniform(term.index) or support.has_aliases(term.index):
        return jacobian
    rows = dict(zip(term.index.ravel().tolist(), jnp.unstack(term.data)))
    rows.pop(DEAD, None)
    return SplitJacobian.of_rows(jacobian.shape, rows)
