"""Keeps a map narrow when each of its steps has different directions, but all have them in one pattern.

A map over particles is such a map. Each step then runs as if it had the first step's directions, so it needs
only as many slots as one step does. In the shapes below, T counts the steps, K the slots, and M the
directions of one step.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxlap._src.algebra.metric import Diagonal, look_up
from flaxlap._src.algebra.support import DEAD, Index


def _entries_by_step(indices: Sequence[Index], steps: int) -> np.ndarray:
    """Lays all entries of the indices side by side, in an array of shape [T, entries]."""
    pieces = []
    for index in indices:
        by_step = np.moveaxis(index, 1, 0).reshape(index.shape[1], -1)
        pieces.append(np.broadcast_to(by_step, (steps, by_step.shape[1])))
    return np.concatenate(pieces, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Relabelling:
    """Says that in step t, the direction table[t, m] plays the part that table[0, m] plays in the first."""

    table: np.ndarray  # It has shape [T, M], and table[0] is sorted.

    @staticmethod
    def of(indices: Sequence[Index], steps: int) -> "Relabelling | None":
        """Finds the relabelling for indices of shape [K, T or 1, ...].

        Returns None if the steps differ in their pattern, or if no index changes from step to step.
        """
        if all(index.shape[1] == 1 for index in indices):
            return None
        entries = _entries_by_step(indices, steps)
        is_dead = entries == DEAD
        if (is_dead != is_dead[0]).any():
            return None

        entries = entries[:, ~is_dead[0]]
        _, first_mentions, columns = np.unique(entries[0], return_index=True, return_inverse=True)
        table = entries[:, first_mentions]
        # Two entries must be equal in every step if they are equal in the first, and in no step otherwise.
        if not (table[:, columns] == entries).all():
            return None
        if not np.diff(np.sort(table)).all():
            return None
        return Relabelling(table)

    def of_steps(self, index: Index) -> Index:
        """Turns the first step's index, of shape [K, ...], into that of all steps, of shape [K, T, ...]."""
        first_step = self.table[0]
        columns = np.minimum(np.searchsorted(first_step, index), len(first_step) - 1)
        is_found = first_step[columns] == index
        by_step = np.where(is_found, self.table[:, columns], DEAD)
        return np.moveaxis(by_step, 0, 1)

    def weights(self, metric: Diagonal) -> jax.Array | None:
        """Returns the metric's diagonal at each step's directions, of shape [T, M]. The identity has None."""
        if metric.diagonal is None:
            return None
        return look_up(metric.diagonal, self.table)

    def metric(self, metric: Diagonal, weights: jax.Array | None) -> Diagonal:
        """Returns the metric for one step, which has that step's `weights` at the first step's directions."""
        if metric.diagonal is None or weights is None:
            return metric
        diagonal = jnp.asarray(metric.diagonal).at[self.table[0]].set(weights)
        return Diagonal(metric.size, diagonal)
