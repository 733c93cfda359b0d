"""Jets that carry a Jacobian J and the Laplacian L = tr(W H), as those of `forward_laplacian` do."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from flaxlap._src import tuning
from flaxlap._src.algebra import support
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, MaybeArray, add, linear, times
from flaxlap._src.algebra.metric import Metric
from flaxlap._src.algebra.split import SplitJacobian
from flaxlap._src.algebra.taylor import Orders
from flaxlap._src.algebra.term import Term, masked
from flaxlap._src.interpret import operands, units
from flaxlap._src.interpret.algebras.interface import JetAlgebra
from flaxlap._src.interpret.contraction import Contraction
from flaxlap._src.interpret.push_forward import Arrays, Linearised
from flaxlap._src.interpret.slopes import Slopes
from flaxlap._src.kernels.elementwise import elementwise
from flaxlap._src.kernels.inner import inner


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LaplacianAlgebra(JetAlgebra):
    weights: Metric

    @property
    def size(self) -> int:
        return self.weights.size

    @property
    def order(self) -> int:
        return 2

    @property
    def metric(self) -> Metric:
        return self.weights

    def crossed(self, a: JetArray, b: JetArray, kernels: str) -> Derivatives:
        product = self._inner_by_kernel(a, b, kernels)
        if product is None:
            product = a.inner(b, self.weights)
        return Jacobian(()), linear(lambda x: 2 * x, product)

    def _inner_by_kernel(self, a: JetArray, b: JetArray, kernels: str) -> MaybeArray:
        """Returns <J_a, W J_b> if the rows are long, and are multiplied by equal rows or by numbers."""
        if a.size < b.size:
            a, b = b, a
        if a is b or not a.ndim or a.shape[-1] < tuning.MIN_FEATURES or isinstance(a.jacobian, SplitJacobian):
            return None
        if b.shape not in (a.shape, (*a.shape[:-1], 1)):
            return None
        left = a.jacobian.full_term
        right = b.jacobian.full_term
        if not left or not right or not support.same(left.index, right.index):
            return None
        weighted = self.weights.lower(right, left.index)
        (total,) = inner(
            kernels,
            left=operands.slots_by_rows(left.data, a.shape),
            right=operands.slots_by_rows(weighted, weighted.shape[1:]),
        )
        return total.reshape(a.shape)

    def contracted(self, a: JetArray, b: JetArray, product: Contraction) -> Derivatives:
        return Jacobian(()), product.of_jets(a, b, self.weights)

    def unit(self, x: jax.Array, jacobian: Jacobian, change: Callable[[], jax.Array]) -> MaybeArray:
        return units.from_value(x, change())

    def compose(self, slopes: Slopes, x: JetArray, kernels: str) -> JetArray:
        """J = g' J_x and L = g' L_x + g'' <J_x, W J_x>."""
        if isinstance(x.jacobian, SplitJacobian):
            return self._compose_on_xla(slopes, x)
        return self._compose_by_kernel(slopes, x, kernels) or self._compose_on_xla(slopes, x)

    def _compose_by_kernel(self, slopes: Slopes, x: JetArray, kernels: str) -> JetArray | None:
        has_square = x.known_square is not None and slopes.unit is None
        if slopes.second is None or slopes.value.shape != x.shape or has_square or not x.ndim:
            return None
        term = x.jacobian.compact(x.shape).full_term
        if term is None or term.index.shape[-1] > 1 or x.shape[-1] < tuning.MIN_FEATURES:
            return None
        function = slopes.operands(self.weights, term.index, x.shape)
        if function is None:
            return None
        jacobian, laplacian = elementwise(
            kernels,
            jacobian=operands.slots_by_rows(term.data, x.shape),
            laplacian=operands.as_rows(x.laplacian, x.shape),
            **function,
        )
        return operands.jet_from_rows(slopes.value, term.index, jacobian, laplacian)

    def _compose_on_xla(self, slopes: Slopes, x: JetArray) -> JetArray:
        keep = slopes.keep

        def kept(array: MaybeArray) -> MaybeArray:
            return array if array is None or keep is None else masked(array, keep)

        x = units.measured_in(slopes.unit, x)
        square = x.known_square if slopes.second is None else x.inner(x, self.weights)
        # Masking before the products too keeps a dropped NaN out of the gradients of g' and g''.
        jacobian = x.jacobian if keep is None else x.jacobian.where(keep)
        laplacian = kept(x.laplacian)
        if slopes.first is not None:
            jacobian = jacobian.scale(slopes.first)
            laplacian = times(slopes.first, laplacian)
        laplacian = add(laplacian, times(slopes.second, kept(square)))
        if keep is not None:
            return JetArray.of(slopes.value, jacobian.where(keep), kept(laplacian))
        return JetArray.of(slopes.value, jacobian, laplacian, times(slopes.slope, square, slopes.slope))

    def series(self, jets: Sequence[JetArray], derivative: Callable[[Orders], MaybeArray]) -> Derivatives:
        """J = sum_i g_i J_i and L = sum_i g_i L_i + sum_ij g_ij <J_i, W J_j>."""
        positions = range(len(jets))

        def by(*chosen: int) -> MaybeArray:
            return derivative(tuple(chosen.count(i) for i in positions))

        jacobian = Jacobian(())
        laplacian = None
        for i, x in enumerate(jets):
            slope = by(i)
            if slope is not None:
                jacobian += x.jacobian.scale(slope)
                laplacian = add(laplacian, times(slope, x.laplacian))
        for i, j in itertools.combinations_with_replacement(positions, 2):
            curvature = by(i, j)
            if curvature is not None:
                curvature = curvature if i == j else 2 * curvature
                laplacian = add(laplacian, times(curvature, jets[i].inner(jets[j], self.weights)))
        return jacobian, laplacian

    def push_forward(self, function: Linearised) -> list[JetArray]:
        """J' = T(x, J) and L' = T(x, L) + sum_k dT(x, (W J)_k)/dx J_k, for the tangent map T."""

        def curvature(slots: Sequence[Term]) -> Arrays:
            directions = [term.data for term in slots]
            weighted = [self.weights.lower(term, term.index) for term in slots]
            by_slot = jax.vmap(lambda u, v: function.nested([v, u]))(directions, weighted)
            return [jnp.sum(part, 0) for part in by_slot]

        return function.push(curvature)
