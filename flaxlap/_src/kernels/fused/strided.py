"""The elements of an operand or a result, without listing them.

A weight matrix is only transposed and reshaped before a product takes it whole. Listing its elements would
make the time to translate a layer grow with the square of its width.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flaxlap._src.algebra.support import Shape


@dataclasses.dataclass(frozen=True)
class Strided:
    """Stands for the array whose entry at an index is `first` plus the sum of index times step.

    It has those of NumPy's methods that only change the view. `np.asarray` lists its entries.
    """

    first: int
    shape: Shape
    steps: tuple[int, ...]

    @staticmethod
    def counting(first: int, shape: Shape) -> "Strided":
        """Returns consecutive numbers, in row-major order."""
        steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Strided(first, tuple(shape), steps)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Strided"]:
        for i in range(len(self)):
            yield Strided(self.first + i * self.steps[0], self.shape[1:], self.steps[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        entries = np.array(self.first, np.int64)
        for size, step in zip(self.shape, self.steps):
            entries = entries[..., None] + step * np.arange(size)
        return entries

    def transpose(self, order: Sequence[int]) -> "Strided":
        shape = tuple(self.shape[axis] for axis in order)
        return Strided(self.first, shape, tuple(self.steps[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> "Strided | np.ndarray":
        """Lists the entries only if no steps describe them in the new shape."""
        # These are the longest stretches of axes whose entries are evenly spaced, as (size, step).
        stretches: list[tuple[int, int]] = []
        for size, step in zip(self.shape, self.steps):
            if size == 1:
                continue
            if stretches and stretches[-1][1] == size * step:
                size *= stretches.pop()[0]
            stretches.append((size, step))

        steps = []
        remaining = 1  # The new axes have yet to divide so much of the present stretch.
        step = 0
        for size in shape:
            if remaining == 1 and size > 1:
                remaining, step = stretches.pop(0)
            if remaining % size:
                return np.asarray(self).reshape(shape)
            remaining //= size
            steps.append(remaining * step)
        return Strided(self.first, tuple(shape), tuple(steps))
