"""For a map whose steps depend on inputs of their own in one pattern, as a map over particles does.

Each step then runs as if it had the first step's inputs, and is only as wide as one step.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from flaxlap._src.algebra.metric import Diagonal, look_up
from flaxlap._src.algebra.support import DEAD, Index


@dataclasses.dataclass(frozen=True, eq=False)
class Relabelling:
    table: np.ndarray  # [T, M], the inputs of each step; the first row is sorted

    @staticmethod
    def of(indices: Sequence[Index], steps: int) -> "Relabelling | None":
        """From indices [K, T or 1, ...]. None if the steps' patterns differ, or their inputs do not."""
        if all(index.shape[1] == 1 for index in indices):
            return None
        by_step = [np.moveaxis(index, 1, 0).reshape(index.shape[1], -1) for index in indices]
        names = np.concatenate([np.broadcast_to(x, (steps, x.shape[1])) for x in by_step], 1)
        if ((names == DEAD) != (names[0] == DEAD)).any():
            return None
        names = names[:, names[0] != DEAD]
        _, first, places = np.unique(names[0], return_index=True, return_inverse=True)
        table = names[:, first]
        return (
            Relabelling(table)
            if (table[:, places] == names).all() and np.diff(np.sort(table)).all()
            else None
        )

    def of_steps(self, index: Index) -> Index:
        """[K, T, ...], from the index [K, ...] of the first step."""
        places = np.minimum(np.searchsorted(self.table[0], index), self.table.shape[1] - 1)
        return np.moveaxis(np.where(self.table[0, places] == index, self.table[:, places], DEAD), 0, 1)

    def weights(self, metric: Diagonal) -> jax.Array | None:
        """[T, M]."""
        return None if metric.diagonal is None else look_up(metric.diagonal, self.table)

    def metric(self, metric: Diagonal, weights: jax.Array | None) -> Diagonal:
        """For the step that has these weights."""
        if metric.diagonal is None or weights is None:
            return metric
        return Diagonal(metric.size, jax.numpy.asarray(metric.diagonal).at[self.table[0]].set(weights))
