"""A product with a constant and no batch axes, seen as x[..., features] @ kernel."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flaxlap._src.algebra.jet import Derivatives, JetArray, is_jet, linear
from flaxlap._src.interpret.context import Context
from flaxlap._src.rules.contraction import Contraction
from flaxlap._src.rules.dense import Product
from flaxlap._src.rules.shapes import rearranged


@dataclasses.dataclass(frozen=True, eq=False)
class MatrixForm:
    product: Contraction
    x: JetArray
    own: list[Any]  # the labels of x
    constant: jax.Array
    other: list[Any]
    context: Context

    @staticmethod
    def of(product: Contraction, operands: Sequence[Any], context: Context) -> "MatrixForm | None":
        side = int(is_jet(operands[1]))
        x, constant = operands[side], operands[1 - side]
        own, other = list(product.labels[side]), list(product.labels[1 - side])
        if is_jet(constant) or not x.dtype == constant.dtype == product.dtype:
            return None
        shared = [label for label in own if label in other]
        if not shared or any(label in product.out for label in shared) or len(shared) == len(other):
            return None
        return MatrixForm(product, x, own, constant, other, context)

    @property
    def _groups(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The labels of the rows, the features and the columns."""
        features = [label for label in self.own if label in self.other]
        rows, columns = (
            [label for label in side if label not in features] for side in (self.own, self.other)
        )
        return rows, features, columns

    @property
    def gives_plain_rows(self) -> bool:
        rows, _, columns = self._groups
        return list(self.product.out) == rows + columns and len(columns) == 1

    def _kernel(self) -> jax.Array:
        _, features, columns = self._groups
        ordered = lax.transpose(self.constant, [*map(self.other.index, features + columns)])
        return ordered.reshape(math.prod(self.product.shape(features)), -1)

    def _unflattened(self, y: Any) -> Any:
        rows, _, columns = self._groups
        return y.reshape(self.product.shape(rows + columns)).transpose(
            [*map((rows + columns).index, self.product.out)]
        )

    def as_product(self) -> Product:
        rows, features, _ = self._groups
        shape = (*self.product.shape(rows), math.prod(self.product.shape(features)))
        x = rearranged(self.x, [*map(self.own.index, rows + features)], shape)
        return Product(x, self._kernel(), self.product.precision, self.context)

    def value(self) -> jax.Array:
        return self._unflattened(self.as_product().value())

    def derive(self) -> Derivatives:
        jacobian, laplacian = self.as_product().derive()
        shape = jacobian.shape
        return self._unflattened(jacobian), linear(
            lambda lap: self._unflattened(jnp.broadcast_to(lap, shape)), laplacian
        )
