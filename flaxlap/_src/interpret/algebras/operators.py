"""Jets whose slots hold the derivatives of a `Span` of operators, as those of `derivatives` do.

Such a jet is u + n, where u is its value and n has the derivatives. It has no separate Laplacian.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flaxlap._src import programs, tuning
from flaxlap._src.algebra import taylor
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray
from flaxlap._src.algebra.span import Span
from flaxlap._src.algebra.support import Shape
from flaxlap._src.algebra.taylor import Orders
from flaxlap._src.algebra.term import Term
from flaxlap._src.interpret import units
from flaxlap._src.interpret.algebras.interface import JetAlgebra
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.push_forward import Linearised, TooManyOperations
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.polynomial import Monomial, Polynomials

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


def _stored_in_full(x: JetArray) -> Term | None:
    term = taylor.rows_of(x.jacobian)
    return term.with_data(term.expanded(x.shape)) if term else None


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
        left = taylor.rows_of(a.jacobian.broadcast_to(shape))
        right = taylor.rows_of(b.jacobian.broadcast_to(shape))
        term = taylor.product(left, right, self.span)
        return Jacobian.of(shape, [term] if term else []), None

    def contracted(self, a: JetArray, b: JetArray, product: Contraction) -> Derivatives:
        on_xla = dataclasses.replace(product, kernels="xla")
        term = taylor.product(_stored_in_full(a), _stored_in_full(b), self.span, on_xla.of_arrays)
        return Jacobian.of(product.einsum.shape(product.einsum.out), [term] if term else []), None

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
        n = taylor.rows_of(jacobian.broadcast_to(shape))
        derivatives = [slopes.slope, slopes.second, *slopes.higher]
        terms = self._as_one_op(n, shape, derivatives) if n and kernels == "native" else None
        if terms is None:
            terms = self._composed(n, derivatives)
        return JetArray.of(slopes.value, kept(Jacobian.of(shape, terms)), None)

    def _composed(self, n: Term | None, derivatives: Sequence[MaybeArray]) -> list[Term]:
        by_orders: dict[Orders, MaybeArray] = {(k,): x for k, x in enumerate(derivatives, 1)}
        return taylor.composed([n], by_orders.get, self.span)

    def _as_one_op(self, n: Term, shape: Shape, derivatives: Sequence[MaybeArray]) -> list[Term] | None:
        """Does as `_composed` by the GPU kernel. That has never run on hardware, so it must be asked for."""
        given = {order: x for order, x in enumerate(derivatives) if x is not None}
        if len(self.span.table.out) > tuning.MAX_UNROLLED_ROWS or not math.prod(shape):
            return None
        if any(x.dtype != n.data.dtype for x in given.values()):
            return None
        slots = {row: slot for slot, row in enumerate(n.index.ravel().tolist()) if row >= 0}
        powers = dict(zip(range(len(derivatives)), taylor.symmetric_powers([*slots], self.span)))
        rows = sorted({row for order in given for row, _ in powers.get(order, ())})
        monomials = []
        for place, order in enumerate(given):
            for (row, factors), coefficient in powers.get(order, {}).items():
                operands = (1, place), *((0, slots[factor]) for factor in factors)
                monomials.append(Monomial(rows.index(row), coefficient, operands))
        if not monomials:
            return None

        # The reference outlives this trace, so it holds indices and no array.
        index_before, index_after = n.index, np.array(rows).reshape(-1, *[1] * len(shape))
        places = {order: place for place, order in enumerate(given)}

        def reference(data: jax.Array, stacked: jax.Array) -> list[jax.Array]:
            unstacked = [
                lax.index_in_dim(stacked, places[k], 0, False) if k in places else None for k in powers
            ]
            terms = self._composed(Term(data, index_before), unstacked)
            return [Jacobian.of(shape, terms).onto(index_after, data.dtype)]

        stacked = jnp.stack([jnp.broadcast_to(x, shape) for x in given.values()])
        (data,) = Polynomials(monomials, len(rows), 2, reference)("native", x0=n.expanded(shape), x1=stacked)
        return [Term(data, index_after)]

    def series(self, jets: Sequence[JetArray], derivative: Callable[[Orders], MaybeArray]) -> Derivatives:
        terms = taylor.composed([taylor.rows_of(x.jacobian) for x in jets], derivative, self.span)
        return Jacobian.of(jets[0].shape, terms), None

    def push_forward(self, function: Linearised) -> list[JetArray]:
        """Takes nested `jvp` along each product of derivatives that occurs in the powers of n."""
        _check_growth(function, self.order)
        terms = taylor.expanded(function.nested, function.jets, self.span) or [[]] * len(function.results)
        return [JetArray.of(y, Jacobian.of(y.shape, of_y), None) for y, of_y in zip(function.results, terms)]
