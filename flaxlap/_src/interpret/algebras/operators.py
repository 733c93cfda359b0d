"""Jets whose slots hold the derivatives of a `Span` of operators, as those of `derivatives` do.

Such a jet is u + n, where u is its value and n has the derivatives. It has no separate Laplacian.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from flaxlap._src import programs
from flaxlap._src.algebra import taylor
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.taylor import Orders
from flaxlap._src.interpret import units
from flaxlap._src.interpret.algebras.interface import JetAlgebra
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.push_forward import Linearised, TooManyOperations
from flaxlap._src.interpret.slopes import Slopes

# Up to this order nested `jvp` is always traced. Its growth there foretells the size of higher orders.
_MEASURED_ORDER = 4


def _check_growth(function: Linearised, order: int) -> None:
    """Refuses an order that would take hours to trace."""
    if order <= _MEASURED_ORDER:
        return
    sizes = []
    for count in (_MEASURED_ORDER - 1, _MEASURED_ORDER):
        jaxpr = jax.make_jaxpr(function.nested)([function.values] * count)
        sizes.append(1 + sum(1 for _ in programs.equations(jaxpr)))
    estimate = sizes[1] * (sizes[1] / sizes[0]) ** (order - _MEASURED_ORDER)
    if estimate > TooManyOperations.LIMIT:
        raise TooManyOperations(round(estimate))


def _stored_in_full(x: JetArray) -> Jacobian:
    term = taylor.rows_of(x.jacobian)
    return Jacobian.of(x.shape, [term.with_data(term.expanded(x.shape))] if term else [])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class OperatorAlgebra(JetAlgebra):
    span: Span

    @property
    def size(self) -> int:
        return self.span.size

    @property
    def order(self) -> int:
        return self.span.order

    @property
    def metric(self) -> None:
        return None

    def crossed(self, a: JetArray, b: JetArray, kernels: str) -> Derivatives:
        shape = np.broadcast_shapes(a.shape, b.shape)
        left = a.jacobian.broadcast_to(shape)
        right = b.jacobian.broadcast_to(shape)
        return taylor.product(left, right, shape, self.span), None

    def contracted(self, a: JetArray, b: JetArray, product: Contraction) -> Derivatives:
        on_xla = dataclasses.replace(product, kernels="xla")
        shape = product.einsum.shape(product.einsum.out)
        left = _stored_in_full(a)
        right = _stored_in_full(b)
        return taylor.product(left, right, shape, self.span, on_xla.of_arrays), None

    def unit(self, x: jax.Array, jacobian: Jacobian, change: Callable[[], jax.Array]) -> MaybeArray:
        term = taylor.rows_of(jacobian)
        return units.from_rows(x, term, self.span) if term else None

    def compose(self, slopes: Slopes, x: JetArray, kernels: str) -> JetArray:
        """g(u + n) is the sum of g^(k)(u) n^k / k!."""

        def kept(jacobian: Jacobian) -> Jacobian:
            return jacobian if slopes.keep is None else jacobian.where(slopes.keep)

        shape = slopes.value.shape
        jacobian = kept(units.measured_in(slopes.unit, x).jacobian)
        if slopes.second is None:
            scaled = jacobian if slopes.first is None else jacobian.scale(slopes.first)
            return JetArray.of(slopes.value, kept(scaled), None)
        derivatives = [slopes.slope, slopes.second, *slopes.higher]
        by_orders: dict[Orders, MaybeArray] = {(k,): x for k, x in enumerate(derivatives, 1)}
        composed = taylor.composed([jacobian.broadcast_to(shape)], by_orders.get, self.span)
        return JetArray.of(slopes.value, kept(composed), None)

    def series(self, jets: Sequence[JetArray], derivative: Callable[[Orders], MaybeArray]) -> Derivatives:
        return taylor.composed([x.jacobian for x in jets], derivative, self.span), None

    def push_forward(self, function: Linearised) -> list[JetArray]:
        """Takes nested `jvp` along each product of derivatives that occurs in the powers of n."""
        _check_growth(function, self.order)
        terms = taylor.expanded(function.nested, function.jets, self.span) or [[]] * len(function.results)
        return [JetArray.of(y, Jacobian.of(y.shape, of_y), None) for y, of_y in zip(function.results, terms)]
