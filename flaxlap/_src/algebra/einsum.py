"""Describes a product of two operands by a label for each axis, as `einsum` does."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from flaxlap._src.algebra.support import Shape

Label = Hashable
Labels = Sequence[Label]


class MatrixLabels(NamedTuple):
    """The labels of a product that reads as x[rows, features] @ kernel[features, columns]."""

    rows: list[Label]
    features: list[Label]
    columns: list[Label]


def _labels_of_operand(side: int, rank: int, numbers: lax.DotDimensionNumbers) -> list[tuple[str, int]]:
    """Labels the axes of one operand of a `dot_general`. Axes that both operands have get equal labels."""
    summed_axes, batch_axes = numbers
    labels = [(f"free{side}", axis) for axis in range(rank)]
    for number, axis in enumerate(summed_axes[side]):
        labels[axis] = ("sum", number)
    for number, axis in enumerate(batch_axes[side]):
        labels[axis] = ("batch", number)
    return labels


@dataclasses.dataclass(frozen=True)
class Einsum:
    """A product of two operands, summed over the labels that the result lacks."""

    labels: tuple[Labels, Labels]  # The axes of the left and of the right operand.
    out: Labels  # The axes of the result.
    sizes: dict[Label, int]
    dtype: np.dtype
    precision: lax.PrecisionLike

    @staticmethod
    def of(
        numbers: lax.DotDimensionNumbers,
        shapes: Sequence[Shape],
        dtype: np.dtype,
        precision: lax.PrecisionLike,
    ) -> "Einsum":
        """Describes the `dot_general` with these dimension numbers and shapes of operands."""
        left_shape, right_shape = shapes
        left = _labels_of_operand(0, len(left_shape), numbers)
        right = _labels_of_operand(1, len(right_shape), numbers)
        # Sorting gives the order of `dot_general`'s result: "batch", then "free0", then "free1".
        out = sorted({label for label in left + right if label[0] != "sum"})
        sizes: dict[Label, int] = dict(zip(left + right, [*left_shape, *right_shape]))
        return Einsum((left, right), out, sizes, dtype, precision)

    def between(self, a: Labels, b: Labels, out: Labels) -> "Einsum":
        """Returns another product over some of the same axes."""
        sizes = {label: self.sizes[label] for label in (*a, *b)}
        return dataclasses.replace(self, labels=(a, b), out=out, sizes=sizes)

    def transposed(self, permutation: Iterable[int]) -> "Einsum":
        """Returns the product whose result is this one's, transposed."""
        return dataclasses.replace(self, out=[self.out[axis] for axis in permutation])

    def shape(self, labels: Labels) -> Shape:
        return tuple(self.sizes[label] for label in labels)

    def as_matrix(self, side: int) -> MatrixLabels | None:
        """Reads the product as x[rows, features] @ kernel[features, columns], where x is operand `side`.

        Returns None if it has batch axes, no features or no columns.
        """
        x_labels = self.labels[side]
        kernel_labels = self.labels[1 - side]
        features = [label for label in x_labels if label in kernel_labels]
        rows = [label for label in x_labels if label not in features]
        columns = [label for label in kernel_labels if label not in features]
        has_batch_axes = any(label in self.out for label in features)
        if has_batch_axes or not features or not columns:
            return None
        return MatrixLabels(rows, features, columns)
