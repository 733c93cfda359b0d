"""An elementwise function of a jet, given by its derivatives."""

import dataclasses

import jax
import jax.numpy as jnp

from flaxlap._src import tuning
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import JetArray, MaybeArray, add, linear, times
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.support import Index, Shape
from flaxlap._src.algebra.term import masked
from flaxlap._src.interpret import operands
from flaxlap._src.interpret.context import Context
from flaxlap._src.kernels.elementwise import elementwise


@dataclasses.dataclass(frozen=True, eq=False)
class Slopes:
    """The derivatives of g at x. They give J = g' J_x and L = g' L_x + g'' <J_x, W J_x>.

    With a `unit`, g' and g'' are by x / unit, and so J_x and L_x are divided by it first.
    """

    value: jax.Array
    first: MaybeArray = None  # None is 1
    second: MaybeArray = None  # None is 0
    keep: MaybeArray = None  # false where a select dropped x, NaNs and all; None is true
    unit: MaybeArray = None  # None is 1

    @property
    def slope(self) -> jax.Array:
        return jnp.ones((), self.value.dtype) if self.first is None else self.first

    def then(self, value: jax.Array, first: jax.Array, second: MaybeArray = None) -> "Slopes":
        """Followed by a function with these derivatives."""
        if self.first is None:
            return Slopes(value, first, second, self.keep, self.unit)
        curvature = add(times(first, self.second), times(second, self.first, self.first))
        return Slopes(value, first * self.first, curvature, self.keep, self.unit)

    def operands(self, metric: Metric, index: Index, shape: Shape) -> dict[str, MaybeArray] | None:
        """For a kernel, with derivatives in the slots of `index`. None if the metric has no such form."""
        weights = {} if self.second is None else operands.weights(metric, index, shape, self.value.dtype)
        parts = {"first": self.slope, "second": self.second, "keep": self.keep}
        parts["prescale"] = linear(jnp.reciprocal, self.unit)
        rows = {name: operands.as_rows(x, shape) for name, x in parts.items() if x is not None}
        return None if weights is None else rows | weights

    def _by_kernel(self, x: JetArray, context: Context) -> JetArray | None:
        has_square = x.known_square is not None and self.unit is None
        if self.second is None or self.value.shape != x.shape or has_square or not x.ndim:
            return None
        term = x.jacobian.compact(x.shape).full_term
        if term is None or term.index.shape[-1] > 1 or x.shape[-1] < tuning.MIN_FEATURES:
            return None
        if (function := self.operands(context.metric, term.index, x.shape)) is None:
            return None
        jacobian, laplacian = elementwise(
            context.kernels,
            jacobian=operands.slots_by_rows(term.data, x.shape),
            laplacian=operands.as_rows(x.laplacian, x.shape),
            **function,
        )
        return operands.jet_from_rows(self.value, term.index, jacobian, laplacian)

    def of(self, x: JetArray, context: Context) -> JetArray:
        if fused := self._by_kernel(x, context):
            return fused
        keep = self.keep
        if self.unit is not None:
            prescale = jnp.reciprocal(self.unit)
            x = JetArray(x.value, x.jacobian.scale(prescale), times(prescale, x.laplacian))

        def kept(jacobian: Jacobian, laplacian: MaybeArray) -> tuple[Jacobian, MaybeArray]:
            if keep is None:
                return jacobian, laplacian
            return jacobian.where(keep), linear(lambda lap: masked(lap, keep), laplacian)

        # Masking before the products too keeps a dropped NaN out of the gradients of g' and g''.
        jacobian, laplacian = kept(x.jacobian, x.laplacian)
        square = x.known_square if self.second is None else x.inner(x, context.metric)
        curvature = times(self.second, kept(Jacobian(()), square)[1])
        if self.first is not None:
            jacobian, laplacian = jacobian.scale(self.first), times(self.first, laplacian)
        square = times(self.slope, square, self.slope) if self.keep is None else None
        return JetArray.of(self.value, *kept(jacobian, add(laplacian, curvature)), square)
