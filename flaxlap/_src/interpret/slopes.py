"""An elementwise function at given values, described by its derivatives there."""

import dataclasses

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.jet import MaybeArray, linear, times
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.interpret import operands


@dataclasses.dataclass(frozen=True, eq=False)
class Slopes:
    """The value and the derivatives of g at x. All but the value need only broadcast to its shape."""

    value: jax.Array
    first: MaybeArray = None  # None stands for 1.
    second: MaybeArray = None  # None stands for 0, and then all higher derivatives are 0 too.
    higher: tuple[MaybeArray, ...] = ()  # From the third derivative on, as far as the jets need them.
    keep: MaybeArray = None  # False where a select dropped x with its NaNs. None stands for true.
    unit: MaybeArray = None  # The derivatives are by x / unit. None stands for 1.

    @property
    def slope(self) -> jax.Array:
        return jnp.ones((), self.value.dtype) if self.first is None else self.first

    def scaled(self, value: jax.Array, factor: jax.Array) -> "Slopes":
        """Returns the first two derivatives of g times a constant factor, with `value` as the new value."""
        first = factor if self.first is None else factor * self.first
        return Slopes(value, first, times(factor, self.second), keep=self.keep, unit=self.unit)

    def operands(self, metric: Metric | None, index: Index, shape: Shape) -> dict[str, MaybeArray] | None:
        """Returns the operands of a kernel that applies g to derivatives in the slots of `index`.

        It is None if g is curved, and there is no metric in a form that kernels take.
        """
        weights: dict[str, jax.Array] | None = {}
        if self.second is not None:
            weights = operands.weights(metric, index, shape, self.value.dtype) if metric else None
        if weights is None:
            return None
        prescale = linear(jnp.reciprocal, self.unit)
        parts = {"first": self.slope, "second": self.second, "keep": self.keep, "prescale": prescale}
        rows = {name: operands.as_rows(x, shape) for name, x in parts.items() if x is not None}
        return rows | weights
