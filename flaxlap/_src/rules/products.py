"""dot_general, with one side varying or both."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxlap._src.algebra.contract import Labels
from flaxlap._src.algebra.jacobian import Jacobian
from flaxlap._src.algebra.jet import Derivatives, JetArray, add, is_jet, linear, value_of
from flaxlap._src.interpret.context import Context
from flaxlap._src.interpret.registry import Call, rule_for
from flaxlap._src.rules.contraction import Contraction
from flaxlap._src.rules.matrix_form import MatrixForm


@dataclasses.dataclass(frozen=True, eq=False)
class Contracted:
    """A product of two operands. It waits, because the next product may not need its Jacobian."""

    product: Contraction
    operands: Sequence[Any]
    context: Context

    @staticmethod
    def of(call: Call) -> "Contracted":
        p, shapes, dtype = call.params, [x.shape for x in call.values], call.equation.outvars[0].aval.dtype
        product = Contraction.of(p["dimension_numbers"], shapes, dtype, p["precision"], call.context.kernels)
        return Contracted(product, [x if is_jet(x) else jnp.asarray(x) for x in call.args], call.context)

    @property
    def inputs(self) -> Sequence[Any]:
        return self.operands

    def transposed(self, permutation: Sequence[int]) -> "Contracted":
        return dataclasses.replace(self, product=self.product.transposed(permutation))

    def derive(self) -> Derivatives:
        """L(a b) = L(a) b + a L(b) + 2 <J(a), W J(b)>."""
        product = self.product
        if (matrix_form := MatrixForm.of(product, self.operands, self.context)) is not None:
            return matrix_form.derive()
        jacobian, laplacian = Jacobian(product.shape(product.out)), None
        for side, x in enumerate(self.operands):
            if is_jet(x):
                own = product.between(product.labels[side], product.labels[1 - side], product.out)
                parts = _one_sided(own, x, value_of(self.operands[1 - side]))
                jacobian, laplacian = jacobian + parts[0], add(laplacian, parts[1])
        if all(map(is_jet, self.operands)):
            laplacian = add(
                laplacian, product.of_jets(self.operands[0], self.operands[1], self.context.metric)
            )
        return jacobian, laplacian


def _one_sided(product: Contraction, x: JetArray, constant: jax.Array) -> Derivatives:
    laplacian = linear(lambda lap: product.of_arrays(lap, constant), x.laplacian)
    return product.of_jacobian(0, x.jacobian, constant), laplacian


@dataclasses.dataclass(frozen=True, eq=False)
class Trilinear:
    """Two products in a row, as one of three operands. Each Jacobian meets the other two's values joined."""

    whole: Contraction  # for the sizes, the result's axes and the dtype
    factors: Sequence[tuple[Any, Labels]]
    context: Context

    @staticmethod
    def of(outer: Contracted) -> "Trilinear | None":
        """If an operand is a waiting product that is much larger than its own varying operands."""
        for side, x in enumerate(outer.operands):
            inner = x.recipe if is_jet(x) and x.is_pending else None
            if not isinstance(inner, Contracted) or inner.product.dtype != outer.product.dtype:
                continue
            if any(is_jet(factor) and 2 * factor.value.size > x.value.size for factor in inner.operands):
                continue
            names = {label: ("inner", label) for label in inner.product.sizes}
            names |= dict(zip(inner.product.out, outer.product.labels[side]))  # type: ignore[arg-type]
            factors = [
                (y, [names[label] for label in own]) for y, own in zip(inner.operands, inner.product.labels)
            ]
            factors.append((outer.operands[1 - side], outer.product.labels[1 - side]))  # type: ignore[arg-type]
            sizes = outer.product.sizes | {names[label]: size for label, size in inner.product.sizes.items()}
            fused = Trilinear(dataclasses.replace(outer.product, sizes=sizes), factors, outer.context)
            if fused._largest_pair() <= x.value.size:
                return fused
        return None

    @property
    def inputs(self) -> Sequence[Any]:
        return [x for x, _ in self.factors]

    def transposed(self, permutation: Sequence[int]) -> "Trilinear":
        return dataclasses.replace(self, whole=self.whole.transposed(permutation))

    def _pair(self, third: int) -> tuple[Contraction, Any, Any]:
        """The product of the two other factors, down to the axes that the third or the result has."""
        (a, left), (b, right) = (factor for i, factor in enumerate(self.factors) if i != third)
        kept = [x for x in (*self.factors[third][1], *self.whole.out) if x in (*left, *right)]
        return self.whole.between(left, right, list(dict.fromkeys(kept))), a, b

    def value(self) -> jax.Array:
        third = next(i for i, (x, _) in enumerate(self.factors) if is_jet(x))
        (x, labels), (pair, a, b) = self.factors[third], self._pair(third)
        last = self.whole.between(labels, pair.out, self.whole.out)
        return last.of_arrays(x.value, pair.of_arrays(value_of(a), value_of(b)))

    def _largest_pair(self) -> int:
        pairs = [self._pair(third)[0] for third in range(3)]
        return max(math.prod(pair.shape(pair.out)) for pair in pairs)

    def derive(self) -> Derivatives:
        jacobian, laplacian = Jacobian(self.whole.shape(self.whole.out)), None
        for third, (x, labels) in enumerate(self.factors):
            pair, a, b = self._pair(third)
            last = self.whole.between(labels, pair.out, self.whole.out)
            if is_jet(x):
                parts = _one_sided(last, x, pair.of_arrays(value_of(a), value_of(b)))
                jacobian, laplacian = jacobian + parts[0], add(laplacian, parts[1])
            if is_jet(a) and is_jet(b) and (crossed := pair.of_jets(a, b, self.context.metric)) is not None:
                laplacian = add(laplacian, last.of_arrays(value_of(x), crossed))
        return jacobian, laplacian


@rule_for("dot_general")
def product_rule(call: Call) -> Any:
    if not all(x.size for x in call.values):
        return call.primal()
    waiting, has_own_sharding = Contracted.of(call), call.params["out_sharding"] is not None
    if trilinear := Trilinear.of(waiting):
        return JetArray(call.primal() if has_own_sharding else trilinear.value(), trilinear)
    form = MatrixForm.of(waiting.product, waiting.operands, call.context)
    if form is None:
        return JetArray(call.primal(), waiting)
    value = call.primal() if has_own_sharding else form.value()
    return JetArray(value, form.as_product() if form.gives_plain_rows else waiting)
