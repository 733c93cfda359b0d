"""The axes of a product of two operands, by label."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from flaxlap._src.algebra.support import Shape

Label = Hashable
Labels = Sequence[Label]

# Each reaches float32's accuracy on tensor cores.
PRESETS = tuple(
    lax.DotAlgorithmPreset[x] for x in ("BF16_BF16_F32_X6", "BF16_BF16_F32_X9", "TF32_TF32_F32_X3")
)


class MatrixLabels(NamedTuple):
    rows: list[Label]
    features: list[Label]
    columns: list[Label]


@dataclasses.dataclass(frozen=True)
class Einsum:
    labels: tuple[Labels, Labels]
    out: Labels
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
        summed, batch = numbers
        labels = []
        for side, shape in enumerate(shapes):
            shared = {a: ("sum", i) for i, a in enumerate(summed[side])}
            shared |= {a: ("batch", i) for i, a in enumerate(batch[side])}
            labels.append([shared.get(axis, (f"free{side}", axis)) for axis in range(len(shape))])
        out = sorted({label for own in labels for label in own if label[0] != "sum"})
        sizes: dict[Label, int] = dict(zip([*labels[0], *labels[1]], [*shapes[0], *shapes[1]]))
        return Einsum((labels[0], labels[1]), out, sizes, dtype, precision)

    def between(self, a: Labels, b: Labels, out: Labels) -> "Einsum":
        """Another product over some of the same axes."""
        sizes = {label: self.sizes[label] for label in (*a, *b)}
        return dataclasses.replace(self, labels=(a, b), out=out, sizes=sizes)

    def transposed(self, permutation: Iterable[int]) -> "Einsum":
        return dataclasses.replace(self, out=[self.out[axis] for axis in permutation])

    def shape(self, labels: Labels) -> Shape:
        return tuple(self.sizes[label] for label in labels)

    def as_matrix(self, side: int) -> MatrixLabels | None:
        """As x[rows, features] @ kernel[features, columns] with x on this side; None with batch axes."""
        own, other = self.labels[side], self.labels[1 - side]
        features = [label for label in own if label in other]
        rows, columns = ([label for label in labels if label not in features] for labels in (own, other))
        plain = features and columns and not any(label in self.out for label in features)
        return MatrixLabels(rows, features, columns) if plain else None


def is_full(precision: lax.PrecisionLike) -> bool:
    """Whether a product has the kernels' precision. A user who asked for another gets XLA's product."""
    return precision is None or precision == (lax.Precision.HIGHEST,) * 2


def is_accurate(precision: lax.PrecisionLike) -> bool:
    """Whether a kernel at full precision may stand in for the product, or be fused with it."""
    return is_full(precision) or precision in PRESETS
